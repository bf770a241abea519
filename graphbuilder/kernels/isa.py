"""The platforms and the instruction sets that the kernels are written for."""

import platform
from dataclasses import dataclass
from enum import IntFlag

from graphbuilder.util.errors import DeviceError, OptionError


class Feature(IntFlag):
    """What a processor can do, as in csrc/processor.c."""

    AVX2 = 1
    AVX_VNNI = 2
    AVX512 = 4
    AVX512_VNNI = 8
    ARM_DOT = 16
    AMX = 32
    ARM_I8MM = 64


@dataclass(frozen=True)
class InstructionSet:
    name: str
    needs: Feature
    compiler_flags: tuple[str, ...]
    # What ziglang takes in their place, if it differs.
    zig_flags: tuple[str, ...] = ()

    @property
    def defines(self) -> tuple[str, ...]:
        """The macros by which vector.h chooses its primitives, and names its symbols."""
        return f"-DISA_{self.name.upper()}", f"-DISA={self.name}"


_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512")
# Fastest first.
_X86 = (
    InstructionSet("avx512_vnni", Feature.AVX512_VNNI, (*_AVX512, "-mavx512vnni")),
    InstructionSet("avx512", Feature.AVX512, _AVX512),
    InstructionSet("avx_vnni", Feature.AVX_VNNI, (*_AVX2, "-mavxvnni")),
    InstructionSet("avx2", Feature.AVX2, _AVX2),
)
_AMX = InstructionSet(
    "amx", Feature.AMX, (*_AVX512, "-mavx512vnni", "-mamx-tile", "-mamx-int8", "-mamx-bf16")
)
_NEON, _I8MM = (
    InstructionSet(name, needs, (f"-march=armv8.2-a+{extensions}",), (f"-mcpu=baseline+{extensions}",))
    for name, needs, extensions in (
        ("neon", Feature.ARM_DOT, "dotprod"),
        ("neon_i8mm", Feature.ARM_I8MM, "dotprod+i8mm"),
    )
)
INSTRUCTION_SETS = {isa.name: isa for isa in (_AMX, *_X86, _I8MM, _NEON)}


@dataclass(frozen=True)
class Platform:
    name: str
    library: str
    instruction_sets: tuple[InstructionSet, ...]
    # As ziglang names it. A Linux one has a glibc that is older than any that onnxruntime runs on.
    triple: str
    link_flags: tuple[str, ...] = ()


_ON_LINUX = ("-lm", "-ldl", "-pthread")
PLATFORMS = {
    each.name: each
    for each in (
        Platform("linux-x86_64", "libgraphbuilder.so", (_AMX, *_X86), "x86_64-linux-gnu.2.17", _ON_LINUX),
        Platform("linux-aarch64", "libgraphbuilder.so", (_I8MM, _NEON), "aarch64-linux-gnu.2.17", _ON_LINUX),
        Platform("macos-arm64", "libgraphbuilder.dylib", (_NEON,), "aarch64-macos"),
        Platform("windows-x86_64", "graphbuilder.dll", _X86, "x86_64-windows-gnu"),
    )
}


def host_platform_name() -> str:
    system, machine = platform.system().lower(), platform.machine().lower()
    return f"{system.replace('darwin', 'macos')}-{machine.replace('amd64', 'x86_64')}"


def host_platform() -> Platform:
    if (name := host_platform_name()) not in PLATFORMS:
        raise DeviceError(f"they are written for {', '.join(PLATFORMS)}, and this is {name}")
    return PLATFORMS[name]


def platform_named(name: str) -> Platform:
    if name not in PLATFORMS:
        raise OptionError(f"the platform {name!r} is not one of {', '.join(PLATFORMS)}")
    return PLATFORMS[name]
