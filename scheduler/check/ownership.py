"""Decides when a stream owns some memory, so that its accesses there need no search."""

from ...device.memory import Buffer, View
from ..core.vector_clock import Actor, VectorClock
from .history import DeferredAccesses, FirstWrites, History
from .index import Access
from .tenants import LastWrites


def offer_ownership(
    buffer: Buffer, history: History, access: Access, vector_clock: VectorClock
) -> None:
    """Make a stream the owner, if it made the last access too and comes after all the others.

    It then owns a pool's whole segment, or else a fully written buffer. No stream can own pinned
    memory, which the host shares, or a segment that graphs use.
    """
    shared = history.segment or history
    is_again, shared.last_actor = shared.last_actor is access.actor, access.actor
    if not is_again or buffer.device is None or history.freed_by or LastWrites in buffer.slots:
        return
    if (history.segment or history.written.whole) and history.all_before(access, vector_clock):
        if history.segment:
            history.segment.deferred = DeferredAccesses(access.actor)
        else:
            buffer.slots[DeferredAccesses] = DeferredAccesses(access.actor)


def owner_of_tenant(
    history: History, segment: History, view: View, writes: bool, actor: Actor
) -> DeferredAccesses | None:
    """Return where to defer an access to a pool's tenant, if the access leaves it fully written."""
    if not (deferred := segment.deferred) or deferred.actor is not actor or history.freed_by:
        return None
    if writes and not history.written.whole:
        history.written.whole = view.footprint().run == view.buffer.stored_bytes
    return deferred if history.written.whole else None


def is_written(view: View) -> bool:
    """Return whether a view is sure to have no unwritten bytes."""
    slots = view.buffer.slots
    history = slots.get(History)
    return DeferredAccesses in slots or (history is not None and history.written.whole)


def first_writes(view: View) -> FirstWrites:
    return view.buffer.slots.setdefault(FirstWrites, FirstWrites(view))
