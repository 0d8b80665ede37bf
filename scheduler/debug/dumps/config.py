"""What to dump: our own description of it, and the vendor's JSON."""

import os
import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ....device.errors import ArgumentError, DumpError, expect
from ...check.findings import to_kinds
from ...io.files import json_text, read_within_limit
from .sinks import Sink

FAULTS = ("exception", "args_exception", "detail")
KINDS = ("operator", "overflow", *FAULTS)
STATISTICS = ("Max", "Min", "Avg", "Nan", "Negative Inf", "Positive Inf", "L2norm")
KERNEL_DATA = ("printf", "tensor", "assert", "timestamp")
_Names = str | Iterable[str]


@dataclass(frozen=True)
class Dump:
    to: str | os.PathLike[str] | Sink = "dump"
    """A folder, or a sink."""
    _: KW_ONLY
    kinds: _Names = ("operator", "exception")
    level: Literal["all", "op", "kernel"] = "all"
    mode: Literal["all", "input", "output"] = "all"
    data: Literal["tensor", "stats"] = "tensor"
    stats: _Names = STATISTICS[:-1]
    names: _Names = ()
    """Globs for an operator's type, its name or an output's name. With none, all are dumped."""
    exclude: _Names = ()
    steps: str | Iterable[int] | None = None
    """Numbers, or ranges such as "0|5-10"."""
    kernel_data: _Names = KERNEL_DATA

    def __post_init__(self) -> None:
        if not isinstance(self.to, str | os.PathLike | Sink) or self.to == "":
            raise ArgumentError(f"Dump: expected a folder or a sink, found {self.to!r}")
        to_kinds([self.level], ("all", "op", "kernel"), "Dump level")
        to_kinds([self.mode], ("all", "input", "output"), "Dump mode")
        to_kinds([self.data], ("tensor", "stats"), "Dump data")
        known = {"kinds": KINDS, "stats": STATISTICS, "kernel_data": KERNEL_DATA}
        for name in (*known, "names", "exclude"):
            given = getattr(self, name)
            items = (
                tuple(given) if isinstance(given, Iterable) and type(given) is not str else (given,)
            )
            for item in items:
                expect(item, str, f"Dump {name}")
            to_kinds(items, known.get(name, items), f"Dump {name}")
            object.__setattr__(self, name, items)
        if not (self.steps is None or isinstance(self.steps, str)):
            expect(self.steps, Iterable, "Dump steps")
            object.__setattr__(self, "steps", "|".join(map(str, self.steps)))
        if self.steps is not None and not re.fullmatch(
            r"\d{1,20}(-\d{1,20})?(\|\d{1,20}(-\d{1,20})?)*", str(self.steps)
        ):
            raise ArgumentError(f'Dump steps: expected such as "0|5-10", found {self.steps!r}')
        if any(int(a) > int(b) for a, b in re.findall(r"(\d+)-(\d+)", str(self.steps))):
            raise ArgumentError(f"Dump steps: expected ranges that rise, found {self.steps!r}")

    def _takes(self, names: list[str], step: int, chosen: bool) -> bool:
        def named(globs: _Names) -> bool:
            return any(
                name == glob or fnmatchcase(name.lower(), glob.lower())
                for name in names
                for glob in globs
            )

        ranges = (part.split("-") for part in str(self.steps).split("|"))
        in_step = self.steps is None or any(
            int(each[0]) <= step <= int(each[-1]) for each in ranges
        )
        return (
            in_step and (chosen or not self.names or named(self.names)) and not named(self.exclude)
        )


def to_dump(given: "Dump | str | os.PathLike[str] | Sink | None") -> Dump | None:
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


class _Barred(Struct, forbid_unknown_fields=True):
    name: str
    pos: list[str] = []


class _Model(Struct, forbid_unknown_fields=True):
    model_name: str = ""
    layer: list[str] = []
    optype_blacklist: list[_Barred] = []
    opname_blacklist: list[_Barred] = []
    opname_range: list[Any] = []
    watcher_nodes: list[Any] = []


class _Settings(Struct, forbid_unknown_fields=True):
    dump_path: str = ""
    dump_mode: Literal["output", "input", "all"] = "output"
    dump_op_switch: Literal["off", "on"] = "off"
    dump_debug: Literal["off", "on"] = "off"
    dump_data: Literal["tensor", "stats"] = "tensor"
    dump_level: Literal["all", "op", "kernel"] = "all"
    dump_stats: tuple[str, ...] = STATISTICS[:-1]
    dump_step: str = ""
    dump_list: list[_Model] = []
    dump_scene: str = ""
    dump_kernel_data: str = "all"


class _File(Struct):
    """It is also `aclInit`'s file, whose other sections are not ours to judge."""

    dump: _Settings


_SCENES = {
    "aic_err_brief_dump": "args_exception", "lite_exception": "args_exception",
    "aic_err_norm_dump": "exception", "aic_err_detail_dump": "detail",
}  # fmt: skip


def _from_vendor(settings: _Settings) -> Dump:
    models, scene = settings.dump_list, settings.dump_scene
    barred = [each for model in models for each in model.optype_blacklist + model.opname_blacklist]
    if any(m.opname_range or m.watcher_nodes for m in models) or any(each.pos for each in barred):
        raise ValueError("opname_range, watcher_nodes and a blacklist's pos are not modelled")
    to_kinds([scene] * bool(scene), list(_SCENES), "dump_scene")
    kinds = ["operator"] * (bool(models) or settings.dump_op_switch == "on")
    kinds += ["overflow"] * (settings.dump_debug == "on") + [_SCENES[scene] for _ in scene[:1]]
    if len(kinds) > 1:
        raise ValueError(
            f"expected one kind of dump, as the vendor does, found {' and '.join(kinds)}"
        )
    if kinds and not (settings.dump_path or scene):
        raise ValueError("expected a dump_path")
    printed = [each.strip() for each in settings.dump_kernel_data.split(",")]
    if not kinds and printed == ["all"]:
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
        exclude=[each.name for each in barred],
        steps=settings.dump_step.replace(" ", "") or None,
        kernel_data=KERNEL_DATA if printed == ["all"] else printed,
    )
