"""A grouped-query decoder in the style of gpt-fast: first in torch, and then in the DSL, for any mesh.

graphbuilder build ported_from_torch.py:model -o out --tp 2
graphbuilder verify out --source ported_from_torch.py:model
"""

import tempfile

import torch
from torch import nn
from torch.nn import functional

import graphbuilder as gb
from graphbuilder import layers, ops

VOCAB, DIM, INNER, LAYERS, HEADS, KV_HEADS, SIZE, LENGTH = 200, 128, 256, 4, 8, 2, 16, 128


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wo = (nn.Linear(DIM, DIM, bias=False) for _ in range(2))
        self.wk, self.wv = (nn.Linear(DIM, KV_HEADS * SIZE, bias=False) for _ in range(2))

    def forward(self, x, turns):
        batch, seq, _ = x.shape
        q, k, v = (w(x).view(batch, seq, -1, SIZE).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        q, k = (torch.view_as_complex(each.unflatten(-1, (-1, 2))) * turns for each in (q, k))
        q, k = (torch.view_as_real(each).flatten(3) for each in (q, k))
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.wo(y.transpose(1, 2).reshape(batch, seq, DIM))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.attention_norm, self.ffn_norm = (
            Attention(),
            nn.RMSNorm(DIM, 1e-5),
            nn.RMSNorm(DIM, 1e-5),
        )
        self.w1, self.w3, self.w2 = (
            nn.Linear(*sizes, bias=False) for sizes in [(DIM, INNER)] * 2 + [(INNER, DIM)]
        )

    def forward(self, x, turns):
        h = x + self.attention(self.attention_norm(x), turns)
        return h + self.w2(functional.silu(self.w1(y := self.ffn_norm(h))) * self.w3(y))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(VOCAB, DIM), nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.output = nn.RMSNorm(DIM, 1e-5), nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, ids):
        angles = torch.outer(torch.arange(ids.shape[1]), 10000 ** (-torch.arange(0, SIZE, 2) / SIZE))
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x, torch.polar(torch.ones_like(angles), angles))
        return self.output(self.norm(x))


SPEC = gb.AttentionSpec(
    hidden_size=DIM, heads=HEADS, kv_heads=KV_HEADS, rotary=gb.RotarySpec(interleaved=True), max_length=LENGTH
)


def attention(weights, x, tokens):
    batch, seq, _ = x.shape
    mine = layers.HeadPlan.for_rank(SPEC, gb.current_mesh()).projected
    own_q, own_kv = (range(heads.start * SIZE, heads.stop * SIZE) for heads in (mine.query, mine.kv))
    q = layers.Linear(weights.scope("wq"), DIM, DIM, rows=own_q)(x)
    k, v = (layers.Linear(weights.scope(name), DIM, KV_HEADS * SIZE, rows=own_kv)(x) for name in ("wk", "wv"))
    q, k, v = (each.view(batch, seq, -1, SIZE).transpose(1, 2) for each in (q, k, v))
    y = layers.attend(SPEC, q, k, v, tokens).transpose(1, 2).reshape(batch, seq, -1)
    return layers.Linear(weights.scope("wo"), DIM, DIM, columns=own_q)(y)


def block(weights, x, tokens):
    h = x + attention(weights.scope("attention"), norm(weights.scope("attention_norm"), x), tokens)
    y, own = norm(weights.scope("ffn_norm"), h), gb.current_mesh().tp_share(INNER, "channels")
    gate, up = (layers.Linear(weights.scope(name), DIM, INNER, rows=own)(y) for name in ("w1", "w3"))
    return h + layers.Linear(weights.scope("w2"), INNER, DIM, columns=own)(ops.silu(gate) * up)


def norm(weights, x):
    return layers.Norm(gb.NormSpec(eps=1e-5), weights, DIM)(x)


def forward(weights, ids, tokens):
    return layers.pipeline(
        ids,
        tokens,
        lambda index, x: block(weights.scope(f"layers.{index}"), x, tokens),
        layers=LAYERS,
        hidden_size=DIM,
        embed=lambda ids: layers.Embedding(weights.scope("embedding"), VOCAB, DIM)(ids),
        head=lambda x: layers.Head(weights.scope("output"), VOCAB, DIM)(norm(weights.scope("norm"), x)),
    )


torch.manual_seed(0)
original = Transformer()
model = gb.LanguageModel(forward, VOCAB, original.state_dict(), max_length=LENGTH, reference=original)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        report = gb.verify(gb.build(model, folder, tp=2, ring=2), source=model)
    print(f"{report.headline}; relative error {report['prefill'].error:.1e} over {len(report.steps)} steps")
    raise SystemExit(not report.ok)
