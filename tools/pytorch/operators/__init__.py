"""Runs ATen operators and copies as tasks on simulated streams."""
