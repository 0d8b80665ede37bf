"""Finds races and other faults from the order of tasks, never from their timing."""
