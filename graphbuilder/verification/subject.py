"""A graph under test, ours or anyone's, in one form.

Rows of tokens go in, and a vector comes out for each.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise
from pathlib import Path
from typing import Protocol

import numpy as np

from graphbuilder.core.annotations import RecordedMods
from graphbuilder.core.signature import Signature
from graphbuilder.core.specs import Precision
from graphbuilder.core.weights import Weights
from graphbuilder.reference.interface import Array, Past
from graphbuilder.verification.report import TOLERANCES, relative_error
from graphbuilder.verification.stored import Holding


class CannotRunError(Exception):
    """A check cannot run, through no fault of the graph. The message is the reason for skipping it."""


class Mode(Enum):
    AS_SHIPPED = auto()
    # The same on our kernels. Every other mode runs on onnxruntime's own.
    NATIVE = auto()
    # Quantized kernels keep their activations in floats. A model can magnify their rounding into a seeming
    # fault.
    EXACT = auto()
    # The same, with the results inside each layer as outputs too.
    INSIDE = auto()


@dataclass(frozen=True)
class Piece:
    """Part of what the first row made inside the model: `values` is [len(positions), channels]."""

    rank: int | None
    layer: int | None
    step: str
    positions: Array
    first_channel: int
    values: Array


class Run(Protocol):
    def feed(self, rows: Sequence[Array]) -> list[Array]:
        """The outputs of each row's new tokens, or of as many of the last ones as the graph gives."""

    def seed(self, length: int, past: Past) -> None:
        """Starts one row at `length` tokens, with this in its cache."""

    def pieces(self) -> Iterator[Piece]:
        """Whatever can be seen of the inside, for the tokens of the last feed."""


@dataclass(frozen=True)
class Traits:
    """`bits` is how most of the weights are quantized, if they are."""

    precision: Precision
    bits: int | None
    # Another tool's graph may compute its own rotary angles, and lay out its cache in its own way.
    is_foreign: bool = False
    has_cache: bool = True
    gives_every_position: bool = True
    # Whether rows may bring several tokens, or none, after the first step.
    takes_any_batch: bool = True
    # One scale rounds the activations of a whole batch, as after onnxruntime's quantize_dynamic.
    scales_whole_batch: bool = False
    # It is bf16, and runs here as a float32 copy.
    is_widened: bool = False
    has_int8_cache: bool = False
    is_calibrated: bool = False
    # Format 1 did not stop at the tokenizer's own end of turn.
    has_only_configs_stops: bool = False
    mods: RecordedMods | None = None

    @property
    def usual_tolerance(self) -> float:
        """Where no reference can measure the rounding. An int8 cache has as many digits as bf16."""
        return TOLERANCES["bf16" if self.has_int8_cache else self.precision]


class Subject(Protocol):
    signature: Signature
    traits: Traits

    def starts(self, mode: Mode) -> Sequence[Callable[[int], Run]]:
        """For each way of padding a batch, the function that starts a run of so many rows."""

    def graph_files(self) -> Mapping[int | None, Path]:
        """Those that this process can read, by rank."""

    def holdings(self, source: Weights) -> list[Holding]:
        """Where the graphs store each of the source's weights."""

    def text_files(self) -> Mapping[str, bytes]: ...

    def stop_tokens(self) -> Mapping[str, Sequence[int]]:
        """By the file that states them."""


@dataclass(frozen=True)
class Trace:
    """The outputs that a row gave, and the positions in the row that they belong to."""

    positions: Array
    outputs: Array

    @staticmethod
    def of_steps(ends: Sequence[int], outputs: Sequence[Array]) -> "Trace":
        positions = [np.arange(end - len(part), end) for end, part in zip(ends, outputs, strict=True)]
        return Trace(np.concatenate(positions), np.concatenate(outputs))

    def error_from(self, other: "Trace | Array") -> float:
        """At the positions that both have."""
        other = other if isinstance(other, Trace) else Trace(np.arange(len(other)), other)
        shared, mine, theirs = np.intersect1d(self.positions, other.positions, return_indices=True)
        if not len(shared):
            raise CannotRunError("the graph gives no outputs at the positions to compare")
        return relative_error(self.outputs[mine], other.outputs[theirs])


def feed_in_steps(run: Run, row: Array, cuts: Sequence[int], pieces: list[Piece] | None = None) -> Trace:
    """Feeds the row up to each cut in turn, and adds what can be seen inside to `pieces`."""
    ends, outputs = sorted({0, *(max(cut, 0) for cut in cuts)}), []
    for first, last in pairwise(ends):
        outputs += run.feed([row[first:last]])
        if pieces is not None:
            pieces += run.pieces()
    return Trace.of_steps(ends[1:], outputs)
