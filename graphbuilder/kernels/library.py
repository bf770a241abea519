"""The compiled kernels, and the choice between them and onnxruntime's own."""

import ctypes
import logging
import os
import shutil
import weakref
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args

import onnx
import onnxruntime as ort

from graphbuilder.kernels.compiler import cached_library, scratch_folder
from graphbuilder.kernels.isa import InstructionSet, host_platform
from graphbuilder.kernels.packing import pack_all
from graphbuilder.kernels.self_test import self_test
from graphbuilder.kernels.sources import ModSource, Unit, library_units, source_files, sources_id
from graphbuilder.kernels.swap import swap_nodes
from graphbuilder.kernels.swap.editing import Swap, refuse_packed
from graphbuilder.util.errors import DeviceError, OptionError, summary

Kernels = Literal["auto", "native", "stock"]
# The names of each layer's cache inputs.
Caches = tuple[tuple[str, ...], ...]
# A model that a session can open, and what must outlive that session.
Prepared = tuple[onnx.ModelProto, list[object]]


class Library:
    """A loaded library of our ops."""

    def __init__(self, path: Path) -> None:
        self.path, self.exports = path, _load(path)

    def prepare(self, model: onnx.ModelProto, folder: Path, options: Any, caches: Caches = ()) -> Prepared:
        """Lets a session with these `options` open the model, whose weights lie in `folder`.

        The inputs that `caches` names may get another type and width.
        """
        options.register_custom_ops_library(str(self.path))
        return model, [self]


class PackedLibrary(Library):
    """A packed folder's library, which the user trusts."""

    def __init__(self, path: Path) -> None:
        # The system would take a later library at the same path for this one.
        cleanup = ExitStack()
        weakref.finalize(self, cleanup.close)
        super().__init__(Path(shutil.copy(path, cleanup.enter_context(scratch_folder()))))


class HostLibrary(Library):
    """The kernels for one instruction set, which it swaps into each graph as that is loaded."""

    def __init__(self, isa: InstructionSet) -> None:
        super().__init__(cached_library(library_units([isa], sources_id()), "Compiling the kernels"))
        self.isa, self._adopt_mod = isa, cache(self._compile_mod)

    def prepare(self, model: onnx.ModelProto, folder: Path, options: Any, caches: Caches = ()) -> Prepared:
        refuse_packed(model, folder)
        swap = swap_nodes(Swap(model, folder, sources_id(), self._adopt_mod), caches=caches)
        if not swap.native_ops:
            return model, []
        packed = list(map(ort.OrtValue.ortvalue_from_numpy, pack_all([*swap.matrices.values()])))
        for name, value in zip(swap.matrices, packed, strict=True):
            options.add_initializer(name, value)
        return super().prepare(swap.to_proto(), folder, options)[0], packed

    def _compile_mod(self, mod: ModSource) -> bool:
        try:
            compiled = _load(cached_library([Unit(mod.text, self.isa)], "Compiling a mod"))
        except DeviceError as error:
            _say_once(f"a mod runs on onnxruntime's kernels, and not on graphbuilder's: {error}")
            return False
        self.exports.register_mod.restype = ctypes.c_bool
        return bool(self.exports.register_mod(compiled[mod.symbol]))


def choose_library(kernels: str | Library, device: str = "cpu") -> Library | None:
    """Our kernels, or None for onnxruntime's own."""
    if isinstance(kernels, Library):
        return kernels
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


def host_instruction_sets() -> list[InstructionSet]:
    """This processor's instruction sets, the fastest first, or else the one in $GRAPHBUILDER_ISA."""
    probe = _load(cached_library([Unit(source_files()["processor.c"])], "Compiling the kernels"))
    features, named = probe.processor_features(), os.environ.get("GRAPHBUILDER_ISA")
    own = [isa for isa in host_platform().instruction_sets if isa.needs & features == isa.needs]
    if not own:
        raise DeviceError("they need a processor with AVX2, or with Arm's dot-product instructions")
    if named and all(isa.name != named for isa in own):
        raise DeviceError(f"GRAPHBUILDER_ISA must be one of {', '.join(isa.name for isa in own)}")
    return [isa for isa in own if not named or isa.name == named]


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
            return HostLibrary(isa)
    return HostLibrary(plainest)


def _load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise DeviceError(f"a compiled file does not load ({summary(error)}); delete it") from None


@cache
def _say_once(message: str) -> None:
    logging.getLogger("graphbuilder").warning("note: %s", message)
