"""Every stored number against the source's."""

import math
import re
from collections import Counter

from graphbuilder.runtime.execution.protos import all_nodes, attributes, read_model
from graphbuilder.verification.checks.unit import Finding, check
from graphbuilder.verification.examination import Examination
from graphbuilder.verification.report import StepError
from graphbuilder.verification.subject import CannotRunError
from graphbuilder.verification.weight_errors import EMBEDDING, HEAD

# The step that first uses a weight, by part of its name.
_STEPS = {
    "embed": "embedding",
    "lm_head": "head",
    "o_proj": "output projection",
    "mlp": "MLP",
    "post_attention": "MLP",
}


@check("weights", applies=lambda exam: exam.facts.has_weights)
def weights(exam: Examination) -> Finding:
    finding, covered = exam.on_first_process(lambda: _compare(exam))
    exam.coverage.append(covered)
    return finding


def _compare(exam: Examination) -> tuple[Finding, str]:
    source, judged, traits = exam.source.weights.entries, exam.judged_weights, exam.traits
    # Ranks may hold the same part, but never parts that overlap by rows.
    areas: Counter[str] = Counter()
    for name, rows, columns in {
        (each.holding.weight, each.holding.rows, each.holding.columns) for each in judged
    }:
        areas[name] += len(rows) * len(columns)
    matrices = [name for name, weight in source.items() if len(weight.shape) == 2]
    missing = [name for name in matrices if areas[name] < math.prod(source[name].shape)]
    found = sum(min(area, math.prod(source[name].shape)) for name, area in areas.items())
    total = sum(math.prod(weight.shape) for weight in source.values())
    covered = f"weights: {found:,} of the source's {total:,} numbers, one by one"

    if wrong := [each for each in judged if each.excess > 1]:
        first = min(wrong, key=lambda each: (_layer(each.holding.weight) or 0, -each.excess))
        name, worst = first.holding.weight, max(each.excess for each in wrong)
        others = len({each.holding.weight for each in wrong}) - 1
        detail = (
            f"'{source[name].name}' differs from the source's at row {first.row}"
            + f", and so do {others} more" * bool(others)
        )
        return Finding(
            worst, 1, detail, _place(name, source[name].name, first.holding.rank, first.excess)
        ), covered
    if finding := _wrong_epsilon(exam):
        return finding, covered
    if traits.is_foreign:
        # A float graph may lay a matrix out in its own way, and its outputs will tell. One that takes
        # inputs_embeds has no embedding.
        missing = [name for name in missing if traits.bits and not (name == EMBEDDING and HEAD in source)]
    elif len(exam.subject.graph_files()) < exam.world.size:
        missing = []
    if missing:
        name = min(missing, key=lambda name: _layer(name) or 0)
        detail = f"'{source[name].name}' was not found: it is damaged, or in a layout that verify cannot read"
        return Finding(math.inf, 1, detail, _place(name, source[name].name, None, math.inf)), covered
    if matrices and not judged:
        raise CannotRunError("none of the source's matrices was found in the graph")
    detail = f"{len(areas)} weights against the source's, as a multiple of what rounding explains"
    return Finding(max((each.excess for each in judged), default=0), 1, detail), covered


def _wrong_epsilon(exam: Examination) -> Finding | None:
    """In 16 bits, the effect of a wrong epsilon on a short sample can hide in the rounding."""
    if not (exam.source.reference and (expected := exam.source.reference.norm_epsilons)):
        return None
    for rank, path in exam.subject.graph_files().items():
        for node in all_nodes(read_model(path).graph.node):
            stated = attributes(node).get("epsilon") if node.op_type.endswith("Normalization") else None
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
