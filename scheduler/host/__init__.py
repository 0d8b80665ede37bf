"""The host side of a simulation: its processes, threads and strands, and their calls."""
