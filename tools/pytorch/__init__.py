"""The torch front end, which runs torch_npu programs unchanged.

The layers, from the top. Each imports only those below it.

    import_hook   makes `import torch_npu` load `package`; it needs no torch
    package       the modules of `torch_npu`, with the vendor's names
    registration  registers the "npu" device and its kernels with torch
    patches/      the changes to torch that last for one run
    profiler/     `torch_npu.profiler`, which writes the vendor's folder from our trace
    npu/          `torch.npu`: devices, streams, events, graphs, memory and mixed precision
    operators/    ATen operators and copies, as tasks on a stream
    backend/      the allocator, autograd's streams, random numbers, and torch's private interfaces
"""
