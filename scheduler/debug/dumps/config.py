"""The configuration of dumps: `Dump`, and the vendor's JSON file that can stand for one."""

import os
import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ....device.errors import ArgumentError, DumpError, expect, known_words
from ...io.files import json_text, read_within_limit
from .sinks import Sink

FAULTS = ("exception", "args_exception", "detail")
KINDS = ("operator", "overflow", *FAULTS)
STATISTICS = ("Max", "Min", "Avg", "Nan", "Negative Inf", "Positive Inf", "L2norm")
DEFAULT_STATISTICS = STATISTICS[:-1]
KERNEL_DATA = ("printf", "tensor", "assert", "timestamp")
_Names = str | Iterable[str]


@dataclass(frozen=True)
class Dump:
    """What to dump, and where. Pass it as `Simulation(dump=...)`, or to `sim.dump.scope`.

    A field that takes several names also takes one string, and holds a tuple either way.

    Attributes:
        to: The folder or the `Sink` that receives the files.
        kinds: Which dumps are on. "operator" dumps the tasks that the filters select, and
            "overflow" those of them with an infinity or a NaN in an output. "exception",
            "args_exception" and "detail" dump a task that fails; "detail" adds the local tensors
            of the core that faulted.
        level: "op" leaves out tile kernels. "all" and "kernel" include them.
        mode: Whether an operator dump holds the "input" tensors, the "output" tensors or "all".
        data: "tensor" writes the values, and "stats" writes a CSV of their statistics.
        stats: The statistics in that CSV, out of "Max", "Min", "Avg", "Nan", "Negative Inf",
            "Positive Inf" and "L2norm".
        names: Globs, in any letter case, for an operator's type ("matmul"), its numbered name
            ("matmul4") or the name of an output. With none, every operator is dumped.
        exclude: Globs of the same kind, for operators to leave out.
        steps: The steps to dump, as numbers or as text such as "0|5-10", or None for all. Numbers
            are stored as such text. A graph's step is its replay; other tasks have `sim.dump.step`.
        kernel_data: Which of a kernel's "printf", "tensor", "assert" and "timestamp" are shown.

    Raises:
        ArgumentError: A field has the wrong type or an unknown value.
    """

    to: str | os.PathLike[str] | Sink = "dump"
    _: KW_ONLY
    kinds: _Names = ("operator", "exception")
    level: Literal["all", "op", "kernel"] = "all"
    mode: Literal["all", "input", "output"] = "all"
    data: Literal["tensor", "stats"] = "tensor"
    stats: _Names = DEFAULT_STATISTICS
    names: _Names = ()
    exclude: _Names = ()
    steps: str | Iterable[int] | None = None
    kernel_data: _Names = KERNEL_DATA

    def __post_init__(self) -> None:
        if not isinstance(self.to, str | os.PathLike | Sink) or self.to == "":
            raise ArgumentError(f"Dump: expected a folder or a sink, found {self.to!r}")
        known_words([self.level], ("all", "op", "kernel"), "Dump level")
        known_words([self.mode], ("all", "input", "output"), "Dump mode")
        known_words([self.data], ("tensor", "stats"), "Dump data")
        choices = {"kinds": KINDS, "stats": STATISTICS, "kernel_data": KERNEL_DATA}
        for field in (*choices, "names", "exclude"):
            names = _to_names(getattr(self, field), choices.get(field), f"Dump {field}")
            object.__setattr__(self, field, names)
        if self.steps is not None:
            object.__setattr__(self, "steps", _to_steps(self.steps))


def _to_names(given: Any, choices: tuple[str, ...] | None, what: str) -> tuple[str, ...]:
    """Check one name or several, and return a tuple. With no `choices`, any text is allowed."""
    is_several = isinstance(given, Iterable) and type(given) is not str
    names = tuple(given) if is_several else (given,)
    for name in names:
        expect(name, str, what)
    if choices:
        known_words(names, choices, what)
    return names


def _to_steps(steps: str | Iterable[int]) -> str:
    """Check the steps to dump, and return them as text such as "0|5-10"."""
    if not isinstance(steps, str):
        expect(steps, Iterable, "Dump steps")
        steps = "|".join(map(str, steps))
    if not re.fullmatch(r"\d{1,20}(-\d{1,20})?(\|\d{1,20}(-\d{1,20})?)*", str(steps)):
        raise ArgumentError(f'Dump steps: expected such as "0|5-10", found {steps!r}')
    if any(int(first) > int(last) for first, last in re.findall(r"(\d+)-(\d+)", str(steps))):
        raise ArgumentError(f"Dump steps: expected ranges that rise, found {steps!r}")
    return steps


def passes_filters(dump: Dump, names: list[str], step: int, is_explicit: bool) -> bool:
    """Whether a task passes the `steps`, `names` and `exclude` filters of a dump.

    `names` are all the names that the task goes by. An explicit task, which `stream.dump` queued,
    need not match `dump.names`.
    """

    def matches(globs: _Names) -> bool:
        return any(
            name == glob or fnmatchcase(name.lower(), glob.lower())
            for name in names
            for glob in globs
        )

    if dump.steps is not None:
        ranges = (part.split("-") for part in str(dump.steps).split("|"))
        if not any(int(ends[0]) <= step <= int(ends[-1]) for ends in ranges):
            return False
    return (is_explicit or not dump.names or matches(dump.names)) and not matches(dump.exclude)


def to_dump(given: "Dump | str | os.PathLike[str] | Sink | None") -> Dump | None:
    """Interpret a `dump=` option: a `Dump`, the vendor's JSON file, a folder, a sink or None."""
    if given is None or isinstance(given, Dump):
        return given
    if isinstance(given, str | os.PathLike) and (
        Path(given).suffix.lower() == ".json" or Path(given).is_file()
    ):
        try:
            text = json_text(read_within_limit(Path(given), "a configuration"))
            return _from_vendor(msgspec.json.decode(text, type=_File).dump)
        except (ValueError, msgspec.DecodeError) as error:
            why = "expected UTF-8 text" if isinstance(error, UnicodeError) else error
            raise DumpError(f"dump configuration {given}: {why}") from None
    return Dump(given)


class _BlacklistEntry(Struct, forbid_unknown_fields=True):
    name: str
    pos: list[str] = []


class _Model(Struct, forbid_unknown_fields=True):
    """One entry of the vendor's `dump_list`."""

    model_name: str = ""
    layer: list[str] = []
    optype_blacklist: list[_BlacklistEntry] = []
    opname_blacklist: list[_BlacklistEntry] = []
    opname_range: list[Any] = []
    watcher_nodes: list[Any] = []


class _Settings(Struct, forbid_unknown_fields=True):
    """The "dump" section of the vendor's file."""

    dump_path: str = ""
    dump_mode: Literal["output", "input", "all"] = "output"
    dump_op_switch: Literal["off", "on"] = "off"
    dump_debug: Literal["off", "on"] = "off"
    dump_data: Literal["tensor", "stats"] = "tensor"
    dump_level: Literal["all", "op", "kernel"] = "all"
    dump_stats: tuple[str, ...] = DEFAULT_STATISTICS
    dump_step: str = ""
    dump_list: list[_Model] = []
    dump_scene: str = ""
    dump_kernel_data: str = "all"


class _File(Struct):
    """The vendor's whole file. It also configures `aclInit`, so other sections are ignored."""

    dump: _Settings


# Our kind of dump for each value of the vendor's `dump_scene`.
_SCENES = {
    "aic_err_brief_dump": "args_exception",
    "lite_exception": "args_exception",
    "aic_err_norm_dump": "exception",
    "aic_err_detail_dump": "detail",
}


def _from_vendor(settings: _Settings) -> Dump:
    """Translate the vendor's settings. Raises ValueError if they are invalid or not modelled."""
    models = settings.dump_list
    scene = settings.dump_scene
    blacklist = [each for m in models for each in m.optype_blacklist + m.opname_blacklist]
    if any(m.opname_range or m.watcher_nodes for m in models) or any(e.pos for e in blacklist):
        raise ValueError("opname_range, watcher_nodes and a blacklist's pos are not modelled")
    kinds = []
    if models or settings.dump_op_switch == "on":
        kinds.append("operator")
    if settings.dump_debug == "on":
        kinds.append("overflow")
    if scene:
        known_words([scene], list(_SCENES), "dump_scene")
        kinds.append(_SCENES[scene])
    if len(kinds) > 1:
        raise ValueError(
            f"expected one kind of dump, as the vendor does, found {' and '.join(kinds)}"
        )
    if kinds and not (settings.dump_path or scene):
        raise ValueError("expected a dump_path")
    kernel_data = [each.strip() for each in settings.dump_kernel_data.split(",")]
    if not kinds and kernel_data == ["all"]:
        raise ValueError(
            "it turns nothing on: give dump_op_switch, dump_list, dump_debug or dump_scene"
        )
    return Dump(
        settings.dump_path or ".",
        kinds=kinds,
        level=settings.dump_level,
        mode=settings.dump_mode,
        data=settings.dump_data,
        stats=settings.dump_stats,
        names=[layer for m in models for layer in m.layer] if all(m.layer for m in models) else (),
        exclude=[each.name for each in blacklist],
        steps=settings.dump_step.replace(" ", "") or None,
        kernel_data=KERNEL_DATA if kernel_data == ["all"] else kernel_data,
    )
