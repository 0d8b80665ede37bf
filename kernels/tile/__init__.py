"""The kernel language: what one block of a hand-written kernel can do, and the checks on it.

A module imports only from the rows below its own:

    launch                      queues a kernel, and times it when its task starts
    run, profile                run all the blocks of one launch; sum up their times
    core                        `Core`, which the kernel's function receives
    vector_methods, sync        the vector instructions of `Core`; waits between cores
    block                       the state of one block
    vector, copies, checks      price and check instructions
    local, printing             local tensors and queues; what a block prints
    pipes                       the pipes of a core, and the flags between them
    context, instructions       what the blocks share; the table of vector instructions
"""
