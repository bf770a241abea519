"""The mixers that keep a state of a fixed size. Each tensor-parallel rank holds some heads or channels.

A state passes from token to token, so on a sequence mesh only the projections are split. Every rank gathers
their results, and runs the recurrence itself.
"""

from functools import partial

import numpy as np

from graphbuilder import ops
from graphbuilder.core.dtypes import FLOAT32
from graphbuilder.core.sharding import consecutive, deal_heads, scaled
from graphbuilder.core.weights import Purpose, Weight, Weights
from graphbuilder.layers.dense import Linear, packed, packed_whole
from graphbuilder.layers.tokens import Tokens, model_tokens
from graphbuilder.ops.parameters import stacked_parameter
from graphbuilder.quantization.formats import GRID
from graphbuilder.specs.recurrent import LinearAttentionSpec, ShortConvSpec
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor

_L2_EPS = 1e-6


class ShortConv:
    """Its weights are `{b,c,x,o}_proj`, and `conv`, whose `weight` is [hidden, kernel]."""

    def __init__(self, spec: ShortConvSpec, weights: Weights) -> None:
        hidden, self._path = spec.hidden_size, weights.path
        share = current_graph().mesh.tp_share(hidden, "channels", multiple=GRID)
        linear = partial(Linear, in_size=hidden, out_size=hidden, bias=spec.bias)
        self._projections = [linear(weights.scope(f"{name}_proj"), rows=share) for name in "bcx"]
        self._conv = _Convolution(weights.scope("conv"), hidden, spec.kernel, spec.bias, [share])
        self._out = linear(weights.scope("o_proj"), columns=share)

    def __call__(self, x: Tensor, tokens: Tokens | None = None) -> Tensor:
        graph, tokens = current_graph(), _tokens_of(x, tokens)
        with graph.scope(self._path), graph.mixing_tokens():
            before, after, values = packed(x, self._projections)
            mixed = tokens.split(self._conv(tokens.join(before * values), tokens, activate=False))
            y = self._out(after * ops.cast(mixed, x.dtype))
            graph.probe(y, "output")
            return y


class LinearAttention:
    """Its weights are `{q,k,v,z,a,o}_proj`, `conv` over all of q, k and v, `dt_bias`, `A_log` and `norm`.

    The delta rule has `b_proj` too, and Mamba-2 has `D`.
    """

    def __init__(self, spec: LinearAttentionSpec, weights: Weights) -> None:
        mesh, self._spec, self._weights = current_graph().mesh, spec, weights
        heads = self._heads = deal_heads(spec.heads, spec.key_heads, mesh.tp)[mesh.index("tp")]
        key_width, value_width = spec.key_heads * spec.key_dim, spec.heads * spec.value_dim
        keys, values = scaled(heads.kv, spec.key_dim), scaled(heads.query, spec.value_dim)

        def linear(name: str, size: int, rows: range) -> Linear:
            purpose: Purpose = "gate" if name in "ab" else "projection"
            scope = weights.scope(f"{name}_proj")
            return Linear(scope, spec.hidden_size, size, bias=spec.bias, rows=rows, purpose=purpose)

        widths, shares = (key_width, key_width, value_width), (keys, keys, values)
        self._qkv, self._z = list(map(linear, "qkv", widths, shares)), linear("z", value_width, values)
        self._gates = [
            linear(name, spec.heads, heads.query) for name in ("ab" if spec.rule == "gated_delta" else "a")
        ]
        runs = [part[own.start : own.stop] for part, own in zip(consecutive(widths), shares, strict=True)]
        self._conv = _Convolution(weights.scope("conv"), sum(widths), spec.kernel, spec.conv_bias, runs)
        self._sizes = list(map(len, shares))
        self._out = Linear(
            weights.scope("o_proj"), value_width, spec.hidden_size, bias=spec.bias, columns=values
        )

    def __call__(self, x: Tensor, tokens: Tokens | None = None) -> Tensor:
        graph, tokens, spec = current_graph(), _tokens_of(x, tokens), self._spec
        with graph.scope(self._weights.path), graph.mixing_tokens():
            x = _without_padding(x, tokens)
            q, k, v = ops.split(
                self._conv(tokens.join(packed_whole(x, self._qkv)), tokens, activate=True), self._sizes
            )
            q, k = (ops.reshape(y, (*y.shape[:2], -1, spec.key_dim)) for y in (q, k))
            v = ops.reshape(v, (*v.shape[:2], -1, spec.value_dim))
            gates = ops.cast(tokens.join(packed_whole(x, self._gates)), FLOAT32)
            mix = self._delta_rule if spec.rule == "gated_delta" else self._mamba
            z = ops.cast(self._z(x), FLOAT32)
            mixed = mix(q, k, v, gates, ops.silu(z) if spec.gate == "silu" else ops.sigmoid(z), tokens)
            y = self._out(ops.cast(mixed, x.dtype))
            graph.probe(y, "output")
            return y

    def _delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Tensor, z: Tensor, tokens: Tokens
    ) -> Tensor:
        spec = self._spec
        a, b = ops.split(gates, [len(self._heads.query)] * 2)
        # A unit vector is an RMS norm with this gain, which has a kernel.
        unit = ops.constant([spec.key_dim**-0.5] * spec.key_dim, FLOAT32)
        q, k = (ops.rms_norm(y, unit, eps=_L2_EPS / spec.key_dim) for y in (q, k))
        log_decay = self._rates() * ops.softplus(a + self._of_heads("dt_bias"))
        y = ops.linear_attention(
            q, k, v, log_decay, ops.sigmoid(b), step=tokens.step, scale=spec.key_dim**-0.5
        )
        gain = ops.parameter(self._weights.take("norm.weight", (spec.value_dim,)), FLOAT32)
        return ops.reshape(ops.rms_norm(tokens.split(y), gain, eps=spec.eps), z.shape) * z

    def _mamba(self, q: Tensor, k: Tensor, v: Tensor, gates: Tensor, z: Tensor, tokens: Tokens) -> Tensor:
        spec, steps = self._spec, ops.softplus(gates + self._of_heads("dt_bias"))
        y = ops.linear_attention(q, k, v * ops.unsqueeze(steps, 3), self._rates() * steps, step=tokens.step)
        y = ops.reshape(tokens.split(y + v * ops.unsqueeze(self._of_heads("D"), 1)), z.shape) * z
        gain = self._weights.take("norm.weight", (spec.heads * spec.value_dim,))
        return self._normed_by_group(y) * ops.parameter(
            gain.rows(scaled(self._heads.query, spec.value_dim)), FLOAT32
        )

    def _normed_by_group(self, y: Tensor) -> Tensor:
        """An RMS norm over the heads of each key head, which may lie on several ranks."""
        spec, mesh = self._spec, current_graph().mesh
        grouped = ops.reshape(y, (*y.shape[:2], len(self._heads.kv), -1))
        squares = ops.reduce_sum(grouped * grouped)
        if mesh.tp > spec.key_heads:
            is_own = np.eye(spec.key_heads)[:, self._heads.kv.start, None]
            squares = ops.narrow(
                ops.all_reduce(squares * is_own, mesh.group("tp")), 2, self._heads.kv.start, 1
            )
        width = spec.heads // spec.key_heads * spec.value_dim
        return ops.reshape(grouped / ops.sqrt(squares / width + spec.eps), y.shape)

    def _rates(self) -> Tensor:
        return -ops.exp(self._of_heads("A_log"))

    def _of_heads(self, name: str) -> Tensor:
        return ops.parameter(self._weights.take(name, (self._spec.heads,)).rows(self._heads.query), FLOAT32)


class _Convolution:
    """A causal convolution of these `runs` of its channels."""

    def __init__(self, weights: Weights, channels: int, kernel: int, bias: bool, runs: list[range]) -> None:
        def own(name: str, *shape: int) -> Weight:
            parts = list(map(weights.take(name, shape, "convolution").rows, runs))
            return Weight.stack("+".join(part.name for part in parts), parts)

        self._weight, self._bias = own("weight", channels, kernel), own("bias", channels) if bias else None

    def __call__(self, x: Tensor, tokens: Tokens, *, activate: bool) -> Tensor:
        weight = stacked_parameter(self._weight, self._weight.height, FLOAT32)
        bias = ops.parameter(self._bias, FLOAT32) if self._bias else None
        return ops.causal_conv(x, weight, bias, step=tokens.step, activate=activate)


def _tokens_of(x: Tensor, given: Tokens | None) -> Tokens:
    tokens = given or model_tokens() or Tokens(*x.shape[:2])
    if x.rank != 3 or x.shape[:2] != (tokens.batch, tokens.local):
        current_graph().refuse("mixer", "it takes this rank's tokens, [batch, tokens, hidden]", x)
    return tokens


def _without_padding(x: Tensor, tokens: Tokens) -> Tensor:
    """Attention may leave NaN in the padding, which no gate could keep out of a state."""
    if tokens.step is None:
        return x
    is_real = tokens.split(tokens.past + ops.arange(tokens.seq)) < tokens.end
    return ops.where(ops.unsqueeze(is_real, 2), x, 0)
