"""Facts as rows of text, the same for the terminal and the page."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphbuilder.verification.report import Report


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def spans(numbers: Iterable[int]) -> str:
    """Numbers as ranges, such as "0-2, 5"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(set(numbers))), lambda p: p[1] - p[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "none"


def headline(facts: dict[str, Any]) -> str:
    if "options" not in facts:
        return "An ONNX graph that is not part of a build"
    options = facts["options"]
    mesh = [
        f"{axis} {options[axis]}" for axis in ("pp", "ring", "ulysses", "patch", "tp") if options[axis] > 1
    ]
    cache = None if facts["task"] == "function" else f"{options['cache']} cache"
    parts = [options["target"], options["dtype"], options.get("quantize"), cache, *mesh]
    what = f"{facts['model']} from {facts['source']['location']}: {', '.join(filter(None, parts))}"
    return f"{what}. Opens in: {'; '.join(facts['opens_in'])}"


def checks_table(report: "Report") -> Table:
    return Table(
        "Checks", ("check", "result", "error", "tolerance", ""), [check.cells for check in report.checks]
    )


def ranks_table(facts: dict[str, Any]) -> Table:
    columns = {
        "rank": ("rank", str),
        "layers": ("layers", spans),
        "query_heads": ("query heads", spans),
        "kv_heads": ("KV heads", spans),
        "weight_bytes": ("weights", size),
        "cache_bytes_per_token": ("cache/token", size),
        "cache_bytes": ("cache", size),
        "prefill_bytes_sent_per_token": ("sent/prompt token", size),
        "decode_bytes_sent_per_token": ("sent/new token", size),
    }
    ranks = facts["ranks"]
    shown = [key for key in columns if any(rank.get(key) is not None for rank in ranks)]
    rows = [[columns[key][1](rank.get(key, ())) for key in shown] for rank in ranks]  # type: ignore[operator]
    return Table("Ranks", [columns[key][0] for key in shown], rows)


def split_shares(partition: dict[str, Any]) -> list[tuple[str, str]]:
    """What an imported graph is split by, each with the share of its arithmetic."""
    shares = {"tokens": partition["split_by_token"], "heads and channels": partition["split_by_tensor"]}

    def in_words(share: float) -> str:
        if share and (count := partition.get("uncounted")):
            return f"An unknown share ({count} products have sizes that depend on the data)"
        return f"{math.floor(share * 1000) / 10}%" if share else "None"

    return [(what, in_words(share)) for what, share in shares.items() if share is not None]


def partition_tables(facts: dict[str, Any]) -> list[Table]:
    if not (partition := facts.get("partition")):
        return []
    sizes = ", ".join(f"{name} = {count}" for name, count in partition["sample_sizes"].items())
    gathers = [(each["node"], each["op"], each["why"]) for each in partition["gathers"]]
    tables = [
        Table(
            f"Arithmetic that is split{f', at {sizes}' if sizes else ''}",
            ("by", "share"),
            split_shares(partition),
        ),
        Table("Gathers", ("before", "op", "why"), gathers),
    ]
    return [table for table in tables if table.rows]


def meshes_table(facts: dict[str, Any]) -> Table:
    rows = [
        (
            " x ".join(f"{axis} {count}" for axis, count in each["mesh"].items()) or "1",
            size(each["weight_bytes"]),
            size(each["cache_bytes"]),
            f"{each['reason']}\n{each['command']}",
        )
        for each in facts["meshes"]
    ]
    return Table(
        "Meshes that fit, best first, with their fullest rank",
        ("mesh", "weights", "cache", "why, and how"),
        rows,
    )


def inspection_tables(facts: dict[str, Any]) -> list[Table]:
    """The tables of each graph, in the order in which the graphs run."""
    upstream = facts.get("upstream", {}).items()
    named = [
        replace(each, title=f"{name}: {each.title}") for name, own in upstream for each in _graph_tables(own)
    ]
    return [*named, *_graph_tables(facts)]


def _graph_tables(facts: dict[str, Any]) -> list[Table]:
    ranks = facts["ranks"]
    ops, replaced, native = (
        sum((Counter(rank[key]) for rank in ranks), Counter[str]())
        for key in ("ops", "replaced_ops", "native_ops")
    )
    tables = [
        ranks_table(facts),
        *partition_tables(facts),
        Table("Lowerings", ("layer", "ranks", "lowering", "why"), _lowerings(ranks)),
        Table("Inputs" + " of rank 0" * (len(ranks) > 1), ("name", "type"), _signatures(ranks[0]["inputs"])),
        Table(
            "Outputs" + " of rank 0" * (len(ranks) > 1), ("name", "type"), _signatures(ranks[0]["outputs"])
        ),
        Table(
            "Ops",
            ("op", "count", "replaced by native ops"),
            [(op, str(count), str(replaced[op] or "")) for op, count in ops.most_common()],
        ),
        Table(
            "Native ops, when graphbuilder runs it on a CPU",
            ("op", "count"),
            [(op, str(count)) for op, count in native.most_common()],
        ),
    ]
    return [table for table in tables if table.rows]


def _numbered(names: Sequence[str]) -> str:
    """Names that differ only in their first number, as one."""
    numbers = [int(match[0]) for name in names if (match := re.search(r"\d+", name))]
    return re.sub(r"\d+", f"[{spans(numbers)}]", names[0], count=1) if len(set(numbers)) > 1 else names[0]


def _pattern(name: str) -> str:
    return re.sub(r"\d+", "#", name, count=1)


def _signatures(values: list[dict[str, Any]]) -> list[tuple[str, str]]:
    groups = defaultdict(list)
    for value in values:
        groups[_pattern(value["name"]), f"{value['dtype']}[{', '.join(map(str, value['shape']))}]"].append(
            value["name"]
        )
    return [(_numbered(names), kind) for (_, kind), names in groups.items()]


def _lowerings(ranks: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    groups = defaultdict(list)
    for rank in ranks:
        for entry in rank.get("lowerings", []):
            refusals = defaultdict(list)
            for name, reason in entry["declined"].items():
                refusals[reason].append(name)
            why = "\n".join(
                [entry["why"], *(f"not {' or '.join(names)}: {r}" for r, names in refusals.items())]
            )
            groups[_pattern(entry["layer"]), entry["chosen"], why].append(
                (entry["layer"] or "attention", rank["rank"])
            )
    return [
        (_numbered([layer for layer, _ in places]), spans(rank for _, rank in places), chosen, why)
        for (_, chosen, why), places in groups.items()
    ]
