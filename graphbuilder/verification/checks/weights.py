"""Every stored number against the source's."""

import math
import re
from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np

from graphbuilder.folder.protos import all_nodes, attributes, read_model
from graphbuilder.verification.checks.definition import Finding, check
from graphbuilder.verification.context import VerifyContext
from graphbuilder.verification.report import StepError
from graphbuilder.verification.under_test.base import CannotRunError
from graphbuilder.verification.weights.errors import EMBEDDING, HEAD

# The step that first uses a weight, by part of its name.
_STEPS = {
    "embed": "embedding",
    "lm_head": "head",
    "o_proj": "output projection",
    "mlp": "MLP",
    "post_attention": "MLP",
}


@check(
    "weights",
    applies=lambda context: (
        context.source_info.has_weights and (context.traits.bits or not context.source_info.is_a_file)
    ),
)
def weights(context: VerifyContext) -> Finding:
    finding, covered = context.on_first_process(lambda: _compare(context))
    context.coverage.append(covered)
    return finding


def _compare(context: VerifyContext) -> tuple[Finding, str]:
    source, errors, traits = context.source.weights.entries, context.weight_errors, context.traits
    # Ranks may hold the same part, but never parts that overlap by rows.
    areas: Counter[str] = Counter()
    for name, rows, columns in {(each.shard.weight, each.shard.rows, each.shard.columns) for each in errors}:
        areas[name] += len(rows) * len(columns)
    matrices = [name for name, weight in source.items() if len(weight.shape) == 2]
    missing = [name for name in matrices if areas[name] < math.prod(source[name].shape)]
    found = sum(min(area, math.prod(source[name].shape)) for name, area in areas.items())
    total = sum(math.prod(weight.shape) for weight in source.values())
    covered = f"weights: {found:,} of the source's {total:,} numbers, one by one"

    if wrong := [each for each in errors if each.excess > 1]:
        first = min(wrong, key=lambda each: (_layer(each.shard.weight) or 0, -each.excess))
        name, worst = first.shard.weight, max(each.excess for each in wrong)
        others = len({each.shard.weight for each in wrong}) - 1
        detail = (
            f"'{source[name].name}' differs from the source's at row {first.row}"
            + f", and so do {others} more" * bool(others)
        )
        return Finding(
            worst, 1, detail, _place(name, source[name].name, first.shard.rank, first.excess)
        ), covered
    if finding := _wrong_epsilon(context):
        return finding, covered
    sees_all = len(context.model.graph_files()) == context.world.size and not traits.has_unknown_layout
    if sees_all and context.world.size > 1 and (finding := _unstored_rows(context)):
        return finding, covered
    if traits.has_unknown_layout:
        # A float graph may lay a matrix out in its own way, and its outputs will tell. One that takes
        # inputs_embeds has no embedding.
        missing = [name for name in missing if traits.bits and not (name == EMBEDDING and HEAD in source)]
    elif context.is_function or len(context.model.graph_files()) < context.world.size:
        missing = []
    if missing:
        name = min(missing, key=lambda name: _layer(name) or 0)
        detail = f"'{source[name].name}' was not found: it is damaged, or in a layout that verify cannot read"
        return Finding(math.inf, 1, detail, _place(name, source[name].name, None, math.inf)), covered
    if matrices and not errors:
        raise CannotRunError("none of the source's matrices was found in the graph")
    detail = f"{len(areas)} weights against the source's, as a multiple of what rounding explains"
    return Finding(max((each.excess for each in errors), default=0), 1, detail), covered


def _unstored_rows(context: VerifyContext) -> Finding | None:
    """A weight that the ranks store only in part, as when their shares leave a gap."""
    entries, parts = context.source.weights.entries, defaultdict(set)
    for shard in (each.shard for each in context.weight_errors):
        parts[shard.weight].add((shard.rows, shard.columns))
    for name in sorted(parts, key=lambda name: _layer(name) or 0):
        weight, own = entries[name], parts[name]
        edges = sorted({0, weight.height, *(edge for rows, _ in own for edge in (rows.start, rows.stop))})
        for start, stop in pairwise(edges):
            is_stored = np.zeros(weight.width, bool)
            for columns in (columns for rows, columns in own if start in rows):
                is_stored[columns.start : columns.stop] = True
            if not is_stored.all():
                what = f"column {is_stored.argmin()} of rows" if is_stored.any() else "rows"
                detail = f"no rank stores {what} {start} to {stop - 1} of '{weight.name}'"
                return Finding(math.inf, 1, detail, _place(name, weight.name, None, math.inf))
    return None


def _wrong_epsilon(context: VerifyContext) -> Finding | None:
    """A norm whose epsilon is not the source's. In 16 bits, its effect can hide in the rounding."""
    if not (context.source.reference and (expected := context.source.reference.norm_epsilons)):
        return None
    for rank, path in context.model.graph_files().items():
        for node in all_nodes(read_model(path).graph.node):
            is_norm = node.op_type.endswith("Normalization") or node.op_type == "RMSNorm"
            stated = attributes(node).get("epsilon") if is_norm else None
            if stated is not None and not any(math.isclose(stated, eps, rel_tol=1e-3) for eps in expected):
                gain = node.input[2 if node.op_type.startswith("Skip") else 1]
                detail = f"the norm with '{gain}' has an epsilon of {stated:.3g}, unlike the source's"
                return Finding(math.inf, 1, detail, StepError(rank, _layer(gain), "norm", math.inf))
    return None


def _layer(name: str) -> int | None:
    return int(match[1]) if (match := re.search(r"(?:^|\.)(\d+)\.", name)) else None


def _place(name: str, source_name: str, rank: int | None, excess: float) -> StepError:
    step = next(
        (step for part, step in _STEPS.items() if part in name),
        "head" if name.startswith("norm.") else "projection",
    )
    layer = None if step in ("embedding", "head") else _layer(name) or 0
    return StepError(rank, layer, step, excess, 1, source_name)
