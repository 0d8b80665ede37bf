"""Time and order: the clock, the event loop, streams, events, tensors and the trace."""
