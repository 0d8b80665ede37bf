"""Event loops: the one that runs in simulated time, and the driver for anyone else's."""
