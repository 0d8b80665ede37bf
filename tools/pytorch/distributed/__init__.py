"""`torch.distributed` on the NPU: the "hccl" backend, and meetings through gloo and the store."""
