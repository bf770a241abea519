"""`gb.verify`: opens a graph and its source, runs every check that applies, and gives a verdict."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from graphbuilder.checkpoint.documents import read_text
from graphbuilder.core.errors import DamageError, DeviceError, Error, InputError, OptionError, SourceError
from graphbuilder.core.signature import Signature, Task
from graphbuilder.core.source import ENCODER_FOLDER
from graphbuilder.folder.access import unchanged
from graphbuilder.folder.manifest import MANIFEST, Manifest
from graphbuilder.folder.reading import build_holding, read_listing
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
from graphbuilder.runtime.backends import choose_device
from graphbuilder.runtime.execution.sessions import Settings
from graphbuilder.runtime.ranks.communicator import DEFAULT_TIMEOUT, World
from graphbuilder.runtime.ranks.joining import join_world, together
from graphbuilder.runtime.ranks.threads import ThreadWorld
from graphbuilder.verification.builds import BuildUnderTest
from graphbuilder.verification.checks import CHECKS
from graphbuilder.verification.checks.batches import unreached_padding
from graphbuilder.verification.checks.own_reference import wiring
from graphbuilder.verification.checks.structure import check_structure, onnx_check
from graphbuilder.verification.context import VerifyContext, VerifyOptions
from graphbuilder.verification.foreign import ForeignGraph
from graphbuilder.verification.foreign_files import find_graph
from graphbuilder.verification.functions import FunctionVerifier
from graphbuilder.verification.packed import trusted_library, verify_packed_file
from graphbuilder.verification.report import Check, Report, StepError
from graphbuilder.verification.under_test import CannotRunError, ModelUnderTest

Location = str | PathLike[str]
# A place from an earlier check here says more about where a fault begins.
_BEST_PLACES = ("layers", "weights", "positions", "far positions", "last slot", "prefill", "last token")


def verify(
    path: Location,
    *,
    source: Source | None = None,
    reference: Callable[..., Any] | None = None,
    attention: Callable[..., Any] | None = None,
    text: Location | None = None,
    max_kl: float | None = None,
    against: Location | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    device: str = "cpu",
    threads: int | None = None,
    transformers: bool = False,
    comm: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    kernels: Kernels = "auto",
    trust_library: bool = False,
) -> Report:
    """Checks a build, or anyone's decoder or encoder. A fault fails a check and raises nothing.

    `source` is what the graph was made from, if that is not where the build recorded it. `reference(tokens)`
    gives one sequence's outputs, in place of the source's own reference. `attention` is what `build` was
    given. A function is run on `inputs`, or on random ones. The other keywords are the flags of
    `graphbuilder verify`.
    """
    if max_kl is not None and (
        isinstance(max_kl, bool) or not isinstance(max_kl, Real) or not 0 <= max_kl < math.inf
    ):
        raise OptionError(f"max_kl must be a number from 0 up, not {max_kl!r}")
    options = VerifyOptions(text=None if text is None else read_text(Path(text)), max_kl=max_kl)
    with ExitStack() as stack:
        opener = _Opener(stack, device, threads, timeout, trust_library)
        try:
            if report := opener.packed_file(Path(path), source, inputs):
                return report
            model, world, definition, structure = opener.open(Path(path), source, comm, attention)
        except DamageError as error:
            if not locate_graph(Path(path)).is_dir():
                raise
            return Report(str(path), (Check("files", "failed", str(error)),))
        if model.library and (kernels, device) not in (("auto", "cpu"), ("native", "cpu")):
            raise OptionError("a packed folder runs only on the CPU, and on its own library")
        chosen = model.library or kernels
        has_library = together(world, "compiling the kernels", lambda: bool(choose_library(chosen, device)))
        options = replace(options, native_kernels=all(world.exchange("comparing kernels", has_library)))
        if isinstance(model, BuildUnderTest) and model.signature.task == Task.FUNCTION:
            if transformers or any(given is not None for given in (text, max_kl, against)):
                raise OptionError("--text, --max-kl, --against and --transformers are not for a function")
            verifier = FunctionVerifier(model, definition, reference, options.native_kernels)
            return verifier.report(str(path), structure, inputs)
        if inputs is not None:
            raise OptionError("--input is for a build of an ONNX file or of a Function")
        if reference is not None:
            definition = with_reference(definition, model.signature, reference)
        if against is not None:
            if comm is not None:
                raise OptionError("--against does not run under MPI")
            options = replace(options, against=opener.open_other(Path(against), definition))
        if transformers:
            options = replace(
                options,
                transformers=together(
                    world, "finding the checkpoint", lambda: _checkpoint(definition, world)
                ),
            )
        context = VerifyContext(model, definition, world, options)
        _check_options(options, context.signature, context.source_info.has_reference)
        report = _run_checks(str(path), context, structure)
        if not (isinstance(model, BuildUnderTest) and model.signature.has_encoder):
            return report
        model.unload()
    where: dict[str, Any] = {
        "device": device,
        "threads": threads,
        "comm": comm,
        "timeout": timeout,
        "kernels": kernels,
        "attention": attention,
        "trust_library": trust_library,
    }
    return report.after_encoder(verify(model.folder / ENCODER_FOLDER, source=source, **where))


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
        if not (folder / MANIFEST).is_file():
            return None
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
    ) -> tuple[ModelUnderTest, World, Definition | None, list[Check]]:
        """The model, its ranks, its source on the first process, and the checks that run nothing."""
        if (found := locate_graph(path)).is_file():
            if comm is not None:
                raise OptionError("only a build folder runs under MPI")
            source = None if given is None else open_source(given)
            if source and not source.signature.takes_tokens:
                raise SourceError("the source of another tool's graph must be a checkpoint")
            if source and isinstance(source.reference, EncoderReference):
                source = replace(source, reference=replace(source.reference, gives_states=False))
            foreign = self._foreign(found, source)
            return foreign, ThreadWorld(1, self._timeout), source, [onnx_check(foreign.model, strict=False)]
        build, world = self._build(found, comm)
        is_first = world.communicators[0].rank == 0
        source = together(
            world,
            "opening the source",
            lambda: source_of_build(build.manifest, given, attention) if is_first else None,
        )
        return build, world, source, check_structure(found, build.manifest, world)

    def open_other(self, path: Path, source: Definition | None) -> ModelUnderTest:
        found = locate_graph(path)
        return self._foreign(found, source) if found.is_file() else self._build(found, None)[0]

    def _foreign(self, path: Path, source: Definition | None) -> ForeignGraph:
        settings = Settings(choose_device(self._device), self._threads or 0, falls_back=True)
        return ForeignGraph(path, source, settings)

    def _build(self, folder: Path, comm: Any) -> tuple[BuildUnderTest, World]:
        manifest, world = join_world(folder, comm, self._timeout)
        self._stack.callback(world.close)
        self._stack.enter_context(unchanged(folder, manifest))
        home = folder.parent if manifest.source.part and manifest.packed else folder
        library = together(
            world,
            "loading the library",
            lambda: trusted_library(home, read_listing(home), is_trusted=self._trusts_library),
        )
        build = BuildUnderTest(folder, manifest, world, self._device, self._threads, library)
        return self._stack.enter_context(closing(build)), world


def _checkpoint(source: Definition | None, world: World) -> Path:
    """The folder for transformers to load, which only the first process needs."""
    if world.communicators[0].rank:
        return Path()
    if source is None or (folder := checkpoint_folder(source.origin)) is None:
        raise OptionError(
            "transformers can be an oracle only for a known checkpoint's decoder, without --adapter"
        )
    return folder


def _check_options(options: VerifyOptions, signature: Signature, has_reference: bool) -> None:
    if options.text is None and options.max_kl is None and options.against is None:
        return
    if options.max_kl is not None and signature.task != Task.GENERATE:
        raise OptionError("--max-kl is for language models")
    if options.against and _kind(options.against.signature) != _kind(signature):
        raise OptionError(
            f"--against must be {_kind(signature)} too, and is {_kind(options.against.signature)}"
        )
    if not (has_reference or options.against):
        raise OptionError("--text and --max-kl need something to compare with: --source or --against")


def _kind(signature: Signature) -> str:
    if signature.takes_tokens:
        return "a language model" if signature.task == Task.GENERATE else "an encoder"
    context = f" with a context of width {signature.context_size}" if signature.context_size else ""
    return f"a layer of width {signature.width}{context}"


def _run_checks(path: str, context: VerifyContext, structure: Sequence[Check]) -> Report:
    checks, places, compared = list(structure), dict[str, StepError](), False
    broken = [check.name for check in structure if check.status != "passed" and check.name != "target"]
    obstacle = f"the {broken[0]} check must pass first" if broken and not context.traits.is_foreign else None
    for definition in CHECKS:
        try:
            if not definition.applies(context):
                continue
            if obstacle:
                raise CannotRunError(obstacle)
            finding = definition.run(context)
        except CannotRunError as reason:
            checks.append(Check(definition.name, "skipped", str(reason)))
        except (DeviceError, InputError, SourceError):
            raise
        except Error as error:
            checks.append(Check(definition.name, "failed", str(error)))
            obstacle = "the graph does not load" if isinstance(error, DamageError) else None
        else:
            checks.append(
                Check.measured(definition.name, float(finding.error), finding.tolerance, finding.detail)
            )
            # Where rounding hides mistakes, only a model in floats can stand for the user's reference.
            needs_wiring = context.source_info.is_opaque and context.traits.bits
            compared |= definition.compares and (definition is wiring or not needs_wiring)
            if finding.place and checks[-1].status == "failed":
                places[definition.name] = finding.place
    return Report(
        path,
        tuple(checks),
        _divergence(places),
        tuple(context.steps),
        context.quantization,
        compared if context.source_info.has_reference else None if context.outputs_seen else False,
        (*context.coverage, *_caveats(context)),
        context.quality,
        () if obstacle else (*context.unreached, *unreached_padding(context)),
        tuple(dict.fromkeys((*context.source_info.notes, *_own_notes(context.model)))),
        () if obstacle or any(check.status == "failed" for check in checks) else tuple(context.uncompared),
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


def _own_notes(model: ModelUnderTest) -> tuple[str, ...]:
    if isinstance(model, ForeignGraph) and model.misplaced:
        return (f"some nodes ran on the CPU ({model.misplaced})",)
    return model.manifest.notes if isinstance(model, BuildUnderTest) else ()


def _caveats(context: VerifyContext) -> list[str]:
    caveats = {
        "the rounding of activations was switched off, except to measure KL divergence": context.traits.bits,
        "bf16 ran as a copy that computes in float32, on the same weights": context.traits.is_widened,
        "the graph gives only the last token's logits": not context.traits.gives_every_position,
    }
    return [caveat for caveat, applies in caveats.items() if applies]
