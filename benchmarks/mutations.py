"""How many planted faults `verify` catches, of those that change the output by more than rounding does.

python -m benchmarks.mutations [files | sources]
"""

import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import graphbuilder as gb
from benchmarks.common import THREADS, print_table
from tests.support import mutations, own_mutations, path_mutations, peers

PRECISIONS = {
    "fp32": {},
    "fp16": {"dtype": "fp16"},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
}
REPEATS = 3
# What float32 rounding does to the outputs of the models in `own_mutations`.
OWN_NOISE = 1e-5


@dataclass(frozen=True)
class Outcome:
    """One planted fault. `effect` is a multiple of the export's noise."""

    export: str
    group: str
    kind: str
    effect: float
    caught: bool


def in_any_export(tool: str, precision: str, work: Path) -> Iterator[Outcome]:
    source, folder = work / "source", work / f"{tool}-{precision}"
    oracle = mutations.write_checkpoint(source)
    if tool == "ours":
        gb.build(source, folder, **PRECISIONS[precision])
    else:
        peers.genai_build(source, folder, precision)
    assert gb.verify(folder, source=source, threads=1).ok, f"a false alarm on {folder.name}"
    export = mutations.Export.measure(folder, source, oracle)
    for (name, (group, _, quantized_only)), seed in product(mutations.KINDS.items(), range(REPEATS)):
        if precision.startswith("int") or not quantized_only:
            chance = random.Random(f"{folder.name} {name} {seed}")
            yield Outcome(folder.name, group, name, *export.mutate(name, chance, work / "mutant"))


def on_one_path(build_name: str, precision: str, work: Path) -> Iterator[Outcome]:
    build, label = (
        path_mutations.Build.measure(build_name, work, **PRECISIONS[precision]),
        f"{build_name}-{precision}",
    )
    assert gb.verify(build.folder, threads=1).ok, f"a false alarm on {label}"
    for (name, (group, needed, _)), seed in product(path_mutations.KINDS.items(), range(REPEATS)):
        if needed == build_name:
            yield Outcome(
                label,
                group,
                name,
                *build.mutate(name, random.Random(f"{label} {name} {seed}"), work / "mutant"),
            )


def run(case: tuple[str, str]) -> list[Outcome]:
    plant = on_one_path if case[0] in path_mutations.BUILDS else in_any_export
    with tempfile.TemporaryDirectory() as scratch:
        return list(plant(*case, Path(scratch)))


def in_a_source(case: tuple[str, str, bool]) -> list[object]:
    """A row of the table, for one model of one's own in one precision, on one rank or on its mesh."""
    name, precision, is_sharded = case
    _, mesh, faults = own_mutations.MODELS[name]
    mesh, chance, outcomes = mesh if is_sharded else {}, random.Random(str(case)), []
    with tempfile.TemporaryDirectory() as scratch:
        work, options = Path(scratch), mesh | PRECISIONS[precision]
        source = own_mutations.write(name, work)
        right = own_mutations.outputs(name, source, work / "floats", mesh)
        false_alarms = own_mutations.gated(source, work / "out", options)[0]
        for fault in faults:
            layer, rank = chance.randrange(own_mutations.LAYERS), chance.choice([None, 1]) if mesh else None
            outcome = own_mutations.plant(name, work, options, right, fault, layer, rank)
            outcomes += [(outcome, layer)] if outcome.effect > OWN_NOISE else []
    caught = [(each, layer) for each, layer in outcomes if each.status == 1]
    placed = sum((each.place or {}).get("layer") == layer for each, layer in caught)
    return [
        name,
        precision,
        mesh or "one rank",
        len(faults),
        len(outcomes),
        len(caught),
        placed,
        false_alarms,
    ]


def in_sources() -> None:
    with ProcessPoolExecutor(THREADS, get_context("spawn")) as pool:
        rows = list(pool.map(in_a_source, product(own_mutations.MODELS, ("fp32", "int4"), (False, True))))
    columns = ("planted", "above the noise", "caught", "at the right layer", "false alarms")
    totals = [sum(column) for column in list(zip(*rows, strict=True))[3:]]
    print_table(
        "Faults in a model's source",
        ("model", "precision", "mesh", *columns),
        [*rows, ["all", "", "", *totals]],
    )


def in_files() -> None:
    # Nothing here is timed, so the cases may run side by side.
    with ProcessPoolExecutor(THREADS, get_context("spawn")) as pool:
        cases = product(("ours", "genai", *path_mutations.BUILDS), PRECISIONS)
        outcomes = [outcome for each in pool.map(run, cases) for outcome in each]
    kinds = defaultdict(list)
    for outcome in outcomes:
        kinds[outcome.group, outcome.kind].append(outcome)
    rows = [
        (
            *key,
            len(planted),
            sum(each.effect > 1 for each in planted),
            sum(each.effect > 1 and each.caught for each in planted),
            sum(each.effect <= 1 and each.caught for each in planted),
        )
        for key, planted in (*kinds.items(), (("all", ""), outcomes))
    ]
    print_table(
        "Faults", ("group", "kind", "planted", "above the noise", "of those, caught", "caught below it"), rows
    )
    missed = [
        (each.export, each.kind, f"{each.effect:.2g}")
        for each in outcomes
        if each.effect > 1 and not each.caught
    ]
    print_table("Missed", ("export", "kind", "effect over noise"), missed)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("files", "sources"):
        {"files": in_files, "sources": in_sources}[part]()
