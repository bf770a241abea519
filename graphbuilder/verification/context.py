"""What the checks share: the model under test, its source, and results that several of them need."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from graphbuilder.core.signature import Task
from graphbuilder.core.weights import Weights
from graphbuilder.models import Definition
from graphbuilder.reference.encoders import SpeechReference
from graphbuilder.reference.interface import EXACT, FAST, Array, Expected, ReferenceInput
from graphbuilder.reference.users import first_kept
from graphbuilder.reference.vision import VisionReference
from graphbuilder.runtime.ranks.communicator import World
from graphbuilder.runtime.tasks.function import Arrays
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import DecoderSpec, Encoding
from graphbuilder.verification.first_process import on_first_process
from graphbuilder.verification.instruments.samples import LayerInputs, Sample
from graphbuilder.verification.metrics.expectation import Expectation, expect, in_order
from graphbuilder.verification.metrics.own_steps import as_steps
from graphbuilder.verification.report import StepError
from graphbuilder.verification.under_test.base import (
    Activation,
    CannotRunError,
    Mode,
    ModelUnderTest,
    Tapped,
    Trace,
    feed_in_steps,
)
from graphbuilder.verification.under_test.builds import BuildUnderTest
from graphbuilder.verification.weights.errors import WeightError, as_stored, compare_weights

T = TypeVar("T")


@dataclass(frozen=True)
class VerifyOptions:
    """What the user asked for beyond the usual checks."""

    transformers: Path | None = None
    text: str | None = None
    max_kl: float | None = None
    against: ModelUnderTest | None = None
    # Inputs by name, with any outputs that they should give.
    inputs: Mapping[str, ArrayLike] | None = None
    # Whether to hold our kernels to onnxruntime's.
    native_kernels: bool = False


@dataclass(frozen=True)
class SourceInfo:
    """What every process knows of the source. Only the first one reads it."""

    # A bare reference function has no weights.
    has_weights: bool = False
    can_be_traced: bool = False
    has_reference: bool = False
    # The reference is the user's own, which holds its own weights and shows nothing of its inside.
    is_opaque: bool = False
    # The reference is the ONNX file that the build was made from.
    is_a_file: bool = False
    cached_layers: Sequence[AttentionSpec] = ()
    text_files: Mapping[str, bytes] = field(default_factory=dict)
    stop_tokens: tuple[int, ...] = ()
    encoding: Encoding | None = None
    # It chooses its experts or its keys.
    has_routers: bool = False
    notes: tuple[str, ...] = ()
    attention_layers: Mapping[int, AttentionSpec] = field(default_factory=dict)

    @staticmethod
    def of(source: Definition | None) -> "SourceInfo":
        """Describes a source, or the lack of one."""
        if source is None:
            return SourceInfo()
        reference, oracle, decoder = source.reference, source.oracle, source.specs.get("decoder")
        is_opaque = (
            reference.is_opaque
            if reference
            else not isinstance(oracle, SpeechReference | VisionReference | None)
        )
        has_experts = isinstance(decoder, DecoderSpec) and bool(decoder.expert_layers)
        layers = [*source.specs.values(), *(decoder.layers if isinstance(decoder, DecoderSpec) else ())]
        is_a_file = source.origin.kind == "onnx" and oracle is None
        return SourceInfo(
            has_weights=bool(source.weights.entries),
            can_be_traced=source.can_be_traced,
            has_reference=bool(reference or oracle or is_a_file),
            is_opaque=is_opaque,
            is_a_file=is_a_file,
            cached_layers=reference.cached_layers if reference else (),
            text_files=source.text_files,
            stop_tokens=source.stop_tokens,
            encoding=source.signature.encoding,
            has_routers=not is_opaque
            and (has_experts or any(isinstance(x, AttentionSpec) and x.indexer for x in layers)),
            notes=source.notes,
            attention_layers=dict(reference.attention_layers) if reference else {},
        )


class VerifyContext:
    """The state of one graph's checks. Under MPI, every process makes the same calls on its own."""

    def __init__(
        self, model: ModelUnderTest, source: Definition | None, world: World, options: VerifyOptions
    ) -> None:
        self.model, self.traits, self.signature = model, model.traits, model.signature
        self.world, self.options, self.known_source = world, options, source
        self.is_build, self.is_function = (
            isinstance(model, BuildUnderTest),
            self.signature.task == Task.FUNCTION,
        )
        # The inputs that a function's checks run on.
        self.function_samples: list[Arrays] = []
        self.source_info = self.on_first_process(lambda: SourceInfo.of(source))
        self.text_files = self.source_info.text_files or self.on_first_process(model.text_files)
        self.sample = self.on_first_process(lambda: Sample.for_model(self.signature, self.text_files))
        self.layer_inputs = LayerInputs(self.signature, self.traits.mods)
        self.cache_has_own_layout = False
        # From the longest synthetic cache: its length, and the errors inside on top of it.
        self.farthest: tuple[int, list[StepError]] | None = None
        # What the checks leave for the report.
        self.coverage: list[str] = []
        self.unreached: list[str] = []
        # The outputs and graphs beyond the usual ones that a check has compared, and what it could not.
        self.also_compared: set[str] = set()
        self.left_uncompared: list[str] = []
        self.steps: list[StepError] = []
        self.quantization: dict[str, float] | None = None
        self.quality: dict[str, dict[str, Any]] = {}
        self.outputs_seen = self.not_finite = 0

    @property
    def source(self) -> Definition:
        """The source, which only the first process has."""
        if self.known_source is None:
            raise CannotRunError("it needs --source")
        return self.known_source

    @property
    def build(self) -> BuildUnderTest:
        """The graph under test, for the checks that apply only to a build."""
        if not isinstance(self.model, BuildUnderTest):
            raise CannotRunError("a reference of your own cannot take another tool's rounded weights")
        return self.model

    @property
    def steps_are_blamed(self) -> bool:
        """True if a check has found a step that differs."""
        return any(step.error > step.tolerance for step in self.steps)

    def twins_results(self, row: Array) -> Expected:
        """The outputs and the steps of the `twin`, for a row at once. Only the first process can ask."""
        seen: list[object] = []
        outputs = feed_in_steps(self.twin.start(Mode.INSIDE), row, [len(row)], seen).outputs
        tapped, first = (each for each in seen if isinstance(each, Tapped)), first_kept(len(row))
        return Expected(outputs, first, named=as_steps(tapped, first))

    def users_steps(self, row: Array) -> Expected:
        """The results of the user's own reference for a row. Only the first process can ask."""
        assert self.source.reference is not None
        return self.source.reference.run(self.source.weights, [self.layer_inputs.for_reference(row)], EXACT)[
            0
        ]

    @cached_property
    def weight_errors(self) -> list[WeightError]:
        """Each stored weight's distance from the source's. Only the first process can ask."""
        weights = self.source.weights
        return compare_weights(self.model.shards(weights), weights, calibrated=self.traits.is_calibrated)

    @cached_property
    def twin(self) -> BuildUnderTest:
        """The model in floats on one rank, with the graph's own weights. Only the first process has it."""
        return (
            self.build.in_floats(self.source, self.stored_weights()) if self.traits.bits else self.unrounded
        )

    @cached_property
    def unrounded(self) -> BuildUnderTest:
        """The model in floats on one rank, with the source's weights. Only the first process has it."""
        return self.build.in_floats(self.source, self.source.weights)

    @cached_property
    def expectation(self) -> Expectation:
        """The reference's results for the short sample."""
        return self.expect([self.layer_inputs.for_reference(self.sample.short)])[0]

    @cached_property
    def whole(self) -> Trace:
        """The graph's outputs for the short sample, fed at once."""
        return self.feed(self.sample.short, [len(self.sample.short)])

    @property
    def self_tolerance(self) -> float:
        """The tolerance for comparing the graph with itself, on rows that no reference has measured."""
        with suppress(CannotRunError):
            if not self.is_function:
                return max(self.traits.usual_tolerance, self.expectation.tolerance)
        return self.traits.usual_tolerance

    def expect(self, inputs: Sequence[ReferenceInput]) -> list[Expectation]:
        """The reference's results, with the weights that the graph stores."""
        self.require_reference()
        if self.source_info.is_opaque and self.traits.bits:
            # The user's reference holds its own weights. The wiring check holds a float build to it.
            results = self.on_first_process(lambda: [self.twins_results(each.tokens) for each in inputs])
            return [Expectation(each, self.traits.usual_tolerance, {}) for each in results]

        def work() -> list[Expectation]:
            assert self.source.reference is not None
            return expect(self.source.reference, self.stored_weights(), inputs, self.traits)

        return self.on_first_process(work)

    def expectation_of(self, row: Array) -> Expectation:
        return (
            self.expectation
            if row is self.sample.short
            else self.expect([self.layer_inputs.for_reference(row)])[0]
        )

    def near_ties(self, rows: Sequence[Array]) -> list[Array | None]:
        """For each row, a mask of the tokens whose experts or keys rounding may change, if it chooses any."""
        if not self.source_info.has_routers:
            return [None] * len(rows)
        if len(rows) == 1:
            return [self.expectation_of(rows[0]).near_ties]
        return [
            each.near_ties for each in self.expect([self.layer_inputs.for_reference(row) for row in rows])
        ]

    def source_outputs(self, inputs: Sequence[ReferenceInput]) -> list[Array]:
        """The reference's outputs in float32, with the source's own weights."""
        self.require_reference()

        def work() -> list[Array]:
            assert self.source.reference is not None
            results = self.source.reference.run(self.source.weights, inputs, FAST)
            return [result.outputs for result in results]

        return self.on_first_process(work)

    def source_output(self, row: Array) -> Array:
        return self.source_outputs([self.layer_inputs.for_reference(row)])[0]

    def feed(
        self,
        row: Array,
        cuts: Sequence[int],
        mode: Mode = Mode.EXACT,
        activations: list[Activation] | None = None,
    ) -> Trace:
        return self.counted(feed_in_steps(self.model.start(mode), row, cuts, activations))

    def counted(self, trace: Trace) -> Trace:
        self.outputs_seen += trace.outputs.size
        self.not_finite += int(np.count_nonzero(~np.isfinite(trace.outputs)))
        return trace

    def step_errors(self, expectation: Expectation, activations: Sequence[Activation]) -> list[StepError]:
        """The errors inside the model, on every process's ranks."""
        everyones = self.world.exchange("comparing the ranks' insides", expectation.step_errors(activations))
        return in_order(list(dict.fromkeys(step for steps in everyones for step in steps)))

    def on_first_process(self, work: Callable[[], T]) -> T:
        return on_first_process(self.world, work)

    @property
    def uncompared(self) -> list[str]:
        """The outputs and graphs that nothing has been compared with."""
        outputs = [name for name in self.model.unchecked_outputs() if name not in self.also_compared]
        graphs = [name for name in self.model.exported_graphs if name not in self.also_compared]
        return [*(f"the output {name}" for name in outputs), *graphs, *self.left_uncompared]

    def require_reference(self) -> None:
        """Skips the check if there is nothing to compare the outputs with."""
        if not self.source_info.has_reference:
            raise CannotRunError(f"it needs {self.missing_reference or 'a `reference` in the model'}")

    @property
    def missing_reference(self) -> str | None:
        """What to pass for a reference that exists, and that was not given."""
        origin = self.build.manifest.source if self.is_build else None
        if self.source_info.has_reference or (
            origin and origin.kind == "python" and not origin.has_reference
        ):
            return None
        return "--source model.py:NAME, or source=model" if origin and origin.has_reference else "--source"

    def stored_weights(self) -> Weights:
        """The source's weights, as the graph has rounded them."""
        if not self.traits.bits:
            return self.source.weights
        if len(self.model.graph_files()) < self.world.size:
            raise CannotRunError(
                "the first process needs every rank's files to read a quantized build's weights"
            )
        return as_stored(self.source.weights, self.weight_errors)
