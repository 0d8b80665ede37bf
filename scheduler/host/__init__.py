"""The host side of a simulation: its calls and waits, its event loops and its threads."""
