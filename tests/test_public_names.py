"""docs/reference.md lists every public name. Once released, a line there may only be added to."""

import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import typer.main

import npuloop as npu
from npuloop import kernels, ops, testing
from npuloop.kernels.definitions.problem import BaseOperator
from npuloop.kernels.operators.operator import Operator
from npuloop.kernels.tile.execution import Launch
from npuloop.kernels.tile.instructions import VECTOR
from npuloop.kernels.tile.launch import Kernel
from npuloop.scheduler.trace.model import Lane, MemoryChange, Report, Site, Span
from npuloop.tools.cli.app import app

REFERENCE = Path(__file__).parent.parent / "docs" / "reference.md"
BUILT_BY_USERS = [
    "Simulation",
    "Dump",
    "DataBuffer",
    "MemorySink",
    "Spec",
    "StagePlan",
    "StubEngine",
    "Tiling",
]
OPAQUE = ["BaseOperator", "Chip", "Factors", "Layout"]
LAUNCH_OPTIONS = ["out", "stream", "tiling"]
"""The reference says once that every operator takes these, and leaves them out of its lines."""


def signature(function, omit=()):
    def bare(parameter):
        default = parameter.default
        if isinstance(default, enum.Enum):
            default = default.name
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    listed = [bare(each) for each in parameters if each.name not in ("self", *omit)]
    return str(inspect.Signature(listed))


def members(kind):
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("npuloop"):
            found |= inspect.get_annotations(base)
            assigned = re.findall(
                r"self\.([a-z]\w*)\b(?=[^(\n]*[^=!<>]=[^=])", source_of_init(base)
            )
            found |= dict.fromkeys(assigned) | {
                name: member
                for name, member in vars(base).items()
                if name not in found or inspect.isfunction(member)
            }
    return {name: member for name, member in found.items() if not name.startswith("_")}


def source_of_init(kind):
    init = vars(kind).get("__init__")
    is_written = inspect.isfunction(init) and not dataclasses.is_dataclass(kind)
    return inspect.getsource(init) if is_written and not issubclass(kind, BaseOperator) else ""


def describe(name, thing):
    if isinstance(thing, Kernel):
        return [name + signature(thing.function)]
    if isinstance(thing, Operator):
        return [name + signature(thing, omit=LAUNCH_OPTIONS)]
    if not inspect.isclass(thing):
        return [name + signature(thing)]
    if issubclass(thing, enum.Enum):
        return wrapped(name, thing.__members__)
    found = members(thing)
    methods = {
        key: getattr(thing, key)
        for key in found
        if inspect.isroutine(getattr(thing, key, None))
        and not isinstance(found[key], functools.cached_property)
    }
    head = name + (signature(thing) if thing.__name__ in BUILT_BY_USERS else "")
    attributes = wrapped("  has", sorted(found.keys() - methods.keys()))
    if thing is kernels.Core:  # these methods share one line, and have their own test
        attributes += wrapped("  vector instructions", sorted(methods.keys() & VECTOR.keys()))
        methods = {key: method for key, method in methods.items() if key not in VECTOR}
    return [head, *attributes, *(f"  .{key}{signature(methods[key])}" for key in sorted(methods))]


def wrapped(label, names):
    return textwrap.wrap(
        " ".join(names), 100, initial_indent=f"{label}: ", subsequent_indent="    ",
        break_on_hyphens=False,
    )  # fmt: skip


def handed_out(things):
    """The classes that public calls and attributes lead to, by their annotations."""
    modules = pkgutil.walk_packages(npu.__path__, "npuloop.")
    classes = {
        (module.name, name): kind
        for module in modules
        if not re.search(r"\.tools\.(?!traces|dumps)|\.traces\.imports", module.name)
        for name, kind in vars(importlib.import_module(module.name)).items()
        if inspect.isclass(kind) and kind.__module__ == module.name and name not in OPAQUE
    }
    sim = npu.Simulation()
    found = [
        *things,
        type(sim.faults),
        type(sim.dump),
        Span,
        Lane,
        Site,
        MemoryChange,
        Report,
        Operator,
        Launch,
    ]
    for thing in found:
        parts = members(thing).values() if inspect.isclass(thing) else [thing]
        getters = [getattr(part, "fget", None) or getattr(part, "func", part) for part in parts]
        hints = [
            each.__annotations__.get("return") if inspect.isfunction(each) else each
            for each in getters
        ]
        words = set(
            re.findall(r"\w+", str([hint for hint in hints if not inspect.isdatadescriptor(hint)]))
        )
        found += [
            kind for (_, name), kind in classes.items() if name in words and kind not in found
        ]
    return sorted(found[len(things) :], key=lambda kind: kind.__name__)


def commands(name, command):
    options = [flag for each in command.params for flag in each.opts + each.secondary_opts]
    words = [flag if flag.startswith("-") else flag.upper() for flag in options]
    lines = wrapped(name, words) if words else []
    for key, subcommand in sorted(getattr(command, "commands", {}).items()):
        lines += commands(f"{name} {key}", subcommand)
    return lines


def listings():
    modules = npu, ops, kernels, kernels.library, testing
    named = {
        module.__name__: {
            name: thing
            for name in module.__all__
            if not inspect.ismodule(thing := getattr(module, name))
        }
        for module in modules
    }
    everything = [thing for names in named.values() for thing in names.values()]
    named["What calls return"] = {kind.__name__: kind for kind in handed_out(everything)}
    sections = {
        title: [line for each in names.items() for line in describe(*each)]
        for title, names in named.items()
    }
    return sections | {"Commands": commands("npuloop", typer.main.get_command(app))}


def test_the_reference_lists_exactly_what_is_public():
    listed = re.findall(r"## ([^\n]+)\n\n```\n(.*?)\n```", REFERENCE.read_text("utf-8"), re.DOTALL)
    assert {title: block.splitlines() for title, block in listed} == listings()


@pytest.mark.parametrize("name", ["Simulation", "Trace", "ops", "Tensor", "timeline"])
def test_a_name_loads_first_and_without_the_extras(name):
    extras = "{'torch', 'simpy', 'google', 'pytest', 'ml_dtypes'}"
    script = f"import sys; from npuloop import {name}; print(*sys.modules.keys() & {extras})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"


def documented_callables():
    """Each public class, function, method and property, under the name that a user knows."""
    modules = npu, ops, kernels, kernels.library, testing
    things = [getattr(module, name) for module in modules for name in module.__all__]
    things = [thing for thing in things if not inspect.ismodule(thing)]
    for thing in things + handed_out(things):
        name = getattr(thing, "__name__", None) or repr(thing)
        yield name, thing
        for key in members(thing) if inspect.isclass(thing) else ():
            member = inspect.getattr_static(thing, key, None)
            if isinstance(member, property) or inspect.isroutine(member):
                yield f"{name}.{key}", getattr(thing, key)


def test_every_public_name_has_a_docstring_that_names_its_arguments():
    lacking = []
    for name, thing in documented_callables():
        text = thing.__doc__ if inspect.isclass(thing) else inspect.getdoc(thing)
        if not text or text.startswith(f"{name}("):  # which is what a dataclass gets by default
            lacking.append(name)
        elif inspect.isfunction(thing) or isinstance(thing, Operator):
            arguments = inspect.signature(thing).parameters.keys() - {"self"}
            lacking += [f"{name}: {each}" for each in arguments if each not in text]
    assert lacking == []
