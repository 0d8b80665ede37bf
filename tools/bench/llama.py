"""Times a 7B Llama's forward and backward passes in torch, against torch's own `FakeTensorMode`."""

import importlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention, silu

from ...scheduler.api.simulation import Simulation
from .measure import Figure, medians, timed

_LAYERS, _WIDTH, _HEADS, _HIDDEN, _VOCABULARY, _TOKENS = 32, 4096, 32, 11008, 32000, 2048


class _Norm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(_WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(
            x.dtype
        )


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = _Norm(), _Norm()
        self.q, self.k, self.v, self.out = (nn.Linear(_WIDTH, _WIDTH, False) for _ in range(4))
        self.gate, self.up = (nn.Linear(_WIDTH, _HIDDEN, False) for _ in range(2))
        self.down = nn.Linear(_HIDDEN, _WIDTH, False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, -1)
            return heads * cos + torch.cat([-second, first], -1) * sin

        normed = self.attention_norm(x)
        q, k, v = (
            each(normed).unflatten(-1, (_HEADS, -1)).transpose(1, 2)
            for each in (self.q, self.k, self.v)
        )
        attended = scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """It is written as transformers writes it: with no fused operator but attention."""

    def __init__(self, layers: int = _LAYERS) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, _WIDTH)
        self.layers = nn.ModuleList(_Layer() for _ in range(layers))
        self.norm = _Norm()
        self.head = nn.Linear(_WIDTH, _VOCABULARY, False)
        self.tokens = nn.Buffer(torch.randint(_VOCABULARY, (1, _TOKENS)))
        self.angles = nn.Buffer(torch.ones(2, _TOKENS, _WIDTH // _HEADS))

    def step(self) -> None:
        x = self.embedding(self.tokens)
        for layer in self.layers:
            x = layer(x, *self.angles)
        cross_entropy(self.head(self.norm(x))[0].float(), self.tokens[0]).backward()
        self.zero_grad()


def _second_step_seconds(device: str) -> float:
    """Both sides cache what they learn in the first step."""
    with torch.device(device):
        model = Llama()
    for tensor in (*model.parameters(), model.angles):
        tensor.data = tensor.data.bfloat16()

    def step() -> None:
        model.step()
        getattr(torch, device).synchronize()

    step()
    return timed(step)()


def _with_fake_tensors() -> float:
    with importlib.import_module("torch._subclasses").FakeTensorMode():
        return _second_step_seconds("cpu")


def _simulated() -> float:
    with Simulation(values=False):
        return _second_step_seconds("npu")


def figures(rounds: int) -> Iterator[Figure]:
    """The caller has imported `torch_npu`."""
    fake, simulated = medians(rounds, _with_fake_tensors, _simulated)
    yield Figure("A 7B Llama's step in torch / FakeTensorMode", fake, simulated, 0.4)
