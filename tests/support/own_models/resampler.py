"""A Perceiver resampler as a Function, ported from torch: learned latents attend to a picture's features."""

import torch
from torch import nn

import graphbuilder as gb
from graphbuilder import layers, ops

DIM, LAYERS, HEADS, SIZE, LATENTS = 64, 4, 4, 16, 10


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(DIM), nn.Linear(DIM, 2 * DIM), nn.Linear(2 * DIM, DIM)
        self.q, self.k, self.v, self.o = (nn.Linear(DIM, DIM) for _ in range(4))

    def forward(self, x, features):
        h = self.norm(x)
        both = torch.cat([features, h], 1)
        q, k, v = (y.unflatten(-1, (HEADS, SIZE)) for y in (self.q(h), self.k(both), self.v(both)))
        shares = (torch.einsum("bqhd,bkhd->bhqk", q, k) * SIZE**-0.5).softmax(-1)
        x = x + self.o(torch.einsum("bhqk,bkhd->bqhd", shares, v).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(x)))


class Resampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.latents, self.layers = (
            nn.Parameter(torch.randn(LATENTS, DIM)),
            nn.ModuleList(Layer() for _ in range(LAYERS)),
        )

    def forward(self, features):
        x = self.latents.expand(len(features), -1, -1)
        for layer in self.layers:
            x = layer(x, features)
        return x


def block(weights, x, features):
    own, inner = (gb.current_mesh().tp_share(size, "channels", multiple=SIZE) for size in (DIM, 2 * DIM))
    h = layers.Norm(gb.NormSpec(kind="layer"), weights.scope("norm"), DIM)(x)
    both = ops.concat([features, h], 1)
    q, k, v = (
        layers.Linear(weights.scope(name), DIM, DIM, bias=True, rows=own)(y).unflatten(-1, (-1, SIZE))
        for name, y in zip("qkv", (h, both, both), strict=True)
    )
    shares = (ops.einsum("bqhd,bkhd->bhqk", q, k) * SIZE**-0.5).softmax(-1)
    y = ops.einsum("bhqk,bkhd->bqhd", shares, v).flatten(2)
    x = x + layers.Linear(weights.scope("o"), DIM, DIM, bias=True, columns=own)(y)
    y = ops.gelu(layers.Linear(weights.scope("up"), DIM, 2 * DIM, bias=True, rows=inner)(x))
    y = layers.Linear(weights.scope("down"), 2 * DIM, DIM, bias=True, columns=inner)(y)
    return ops.tap(weights.path, x + y)


def forward(weights, features):
    x = ops.parameter(weights.take("latents", (LATENTS, DIM))).expand(features.shape[0], -1, -1)
    for index in range(LAYERS):
        x = block(weights.scope(f"layers.{index}"), x, features)
    return {"y": x}


def model():
    torch.manual_seed(0)
    original = Resampler()
    inputs = {"features": ("float32", ["batch", "patches", DIM])}
    return gb.Function(forward, inputs, original.state_dict(), reference=original)
