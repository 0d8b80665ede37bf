"""Chip profiles: every constant of a chip, read from TOML, with where each comes from."""

import difflib
import functools
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from .errors import ArgumentError
from .units import show_bytes

Basis = Literal["documented", "measured", "fitted", "assumed"]
"""Where the value of a constant comes from."""

# The ranges that a profile's constants must lie in.
Count = Annotated[int, Meta(ge=1, le=2**62)]
Cores = Annotated[int, Meta(ge=1, le=4096)]
Extra = Annotated[int, Meta(ge=0, le=10**12)]
Rate = Annotated[float, Meta(ge=1e-6, le=1e12)]
"""A rate is in GB/s, or bytes per nanosecond, unless its name says otherwise."""

Share = Annotated[float, Meta(ge=1e-6, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]

_BUILT_IN = Path(__file__).with_name("chips")
_OTHER_NAMES = {"910_9391": "A3", "910_9392": "A3"}
_MAX_FILE_BYTES = 2**20
_MAX_DEPTH = 32
# The time and memory that tomllib needs grow with the square of the parts of a dotted key.
_DEEP_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{_MAX_DEPTH}}}"""
)


class Factors(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """How one operator differs from the chip's typical one, as `npuloop calibrate` found."""

    rows: Extra = 0
    """How many measurements of this chip itself, not of a related one, the factors come from."""
    start: Rate = 1.0
    """Scales the time to start the cores and to set up."""
    compute: Rate = 1.0
    """Scales the compute cycles."""
    row: Rate = 1.0
    """Scales the cost of each row and of each burst."""
    memory: Rate = 1.0
    """Scales the time that the memory needs, down to that of its full bandwidth."""
    missed: Rate = 1.0
    """Scales the share of the inputs that misses L2, in a profile of version 1."""


class Chip(Struct, frozen=True, kw_only=True):
    """The constants of one chip. Each is explained beside its value in chips/base/910B2.toml."""

    name: str
    family: str = ""
    version: Literal[1, 2] = 2
    """The model that its operators' factors were fitted for. Version 1 does not track L2."""
    basis: dict[str, Basis]
    operators: dict[str, Factors] = {}

    cube_cores: Cores
    vector_cores: Cores
    aicpu_cores: Cores
    clock_mhz: Rate
    max_streams: Count
    queue_depth: Count
    lowest_priority: Extra

    memory_bytes: Count
    l2_bytes: Count
    ub_bytes: Count
    l1_bytes: Count
    l0a_bytes: Count
    l0b_bytes: Count
    l0c_bytes: Count
    memory_gb_s: Rate
    l2_gb_s: Rate

    address_alignment: Count
    malloc_granule_bytes: Count
    malloc_padding_bytes: Extra
    huge_above_bytes: Extra
    huge_page_bytes: Count
    giant_page_bytes: Count

    h2d_engines: Cores
    d2h_engines: Cores
    d2d_engines: Cores
    h2d_gb_s: Rate
    d2h_gb_s: Rate
    d2d_gb_s: Rate
    h2d_start_ns: Extra
    d2h_start_ns: Extra
    d2d_start_ns: Extra
    copy_burst_bytes: Count
    link_gb_s: Rate
    link_start_ns: Extra
    peer_notify_ns: Extra

    server_cards: Cores
    link_is_switched: bool
    collective_start_ns: Extra
    collective_step_ns: Extra
    gather_share: Share
    reduce_share: Share
    roce_gb_s: Rate
    roce_step_ns: Extra
    pipelined_gather_bytes: Extra
    pipelined_reduce_bytes: Extra

    dma_block_bytes: Annotated[int, Meta(ge=16, le=2**62)]  # it holds the widest element
    dma_max_rows: Annotated[int, Meta(ge=32, le=2**62)]
    dma_max_row_bytes: Annotated[int, Meta(ge=32, le=2**62)]
    dma_max_gm_gap: Count
    dma_max_ub_gap: Count
    dma_max_loop: Count
    dma_loop_axes: Extra
    dma_has_compact: bool
    dma_rereads_rows: bool

    kernel_start_ns: Extra
    core_start_ns: Extra
    core_share_bytes: Count
    dma_start_ns: Extra
    vector_load_gb_s: Rate
    vector_store_gb_s: Rate
    cube_load_gb_s: Rate
    cube_store_gb_s: Rate
    vector_bytes: Count
    vector_start_cycles: Extra
    vector_has_bfloat16: bool
    has_saturation: bool
    cube_block: Count
    cube_float32_depth: Count
    aicpu_start_ns: Extra
    aicpu_step_ns: Rate

    lead: Amount
    ramp: Amount
    setup_ns: Amount
    l2_kept: Share
    missed: Amount
    vector_memory_share: Share
    cube_memory_share: Share
    turnaround: Amount
    vector_slowdown: Rate
    cube_slowdown: Rate
    cube_exposed: Amount
    row_cycles: Amount
    burst_ns: Amount
    emulated_cycles: Amount
    vector_unaligned: Rate
    cube_unaligned: Rate
    write_back: Amount

    flag_ids: Count
    print_area_bytes: Count
    signal_ids: Count
    mmad_ordered_blocks: Count
    issue_cycles: Extra
    scalar_access_cycles: Extra
    scalar_line_bytes: Count
    barrier_ns: Extra
    vector_slow_lanes: Count
    vector_reduce_cycles: Count
    ub_bank_groups: Count
    ub_bank_bytes: Count
    cube_start_cycles: Extra
    cube_has_direct_paths: bool
    l0a_bytes_a_cycle: Count
    l0b_bytes_a_cycle: Count
    dma_interval_ns: Extra
    memory_latency_ns: Extra
    request_bytes: Count
    request_ns: Rate
    line_bytes: Count
    uncached_burst_bytes: Count
    full_rate_bytes: Count
    short_copy_factor: Rate
    same_address_factor: Rate

    bt_bytes: Count
    bt_block_bytes: Count
    table_bytes_a_cycle: Count
    vector_gather_lanes: Count
    vector_gather_mask_cycles: Count
    vector_sort_lanes: Count
    vector_merge_pairs: Count
    vector_has_all_widths: bool
    cube_has_int4: bool
    cube_has_more_conversions: bool

    launch_call_ns: Extra
    operator_call_ns: Extra
    enqueue_share: Amount
    dequeue_share: Amount
    replay_call_ns: Extra
    copy_call_ns: Extra
    blocking_copy_call_ns: Extra
    record_call_ns: Extra
    wait_call_ns: Extra
    query_call_ns: Count  # at no cost, a polling loop would never see time pass
    sync_call_ns: Extra
    create_call_ns: Extra
    destroy_call_ns: Extra
    malloc_call_ns: Extra
    free_call_ns: Extra
    wake_ns: Extra

    def __hash__(self) -> int:
        return hash(self.name)


_CONSTANTS = Chip.__struct_fields__[Chip.__struct_fields__.index("cube_cores") :]
_ADDED_LATER = (
    "write_back",
    "enqueue_share",
    "dequeue_share",
    *_CONSTANTS[_CONSTANTS.index("server_cards") : _CONSTANTS.index("dma_block_bytes")],
    *_CONSTANTS[_CONSTANTS.index("bt_bytes") : _CONSTANTS.index("launch_call_ns")],
)
"""A whole profile of version 1 lacks these constants, and takes them from the 910B."""


def built_in_chips() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load_chip(chip: str | os.PathLike[str]) -> Chip:
    """Load a built-in chip by name, or a profile by path. Raises `ArgumentError` if that fails."""
    return _load(_locate(chip, Path()), ())


def built_in_name(chip: str) -> str | None:
    """The standard spelling of a built-in chip's name, or None if there is no such chip.

    The result is like "910B2", or "base/910B2" for that chip without its operators' calibration.
    """
    base = "base/" if chip.startswith("base/") else ""
    name = chip.removeprefix(base).strip().upper().removeprefix("ASCEND").lstrip(" _-")
    name = _OTHER_NAMES.get(name, name)
    return base + name if name in built_in_chips() else None


def _locate(chip: object, folder: Path) -> Path:
    if isinstance(chip, str) and (name := built_in_name(chip)):
        return _BUILT_IN / f"{name}.toml"
    if isinstance(chip, str | os.PathLike) and os.path.isfile(folder / chip):
        return folder / chip
    found = os.fspath(chip) if isinstance(chip, os.PathLike) else chip
    raise ArgumentError(
        f"unknown chip {found!r}: expected {', '.join(built_in_chips())} "
        "or the path of a TOML profile"
    )


def _load(
    path: Path,
    extended_by: tuple[Path, ...],
    lender: Chip | None = None,
    is_version_1: bool = False,
) -> Chip:
    """Read a profile, on top of the one that it extends. `extended_by` led to this one.

    What no profile of the chain states comes from `lender`, the chip that `borrows` names. The
    first profile of the chain to name one decides it. `is_version_1` says that one of them has
    factors of that version.
    """
    try:
        if path.resolve() in extended_by:
            raise ValueError("it extends itself")
        if len(extended_by) >= _MAX_DEPTH:
            raise ValueError(f"expected a chain of at most {_MAX_DEPTH} profiles, found more")
        table = _read(path)
        fields: dict[str, Any] = {"basis": {}, "operators": {}}
        chain = (*extended_by, path.resolve())
        stated = table.pop("version", 1 if "operators" in table else None)
        is_version_1 = is_version_1 or stated == 1
        if "borrows" in table:
            named = _locate(table.pop("borrows"), path.parent)
            lender = lender or as_borrowed(_load(named, chain))
        if "extends" in table:
            parent = _locate(table.pop("extends"), path.parent)
            parent = _as_of_version_1(parent) if is_version_1 else parent
            fields = msgspec.structs.asdict(_load(parent, chain, lender, is_version_1))
        elif lender:
            fields = msgspec.structs.asdict(lender)
        if stated is not None and not fields["operators"]:  # The first factors decide the model.
            fields["version"] = stated
        fields["name"] = table.pop("name", path.stem)
        fields["family"] = table.pop("family", fields.get("family", ""))
        operators = msgspec.convert(table.pop("operators", {}), dict[str, Any])
        for name, factors in operators.items():
            if stated != 1 and name in fields["operators"] and isinstance(factors, dict):
                factors = msgspec.structs.asdict(fields["operators"][name]) | factors
            fields["operators"][name] = factors
        for constant, (value, basis) in _constants_with_basis(table).items():
            fields[constant] = value
            fields["basis"][constant] = basis
        if lacking := [constant for constant in _ADDED_LATER if constant not in fields]:
            typical = load_chip("base/910B2")
            fields |= {constant: getattr(typical, constant) for constant in lacking}
            fields["basis"] |= dict.fromkeys(lacking, "assumed")
        if missing := [constant for constant in _CONSTANTS if constant not in fields]:
            raise ValueError(
                f"expected every constant, but {len(missing)} are missing, {missing[0]} first; "
                'to change only some, begin with extends = "910B2"'
            )
        return msgspec.convert(fields, Chip)
    except UnicodeDecodeError as error:
        raise ArgumentError(f"chip profile {path}: expected UTF-8 text ({error})") from None
    except RecursionError:
        raise ArgumentError(f"chip profile {path}: it is nested far too deeply") from None
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise ArgumentError(f"chip profile {path}: {error}") from None


def _as_of_version_1(path: Path) -> Path:
    """Factors that were fitted on top of a built-in chip hold only with that chip as it was."""
    earlier = _BUILT_IN / "v1" / path.name
    return earlier if path.parent == _BUILT_IN and earlier.is_file() else path


def as_borrowed(chip: Chip) -> Chip:
    """Return a chip's figures as they count on another chip, where none of them was measured."""
    basis = {name: "assumed" if each != "documented" else each for name, each in chip.basis.items()}
    operators = {name: replace(factors, rows=0) for name, factors in chip.operators.items()}
    return replace(chip, basis=basis, operators=operators)


def _read(path: Path) -> dict[str, Any]:
    if (size := path.stat().st_size) > _MAX_FILE_BYTES:
        raise ValueError(f"expected at most {show_bytes(_MAX_FILE_BYTES)}, found {size} bytes")
    if deep := _DEEP_KEY.search(text := path.read_text("utf-8-sig")):
        line = text.count("\n", 0, deep.start()) + 1
        raise ValueError(f"line {line}: expected a key of at most {_MAX_DEPTH} parts, found more")
    return dict(_parsed(text))


_parsed = functools.lru_cache(maxsize=32)(tomllib.loads)
"""Each simulation loads its chip from several files. The tables must not be changed."""


def _constants_with_basis(table: dict[str, Any]) -> dict[str, tuple[Any, str]]:
    """Each constant's value and basis. A constant under no heading counts as "assumed"."""
    constants: dict[str, tuple[Any, str]] = {}
    for key, value in table.items():
        if isinstance(value, dict) and key not in get_args(Basis):
            raise ValueError(f"expected {', '.join(get_args(Basis))} or operators, found [{key}]")
        basis, entries = (key, value) if isinstance(value, dict) else ("assumed", {key: value})
        for constant, figure in entries.items():
            if constant not in _CONSTANTS:
                raise ValueError(f"unknown constant {constant!r}; {_hint(constant)}")
            if constant in constants:
                raise ValueError(f"{constant} is given twice")
            constants[constant] = figure, basis
    return constants


def _hint(key: str) -> str:
    if key in ("name", "family", "version", "extends", "borrows"):
        return "it belongs above the first heading"
    close = difflib.get_close_matches(key.lower(), [*_CONSTANTS, "extends", "borrows"], 1)
    return f"did you mean {close[0]!r}?" if close else "`npuloop chips 910B2` lists them"
