"""Writes a trace for viewers, and for the vendor's tools."""
