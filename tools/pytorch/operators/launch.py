"""Queues an ATen operator as a task. A meta kernel gives its shapes, a CPU kernel its values."""

from typing import Any

import torch

from ....device.memory import View
from ....scheduler.api.stream import Stream
from ....scheduler.core.task import KERNEL, Move, Task
from ..backend.generator import Generator, Seeds, default_generator, draw
from ..backend.memory import new_tensor, view_of
from ..backend.private import Op, aten, schema_of
from ..backend.state import State, current_state, index_or_current
from ..backend.unmodelled import not_modelled
from ..backend.wording import chip_refuses
from .accesses import Accesses, accesses_of
from .allocation import resize
from .arguments import bind, collect, map_arguments, map_nested, new_results, return_value
from .blocking import must_block, read_on_host, run_blocking
from .plans import Plan, TensorMeta, plan_for
from .records import Arguments, Record, record_of
from .values import Compute, Operand, OperatorMove, PlainMove

_SUMS = aten.add.Tensor, aten.add_.Tensor


def launch(op: Op, /, *args: Any, **named: Any) -> Any:
    """Queue `op` on the current stream, and return its results. This is torch's fallback kernel."""
    state = current_state()
    name = schema_of(op).name
    arguments = bind(op, args, named)
    device = _common_device(name, arguments)
    if op.is_view:
        raise not_modelled(str(op))
    if isinstance(arguments.get("indices"), list):  # torch allows these to be on the host
        moved = map_nested(arguments["indices"], lambda t: t.to(torch.device("npu", device)))
        arguments["indices"] = moved
    record = record_of(op, arguments)
    with state.runtime.lock:
        stream = state.stream(device)
        if op in _SUMS and (for_sum := state.thread.stream_for_sum):
            addends = collect([arguments["other"], arguments["self"]])
            stream = next(filter(None, map(for_sum, addends)), stream)
        if must_block(op, arguments):
            return run_blocking(state, stream, op, record, arguments)
        accesses = accesses_of(op, record, arguments)
        plan = plan_for(state, op, record, arguments, accesses)
        needed = record.host_reads(arguments) if record.host_reads else None
        if isinstance(needed, torch.Tensor) and not needed.is_cpu:
            read_on_host(state, stream, name, needed)
        state.call(f"{schema_of(op).namespace}::{name}", state.runtime.chip.operator_call_ns)
        for access, wanted in zip(accesses.writes, plan.written, strict=True):
            if tuple(access.tensor.shape) != wanted.shape:
                resize(access.tensor, wanted.shape)
        return _queue(state, stream, op, record, arguments, accesses, plan)


def _common_device(name: str, arguments: Arguments) -> int:
    """Return the device of a call's tensors. Scalars and lists of indices may be on the host."""
    tensors = collect(
        [value for key, value in arguments.items() if key != "indices" or type(value) is not list]
    )
    devices = {each.device for each in tensors if each.ndim or not each.is_cpu}
    if len(devices) > 1 or any(device.type != "npu" for device in devices):
        found = " and ".join(sorted(map(str, devices)))
        if len(devices) == 1:
            found += " and an NPU"
        raise RuntimeError(
            f"{name}: Expected all tensors to be on the same device, but found {found}"
        )
    return devices.pop().index if devices else index_or_current(arguments.get("device"))


def _queue(
    state: State, stream: Stream, op: Op, record: Record, arguments: Arguments, accesses: Accesses,
    plan: Plan,
) -> Any:  # fmt: skip
    """Allocate the outputs, submit the task that will fill them, and return them."""
    name = schema_of(op).name

    def allocate(meta: TensorMeta) -> torch.Tensor:
        return new_tensor(stream, meta.shape, meta.strides, meta.dtype, name)

    results = return_value(op, arguments, plan.results, allocate, TensorMeta)
    outputs = [None if each is None else view_of(each) for each in new_results(op, results)]
    operands = map_arguments(arguments, Operand.of)
    seeds = _seeds(state, stream, op, operands)

    on_device = [access for access in accesses.reads if not access.tensor.is_cpu]
    reads = tuple([access.view(arguments) for access in on_device])
    written = (access.view(arguments) for access in accesses.writes)
    writes = (*(view for view in outputs if view is not None), *written)
    solution = plan.solution
    task = Task(name, KERNEL, solution.cost, reads, writes)
    task.stages = solution.stages
    task.detail = solution.problem.detail
    task.body = Compute(op, record, operands, outputs, seeds)
    if record.moves:
        pairs = zip(on_device, reads, strict=True)
        sources = [view for access, view in pairs if access.argument in record.moves]
        task.move = _move(state, op, record, operands, sources, writes[0]) if sources else None
    state.launch(stream, task)
    return results


def _move(
    state: State, op: Op, record: Record, operands: Arguments, sources: list[View], target: View
) -> Move:
    if op is aten.copy_.default:
        return PlainMove(sources, target)
    return OperatorMove(sources, target, op, record, operands, state.runtime.values)


def _seeds(state: State, stream: Stream, op: Op, operands: Arguments) -> Seeds | None:
    """Return a random operator's seeds, and take its generator out of `operands`."""
    if torch.Tag.nondeterministic_seeded not in op.tags or schema_of(op).name == "attention":
        return None
    generator = default_generator(stream.device.index)
    if (given := operands.get("generator")) is not None:
        operands["generator"] = None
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
