"""What the checks share: the subject, its source, and results that several of them need."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

import numpy as np

from graphbuilder.core.specs import AttentionSpec
from graphbuilder.core.weights import Weights
from graphbuilder.models import Definition
from graphbuilder.reference.interface import Arithmetic, Array, Passage
from graphbuilder.runtime.ranks.communicator import World
from graphbuilder.verification.expectation import Expectation, expect, in_order
from graphbuilder.verification.report import StepError
from graphbuilder.verification.samples import LayerInputs, Sample
from graphbuilder.verification.subject import CannotRunError, Mode, Piece, Subject, Trace, feed_in_steps
from graphbuilder.verification.weight_errors import Judged, as_stored, judge

T = TypeVar("T")
_HEARTBEAT_SECONDS = 0.25
# The processor time, in one heartbeat, that tells work from a stall.
_BUSY_SECONDS = 0.002


@dataclass(frozen=True)
class Request:
    """What the user asked for beyond the usual checks."""

    transformers: Path | None = None
    text: str | None = None
    max_kl: float | None = None
    against: Subject | None = None
    # Whether to hold our kernels to onnxruntime's.
    native_kernels: bool = False


@dataclass(frozen=True)
class SourceFacts:
    """What every process knows of the source. Only the first one reads it."""

    # A bare reference function has none.
    has_weights: bool = False
    has_reference: bool = False
    is_opaque: bool = False
    cached_layers: Sequence[AttentionSpec] = ()
    text_files: Mapping[str, bytes] = field(default_factory=dict)
    stop_tokens: tuple[int, ...] = ()

    @staticmethod
    def of(source: Definition | None) -> "SourceFacts":
        if source is None:
            return SourceFacts()
        reference = source.reference
        layers, opaque = (reference.cached_layers, reference.is_opaque) if reference else ((), False)
        return SourceFacts(
            bool(source.weights.entries),
            reference is not None,
            opaque,
            layers,
            source.text_files,
            source.stop_tokens,
        )


class Examination:
    """Under MPI every process makes the same calls on one of these."""

    def __init__(self, subject: Subject, source: Definition | None, world: World, request: Request) -> None:
        self.subject, self.traits, self.signature = subject, subject.traits, subject.signature
        self.world, self.request, self._source = world, request, source
        self.facts = self.on_first_process(lambda: SourceFacts.of(source))
        self.sample = self.on_first_process(
            lambda: Sample.for_model(self.signature, self.facts.text_files or subject.text_files())
        )
        self.layer_inputs = LayerInputs(self.signature, self.traits.mods)
        self.cache_has_own_layout = False
        # From the longest seeded cache: its length, and the errors inside on top of it.
        self.farthest: tuple[int, list[StepError]] | None = None
        # What the checks leave for the report.
        self.coverage: list[str] = []
        self.steps: list[StepError] = []
        self.quantization: dict[str, float] | None = None
        self.quality: dict[str, dict[str, Any]] = {}
        self.outputs_seen = self.not_finite = 0

    @property
    def source(self) -> Definition:
        """Only on the first process."""
        if self._source is None:
            raise CannotRunError("it needs --source")
        return self._source

    @cached_property
    def judged_weights(self) -> list[Judged]:
        """Only on the first process."""
        weights = self.source.weights
        return judge(self.subject.holdings(weights), weights, calibrated=self.traits.is_calibrated)

    @cached_property
    def expectation(self) -> Expectation:
        """Of the short sample."""
        return self.expect([self.layer_inputs.passage(self.sample.short)])[0]

    @cached_property
    def whole(self) -> Trace:
        """The short sample, fed at once."""
        return self.feed(self.sample.short, [len(self.sample.short)])

    @property
    def self_tolerance(self) -> float:
        """For comparing the graph with itself, on rows whose rounding no reference has measured."""
        try:
            return max(self.traits.usual_tolerance, self.expectation.tolerance)
        except CannotRunError:
            return self.traits.usual_tolerance

    def expect(self, passages: Sequence[Passage]) -> list[Expectation]:
        """From the reference, with the weights that the graph stores."""
        self._require_reference()
        if self.facts.is_opaque and self.traits.bits:
            raise CannotRunError(
                "the reference cannot take the quantized weights; see the quantization check"
            )

        def work() -> list[Expectation]:
            assert self.source.reference is not None
            return expect(self.source.reference, self._stored_weights(), passages, self.traits)

        return self.on_first_process(work)

    def source_outputs(self, row: Array, arithmetic: Arithmetic) -> Array:
        """From the reference, with the source's own weights."""
        self._require_reference()

        def work() -> Array:
            assert self.source.reference is not None
            passage = self.layer_inputs.passage(row)
            return self.source.reference.run(self.source.weights, [passage], arithmetic, inside=False)[
                0
            ].outputs

        return self.on_first_process(work)

    def feed(
        self, row: Array, cuts: Sequence[int], mode: Mode = Mode.EXACT, pieces: list[Piece] | None = None
    ) -> Trace:
        return self.counted(feed_in_steps(self.subject.starts(mode)[0](1), row, cuts, pieces))

    def counted(self, trace: Trace) -> Trace:
        self.outputs_seen += trace.outputs.size
        self.not_finite += int(np.count_nonzero(~np.isfinite(trace.outputs)))
        return trace

    def step_errors(self, expectation: Expectation, pieces: Sequence[Piece]) -> list[StepError]:
        """Those of every process's ranks."""
        everyones = self.world.exchange("comparing the ranks' insides", expectation.step_errors(pieces))
        return in_order(list(dict.fromkeys(step for steps in everyones for step in steps)))

    def on_first_process(self, work: Callable[[], T]) -> T:
        """Every process gets the result.

        The first keeps answering while it computes, so the others' deadline catches a stall but not slow
        work.
        """
        if self.world.processes == 1:
            return work()
        outcome: Future[T] = Future()
        if is_first := self.world.communicators[0].rank == 0:
            Thread(target=_settle, args=(outcome, work), daemon=True).start()
        while True:
            done = is_first and _is_done_after_progress(outcome)
            message = (
                (outcome.exception(), None if outcome.exception() else outcome.result()) if done else None
            )
            if answer := self.world.exchange("waiting for the reference", message)[0]:
                break
        if answer[0]:
            raise answer[0]
        result: T = answer[1]  # type: ignore[assignment]
        return result

    def _require_reference(self) -> None:
        if not self.facts.has_reference:
            raise CannotRunError(
                "it needs --source" if self.traits.is_foreign else "a model of your own needs a `reference`"
            )

    def _stored_weights(self) -> Weights:
        if not self.traits.bits:
            return self.source.weights
        if not self.traits.is_foreign and len(self.subject.graph_files()) < self.world.size:
            raise CannotRunError(
                "the first process needs every rank's files to read a quantized build's weights"
            )
        return as_stored(self.source.weights, self.judged_weights)


def _is_done_after_progress(outcome: "Future[T]") -> bool:
    """It returns only once the work has ended, or has been seen to use the processor."""
    while True:
        before = time.process_time()
        if wait([outcome], _HEARTBEAT_SECONDS).done:
            return True
        if time.process_time() - before > _BUSY_SECONDS:
            return False


def _settle(outcome: "Future[T]", work: Callable[[], T]) -> None:
    try:
        outcome.set_result(work())
    except Exception as error:
        outcome.set_exception(error)
