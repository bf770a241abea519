"""One self-contained HTML page about a graph: a layer across its ranks, and its error by layer."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from importlib.resources import files
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

from graphbuilder.core.target import COLLECTIVES
from graphbuilder.folder.protos import attributes, read_model
from graphbuilder.tools.commands.inspection import Facts, inspect
from graphbuilder.tools.output import tables
from graphbuilder.tools.output.files import write_whole
from graphbuilder.util.errors import DamageError
from graphbuilder.verification.opening import locate_graph
from graphbuilder.verification.report import Report

_MOST_RANKS = 8
_FIRST_LAYER = re.compile(r"(\w+\.)*?0(?=\.|$)")
_ATTENTION = {"If", "Scan", "Attention", "GroupQueryAttention", "MultiHeadAttention", "Softmax"}
_MATRICES = {"FusedMatMul", "MatMul", "MatMulNBits"}
_NAMES = {
    "AllReduce": "all-reduce",
    "AllGather": "all-gather",
    "AllToAll": "all-to-all",
    "ShiftStart": "pass K and V",
    "RingStart": "pass K and V",
}
# The powers of ten that the plot can show. Anything worse is drawn at the top.
_FLOOR, _CEILING = -9, 6


@dataclass(frozen=True)
class Stage:
    """A box in a rank's column. A collective has the `group` that it joins."""

    label: str
    group: tuple[int, ...] = ()


def write_page(page: Path, path: Path, report: Report | None) -> None:
    try:
        facts = inspect(path)
    except DamageError:
        # The report says what is damaged.
        facts = None
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = environment.from_string(
        files("graphbuilder.tools.output").joinpath("page.html.jinja").read_text("utf-8")
    )
    html = template.render(
        path=str(path),
        headline=facts and tables.headline(facts),
        report=report,
        plot=_plot(report) if report is not None and report.steps else None,
        kl_plot=_kl_plot(report) if report is not None else None,
        diagram=_diagram(locate_graph(path), facts) if facts and "options" in facts else None,
        tables=[
            *([] if report is None else [tables.checks_table(report)]),
            *(tables.inspection_tables(facts) if facts else []),
        ],
    )
    write_whole(page, html.encode(errors="replace"))


def _diagram(folder: Path, facts: Facts) -> dict[str, Any] | None:
    """The first layer on the ranks that hold it, or all of a model whose layers have no numbers."""
    holders = [rank for rank in facts["ranks"] if rank.get("layers", [0])[:1] == [0]]
    scopes = (entry["layer"] for rank in holders for entry in rank["lowerings"])
    first_layer = next((match[0] for scope in scopes if (match := _FIRST_LAYER.match(scope))), "")
    columns = [
        {
            "rank": rank["rank"],
            "heads": f"heads {tables.spans(rank['query_heads'])}, KV {tables.spans(rank['kv_heads'])}"
            if "kv_heads" in rank
            else "",
            "stages": _stages(folder / rank["file"], first_layer, rank["lowerings"]),
        }
        for rank in holders[:_MOST_RANKS]
    ]
    places = {column["rank"]: index for index, column in enumerate(columns)}
    return {
        "title": "One layer" if first_layer or facts["model"] == "attention" else "The whole model",
        "columns": columns,
        "places": places,
        "ranks": len(holders),
        "rows": max(len(c["stages"]) for c in columns),
    }


def _stages(path: Path, prefix: str, lowerings: list[dict[str, Any]]) -> list[Stage]:
    chosen = {entry["layer"]: entry["chosen"] for entry in lowerings}
    stages: list[Stage] = []
    for node in read_model(path).graph.node:
        scope = node.name.rpartition("/")[0]
        if prefix and not f"{scope}.".startswith(f"{prefix}."):
            continue
        if node.domain == COLLECTIVES:
            options = attributes(node)
            if "group" in options:
                stages.append(Stage(_NAMES[node.op_type], tuple(options["group"])))
        elif node.op_type in _ATTENTION and scope in chosen:
            stages.append(Stage(f"attention: {chosen[scope]}"))
        elif node.op_type in _MATRICES and any(
            "_proj" in name or "weight" in name for name in node.input[1:]
        ):
            stages.append(Stage("QKV projection" if scope in chosen else scope.rpartition(".")[2]))
    # Quantized, one projection may be two matmuls.
    return [stage for stage, _ in groupby(stages)]


def _plot(report: Report) -> dict[str, Any]:
    """Each step's worst error over the ranks, by layer, as a share of that layer's own tolerance."""
    worst: dict[str, dict[int, float]] = defaultdict(dict)
    for step in report.steps:
        if step.layer is not None:
            worst[step.step][step.layer] = max(
                step.error / step.tolerance, worst[step.step].get(step.layer, 0)
            )
    return _log_plot("Error by layer, as a share of its tolerance", "layer", worst, 1)


def _kl_plot(report: Report) -> dict[str, Any] | None:
    """The KL divergence by position. Its limit is on the mean, which points may pass, so it is not drawn."""
    names = {"source": "from the source", "against": "from the other"}
    series = {
        names[key]: dict(figures["kl_by_position"])
        for key, figures in report.quality.items()
        if "kl_by_position" in figures
    }
    return _log_plot("KL divergence by position", "position in the window", series, None) if series else None


def _log_plot(
    title: str, x_label: str, series: dict[str, dict[int, float]], limit: float | None
) -> dict[str, Any]:
    """A plot's points and ticks, with both axes from 0 to 1."""

    def power(value: float) -> float:
        return _CEILING if math.isnan(value) else math.log10(min(max(value, 10.0**_FLOOR), 10.0**_CEILING))

    powers = [power(y) for points in series.values() for y in points.values()] + (
        [power(limit)] if limit else []
    )
    low, high = math.floor(min(powers, default=_FLOOR)), math.floor(max(powers, default=_FLOOR)) + 1
    count = 1 + max((x for points in series.values() for x in points), default=0)

    def height(exponent: float) -> float:
        return (exponent - low) / (high - low)

    return {
        "title": title,
        "x_label": x_label,
        "series": {
            name: [((x + 0.5) / count, height(power(y))) for x, y in sorted(points.items())]
            for name, points in series.items()
        },
        "x_ticks": [((x + 0.5) / count, x) for x in range(0, count, math.ceil(count / 8))],
        "y_ticks": [(height(exponent), f"1e{exponent}") for exponent in range(low, high + 1)],
        "tolerance": height(power(limit)) if limit else None,
    }
