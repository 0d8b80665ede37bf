"""The `torch.npu` interface: devices, streams, events and graphs."""
