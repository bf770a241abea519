"""These tests hold the kernels to NumPy. sweep.sh runs them again on each other instruction set."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from graphbuilder.kernels.isa import INSTRUCTION_SETS, Feature
from graphbuilder.kernels.library import HostLibrary, host_instruction_sets

EMULATION = Path(__file__).with_name("emulation")


@pytest.fixture(scope="session")
def library():
    """The kernels for $TEST_ISA, or else for this processor. $TEST_EMULATOR may name SIMDe."""
    name = os.environ.get("TEST_ISA")
    isa = INSTRUCTION_SETS[name] if name else host_instruction_sets()[0]
    if os.environ.get("TEST_EMULATOR") == "simde":
        # Optimizing the unrolled emulation would take minutes.
        flags = (*INSTRUCTION_SETS["avx2"].compiler_flags, f"-I{EMULATION}", "-O0")
        isa = replace(isa, needs=Feature.AVX2, compiler_flags=flags)
    return HostLibrary(isa)
