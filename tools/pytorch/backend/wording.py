"""The wording of fixes and advice for a torch program."""

from ....scheduler.check.advice import advise
from ....scheduler.check.wording import FixWording
from ....scheduler.host.runtime import Runtime
from ....scheduler.host.strand import HostCall


class TorchWording(FixWording):
    pageable_memory = "pageable or strided memory"
    avoid_pageable_copy = "non_blocking=True needs a contiguous tensor from pin_memory()"
    declare_writes = ""
    new_stream = "torch.npu.Stream()"
    external_event = "torch.npu.ExternalEvent()"

    def host_wait(self, stream: str) -> str:
        return f"{stream}.synchronize()"

    def stream_wait(self, waiter: str, waited: str) -> str:
        return f"{waiter}.wait_stream({waited})"

    def allow_copy_in_capture(self, is_own_thread: bool) -> str:
        if is_own_thread:
            return "copy with non_blocking=True and pinned memory"
        return 'capture with capture_error_mode="thread_local"'

    def avoid_blocking(self, call: str) -> str:
        if call.startswith("aten::"):
            return "await the stream first, or copy with non_blocking=True and pinned memory"
        return super().avoid_blocking(call)


TORCH = TorchWording()


def advise_on_shared_scope(runtime: Runtime, call: HostCall, scope_site: int) -> None:
    """One task has launched work inside the stream scope that another task opened."""
    scope, launch = runtime.sites.table[scope_site], runtime.sites.table[call.site]
    advise(
        runtime,
        "stream-scope",
        "a task awaits inside a stream scope, so another task's work goes to that stream: "
        "the current stream belongs to the thread",
        [("scope", "torch.npu.stream", scope), ("launch", call.name, launch)],
        f"leave the scope at {scope.brief} before each await",
    )


def chip_refuses(runtime: Runtime, call: str, what: str, fix: str) -> None:
    """The program goes on here, but torch_npu would refuse or change this call."""
    site = runtime.sites.table[runtime.sites.caller(1)]
    advise(runtime, "chip-refuses", what, [("call", call, site)], fix)
