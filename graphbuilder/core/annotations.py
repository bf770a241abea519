"""What a graph says about itself, for `verify` and `inspect`. Nothing here is needed to run it."""

from typing import Literal

from pydantic import Field

from graphbuilder.core.dims import Dim, factors
from graphbuilder.core.errors import DamageError
from graphbuilder.core.records import Record
from graphbuilder.core.signature import CONTEXT_TOKENS, LOCAL_TOKENS

# The key of an ONNX model's metadata that holds its Annotations, as JSON.
METADATA_KEY = "graphbuilder.annotations"
# "tokens" holds the indices of a rank's own tokens in the step. The others are results inside a layer.
ProbeStep = Literal["tokens", "embedding", "q", "k", "v", "attended", "output", "mlp"]
ProbeTokens = Literal["step", "rank", "context"]


class Lowering(Record):
    """How one attention layer was emitted, and why each faster way declined it."""

    layer: str
    chosen: str
    why: str
    declined: dict[str, str] = Field(default_factory=dict)


class RecordedMods(Record):
    """A build's `score_mod` and `mask_mod`, each traced into an ONNX model of its own, in base64."""

    score_mod: str | None = None
    mask_mod: str | None = None


class Probe(Record):
    """Channels `start` to `stop` of `value` are the result of `step`, from its `first_channel` on."""

    value: str
    layer: int
    step: ProbeStep
    tokens: ProbeTokens
    start: int = 0
    stop: int | None = None
    first_channel: int = 0


def probed_tokens(dim: Dim) -> ProbeTokens:
    """Whose tokens an axis of this size runs over."""
    return "rank" if LOCAL_TOKENS in factors(dim)[1] else "context" if dim == CONTEXT_TOKENS else "step"


class Slice(Record):
    """Part of one of the model's weights. A vector has rows and one column."""

    weight: str
    rows: tuple[int, int]
    columns: tuple[int, int]


class Placement(Record):
    """The initializer `tensor` holds these slices, one below another.

    If it holds codes, then value = (code - zero) * scale, with one scale for each `block_size` along a row.
    The weight is then value * column_scales + mean_row, where the graph has those. With a `rotation`, the
    codes are transposed, a row has one scale, and each block of the weight was multiplied by that matrix.
    """

    tensor: str
    slices: tuple[Slice, ...]
    bits: int | None = None
    block_size: int | None = None
    scales: str | None = None
    zeros: str | None = None
    column_scales: str | None = None
    mean_row: str | None = None
    rotation: str | None = None


class Annotations(Record):
    error_type = DamageError

    probes: tuple[Probe, ...] = ()
    placements: tuple[Placement, ...] = ()
