"""Allocates device and pinned memory, and takes it back."""
