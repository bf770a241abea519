"""Opens what `verify` is given: a build with each of its graphs, a packed file, or another tool's graph."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from numpy.typing import ArrayLike

from graphbuilder.core.signature import MAIN_GRAPH
from graphbuilder.folder.access import unchanged
from graphbuilder.folder.manifest import MANIFEST, Manifest
from graphbuilder.folder.protos import read_model
from graphbuilder.folder.reading import build_holding, read_listing
from graphbuilder.models import Definition, Source, open_source, source_of_build
from graphbuilder.models.python_file import named_model
from graphbuilder.reference.encoders import EncoderReference
from graphbuilder.runtime.backends import choose_device
from graphbuilder.runtime.execution.sessions import Settings
from graphbuilder.runtime.ranks.communicator import World
from graphbuilder.runtime.ranks.joining import join_world, together
from graphbuilder.runtime.ranks.threads import ThreadWorld
from graphbuilder.util.errors import Error, OptionError, SourceError
from graphbuilder.verification.checks.structure import check_structure, onnx_check
from graphbuilder.verification.packed import trusted_library, verify_packed_file
from graphbuilder.verification.report import Check, Report
from graphbuilder.verification.under_test.bare_file import BareFile, has_static_cache
from graphbuilder.verification.under_test.base import ModelUnderTest
from graphbuilder.verification.under_test.builds import BuildUnderTest
from graphbuilder.verification.under_test.foreign import ForeignGraph
from graphbuilder.verification.under_test.foreign_files import find_graph


class Subject(NamedTuple):
    """A graph, its source on the first process, and the results of the checks that run nothing."""

    model: ModelUnderTest
    source: Definition | None
    structure: list[Check]


def locate_graph(path: Path) -> Path:
    """The build folder that `path` is or belongs to, or else another tool's graph file."""
    if path.is_file():
        return build_holding(path) or path
    # A folder of rank files that has lost its manifest is a broken build of ours.
    is_ours = (
        not path.is_dir()
        or (path / MANIFEST).exists()
        or any(path.glob("rank0.onnx"))
        or any(path.glob(".graphbuilder-*"))
    )
    return path if is_ours else find_graph(path) or path


class Opener:
    """Opens graphs for one device, until `stack` closes."""

    def __init__(
        self, stack: ExitStack, device: str, threads: int | None, timeout: float, trusts_library: bool
    ) -> None:
        self._stack, self._device, self._threads, self._timeout = stack, device, threads, timeout
        self._trusts_library = trusts_library

    def packed_file(
        self, path: Path, source: Source | None, inputs: Mapping[str, ArrayLike] | None
    ) -> Report | None:
        """The whole report, if the path is a packed ONNX file."""
        folder = locate_graph(path)
        try:
            listing = read_listing(folder)
        except Error:
            # Opening it as a build tells every rank what is wrong.
            return None
        if isinstance(listing, Manifest):
            return None
        library = trusted_library(folder, listing, is_trusted=self._trusts_library)
        assert library is not None
        original = Path(source) if isinstance(source, str | PathLike) else None
        return verify_packed_file(folder, listing, library, original, inputs)

    def open(
        self, path: Path, given: Source | None, comm: Any, attention: Callable[..., Any] | None
    ) -> tuple[dict[str, Subject], World]:
        """Each of a model's graphs by name, and the ranks that run them."""
        if (found := locate_graph(path)).is_file():
            if comm is not None:
                raise OptionError("only a build folder runs under MPI")
            source = None if given is None else open_source(named_model(given))
            if has_static_cache(model := read_model(found)):
                subject = Subject(self._bare(found, model, source), source, [onnx_check(model, strict=False)])
                return {MAIN_GRAPH: subject}, ThreadWorld(1, self._timeout)
            if source and not source.signature.takes_tokens:
                raise SourceError("the source of another tool's graph must be a checkpoint")
            if source and isinstance(source.reference, EncoderReference):
                source = replace(source, reference=replace(source.reference, gives_states=False))
            foreign = self._foreign(found, source)
            subject = Subject(foreign, source, [onnx_check(foreign.model, strict=False)])
            return {MAIN_GRAPH: subject}, ThreadWorld(1, self._timeout)
        builds = self._builds(found, comm)
        manifest, world = builds[MAIN_GRAPH].manifest, builds[MAIN_GRAPH].world
        is_first = world.communicators[0].rank == 0
        source = together(
            world,
            "opening the source",
            lambda: source_of_build(manifest, given and named_model(given), attention) if is_first else None,
        )
        return {
            name: Subject(build, source and source.graphs[name], check_structure(build))
            for name, build in builds.items()
        }, world

    def open_other(self, path: Path, source: Definition | None) -> ModelUnderTest:
        """The graph that `--against` names."""
        found = locate_graph(path)
        return self._foreign(found, source) if found.is_file() else self._builds(found, None)[MAIN_GRAPH]

    def _bare(self, path: Path, model: onnx.ModelProto, source: Definition | None) -> BareFile:
        world = self._stack.enter_context(closing(ThreadWorld(1, self._timeout)))
        return self._stack.enter_context(
            closing(BareFile(path, model, source, world, self._device, self._threads))
        )

    def _foreign(self, path: Path, source: Definition | None) -> ForeignGraph:
        settings = Settings(choose_device(self._device), self._threads or 0, falls_back=True)
        return ForeignGraph(path, source, settings)

    def _builds(self, folder: Path, comm: Any) -> dict[str, BuildUnderTest]:
        manifest, world = join_world(folder, comm, self._timeout)
        self._stack.callback(world.close)
        self._stack.enter_context(unchanged(folder, manifest))
        library = together(
            world,
            "loading the library",
            lambda: trusted_library(folder, manifest, is_trusted=self._trusts_library),
        )
        return {
            name: self._stack.enter_context(
                closing(BuildUnderTest(folder, manifest, world, self._device, self._threads, library, name))
            )
            for name in manifest.graphs
        }
