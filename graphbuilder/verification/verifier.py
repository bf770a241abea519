"""`gb.verify`: opens a graph and its source, runs every check that applies, and gives a verdict."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from graphbuilder.checkpoint.documents import read_text
from graphbuilder.core.signature import MAIN_GRAPH, Signature, Task
from graphbuilder.kernels.library import Kernels, choose_library
from graphbuilder.models import (
    Definition,
    Source,
    checkpoint_folder,
    with_reference,
)
from graphbuilder.runtime.ranks.communicator import DEFAULT_TIMEOUT, World
from graphbuilder.runtime.ranks.joining import together
from graphbuilder.util.errors import DamageError, DeviceError, Error, InputError, OptionError, SourceError
from graphbuilder.verification.checks.batches import unreached_padding
from graphbuilder.verification.checks.functions import choose_samples
from graphbuilder.verification.checks.order import checks_in_order
from graphbuilder.verification.context import VerifyContext, VerifyOptions
from graphbuilder.verification.opening import Opener, locate_graph
from graphbuilder.verification.report import Check, Report, StepError
from graphbuilder.verification.under_test.base import CannotRunError

Location = str | PathLike[str]
# A place from an earlier check here says more about where a fault begins.
_BEST_PLACES = (
    *("wiring", "layers", "weights", "outputs", "one rank", "positions", "choice", "far positions"),
    *("last slot", "long prompt", "prefill", "last token"),
)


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
    strict: bool = False,
) -> Report:
    """Checks a build, or anyone's decoder or encoder. A fault fails a check and raises nothing.

    `source` is what the graph was made from, if that is not where the build recorded it. A `reference` takes
    the place of the source's own. `attention` is what `build` was given. `inputs` has arrays by name, as for
    `Model.run`, and any outputs that they should give. The other keywords are the flags of `graphbuilder
    verify`.
    """
    if max_kl is not None and (
        isinstance(max_kl, bool) or not isinstance(max_kl, Real) or not 0 <= max_kl < math.inf
    ):
        raise OptionError(f"max_kl must be a number from 0 up, not {max_kl!r}")
    options = VerifyOptions(
        text=None if text is None else read_text(Path(text)), max_kl=max_kl, inputs=inputs
    )
    with ExitStack() as stack:
        opener = Opener(stack, device, threads, timeout, trust_library)
        try:
            if report := opener.packed_file(Path(path), source, inputs):
                return report.strictly() if strict else report
            subjects, world = opener.open(Path(path), source, comm, attention)
        except DamageError as error:
            if not locate_graph(Path(path)).is_dir():
                raise
            return Report(str(path), (Check("files", "failed", str(error)),))
        model, definition, structure = subjects.pop(MAIN_GRAPH)
        if model.library and (kernels, device) not in (("auto", "cpu"), ("native", "cpu")):
            raise OptionError("a packed folder runs only on the CPU, and on its own library")
        chosen = model.library or kernels
        has_library = together(world, "compiling the kernels", lambda: bool(choose_library(chosen, device)))
        native_kernels = all(world.exchange("comparing kernels", has_library))
        options = replace(options, native_kernels=native_kernels)
        needs_sequences = transformers or any(given is not None for given in (text, max_kl, against))
        if needs_sequences and model.signature.task == Task.FUNCTION:
            raise OptionError("--text, --max-kl, --against and --transformers are not for a function")
        if reference is not None:
            definition = with_reference(definition, model.signature, reference)
        if against is not None:
            if comm is not None:
                raise OptionError("--against does not run under MPI")
            options = replace(options, against=opener.open_other(Path(against), definition))
        if transformers:
            folder = together(world, "finding the checkpoint", lambda: _checkpoint(definition, world))
            options = replace(options, transformers=folder)
        context = VerifyContext(model, definition, world, options)
        _check_options(options, context.signature, context.source_info.has_reference)
        report = _run_checks(str(path), context, structure)
        for name, (model, definition, structure) in reversed(subjects.items()):
            context.build.unload()
            context = VerifyContext(model, definition, world, VerifyOptions(native_kernels=native_kernels))
            report = report.after(name, _run_checks(str(path), context, structure))
        return report.strictly() if strict else report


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
    obstacle = f"the {broken[0]} check must pass first" if broken and context.is_build else None
    if context.is_function and not obstacle:
        choose_samples(context)
    for definition in checks_in_order(of_function=context.is_function):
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
            compared |= definition.compares and (definition.name == "wiring" or not needs_wiring)
            if finding.place and checks[-1].status == "failed":
                places[definition.name] = finding.place
    is_alive = context.outputs_seen or context.is_function
    lacks_reference = context.is_build and context.build.manifest.source.has_reference and not compared
    return Report(
        path,
        tuple(checks),
        _divergence(places),
        tuple(context.steps),
        context.quantization,
        compared
        if context.source_info.has_reference or lacks_reference or compared
        else None
        if is_alive
        else False,
        (*context.coverage, *_caveats(context)),
        context.quality,
        () if obstacle else (*dict.fromkeys(context.unreached), *unreached_padding(context)),
        tuple(dict.fromkeys((*context.source_info.notes, *context.model.notes))),
        () if obstacle or any(check.status == "failed" for check in checks) else tuple(context.uncompared),
        context.missing_reference if lacks_reference else None,
    )


def _divergence(places: dict[str, StepError]) -> StepError | None:
    ranked = [places[name] for name in _BEST_PLACES if name in places]
    # Inside another tool's graph only the caches can be seen, which may be a layer after the wrong weight.
    if "weights" in places and (
        ranked[0].rank is None
        or math.isinf(places["weights"].error)
        or (ranked[0].layer, ranked[0].step) == (places["weights"].layer, places["weights"].step)
    ):
        return places["weights"]
    if "choice" in places and (ranked[0].layer, ranked[0].step) == (places["choice"].layer, "attention"):
        return places["choice"]
    return ranked[0] if ranked else None


def _caveats(context: VerifyContext) -> list[str]:
    caveats = {
        "the rounding of activations was switched off, except to measure KL divergence": context.traits.bits,
        "bf16 ran as a copy that computes in float32, on the same weights": context.traits.is_widened,
        "the graph gives only the last token's logits": not context.traits.gives_every_position,
    }
    return [caveat for caveat, applies in caveats.items() if applies]
