"""The cells that torch expects a device to have fused, and the CPU has no kernel for."""

import torch
from torch import Tensor


def lstm_cell(
    inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    gates = _biased(inputs, input_bias) + _biased(hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def gru_cell(
    inputs: Tensor, hidden: Tensor, before: Tensor, input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    of_input, of_hidden = _biased(inputs, input_bias), _biased(hidden, hidden_bias)
    width = 2 * before.shape[1]
    gates = (of_input[:, :width] + of_hidden[:, :width]).sigmoid()
    reset, keep = gates.chunk(2, 1)
    candidate = (of_input[:, width:] + reset * of_hidden[:, width:]).tanh()
    return torch.lerp(candidate, before, keep), gates


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias
