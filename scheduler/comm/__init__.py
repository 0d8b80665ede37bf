"""Makes streams wait for each other: signals, and collectives between ranks."""
