"""Operators: how one is declared and launched, and the built-in ones."""
