"""Jobs: ranks that are real processes, each with a simulation of its own.

Ranks affect each other only by meeting, in a collective or on the host. A rank tells the
coordinator when it arrives at a meeting, and its clock never passes the earliest time at which the
meeting could end. So each rank sees what it would see if all shared one clock, and the real speed
of the processes changes nothing.
"""
