"""Bundled programs. Each shows its result on a console, and returns the trace to keep."""

from . import kernel, llm, race, serve

DEMOS = {"serve": serve.show, "race": race.show, "kernel": kernel.show, "llm": llm.show}
