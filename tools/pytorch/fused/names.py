"""Gathers the fused operators. Importing a module defines those that it holds."""

from . import (  # noqa: F401
    activations,
    caches,
    collectives,
    grouped_matmul,
    inference_attention,
    matmuls,
    norms,
    quantization,
    rotary,
    routing,
    sampling,
    training_attention,
)
from .declare import VENDOR_CALLS

OPERATORS = VENDOR_CALLS
