"""Stand-ins for parts of the standard library and of anyio, installed while a simulation is open.

They let the simulation see threads start, block and hand over to each other. In a thread that
belongs to no simulation, each stand-in does what the original does.
"""
