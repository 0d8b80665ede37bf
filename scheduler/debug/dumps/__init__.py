"""Dumps of tensors and faults, in the vendor's formats, and reading and comparing them."""
