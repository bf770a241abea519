"""What a graph may use, as data: what its device's kernels can do, and its runtime's features."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from graphbuilder.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from graphbuilder.core.errors import OptionError

MICROSOFT = "com.microsoft"
# The domain of our collectives, which our runtime carries out between onnxruntime's sessions.
COLLECTIVES = "graphbuilder"


class Version(NamedTuple):
    """A release of onnxruntime."""

    major: int
    minor: int

    @classmethod
    def parse(cls, text: str) -> "Version":
        return cls(*map(int, text.split(".")[:2]))

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


OLDEST_ONNXRUNTIME = Version(1, 22)


class Feature(Enum):
    """Something that not every runtime has, with the first onnxruntime that computes it correctly.

    An older release must refuse a graph that uses it, and never misread it. Up to 1.24 the graph's IR version
    sees to that; a later feature has to be an op or an input that older releases do not know.
    """

    SCAN = "a Scan whose body reads values from outside", OLDEST_ONNXRUNTIME
    RMS_NORM = "the RMSNormalization op", Version(1, 23)
    ROTARY = "the standard RotaryEmbedding op", Version(1, 23)
    ATTENTION = "the standard Attention op", Version(1, 24)
    # Earlier releases take the attribute too, and show one key more.
    GQA_WINDOW = "GroupQueryAttention's sliding window", Version(1, 24)
    GQA_SINKS = "GroupQueryAttention's head_sink input", Version(1, 24)
    TENSOR_SCATTER = "the TensorScatter op", Version(1, 25)
    GQA_QUERY_LENGTHS = "GroupQueryAttention's query_seqlens input", Version(1, 32)
    EXPERTS = "the MoE and QMoE kernels", Version(1, 32)

    def __init__(self, description: str, since: Version) -> None:
        self.description, self.since = description, since


def features_of(version: Version) -> frozenset[Feature]:
    return frozenset(feature for feature in Feature if feature.since <= version)


def lowest_onnxruntime(features: Iterable[Feature]) -> Version:
    return max((feature.since for feature in features), default=OLDEST_ONNXRUNTIME)


def file_format(version: Version) -> tuple[int, int]:
    """The IR version and the opset of a graph that needs this release.

    The opset stops at 24: from 25, onnxruntime expands Attention into some 70 nodes.
    """
    return {Version(1, 22): (10, 21), Version(1, 23): (11, 23)}.get(version, (12, 24))


class Capability(Enum):
    """Something that the kernels of some execution providers do, and those of others do not."""

    CONTRIB_OPS = "onnxruntime's `com.microsoft` ops"
    HOST_TENSORS = "tensors that lie beside the shapes, so that their values can steer a shape or a branch"
    HALF_KERNELS = "kernels that are fast in float16 and bfloat16"
    INT8_ARITHMETIC = "quantized matmuls that round their activations to 8 bits"
    FLOAT_REDUCE_MAX = "a ReduceMax for every type of float that needs no further library"
    HALF_SKIP_NORM = "a fused sum and norm that adds up half-precision squares in float32"
    TILED_MULTI_HEAD = "a MultiHeadAttention that works in tiles, in float32"
    SOFTCAP_BESIDE_MASK = "an Attention op that applies a soft cap and a mask in the right order"
    SHARED_KV_READS = "a GroupQueryAttention that reads a KV head once for its whole group"
    EXPERTS_OF_ANY_WIDTH = "a QMoE whose matrices need not be whole tiles"


@dataclass(frozen=True)
class Target:
    name: str
    capabilities: frozenset[Capability]
    # The dtypes for which it has GroupQueryAttention.
    cache_dtypes: tuple[DType, ...] = ()
    features: frozenset[Feature] = frozenset(Feature)

    def has(self, wanted: Feature | Capability) -> bool:
        return wanted in self.features or wanted in self.capabilities


_ON_ANY_CPU = frozenset(
    {
        Capability.HOST_TENSORS,
        Capability.INT8_ARITHMETIC,
        Capability.FLOAT_REDUCE_MAX,
        Capability.SOFTCAP_BESIDE_MASK,
    }
)
_FUSED_ON_A_CPU = frozenset(
    {
        Capability.CONTRIB_OPS,
        Capability.HALF_SKIP_NORM,
        Capability.TILED_MULTI_HEAD,
        Capability.EXPERTS_OF_ANY_WIDTH,
    }
)
_ON_CUDA = frozenset({Capability.CONTRIB_OPS, Capability.HALF_KERNELS, Capability.SHARED_KV_READS})
TARGETS = {
    "portable": Target("portable", _ON_ANY_CPU),
    "cpu": Target("cpu", _ON_ANY_CPU | _FUSED_ON_A_CPU, (FLOAT32, FLOAT16)),
    "cuda": Target("cuda", _ON_CUDA, (FLOAT16, BFLOAT16)),
}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise OptionError(f"the target {name!r} is not one of {', '.join(TARGETS)}")
    return TARGETS[name]
