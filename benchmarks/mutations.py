"""How many planted faults `verify` catches, of those that change the output by more than rounding does."""

import random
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
from tests.support import mutations, path_mutations, peers

PRECISIONS = {
    "fp32": {},
    "fp16": {"dtype": "fp16"},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
}
REPEATS = 3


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


def main() -> None:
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
    main()
