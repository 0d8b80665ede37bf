"""Gives a simulation to code that opens none: a script, a test suite, or a child process."""
