"""The whole context: the rotary tables and the windows as they are stored, and steps on synthetic caches."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

import numpy as np
import onnx

from graphbuilder.core.target import KERNELS
from graphbuilder.folder.protos import all_nodes, attributes, read_model
from graphbuilder.reference.interface import Array
from graphbuilder.reference.rotary import turns
from graphbuilder.specs.layers import ROTARY_STRIDE, AttentionSpec, RotarySpec
from graphbuilder.verification.checks.definition import Finding, check, worst_of
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.instruments.synthetic_cache import NEW_TOKENS, synthetic_caches
from graphbuilder.verification.metrics.expectation import excess, first_fault
from graphbuilder.verification.report import StepError
from graphbuilder.verification.under_test.base import Activation, CannotRunError, Mode, feed_in_steps
from graphbuilder.verification.weights.stored import Initializers, StoredMatrix

# A table is known by its first rows, and compared so many at a time.
_TELLING_ROWS, _ROWS_AT_ONCE = 8, 1 << 14
_PAST_KEY_INPUT, _BIAS_INPUT = 3, 10
# Where no synthetic cache fits, a real prompt of this length stands in.
_LONG_PROMPT = 600


@check("positions", applies=lambda context: context.source_info.attention_layers)
def tables_and_windows(context: VerifyContext) -> Finding:
    finding, tables = context.on_first_process(lambda: _compare_stored(context))
    if tables:
        context.coverage.append(f"rotary tables: all {context.signature.max_length:,} positions")
    return finding


def _compare_stored(context: VerifyContext) -> tuple[Finding, int]:
    layers, length = context.source_info.attention_layers, context.signature.max_length
    # Each kind of rotary, with the first layer that has it.
    kinds = {
        (layer.rotary, layer.head_dim): index
        for index, layer in reversed(list(layers.items()))
        if layer.rotary
    }
    worst, tables = 0.0, 0
    for rank, path in context.model.graph_files().items():
        model = read_model(path)
        if wrong := next(_wrong_windows(model.graph, layers, length), None):
            return Finding(math.inf, 1, wrong[1], StepError(rank, wrong[0], "attention", math.inf)), 0
        tensors = Initializers(model.graph, path.parent)
        for table in filter(
            None, (tensors.floats(name) for name, t in tensors.protos.items() if len(t.dims) == 2)
        ):
            for (rotary, head_dim), layer in kinds.items():
                if (
                    errors := _table_errors(
                        table, rotary, head_dim, length, context.traits.has_float32_angles
                    )
                ) is None:
                    continue
                if errors.max() > 1:
                    detail = f"the rotary table '{table.name}' is wrong from row {np.argmax(errors > 1)}"
                    return Finding(
                        errors.max(), 1, detail, StepError(rank, layer, "rotary", errors.max(), 1, table.name)
                    ), 0
                worst, tables = max(worst, float(errors.max())), tables + 1
    return Finding(worst, 1, f"the kernels' windows, and every row of {tables} rotary tables"), tables


def _wrong_windows(
    graph: onnx.GraphProto, layers: Mapping[int, AttentionSpec], length: int
) -> Iterator[tuple[int, str]]:
    by_input = {f"past_key_values.{index}.key": index for index in layers}
    for node in all_nodes(graph.node):
        inputs = [*node.input, *[""] * (_BIAS_INPUT + 1)]
        if (
            node.op_type == "GroupQueryAttention"
            and inputs[_PAST_KEY_INPUT] in by_input
            and (node.domain == KERNELS or not inputs[_BIAS_INPUT])
        ):
            name = "window" if node.domain == KERNELS else "local_window_size"
            index, stated = by_input[inputs[_PAST_KEY_INPUT]], attributes(node).get(name, -1)
            actual, expected = (
                min(window or length, length) for window in (max(stated, 0), layers[index].window)
            )
            if actual != expected:
                yield index, f"layer {index} sees the last {actual} tokens, and should see {expected}"


def _table_errors(
    table: StoredMatrix, rotary: RotarySpec, head_dim: int, length: int, in_float32: bool
) -> Array | None:
    """Each row's error, as a multiple of what rounding explains. None if it is not a table of this rotary."""
    (height, width), pairs = table.shape, rotary.size(head_dim) // 2

    def errors(part: str, stride: int, start: int, stop: int) -> Array:
        positions = np.arange(start, stop) * stride
        expected = turns(rotary, head_dim, positions)
        # A coarse table leaves the gain to the fine one.
        expected = expected if stride == 1 else expected / np.abs(expected)
        # Other tools compute their angles in float32.
        allowed = table.resolution[0] + in_float32 * 4 * np.finfo(np.float32).eps * (1 + positions)
        difference = table.read(start, stop) - np.tile(getattr(expected, part), width // pairs)
        result: Array = np.nan_to_num(np.abs(difference).max(axis=1), nan=np.inf) / (
            allowed * np.abs(expected[0, 0])
        )
        return result

    if width not in (pairs, 2 * pairs) or height < _TELLING_ROWS:
        return None
    kinds = product(("real", "imag"), (1,) if in_float32 else (1, ROTARY_STRIDE))
    if (kind := next((kind for kind in kinds if errors(*kind, 0, _TELLING_ROWS).max() <= 1), None)) is None:
        return None
    rows = min(height, -(-length // kind[1]))
    parts = [
        errors(*kind, start, min(start + _ROWS_AT_ONCE, rows)) for start in range(0, rows, _ROWS_AT_ONCE)
    ]
    return np.concatenate(parts)


@check("far positions", applies=lambda context: context.signature.causal)
def far_positions(context: VerifyContext) -> Finding:
    near = context.expectation
    if not (context.source_info.cached_layers and context.traits.has_cache) or context.cache_has_own_layout:
        return _long_prompt(context)
    if not (
        caches := synthetic_caches(
            context.source_info.cached_layers, near.expected, context.signature.max_length
        )
    ):
        raise CannotRunError("the context is too short to have any")
    row, findings = context.sample.short[-NEW_TOKENS:], []
    expectations = context.expect(
        [context.layer_inputs.for_reference(row, cache.length, cache) for cache in caches]
    )
    lengths = ", ".join(f"{cache.length:,}" for cache in reversed(caches))
    for cache, expectation in zip(caches, expectations, strict=True):
        run, activations = context.model.start(Mode.INSIDE), list[Activation]()
        run.fill_cache(cache.length, cache)
        trace = context.counted(feed_in_steps(run, row, [NEW_TOKENS - 1, NEW_TOKENS], activations))
        steps = context.step_errors(expectation, activations)
        context.farthest = context.farthest or (cache.length, steps)
        detail, worst = f"{NEW_TOKENS} tokens on synthetic caches of {lengths}", max(steps, key=excess)
        findings.append(
            Finding(
                expectation.error_of(trace),
                expectation.tolerance,
                detail,
                first_fault(steps),
            )
        )
        findings.append(replace(findings[-1], error=worst.error, tolerance=worst.tolerance))
    context.coverage.append(
        f"positions run: 0 to {len(context.sample.short) - 1}, and {NEW_TOKENS} each from {lengths}"
    )
    return worst_of(findings)


def _long_prompt(context: VerifyContext) -> Finding:
    long, length = context.sample.long, min(_LONG_PROMPT, context.signature.max_length)
    row = long[np.arange(length) % len(long)]
    expectation = context.expectation_of(row)
    trace = context.feed(row, [length - 1, length] if context.traits.has_cache else [length], Mode.INSIDE)
    if not context.source_info.is_opaque:
        context.coverage.append(f"positions run: 0 to {length - 1}")
    if length < context.signature.max_length and not context.source_info.is_opaque:
        context.unreached.append(f"positions from {length} on, since no synthetic cache fits this graph")
    return Finding(expectation.error_of(trace), expectation.tolerance, f"a prompt of {length} tokens")


def _has_slots(context: VerifyContext) -> bool:
    source = context.source_info
    return context.signature.causal and bool(source.cached_layers or not source.has_reference)


@check("last slot", applies=_has_slots)
def last_slot(context: VerifyContext) -> Finding:
    if context.farthest is None:
        raise CannotRunError("no synthetic cache was run")
    (length, steps), limit = context.farthest, context.signature.max_length
    if length + NEW_TOKENS < limit:
        raise CannotRunError(
            f"filling all {limit:,} slots would take too much memory; {length:,} were filled"
        )
    worst = max(steps, key=excess)
    return Finding(
        worst.error,
        worst.tolerance,
        f"what every layer computes and caches up to slot {limit - 1}",
        first_fault(steps),
    )
