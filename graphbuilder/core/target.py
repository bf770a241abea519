"""What a graph may use, as data."""

from dataclasses import dataclass

from graphbuilder.core.errors import OptionError

OPSET = 24
IR_VERSION = 12
MICROSOFT = "com.microsoft"
# The domain of our collectives, which our runtime carries out between onnxruntime's sessions.
COLLECTIVES = "graphbuilder"


@dataclass(frozen=True)
class Target:
    name: str
    # It may use onnxruntime's `com.microsoft` kernels.
    fused: bool
    # Tensors live on a GPU, and shapes on the host: no branch or shape may depend on a tensor's values.
    gpu: bool


TARGETS = {
    "portable": Target("portable", fused=False, gpu=False),
    "cpu": Target("cpu", fused=True, gpu=False),
    "cuda": Target("cuda", fused=True, gpu=True),
}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise OptionError(f"the target {name!r} is not one of {', '.join(TARGETS)}")
    return TARGETS[name]
