"""Benchmarks: of npuloop's own speed, and of its kernel times against published ones."""
