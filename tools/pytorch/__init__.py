"""Runs unchanged torch_npu programs. Only `offer` may be imported without torch."""
