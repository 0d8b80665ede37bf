"""The kernel language: what one block of a hand-written kernel can do, and the checks on it.

A module imports only from the rows below its own:

    launch                      declares a kernel, and queues it
    execution                   runs and times a kernel when its task starts
    run, profile                run all the blocks of one launch; sum up their times
    core                        `Core`, which the kernel's function receives
    cube_methods                the instructions of `Core`, by family: the cube's,
    copy_methods, bitwise_methods, gather_methods, sort_methods
    vector_methods              and the arithmetic of the vector unit
    vector, sync                price and check vector instructions; waits between cores
    block                       the state of one block
    copies, checks              price copies; find races and uninitialized reads
    local, printing             local tensors and queues; what a block prints
    pipes, conversions          the pipes of a core and their flags; fixpipe's scales
    context, instructions       what the blocks share; the table of vector instructions
    known_values                what is computed in a run with no values
    bits, picked                reinterpreted views and int4; the elements that a gather reads
"""
