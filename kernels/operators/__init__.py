"""Operators as a program sees them: declaring one, its signature, and launching it."""
