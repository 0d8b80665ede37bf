"""Reads, compares and reruns dumps after a run."""
