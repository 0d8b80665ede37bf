"""`hidden-race` advice: which hand-overs order two callers, and what the report says."""

import asyncio
import inspect
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import NamedTuple

import anyio
import numpy as np
import pytest

import npuloop as npu

SOON_S, LATER_S, LAST_S = 0.001, 0.005, 0.02


class Work:
    """A write and a read of one tensor on two streams, which only the host can put in order."""

    def __init__(self, dev):
        self.x = dev.empty(4, np.float32)
        self.copy = dev.stream("copy")
        self.compute = dev.stream("compute")
        self.is_written = False

    async def write(self):
        self.copy.fill(self.x, 1)
        await self.copy
        self.is_written = True

    def write_in_thread(self):
        self.copy.fill(self.x, 1)
        self.copy.synchronize()
        self.is_written = True

    async def poll(self):
        while not self.is_written:
            await asyncio.sleep(SOON_S)

    def poll_in_thread(self):
        while not self.is_written:
            time.sleep(SOON_S)

    def read(self):
        self.compute.task("read", 10, reads=[self.x])


@pytest.fixture
def verdict(simulate):
    """Runs `program(work)`, and gives the kind of each error and hidden race."""

    def verdict(program):
        async def main(dev):
            await program(Work(dev))
            await dev

        findings = simulate(main, patch_time=True).findings
        return [f.kind for f in findings if f.severity == "error" or f.kind == "hidden-race"]

    return verdict


# Queues, locks and the like


class Primitive(NamedTuple):
    """Each function but `make` gets the object. In a task, its result is awaited if it can be."""

    make: Callable
    give: Callable
    take: Callable
    prepare: Callable = lambda _: None
    """What the giver does at the start, such as to acquire the lock that it will release."""


def call(name, *args):
    return lambda owner: getattr(owner, name)(*args)


def event(make):
    return Primitive(make, call("set"), call("wait"))


def semaphore(kind):
    return Primitive(lambda: kind(0), call("release"), call("acquire"))


def lock(make, enter):
    return Primitive(make, call("release"), enter, call("acquire"))


def fifo(make):
    return Primitive(make, call("put", 1), call("get"))


def full_queue(kind):
    """The get makes room, and so releases a put."""
    return Primitive(lambda: kind(1), call("get"), call("put", 2), call("put", 1))


def joined_queue(make):
    return Primitive(make, call("task_done"), call("join"), call("put", 1))


def barrier(kind):
    return Primitive(lambda: kind(2), call("wait"), call("wait"))


async def enter(lock):
    async with lock:
        pass


def enter_in_thread(lock):
    with lock:
        pass


class Mailbox:
    def __init__(self, condition):
        self.condition = condition
        self.is_full = False

    async def give(self):
        async with self.condition:
            self.is_full = True
            self.condition.notify_all()

    async def take(self):
        async with self.condition:
            while not self.is_full:
                await self.condition.wait()

    def give_in_thread(self):
        with self.condition:
            self.is_full = True
            self.condition.notify_all()

    def take_in_thread(self):
        with self.condition:
            self.condition.wait_for(lambda: self.is_full)


def condition(kind):
    return Primitive(lambda: Mailbox(kind()), Mailbox.give, Mailbox.take)


async def send(ends):
    with ends[0]:
        await ends[0].send(1)


async def receive(ends):
    with ends[1]:
        await ends[1].receive()


async def close(ends):
    ends[0].close()


async def receive_all(ends):
    with ends[1]:
        async for _ in ends[1]:
            pass


def memory_stream(size, give=send, take=receive):
    return Primitive(lambda: anyio.create_memory_object_stream(size), give, take)


BETWEEN_TASKS = {
    "asyncio.Event": event(asyncio.Event),
    "asyncio.Lock": lock(asyncio.Lock, enter),
    "asyncio.Semaphore": semaphore(asyncio.Semaphore),
    "asyncio.BoundedSemaphore": lock(asyncio.BoundedSemaphore, enter),
    "asyncio.Condition": condition(asyncio.Condition),
    "asyncio.Barrier": barrier(asyncio.Barrier),
    "asyncio.Queue": fifo(asyncio.Queue),
    "asyncio.LifoQueue": fifo(asyncio.LifoQueue),
    "asyncio.PriorityQueue": fifo(asyncio.PriorityQueue),
    "room in asyncio.Queue": full_queue(asyncio.Queue),
    "asyncio.Queue.join": joined_queue(asyncio.Queue),
    "anyio.Event": event(anyio.Event),
    "anyio.Lock": lock(anyio.Lock, enter),
    "anyio.Semaphore": semaphore(anyio.Semaphore),
    "anyio.CapacityLimiter": lock(lambda: anyio.CapacityLimiter(1), enter),
    "anyio.Condition": condition(anyio.Condition),
    "anyio stream": memory_stream(1),
    "anyio stream with no buffer": memory_stream(0),
    "room in anyio stream": memory_stream(0, receive, send),
    "end of anyio stream": memory_stream(1, close, receive_all),
}
BETWEEN_THREADS = {
    "threading.Event": event(threading.Event),
    # The lambdas look each name up at the call, as a program would.
    "threading.Lock": lock(lambda: threading.Lock(), enter_in_thread),
    "threading.RLock": lock(lambda: threading.RLock(), enter_in_thread),
    "threading.Semaphore": semaphore(threading.Semaphore),
    "threading.BoundedSemaphore": lock(threading.BoundedSemaphore, enter_in_thread),
    "threading.Condition": Primitive(
        lambda: Mailbox(threading.Condition()), Mailbox.give_in_thread, Mailbox.take_in_thread
    ),
    "threading.Barrier": barrier(threading.Barrier),
    "queue.Queue": fifo(queue.Queue),
    "queue.LifoQueue": fifo(queue.LifoQueue),
    "queue.PriorityQueue": fifo(queue.PriorityQueue),
    "queue.SimpleQueue": fifo(lambda: queue.SimpleQueue()),
    "room in queue.Queue": full_queue(queue.Queue),
    "queue.Queue.join": joined_queue(queue.Queue),
    "concurrent future": Primitive(futures.Future, call("set_result", 1), call("result")),
}
PRIMITIVES = BETWEEN_TASKS | BETWEEN_THREADS
UNSEEN_IF_MADE_BEFORE = {"threading.Lock", "threading.RLock", "queue.SimpleQueue"}


async def finish(result):
    if inspect.isawaitable(result):
        await result


async def between_tasks(work, primitive, shared, taker_delay_s, is_handed_over):
    async def giver():
        await finish(primitive.prepare(shared))
        await asyncio.sleep(LATER_S)
        if is_handed_over:
            await work.write()
        await finish(primitive.give(shared))
        if not is_handed_over:
            await work.write()

    async def taker():
        await asyncio.sleep(taker_delay_s)
        await finish(primitive.take(shared))
        await work.poll()
        work.read()

    await asyncio.gather(giver(), taker())


async def between_threads(work, primitive, shared, taker_delay_s, is_handed_over):
    is_prepared = False

    def giver():
        nonlocal is_prepared
        primitive.prepare(shared)
        is_prepared = True
        time.sleep(LATER_S)
        if is_handed_over:
            work.write_in_thread()
        primitive.give(shared)
        if not is_handed_over:
            work.write_in_thread()

    def taker():
        time.sleep(taker_delay_s)
        assert is_prepared
        primitive.take(shared)
        work.poll_in_thread()
        work.read()

    await asyncio.gather(asyncio.to_thread(giver), asyncio.to_thread(taker))


@pytest.mark.parametrize("taker_delay_s", [SOON_S, LAST_S], ids=["taker first", "giver first"])
@pytest.mark.parametrize("is_older", [False, True], ids=["made inside", "made before"])
@pytest.mark.parametrize("name", PRIMITIVES)
def test_a_hand_over_orders_and_plain_state_does_not(name, is_older, taker_delay_s, verdict):
    """In the second run the hand-over comes before the write, so only a flag tells of the write."""
    primitive = PRIMITIVES[name]
    between = between_tasks if name in BETWEEN_TASKS else between_threads

    def run(is_handed_over):
        older = primitive.make() if is_older else None
        return verdict(
            lambda work: between(
                work, primitive, older or primitive.make(), taker_delay_s, is_handed_over
            )
        )

    verdicts = run(is_handed_over=True), run(is_handed_over=False)
    if not (is_older and name in UNSEEN_IF_MADE_BEFORE):
        assert verdicts == ([], ["hidden-race"])
    elif taker_delay_s == SOON_S:  # A thread that has blocked unseen may have learnt anything.
        assert verdicts == ([], [])
    else:
        assert verdicts == (["hidden-race"], ["hidden-race"])


@pytest.mark.parametrize("taker_delay_s", [SOON_S, LAST_S], ids=["taker first", "giver first"])
@pytest.mark.parametrize(
    "make",
    [lambda: asyncio.Future(), lambda: asyncio.get_running_loop().create_future(), asyncio.Future],
    ids=["asyncio.Future", "create_future", "imported before"],
)
def test_a_future_orders_and_plain_state_does_not(make, taker_delay_s, verdict):
    future = Primitive(make, call("set_result", 1), lambda future: future)
    is_unseen = make is asyncio.Future and taker_delay_s == LAST_S
    assert verdict(lambda work: between_tasks(work, future, make(), taker_delay_s, True)) == (
        ["hidden-race"] if is_unseen else []
    )
    assert verdict(lambda work: between_tasks(work, future, make(), taker_delay_s, False)) == [
        "hidden-race"
    ]


@pytest.mark.parametrize(
    "make",
    [asyncio.Queue, asyncio.LifoQueue, queue.Queue, lambda: queue.SimpleQueue()],
    ids=["asyncio.Queue", "asyncio.LifoQueue", "queue.Queue", "queue.SimpleQueue"],
)
def test_an_item_carries_the_order_of_its_own_put(make, verdict):
    async def program(work, gets):
        items = make()

        async def giver():
            items.put_nowait("early")
            await work.write()
            items.put_nowait("late")

        task = asyncio.create_task(giver())
        await asyncio.sleep(LAST_S)
        taken.append([items.get_nowait() for _ in range(gets)])
        work.read()
        await task

    taken = []
    for gets in (1, 2):
        found = verdict(lambda work, gets=gets: program(work, gets))
        assert found == ([] if "late" in taken[-1] else ["hidden-race"])


# Starting and joining. Each function starts the write, runs `meanwhile`, and then joins.


async def awaited(work, meanwhile):
    task = asyncio.create_task(work.write())
    await meanwhile()
    await task


async def gathered(work, meanwhile):
    both = asyncio.gather(work.write(), asyncio.sleep(0))
    await meanwhile()
    await both


async def waited(work, meanwhile):
    tasks = [asyncio.create_task(each) for each in (work.write(), asyncio.sleep(LATER_S))]
    await meanwhile()
    await asyncio.wait(tasks)


async def in_asyncio_group(work, meanwhile):
    async with asyncio.TaskGroup() as group:
        group.create_task(work.write())
        await meanwhile()


async def in_anyio_group(work, meanwhile):
    async with anyio.create_task_group() as group:
        group.start_soon(work.write)
        await meanwhile()


async def in_to_thread(work, meanwhile):
    task = asyncio.create_task(asyncio.to_thread(work.write_in_thread))
    await meanwhile()
    await task


async def in_anyio_thread(work, meanwhile):
    task = asyncio.create_task(anyio.to_thread.run_sync(work.write_in_thread))
    await meanwhile()
    await task


async def in_default_executor(work, meanwhile):
    job = asyncio.get_running_loop().run_in_executor(None, work.write_in_thread)
    await meanwhile()
    await job


async def in_executor_until_result(work, meanwhile):
    executor = futures.ThreadPoolExecutor()
    job = executor.submit(work.write_in_thread)
    await meanwhile()
    job.result()
    executor.shutdown(wait=False)


async def in_executor_until_shutdown(work, meanwhile):
    with futures.ThreadPoolExecutor() as executor:
        executor.submit(work.write_in_thread)
        await meanwhile()


async def in_thread(work, meanwhile):
    thread = threading.Thread(target=work.write_in_thread)
    thread.start()
    await meanwhile()
    thread.join()


@pytest.mark.parametrize(
    "fork",
    [
        awaited, gathered, waited, in_asyncio_group, in_anyio_group, in_to_thread, in_anyio_thread,
        in_default_executor, in_executor_until_result, in_executor_until_shutdown, in_thread,
    ],
)  # fmt: skip
@pytest.mark.parametrize("has_ended", [False, True], ids=["still running", "ended"])
def test_starting_and_joining_order_and_plain_state_does_not(fork, has_ended, verdict):
    async def joined(work):
        work.compute.fill(work.x, 0)
        await work.compute
        await fork(work, lambda: asyncio.sleep(LAST_S) if has_ended else finish(None))
        work.read()

    async def polled(work):
        async def read_before_the_join():
            await work.poll()
            work.read()

        await fork(work, read_before_the_join)

    assert verdict(joined) == []
    assert verdict(polled) == ["hidden-race"]


# The report


def after_a_bystander(second, first=lambda copy, x, h: copy.memcpy(x, h)):
    """Make a program in which only a bystander waits between the two accesses."""

    async def program(dev):
        copy, compute = dev.stream("copy"), dev.stream("compute")
        x, h = dev.tensor(np.ones(4, np.float32)), npu.pinned(np.ones(4, np.float32))

        async def monitor():
            await copy

        first(copy, x, h)
        task = asyncio.create_task(monitor())
        await asyncio.sleep(LAST_S)
        second(compute, x, h)
        await task
        await dev

    return program


def read_on_a_stream(compute, x, h):
    compute.task("sum", 10, reads=[x])


def write_on_the_host(compute, x, h):
    h.numpy()[0] = 2


def free(compute, x, h):
    x.free()


def test_the_report_has_three_sites_and_a_fix(simulate, lines):
    (finding,) = simulate(after_a_bystander(read_on_a_stream)).findings
    assert (finding.kind, finding.severity, finding.count) == ("hidden-race", "advice", 1)
    first, wait, second = lines(finding)
    assert "copy.memcpy(x, h)" in first
    assert (wait, second) == ("await copy", 'compute.task("sum", 10, reads=[x])')
    at = [site.rpartition("/")[2] for site in finding.sites]
    assert [" ".join(line.split()) for line in str(finding).splitlines()] == [
        "hidden-race: x[0:4] (bytes 0-16) is read on 'compute' after its write on 'copy' "
        "only because 'monitor' happened to wait, with no hand-over from it",
        f"write memcpy {at[0]} {first}",
        f"wait monitor {at[1]} {wait}",
        f"read sum {at[2]} {second}",
        f"fix before {at[2]}, add compute.wait(copy.record())",
    ]


@pytest.mark.parametrize(
    ("second", "headline"),
    [
        (write_on_the_host, "h[0:1] (bytes 0-4) is written by the host after its read on 'copy'"),
        (free, "x[0:4] (bytes 0-16) is freed by the host after its write on 'copy'"),
    ],
)
def test_the_second_access_may_be_the_hosts(second, headline, simulate):
    (finding,) = simulate(after_a_bystander(second)).findings
    assert str(finding).startswith(f"hidden-race: {headline} only because 'monitor'")
    assert finding.fix.endswith("add await copy (or copy.synchronize())")


def test_the_report_names_the_device_when_there_are_several(simulate):
    (finding,) = simulate(after_a_bystander(read_on_a_stream), devices=2).findings
    assert "on 'compute' of device 0 after its write on 'copy' of device 0" in str(finding)


def test_it_fails_a_run_only_when_strict_names_it(simulate):
    program = after_a_bystander(read_on_a_stream)
    simulate(program, check="raise")
    simulate(program, check="raise", strict=True)
    with pytest.raises(npu.CheckError, match="hidden-race: x"):
        simulate(program, check="raise", strict=["hidden-race"])


@pytest.mark.parametrize("second", [read_on_a_stream, write_on_the_host, free])
def test_allow_silences_it_at_either_access(second, kinds):
    def allowed(access):
        def in_scope(*args):
            with npu.allow("hidden-race"):
                access(*args)

        return in_scope

    assert kinds(after_a_bystander(allowed(second))) == []
    assert kinds(after_a_bystander(second, allowed(lambda copy, x, h: copy.memcpy(x, h)))) == []


# What is exempt


@pytest.mark.parametrize("first", ["dev.tensor", "numpy", "host access"])
def test_an_earlier_blocking_copy_or_host_access_is_exempt(first, kinds):
    async def program(dev):
        tensors = {"numpy": dev.tensor(np.ones(4)), "host access": npu.pinned(np.ones(4))}
        source = dev.tensor(np.ones(4))

        async def earlier():
            if first == "dev.tensor":
                tensors[first] = dev.tensor(np.ones(4))
            else:
                tensors[first].numpy().sum()

        task = asyncio.create_task(earlier())
        await asyncio.sleep(LAST_S)
        dev.stream().memcpy(tensors[first], source)
        await asyncio.gather(task, dev)

    assert kinds(program) == []


def test_the_tenants_of_a_pool_block_are_exempt(kinds):
    async def program(dev):
        owner, user = dev.stream("owner"), dev.stream("user")
        addresses = []

        async def earlier():
            old = dev.empty(4, int, pool=owner)
            addresses.append(old.address)
            user.fill(old, 1)
            await user

        task = asyncio.create_task(earlier())
        await asyncio.sleep(LAST_S)
        new = dev.empty(4, int, pool=owner)
        assert [new.address] == addresses
        owner.fill(new, 2)
        await asyncio.gather(task, dev)

    assert kinds(program) == []


def test_what_a_stream_callback_has_passed_is_exempt(verdict):
    async def program(work):
        work.copy.fill(work.x, 1)
        work.copy.callback(lambda: setattr(work, "is_written", True))
        await work.poll()
        work.read()

    assert verdict(program) == []


# Ranks


@pytest.fixture
def run_two_ranks(round_chip):
    """Runs `main(rank, shared)` on two ranks. `share()` makes `shared` inside the simulation."""

    def run_two_ranks(main, share=lambda: None):
        with npu.Simulation(round_chip(), devices=2, check="collect", patch_time=True) as sim:
            sim.run_ranks(main, share())
        return [f for f in sim.findings if f.severity == "error" or f.kind == "hidden-race"]

    return run_two_ranks


@pytest.mark.parametrize("order", ["flag", "collective", "notify", "event"])
def test_the_wait_of_another_rank_orders_nothing(order, run_two_ranks):
    def share():
        devices = [npu.get_device(rank) for rank in range(2)]
        return Work(devices[0]), npu.group(devices), devices[1].notify(), threading.Event()

    async def main(rank, shared):
        work, group, notify, written = shared
        dev = npu.get_device(rank)
        stream, y = dev.stream("own"), dev.tensor(np.ones(4, np.float32))
        await (work.poll() if rank else work.write())
        if order == "collective":
            group.all_reduce(y, stream=stream)
        elif order == "notify":
            (stream.wait if rank else stream.record)(notify)
        elif order == "event":
            (written.wait if rank else written.set)()
        if rank:
            stream.memcpy(y, work.x)
        await stream

    findings = run_two_ranks(main, share)
    assert [finding.kind for finding in findings] == (["race"] if order == "flag" else [])
    if findings:
        assert "on 'own' of device 1 with no order after its write on 'copy' of device 0" in str(
            findings[0]
        )


@pytest.mark.parametrize("waits_at_end", [True, False])
def test_a_hidden_race_within_a_rank_names_its_bystander(waits_at_end, run_two_ranks, lines):
    """If the rank does not wait at its end, its last task runs when the rank has gone."""

    async def main(rank, _):
        if rank == 0:
            return
        work = Work(npu.get_device(rank))
        task = asyncio.create_task(work.write())
        await work.poll()
        work.read()
        await task
        if waits_at_end:
            await work.compute

    (finding,) = run_two_ranks(main)
    assert "only because 'write (rank 1)' happened to wait" in str(finding)
    assert lines(finding)[1] == "await self.copy"


def test_the_bystander_is_not_a_later_wait_of_another_rank(run_two_ranks):
    async def main(rank, work):
        if rank == 0:
            await work.poll()
            await work.copy
            return
        task = asyncio.create_task(work.write())
        await asyncio.sleep(LAST_S)
        work.read()
        await asyncio.gather(task, work.compute)

    (finding,) = run_two_ranks(main, lambda: Work(npu.get_device(1)))
    assert "only because 'write (rank 1)' happened to wait" in str(finding)


def test_a_hand_over_between_ranks_passes_a_hidden_race_on_as_advice(run_two_ranks):
    """Rank 0 as a whole has waited, and has told rank 1. So the read is not an error."""

    async def main(rank, shared):
        work, written = shared
        if rank == 0:
            task = asyncio.create_task(work.write())
            await work.poll()
            written.set()
            await task
        else:
            written.wait()
            work.read()
            await work.compute

    findings = run_two_ranks(main, lambda: (Work(npu.get_device(0)), threading.Event()))
    assert [finding.kind for finding in findings] == ["hidden-race"]


def test_a_bystander_on_each_of_two_ranks_gives_advice(run_two_ranks):
    """Each rank as a whole has waited, and a notify joins the two. So the read is not an error."""

    async def main(rank, shared):
        work, notify = shared
        stream = npu.get_device(rank).stream()

        async def monitor():
            stream.wait(notify)
            await stream

        task = asyncio.create_task(monitor() if rank else work.write())
        if rank == 0:
            await work.poll()
            stream.record(notify)
        else:
            await asyncio.sleep(LAST_S)
            work.read()
        await asyncio.gather(task, stream, work.compute)

    findings = run_two_ranks(main, lambda: (Work(npu.get_device(0)), npu.get_device(1).notify()))
    assert [finding.kind for finding in findings] == ["hidden-race"]
