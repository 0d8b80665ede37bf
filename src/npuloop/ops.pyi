"""Operators. Each queues one kernel on `stream`, or on the default stream, and returns at once."""

# The declarations are in a stub that has no Python module beside it. If they were here, jedi would
# follow ops.py to each numpy function, and show that function's signature.
from .kernels.catalogue.generated import *  # noqa: F403
from .kernels.catalogue.generated import __all__ as __all__
