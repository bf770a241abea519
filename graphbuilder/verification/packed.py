"""Runs a packed folder beside what it was packed from."""

from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from graphbuilder.core.signature import Port, Task
from graphbuilder.folder.manifest import Listing, Manifest
from graphbuilder.folder.protos import all_nodes, dtype_of, read_model, shape_of
from graphbuilder.folder.reading import check_file, read_listing, read_manifest
from graphbuilder.kernels.isa import host_platform_name
from graphbuilder.kernels.library import Library, PackedLibrary, host_instruction_sets
from graphbuilder.reference.interface import Array
from graphbuilder.runtime.execution.sessions import Settings
from graphbuilder.runtime.ranks.communicator import DEFAULT_TIMEOUT
from graphbuilder.runtime.ranks.threads import ThreadWorld
from graphbuilder.util.errors import DamageError, DeviceError, Error, FolderError, InputError
from graphbuilder.verification.instruments.samples import Sample, inputs_of_many_sizes, pixel_samples
from graphbuilder.verification.metrics import products
from graphbuilder.verification.report import TOLERANCES, Check, Report, relative_error
from graphbuilder.verification.under_test.base import (
    CannotRunError,
    Mode,
    ModelUnderTest,
    Traits,
    feed_in_steps,
)
from graphbuilder.verification.under_test.builds import BuildUnderTest
from graphbuilder.verification.under_test.foreign import ForeignGraph
from graphbuilder.verification.under_test.original import OriginalFile

PACKED_GRAPH = "model.onnx"
_TOKENS = 20


def trusted_library(folder: Path, manifest: Listing, *, is_trusted: bool) -> Library | None:
    """A packed folder's library, loaded, or None if the folder is not packed."""
    if manifest.packed is None:
        return None
    if not is_trusted:
        raise FolderError(f"{folder} is packed, and its library is code; pass --trust-library to let it run")
    if manifest.packed.platform != host_platform_name():
        raise DeviceError(
            f"{folder} is packed for {manifest.packed.platform}, and this is {host_platform_name()}"
        )
    if (name := manifest.packed.library) not in manifest.files:
        raise DamageError(f"the manifest has no checksum for {name}")
    check_file(folder, name, manifest.files[name])
    return PackedLibrary(folder / name)


def try_beside_source(folder: Path, source: Path) -> None:
    """Raises an Error unless the folder gives its source's results, or CannotRunError if that is unknown."""
    try:
        host_instruction_sets()
    except DeviceError as error:
        raise CannotRunError(f"the kernels cannot run here: {error}") from None
    manifest = read_listing(folder)
    library = trusted_library(folder, manifest, is_trusted=True)
    assert library is not None
    if isinstance(manifest, Manifest):
        checks = [_against_build(folder, source, name, library) for name in manifest.graphs]
        graph = folder / manifest.main.ranks[0].graph
    else:
        checks, graph = [_against_file(folder / PACKED_GRAPH, source, library, None)], folder / PACKED_GRAPH
    for check in (*checks, _products(graph, library)):
        if check.status == "failed":
            raise Error(
                f"the packed folder is off by {check.error:.2g} in {check.detail}, so it was not kept"
            )


def verify_packed_file(
    folder: Path,
    manifest: Listing,
    library: Library,
    source: Path | None,
    inputs: Mapping[str, ArrayLike] | None,
) -> Report:
    """Checks a packed ONNX file against the original: `source`, or else the file that it recorded."""
    for name, entry in manifest.files.items():
        check_file(folder, name, entry)
    original, graph = source or Path(manifest.source.location), folder / PACKED_GRAPH
    try:
        if not original.is_file():
            raise CannotRunError(f"{original} is gone; pass the original file as --source")
        outputs = _against_file(graph, original, library, inputs)
    except CannotRunError as reason:
        outputs = Check("outputs", "skipped", str(reason))
    files = Check("files", "passed", f"{len(manifest.files)} files match their checksums")
    checks = (files, outputs, _products(graph, library))
    return Report(str(folder), checks, None, (), None, outputs.status != "skipped")


def _products(graph: Path, library: Library) -> Check:
    error, name = products.worst_product(graph, library)
    return Check.measured(
        "kernels", error, products.TOLERANCE, f"each kind of quantized product, such as {name}"
    )


def _against_build(folder: Path, build: Path, name: str, library: Library) -> Check:
    def results(path: Path, own_library: Library | None) -> tuple[list[Array], Traits]:
        manifest = read_manifest(path)
        with (
            closing(ThreadWorld(manifest.options.ranks, DEFAULT_TIMEOUT)) as world,
            closing(BuildUnderTest(path, manifest, world, "cpu", None, own_library, name)) as model,
        ):
            if model.signature.task != Task.FUNCTION:
                return [_sample_outputs(model)], model.traits
            for inputs in (
                pixel_samples(model.graph)
                if model.signature.images
                else inputs_of_many_sizes(model.graph.inputs)
            ):
                # A graph may take only some sizes.
                with suppress(Error):
                    return list(model.outputs_by_rank(inputs)[0].values()), model.traits
        raise (Error if own_library else CannotRunError)("it runs on none of the inputs that were made up")

    expected, traits = results(build, None)
    return _compared(
        results(folder, library)[0],
        expected,
        traits.usual_tolerance,
        build / read_manifest(build).graphs[name].ranks[0].graph,
    )


def _against_file(
    graph: Path, original: Path, library: Library, given: Mapping[str, ArrayLike] | None
) -> Check:
    with suppress(InputError, CannotRunError):
        if given is None:
            ours, theirs = (
                ForeignGraph(graph, None, Settings(), library=library),
                ForeignGraph(original, None, Settings()),
            )
            ours.traits = replace(ours.traits, bits=theirs.traits.bits)
            return _compared(
                [_sample_outputs(ours)], [_sample_outputs(theirs)], theirs.traits.usual_tolerance, original
            )

    def run(file: OriginalFile, inputs: Mapping[str, Any]) -> list[Array]:
        return [y for y in file(**inputs).values() if isinstance(y, np.ndarray) and y.dtype.kind != "O"]

    declared = read_model(original).graph
    constants = {tensor.name for tensor in declared.initializer}
    ports = {
        x.name: Port(name=x.name, dtype=dtype.name, shape=shape_of(x))
        for x in declared.input
        if x.name not in constants and (dtype := dtype_of(x)) is not None and dtype.kind != "O"
    }
    for inputs in [given] if given else inputs_of_many_sizes(ports):
        try:
            expected = run(OriginalFile(original), inputs)
        except (Error, ValueError):
            continue
        if all(np.isfinite(y).all() for y in expected):
            is_half = any(x.dtype == np.float16 for x in map(np.asarray, (*inputs.values(), *expected)))
            actual = run(OriginalFile(graph, library=library), inputs)
            return _compared(actual, expected, TOLERANCES["fp16" if is_half else "fp32"], original)
    raise CannotRunError("the original file runs on none of the inputs that were tried; see `verify --input`")


def _typical_error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape or actual.ndim < 2 or not np.isfinite(actual).all():
        return relative_error(actual, expected)
    errors = np.abs(actual.astype(np.float64) - expected).max(axis=-1, initial=0)
    return float(np.median(errors) / (np.abs(expected).max(initial=0) or 1))


def _sample_outputs(model: ModelUnderTest) -> Array:
    row = Sample.for_model(model.signature, model.text_files()).short[:_TOKENS]
    cuts = [len(row) - 2, len(row) - 1, len(row)] if model.traits.has_cache else [len(row)]
    return feed_in_steps(model.start(Mode.EXACT), row, cuts).outputs


def _compared(actual: list[Array], expected: list[Array], tolerance: float, source: Path) -> Check:
    errors = map(relative_error, actual, expected)
    if any(node.op_type in ("MatMulNBits", "QMoE") for node in all_nodes(read_model(source).graph.node)):
        # Packing rounds block scales to fp16, which may change a token's experts, so the typical row counts.
        errors, tolerance = map(_typical_error, actual, expected), max(tolerance, TOLERANCES["fp16"])
    error = max(errors, default=0)
    return Check.measured("outputs", error, tolerance, "its outputs, against those of its source")
