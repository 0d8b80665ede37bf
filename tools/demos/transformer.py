"""The Llama that the demos run: its sizes, its weights, and its tokens as numpy computes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...device.dtypes import Array


@dataclass(frozen=True)
class Config:
    """The sizes of a model. `hidden` is the width of its MLP, and `context` its most tokens."""

    layers: int
    width: int
    heads: int
    hidden: int
    vocabulary: int
    context: int
    dtype: str

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each weight, by name."""
        layers, width, hidden = self.layers, self.width, self.hidden
        return {
            "embedding": (self.vocabulary, width), "head": (width, self.vocabulary),
            "norms": (2 * layers + 1, width), "qkv": (layers, width, 3 * width),
            "mix": (layers, width, width), "up": (layers, width, 2 * hidden),
            "down": (layers, hidden, width), "angles": (2, self.context, width // self.heads),
        }  # fmt: skip


TINY = Config(2, 64, 4, 128, 96, 16, "float32")
LARGE = Config(32, 4096, 32, 11008, 32000, 1024, "float16")


def random_weights(config: Config) -> dict[str, Array]:
    """Return repeatable random weights, and as "angles" the rotary embedding's cos and sin."""
    random = np.random.default_rng(0)
    weights = {
        name: random.normal(0, 2 / shape[-2] ** 0.5, shape)
        for name, shape in config.shapes().items()
    }
    half = config.width // config.heads // 2
    turns = np.tile(np.outer(np.arange(config.context), 10_000 ** (-np.arange(half) / half)), 2)
    weights["angles"] = np.stack([np.cos(turns), np.sin(turns)])
    return {name: array.astype(config.dtype) for name, array in weights.items()}


def shapes_only(config: Config) -> dict[str, Array]:
    """Return weights that take no memory, for a run with no values."""
    zero = np.zeros((), config.dtype)
    return {name: np.broadcast_to(zero, shape) for name, shape in config.shapes().items()}


def reference(
    config: Config, weights: dict[str, Array], prompt: Sequence[int], steps: int
) -> tuple[list[int], Array]:
    """Decode in numpy and float64, with no cache: each step goes over the whole sequence."""
    w = {name: array.astype(np.float64) for name, array in weights.items()}
    tokens = list(prompt)

    def norm(x: Array, number: int) -> Any:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w["norms"][number]

    for length in range(len(prompt), len(prompt) + steps):
        x = w["embedding"][tokens]
        cos, sin = w["angles"][:, :length]
        for layer in range(config.layers):
            qkv = (norm(x, 2 * layer) @ w["qkv"][layer]).reshape(length, 3, config.heads, -1)
            q, k, v = qkv.transpose(1, 2, 0, 3)
            signs = np.repeat([-1, 1], q.shape[-1] // 2)
            q, k = (t * cos + np.roll(t, t.shape[-1] // 2, -1) * signs * sin for t in (q, k))
            scores = np.exp(q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5) * np.tri(length)
            attended = scores / scores.sum(-1, keepdims=True) @ v
            x = x + attended.swapaxes(0, 1).reshape(length, -1) @ w["mix"][layer]
            gate, up = np.split(norm(x, 2 * layer + 1) @ w["up"][layer], 2, -1)
            x = x + (gate / (1 + np.exp(-gate)) * up) @ w["down"][layer]
        logits = norm(x[-1:], -1) @ w["head"]
        tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :], logits
