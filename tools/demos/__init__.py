"""The programs of `npuloop demo`. Each `show` prints its result, and returns the trace to save."""

from . import kernel, llm, race, serve, server

DEMOS = {
    "serve": serve.show,
    "race": race.show,
    "kernel": kernel.show,
    "llm": llm.show,
    "server": server.show,
}
