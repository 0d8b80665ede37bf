"""Engines: the plugins that decide where an operator runs, and what it costs there."""
