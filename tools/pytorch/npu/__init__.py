"""What programs see as `torch.npu` and `torch_npu`. `package` picks out the vendor's names."""
