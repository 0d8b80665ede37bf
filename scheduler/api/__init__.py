"""The public classes and functions, and the interface that kernels and front ends use."""
