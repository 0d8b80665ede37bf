"""What people run: the command line, terminal views and benchmarks."""
