"""`gb.verify`: opens the subject and its source, runs every check that applies, and gives a verdict."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from graphbuilder.checkpoint.documents import read_text
from graphbuilder.core.errors import DamageError, DeviceError, Error, InputError, OptionError, SourceError
from graphbuilder.core.signature import Signature
from graphbuilder.folder.access import unchanged
from graphbuilder.folder.manifest import MANIFEST
from graphbuilder.folder.reading import build_holding
from graphbuilder.kernels.library import Kernels, choose_library
from graphbuilder.models import (
    Definition,
    Source,
    checkpoint_folder,
    open_source,
    source_of_build,
    with_reference,
)
from graphbuilder.reference.encoders import EncoderReference
from graphbuilder.runtime.execution.devices import choose_device
from graphbuilder.runtime.execution.sessions import Settings
from graphbuilder.runtime.ranks.communicator import DEFAULT_TIMEOUT, World
from graphbuilder.runtime.ranks.joining import join_world, together
from graphbuilder.runtime.ranks.threads import ThreadWorld
from graphbuilder.verification.builds import BuildSubject
from graphbuilder.verification.checks import CHECKS
from graphbuilder.verification.checks.structure import check_structure, onnx_check
from graphbuilder.verification.examination import Examination, Request
from graphbuilder.verification.foreign import ForeignSubject
from graphbuilder.verification.foreign_files import find_graph
from graphbuilder.verification.report import Check, Report, StepError
from graphbuilder.verification.subject import CannotRunError, Subject

Location = str | PathLike[str]
# A place from an earlier check here says more about where a fault begins.
_BEST_PLACES = ("layers", "weights", "positions", "far positions", "last slot", "prefill")


def verify(
    path: Location,
    *,
    source: Source | None = None,
    reference: Callable[..., ArrayLike] | None = None,
    text: Location | None = None,
    max_kl: float | None = None,
    against: Location | None = None,
    device: str = "cpu",
    threads: int | None = None,
    transformers: bool = False,
    comm: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    kernels: Kernels = "auto",
) -> Report:
    """Checks a build, or anyone's decoder or encoder. A fault fails a check and raises nothing.

    `source` is what the graph was made from, if that is not where the build recorded it. `reference(tokens)`
    gives one sequence's outputs, in place of the source's own reference. The other keywords are the flags of
    `graphbuilder verify`.
    """
    if max_kl is not None and (
        isinstance(max_kl, bool) or not isinstance(max_kl, Real) or not 0 <= max_kl < math.inf
    ):
        raise OptionError(f"max_kl must be a number from 0 up, not {max_kl!r}")
    request = Request(text=None if text is None else read_text(Path(text)), max_kl=max_kl)
    with ExitStack() as stack:
        opener = _Opener(stack, device, threads, timeout)
        try:
            subject, world, definition, structure = opener.open(Path(path), source, comm)
        except DamageError as error:
            if not locate_graph(Path(path)).is_dir():
                raise
            return Report(str(path), (Check("files", "failed", str(error)),))
        if reference is not None:
            definition = with_reference(definition, subject.signature, reference)
        if against is not None:
            if comm is not None:
                raise OptionError("--against does not run under MPI")
            request = replace(request, against=opener.open_other(Path(against), definition))
        if transformers:
            request = replace(
                request,
                transformers=together(
                    world, "finding the checkpoint", lambda: _checkpoint(definition, world)
                ),
            )
        has_library = together(world, "compiling the kernels", lambda: bool(choose_library(kernels, device)))
        request = replace(request, native_kernels=all(world.exchange("comparing kernels", has_library)))
        exam = Examination(subject, definition, world, request)
        _check_request(request, exam.signature, exam.facts.has_reference)
        return _examine(str(path), exam, structure)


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


class _Opener:
    def __init__(self, stack: ExitStack, device: str, threads: int | None, timeout: float) -> None:
        self._stack, self._device, self._threads, self._timeout = stack, device, threads, timeout

    def open(
        self, path: Path, given: Source | None, comm: Any
    ) -> tuple[Subject, World, Definition | None, list[Check]]:
        """Also the source, on the first process, and the checks that run nothing."""
        if (found := locate_graph(path)).is_file():
            if comm is not None:
                raise OptionError("only a build folder runs under MPI")
            source = None if given is None else open_source(given)
            if source and source.signature.input_vocabulary is None:
                raise SourceError("the source of another tool's graph must be a checkpoint")
            if source and isinstance(source.reference, EncoderReference):
                source = replace(source, reference=replace(source.reference, gives_states=False))
            foreign = self._foreign(found, source)
            return foreign, ThreadWorld(1, self._timeout), source, [onnx_check(foreign.model, strict=False)]
        build, world = self._build(found, comm)
        is_first = world.communicators[0].rank == 0
        source = together(
            world, "opening the source", lambda: source_of_build(build.manifest, given) if is_first else None
        )
        return build, world, source, check_structure(found, build.manifest, world)

    def open_other(self, path: Path, source: Definition | None) -> Subject:
        found = locate_graph(path)
        return self._foreign(found, source) if found.is_file() else self._build(found, None)[0]

    def _foreign(self, path: Path, source: Definition | None) -> ForeignSubject:
        return ForeignSubject(path, source, Settings(choose_device(self._device), self._threads or 0))

    def _build(self, folder: Path, comm: Any) -> tuple[BuildSubject, World]:
        manifest, world = join_world(folder, comm, self._timeout)
        self._stack.callback(world.close)
        self._stack.enter_context(unchanged(folder, manifest))
        return BuildSubject(folder, manifest, world, self._device, self._threads), world


def _checkpoint(source: Definition | None, world: World) -> Path:
    """Only the first process reads it."""
    if world.communicators[0].rank:
        return Path()
    if source is None or (folder := checkpoint_folder(source.origin)) is None:
        raise OptionError(
            "transformers can be an oracle only for a known checkpoint's decoder, without --adapter"
        )
    return folder


def _check_request(request: Request, signature: Signature, has_reference: bool) -> None:
    if request.text is None and request.max_kl is None and request.against is None:
        return
    if signature.vocab_size is None or (request.against and request.against.signature.vocab_size is None):
        raise OptionError("--text, --max-kl and --against are for language models")
    if not (has_reference or request.against):
        raise OptionError("--text and --max-kl need something to compare with: --source or --against")


def _examine(path: str, exam: Examination, structure: Sequence[Check]) -> Report:
    checks, places, compared = list(structure), dict[str, StepError](), False
    broken = [check.name for check in structure if check.status != "passed" and check.name != "target"]
    obstacle = f"the {broken[0]} check must pass first" if broken and not exam.traits.is_foreign else None
    for unit in (unit for unit in CHECKS if unit.applies(exam)):
        try:
            if obstacle:
                raise CannotRunError(obstacle)
            finding = unit.run(exam)
        except CannotRunError as reason:
            checks.append(Check(unit.name, "skipped", str(reason)))
        except (DeviceError, InputError, SourceError):
            raise
        except Error as error:
            checks.append(Check(unit.name, "failed", str(error)))
            obstacle = "the graph does not load" if isinstance(error, DamageError) else None
        else:
            checks.append(Check.measured(unit.name, float(finding.error), finding.tolerance, finding.detail))
            compared |= unit.compares
            if finding.place and checks[-1].status == "failed":
                places[unit.name] = finding.place
    return Report(
        path,
        tuple(checks),
        _divergence(places),
        tuple(exam.steps),
        exam.quantization,
        compared if exam.facts.has_reference else None if exam.outputs_seen else False,
        (*exam.coverage, *_caveats(exam)),
        exam.quality,
    )


def _divergence(places: dict[str, StepError]) -> StepError | None:
    ranked = [places[name] for name in _BEST_PLACES if name in places]
    # Inside another tool's graph only the caches can be seen, which may be a layer after the wrong weight.
    if "weights" in places and (
        ranked[0].rank is None
        or (ranked[0].layer, ranked[0].step) == (places["weights"].layer, places["weights"].step)
    ):
        return places["weights"]
    return ranked[0] if ranked else None


def _caveats(exam: Examination) -> list[str]:
    caveats = {
        "the rounding of activations was switched off, except to measure KL divergence": exam.traits.bits,
        "bf16 ran as a copy that computes in float32, on the same weights": exam.traits.is_widened,
        "the graph gives only the last token's logits": not exam.traits.gives_every_position,
    }
    return [caveat for caveat, applies in caveats.items() if applies]
