"""How suggested fixes are spelled. A front end supplies its own wording for its streams."""

from ..core.vector_clock import Actor

_INSTEAD_OF_BLOCKING = {
    "synchronize": "await it instead of calling synchronize()",
    "numpy": "use await stream.download(t)",
    "destroy": "await the stream first",
    "a full queue": "await an event now and then, so that the host does not run so far ahead",
}
_USE_PINNED = "copy from or into npu.pinned memory, and await the stream"


class FixWording:
    """The wording for npuloop's own API.

    A front end subclasses it, and puts an instance in `actor.slots[FixWording]` for each stream.
    """

    pageable_memory = "a plain ndarray"
    """What the program calls host memory that is not pinned."""
    avoid_pageable_copy = "use a tensor from npu.pinned, or await stream.download(t)"
    declare_writes = "; a stream.task that writes them must list the tensor in writes="
    """A hint at the end of the fix for a read of memory that was never written."""
    new_stream = "dev.stream()"
    external_event = "dev.event(external=True)"

    def host_wait(self, stream: str) -> str:
        """Return the code that makes the host wait for a stream."""
        return f"await {stream} (or {stream}.synchronize())"

    def stream_wait(self, waiter: str, waited: str) -> str:
        """Return the code that makes one stream wait for another."""
        return f"{waiter}.wait({waited}.record())"

    def own_wait(self, task: str, at: str) -> str | None:
        """Return the code that waits for a task, if the program cannot name the task's stream."""
        return None

    def allow_copy_in_capture(self, is_own_thread: bool) -> str:
        """Say how a blocking copy can run during a capture of this thread, or of another."""
        return 'put it under npu.capture_mode("relaxed") to run it once'

    def avoid_blocking(self, call: str) -> str:
        """Say what to do instead of a call that blocked the event loop."""
        return _INSTEAD_OF_BLOCKING.get(call.rpartition(".")[2], _USE_PINNED)


NATIVE = FixWording()


def wording_of(actor: Actor) -> FixWording:
    return actor.slots.get(FixWording) or NATIVE
