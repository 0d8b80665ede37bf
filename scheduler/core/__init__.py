"""The device side of a simulation: the clock, tasks, and the workers that run them."""
