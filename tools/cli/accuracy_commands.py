"""The work of `npuloop predict` and `npuloop calibrate`."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from ...device.chip import as_borrowed, built_in_name, load_chip
from ...device.errors import ArgumentError
from ...device.text import printable
from ...device.units import show_time
from ...scheduler.io.csvs import encode_csv
from ...scheduler.io.files import replacing
from ..accuracy.fit import cross_validate, fit, priced_ns
from ..accuracy.pricing import Pricing, accuracies, step_accuracy
from ..accuracy.profile_file import profile_toml
from ..accuracy.table import Row, read_table
from ..views.terminal import console, table

_ADDED_COLUMNS = ("predicted_us", "basis")
_MAX_REMARKS = 20


def predict(path: Path, chip: str | None) -> bool:
    """Print a table with its predicted times, and return whether any row could not be priced."""
    source = read_table(path)
    if chip:
        load_chip(chip)  # so that an unknown chip is an error before any row is priced
    pricing = Pricing(source.rows, lambda row: chip or _chip_of_row(row))
    kept = [
        at for at, name in enumerate(source.columns) if name.strip().lower() not in _ADDED_COLUMNS
    ]
    results = []
    _print_row([*(source.columns[at] for at in kept), *_ADDED_COLUMNS])
    for row, key, solution, _ in pricing.rows:
        added = (f"{solution.cost.ns / 1000:.3f}", solution.cost.basis) if solution else ("", "")
        _print_row([*(row.cells[at] for at in kept), *added])
        if solution and row.duration_us:
            ratio = solution.cost.ns / 1000 / row.duration_us
            results.append((pricing.chips[key].name, row.op, ratio))
    sys.stdout.flush()
    _print_errors(
        "Error against duration_us. Rows that the profile was fitted to flatter it.", results
    )
    if any(row.kernel and row.duration_us for row in source.rows):
        times = (
            (each.row, each.solution and each.solution.cost.ns / 1000) for each in pricing.rows
        )
        step = step_accuracy(times)
        print(
            f"Of {show_time(step.measured_us * 1000)} of kernels, {step.priced:.1%} is priced. The "
            f"sum is off by {step.error:+.1%}, and the absolute errors add up to "
            f"{step.absolute_error:.1%}.",
            file=sys.stderr,
        )
    return _print_remarks(pricing)


def calibrate(
    paths: list[Path], output: Path | None, chip: str | None, fresh: bool, folds: int | None
) -> bool:
    """Write profiles that are fitted to tables, and return whether any row could not be priced."""
    rows = [row for path in paths for row in read_table(path).rows]
    table_chips = {_profile_key(row.chip, fresh=False) for row in rows}
    chip_for_all_rows = None  # --chip, if the table does not name it
    if chip:
        load_chip(chip)  # so that an unknown chip is an error before any row is priced
        if _profile_key(chip, fresh=False) not in table_chips:
            if len(table_chips) > 1:
                known = ", ".join(sorted(table_chips))
                raise ArgumentError(f"--chip: expected one of the table's, {known}")
            chip_for_all_rows = chip
    pricing = Pricing(rows, lambda row: _profile_key(chip_for_all_rows or _chip_of_row(row), fresh))
    measured = pricing.measured()
    if not (samples := [sample for _, sample in measured]):
        _print_remarks(pricing)
        raise ArgumentError(
            f"{paths[0]}: expected rows of cube or vector operators with a duration_us"
        )
    counts = Counter(sample.chip for sample in samples)
    targets = _output_paths(
        [_profile_key(chip, fresh)] if chip else sorted(counts), pricing, output, paths
    )
    fitted = fit(pricing.chips, samples)
    first_of_family: dict[str, str] = {}
    for key, target in targets.items():
        start, lender = pricing.chips[key], None
        first = first_of_family.setdefault(start.family or key, key)
        if first != key and not (start.operators or pricing.chips[first].operators):
            start, lender = (
                replace(start, operators=as_borrowed(fitted[first]).operators),
                targets[first],
            )
        text = profile_toml(key, start, fitted[key], counts[key], target, lender)
        if target:
            with replacing(target, ArgumentError) as file:
                file.write(text.encode())
        else:
            print(text, end="", flush=True)
    if folds:
        title = f"Error on rows that were held out, in {folds} folds."
        predicted = cross_validate(pricing.chips, samples, folds)
    else:
        title = "Error on the rows that were fitted. For an honest figure, add --folds 5."
        predicted = [priced_ns(fitted[sample.chip], sample) for sample in samples]
    pairs = zip(measured, predicted, strict=True)
    _print_errors(title, [(fitted[s.chip].name, row.op, ns / s.ns) for (row, s), ns in pairs])
    for each in pricing.rows:
        if each.solution and not each.sample:
            why = "it does not run on the cube or vector cores"
            if not each.row.duration_us:
                why = "no duration"
            elif each.solution.cost.basis == "estimated":
                continue  # Any kernel of a profile can have an estimate, which has no factors.
            pricing.remarks[f"not fitted: {why}"].append(each.row.where)
    for target in filter(None, targets.values()):
        print(f"Wrote {target}", file=sys.stderr)
    return _print_remarks(pricing)


def _print_row(cells: list[str]) -> None:
    """Print a row of CSV. Control characters are escaped for a terminal, and kept for a file."""
    if sys.stdout.isatty():
        cells = [printable(cell) for cell in cells]
    print(encode_csv([cells]).decode().removesuffix("\r\n"))


def _chip_of_row(row: Row) -> str:
    if not row.chip:
        raise ArgumentError(f"{row.where}: expected a chip, in a column of that name or as --chip")
    return row.chip


def _profile_key(chip: str, fresh: bool) -> str:
    """Return the name or path that loads a chip. With `fresh`, a built-in chip is uncalibrated."""
    name = built_in_name(chip)
    if name and fresh:
        return f"base/{name.removeprefix('base/')}"
    return name or chip


def _output_paths(
    keys: list[str], pricing: Pricing, output: Path | None, sources: list[Path]
) -> dict[str, Path | None]:
    """Return the file to write for each chip, or None for standard output."""
    if output and output.is_dir():
        targets: dict[str, Path | None] = {key: output / f"{Path(key).stem}.toml" for key in keys}
    elif len(keys) == 1:
        targets = {keys[0]: output}
    else:
        names = ", ".join(pricing.chips[key].name for key in keys)
        raise ArgumentError(f"the table has {names}: pick one with --chip, or give -o a folder")
    inputs = {os.path.realpath(each) for each in (*map(str, sources), *pricing.chips)}
    for target in targets.values():
        if target and os.path.realpath(target) in inputs:
            raise ArgumentError(f"cannot write {target}: the new profile is made from that file")
    return targets


def _print_errors(title: str, results: Sequence[tuple[str, str, float]]) -> None:
    """Print the accuracy of results. Each is a chip, an operator, and predicted / measured time."""
    grid = table("chip", "op", ">rows", ">median", ">p90", ">bias")
    for each in accuracies(results):
        figures = str(each.rows), f"{each.median:.1%}", f"{each.p90:.1%}", f"{each.bias:+.1%}"
        grid.add_row(printable(each.chip), each.op, *figures)
    if results:
        console(stderr=True).print(title, grid, sep="\n")


def _print_remarks(pricing: Pricing) -> bool:
    """Print the commonest remarks on rows, and return whether any row could not be priced."""
    remarks = sorted(pricing.remarks.items(), key=lambda remark: -len(remark[1]))
    for what, places in remarks[:_MAX_REMARKS]:
        more = f" and {len(places) - 1} more" if len(places) > 1 else ""
        print(printable(f"{places[0]}{more}: {what}"), file=sys.stderr)
    if rest := sum(len(places) for _, places in remarks[_MAX_REMARKS:]):
        print(f"and {rest} more rows, for other reasons", file=sys.stderr)
    return any(each.solution is None for each in pricing.rows)
