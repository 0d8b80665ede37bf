"""Turns a described kernel, from a table or a profile, into a call of an operator with a price."""
