"""Follows L2 through the kernels of a profile, which gives their sizes but no addresses."""

import itertools
from collections import defaultdict

from ...device.chip import Chip
from ...device.l2 import L2, Access, L2State
from ...kernels.definitions.spec import Spec
from .profiled import Kernel, tensors_of


class KernelSequence:
    """An input is taken to be the latest output of its size and type, if L2 still holds that."""

    def __init__(self, chip: Chip) -> None:
        self._l2 = L2(chip)
        self._outputs = defaultdict[object, list[int]](list)
        self._new_key = itertools.count(1).__next__

    def run(self, kernel: Kernel) -> L2State:
        inputs, outputs = tensors_of(kernel)
        reads: list[Access] = []
        taken: set[int] = set()
        for spec in inputs:
            recent = reversed(self._outputs[_kind_of(spec)][-len(inputs) :])
            held = (key for key in recent if key in self._l2 and key not in taken)
            taken.add(key := next(held, None) or self._new_key())
            reads.append((key, spec.nbytes))
        writes: list[Access] = []
        for spec in outputs:
            self._outputs[_kind_of(spec)].append(key := self._new_key())
            writes.append((key, spec.nbytes))
        return self._l2.touch(reads, writes)


def _kind_of(spec: Spec) -> object:
    return spec.size, spec.dtype
