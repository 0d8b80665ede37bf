"""Writes random programs with several callers, which are host tasks and threads, on some ranks.

Each line has effects, through which a run tells an oracle what really happened. The lines of all
the callers are written in one sequence, in which each wait follows what releases it. So a program
never deadlocks.
"""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

from .random_programs import VIEWS, read, write

TASK, THREAD = "task", "thread"
EITHER = (TASK, THREAD)
COMMON = ("h", "x0", "x1")
"""The tensors that any caller may use at any time. Only `h` is pinned."""
SETTINGS = ("tasks", "threads", "ranks", "ranks with tasks")
"""In "threads", tasks and threads mix. In "ranks", the ranks hand over as threads do."""


class Signal(NamedTuple):
    """A hand-over in one direction. In its code, `{0}` is the object and `{item}` is the item."""

    make: str
    give: str
    take: str
    givers: tuple[str, ...] = (TASK,)
    taker: str = TASK
    is_shared: bool = False
    """Whether all the givers to one taker use the same object."""


SIGNALS = {
    "future": Signal(
        "asyncio.get_running_loop().create_future()", "{0}.set_result(0)", "await {0}"
    ),
    "asyncio.Event": Signal("asyncio.Event()", "{0}.set()", "await {0}.wait()"),
    "anyio.Event": Signal("anyio.Event()", "{0}.set()", "await {0}.wait()"),
    "asyncio.Queue": Signal(
        "asyncio.Queue()", "await {0}.put({item})", "await {0}.get()", is_shared=True
    ),
    "anyio stream": Signal(
        "memory_stream()", "await {0}[0].send({item})", "await {0}[1].receive()", is_shared=True
    ),
    "asyncio.Semaphore": Signal(
        "asyncio.Semaphore(0)", "{0}.release()", "await {0}.acquire()", is_shared=True
    ),
    "anyio.Semaphore": Signal(
        "anyio.Semaphore(0)", "{0}.release()", "await {0}.acquire()", is_shared=True
    ),
    "threading.Event": Signal("threading.Event()", "{0}.set()", "{0}.wait()", EITHER, THREAD),
    "queue.Queue": Signal("queue.Queue()", "{0}.put({item})", "{0}.get()", EITHER, THREAD, True),
    "queue.SimpleQueue": Signal(
        "queue.SimpleQueue()", "{0}.put({item})", "{0}.get()", EITHER, THREAD, True
    ),
    "threading.Semaphore": Signal(
        "threading.Semaphore(0)", "{0}.release()", "{0}.acquire()", EITHER, THREAD, True
    ),
    "concurrent future": Signal(
        "futures.Future()", "{0}.set_result(0)", "{0}.result()", EITHER, THREAD
    ),
    "wrap_future": Signal(
        "futures.Future()", "{0}.set_result(0)", "await asyncio.wrap_future({0})", (THREAD,)
    ),
    "call_soon_threadsafe": Signal(
        "asyncio.Event()", "loop.call_soon_threadsafe({0}.set)", "await {0}.wait()", (THREAD,)
    ),
}
LOCKS = {
    "asyncio.Lock": TASK,
    "anyio.Lock": TASK,
    "threading.Lock": THREAD,
    "threading.RLock": THREAD,
}
CONDITIONS = {"asyncio.Condition": TASK, "anyio.Condition": TASK, "threading.Condition": THREAD}
BARRIERS = {"asyncio.Barrier": TASK, "threading.Barrier": THREAD}


class Fork(NamedTuple):
    """A way to start and join a caller. In its code, `{0}` is a handle, `{1}` the function."""

    start: str
    join: str
    child: str = TASK
    parents: tuple[str, ...] = (TASK,)


_CREATE_TASK = "{0} = asyncio.create_task({1}())"
_SUBMIT = "{0}_pool = futures.ThreadPoolExecutor(1); {0} = {0}_pool.submit({1})"
_END_GROUP = "await {0}.__aexit__(None, None, None)"
FORKS = {
    "await": Fork(_CREATE_TASK, "await {0}"),
    "gather": Fork("{0} = asyncio.gather({1}())", "await {0}"),
    "wait": Fork(_CREATE_TASK, "await asyncio.wait([{0}])"),
    "asyncio.TaskGroup": Fork(
        "{0} = await asyncio.TaskGroup().__aenter__(); {0}.create_task({1}())", _END_GROUP
    ),
    "anyio.TaskGroup": Fork(
        "{0} = await anyio.create_task_group().__aenter__(); {0}.start_soon({1})", _END_GROUP
    ),
    "to_thread": Fork("{0} = asyncio.create_task(asyncio.to_thread({1}))", "await {0}", THREAD),
    "run_in_executor": Fork("{0} = loop.run_in_executor(None, {1})", "await {0}", THREAD),
    "submit": Fork(_SUBMIT, "{0}.result(); {0}_pool.shutdown(False)", THREAD, (THREAD,)),
    "shutdown": Fork(_SUBMIT, "{0}_pool.shutdown()", THREAD, (THREAD,)),
    "Thread": Fork(
        "{0} = threading.Thread(target={1}); {0}.start()", "{0}.join()", THREAD, (THREAD,)
    ),
    "run_coroutine_threadsafe": Fork(
        "{0} = asyncio.run_coroutine_threadsafe({1}(), loop)", "{0}.result()", TASK, (THREAD,)
    ),
}


@dataclass
class Line:
    code: str
    before: Callable | None = None
    """An effect that gets the oracle and the line's number, just before the line runs."""
    after: Callable | None = None
    """The same kind of effect, for just after the line. It also gets the dict `got`."""


@dataclass(eq=False)
class Caller:
    name: str
    kind: str
    rank: int
    stream: str
    is_async: bool
    """The main task of a rank that has no others is async, but may block as a thread does."""
    lines: list[Line] = field(default_factory=list)


class CallersProgram:
    """A random program in one of the `SETTINGS`. Rank n runs the function `main{n}`.

    Its source expects these names: the modules that it uses, `loop` if there is one rank, the
    `objects`, the `streams`, the `tensors`, a pinned `h` with its numpy view `v`, the set `flags`,
    the dict `got`, `poll` and `poll_in_thread`, which wait for a flag, and `before` and `after`,
    which call the effects of a line.
    """

    def __init__(self, seed, setting, favourite=None):
        self.chance = chance = random.Random(seed)
        self.setting = setting
        self.favourite = favourite
        """A kind of hand-over that the program uses wherever it can."""
        self.kinds = set()
        """The kinds of hand-over that the program has."""
        self.ranks = chance.choice([2, 2, 3]) if "ranks" in setting else 1
        self.callers = []
        self.streams = {}
        """The device of each stream, which is the rank of the caller that mostly uses it."""
        self.tensors = {"x0": 0, "x1": self.ranks - 1}
        self.objects = {}
        """The code that makes each queue, lock and so on, and its rank if only one uses it."""
        self._numbers = itertools.count()
        self._write()
        self.lines = []
        for caller in self.callers:
            self.lines.append(Line(f"{'async def' if caller.is_async else 'def'} {caller.name}():"))
            self.lines += caller.lines

    def source(self, additions=None):
        """The program's text. `additions` maps a line's number to code that goes just before it."""
        texts = []
        for number, line in enumerate(self.lines):
            if line.code.endswith("():"):
                texts.append(line.code)
                continue
            parts = [(additions or {}).get(number), line.code]
            if line.before:
                parts.insert(1, f"before({number})")
            if line.after:
                parts.append(f"after({number})")
            texts.append("    " + "; ".join(filter(None, parts)))
        return "\n".join(texts)

    def _write(self):
        chance = self.chance
        main_kind = THREAD if self.setting == "ranks" else TASK
        mains = [self._new_caller(main_kind, rank, f"main{rank}") for rank in range(self.ranks)]
        forks = {
            "tasks": ["await"] * chance.choice([1, 2, 3]),
            "threads": ["await", "run_in_executor", "to_thread"][chance.randrange(2) :],
            "ranks": [],
            "ranks with tasks": ["await"],
        }[self.setting]
        children = [(main, kind, self._start(main, kind)) for main in mains for kind in forks]
        self._active = list(self.callers)
        for _ in range(2 if self.favourite else chance.choice([2, 3, 5])):
            self._pass_a_tensor(*chance.sample(self._active, 2))
            while chance.random() < 0.3:
                self._stray_move(chance.choice(self._active))
        for main, kind, child in children:
            self._join(main, kind, child)

    def _new_caller(self, kind, rank, name=None):
        number = len(self.callers)
        is_async = kind == TASK or name is not None
        caller = Caller(name or f"{kind}{number}", kind, rank, f"s{number}", is_async)
        caller.lines.append(Line("pass"))
        self.streams[caller.stream] = rank
        self.callers.append(caller)
        return caller

    def _new_object(self, code, *users, name=None):
        name = name or f"o{next(self._numbers)}"
        is_for_threads = not code.startswith(("asyncio", "anyio", "memory_stream"))
        self.objects[name] = code, None if is_for_threads else users[0].rank
        return name

    def _pass_a_tensor(self, giver, taker):
        """The giver uses a tensor and mostly waits. The taker uses it next, in order or not."""
        chance = self.chance
        tensor, is_freed = chance.choice(COMMON), False
        if chance.random() < 0.6:
            tensor, is_freed = f"x{len(self.tensors)}", chance.random() < 0.25
            self.tensors[tensor] = giver.rank
        stream = self._access(giver, tensor, may_be_on_host=False)
        if is_freed or chance.random() < 0.9:  # A use after the free would not be judged for races.
            self._wait(giver, stream)
        others = [each for each in self._active if each not in (giver, taker)]
        if others and chance.random() < 0.2:
            middle = chance.choice(others)
            if is_freed:
                self._pass_a_flag(giver, middle)
            self._hand_over(giver, middle)
            giver = middle
        if self.favourite in FORKS or chance.random() < 0.35:
            self._fork(giver, tensor)
        if is_freed:  # Every use must have been queued by then.
            self._pass_a_flag(giver, taker)
        self._hand_over(giver, taker)
        if is_freed:
            self._on_host(taker, f"{tensor}.free()", [write(tensor)], "free")
        else:
            self._access(taker, tensor)

    def _stray_move(self, caller):
        chance = self.chance
        stream = chance.choice(self._streams_of(caller.rank))
        match chance.randrange(4):
            case 0:
                self._access(caller, chance.choice(COMMON))
            case 1:
                self._wait(caller, stream)
            case 2:
                self._pause(caller)
            case 3:
                event = self._record(caller, stream)
                self._queue(caller, caller.stream, f"wait(got['{event}'])", follows=event)

    # Work on the devices

    def _streams_of(self, rank):
        return [stream for stream, device in self.streams.items() if device == rank]

    def _queue(self, caller, stream, call, accesses=(), follows=None, name=None):
        """Add a call of a stream. Its step is kept under `name`, for a later one to follow."""

        def after(oracle, line, got):
            step = oracle.queue(stream, line, accesses, caller=caller.name)
            step.follow(oracle.named.get(follows))
            if name:
                oracle.named[name] = step

        result = f"got['{name}'] = " if name else ""
        caller.lines.append(Line(f"{result}{stream}.{call}", after=after))

    def _on_host(self, caller, code, accesses, feature=None):
        def after(oracle, line, got):
            oracle.on_host(line, accesses, caller.name).feature = feature

        caller.lines.append(Line(code, after=after))

    def _access(self, caller, tensor, may_be_on_host=True):
        """Add a read or a write of the tensor, and give the stream that it would be on."""
        chance = self.chance
        stream = caller.stream
        if chance.random() < 0.15:
            stream = chance.choice(self._streams_of(caller.rank))
        view = chance.choice([chance.choice(VIEWS), "[...]", "[...]"])
        access = chance.choice([read, write, write])(tensor, view)
        is_on_host = may_be_on_host and chance.random() < 0.5
        if is_on_host and tensor == "h":
            self._on_host(caller, f"v{view}.{'fill(1)' if access.writes else 'tolist()'}", [access])
        elif is_on_host and self.setting == "tasks" and not access.writes:
            # Among threads, others would run during this blocking copy, so it is not one step.
            self._on_host(caller, f"{tensor}{view}.numpy()", [access])
        else:
            if self.tensors.get(tensor) == caller.rank:
                role = "writes" if access.writes else "reads"
                call = f"task('t', {chance.choice([1, 30, 900])}, {role}=[{tensor}{view}])"
            else:
                spare = f"spare{next(self._numbers)}"
                self.objects[spare] = f"d{caller.rank}.tensor(start)", None
                ends = [tensor + view, spare + view]
                call = f"memcpy({', '.join(ends if access.writes else reversed(ends))})"
            self._queue(caller, stream, call, [access])
        return stream

    def _record(self, caller, stream):
        event = f"e{next(self._numbers)}"
        self._queue(caller, stream, "record()", name=event)
        return event

    def _wait(self, caller, stream):
        """Among threads, a stream may get more work during the call. So they wait for events."""
        if self.setting == "tasks" and self.chance.random() < 0.7:
            name, awaited = f"e{next(self._numbers)}", stream
        else:
            name = self._record(caller, stream)
            awaited = f"got['{name}']"

        def before(oracle, line):
            oracle.named.setdefault(name, oracle.latest.get(stream))

        def after(oracle, line, got):
            step = oracle.on_host(line, caller=caller.name)
            step.feature = "wait"
            step.follow(oracle.named[name])

        may_block = self.setting == "tasks" and self.chance.random() < 0.2
        code = (
            f"await {awaited}" if caller.is_async and not may_block else f"{awaited}.synchronize()"
        )
        caller.lines.append(Line(code, before, after))

    def _pause(self, caller):
        caller.lines.append(Line(self._sleep(caller, self.chance.choice([0.0002, 0.003, 0.02]))))

    def _sleep(self, caller, seconds):
        return f"await asyncio.sleep({seconds})" if caller.is_async else f"time.sleep({seconds})"

    # Hand-overs

    def _hand_over(self, giver, taker):
        """Add a random hand-over, or something that only looks like one."""
        chance = self.chance
        moves = {}
        if giver.rank == taker.rank or self.setting == "ranks":
            moves |= {
                kind: self._signal
                for kind, signal in SIGNALS.items()
                if giver.kind in signal.givers and taker.kind == signal.taker
            }
            tables = {self._lock: LOCKS, self._condition: CONDITIONS, self._barrier: BARRIERS}
            for move, kinds in tables.items():
                moves |= {k: move for k, user in kinds.items() if giver.kind == taker.kind == user}
        if giver.rank != taker.rank:
            moves |= {"notify": self._notify, "collective": self._collective}
        if chance.random() < 0.25:
            chance.choice([self._pass_a_flag, lambda _, taker: self._pause(taker)])(giver, taker)
            return
        kind = self._choose_kind(list(moves))
        if chance.random() < 0.5:  # The taker comes late, so it need not suspend.
            self._pass_a_flag(giver, taker)
            self._pause(taker)
        moves[kind](kind, giver, taker)

    def _choose_kind(self, kinds):
        kind = self.favourite if self.favourite in kinds else self.chance.choice(kinds)
        self.kinds.add(kind)
        return kind

    def _pass_a_flag(self, giver, taker):
        """Plain Python state, which orders the two callers without being a hand-over."""
        flag = next(self._numbers)
        giver.lines.append(Line(f"flags.add({flag})"))
        poll = "await poll" if taker.is_async else "poll_in_thread"
        taker.lines.append(Line(f"{poll}({flag})"))

    def _step(self, caller, code, through, gives=False, takes=None, item=None):
        """Add a line that gives through an object, or takes in the way `takes`, or does both."""

        def before(oracle, line):
            if gives:
                oracle.give(line, caller.name, through, item)
            oracle.begin_to_take(caller.name, through)

        def after(oracle, line, got):
            oracle.take(line, caller.name, through, takes, got.pop(caller.name, None))

        caller.lines.append(Line(code, before, after if takes else None))

    def _signal(self, kind, giver, taker):
        signal = SIGNALS[kind]
        name = f"{kind.replace('.', '_').replace(' ', '_')}_of_{taker.name}"
        name = self._new_object(signal.make, taker, name=name if signal.is_shared else None)
        item = next(self._numbers) if "{item}" in signal.give else None
        self._step(giver, signal.give.format(name, item=item), name, gives=True, item=item)
        result = "" if item is None else f"got['{taker.name}'] = "
        self._step(taker, result + signal.take.format(name), name, takes=kind)

    def _lock(self, kind, giver, taker):
        """Threads of all ranks share one lock of a kind, but tasks only within their rank."""
        name = kind.replace(".", "_") + (str(taker.rank) if taker.kind == TASK else "")
        self._new_object(f"{kind}()", taker, name=name)
        self._step(giver, f"{_await(giver)}{name}.acquire()", name, takes=kind)
        self._pass_a_flag(giver, taker)
        if self.chance.random() < 0.6:
            self._pause(giver)
        self._step(giver, f"{name}.release()", name, gives=True)
        self._step(taker, f"{_await(taker)}{name}.acquire()", name, takes=kind)
        self._step(taker, f"{name}.release()", name, gives=True)

    def _condition(self, kind, giver, taker):
        name, flag = self._new_object(f"{kind}()", taker), next(self._numbers)
        self._step(giver, f"{_await(giver)}{name}.acquire()", name, takes=kind)
        self._step(giver, f"flags.add({flag}); {name}.notify(); {name}.release()", name, gives=True)
        self._step(taker, f"{_await(taker)}{name}.acquire()", name, takes=kind)
        wait = f"{_await(taker)}{name}.wait_for(lambda: {flag} in flags)"
        if kind == "anyio.Condition" and not hasattr(anyio.Condition, "wait_for"):  # an old anyio
            wait = f"{flag} in flags or await {name}.wait()"
        self._step(taker, wait, name, gives=True, takes=kind)
        self._step(taker, f"{name}.release()", name, gives=True)

    def _barrier(self, kind, giver, taker):
        name = self._new_object(f"{kind}(2)", taker)
        for caller in (giver, taker):
            self._step(caller, f"{_await(caller)}{name}.wait()", name, gives=True, takes=kind)

    def _notify(self, kind, giver, taker):
        """The wait is queued after the record, since other callers may wait for its stream."""
        name = self._new_object(f"d{taker.rank}.notify()")
        self._queue(giver, giver.stream, f"record({name})", name=name)
        self._pass_a_flag(giver, taker)

        def after(oracle, line, got):
            step = oracle.queue(taker.stream, line, caller=taker.name)
            step.follow(oracle.named[name], (kind, False))

        taker.lines.append(Line(f"{taker.stream}.wait({name})", after=after))
        if self.chance.random() < 0.5:
            self._wait(taker, taker.stream)

    def _collective(self, kind, giver, taker):
        """Each part has a new stream, so that no other caller's work can queue up behind it."""
        name = self._new_object(f"npu.group([d{giver.rank}, d{taker.rank}])")

        def call(caller, other):
            stream = self._new_object(f"d{caller.rank}.stream()")
            tensor = self._new_object(f"d{caller.rank}.tensor(start)")

            def after(oracle, line, got):
                arrival = oracle.queue(stream, line, caller=caller.name)
                oracle.named[name, caller] = arrival

            def after_wait(oracle, line, got):
                step = oracle.on_host(line, caller=caller.name)
                step.feature = "wait"
                step.follow(oracle.named[name, caller])
                step.follow(oracle.named[name, other], (kind, False))

            caller.lines.append(Line(f"{name}.all_reduce({tensor}, stream={stream})", after=after))
            caller.lines.append(Line(f"await {stream}", after=after_wait))

        call(giver, taker)
        call(taker, giver)

    # Starting and joining

    def _fork(self, parent, tensor):
        """A new caller uses the tensor, between its parent's start and join."""
        kinds = [
            kind
            for kind, fork in FORKS.items()
            if parent.kind in fork.parents
            and (self.setting == "threads" or fork.child == parent.kind)
        ]
        kind = self._choose_kind(kinds)
        child = self._start(parent, kind)
        self._wait(child, self._access(child, tensor, may_be_on_host=False))
        if self.chance.random() < 0.5:
            self._pass_a_flag(child, parent)
            self._pause(parent)
        self._join(parent, kind, child)

    def _start(self, parent, kind):
        child = self._new_caller(FORKS[kind].child, parent.rank)
        through = "start", child.name
        self._step(
            parent, FORKS[kind].start.format(f"{child.name}_", child.name), through, gives=True
        )
        self._step(child, "pass", through, takes=f"start for {kind}")
        return child

    def _join(self, parent, kind, child):
        through = "end", child.name
        self._step(child, "pass", through, gives=True)
        self._step(parent, FORKS[kind].join.format(f"{child.name}_"), through, takes=kind)


def _await(caller):
    return "await " if caller.kind == TASK else ""
