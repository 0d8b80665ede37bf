"""Queues an ATen operator as tasks. A meta kernel gives its shapes, a CPU kernel its values."""

from collections.abc import Sequence
from typing import Any

import torch

from ....device.l2 import L2State
from ....device.memory import View
from ....device.selection import Selector
from ....kernels.engines.manager import engines_of
from ....scheduler.api.stream import Stream
from ....scheduler.core.task import KERNEL, Task
from ..backend.generator import Generator, Seeds, default_generator, draw
from ..backend.memory import allocate_blank, view_of
from ..backend.private import Op, aten, no_function_modes, schema_of
from ..backend.state import State, current_state
from ..backend.wording import chip_refuses
from .accesses import deciding, on_host_or_view
from .allocation import resize
from .arguments import bind, map_nested, return_value
from .blocking import read_on_host, run_blocking
from .costs import Kernel, Kernels
from .plans import Plan, common_device, misplaced_indices, plan_for
from .records import record_of
from .shapes import TensorMeta
from .values import Compute, OperatorMove, PlainMove, Slot

_COPY = aten.copy_.default


def launch(op: Op, /, *args: Any, **named: Any) -> Any:
    """Queue `op` on the current stream, and return its results. This is torch's fallback kernel."""
    state = current_state()
    tensors: list[torch.Tensor] = []
    with state.runtime.lock, no_function_modes():
        if not (plan := plan_for(state, op, args, named, tensors)):
            return _launch_unplanned(state, op, bind(op, args, named))
        stream = state.stream(plan.device)
        if plan.is_sum and (for_sum := state.thread.stream_for_sum):
            stream = next(filter(None, map(for_sum, reversed(tensors))), stream)
        if plan.read_by_host is not None:
            read_on_host(state, stream, schema_of(op).name, tensors[plan.read_by_host])
        is_queued = state.queues_launches(stream)
        state.call(
            plan.call_name, state.enqueue_ns if is_queued else state.runtime.chip.operator_call_ns
        )
        for number, shape in plan.resized:
            resize(tensors[number], shape)
        made = []
        outputs: list[View | None] = []
        for blank in plan.blanks:
            view = None
            if blank:
                tensor, view = allocate_blank(state, stream, blank, plan.kernels.main.name)
                made.append(tensor)
            outputs.append(view)
        seeds = _seeds(state, stream, op, bind(op, args, named)) if plan.is_random else None
        _queue(state, stream, plan, tensors, outputs, seeds, is_queued)
    if plan.returns_one_new_tensor:
        return made[0]
    new = iter(made)
    return return_value(op, bind(op, args, named), plan.results, lambda _: next(new), TensorMeta)


def _launch_unplanned(state: State, op: Op, arguments: dict[str, Any]) -> Any:
    device = common_device(schema_of(op).name, arguments)
    stream = state.stream(device)
    if misplaced_indices(arguments, device):
        target = torch.device("npu", stream.device.index)
        moved = map_nested(arguments["indices"], lambda index: index.to(target))
        return launch(op, **arguments | {"indices": moved})
    return run_blocking(state, stream, op, record_of(op, arguments), arguments)


def _queue(
    state: State, stream: Stream, plan: Plan, tensors: list[torch.Tensor],
    outputs: list[View | None], seeds: Seeds | None, is_queued: bool,
) -> None:  # fmt: skip
    """Submit the task that will fill the outputs, and the kernels around it."""
    # A scalar on the host is passed by value.
    operands: list[Any] = [
        blank.view_of(tensor, state.runtime) if blank else tensor.clone()
        for blank, tensor in zip(plan.operands, tensors, strict=True)
    ]
    for number, _ in plan.resized:
        operands[number] = view_of(tensors[number])
    reads = _touched(plan.reads, plan, tensors, operands)
    writes = tuple([each for each in outputs if each is not None])
    if plan.writes:
        writes += _touched(plan.writes, plan, tensors, operands)
    tasks = _timed_tasks(state, stream, plan.kernels, reads, writes, is_queued)
    task = tasks[len(plan.kernels.before)]
    task.reads = reads
    task.writes = writes
    task.body = body = Compute(plan.op, plan.record, plan.template, operands, outputs, seeds)
    if plan.moved:
        sources = [reads[at] for at in plan.moved]
        if plan.op is _COPY:
            task.move = PlainMove(sources, writes[0])
        else:
            task.move = OperatorMove(sources, writes[0], body, state.runtime.values)
    for each in tasks:
        state.launch(stream, each)


def _touched(
    accesses: list[tuple[int, Selector | None]], plan: Plan, tensors: list[torch.Tensor],
    views: list[View],
) -> tuple[View, ...]:  # fmt: skip
    """Return the memory that some of a plan's accesses touch in this call."""

    def selected(view: View, select: Selector) -> View:
        by = deciding(select, plan.template, lambda s: on_host_or_view(tensors[s.number]), Slot)
        return select.of(view, by)

    return tuple([selected(views[n], select) if select else views[n] for n, select in accesses])


def _timed_tasks(
    state: State, stream: Stream, kernels: Kernels, reads: Sequence[View], writes: Sequence[View],
    is_queued: bool,
) -> list[Task]:  # fmt: skip
    """Return a task for each kernel of a call, with the time that it takes after earlier calls."""
    before, main, after = kernels
    runtime = state.runtime
    l2 = None
    if main.solution.with_l2:
        l2 = engines_of(runtime).pass_through_l2(stream.device.index, reads, writes)
    tasks = [_task(before[0] if before else main, l2, state.dequeue_ns if is_queued else 0)]
    if before or after:  # Each of the rest reads what the kernel before it has just written.
        rest = [*before, main, *after][1:]
        if l2 and sum(view.nbytes for view in (*reads, *writes)) < runtime.chip.l2_bytes / 2:
            l2 = l2._replace(cached=1)
        tasks += (_task(each, l2, runtime.chip.launch_call_ns if is_queued else 0) for each in rest)
    return tasks


def _task(kernel: Kernel, l2: L2State | None, launch_ns: int) -> Task:
    solution = kernel.solution
    if l2 and solution.with_l2:
        solution = solution.with_l2(l2)
    task = Task(kernel.name, KERNEL, solution.cost)
    task.stages = solution.stages
    task.detail = solution.problem.detail
    task.launch_ns = launch_ns
    return task


def _seeds(state: State, stream: Stream, op: Op, arguments: dict[str, Any]) -> Seeds:
    generator = default_generator(stream.device.index)
    if (given := arguments.get("generator")) is not None:
        generator = Generator.behind(given) or _in_place_of_cpu_generator(state, op, given)
    if capture := state.capture_of(stream):
        return capture[1].add(generator)
    return draw(generator)


def _in_place_of_cpu_generator(state: State, op: Op, given: Any) -> Generator:
    chip_refuses(
        state.runtime,
        f"aten::{schema_of(op).name}",
        "torch_npu refuses a generator of the CPU for an operator on the NPU",
        'make the generator with torch.Generator("npu")',
    )
    seed = int(torch.randint(2**62, (), generator=given, device="cpu"))
    return Generator(torch.device("npu")).manual_seed(seed)
