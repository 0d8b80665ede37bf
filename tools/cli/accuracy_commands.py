"""What `npuloop predict` and `npuloop calibrate` do. Each says whether it left rows out."""

import csv
import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ...device.chip import Chip, built_in_name, load_chip
from ...device.errors import ArgumentError
from ...scheduler.io.csvs import guarded
from ...scheduler.io.files import replacing
from ..accuracy.fit import CONSTANTS, cross_validate, fit, priced_ns
from ..accuracy.pricing import Pricing, accuracies
from ..accuracy.table import Row, read_table
from ..views.terminal import console, printable, table

_ADDED = ("predicted_us", "basis")
_MOST_REMARKS = 20


def predict(path: Path, chip: str | None) -> bool:
    source = read_table(path)
    if chip:
        load_chip(chip)
    pricing = Pricing(source.rows, lambda row: chip or _named_chip(row))
    kept = [at for at, name in enumerate(source.columns) if name.strip().lower() not in _ADDED]
    writer, results = csv.writer(sys.stdout, lineterminator="\n"), []
    writer.writerow([*(guarded(source.columns[at]) for at in kept), *_ADDED])
    for row, key, solution in pricing.rows:
        added = (f"{solution.cost.ns / 1000:.3f}", solution.cost.basis) if solution else ("", "")
        writer.writerow([*(guarded(row.cells[at]) for at in kept), *added])
        if solution and row.duration_us:
            ratio = solution.cost.ns / 1000 / row.duration_us
            results.append((pricing.chips[key].name, row.op, ratio))
    sys.stdout.flush()
    _report("Error against duration_us. Rows that the profile was fitted to flatter it.", results)
    return _remark(pricing)


def calibrate(
    path: Path, output: Path | None, chip: str | None, fresh: bool, folds: int | None
) -> bool:
    rows = read_table(path).rows
    named = {_key(row.chip, False) for row in rows}
    alone = chip and _key(chip, False) not in named
    if chip and load_chip(chip) and alone and len(named) > 1:
        raise ArgumentError(f"--chip: expected one of the table's, {', '.join(sorted(named))}")
    pricing = Pricing(rows, lambda row: _key(chip if chip and alone else _named_chip(row), fresh))
    measured = [(each.row, sample) for each in pricing.rows if (sample := each.sample)]
    if not (samples := [sample for _, sample in measured]):
        _remark(pricing)
        raise ArgumentError(f"{path}: expected rows of cube or vector operators with a duration_us")
    counts = Counter(sample.chip for sample in samples)
    targets = _targets([_key(chip, fresh)] if chip else sorted(counts), pricing, output, path)
    fitted = fit(pricing.chips, samples)
    for key, target in targets.items():
        text = _profile(key, pricing.chips[key], fitted[key], counts[key], target)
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
    _report(title, [(fitted[s.chip].name, row.op, ns / s.ns) for (row, s), ns in pairs])
    for each in pricing.rows:
        if each.solution and not each.sample:
            why = (
                "it does not run on the cube or vector cores"
                if each.row.duration_us
                else "no duration"
            )
            pricing.remarks[f"not fitted: {why}"].append(each.row.where)
    for target in filter(None, targets.values()):
        print(f"Wrote {target}", file=sys.stderr)
    return _remark(pricing)


def _named_chip(row: Row) -> str:
    if not row.chip:
        raise ArgumentError(f"{row.where}: expected a chip, in a column of that name or as --chip")
    return row.chip


def _key(chip: str, fresh: bool) -> str:
    name = built_in_name(chip)
    return f"base/{name.removeprefix('base/')}" if name and fresh else name or chip


def _targets(
    keys: list[str], pricing: Pricing, output: Path | None, source: Path
) -> dict[str, Path | None]:
    if output and output.is_dir():
        targets: dict[str, Path | None] = {key: output / f"{Path(key).stem}.toml" for key in keys}
    elif len(keys) == 1:
        targets = {keys[0]: output}
    else:
        names = ", ".join(pricing.chips[key].name for key in keys)
        raise ArgumentError(f"the table has {names}: pick one with --chip, or give -o a folder")
    inputs = {source.resolve(), *(Path(key).resolve() for key in pricing.chips)}
    for target in targets.values():
        if target and target.resolve() in inputs:
            raise ArgumentError(f"cannot write {target}: the new profile is made from that file")
    return targets


def _profile(key: str, start: Chip, fitted: Chip, rows: int, target: Path | None) -> str:
    parent = built_in_name(key) or os.path.relpath(key, target.parent if target else None)
    lines = [
        f"# Written by `npuloop calibrate`, from {rows} measurements of this chip.",
        f"name = {json.dumps(fitted.name, ensure_ascii=False)}",
        f"extends = {json.dumps(parent, ensure_ascii=False)}",
        "\n[fitted]",
        *(
            f"{n} = {getattr(fitted, n):g}"
            for n in CONSTANTS
            if getattr(fitted, n) != getattr(start, n)
        ),
        "\n[operators]",
    ]
    for name, factors in fitted.operators.items():
        if factors != start.operators.get(name):
            fields = msgspec.to_builtins(factors) | {"rows": factors.rows}
            lines.append(f"{name} = {{ {', '.join(f'{k} = {v}' for k, v in fields.items())} }}")
    return "\n".join([*lines, ""])


def _report(title: str, results: Sequence[tuple[str, str, float]]) -> None:
    grid = table("chip", "op", ">rows", ">median", ">p90", ">bias")
    for each in accuracies(results):
        figures = str(each.rows), f"{each.median:.1%}", f"{each.p90:.1%}", f"{each.bias:+.1%}"
        grid.add_row(printable(each.chip), each.op, *figures)
    if results:
        console(stderr=True).print(title, grid, sep="\n")


def _remark(pricing: Pricing) -> bool:
    remarks = sorted(pricing.remarks.items(), key=lambda remark: -len(remark[1]))
    for what, places in remarks[:_MOST_REMARKS]:
        more = f" and {len(places) - 1} more" * (len(places) > 1)
        print(printable(f"{places[0]}{more}: {what}"), file=sys.stderr)
    if rest := sum(len(places) for _, places in remarks[_MOST_REMARKS:]):
        print(f"and {rest} more rows, for other reasons", file=sys.stderr)
    return any(each.solution is None for each in pricing.rows)
