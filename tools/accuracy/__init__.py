"""Tables of operators: pricing them, and fitting a profile to them."""
