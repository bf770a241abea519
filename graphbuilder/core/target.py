"""What a graph may use, as data: what its device's kernels can do, and its runtime's features."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from graphbuilder.core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, DType
from graphbuilder.util.errors import OptionError

MICROSOFT = "com.microsoft"
PRODUCER = "graphbuilder"
# The format of a build, which its manifest states, and each of its graphs as its producer's version.
FORMAT_VERSION = 4
# The domain of a build's collectives.
COLLECTIVES = "graphbuilder"
# The domain of our library's ops, which a packed graph has.
KERNELS = "graphbuilder.kernels"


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
# From opset 25, onnxruntime expands Attention into some 70 nodes.
NEWEST_OPSET = 24
# The opsets that `--opset` takes, each with the IR version that came with it.
IR_VERSIONS = {17: 8, 18: 8, 19: 9, 20: 9, 21: 10, 22: 10, 23: 11, 24: 12}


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
    LINEAR_ATTENTION = "the LinearAttention op", Version(1, 30)
    CAUSAL_CONV = "CausalConvWithState with its channels last", Version(1, 32)
    GQA_QUERY_LENGTHS = "GroupQueryAttention's query_seqlens input", Version(1, 32)
    EXPERTS = "the MoE and QMoE kernels", Version(1, 32)
    IMPORTED = "the nodes of another tool's graph", Version(1, 32)

    def __init__(self, description: str, since: Version) -> None:
        self.description, self.since = description, since


# At this accuracy_level, MatMulNBits and QMoE may round their activations to 8 bits, as our kernels do.
INT8_ARITHMETIC = 4


def features_of(version: Version) -> frozenset[Feature]:
    return frozenset(feature for feature in Feature if feature.since <= version)


# The features that are ops of an opset after 21.
AFTER_OPSET_21 = frozenset({Feature.RMS_NORM, Feature.ROTARY, Feature.ATTENTION, Feature.TENSOR_SCATTER})


def features_after(opset: int) -> frozenset[Feature]:
    """The features that an opset lacks."""
    return {23: frozenset({Feature.ATTENTION, Feature.TENSOR_SCATTER}), 24: frozenset()}.get(
        opset, AFTER_OPSET_21
    )


def lowest_onnxruntime(features: Iterable[Feature]) -> Version:
    return max((feature.since for feature in features), default=OLDEST_ONNXRUNTIME)


def file_format(version: Version) -> tuple[int, int]:
    """The IR version and the opset of a graph that needs this release."""
    return {Version(1, 22): (10, 21), Version(1, 23): (11, 23)}.get(version, (12, NEWEST_OPSET))


class Capability(Enum):
    """Something that the kernels of some execution providers do, and those of others do not."""

    CONTRIB_OPS = "onnxruntime's `com.microsoft` ops"
    HOST_TENSORS = "tensors that lie beside the shapes, so that their values can steer a shape or a branch"
    CONTROL_FLOW = "the If, Scan and Loop ops"
    INT64 = "arithmetic on 64-bit integers"
    BYTE_TENSORS = "a Gather and a Cast for 8-bit codes"
    WIDE_SUMS = "half-precision matmuls that add up in float32"
    FUSED_MATMUL = "a matmul that transposes and scales"
    GQA_SOFTCAP = "a GroupQueryAttention that applies its soft cap"
    HALF_KERNELS = "kernels that are fast in float16 and bfloat16"
    INT8_ARITHMETIC = "quantized matmuls that round their activations to 8 bits"
    FLOAT_REDUCTIONS = "reductions of every type of float, along any axis, that need no further library"
    HALF_SKIP_NORM = "a fused sum and norm that adds up half-precision squares in float32"
    TILED_MULTI_HEAD = "a MultiHeadAttention that works in tiles, in float32"
    SOFTCAP_BESIDE_MASK = "an Attention op that applies a soft cap and a mask in the right order"
    SHARED_KV_READS = "a GroupQueryAttention that reads a KV head once for its whole group"
    EXPERTS_OF_ANY_WIDTH = "a QMoE whose matrices need not be whole tiles"


@dataclass(frozen=True)
class Target:
    name: str
    # The execution providers on which its graphs are right.
    providers: str
    capabilities: frozenset[Capability]
    # The dtypes for which it has GroupQueryAttention.
    cache_dtypes: tuple[DType, ...] = ()
    features: frozenset[Feature] = frozenset(Feature)
    newest_opset: int = NEWEST_OPSET
    # For the ops that lack kernels for some integers or for booleans, which of those dtypes they do take.
    integer_kernels: Mapping[str, tuple[DType, ...]] = field(default_factory=dict, hash=False)

    # The opset that the file must declare, and the sizes of the axes that are not to stay free.
    opset: int | None = None
    shapes: Mapping[Any, int] = field(default_factory=dict, hash=False)

    def has(self, wanted: Feature | Capability) -> bool:
        return wanted in self.features or wanted in self.capabilities

    @property
    def is_gpu(self) -> bool:
        return not self.has(Capability.HOST_TENSORS)


_STANDARD = frozenset(
    {Capability.CONTROL_FLOW, Capability.INT64, Capability.BYTE_TENSORS, Capability.WIDE_SUMS}
)
_CONTRIB = frozenset({Capability.CONTRIB_OPS, Capability.FUSED_MATMUL, Capability.GQA_SOFTCAP})
_ON_ANY_CPU = _STANDARD | {
    Capability.HOST_TENSORS,
    Capability.INT8_ARITHMETIC,
    Capability.FLOAT_REDUCTIONS,
    Capability.SOFTCAP_BESIDE_MASK,
}
_FUSED_ON_A_CPU = _CONTRIB | {
    Capability.HALF_SKIP_NORM,
    Capability.TILED_MULTI_HEAD,
    Capability.EXPERTS_OF_ANY_WIDTH,
}
_ON_ANY_GPU = frozenset({Capability.CONTRIB_OPS, Capability.HALF_KERNELS, Capability.SHARED_KV_READS})
_ON_WEBGPU = _ON_ANY_GPU | {
    Capability.INT8_ARITHMETIC,
    Capability.FLOAT_REDUCTIONS,
    Capability.HALF_SKIP_NORM,
}
# Its QMoE has a race that loses tokens, and its GroupQueryAttention ignores query_seqlens.
_NOT_ON_WEBGPU = {
    Feature.SCAN,
    Feature.ATTENTION,
    Feature.TENSOR_SCATTER,
    Feature.GQA_QUERY_LENGTHS,
    Feature.EXPERTS,
}
# Range stays int64: a cast of its bounds would go to the device and back, which rules out graph capture.
_WEBGPU_INTEGER_KERNELS = {
    op: dtypes
    for dtypes, ops in {
        (INT32, BOOL): ("Expand", "Reshape", "Unsqueeze"),
        (INT32,): (
            *("Add", "Sub", "Mul", "Div", "Min", "Max", "Where", "CumSum", "ReduceSum", "ReduceMax"),
            *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
            *("Concat", "Split", "Pad", "Squeeze", "Transpose", "Identity"),
            *("Gather", "ScatterElements", "ScatterND"),
        ),
        (): ("Slice", "GatherElements", "Neg", "Abs", "Mod", "Or"),
    }.items()
    for op in ops
}
TARGETS = {
    target.name: target
    for target in (
        Target("portable", "any that follows the ONNX standard", _ON_ANY_CPU),
        Target("cpu", "CPU", _ON_ANY_CPU | _FUSED_ON_A_CPU, (FLOAT32, FLOAT16)),
        Target("cuda", "CUDA", _STANDARD | _CONTRIB | _ON_ANY_GPU, (FLOAT16, BFLOAT16)),
        Target(
            "webgpu",
            "WebGPU, WebAssembly and CPU",
            _ON_WEBGPU,
            (FLOAT32, FLOAT16),
            features=frozenset(Feature) - _NOT_ON_WEBGPU,
            # It has no Pad of opset 24.
            newest_opset=23,
            integer_kernels=_WEBGPU_INTEGER_KERNELS,
        ),
    )
}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise OptionError(f"the target {name!r} is not one of {', '.join(TARGETS)}")
    return TARGETS[name]
