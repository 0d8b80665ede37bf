"""Collectives over a group of devices, with real values and the time of a ring."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from msgspec.structs import replace

from ...device.cost import ring_cost
from ...device.dtypes import Array
from ...device.errors import ArgumentError, Code, NpuError, expect, whole_number
from ...device.memory import View
from ..api.device import Device
from ..api.functions import get_device
from ..api.stream import Stream
from ..api.tensor import Tensor, view_on
from ..core.clock import Action, Clock, suspend
from ..core.resources import Hardware
from ..core.task import Gate, Task
from ..core.vector_clock import merged
from ..debug.faults import fail
from ..host.runtime import exclusive

if TYPE_CHECKING:
    from ..host.runtime import Host

Reduction = Literal["sum", "prod", "max", "min"]
_REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum,
}  # fmt: skip
_Values = Callable[[list[Array]], Sequence[Array]]
"""From the inputs of the ranks that have one, what each rank that has an output gets."""


class _Meeting:
    """One collective, as all its ranks see it."""

    def __init__(self, title: str, first: "_Part", site: int) -> None:
        self.title, self.first, self.site = title, first, site
        self.parts: dict[int, _Part] = {}
        self.tasks: dict[int, Task] = {}
        self.arrived: dict[int, tuple[Task, Action]] = {}
        self.computed = False


class _Part(Gate):
    """One rank's call. A graph may replay it, so it joins a meeting each time it is queued."""

    def __init__(
        self, group: "Group", rank: int, ranks: tuple[int, ...], channel: Hashable, terms: str,
        source: View | None, target: View | None, values: _Values,
    ) -> None:  # fmt: skip
        self._group, self._host = group, group._host
        self.rank, self.ranks, self.channel, self.terms = rank, ranks, channel, terms
        self.source, self.target, self._values = source, target, values
        self._meetings: dict[Task, _Meeting] = {}

    def queued(self, task: Task) -> None:
        self._meetings[task] = meeting = self._group._meeting(self, task.site)
        meeting.tasks[self.rank] = task
        if chance := self._host.chance:
            task.cost = replace(task.cost, ns=chance.latency(task.cost.ns))
        task.run = functools.partial(self._compute, meeting)

    async def enter(self, task: Task) -> Sequence[Task]:
        meeting = self._meetings[task]
        # What comes before this rank's arrival comes before every rank's end.
        arrival = Task("", "", id=task.id - 1, actor=task.actor, call=task.id)
        arrival.known = merged(task.actor.known, task.known or {})

        def arrive(resume: Action) -> None:
            meeting.arrived[self.rank] = arrival, resume
            if len(meeting.arrived) == len(self.ranks):
                self._begin(meeting)

        await suspend(arrive)
        del self._meetings[task]
        return [other for other, _ in meeting.arrived.values() if other is not arrival]

    def _begin(self, meeting: _Meeting) -> None:
        links = [self._group.devices[rank]._hardware for rank in self.ranks]
        links = links[:1] if self.channel else links  # a send needs only its own way
        resumes = [resume for _, resume in meeting.arrived.values()]
        start_together(self._host.clock, links, meeting.tasks.values(), resumes)

    def _compute(self, meeting: _Meeting) -> None:
        for rank, task in meeting.tasks.items():
            if not meeting.computed and (task.discarded or task.failure or task.run is fail):
                raise NpuError(f"rank {rank} {'was aborted' if task.discarded else 'failed'}")
        if meeting.computed or not self._host.values:
            return
        meeting.computed = True
        parts = [meeting.parts[rank] for rank in self.ranks]
        with np.errstate(all="ignore"):
            results = self._values([part.source.array().copy() for part in parts if part.source])
            for target, result in zip([p.target for p in parts if p.target], results, strict=False):
                target.array(overwrite=True)[...] = result.reshape(target.layout.shape)

    def describe(self, task: Task) -> str:
        meeting = self._meetings[task]
        missing = [
            f"rank {rank}{_excuse(meeting.tasks.get(rank))}"
            for rank in self.ranks
            if rank not in meeting.arrived
        ]
        return f"is rank {self.rank} in {meeting.title}, and needs {', '.join(missing)}"


def start_together(
    clock: Clock, links: Sequence[Hardware], tasks: Collection[Task], resumes: Iterable[Action]
) -> None:
    """A link carries one collective at a time, at the pace of its slowest rank."""
    ns = max(task.cost.ns for task in tasks)
    for task in tasks:
        task.cost = replace(task.cost, ns=ns)
    start = max([clock.now, *(hardware.ring_free_ns for hardware in links)])
    for hardware in links:
        hardware.ring_free_ns = start + ns
    for resume in resumes:
        clock.at(start, resume)


def _excuse(task: Task | None) -> str:
    return " (which was aborted)" * task.discarded if task else " (which has not called it)"


class Group:
    """Every rank makes the same calls in the same order. The stream's device is the rank."""

    def __init__(self, devices: Sequence[Device], name: str) -> None:
        self.devices, self.name = tuple(devices), name
        self._host: Host = devices[0]._host
        self._calls = Counter[tuple[Hashable, int]]()
        self._open: dict[tuple[Hashable, int], _Meeting] = {}

    def all_reduce(
        self, tensor: Tensor, op: Reduction = "sum", *, stream: Stream | None = None
    ) -> None:
        """In place."""
        reduce, n = _reduction(op), len(self.devices)
        self._launch(
            "all_reduce", op, tensor, tensor, stream, lambda xs: [reduce(xs)] * n, 2 * (n - 1), n
        )

    def all_gather(self, out: Tensor, tensor: Tensor, *, stream: Stream | None = None) -> None:
        """`out` gets the tensors of all ranks, one after another."""
        n = self._expect_share(out, tensor, "all_gather")
        self._launch("all_gather", "", tensor, out, stream, lambda xs: [np.stack(xs)] * n, n - 1)

    def reduce_scatter(
        self, out: Tensor, tensor: Tensor, op: Reduction = "sum", *, stream: Stream | None = None
    ) -> None:
        """`out` gets this rank's share of the reduced tensors."""
        reduce, n = _reduction(op), self._expect_share(tensor, out, "reduce_scatter")
        values: _Values = lambda xs: np.split(reduce(xs).reshape(-1), n)  # noqa: E731
        self._launch("reduce_scatter", op, tensor, out, stream, values, n - 1, n)

    def broadcast(self, tensor: Tensor, root: int = 0, *, stream: Stream | None = None) -> None:
        n, sends = len(self.devices), self._rank_of(tensor, stream, "broadcast") == self._peer(root)
        source, target = (tensor, None) if sends else (None, tensor)
        # In pieces, each of which follows the last round the ring.
        steps, pieces = 2 * (n - 1), max(2 * (n - 1), 1)
        self._launch(
            "broadcast", f"from {root}", source, target, stream, lambda xs: xs * n, steps, pieces
        )

    def send(self, tensor: Tensor, dst: int, *, stream: Stream | None = None) -> None:
        """Holds its stream until rank `dst` has received."""
        ranks = self._rank_of(tensor, stream, "send"), self._peer(dst)
        self._launch("send", "", tensor, None, stream, list, 1, pair=ranks)

    def recv(self, tensor: Tensor, src: int, *, stream: Stream | None = None) -> None:
        ranks = self._peer(src), self._rank_of(tensor, stream, "recv")
        self._launch("recv", "", None, tensor, stream, list, 1, pair=ranks)

    @exclusive
    def _launch(
        self, name: str, detail: str, source: Tensor | None, target: Tensor | None,
        stream: Stream | None, values: _Values, steps: int, pieces: int = 1,
        pair: tuple[int, int] | None = None,
    ) -> None:  # fmt: skip
        call, host = f"group.{name}", self._host
        tensor = source if source is not None else target
        assert tensor is not None
        rank = self._rank_of(tensor, stream, name)
        stream = stream or self.devices[rank].default_stream
        if pair and pair[0] == pair[1]:
            raise ArgumentError(f"{call}: rank {rank} names itself", Code.INVALID_PARAM)
        read, written = (
            None if t is None else view_on(stream.device, t, call, False) for t in (source, target)
        )
        tensor._numpy_dtype(call)
        terms = (
            f"{'a transfer' if pair else name} {detail}".rstrip()
            + f" of {tensor.dtype}{list(tensor.shape)}"
        )
        part = _Part(
            self, rank, pair or tuple(range(len(self.devices))), pair, terms, read, written, values
        )
        cost = ring_cost(host.chip, steps, tensor.nbytes / pieces)
        task = Task(
            name,
            "collective",
            cost,
            (read,) if read else (),
            (written,) if written else (),
            gate=part,
        )
        stream._queue(call, host.chip.operator_call_ns, task)

    def _meeting(self, part: _Part, site: int) -> _Meeting:
        number = self._calls[part.channel, part.rank] + 1
        title = f"{'transfer' if part.channel else 'collective'} {number} of {self.name!r}"
        meeting = self._open.setdefault((part.channel, number), _Meeting(title, part, site))
        if (first := meeting.first).terms != part.terms:
            theirs, ours = (self._host.sites.table[at] for at in (meeting.site, site))
            raise ArgumentError(
                f"the ranks disagree on {title}\n"
                f"  rank {first.rank}  {first.terms}  {theirs.brief}  {theirs.text}\n"
                f"  rank {part.rank}  {part.terms}  {ours.brief}  {ours.text}",
                Code.INVALID_PARAM,
            )
        self._calls[part.channel, part.rank] = number
        meeting.parts[part.rank] = part
        if len(meeting.parts) == len(part.ranks):
            del self._open[part.channel, number]
        return meeting

    def _rank_of(self, tensor: Tensor, stream: Stream | None, name: str) -> int:
        expect(tensor, Tensor, f"group.{name}")
        if stream is not None:
            expect(stream, Stream, f"group.{name} stream")
        if (device := stream.device if stream else tensor.device) not in self.devices:
            raise ArgumentError(
                f"group.{name}: expected one of devices {[d.index for d in self.devices]}, "
                f"found {stream or tensor!r}",
                Code.WRONG_CONTEXT,
            )
        return self.devices.index(device)

    def _peer(self, rank: int) -> int:
        return whole_number(rank, "rank", 0, len(self.devices) - 1)

    def _expect_share(self, whole: Tensor, share: Tensor, name: str) -> int:
        for tensor in (whole, share):
            expect(tensor, Tensor, f"group.{name}")
        n = len(self.devices)
        if (whole.size, whole.dtype) != (n * share.size, share.dtype):
            raise ArgumentError(
                f"group.{name}: expected {n} times the elements of {share!r}, found {whole!r}",
                Code.INVALID_PARAM,
            )
        return n

    def __repr__(self) -> str:
        return f"<Group {self.name!r} of devices {[device.index for device in self.devices]}>"


def _reduction(op: str) -> Callable[[list[Array]], Array]:
    if op not in _REDUCTIONS:
        raise ArgumentError(f"op: expected one of {', '.join(_REDUCTIONS)}, found {op!r}")
    return lambda arrays: np.asarray(functools.reduce(_REDUCTIONS[op], arrays))


def group(devices: Iterable[Device | int], name: str | None = None) -> Group:
    """A communicator. Make it once, and share it among the ranks: each call makes another."""
    if not isinstance(devices, Iterable):
        raise ArgumentError(f"group: expected a list of devices, found {devices!r}")
    members = [each if isinstance(each, Device) else get_device(each) for each in devices]
    if not members or len(set(members)) < len(members) or len({d._host for d in members}) > 1:
        raise ArgumentError(f"group: expected different devices of one simulation, found {members}")
    sites = members[0]._host.sites
    site = sites.table[sites.caller(2)]
    return Group(members, name or site.variable or f"the group at {site.brief}")
