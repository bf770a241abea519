"""The instruction sets that the kernels are written for, and which of them this processor has."""

import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from graphbuilder.core.errors import DeviceError


@dataclass(frozen=True)
class InstructionSet:
    """`features` has the names that Linux gives them, and `lanes` is the 32-bit lanes of a vector."""

    name: str
    lanes: int
    features: tuple[str, ...]
    compiler_flags: tuple[str, ...]

    @property
    def define(self) -> str:
        """The macro by which vector.h chooses its primitives."""
        return f"-DISA_{self.name.upper()}"


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")


def _x86(name: str, lanes: int, features: tuple[str, ...], *more: str) -> InstructionSet:
    flags = [f"-m{feature.replace('_', '')}" for feature in features]
    return InstructionSet(name, lanes, features, (*flags, *more))


# Fastest first.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        _x86("avx512_vnni", 16, (*_AVX512, "avx512_vnni"), "-mprefer-vector-width=512"),
        _x86("avx512", 16, _AVX512, "-mprefer-vector-width=512"),
        _x86("avx_vnni", 8, (*_AVX2, "avx_vnni")),
        _x86("avx2", 8, _AVX2),
        InstructionSet("neon", 4, ("asimddp",), ("-march=armv8.2-a+dotprod",)),
    )
}


def host_instruction_sets() -> list[InstructionSet]:
    """Those that this processor has, the fastest first. Raises DeviceError if it has none."""
    if (sys.platform, platform.machine()) == ("darwin", "arm64"):
        return [INSTRUCTION_SETS["neon"]]
    if not Path("/proc/cpuinfo").exists():
        raise DeviceError("they are written for Linux and for Apple silicon")
    features = set(Path("/proc/cpuinfo").read_text().split())
    if not (own := [isa for isa in INSTRUCTION_SETS.values() if features.issuperset(isa.features)]):
        raise DeviceError("they need a processor with AVX2, or with Arm's dot-product instructions")
    return own


def host_instruction_set() -> InstructionSet:
    """The fastest instruction set that this processor has."""
    return host_instruction_sets()[0]
