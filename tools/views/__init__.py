"""Draws traces and reports in the terminal."""
