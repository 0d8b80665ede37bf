"""Where host code runs: our own event loop, threads, or a loop that someone else runs."""
