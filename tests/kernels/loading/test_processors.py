"""The library's look at the processor, on made-up ones."""

import platform
import subprocess

import pytest

from graphbuilder.kernels.isa import Feature
from graphbuilder.kernels.sources import SOURCES

# Every flag is set, except where a macro says otherwise.
PROGRAM = """
#include "common.h"
#include <cpuid.h>
#include <stdio.h>
#include <unistd.h>

static void made_up(unsigned leaf, unsigned part, unsigned *a, unsigned *b, unsigned *c, unsigned *d) {
    *a = *b = *c = *d = ~0u;
    if (leaf == 7) *d = FLAGS;
    if (leaf == 0x1D && part == 0) *a = LAST_PALETTE;
    if (leaf == 0x1D && part == 1) *b = TILES << 16 | ROW_BYTES, *c = ROWS;
}
#define __get_cpuid_count made_up
#define __asm__(...) low = SAVED
#define syscall(...) PERMISSION
#include "processor.c"

int main(void) { printf("%u", processor_features()); }
"""
WITH_AMX = {
    "FLAGS": "~0u",
    "LAST_PALETTE": 1,
    "TILES": 8,
    "ROW_BYTES": 64,
    "ROWS": 16,
    "SAVED": "~0u",
    "PERMISSION": 0,
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles x86's cpuid.h")
@pytest.mark.parametrize(
    "denied",
    [
        {},
        {"FLAGS": "~(1u << 25)"},
        {"LAST_PALETTE": 0},
        {"TILES": 0},
        {"ROWS": 0},
        {"SAVED": 0xE7},
        {"PERMISSION": -1},
    ],
    ids=str,
)
def test_amx_needs_its_flags_its_palette_and_the_systems_permission(tmp_path, denied):
    macros = [f"-D{name}=({value})" for name, value in (WITH_AMX | denied).items()]
    command = ["cc", f"-I{SOURCES}", *macros, "-x", "c", "-", "-o", tmp_path / "program"]
    subprocess.run(command, input=PROGRAM, text=True, check=True)
    features = Feature(int(subprocess.check_output(tmp_path / "program")))
    assert Feature.AVX512_VNNI in features and (Feature.AMX in features) == (not denied)
