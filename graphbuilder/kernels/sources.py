"""The C files of a library, each with the instruction set that it is compiled for."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from graphbuilder.kernels.isa import InstructionSet

SOURCES = Path(__file__).with_name("csrc")
_CONTENTS = """\
#include "library.h"

{declarations}

const Contents contents = {{
    .id = {id},
    .instruction_sets = (const InstructionSet[]){{{instruction_sets}{{0}}}},
    .mods = (const Mod *const[]){{{mods}NULL}},
}};
"""


@dataclass(frozen=True)
class Unit:
    """A C file's text. Without an instruction set, it runs on any processor of its platform."""

    text: str
    isa: InstructionSet | None = None


@dataclass(frozen=True)
class ModSource:
    """The C of a mod, which defines `symbol`."""

    id: int
    text: str

    @property
    def symbol(self) -> str:
        return f"mod_{self.id}"


def identifier(*parts: object) -> int:
    """A digest that fits a node's integer attribute."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


@cache
def source_files() -> dict[str, str]:
    """The text of every C file and header, by its path."""
    paths = sorted(SOURCES.rglob("*.[ch]"))
    return {path.relative_to(SOURCES).as_posix(): path.read_text(encoding="utf-8") for path in paths}


@cache
def sources_id() -> int:
    return identifier(source_files())


def library_units(
    instruction_sets: Sequence[InstructionSet], library_id: int, mods: Sequence[ModSource] = ()
) -> list[Unit]:
    """A library's files, the slowest to compile first. The ops and mods use the last instruction set."""
    plainest, declarations = instruction_sets[-1], [f"extern const Mod {mod.symbol};" for mod in mods]
    declarations += [f"extern const MicroKernels micro_kernels_{isa.name};" for isa in instruction_sets]
    contents = _CONTENTS.format(
        declarations="\n".join(declarations),
        id=library_id,
        instruction_sets="".join(
            f'{{"{isa.name}", {int(isa.needs)}, &micro_kernels_{isa.name}}}, ' for isa in instruction_sets
        ),
        mods="".join(f"&{mod.symbol}, " for mod in mods),
    )
    return [
        *(Unit(text, isa) for text in _c_files("micro") for isa in instruction_sets),
        *(Unit(text, plainest) for text in (*_c_files("ops"), *(mod.text for mod in mods))),
        *map(Unit, (*_c_files("ranks"), *_c_files(""), contents)),
    ]


def _c_files(folder: str) -> list[str]:
    files = source_files().items()
    return [text for name, text in files if name.rpartition("/")[0] == folder and name.endswith(".c")]
