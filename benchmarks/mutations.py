"""How many planted faults `verify` catches, of those that change the output by more than rounding does."""

import random
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path

import graphbuilder as gb
from benchmarks.common import print_table
from tests import mutations, peers

PRECISIONS = {
    "fp32": {},
    "fp16": {"dtype": "fp16"},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
}
REPEATS = 3


def main(work: Path) -> None:
    source = work / "source"
    oracle, outcomes, missed = mutations.write_checkpoint(source), defaultdict(list), []
    for tool, precision in product(("ours", "genai"), PRECISIONS):
        folder = work / f"{tool}-{precision}"
        if tool == "ours":
            gb.build(source, folder, **PRECISIONS[precision])
        else:
            peers.genai_build(source, folder, precision)
        assert gb.verify(folder, source=source).ok, f"a false alarm on {folder.name}"
        export = mutations.Export.measure(folder, source, oracle)
        print(f"{folder.name}: noise {export.noise:.1e}", flush=True)
        for (name, (group, _, quantized_only)), seed in product(mutations.KINDS.items(), range(REPEATS)):
            if precision.startswith("int") or not quantized_only:
                effect, caught = export.mutate(
                    name, random.Random(f"{folder.name} {name} {seed}"), work / "mutant"
                )
                for key in ((group, name), ("all", "")):
                    outcomes[key].append((effect > 1, caught))
                missed += [(folder.name, name, f"{effect:.2g}")] * bool(effect > 1 and not caught)
    rows = [
        (
            *key,
            len(results),
            sum(above for above, _ in results),
            sum(map(all, results)),
            sum(c and not a for a, c in results),
        )
        for key, results in sorted(outcomes.items(), key=lambda item: item[0][0] == "all")
    ]
    print_table(
        "Faults", ("group", "kind", "planted", "above the noise", "of those, caught", "caught below it"), rows
    )
    print_table("Missed", ("export", "kind", "effect over noise"), missed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
