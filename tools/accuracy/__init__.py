"""Tables of operators: predicting their durations, and fitting a chip's profile to them."""
