"""Ops that carry a state of a fixed size from token to token: a short convolution, and linear attention.

With a `step`, each keeps its state between steps, as `past.N.conv` or `past.N.recurrent`, and leaves padding
out of it. A state's output may be bound to its input's buffer, so nothing reads the input once that is
written.
"""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Literal

from graphbuilder.core.dims import Dim
from graphbuilder.core.dtypes import FLOAT32
from graphbuilder.core.signature import LOCAL_TOKENS, CacheEntry
from graphbuilder.core.target import MICROSOFT, Capability, Feature
from graphbuilder.ops.arithmetic import cast, exp, matmul, silu, where
from graphbuilder.ops.caches import Step
from graphbuilder.ops.checks import fixed, mixed_axis, require, require_type
from graphbuilder.ops.control import recur
from graphbuilder.ops.shapes import (
    arange,
    concat,
    expand,
    gather,
    narrow,
    reshape,
    size_on_device,
    transpose,
    unsqueeze,
)
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, step: Step | None = None, activate: bool = False
) -> Tensor:
    """Each channel of x [batch, seq, channels], convolved with its own last tokens, in float32.

    `weight` is [channels, 1, kernel], as in torch. With `activate`, SiLU follows.
    """
    graph = require_type("causal_conv", x, rank=3)
    (batch, seq, channels), kernel = x.shape, fixed("causal_conv", weight, -1)
    fits = (
        weight.shape == (channels, 1, kernel) and kernel > 1 and (bias is None or bias.shape == (channels,))
    )
    require(
        "causal_conv", fits, "it takes a weight [channels, 1, kernel > 1] and a bias [channels]", x, weight
    )
    _check_whole("causal_conv", x, step)
    with graph.mixing_tokens():
        wide, weight, bias = (
            cast(x, FLOAT32),
            cast(weight, FLOAT32),
            None if bias is None else cast(bias, FLOAT32),
        )
        past, commit = _state("conv", step, batch, 1, kernel - 1, int(channels))
        padded = concat([reshape(past, (batch, kernel - 1, channels)), wide], 1)
        if step:
            # Each row's last real tokens.
            starts = arange(batch) * (size_on_device(seq) + (kernel - 1)) + step.lengths
            commit(gather(reshape(padded, (-1, channels)), unsqueeze(starts, 1, 2) + arange(kernel - 1)))
        if graph.target.has(Capability.CONTRIB_OPS) and graph.target.has(Feature.CAUSAL_CONV):
            earlier = narrow(padded, 1, 0, kernel - 1)
            y, _ = graph.emit_many(
                "CausalConvWithState",
                [wide, weight, bias, earlier],
                [(FLOAT32, x.shape), (FLOAT32, earlier.shape)],
                domain=MICROSOFT,
                needs=[Feature.CAUSAL_CONV],
                channels_last=1,
                activation="silu" if activate else "none",
            )
            return y
        taps = transpose(weight, (2, 1, 0))
        y = reduce(add, (narrow(padded, 1, tap, seq) * narrow(taps, 0, tap, 1) for tap in range(kernel)))
        y = y if bias is None else y + bias
        return silu(y) if activate else y


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None = None,
    *,
    step: Step | None = None,
    scale: float = 1.0,
) -> Tensor:
    """For each token and head, in float32: S = exp(log_decay) * S + outer(k, u), and then scale * q @ S.

    u is v, as in Mamba-2, or with `beta`, the delta rule's beta * (v - k @ S) on the decayed S. q and k are
    [batch, seq, key_heads, key_dim], v and the result [batch, seq, heads, value_dim], and the other two
    [batch, seq, heads]. Head `i` reads key head `i // group`. Padding must be finite.
    """
    graph = require_type("linear_attention", q, k, v, rank=4)
    (batch, seq, heads, value_dim), (key_heads, key_dim) = (
        v.shape,
        (fixed("linear_attention", k, i) for i in (2, 3)),
    )
    gates = [log_decay] if beta is None else [log_decay, beta]
    fits = (
        q.shape == k.shape
        and k.shape[:2] == (batch, seq)
        and fixed("linear_attention", v, 2) % key_heads == 0
    )
    fits &= all(gate.shape == v.shape[:3] for gate in gates)
    require("linear_attention", fits, "their batch, tokens and heads do not fit together", q, k, v, *gates)
    _check_whole("linear_attention", v, step)
    with graph.mixing_tokens():
        q, k, v, *gates = (cast(x, FLOAT32) for x in (q, k, v, *gates))
        if step:
            # Padding neither decays the state nor adds to it.
            is_real = unsqueeze(arange(seq) < unsqueeze(step.lengths, 1), 2)
            gates = [where(is_real, gate, 0) for gate in gates]
            k = where(unsqueeze(is_real, 3), k, 0) if beta is None else k
        past, commit = _state("recurrent", step, batch, int(heads), key_dim, fixed("linear_attention", v, 3))
        if not (graph.target.has(Capability.CONTRIB_OPS) and graph.target.has(Feature.LINEAR_ATTENTION)):
            present, y = _token_by_token(past, q * scale, k, v, *gates)
        else:
            merged = [reshape(x, (batch, seq, -1)) for x in (q, k, v)]
            y, present = graph.emit_many(
                "LinearAttention",
                [*merged, past, *gates],
                [(FLOAT32, merged[2].shape), (FLOAT32, past.shape)],
                domain=MICROSOFT,
                needs=[Feature.LINEAR_ATTENTION],
                q_num_heads=key_heads,
                kv_num_heads=heads,
                scale=float(scale),
                update_rule="gated" if beta is None else "gated_delta",
            )
        commit(present)
        return reshape(y, (batch, seq, heads, value_dim))


def _token_by_token(past: Tensor, q: Tensor, k: Tensor, v: Tensor, *gates: Tensor) -> tuple[Tensor, Tensor]:
    """The last state and the results, from standard ops."""
    batch, seq, key_heads, _ = k.shape
    grouped = (batch, key_heads, int(past.shape[1]) // int(key_heads), *past.shape[2:])

    def rows(x: Tensor, group: Dim) -> Tensor:
        """[seq, batch, key_heads, group, 1, size]"""
        return transpose(reshape(x, (batch, seq, key_heads, group, 1, -1)), (1, 0, 2, 3, 4, 5))

    def one_token(
        state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, *beta: Tensor
    ) -> list[Tensor]:
        state = state * exp(log_decay)
        update = beta[0] * (v - matmul(k, state)) if beta else v
        state = state + transpose(k, (0, 1, 2, 4, 3)) * update
        return [state, matmul(q, state)]

    sequences = [rows(q, 1), rows(k, 1), *(rows(x, grouped[2]) for x in (v, *gates))]
    state, y = recur(one_token, reshape(past, grouped), *sequences)
    return reshape(state, past.shape), transpose(y, (1, 0, 2, 3, 4, 5))


def _check_whole(op: str, x: Tensor, step: Step | None) -> None:
    """Refuses a part of the sequence, unless the state holds the rest."""
    if step is None or x.shape[1] == LOCAL_TOKENS:
        mixed_axis(op, x, 1)


def _state(
    kind: Literal["conv", "recurrent"], step: Step | None, batch: Dim, heads: int, slots: int, width: int
) -> tuple[Tensor, Callable[[Tensor], None]]:
    """The state before the step, and a function that makes a tensor the state after it."""
    graph, shape = current_graph(), (batch, heads, slots, width)
    if step is None:
        return expand(graph.constant([[[[0]]]], FLOAT32), shape), lambda present: None
    index = graph.facts.free_cache_index(kind)
    entry = CacheEntry(
        index=index, kind=kind, first_head=0, heads=heads, head_dim=width, slots=slots, dtype="fp32"
    )
    graph.facts.caches.append(entry := graph.model.for_runtime(entry))
    ((past_name, present_name),) = entry.names()
    if entry.channels_first:
        past = unsqueeze(transpose(graph.input(past_name, FLOAT32, (batch, width, slots)), (0, 2, 1)), 1)
        return past, lambda new: graph.output(
            present_name, transpose(reshape(new, (batch, slots, width)), (0, 2, 1))
        )
    return graph.input(past_name, FLOAT32, shape), lambda present: graph.output(present_name, present)
