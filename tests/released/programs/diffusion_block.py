"""A diffusion-transformer block, written once, built for several meshes, and checked against torch."""

import tempfile

import numpy as np
import torch
from torch import nn
from torch.nn.functional import gelu, scaled_dot_product_attention

import graphbuilder as gb
from graphbuilder import layers

HIDDEN, HEADS, CONTEXT, INNER = 96, 6, 40, 200
SELF = gb.AttentionSpec(hidden_size=HIDDEN, heads=HEADS, causal=False, qkv_bias=True, out_bias=True)
CROSS = SELF.replace(context_size=CONTEXT)
MLP = gb.MLPSpec(hidden_size=HIDDEN, inner_size=INNER, activation="gelu_tanh", gated=False, bias=True)


def forward(weights, x, tokens, context):
    """`x` is this rank's tokens. Nothing here knows how they were dealt."""

    def norm(name):
        return layers.Norm(gb.NormSpec(kind="layer"), weights.scope(name), HIDDEN)

    x = x + layers.Attention(SELF, weights.scope("own"))(norm("norm1")(x), tokens)
    x = x + layers.Attention(CROSS, weights.scope("cross"))(norm("norm2")(x), tokens, context=context)
    return x + layers.MLP(MLP, weights.scope("mlp"))(norm("norm3")(x))


class TorchAttention(nn.Module):
    def __init__(self, memory_size):
        super().__init__()
        self.q_proj, self.o_proj = nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.k_proj, self.v_proj = nn.Linear(memory_size, HIDDEN), nn.Linear(memory_size, HIDDEN)

    def forward(self, x, memory):
        projected = (self.q_proj(x), self.k_proj(memory), self.v_proj(memory))
        q, k, v = (y.unflatten(2, (HEADS, -1)).transpose(1, 2) for y in projected)
        return self.o_proj(scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class TorchBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(HIDDEN) for _ in range(3))
        self.own, self.cross = TorchAttention(HIDDEN), TorchAttention(CONTEXT)
        self.mlp = nn.ModuleDict({"up_proj": nn.Linear(HIDDEN, INNER), "down_proj": nn.Linear(INNER, HIDDEN)})

    def forward(self, x, context):
        x = x + self.own(self.norm1(x), self.norm1(x))
        x = x + self.cross(self.norm2(x), context)
        return x + self.mlp.down_proj(gelu(self.mlp.up_proj(self.norm3(x)), approximate="tanh"))


torch.manual_seed(0)
oracle = TorchBlock().requires_grad_(False)
for parameter in oracle.parameters():
    parameter += 0.15 * torch.randn_like(parameter)
weights = {name: value.numpy() for name, value in oracle.state_dict().items()}
block = gb.Block(forward, hidden_size=HIDDEN, context_size=CONTEXT, weights=weights)
prompt, denoising_steps = torch.randn(2, 7, CONTEXT), torch.randn(3, 2, 45, HIDDEN)

for mesh in ({}, {"patch": 2}, {"ulysses": 4}, {"ring": 3}, {"ring": 2, "ulysses": 2, "tp": 2}):
    with tempfile.TemporaryDirectory() as folder, gb.load(gb.build(block, folder, **mesh)) as model:
        # The prompt's K and V are computed on the first step, and reused on the others.
        state = model.start(context=prompt.numpy())
        ours = np.array([state.feed(x.numpy()) for x in denoising_steps])
    theirs = np.array([oracle(x, prompt).numpy() for x in denoising_steps])
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    print(f"{mesh or 'one rank'}: relative error {error:.1e}")
    assert error < 1e-4
