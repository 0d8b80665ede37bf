"""A mixture of experts: grouping tokens by expert, multiplying each group, and merging them."""

import dataclasses
from typing import Any

import numpy as np

from ...device.dtypes import Array, DataType
from ...device.selection import Selector, along
from ...device.stages import StagePlan
from ...device.units import ceil_div
from ..definitions.problem import Problem
from ..definitions.spec import INDICES, Spec, require_floats, widened
from ..definitions.vector_plan import streamed
from .declare import built_in, built_in_movement
from .matmul import matmul_plan
from .movement import checked_indices
from .ordering import sort_passes

ROWS_IN_GROUPS = Selector(("group_sizes",), lambda a, shape: {0: np.arange(a["group_sizes"].sum())})
USED_GROUPS = Selector(("group_sizes",), lambda a, shape: {0: np.flatnonzero(a["group_sizes"])})


def _expect_indices(problem: Problem, name: str, axes: int) -> Spec:
    spec: Spec = problem[name]
    if spec.dtype not in INDICES or len(spec.shape) != axes:
        raise ValueError(f"expected {name} to be int32 or int64 with {axes} axes, found {spec}")
    return spec


def _permute_rule(problem: Problem) -> tuple[Spec, Spec, Spec]:
    x, experts = problem["x"], _expect_indices(problem, "experts", 2)
    if len(x.shape) != 2 or x.shape[0] != experts.shape[0] or problem["count"] < 1:
        raise ValueError(
            f"expected x of [tokens, width], experts of [tokens, k] and a count of 1 or more; "
            f"found {x}, {experts} and {problem['count']}"
        )
    rows = Spec((experts.size, x.shape[1]), x.dtype)
    return rows, Spec(experts.shape, DataType.INT32), Spec((problem["count"],), DataType.INT64)


def _permute_plan(problem: Problem) -> StagePlan:
    x, experts = problem["x"], problem["experts"]
    passes = sort_passes(experts.size) / max(x.shape[1], 1)
    rows, read_bytes = experts.size, x.nbytes + experts.nbytes
    return streamed(problem, passes, rows=rows, bursts=rows, read_bytes=read_bytes, setups=16)


@built_in_movement(_permute_rule, _permute_plan, indices=("experts",))
def permute_tokens(x: Array, experts: Array, count: int) -> tuple[Array, Array, Array]:
    """Copy each token once for each of its experts, so that an expert's rows lie together.

    Args:
        x: The tokens, of shape [tokens, width].
        experts: The experts that each token goes to, of shape [tokens, k].
        count: How many experts there are. An expert outside that range fails the task.

    Returns:
        The rows; the int32 row of each entry of `experts`; and the int64 size of each group.
    """
    flat = checked_indices(experts, count).reshape(-1)
    order = np.argsort(flat, kind="stable")
    places = np.argsort(order).reshape(experts.shape)
    return x[order // max(experts.shape[1], 1)], places, np.bincount(flat, minlength=count)


def _unpermute_rule(problem: Problem) -> Spec:
    rows, places, weights = (
        problem["rows"],
        _expect_indices(problem, "places", 2),
        problem["weights"],
    )
    require_floats(rows, weights)
    if len(rows.shape) != 2 or (weights and weights.shape != places.shape):
        raise ValueError(
            f"expected rows to be a matrix, and a weight for each of {places}; found {rows} and "
            f"{weights}"
        )
    return Spec((places.shape[0], rows.shape[1]), rows.dtype)


def _unpermute_plan(problem: Problem) -> StagePlan:
    places, read_bytes = problem["places"], sum(spec.nbytes for spec in problem.inputs)
    return streamed(
        problem, 3 * places.shape[1], widens=True, rows=places.size, bursts=places.size,
        read_bytes=read_bytes, setups=2,
    )  # fmt: skip


@built_in(_unpermute_rule, _unpermute_plan, selects={"rows": along("places", 0)})
def unpermute_tokens(rows: Array, places: Array, weights: Array | None = None) -> Any:
    """Add up the rows that each token's experts have made.

    Args:
        rows: A float matrix, in the order that `permute_tokens` gave.
        places: The rows of each token, of shape [tokens, k].
        weights: The factor of each of those rows, with the shape of `places`.

    Returns:
        A tensor of shape [tokens, width], with the dtype of `rows`.
    """
    chosen = widened(rows[checked_indices(places, len(rows))])
    return np.sum(chosen if weights is None else chosen * weights[..., None], 1)


def _grouped_rule(problem: Problem) -> Spec:
    x, weight, bias = problem["x"], problem["weight"], problem["bias"]
    groups = _expect_indices(problem, "group_sizes", 1).size
    fits = len(x.shape) == 2 and len(weight.shape) == 3 and weight.shape[:2] == (groups, x.shape[1])
    if not fits or x.dtype is not weight.dtype or (bias and bias.shape != weight.shape[::2]):
        raise ValueError(
            f"expected x of [rows, k] and weight of [{groups}, k, n] in one dtype, and any bias of "
            f"[{groups}, n]; found {x}, {weight} and {bias}"
        )
    return Spec((x.shape[0], weight.shape[2]), require_floats(x))


def _grouped_plan(problem: Problem) -> StagePlan:
    """The sizes are on the device, so the rows are taken to spread evenly over the groups."""
    (rows, k), (groups, _, n) = problem["x"].shape, problem["weight"].shape
    used, dtype = max(min(groups, rows), 1), problem["x"].dtype
    m = ceil_div(rows, used)
    operands = {"a": Spec((used, m, k), dtype), "b": Spec((used, k, n), dtype)}
    product = Spec((used, m, n), dtype)
    return matmul_plan(dataclasses.replace(problem, arguments=operands, outputs=(product,)))


@built_in(
    _grouped_rule,
    _grouped_plan,
    selects={"x": ROWS_IN_GROUPS, "weight": USED_GROUPS, "bias": USED_GROUPS},
    timed_as="matmul",
)
def grouped_matmul(x: Array, weight: Array, group_sizes: Array, bias: Array | None = None) -> Any:
    """Multiply each group of neighbouring rows by a matrix of its own.

    Args:
        x: A float matrix of shape [rows, k].
        weight: A matrix for each group, of shape [groups, k, n].
        group_sizes: The rows in each group. Sizes that exceed `x` fail the task.
        bias: What is added to each row of a group, of shape [groups, n].

    Returns:
        The product, of shape [rows, n]. Rows after the last group are zero.
    """
    if (group_sizes < 0).any() or group_sizes.sum() > len(x):
        raise IndexError(f"expected sizes that add up to at most {len(x)}, found {group_sizes}")
    product = widened(np.zeros((len(x), weight.shape[2]), x.dtype))
    ends = np.cumsum(group_sizes)
    for group in np.flatnonzero(group_sizes):
        rows = slice(ends[group] - group_sizes[group], ends[group])
        product[rows] = widened(x[rows]) @ widened(weight[group])
        if bias is not None:
            product[rows] += widened(bias[group])
    return product
