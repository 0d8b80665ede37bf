"""Observers that help to find a bug: faults, overflow detection, cancellation and dumps."""
