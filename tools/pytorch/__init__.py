"""The torch front end, which runs torch_npu programs unchanged.

The layers, from the top. Each imports only those below it.

    import_hook   makes `import torch_npu` load `package`; the only module that needs no torch
    package       the contents of `torch_npu`, and the patches to torch that last for one run
    registration  registers the "npu" device and its kernels with torch
    npu/          `torch.npu`: devices, streams, events and graphs
    operators/    ATen operators and copies, as tasks on a stream
    backend/      memory, random numbers, each simulation's state, and torch's private interfaces
"""
