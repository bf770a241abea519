"""`gb.verify`: finds the source, runs the trials, and has them judged."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from graphbuilder import models
from graphbuilder.core.errors import DamageError, FolderError, OptionError, SourceError
from graphbuilder.core.manifest import MANIFEST, Manifest, ModelSpec, read_manifest
from graphbuilder.core.source import Source
from graphbuilder.core.specs import AttentionSpec, BlockSpec, DecoderSpec
from graphbuilder.runtime.communicator import DEFAULT_TIMEOUT, World
from graphbuilder.runtime.devices import choose_device
from graphbuilder.runtime.engine import Engine, join_world, together
from graphbuilder.runtime.sessions import Settings
from graphbuilder.verification.foreign import ForeignGraph, ForeignRun
from graphbuilder.verification.judge import Case, Judge
from graphbuilder.verification.plans import cached_layers, natural_text, plan_for, token_rows, with_far_trial
from graphbuilder.verification.report import ROUNDED_ACTIVATIONS_TOLERANCE, TOLERANCES, Check, Report
from graphbuilder.verification.structure import check_structure, onnx_problem
from graphbuilder.verification.subjects import BuildRun, Extras
from graphbuilder.verification.trials import (
    TRIAL_TOKENS,
    Observations,
    Plan,
    Start,
    run_probed,
    run_quantized,
    run_trials,
)

T = TypeVar("T")
Location = str | PathLike[str]


def verify(
    path: Location,
    *,
    source: Location | None = None,
    device: str = "cpu",
    threads: int | None = None,
    transformers: bool = False,
    comm: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Report:
    """Checks a build folder, or anyone's decoder in an .onnx file. A fault fails a check and raises nothing.

    `source` says where the model's checkpoint is now. `transformers` adds that library as a second oracle.
    """
    path = Path(path)
    if (folder := build_folder(path)) is None:
        if comm is not None:
            raise OptionError("only a build folder runs under MPI")
        return _verify_foreign(path, source, Settings(choose_device(device), threads or 0), transformers)
    try:
        manifest, world = join_world(folder, comm, timeout)
    except DamageError as error:
        return Report(str(path), (Check("files", "failed", str(error)),))

    first = world.communicators[0].rank == 0
    try:
        opened = together(
            world, "opening the source", lambda: _source_of(manifest, source) if first else None
        )
        structure = check_structure(folder, manifest, world)
        case = _case(folder, manifest, opened, transformers)
        if obstacle := _obstacle(manifest, structure, device):
            return Report(str(path), (*structure, *case.all_skipped(obstacle)))
        judges: list[Judge] = []
        _on_first_process(comm, lambda: judges.append(Judge(case)))
        plan = _shared_plan(comm, manifest.spec, case.plan, judges)
        try:
            seen = _observe(folder, manifest, world, plan, case.extras, device=device, threads=threads)
        except DamageError as error:
            unloadable = Check("loading", "failed", str(error))
            return Report(str(path), (*structure, unloadable, *case.all_skipped("the graph does not load")))
    finally:
        world.close()
    return _on_first_process(comm, lambda: judges[0].report(path, structure, seen, plan.far))


def build_folder(path: Path) -> Path | None:
    """The build that `path` is, or is a graph of. None for any other file."""
    if not path.is_file():
        return path
    if path.name == MANIFEST:
        return path.parent
    # A build for transformers.js keeps its graph in a subfolder.
    for folder in path.absolute().parents[:2]:
        with suppress(FolderError):
            if path.absolute() in (folder / rank.graph for rank in read_manifest(folder).ranks):
                return folder
    return None


def _source_of(manifest: Manifest, given: Location | None) -> Source | None:
    spec, origin = manifest.spec, manifest.source
    if isinstance(spec, BlockSpec):
        return None
    if given is None:
        try:
            return models.reopen(origin, spec)
        except SourceError as error:
            raise SourceError(
                f"cannot open the build's source, so say where it is with --source: {error}"
            ) from None
    if isinstance(spec, DecoderSpec):
        opened = models.open_source(given, max_length=spec.max_length)
    elif origin.weights and Path(given).suffix not in (".toml", ".json"):
        opened = models.open_source(spec, weights=given, prefix=origin.prefix)
    else:
        opened = models.open_source(
            given, weights=origin.weights, prefix=origin.prefix, max_length=spec.max_length
        )
    if _outline(opened.spec) != _outline(spec):
        raise SourceError(f"{given} is not this build's source: the models differ in size")
    return opened


def _outline(spec: object) -> object:
    if isinstance(spec, DecoderSpec):
        return spec.vocab_size, spec.mlp.inner_size, [_outline(layer) for layer in spec.layers]
    assert isinstance(spec, AttentionSpec)
    return spec.hidden_size, spec.heads, spec.kv_heads, spec.head_dim, spec.context_size


def _case(folder: Path, manifest: Manifest, source: Source | None, transformers: bool) -> Case:
    spec, options = manifest.spec, manifest.options
    if transformers and not isinstance(spec, DecoderSpec):
        raise OptionError("transformers can be an oracle only for a whole decoder")
    text = natural_text(folder, spec.vocab_size) if isinstance(spec, DecoderSpec) else None
    tolerance = max(
        TOLERANCES[dtype] for dtype in (options.dtype, *(c.dtype for r in manifest.ranks for c in r.caches))
    )
    return Case(
        plan_for(spec, text, quantized=options.quantize is not None),
        tolerance,
        source,
        no_source="a Block has no reference; compare it with a NumPy or torch model of your own",
        extras=Extras() if isinstance(spec, DecoderSpec) else Extras.for_spec(spec),
        quantize=options.quantize,
        natural_text=text is not None,
        transformers=models.checkpoint_folder(source.origin) if source and transformers else None,
    )


def _obstacle(manifest: Manifest, structure: list[Check], device: str) -> str | None:
    """Why the trials cannot run."""
    if broken := [check.name for check in structure if check.status != "passed" and check.name != "target"]:
        return f"the {broken[0]} check must pass first"
    if manifest.options.dtype == "bf16" and device == "cpu":
        return "bf16 runs only on a GPU; use --device cuda"
    return None


def _shared_plan(comm: Any, spec: ModelSpec, plan: Plan, judges: list[Judge]) -> Plan:
    """With the far trial, for which every process needs the reference's keys and values."""
    if not (layers := cached_layers(spec)):
        return plan
    memory = np.zeros((len(layers), 2, layers[0].kv_heads, len(plan.row), layers[0].head_dim), np.float32)
    if judges and judges[0].near:
        memory[:] = judges[0].near.memory
    if comm is not None:
        comm.Bcast(memory)
    return with_far_trial(plan, spec, memory)


def _observe(
    folder: Path, manifest: Manifest, world: World, plan: Plan, extras: Extras, **settings: Any
) -> Observations:
    """Loads the graphs in turn as they ship, for the trials, and with their insides shown.

    A model can magnify the rounding of activations into what looks like a fault, so only the quantization
    trial keeps that on.
    """
    seen, quantized = Observations(), manifest.options.quantize is not None

    def loaded(**how: Any) -> Start:
        return partial(
            BuildRun, Engine(folder, manifest, world, check_finite=False, **how, **settings), extras
        )

    if quantized:
        run_quantized(seen, plan, loaded())
    run_trials(seen, plan, [loaded(exact_activations=quantized)])
    if not manifest.block:
        run_probed(seen, plan, loaded(exact_activations=quantized, probes=True))
    return seen


def _on_first_process(comm: Any, work: Callable[[], T]) -> T:
    """Only rank 0 reads the source. The others wait without a deadline, since the reference is slow."""
    if comm is None:
        return work()
    outcome: T | Exception | None = None
    if comm.Get_rank() == 0:
        try:
            outcome = work()
        except Exception as error:
            outcome = error
    shared: T = comm.bcast(outcome)
    if isinstance(shared, Exception):
        raise shared
    return shared


def _verify_foreign(path: Path, given: Location | None, settings: Settings, transformers: bool) -> Report:
    source = None if given is None else models.open_source(given)
    spec = source.spec if source else None
    if spec is not None and not isinstance(spec, DecoderSpec):
        raise SourceError("the source of another tool's graph must be a checkpoint")
    if transformers and source is None:
        raise OptionError("transformers can be an oracle only with --source")
    graph = ForeignGraph(path, spec)
    if spec and any(int(m[1]) >= len(spec.layers) for m in graph.pasts.values()):
        raise SourceError(f"{given} is not this graph's source: it has fewer layers")
    checkpoint = models.checkpoint_folder(source.origin) if source else None
    text = natural_text(checkpoint or path.parent, graph.vocab_size)
    if spec:
        plan = plan_for(spec, text, quantized=graph.quantized, free_batches=False)
    else:
        plan = Plan(*token_rows(graph.vocab_size, text, TRIAL_TOKENS), True, True, free_batches=False)
    case = Case(
        plan,
        max(TOLERANCES[graph.precision], graph.quantized * ROUNDED_ACTIVATIONS_TOLERANCE),
        source,
        no_source="" if source else "it needs --source",
        quantize="int4" if graph.quantized else None,
        natural_text=text is not None,
        foreign=True,
        transformers=checkpoint if transformers else None,
    )
    problem = onnx_problem(graph.model, strict=False)
    structure = [Check("onnx", "failed" if problem else "passed", problem or "the ONNX checker accepts it")]
    if graph.precision == "bf16":
        return Report(str(path), (*structure, *case.all_skipped("another tool's bf16 graph cannot be fed")))
    graph.open(settings)
    judge, seen = Judge(case), Observations()
    plan = _shared_plan(None, spec, plan, [judge]) if spec and judge.near else plan
    run_trials(seen, plan, [partial(ForeignRun, graph), partial(ForeignRun, graph, left=True)])
    run_probed(seen, plan, partial(ForeignRun, graph))
    if graph.quantized:
        run_quantized(seen, plan, partial(ForeignRun, graph))
    return judge.report(path, structure, seen, plan.far)
