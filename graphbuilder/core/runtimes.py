"""The runtimes that `--runtime` exports for, and what each can open."""

import re
from dataclasses import dataclass

from graphbuilder.core.signature import CacheEntry
from graphbuilder.core.target import OLDEST_ONNXRUNTIME, Capability, Feature, Version, features_of
from graphbuilder.util.errors import OptionError

# What other tools call the axes of a graph's inputs. transformers.js finds the batch by its name.
ECOSYSTEM_AXES = {
    "batch": "batch_size",
    "seq": "sequence_length",
    "past": "past_sequence_length",
    "total": "total_sequence_length",
}


@dataclass(frozen=True)
class Runtime:
    name: str
    features: frozenset[Feature]
    # The first is the default.
    targets: tuple[str, ...] = ("cpu", "cuda", "portable")
    dtypes: tuple[str, ...] = ("fp32", "fp16")
    # It runs the generation loop itself, so it needs a language model with a growing cache. It numbers tokens
    # by the attention mask, so the graph takes no position_ids, and the attention kernel can do the rotary.
    generates: bool = False
    # What a graph must do without on any target, since the runtime's user chooses the device.
    lacks: frozenset[Capability] = frozenset()


# Each bundles an onnxruntime of its own. Keeping to the features of 1.24 loses them no speed.
_BUNDLED = features_of(Version(1, 24))
_NAMED = {
    runtime.name: runtime
    for runtime in (
        Runtime("genai", _BUNDLED | {Feature.LINEAR_ATTENTION}, ("cpu", "cuda"), generates=True),
        Runtime(
            "transformers.js",
            _BUNDLED | {Feature.LINEAR_ATTENTION},
            ("webgpu", "cpu"),
            generates=True,
            lacks=frozenset({Capability.GQA_SOFTCAP}),
        ),
        Runtime("openvino", _BUNDLED - {Feature.SCAN}, ("portable",)),
    )
}


def runtime_named(name: str) -> Runtime:
    if name in _NAMED:
        return _NAMED[name]
    if not (match := re.fullmatch(r"onnxruntime-(\d{1,4}\.\d{1,4})(\.\d+)?", str(name))):
        raise OptionError(f"the runtime {name!r} is not onnxruntime-X.Y or one of {', '.join(_NAMED)}")
    if (version := Version.parse(match[1])) < OLDEST_ONNXRUNTIME:
        raise OptionError(
            f"the oldest onnxruntime that can be built for is {OLDEST_ONNXRUNTIME}, not {version}"
        )
    # Only from 1.32 is it confirmed that CUDA has a bf16 kernel for every op that we emit.
    dtypes = ("fp32", "fp16", "bf16") if version >= Version(1, 32) else ("fp32", "fp16")
    return Runtime(name, features_of(version), dtypes=dtypes)


def cache_for(runtime: str | None, entry: CacheEntry) -> CacheEntry:
    """A cache with the runtime's own names or layout, where those differ from ours."""
    if runtime == "transformers.js" and entry.slots:
        return entry.replace(
            ports=[(f"past_{entry.kind}.{entry.index}", f"present_{entry.kind}.{entry.index}")]
        )
    return entry.replace(channels_first=True) if (runtime, entry.kind) == ("genai", "conv") else entry
