"""`torch_npu.profiler`, which writes the vendor's folder from the trace of the simulation."""
