"""The interface of a graph under test, ours or anyone's: rows of tokens in, and a vector out for each."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx

from graphbuilder.core.annotations import RecordedMods, Tap
from graphbuilder.core.signature import Signature
from graphbuilder.core.weights import Weights
from graphbuilder.kernels.library import Library
from graphbuilder.reference.interface import Array, Past
from graphbuilder.specs.layers import Precision
from graphbuilder.verification.instruments import rewrites
from graphbuilder.verification.instruments.control_flow import PathCoverage
from graphbuilder.verification.report import TOLERANCES, relative_error
from graphbuilder.verification.weights.stored import WeightShard


class CannotRunError(Exception):
    """A check cannot run, through no fault of the graph. The message is the reason for skipping it."""


class Mode(Enum):
    """How a graph is loaded for a check."""

    AS_SHIPPED = auto()
    # The same on our kernels, in place of onnxruntime's own.
    NATIVE = auto()
    # Quantized kernels keep their activations in floats. A model can magnify their rounding into a seeming
    # fault.
    EXACT = auto()
    # The same on our kernels, but for those that round.
    NATIVE_EXACT = auto()
    # As NATIVE_EXACT, but attention multiplies in 16 bits, on a 16-bit cache.
    NARROW_ATTENTION = auto()
    # As EXACT, with the results inside each layer as outputs too, and flags for the branches that ran.
    INSIDE = auto()

    @property
    def is_native(self) -> bool:
        return self in (Mode.NATIVE, Mode.NATIVE_EXACT, Mode.NARROW_ATTENTION)

    @property
    def is_exact(self) -> bool:
        return self not in (Mode.AS_SHIPPED, Mode.NATIVE)


@dataclass(frozen=True)
class Activation:
    """Part of what the first row made inside the model: `values` is [len(positions), channels, ...]."""

    rank: int | None
    layer: int | None
    step: str
    positions: Array
    first_channel: int
    values: Array


@dataclass(frozen=True)
class Tapped:
    """A rank's result of a step in a model of one's own, without any batch axis.

    If it has tokens, those come first, and are at `positions`. `order` counts the rank's steps.
    """

    rank: int
    order: int
    tap: Tap
    values: Array
    positions: Array | None = None


class Run(Protocol):
    """A batch of rows in progress."""

    # The most tokens of one feed whose activations it can show.
    widest: int

    def feed(self, rows: Sequence[Array], token_types: Sequence[Array] | None = None) -> list[Array]:
        """The outputs of each row's new tokens, or of as many of the last ones as the graph gives."""

    def fill_cache(self, length: int, past: Past) -> None:
        """Starts one row at `length` tokens, with this in its cache."""

    def activations(self) -> Iterator[Activation | Tapped]:
        """The activations that the graph shows, for the tokens of the last feed."""


@dataclass(frozen=True)
class Traits:
    """What the checks need to know of a graph. `bits` is how most of its weights are quantized."""

    precision: Precision
    bits: int | None
    # Its rotary angles are computed in float32, and its tables have a row for every position.
    has_float32_angles: bool = False
    # It does not say how its weights and its caches are laid out, or where its steps are.
    has_unknown_layout: bool = False
    # Its tokenizer and its stop tokens, if it has any, went through another library.
    has_resaved_text_files: bool = False
    # It does not say on which side it expects padding.
    may_pad_left: bool = False
    has_cache: bool = True
    gives_every_position: bool = True
    # Whether rows may bring several tokens, or none, after the first step.
    takes_any_batch: bool = True
    # One scale rounds the activations of a whole batch, as after onnxruntime's quantize_dynamic.
    scales_whole_batch: bool = False
    # It is bf16, and runs here as a float32 copy.
    is_widened: bool = False
    has_int8_cache: bool = False
    # It keeps a checkpoint's codes, whose products only our kernels round.
    keeps_codes: bool = False
    # It runs on WebGPU, whose matmuls add up in the graph's own precision.
    is_on_webgpu: bool = False
    is_calibrated: bool = False
    # Format 1 did not stop at the tokenizer's own end of turn.
    has_only_configs_stops: bool = False
    mods: RecordedMods | None = None

    @property
    def is_lossy(self) -> bool:
        """True if it rounds anything more coarsely than float32 does."""
        return bool(self.bits) or self.has_int8_cache or self.precision != "fp32"

    @property
    def rounds_on_our_kernels(self) -> bool:
        return bool(self.bits) or self.keeps_codes

    @property
    def usual_tolerance(self) -> float:
        """The tolerance where no reference measures rounding. An int8 cache has as many digits as bf16."""
        return TOLERANCES["bf16" if self.has_int8_cache else self.precision]


class ModelUnderTest(ABC):
    """One graph under test. It holds one loaded copy at a time, in the mode that a check last asked for."""

    signature: Signature
    traits: Traits
    # What the report should say of it.
    notes: tuple[str, ...] = ()
    # The distance of the farthest key that any of its windows shows, or 0 if none is known.
    longest_reach = 0
    query_heads = 1
    # How many ranks share its tokens.
    sequence_ranks = 1
    # The files that hold the same model again, for another runtime.
    exported_graphs: Sequence[str] = ()

    def __init__(self, library: Library | None) -> None:
        # A packed graph's own library, on which it runs in every mode.
        self.library = library
        # Which paths through its branches and loops have run in Mode.INSIDE.
        self.paths = PathCoverage()

    @abstractmethod
    def start(self, mode: Mode, rows: int = 1, *, pad_left: bool = False) -> Run:
        """An empty batch. Only a graph that `may_pad_left` is asked to."""

    @abstractmethod
    def unchecked_outputs(self) -> list[str]:
        """The graph's outputs that the usual checks do not compare."""

    @abstractmethod
    def graph_files(self) -> Mapping[int | None, Path]:
        """The graph files that this process can read, by rank."""

    @abstractmethod
    def shards(self, source: Weights) -> list[WeightShard]:
        """Where the graphs store each of the source's weights."""

    @abstractmethod
    def text_files(self) -> Mapping[str, bytes]:
        """The tokenizer's and the chat template's files, by name."""

    @abstractmethod
    def stop_tokens(self) -> Mapping[str, Sequence[int]]:
        """The stop tokens, by the file that states them."""

    def rewrite(self, model: onnx.ModelProto, mode: Mode) -> None:
        """Changes a graph as the mode asks, before it is loaded."""
        if mode.is_exact:
            rewrites.keep_activations_exact(model)
        if mode == Mode.NARROW_ATTENTION:
            rewrites.narrow_attention(model)
        if self.traits.is_widened:
            rewrites.widen(model)


@dataclass(frozen=True)
class Trace:
    """The outputs that a row gave, and the positions in the row that they belong to."""

    positions: Array
    outputs: Array

    @staticmethod
    def of_steps(ends: Sequence[int], outputs: Sequence[Array]) -> "Trace":
        positions = [np.arange(end - len(part), end) for end, part in zip(ends, outputs, strict=True)]
        return Trace(np.concatenate(positions), np.concatenate(outputs))

    def error_from(self, other: "Trace | Array", near_ties: Array | None = None) -> float:
        """The relative error at the positions that both have."""
        other = other if isinstance(other, Trace) else Trace(np.arange(len(other)), other)
        shared, mine, theirs = np.intersect1d(self.positions, other.positions, return_indices=True)
        if not len(shared):
            raise CannotRunError("the graph gives no outputs at the positions to compare")
        ties = None if near_ties is None else near_ties[shared]
        return relative_error(self.outputs[mine], other.outputs[theirs], near_ties=ties)


def feed_in_steps(run: Run, row: Array, cuts: Sequence[int], activations: list[Any] | None = None) -> Trace:
    """Feeds the row up to each cut in turn, and adds what can be seen inside to `activations`."""
    finer = () if activations is None else range(0, max(cuts), run.widest)
    ends, outputs = sorted({0, *finer, *(max(cut, 0) for cut in cuts)}), []
    for first, last in pairwise(ends):
        outputs += run.feed([row[first:last]])
        if activations is not None:
            activations += run.activations()
    return Trace.of_steps(ends[1:], outputs)
