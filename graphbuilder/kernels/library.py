"""The compiled kernels, and the choice between them and onnxruntime's own."""

import ctypes
import logging
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args

import onnx
import onnxruntime as ort

from graphbuilder.core.errors import DeviceError, OptionError, summary
from graphbuilder.kernels.compiler import kernel_sources, shared_library
from graphbuilder.kernels.isa import InstructionSet, host_instruction_sets
from graphbuilder.kernels.packing import pack_all
from graphbuilder.kernels.self_test import self_test
from graphbuilder.kernels.swap import swap_nodes
from graphbuilder.kernels.swap.editing import Swap

Kernels = Literal["auto", "native", "stock"]


class Library:
    """The kernels for one instruction set, compiled and loaded."""

    def __init__(self, isa: InstructionSet) -> None:
        self.isa, self.path = isa, shared_library(kernel_sources(), isa, "Compiling the kernels")
        self.exports = _load(self.path)
        self._mods: dict[str, int | None] = {}

    def prepare(
        self, model: onnx.ModelProto, folder: Path, options: Any, threads: int
    ) -> tuple[onnx.ModelProto, list[object]]:
        """A copy of the model with our nodes in it, which a session with these `options` can then open.

        The second result is its packed weights, which must outlive the session.
        """
        swap = swap_nodes(Swap(model, folder, threads, self._register_mod))
        if not swap.native_ops:
            return model, []
        packed = list(
            map(ort.OrtValue.ortvalue_from_numpy, pack_all([*swap.matrices.values()], self.isa.lanes))
        )
        options.register_custom_ops_library(str(self.path))
        for name, value in zip(swap.matrices, packed, strict=True):
            options.add_initializer(name, value)
        return swap.to_proto(), packed

    def _register_mod(self, source: str) -> int | None:
        """The number by which an Attention node names this mod, or None if it cannot be compiled."""
        if source not in self._mods:
            try:
                compiled = _load(shared_library({"mod.c": source}, self.isa, "Compiling a mod"))
                self._mods[source] = self.exports.register_mod(compiled.mod) or None
            except DeviceError as error:
                self._mods[source] = None
                _say_once(f"a mod runs on onnxruntime's kernels, and not on graphbuilder's: {error}")
        return self._mods[source]


def choose_library(kernels: str, device: str = "cpu") -> Library | None:
    """Our kernels, or None for onnxruntime's own."""
    if kernels not in get_args(Kernels):
        raise OptionError(f"kernels must be auto, native or stock, not {kernels!r}")
    if kernels == "native" and device != "cpu":
        raise OptionError(f"--kernels native is for the CPU, and not for the device {device!r}")
    if kernels == "stock" or device != "cpu":
        return None
    if isinstance(library := _host_library(), Library):
        return library
    if kernels == "native":
        raise DeviceError(f"graphbuilder's kernels are not available: {library}")
    _say_once(f"onnxruntime's own kernels will run, since graphbuilder's are not available: {library}")
    return None


@cache
def _host_library() -> Library | str:
    """The library for this processor, once it has passed its self-test, or else why there is none."""
    try:
        library = _fastest_that_compiles()
        if problem := self_test(library.prepare):
            return f"{library.path} failed its self-test ({problem}); set CC to another compiler"
    except DeviceError as error:
        return str(error)
    return library


def _fastest_that_compiles() -> Library:
    """An older compiler may lack the processor's best instructions."""
    *better, plainest = host_instruction_sets()
    for isa in better:
        with suppress(DeviceError):
            return Library(isa)
    return Library(plainest)


def _load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise DeviceError(f"a compiled file does not load ({summary(error)}); delete it") from None


@cache
def _say_once(message: str) -> None:
    logging.getLogger("graphbuilder").warning("note: %s", message)
