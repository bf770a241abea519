"""What a graph says about itself, for `verify` and `inspect`. Nothing here is needed to run it."""

from typing import Literal

from pydantic import Field

from graphbuilder.core.dims import Dim, factors
from graphbuilder.core.signature import CONTEXT_TOKENS, LOCAL_TOKENS
from graphbuilder.util.errors import DamageError
from graphbuilder.util.records import Record

# The key of an ONNX model's metadata that holds its Annotations, as JSON.
METADATA_KEY = "graphbuilder.annotations"
# "tokens" holds the indices of a rank's own tokens in the step. The others are results inside a layer.
ProbeStep = Literal[
    "tokens", "embedding", "q", "k", "v", "chosen", "attended", "output", "cross attention", "mlp"
]
ProbeTokens = Literal["step", "rank", "context"]


class Lowering(Record):
    """How one attention layer was emitted, and why each faster way declined it."""

    layer: str
    chosen: str
    why: str
    declined: dict[str, str] = Field(default_factory=dict)
    # The farthest key that a window shows, counted from the query.
    reach: int | None = None
    # The most keys that a query sees, if it chooses them.
    chosen_keys: int | None = None


class RecordedMods(Record):
    """A build's `score_mod` and `mask_mod`, each traced into an ONNX model of its own, in base64."""

    score_mod: str | None = None
    mask_mod: str | None = None
    # The dtypes of those models' further inputs.
    token_inputs: dict[str, str] = Field(default_factory=dict)


class Probe(Record):
    """Channels `start` to `stop` of `value` are the result of `step`, from its `first_channel` on."""

    value: str
    layer: int
    step: ProbeStep
    tokens: ProbeTokens
    start: int = 0
    stop: int | None = None
    first_channel: int = 0


class Tap(Record):
    """In a model of one's own, `value` is the result of the step `name`, or its `channels` are.

    A layer's step is named by its weights' scope, and a user's own `is_marked`. `first_channel` is where a
    rank's share starts in the whole, if that is known.
    """

    value: str
    name: str
    layer: int | None = None
    has_batch: bool = False
    token_axis: int | None = None
    tokens: ProbeTokens = "step"
    channels: tuple[int, int] | None = None
    first_channel: int | None = None
    is_marked: bool = False


def layer_number(name: str) -> int | None:
    """The first number in a dotted name, such as `model.layers.3.mlp`."""
    return next((int(part) for part in name.split(".") if part.isdecimal()), None)


class NodeProbe(Record):
    """`value` is this rank's part of the tensor `original`, which `node` gives in an imported file.

    Along `part_axis` it has the runs of entries in `part`. Along `split_axis`, it has a share of each of
    `segments`, which are formulas for a count of pieces and for their size.
    """

    value: str
    original: str
    node: str
    part_axis: int | None = None
    part: tuple[tuple[int, int], ...] = ()
    split_axis: int | None = None
    segments: tuple[tuple[str, str], ...] = ()


class Gather(Record):
    """A node before which the sequence-parallel ranks gather a whole tensor."""

    node: str
    op: str
    why: str


class Partition(Record):
    """The shares of an imported graph's multiply-adds that are split, at its `sample_sizes`."""

    sample_sizes: dict[str, int]
    split_by_token: float | None = None
    split_by_tensor: float | None = None
    gathers: tuple[Gather, ...] = ()
    # The products whose size depends on the data. With any of those, the shares are unknown.
    uncounted: int = 0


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
    storage: str | None = None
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
    taps: tuple[Tap, ...] = ()
    node_probes: tuple[NodeProbe, ...] = ()
    placements: tuple[Placement, ...] = ()
