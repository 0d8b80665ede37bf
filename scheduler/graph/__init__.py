"""Graphs: capturing the work of streams once, and replaying it with one host call."""
