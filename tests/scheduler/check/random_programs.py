"""Writes random programs, and tells an oracle what each line does.

A program may race, but it never deadlocks, and timing never decides which record releases a wait.
"""

import functools
import random
from dataclasses import dataclass, field

import numpy as np

from .oracle import HOST, Access, Oracle, Step

FEATURES = ("notifies", "pools", "graphs", "collectives")
SHAPE, EVENTS, GROUPS = (4, 6), 2, 2
VIEWS = [
    "[...]", "[0]", "[1]", "[3]", "[:2]", "[2:]", "[:, 0]", "[:, 5]", "[:, ::2]", "[:, 1::2]",
    "[::-2, 1:4]", "[1:3, ::3]", "[2, 2:3]", ".T[1:3]", ".reshape(-1)[5:19:4]",
    ".reshape(3, 8)[:, 2]",
]  # fmt: skip


@functools.cache
def elements(view):
    numbers = eval(f"numbers{view}", {"numbers": np.arange(24).reshape(SHAPE)})
    return frozenset(np.ravel(numbers).tolist())


def read(tensor, view="[...]"):
    return Access(tensor, elements(view), False)


def write(tensor, view="[...]"):
    return Access(tensor, elements(view), True)


@dataclass(eq=False)
class Handoff:
    """One record of a notify and the wait that consumes it. Either may be queued first."""

    notify: str
    device: int
    record: Step | None = None
    wait: Step | None = None
    merged: bool = False
    """Whether a second record was made, which may leave the notify set."""


@dataclass(eq=False)
class Collective:
    """A collective or a transfer, which its ranks call one by one."""

    feature: str
    calls: dict[int, tuple[str, list[Access]]]
    """For each rank that has yet to call: the call without its stream, and its accesses."""
    arrivals: list[Step] = field(default_factory=list)
    parts: list[Step] = field(default_factory=list)


@dataclass
class Graph:
    name: str
    origin: str
    tasks: list[tuple[str, int, list[Access], str | None]] = field(default_factory=list)
    """Each task's stream, line and accesses, and the stream that it waits for, if it is a wait."""


@dataclass
class PooledTensor:
    name: str
    owner: str
    recorded_streams: set[str] = field(default_factory=set)


class Program:
    """A random program that uses streams, events and the given `FEATURES`.

    Its `lines` are the body of an async function. They expect these names: each device `d0` with
    its tensors `x0` and `y0`; the `streams`, `events` and `notifies`; the groups `group0` and
    `group1`; a pinned `h` and its numpy view `v`; `mix`; and the containers `seen` and `addresses`.
    """

    def __init__(self, seed, features=()):
        self.chance = chance = random.Random(seed)
        self.features = features
        self.oracle = Oracle()
        self.lines = []
        self.devices = 1
        if "collectives" in features:
            self.devices = chance.choice([2, 2, 3])
        elif "notifies" in features:
            self.devices = chance.choice([1, 1, 2])
        count = 3 if self.devices == 1 else 2 * self.devices
        self.streams = {f"s{n}": n % self.devices for n in range(count)}
        """The device of each stream. The next two say the same of events and notifies."""
        self.events = {f"e{d}_{n}": d for d in range(self.devices) for n in range(EVENTS)}
        self.notifies = {}
        self.plain_lines = set()
        """The lines before which a wait can be added: none is captured, or follows an open wait."""
        self._records = {}
        self._handoffs = {}
        self._collectives = {}
        self._graphs = []
        self._pooled = []
        self._write()

    def _write(self):
        chance = self.chance
        caution, fickleness = chance.random(), chance.choice([0.3, 1])
        moves = {
            "notifies": self._use_a_notify,
            "pools": self._use_a_pool,
            "graphs": self._use_a_graph,
            "collectives": self._use_a_group,
        }
        stream = None
        for _ in range(chance.choice([1, 2, 3, 4, 8] if self.features else [3, 4, 6, 10, 16])):
            # A stream that makes many accesses in a row comes to own memory, which is a fast path.
            if not stream or chance.random() < fickleness:
                stream = chance.choice(list(self.streams))
            self._access(stream)
            for _ in range(chance.choice([0, 1, 1, 2, 3]) if self.features else 0):
                moves[chance.choice(self.features)](chance.choice([stream, *self.streams]))
            while chance.random() < 0.85 * caution:
                self._order(stream)
        self._finish()

    def _finish(self):
        """Make the calls that other streams still wait for."""
        for handoff in self._handoffs.values():
            if not handoff.record:
                self._record_notify(handoff, None)
        for channel in list(self._collectives):
            while channel in self._collectives:
                self._call_collective(channel, None)

    def _emit(self, code, plain=True):
        """Add a line, and give its index."""
        if plain and not self._open_waits():
            self.plain_lines.add(len(self.lines))
        self.lines.append(code)
        return len(self.lines) - 1

    def _open_waits(self):
        """The steps that cannot end until the program makes another call."""
        waits = {each.wait for each in self._handoffs.values() if not each.record}
        return waits.union(*(each.parts for each in self._collectives.values()))

    def _neighbour(self, stream):
        """Another stream of the same device."""
        device = self.streams[stream]
        return self.chance.choice(
            [s for s, d in self.streams.items() if d == device and s != stream]
        )

    def _stream_not_behind(self, waits, preferred, device=None):
        """A stream that can release `waits`, since it is not held by them. It may be a new one."""
        streams = [
            stream
            for stream, its_device in self.streams.items()
            if device in (None, its_device) and self.oracle.past_of(stream).isdisjoint(waits)
        ]
        if not streams:
            streams = [f"s{len(self.streams)}"]
            self.streams[streams[0]] = device or 0
        return preferred if preferred in streams else self.chance.choice(streams)

    # Streams and events

    def _task(self, stream, x=None):
        """The code and the accesses of a random task. `x` stands in for the device's own."""
        chance, device = self.chance, self.streams[stream]
        x, y = x or f"x{device}", f"y{device}"
        view, second = chance.choices(VIEWS, k=2)
        us = chance.choice([1, 30, 900])
        tasks = [
            (f"task('t', {us}, [{x}{second}], [{y}{view}], mix)", read(x, second), write(y, view)),
            (f"task('t', {us}, [{y}{view}], [{x}{second}], mix)", read(y, view), write(x, second)),
            (f"fill({x}{view}, {len(self.lines)})", write(x, view)),
            (f"memcpy({x}{view}, h{view})", read("h", view), write(x, view)),
            (f"memcpy(h{view}, {y}{view})", read(y, view), write("h", view)),
        ]
        for peer in range(self.devices):
            if peer != device:
                tasks += [
                    (f"memcpy({y}{view}, x{peer}{view})", read(f"x{peer}", view), write(y, view)),
                    (f"memcpy(y{peer}{view}, {x}{view})", read(x, view), write(f"y{peer}", view)),
                ]
        call, *accesses = chance.choice(tasks)
        return f"{stream}.{call}", accesses

    def _access(self, stream):
        if self.chance.random() < 5 / 8:
            code, accesses = self._task(stream)
            self.oracle.queue(stream, self._emit(code), accesses)
            return
        view, y = self.chance.choice(VIEWS), f"y{self.streams[stream]}"
        code, access = self.chance.choice(
            [
                (f"seen.append(v{view}.tolist())", read("h", view)),
                (f"v{view}.fill({len(self.lines)})", write("h", view)),
                (f"seen.append({y}{view}.numpy().tolist())", read(y, view)),
            ]
        )
        self.oracle.on_host(self._emit(code), [access])

    def _order(self, stream):
        oracle, other = self.oracle, self._neighbour(stream)
        event = self.chance.choice([e for e, d in self.events.items() if d == self.streams[stream]])
        match self.chance.randrange(6):
            case 0:
                self._records[event] = oracle.queue(stream, self._emit(f"{stream}.record({event})"))
            case 1:
                wait = oracle.queue(stream, self._emit(f"{stream}.wait({event})"))
                wait.follow(self._records.get(event))
            case 2:
                self._wait_for_stream(stream, other)
            case 3:
                other = self.chance.choice([s for s in self.streams if s != stream])
                self._host_wait(f"await {other}", oracle.latest.get(other))
            case 4:
                self._host_wait(f"{event}.synchronize()", self._records.get(event))
            case 5:
                self._emit("await asyncio.sleep(1)")

    def _wait_for_stream(self, stream, other):
        line = self._emit(f"{stream}.wait({other})")
        record = self.oracle.queue(other, line)
        self.oracle.queue(stream, line).follow(record)

    def _host_wait(self, code, awaited):
        if not awaited or awaited.past().isdisjoint(self._open_waits()):
            self.oracle.on_host(self._emit(code)).follow(awaited)

    # Notifies

    def _use_a_notify(self, stream):
        half_done = [each for each in self._handoffs.values() if not (each.record and each.wait)]
        if half_done and self.chance.random() < 0.7:
            handoff = self.chance.choice(half_done)
            if handoff.record:
                streams = [s for s, device in self.streams.items() if device == handoff.device]
                self._wait_for_notify(handoff, self.chance.choice(streams))
            else:
                self._record_notify(handoff, stream)
        elif self.chance.random() < 0.5:
            self._wait_for_notify(self._new_handoff(self.streams[stream]), stream)
        else:
            self._record_notify(self._new_handoff(self.chance.randrange(self.devices)), stream)

    def _new_handoff(self, device):
        """A notify is used again only when the host knows that its last wait has cleared it."""
        known = self.oracle.past_of(HOST)
        cleared = [
            each.notify
            for each in self._handoffs.values()
            if each.wait in known and each.device == device and not each.merged
        ]
        notify = cleared[0] if cleared else f"n{len(self.notifies)}"
        self.notifies[notify] = device
        return Handoff(notify, device)

    def _wait_for_notify(self, handoff, stream):
        handoff.wait = self.oracle.queue(stream, self._emit(f"{stream}.wait({handoff.notify})"))
        handoff.wait.follow(handoff.record, "notify")
        self._handoffs[handoff.notify] = handoff
        if self.chance.random() < 0.7:
            self._access(stream)

    def _record_notify(self, handoff, preferred):
        stream = self._stream_not_behind([handoff.wait], preferred)
        code = f"{stream}.record({handoff.notify})"
        handoff.record = self.oracle.queue(stream, self._emit(code))
        self._handoffs[handoff.notify] = handoff
        if handoff.wait:
            handoff.wait.follow(handoff.record, "late notify")
        if self.chance.random() < 0.2:  # the waiter is ordered after the first record only
            task, accesses = self._task(stream)
            self.oracle.queue(stream, self._emit(task), accesses, "merged records")
            self.oracle.queue(stream, self._emit(code))
            handoff.merged = True

    # Pools

    def _use_a_pool(self, stream):
        if not self._pooled or self.chance.random() < 0.1:
            self._allocate(self.chance.choice([stream, "s0", "s0"]))
            return
        tensor = self.chance.choice(self._pooled)
        for _ in range(self.chance.choice([0, 1, 1, 2])):
            self._share(tensor)
        if self.chance.random() < 0.8:
            self._emit(self.chance.choice([f"del {tensor.name}", f"{tensor.name}.free()"]))
            self.oracle.release(tensor.name, tensor.recorded_streams)
            self._pooled.remove(tensor)
            if self.chance.random() < 0.5:
                self._emit(f"npu.host_work({self.chance.choice([100, 600, 5000])})")
            self._allocate(tensor.owner)

    def _allocate(self, owner):
        name, device = f"p{len(self.oracle.pooled)}", self.streams[owner]
        self._emit(f"{name} = d{device}.empty({SHAPE}, int, pool={owner})")
        self._emit(f"addresses['{name}'] = {name}.address")
        self.oracle.allocate(name)
        self.oracle.queue(owner, self._emit(f"{owner}.fill({name}, 1)"), [write(name)])
        self._pooled.append(PooledTensor(name, owner))

    def _share(self, tensor):
        """Another stream uses the tensor, and may protect that use from the block's reuse."""
        user = self._neighbour(tensor.owner)
        if self.chance.random() < 0.8:
            self._wait_for_stream(user, tensor.owner)
        code, accesses = self._task(user, tensor.name)
        self.oracle.queue(user, self._emit(code), accesses)
        protection = self.chance.random()
        if protection < 0.6:
            self._emit(f"{tensor.name}.record_stream({user})")
            tensor.recorded_streams.add(user)
        elif protection < 0.75:
            self._wait_for_stream(tensor.owner, user)

    # Graphs

    def _use_a_graph(self, stream):
        device = self.streams[stream]
        graphs = [graph for graph in self._graphs if self.streams[graph.origin] == device]
        if not graphs or self.chance.random() < 0.2:
            graphs = [self._capture(stream)]
        self._replay(self.chance.choice(graphs), stream)

    def _capture(self, origin):
        graph = Graph(f"g{len(self._graphs)}", origin)
        self._graphs.append(graph)
        self._emit(f"with {origin}.capture() as {graph.name}:")
        members = [origin]

        def wait(waiter, waited):
            line = self._emit(f"    {waiter}.wait({waited})", plain=False)
            graph.tasks.append((waiter, line, [], waited))

        for _ in range(self.chance.choice([1, 2, 3, 5])):
            stream = self.chance.choice(members)
            code, accesses = self._task(stream)
            graph.tasks.append((stream, self._emit(f"    {code}", plain=False), accesses, None))
            while self.chance.random() < 0.5:
                waited = self.chance.choice(members)
                wait(waiter := self._neighbour(waited), waited)
                if waiter not in members:
                    members.append(waiter)
        for fork in members[1:]:
            wait(origin, fork)
        return graph

    def _replay(self, graph, stream):
        """The origin's tasks go on `stream`. A fork's do not go on the stream that it came from."""
        replay_line = self._emit(f"{stream}.replay({graph.name})")

        def actor(member):
            return stream if member == graph.origin else (replay_line, member)

        for member, line, accesses, waited in graph.tasks:
            feature = "replay" if member == graph.origin else "fork"
            step = self.oracle.queue(actor(member), line, accesses, feature)
            if waited:
                step.follow(self.oracle.latest.get(actor(waited)), "fork")

    # Collectives

    def _use_a_group(self, stream):
        """Each channel has one call open at a time, so that all its ranks agree on the order."""
        if self._collectives and self.chance.random() < 0.8:
            channel = self.chance.choice(list(self._collectives))
        else:
            channel, collective = self._new_collective()
            self._collectives.setdefault(channel, collective)
        self._call_collective(channel, stream)
        while channel in self._collectives and self.chance.random() < 0.5:
            self._call_collective(channel, stream)

    def _new_collective(self):
        """Its channel, which is a group or a direction within one, and the calls of its ranks."""
        chance, n = self.chance, self.devices
        group, view = f"group{chance.randrange(GROUPS)}", chance.choice(VIEWS)
        root, peer = chance.sample(range(n), 2)
        kind = chance.choice(["all_reduce", "all_gather", "reduce_scatter", "broadcast"])
        if chance.random() < 0.4:
            calls = {
                root: (f"{group}.send(x{root}{view}, {peer}", [read(f"x{root}", view)]),
                peer: (f"{group}.recv(y{peer}{view}, {root}", [write(f"y{peer}", view)]),
            }
            return (group, root, peer), Collective("send and recv", calls)
        calls, rows = {}, f"[:{n}]"
        for rank in range(n):
            x, y = chance.sample([f"x{rank}", f"y{rank}"], 2)
            arguments, *accesses = {
                "all_reduce": (f"{x}{view}", read(x, view), write(x, view)),
                "all_gather": (f"{y}{rows}, {x}[3]", read(x, "[3]"), write(y, rows)),
                "reduce_scatter": (f"{y}[3], {x}{rows}", read(x, rows), write(y, "[3]")),
                "broadcast": (f"{x}{view}, {root}", (read if rank == root else write)(x, view)),
            }[kind]
            calls[rank] = f"{group}.{kind}({arguments}", accesses
        return group, Collective("collective", calls)

    def _call_collective(self, channel, preferred):
        """A rank's part follows the arrival of every rank, but not the parts of the others.

        A receive does follow its send, which has read the tensor by then.
        """
        collective = self._collectives[channel]
        rank = self.chance.choice(list(collective.calls))
        call, accesses = collective.calls.pop(rank)
        stream = self._stream_not_behind(collective.parts, preferred, rank)
        line = self._emit(f"{call}, stream={stream})", plain=False)
        arrival = self.oracle.queue(stream, line)
        part = self.oracle.queue(stream, line, accesses, collective.feature)
        for other_arrival, other_part in zip(collective.arrivals, collective.parts, strict=True):
            part.follow(other_arrival, collective.feature)
            other_part.follow(arrival, collective.feature)
            if ".send(" in call:
                other_part.follow(part, collective.feature)
            elif ".recv(" in call:
                part.follow(other_part, collective.feature)
        collective.arrivals.append(arrival)
        collective.parts.append(part)
        if not collective.calls:
            del self._collectives[channel]
        if self.chance.random() < 0.5:
            self._access(stream)
