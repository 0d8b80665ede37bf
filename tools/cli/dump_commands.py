"""`npuloop dump`: the commands that read npuloop's dumps and the vendor's."""

import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from typer import Argument, Option

from ...device.dtypes import Array
from ...device.errors import DumpError
from ...device.text import printable
from ...scheduler.debug.dumps.format import DumpedTensor, DumpFile
from ...scheduler.debug.dumps.statistics import numbers, shown
from ...scheduler.io.files import replacing
from ..dumps.compare import compare_dumps
from ..dumps.reading import Dumped, read_dumps
from ..views.terminal import console, print_json, table
from .trace_commands import Json

app = typer.Typer(help="List, show, convert and compare dumps.")
DumpPath = Annotated[Path, Argument(metavar="PATH", help="A dump file, or a folder of them.")]
_STATISTICS = ("Min", "Max", "Avg", "Nan", "Negative Inf", "Positive Inf")


@app.command("list")
def list_dumps(path: DumpPath, json: Json = False) -> None:
    """List dumps in the order they were taken."""
    if json:
        return print_json([_public_fields(each) for each in _dumps_in(path)])
    grid = table("name", "type", ">device", ">stream", ">task", "holds", "file")
    for each in _dumps_in(path):
        ids = ("" if id is None else str(id) for id in (each.device, each.stream_id, each.task_id))
        file = printable(_relative_path(each, path))
        grid.add_row(printable(each.name), printable(each.type), *ids, _content(each), file)
    return console().print(grid)


@app.command()
def show(
    path: DumpPath,
    name: Annotated[str | None, Argument(help="In a folder, an operator's name or type.")] = None,
    json: Json = False,
) -> None:
    """Show the tensors of a dump, or of every dump in a folder."""
    chosen = [each for each in _dumps_in(path) if name in (None, each.name, each.type)]
    if not chosen:
        raise DumpError(f"no dump in {path} is named {name!r}; `npuloop dump list` has the names")
    if json:
        return print_json(
            [
                _fault_and_attributes(each) | _public_fields(each) | {"tensors": each.statistics()}
                for each in chosen
            ]
        )
    for each in chosen:
        _print_statistics(each)
        if len(chosen) == 1 and each.has_tensors:
            for role, index, tensor in _tensors(each.read()):
                print(f"{role} {index}\n{np.array2string(tensor.array, threshold=64)}")
    return None


@app.command()
def convert(
    path: DumpPath,
    output: Annotated[Path, Option("-o", "--output", help="The folder to write in.")] = Path(),
) -> None:
    """Write each tensor as FILE.input.0.npy and so on. Types that numpy lacks are widened."""
    count = 0
    for each in filter(lambda each: each.has_tensors, _dumps_in(path)):
        file = each.read()
        stem = output / _relative_path(each, path)
        try:
            stem.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DumpError(f"cannot write in {output}: {error.strerror}") from None
        for role, index, tensor in _tensors(file):
            data = io.BytesIO()  # numpy cannot write to a pipe itself
            np.save(data, _in_numpy_dtype(tensor), allow_pickle=False)
            with replacing(stem.with_name(f"{stem.name}.{role}.{index}.npy"), DumpError) as out:
                out.write(data.getbuffer())
            count += 1
    if not count:
        raise DumpError(f"expected tensors in {path}, found only statistics or none")
    print(f"Wrote {count} tensors in {output}", file=sys.stderr)


@app.command()
def compare(
    reference: Annotated[Path, Argument(help="The dumps of a good run.")],
    other: Annotated[Path | None, Argument(help="With none, find the first overflow.")] = None,
    rtol: Annotated[float | None, Option(help="By default, it suits the dtype.")] = None,
    atol: Annotated[float | None, Option(help="By default, rtol of a typical element.")] = None,
    json: Json = False,
) -> None:
    """Name the first operator whose outputs differ or turn NaN. Exits with 1 if there is one."""
    found = compare_dumps(reference, other, rtol, atol)
    if json:
        print_json(vars(found) | {"first": found.first and _public_fields(found.first)})
    else:
        print(found)
    raise typer.Exit(int(found.first is not None))


def _dumps_in(path: Path) -> list[Dumped]:
    if not (found := read_dumps(path)):
        raise DumpError(f"expected dumps in {path}, found none")
    return found


def _content(dumped: Dumped) -> str:
    if dumped.is_fault:
        return "a fault"
    return "tensors" if dumped.has_tensors else "statistics"


def _print_statistics(dumped: Dumped) -> None:
    grid = table("tensor", "type", ">min", ">max", ">mean", ">NaN", ">-inf", ">+inf")
    for row in dumped.statistics():
        figures = (shown(float(f"{row[name]:.5g}")) if name in row else "" for name in _STATISTICS)
        kind = printable(f"{row['dtype']}{list(row['shape'])} {row['format']}")
        grid.add_row(printable(f"{row['role']} {row['index']}"), kind, *figures)
    lines = [dumped.path]
    for key, text in _fault_and_attributes(dumped).items():
        lines += (f"{key}: {line}" for line in text.splitlines())
    console().print(*map(printable, lines), grid, "", sep="\n")


def _tensors(file: DumpFile) -> Iterator[tuple[str, int, DumpedTensor]]:
    """Yield each input and then each output, with its role and its index."""
    for role, tensors in (("input", file.inputs), ("output", file.outputs)):
        for index, tensor in enumerate(tensors):
            yield role, index, tensor


def _in_numpy_dtype(tensor: DumpedTensor) -> Array:
    """Return a tensor's values, widened to a type of numpy's own if numpy lacks the tensor's."""
    if tensor.array.dtype.isbuiltin == 1 or (values := numbers(tensor)) is None:
        return tensor.array
    name = str(tensor.dtype)
    if "int" in name:
        return values.astype(np.int8)
    return values.astype(np.complex64 if "complex" in name else np.float32)


def _relative_path(dumped: Dumped, root: Path) -> str:
    return str(Path(dumped.path).relative_to(root if root.is_dir() else root.parent))


def _public_fields(dumped: Dumped) -> dict[str, Any]:
    return {name: value for name, value in vars(dumped).items() if not name.startswith("_")}


def _fault_and_attributes(dumped: Dumped) -> dict[str, str]:
    file = dumped.read() if dumped.has_tensors else None
    return {"fault": file.message, **file.attributes} if file else {}
