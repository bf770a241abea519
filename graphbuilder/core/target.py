"""What a graph may use, as data: the kind of device, and the features of the runtime that will open it."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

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


@dataclass(frozen=True)
class Target:
    name: str
    # It may use onnxruntime's `com.microsoft` kernels.
    fused: bool
    # Tensors live on a GPU, and shapes on the host: no branch or shape may depend on a tensor's values.
    gpu: bool
    features: frozenset[Feature] = frozenset(Feature)

    def has(self, feature: Feature) -> bool:
        return feature in self.features


TARGETS = {
    "portable": Target("portable", fused=False, gpu=False),
    "cpu": Target("cpu", fused=True, gpu=False),
    "cuda": Target("cuda", fused=True, gpu=True),
}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise OptionError(f"the target {name!r} is not one of {', '.join(TARGETS)}")
    return TARGETS[name]
