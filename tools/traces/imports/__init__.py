"""Opens the files of real profilers as traces."""
