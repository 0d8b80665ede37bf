"""How a process joins its job when it makes the default group, and which groups it has."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import time_ns
from typing import Any

import msgspec
import torch.distributed as dist

from ....device.errors import ArgumentError
from ....scheduler.api.context import Launcher, launcher
from ....scheduler.host.runtime import Runtime
from ....scheduler.host.thread import memberships
from ....scheduler.job.channels import (
    Address,
    Channel,
    DirectChannel,
    SocketChannel,
    start_coordinator,
)
from ....scheduler.job.host_meetings import HostMeeting
from ....scheduler.job.idle import watch_for_idling
from ....scheduler.job.messages import Job, Venue
from ....scheduler.job.rank import Rank
from ..backend.state import current_state
from .gloo import GlooGroup
from .hccl import HcclGroup


@dataclass
class Membership:
    """It is in `runtime.slots`. The groups are kept by torch's names for them."""

    rank: Rank
    hccl: dict[str, HcclGroup] = field(default_factory=dict)
    gloo: dict[str, GlooGroup] = field(default_factory=dict)


def current_membership() -> Membership | None:
    """Return the job of the calling thread's simulation, if it is in one."""
    threads = memberships()
    membership = threads[-1].runtime.slots.get(Membership) if threads else None
    return membership if membership and not membership.rank.has_left else None


class _Invitation(msgspec.Struct):
    """What the lowest rank tells the others, through the store."""

    address: Address
    job: Job


def join(store: Any, number: int, size: int) -> Membership:
    """Block until every rank has joined."""
    runtime, command = current_state().runtime, launcher.get()
    ranks = (command and command.running_ranks) or tuple(range(size))
    if number not in ranks or max(ranks) >= size:
        raise ArgumentError(f"expected one of ranks {list(ranks)} of {size}, found rank {number}")
    if earlier := runtime.slots.get(Rank):
        earlier.leave("has joined another job")
        earlier.channel.close()
    elif runtime.fuzzer:
        runtime.fuzzer.make_distinct(number)
    if not earlier:
        runtime.at_exit.callback(_leave_at_exit, runtime)
    job, channel = _connect(runtime, command, store, number, size, ranks)
    rank = runtime.slots[Rank] = Rank(runtime, job, number, channel)
    membership = runtime.slots[Membership] = Membership(rank)
    if len(ranks) < size:
        runtime.recorder.notes.append(job.describe_stand_ins())
    if command:
        command.rank_joined(rank)
    if len(ranks) > 1:
        watch_for_idling(rank)
    venue = Venue("init", "init_process_group", ranks)
    HostMeeting(rank, venue, "init_process_group", f"{size} ranks").wait()
    return membership


def _connect(
    runtime: Runtime, command: Launcher | None, store: Any, number: int, size: int,
    ranks: Sequence[int],
) -> tuple[Job, Channel]:  # fmt: skip
    """A store may outlast a job, so each job has keys of its own."""
    name = (command and command.job_name) or f"job{time_ns()}"
    folder = str(command.folder) if command and command.folder else ""
    job = Job(name, size, tuple(ranks), int(os.environ.get("LOCAL_WORLD_SIZE", size)), folder)
    if len(ranks) == 1:
        return job, DirectChannel(number)
    prefix = f"npuloop/{(store.add('npuloop/joined', 1) - 1) // len(ranks)}"
    store.set(f"{prefix}/host/{number}", socket.gethostname())
    if number != ranks[0]:
        invitation = msgspec.json.decode(store.get(f"{prefix}/invitation"), type=_Invitation)
        return invitation.job, SocketChannel(invitation.address, number)
    spans_machines = len({store.get(f"{prefix}/host/{each}") for each in ranks}) > 1
    public_host = os.environ.get("MASTER_ADDR", socket.gethostname()) if spans_machines else None
    channel = start_coordinator(job, runtime.baton.real_time.watchdog_s, public_host)
    store.set(f"{prefix}/invitation", msgspec.json.encode(_Invitation(channel.address, job)))
    return job, channel


def leave(membership: Membership) -> None:
    """The program is destroying its default group. Its queued collectives finish first."""
    rank, name = membership.rank, "destroy_process_group"
    with rank.runtime.lock:
        site = rank.runtime.call(name, 0).site
        try:
            rank.finish_collectives(name, site)
        finally:
            rank.leave(f"has called {name} at {rank.runtime.sites.table[site].brief}")
    membership.hccl.clear()


def _leave_at_exit(runtime: Runtime) -> None:
    """torch keeps its groups for the whole process, but they cannot outlive their simulation."""
    rank = runtime.slots[Rank]
    if not rank.has_left:
        rank.leave("has exited")
        if dist.is_initialized():
            dist.destroy_process_group()
