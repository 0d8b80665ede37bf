"""The fused operators of torch_npu: calls in the vendor's terms, over kernels of our own."""
