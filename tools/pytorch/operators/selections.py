"""The elements that ATen's indices and masks select."""

import math
from typing import Any

import numpy as np

from ....device.layout import Shape
from ....device.selection import Coordinates, Selector


def _flat(a: dict[str, Any], shape: Shape) -> Coordinates:
    """Select as `take` and `put` do."""
    return dict(enumerate(np.unravel_index(a["index"] % max(math.prod(shape), 1), shape)))


def _masked(a: dict[str, Any], shape: Shape) -> Coordinates:
    """Select where a mask is true. The axes along which it is broadcast are taken whole."""
    mask = a["mask"].reshape((1,) * (len(shape) - a["mask"].ndim) + a["mask"].shape)
    extra = mask.ndim - len(shape)
    mask = mask.any(tuple(range(extra))) if extra > 0 else mask
    mask = mask.any(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)
    found = dict(enumerate(mask.nonzero()))
    return {axis: found[axis] for axis in found if mask.shape[axis] > 1 or not mask.any()}


def _advanced(a: dict[str, Any], shape: Shape) -> Coordinates:
    """Select as `x[i, :, mask]` does."""
    coordinates: Coordinates = {}
    axis = 0
    for index in a["indices"]:
        is_mask = index is not None and index.dtype in (np.bool_, np.uint8)
        for each in np.atleast_1d(index).nonzero() if is_mask else [index]:
            if each is not None:
                coordinates[axis] = each
            axis += 1
    return coordinates


flat = Selector(("index",), _flat)
masked = Selector(("mask",), _masked)
advanced = Selector(("indices",), _advanced)
