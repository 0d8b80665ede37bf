"""The numpy view of pinned memory, which tells the checker what the host reads and writes.

Where numpy does not say which elements it touches, nothing is checked. That can cause a miss, but
never a false alarm.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...device.dtypes import Array, DataType
from ...device.footprint import Footprint, merge
from ...device.layout import Layout
from ...device.memory import View
from ..check.checker import Checker
from ..check.known_values import host_accessed
from ..host.runtime import Runtime

_BASIC = (str, int, np.integer, slice, type(None), type(Ellipsis))
# These functions read no elements.
_ONLY_SHAPE = {
    np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.common_type, np.iscomplexobj,
    np.isrealobj, np.shares_memory, np.may_share_memory, np.empty_like, np.zeros_like,
    np.ones_like, np.full_like, np.array_repr,
}  # fmt: skip
# These functions touch only some elements, and do not say which.
_SOME_ELEMENTS = {
    np.take, np.take_along_axis, np.compress, np.extract, np.choose, np.delete, np.trace, np.diag,
    np.put, np.put_along_axis, np.putmask, np.place, np.fill_diagonal,
}  # fmt: skip


def _address(array: Array) -> int:
    return array.ctypes.data


class PinnedMemory(NamedTuple):
    runtime: Runtime
    view: View
    owner: Any
    """The tensor that keeps the memory alive."""


class HostArray(np.ndarray[Any, Any]):
    _memory: PinnedMemory | None
    _origin: int
    """The real address of the allocation's first byte."""

    @staticmethod
    def of(memory: PinnedMemory) -> "HostArray":
        array = memory.view.array().view(HostArray)
        array._memory = memory
        array._origin = _address(array) - memory.view.layout.offset * array.itemsize
        return array

    def __array_finalize__(self, parent: Any) -> None:
        self._memory = getattr(parent, "_memory", None)
        self._origin = getattr(parent, "_origin", 0)

    def _offset(self, part: Array) -> int | None:
        """Return the byte at which `part` starts in the allocation, or None if it is elsewhere."""
        offset = _address(part) - self._origin
        size = 0 if self._memory is None else self._memory.view.buffer.stored_bytes
        return offset if 0 <= offset < size else None

    def pinned_memory(self) -> PinnedMemory | None:
        """Return this array's elements as pinned memory, or None if it has become a copy."""
        offset, item = self._offset(self.view(np.ndarray)), self.itemsize
        if self._memory is None or offset is None or any(n % item for n in (offset, *self.strides)):
            return None
        strides = tuple(stride // item for stride in self.strides)
        layout = Layout(self.shape, strides, offset // item)
        view = View(self._memory.view.buffer, DataType(self.dtype), layout)
        return self._memory._replace(view=view)

    def _note(self, name: str, writes: bool, key: Any = ...) -> None:
        """Tell the checker that the operation `name` reads or writes the elements at `key`."""
        if self._memory is None:
            return
        runtime, view, _ = self._memory
        if runtime.finished or (runtime.values and Checker not in runtime.slots):
            return
        array = self.view(np.ndarray)
        if self.size and (offset := self._offset(array)) is not None:
            with runtime.lock:
                host_accessed(runtime, view.buffer, _footprints(array, offset, key), writes, name)

    def _writable(self) -> Array:
        """With no values, a write to a large tensor is checked and then dropped."""
        storage = self._memory and self._memory.view.buffer.storage
        if storage and not self.flags.writeable and not storage.bytes.flags.writeable:
            return np.zeros(self.shape, self.dtype)
        return self.view(np.ndarray)

    def __getitem__(self, key: Any) -> Any:
        key = _plain(key, "index")
        result = self.view(np.ndarray)[key]
        if isinstance(result, np.ndarray) and _is_basic(key):
            return super().__getitem__(key)
        self._note("index", False, key)
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        key, value = _plain((key, value), "assign")
        self._writable()[key] = value
        self._note("assign", True, key)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name, outputs = ufunc.__name__, options.pop("out", ())
        options = _plain(options, name)
        if method == "at" and isinstance(target := inputs[0], HostArray):
            key, *rest = _plain(inputs[1:], name)
            target._note(name, False, key)
            ufunc.at(target._writable(), key, *rest)
            return target._note(name, True, key)
        mask = options.get("where", True)
        result = getattr(ufunc, method)(
            *_plain(inputs, name, mask),
            **options,
            **({"out": _targets(outputs)} if outputs else {}),
        )
        _written(outputs, name, mask if method == "__call__" else True)
        if not outputs or any(output is None for output in outputs):
            return result
        return outputs if len(outputs) > 1 else outputs[0]

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        name, options = function.__name__, dict(options)
        if function is np.copyto and args:
            mask = _plain(options.pop("where", True), name)
            np.copyto(*_targets(args[:1]), *_plain(args[1:], name, mask), **options, where=mask)
            return _written(args[:1], name, mask)
        outputs = () if options.get("out") is None else (options.pop("out"),)
        arguments, named = _plain((args, options), None)
        result = function(*arguments, **named, **({"out": _targets(outputs)[0]} if outputs else {}))
        # An `out` that was passed by position looks like a view here, so its write is missed.
        if not outputs and (views := self._as_views(result)) is not None:
            return views
        if function not in _ONLY_SHAPE and function not in _SOME_ELEMENTS:
            _plain((args, options), name)
        _written(outputs, name, True)
        return outputs[0] if outputs else result

    def _as_views(self, result: Any) -> Any:
        """Return `result` with its views of this memory tracked, or None if it has none."""
        if type(result) in (list, tuple):
            views = [self._as_views(each) for each in result if isinstance(each, np.ndarray)]
            if len(views) != len(result) or all(view is None for view in views):
                return None
            pairs = zip(result, views, strict=True)
            return type(result)(each if view is None else view for each, view in pairs)
        if not isinstance(result, np.ndarray) or self._offset(result) is None:
            return None
        view = result.view(HostArray)
        view._memory = self._memory
        view._origin = self._origin
        return view

    def item(self, *index: Any) -> Any:
        value = self.view(np.ndarray).item(*index)
        key = index[0] if len(index) == 1 else index
        if not isinstance(key, tuple) or len(key) == 1:
            key = np.unravel_index(np.ravel(key)[0] % self.size, self.shape)
        self._note("item", False, key)
        return value

    def __repr__(self) -> str:
        """This does not count as a read, because debuggers and pytest call it on everything."""
        return repr(self.view(np.ndarray))


def _reading(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(np.ndarray, name))
    def method(self: HostArray, *args: Any, **options: Any) -> Any:
        args, options = _plain((args, options), name)
        result = getattr(self.view(np.ndarray), name)(*args, **options)
        if isinstance(result, np.ndarray) and (view := self._as_views(result)) is not None:
            return view
        self._note(name.strip("_"), False)
        return result

    return method


def _writing(name: str) -> Callable[..., None]:
    @functools.wraps(getattr(np.ndarray, name))
    def method(self: HostArray, *args: Any, **options: Any) -> None:
        getattr(self._writable(), name)(*args, **options)
        self._note(name, True)

    return method


for _name in (
    "tolist", "tobytes", "tofile", "copy", "astype", "flatten", "ravel", "reshape", "argmax",
    "argmin", "argpartition", "searchsorted", "argsort", "nonzero", "dot", "round", "repeat",
    "__bool__", "__int__", "__float__", "__index__", "__str__", "__copy__", "__deepcopy__",
    "__reduce_ex__",
):  # fmt: skip
    setattr(HostArray, _name, _reading(_name))
for _name in ("fill", "sort", "partition"):
    setattr(HostArray, _name, _writing(_name))


def as_read(array: Any, name: str) -> Any:
    """Return `array` as a plain one, which the host is about to read."""
    return _plain(array, name)


def _plain(value: Any, reader: str | None, mask: Any = True) -> Any:
    """Replace the tracked arrays in `value` with plain ones. If given, `reader` reads them."""
    if isinstance(value, HostArray):
        if reader:
            value._note(reader, False, _masked(value, mask))
        return value.view(np.ndarray)
    if isinstance(value, tuple | list | deque):
        return (tuple if isinstance(value, tuple) else list)(_plain(v, reader, mask) for v in value)
    if type(value) is dict:
        return {key: _plain(each, reader, mask) for key, each in value.items()}
    return value


def _targets(outputs: Any) -> tuple[Any, ...]:
    return tuple(each._writable() if isinstance(each, HostArray) else each for each in outputs)


def _written(outputs: Any, name: str, mask: Any) -> None:
    for output in outputs:
        if isinstance(output, HostArray):
            output._note(name, True, _masked(output, mask))


def _masked(array: Array, mask: Any) -> Any:
    """Return the key of the elements that `where=mask` selects, or of none if that is unclear."""
    if mask is True:
        return ...
    try:
        return np.broadcast_to(np.asarray(mask, bool), array.shape)
    except ValueError:
        return np.broadcast_to(False, array.shape)


def _is_basic(key: Any) -> bool:
    parts = key if isinstance(key, tuple) else (key,)
    return all(isinstance(part, _BASIC) and not isinstance(part, bool) for part in parts)


def _footprints(array: Array, offset: int, key: Any) -> list[Footprint]:
    if _is_basic(key):
        parts = key if isinstance(key, tuple) else (key,)
        whole = isinstance(key, str) or any(each is ... for each in parts)
        part = array[key if whole else (*parts, ...)]
        offset += _address(part) - _address(array)
        return [Footprint.of(offset, part.shape, part.strides, part.itemsize)]
    starts = np.broadcast_to(np.int64(offset), array.shape)[key]
    indices: tuple[Array, ...] = np.indices(array.shape, sparse=True)
    for index, stride in zip(indices, array.strides, strict=True):
        starts = starts + np.broadcast_to(index * stride, array.shape)[key]
    if not (starts := np.ravel(starts)).size:
        return []
    runs = zip(*(ends.tolist() for ends in merge([(starts, starts + array.itemsize)])), strict=True)
    return [Footprint(start, stop, stop - start) for start, stop in runs]
