"""What `help()`, `inspect`, an editor and a type checker see of an operator."""

import inspect
import os
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.typing import NDArray

import npuloop as npu
from npuloop import ops
from npuloop.kernels import Spec, elementwise, operator
from npuloop.kernels.operators.operator import Operator
from npuloop.tools.ops_stub import STUB, stub_text

BUILT_INS = [each for name in ops.__all__ if isinstance(each := getattr(ops, name), Operator)]
OPTIONS = "out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None"


def shown(thing):
    return pydoc.render_doc(thing, renderer=pydoc.plaintext)


def test_matmul_takes_tensors_and_the_launch_options():
    signature = inspect.signature(ops.matmul)
    own = "a: Tensor, b: Tensor, bias: Tensor | None = None"
    assert str(signature) == f"({own}, *, {OPTIONS}) -> Tensor"
    assert signature.parameters["a"].annotation is signature.return_annotation is npu.Tensor
    assert inspect.signature(ops.add_rms_norm).return_annotation == tuple[npu.Tensor, npu.Tensor]


@pytest.mark.parametrize("built_in", BUILT_INS, ids=lambda each: each.name)
def test_help_describes_every_argument_and_the_errors(built_in):
    signature = inspect.signature(built_in)
    assert "ndarray" not in str(signature).lower()
    assert all(each.annotation is not each.empty for each in signature.parameters.values())
    arguments = built_in.__doc__.partition("Args:\n")[2].partition("\n\n")[0]
    assert re.findall(r"(?m)^    (\w+):", arguments) == list(signature.parameters)
    assert "Returns:" in built_in.function.__doc__
    text = shown(built_in)
    assert f"{built_in.name}(" in text
    assert "tiling: " in text.partition("Args:")[0]
    assert "ArgumentError" in text


def test_a_programs_own_operator_has_a_true_signature_and_help():
    @elementwise
    def leaky(x: "np.ndarray", slope: float = 0.01):
        """Scale the negative elements.

        Args:
            x: The input.
            slope: Their factor.
        """
        return np.where(x > 0, x, x * slope)

    expected = f"(x: Tensor, slope: float = 0.01, *, {OPTIONS}) -> Tensor"
    assert str(inspect.signature(leaky)) == expected
    assert re.search(r"(?s)leaky\(.*Scale the negative.*Their factor\.\s+out: ", shown(leaky))

    @operator(lambda problem: Spec((), problem.inputs[0].dtype))
    def total(*parts: NDArray[np.float32], **more):
        return sum(map(np.sum, parts))

    parameters = inspect.signature(total).parameters
    assert list(parameters) == ["parts", "out", "stream", "tiling", "more"]
    assert parameters["parts"].annotation is npu.Tensor


def test_any_parameter_names_and_annotations_are_accepted(dev):
    @elementwise
    def shifted(stream: "NotDefined", out=1):  # noqa: F821
        return stream + out

    assert list(inspect.signature(shifted).parameters) == ["stream", "out", "tiling"]
    result = shifted(dev.tensor(np.ones(2, "f4")), 2)
    dev.synchronize()
    assert result.numpy().tolist() == [3, 3]


def test_a_named_operator_takes_any_attributes():
    inspect.signature(ops.named("Conv2D")).bind(1, 2, out=3, strides=(1, 1))


def test_an_operator_in_a_class_does_not_become_a_method():
    class Layer:
        activation = ops.relu

    assert Layer().activation is ops.relu


def test_only_the_catalogues_operators_are_built_in():
    assert all(each.built_in for each in BUILT_INS)
    assert not elementwise(lambda x: x).built_in
    assert not ops.named("matmul").built_in


def test_the_stub_is_up_to_date():
    assert STUB.read_text("utf-8") == stub_text(), "run python -m npuloop.tools.ops_stub"


PROGRAM = """\
from typing import assert_type
import numpy as np
from npuloop import Stream, Tensor, ops

def program(a: Tensor, b: Tensor, s: Stream) -> None:
    assert_type(ops.matmul(a, b, out=a, stream=s, tiling=ops.Tiling(cores=2)), Tensor)
    assert_type(ops.add_rms_norm(a, b, out=[a, b]), tuple[Tensor, Tensor])
    assert_type(ops.matmul.plan(a, b, out=a).workspace_size, int)
    ops.cast(ops.add(2, ops.reduce_sum(ops.concat([a, b]), [0, 1])), np.float16)
    ops.named("Conv2D")(a, out=b, strides=1)
    ops.matmul(a)  # wrong
    ops.matmul(np.ones(1), b)  # wrong
    ops.matmul(a, b, None, a)  # wrong
    ops.matmul(a, b, stream=0)  # wrong
    ops.matmul.plan(a)  # wrong
    ops.matmul.plan(a, b, stream=s)  # wrong
    ops.gelu(a, "fast")  # wrong
"""


def test_a_type_checker_refuses_exactly_the_wrong_calls(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(Path(npu.__file__).parent.parent), "PYTHONPATH": ""},
        capture_output=True,
        text=True,
    )
    refused = set(map(int, re.findall(r"program\.py:(\d+): error", result.stdout)))
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line}
    assert refused == wrong, result.stdout + result.stderr
