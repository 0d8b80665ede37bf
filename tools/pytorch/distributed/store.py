"""A rank that waits for a key of the store meets the rank that sets it."""

from collections.abc import Sequence
from typing import Any

from torch.distributed import Store

from ....scheduler.host.thread import calling_thread
from ....scheduler.job.host_meetings import await_key, post_key
from ....scheduler.job.rank import Rank
from ....scheduler.stdlib.patching import Patch, wrapping
from .membership import current_membership


def _rank_of_thread() -> Rank | None:
    """A thread that has never used the simulation, such as a heartbeat, meets nobody."""
    thread, membership = calling_thread(), current_membership()
    is_meeting = thread and not thread.is_background and membership and not membership.rank.failure
    return membership.rank if membership and is_meeting else None


def _set_key(original: Any, store: Any, key: str, *args: Any, **named: Any) -> Any:
    if args != (0,) and (rank := _rank_of_thread()):  # To add 0 is to read.
        post_key(rank, key)
    return original(store, key, *args, **named)


def _get_key(original: Any, store: Any, key: str) -> Any:
    _await_keys(store, [key])
    return original(store, key)


def _wait_for_keys(original: Any, store: Any, keys: Sequence[str], *timeout: Any) -> Any:
    _await_keys(store, keys)
    return original(store, keys, *timeout)


def _await_keys(store: Any, keys: Sequence[str]) -> None:
    if rank := _rank_of_thread():
        for key in keys:
            await_key(rank, key, exists=store.check([key]))


def patches() -> list[Patch]:
    return [
        *[(Store, name, wrapping(_set_key)) for name in ("set", "add", "compare_set")],
        (Store, "get", wrapping(_get_key)),
        *[(Store, name, wrapping(_wait_for_keys)) for name in ("wait", "multi_get")],
    ]
