"""The base of the "npu" device: memory, random numbers, state and torch's private interfaces."""
