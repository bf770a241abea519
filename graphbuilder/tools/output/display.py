"""Results, on the terminal."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from graphbuilder.core.signature import Task
from graphbuilder.folder.reading import read_listing, read_manifest
from graphbuilder.quantization.formats import FORMATS
from graphbuilder.tools.output import tables
from graphbuilder.tools.output.next_steps import next_steps, steps_after_packing
from graphbuilder.tools.output.tables import Table, size
from graphbuilder.util.printable import printable

# Not at run time, since `build` prints too and needs no onnxruntime.
if TYPE_CHECKING:
    from graphbuilder.verification.report import Report

_COLOURS = {"passed": "green", "failed": "bold red", "skipped": "yellow"}
_PIPE_WIDTH = 200


def show_table(table: Table) -> None:
    """Prints a table. A name from a model is never read as markup or as a control code."""
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        grid.add_column(column, overflow="fold")
    for row in table.rows:
        grid.add_row(*(Text(printable(cell), _COLOURS.get(cell, "")) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as captured:
        console.print(Text(table.title, "bold"), grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()) + "\n")


def show_build(folder: Path, source: str) -> None:
    manifest = read_manifest(folder)
    if (seed := manifest.source.seed) is not None:
        print(
            f"note: no --weights were given, so the weights are random numbers (seed {seed})", file=sys.stderr
        )
    total, ranks = sum(entry.size for entry in manifest.files.values()), len(manifest.main.ranks)
    options, length = manifest.options, manifest.signature.max_length
    # A source's own codes may have fewer bits than were asked for.
    bits = [FORMATS[storage].bits for each in manifest.main.storage.values() for storage in each]
    weights = f"int{min(bits)}" if bits else options.quantize
    precision = f"{options.dtype} with {weights} weights" if weights else options.dtype
    where = f"{ranks} rank{'s' * (ranks > 1)}, {options.target}"
    limit = "" if manifest.signature.task == Task.FUNCTION else f", up to {length} tokens"
    lines = [f"Built {folder}: {where}, {precision}{limit}, {size(total)}"]
    for what, share in (
        tables.split_shares(manifest.main.partition.model_dump()) if manifest.main.partition else ()
    ):
        lines.append(f"{share} of its arithmetic is split by {what}")
    if penalties := manifest.penalties.model_dump(exclude_defaults=True):
        lines.append(f"It generates with its checkpoint's {', '.join(penalties)}")
    print(printable("\n".join([*lines, *next_steps(folder, manifest, source)])))


def show_packed(folder: Path) -> None:
    listing = read_listing(folder)
    assert listing.packed is not None
    total = sum(entry.size for entry in set(listing.files.values()))
    headline = f"Packed {folder} for {listing.packed.platform}, {size(total)}"
    print(printable("\n".join([headline, *steps_after_packing(folder, listing)])))


def show_report(report: "Report") -> None:
    show_table(tables.checks_table(report))
    print(printable("\n".join([*report.remarks, report.headline])))


def show_inspection(facts: dict[str, Any]) -> None:
    print(printable(tables.headline(facts)) + "\n")
    for table in tables.inspection_tables(facts):
        show_table(table)


def show_plan(facts: dict[str, Any]) -> None:
    lines = [
        ("{model}" + ", with {batch} x {context:,} tokens" * ("context" in facts)).format(**facts),
        *(f"note: {note}" for note in facts["notes"]),
    ]
    print(printable("\n".join(lines)) + "\n")
    if "ranks" in facts:
        for table in (tables.ranks_table(facts), *tables.partition_tables(facts)):
            show_table(table)
        print(printable(facts["command"]))
    elif facts["meshes"]:
        show_table(tables.meshes_table(facts))
    elif facts["least_bytes"]:
        print(
            f"No mesh fits. The smallest needs {size(facts['least_bytes'])} a device, and some room to spare."
        )
    else:
        print("The model cannot be split over that many devices with these flags.")


def show_benchmark(figures: dict[str, Any]) -> None:
    rows = [
        ("time to first token", f"{figures['time_to_first_token_s'] * 1000:.1f} ms"),
        ("prefill", f"{figures['prefill_tokens_per_s']:.0f} tokens/s"),
    ]
    if figures["decode_tokens_per_s"] is not None:
        streamed, possible = size(figures["decode_bytes_per_s"]), size(figures["memory_bytes_per_s"])
        rows += [
            ("decode", f"{figures['decode_tokens_per_s']:.1f} tokens/s"),
            (
                "memory bandwidth",
                f"{figures['bandwidth_share']:.0%}: {streamed}/s of a measured {possible}/s",
            ),
        ]
    if figures["peak_memory_bytes"]:
        rows.append(("peak host memory", size(figures["peak_memory_bytes"])))
    title = "{batch} x {prompt_tokens} tokens on {device}, {ranks} rank(s), {kernels} kernels".format(
        **figures
    )
    show_table(Table(title, ("measure", f"median of {figures['repeats']}"), rows))
    phases = figures["time_by_op"]
    ops = dict.fromkeys(op for shares in phases.values() for op, share in shares.items() if share >= 0.005)
    shares = [(op, *(f"{phase.get(op, 0):.1%}" for phase in phases.values())) for op in ops]
    show_table(Table("Time in kernels", ("op", *phases), shares))
