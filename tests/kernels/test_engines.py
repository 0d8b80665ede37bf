import subprocess
import sys

import numpy as np
import pytest

import npuloop as npu
from npuloop import ops
from npuloop.kernels import Engine, GraphOptimizer, KernelStore, StubEngine, library, optimize


def placed(simulate, dtype, operator, **options):
    def program(dev):
        x = dev.tensor(np.ones((8, 8), dtype))
        y = operator(x, x)
        dev.synchronize()
        assert y.numpy()[0, 0] == (8 if operator is ops.matmul else 2)

    [span] = simulate(program, **options).trace.select(kind="kernel")
    return span.cost


@pytest.mark.parametrize(
    ("dtype", "operator", "unit"),
    [
        ("float16", ops.matmul, "cube"),
        ("int64", ops.add, "vector"),
        ("int32", ops.matmul, "aicpu"),
        ("float64", ops.add, "aicpu"),
        ("complex64", ops.add, "aicpu"),
    ],
)
def test_the_cheapest_engine_that_can_takes_an_operator(simulate, dtype, operator, unit):
    assert placed(simulate, dtype, operator).resource == unit


def test_the_ai_cpu_is_the_slow_fallback(simulate):
    slow = placed(simulate, "f2", ops.add, engine_options={"exclude_engines": "vector"})
    assert (slow.resource, slow.basis) == ("aicpu", "uncalibrated")
    assert slow.ns > 10 * placed(simulate, "f2", ops.add).ns


def test_the_ai_cpu_has_its_own_cores(simulate):
    def program(dev):
        x = dev.tensor(np.ones(4))
        dev.stream().task("hog", 1000, cores=4)
        for _ in range(3):
            ops.add(x, x, stream=dev.stream())

    first, second, third = simulate(program, {"aicpu_cores": 2}).trace.select(name="add")
    assert (second.start_ns, third.start_ns, third.cause) == (first.start_ns, first.end_ns, "cores")


def test_with_no_engine_the_error_has_each_ones_reason(dev):
    x = dev.empty(4, "float8_e5m2")
    with pytest.raises(npu.ArgumentError) as raised:
        ops.relu(x)
    assert str(raised.value) == (
        "no engine runs relu of float8_e5m2[4]: cube has no kernel of that name; "
        "vector has no kernel for float8_e5m2; aicpu has no kernel for float8_e5m2"
    )


def test_a_stub_gives_durations_and_takes_any_name(simulate):
    def program(dev):
        x, y = dev.tensor(np.ones(4, "f4")), dev.empty(2, "f4")
        assert ops.named("Conv2D")(x, x, out=y) is y
        z = ops.mul(ops.add(x, x), 2)
        dev.synchronize()
        assert (y.numpy().tolist(), z.numpy().tolist()) == ([0, 0], [4] * 4)
        with pytest.raises(npu.ArgumentError, match="stub was given no duration"):
            ops.named("Pool")(x, out=y)

    trace = simulate(program, engines=[StubEngine({"Conv2D": 7, "add": 2.5})]).trace
    conv, add, mul = (span.cost for span in trace.select(kind="kernel"))
    assert (conv.ns, add.ns, add.basis, mul.resource) == (7000, 2500, "given", "vector")


class Logged(Engine, KernelStore, GraphOptimizer):
    def __init__(self, name, log, fails=False):
        self.name, self.log, self.fails = name, log, fails

    def initialize(self, options):
        self.log.append(f"start {self.name} {options.get('level')}")
        if self.fails:
            raise OSError("no licence")

    def kernel_stores(self):
        self.log.append(f"stores {self.name}")
        return {"store": Logged(f"{self.name}.store", self.log)}

    def graph_optimizers(self):
        self.log.append(f"optimizers {self.name}")
        return {"optimizer": Logged(f"{self.name}.optimizer", self.log)}

    def refusal(self, problem):
        return "only watches"

    def finalize(self):
        self.log.append(f"end {self.name}")


def test_the_life_cycle(simulate):
    log = []
    engines = [Logged("a", log), Logged("b", log)]
    placed(simulate, "f4", ops.add, engines=engines, engine_options={"level": 2})
    assert log == [
        "start a 2", "start b 2", "stores a", "stores b", "optimizers a", "optimizers b",
        "start a.store 2", "start b.store 2", "start a.optimizer 2", "start b.optimizer 2",
        "end b.store", "end a.store", "end b.optimizer", "end a.optimizer", "end b", "end a",
    ]  # fmt: skip


def test_an_engine_that_fails_to_start_stops_the_rest(simulate):
    log = []
    with pytest.raises(npu.NpuError, match=r"'b' failed to initialize.*no licence"):
        placed(simulate, "f4", ops.add, engines=[Logged("a", log), Logged("b", log, True)])
    assert log == ["start a None", "start b None", "end a"]


def test_a_plugins_optimizer_puts_in_its_own_kernel(simulate):
    class OwnAdds(Engine, GraphOptimizer):
        def graph_optimizers(self):
            return {"adds": self}

        def optimize(self, graph):
            [[node]] = graph.streams()
            graph.replace([node], library.add, 2, *node.inputs, *node.outputs, 8)

    def program(dev):
        s, x = dev.stream(), dev.tensor(np.ones(32, "f4"))
        with s.capture() as graph:
            y = ops.add(x, x, stream=s)
        assert optimize(graph) == [library.add]
        s.replay(graph)
        s.synchronize()
        assert y.numpy().tolist() == [2] * 32

    assert simulate(program, engines=[OwnAdds()]).trace.select(name="add")[0].cost.units == 2


def test_an_installed_engine_is_found(tmp_path):
    (about := tmp_path / "quick-1.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: quick\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[npuloop.engines]\nquick = quick:make\n")
    (tmp_path / "quick.py").write_text(
        "import npuloop as npu, npuloop.kernels\n"
        "def make(): return npuloop.kernels.StubEngine(0.123)\n"
        "if __name__ == '__main__':\n"
        "    with npu.Simulation() as sim: npu.ops.abs(npu.get_device().tensor([1]))\n"
        "    print(sim.trace.select(name='abs').busy_ns)\n"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "quick.py"], text=True) == "123\n"
