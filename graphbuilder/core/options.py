"""The options of a build."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from graphbuilder.core.runtimes import ECOSYSTEM_AXES, runtime_named
from graphbuilder.core.sharding import AXES, Mesh
from graphbuilder.core.signature import ALL_TOKENS, WANTED_TOKENS
from graphbuilder.core.target import IR_VERSIONS, TARGETS, Capability, Target, features_after
from graphbuilder.specs.layers import Length, Precision
from graphbuilder.util.errors import OptionError
from graphbuilder.util.records import Record

MAX_RANKS = 1 << 12
Quantization = Literal["int8", "int4"]
RankCount = Annotated[int, Field(ge=1, le=MAX_RANKS)]


def _default_target(fields: dict[str, Any]) -> Any:
    if fields.get("opset") or fields.get("shapes"):
        return "portable"
    return "cpu" if fields.get("runtime") is None else runtime_named(fields["runtime"]).targets[0]


def _default_cache(fields: dict[str, Any]) -> Literal["static", "growing"]:
    return "static" if fields.get("runtime") is None or fields.get("shapes") else "growing"


def _default_dtype(fields: dict[str, Any]) -> Precision:
    return "fp16" if fields.get("target") == "cuda" else "fp32"


class Options(Record):
    """The flags of `build`.

    `pp` counts the pipeline's stages, and `stage_layers` may say how many layers each holds.
    """

    error_type = OptionError

    runtime: str | None = None
    opset: Annotated[int, Field(ge=min(IR_VERSIONS), le=max(IR_VERSIONS))] | None = None
    shapes: dict[str, Length] | None = None
    target: Literal["cpu", "cuda", "webgpu", "portable"] = Field(default_factory=_default_target)
    dtype: Precision = Field(default_factory=_default_dtype)
    quantize: Quantization | None = None
    cache: Literal["static", "growing"] = Field(default_factory=_default_cache)
    cache_dtype: Literal["int8"] | None = None
    prune_lm_head: bool = False
    calibrate: bool = False
    max_length: Length | None = None
    tp: RankCount = 1
    pp: RankCount = 1
    stage_layers: tuple[Annotated[int, Field(ge=0)], ...] | None = None
    ulysses: RankCount = 1
    ring: RankCount = 1
    patch: RankCount = 1

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    @field_validator("shapes", mode="before")
    @classmethod
    def _read_shapes(cls, given: Any) -> Any:
        if isinstance(given, str):
            pairs = [re.fullmatch(r"\s*(\w+)\s*=\s*(\d+)\s*", part) for part in given.rstrip(", ").split(",")]
            given = {pair[1]: int(pair[2]) for pair in pairs if pair}
            if len(given) != len(pairs):
                raise ValueError("it names each axis once, as in batch=1,seq=4")
        return given or None

    @classmethod
    def of_flags(cls, pp: int | str | Sequence[int], **flags: Any) -> Self:
        """A flag that is None takes its default, which may depend on the others."""
        if isinstance(pp, str):
            try:
                counts = [int(count) for count in pp.split(",")]
            except ValueError:
                raise OptionError(
                    f"--pp takes a count, or layers per stage such as 14,14, not {pp!r}"
                ) from None
            pp = counts if len(counts) > 1 else counts[0]
        stages = {"pp": len(pp), "stage_layers": tuple(pp)} if isinstance(pp, Sequence) else {"pp": pp}
        return cls(**stages, **{name: value for name, value in flags.items() if value is not None})

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_file()
        self._check_runtime()
        if self.dtype == "bf16" and (where := {"cpu": "the CPU", "webgpu": "WebGPU"}.get(self.target)):
            raise ValueError(
                f"onnxruntime has no bf16 kernels for {where}; use --target cuda or --dtype fp32"
            )
        if self.patch > 1 and self.ulysses * self.ring > 1:
            raise ValueError("--patch cannot be combined with --ulysses or --ring")
        if self.ring > 1 and self.cache == "growing":
            raise ValueError("--ring splits the cache by token, so it needs --cache static")
        if self.prune_lm_head and self.cache == "static":
            raise ValueError(
                "--prune-lm-head is for a growing cache; a static one prunes by `logit_positions`"
            )
        if self.calibrate and self.quantize != "int4":
            raise ValueError("--calibrate improves int4 weights, so it needs --quantize int4")
        if self.cache_dtype and (TARGETS[self.target].is_gpu or self.cache == "growing" or self.runtime):
            raise ValueError("--cache-dtype int8 needs a static cache on the CPU, and no --runtime")
        if self.ranks > MAX_RANKS:
            raise ValueError(f"{self.ranks} ranks are past the limit of {MAX_RANKS}")
        return self

    def _check_file(self) -> None:
        if self.opset and self.target != "portable":
            raise ValueError("--opset needs --target portable")
        if self.opset and self.opset < 21 and self.quantize:
            raise ValueError("--quantize needs --opset 21 or later, which has weights in blocks")
        if self.opset and self.opset > 21 and self.runtime:
            raise ValueError("--runtime already chooses the newest opset that it opens")
        if self.shapes and (self.cache == "growing" or self.runtime_generates):
            raise ValueError("--shapes needs a static cache, which genai and transformers.js do not take")
        if self.shapes and self.ring > 1:
            raise ValueError("--ring runs a loop of any length, so it takes no --shapes")

    @property
    def fixed_sizes(self) -> dict[str, int]:
        """The sizes of `shapes`. Inputs with an entry for each cached token follow the `capacity`."""
        shapes = self.shapes or {}
        return (
            dict.fromkeys((ALL_TOKENS, "keys"), shapes["capacity"]) | shapes
            if "capacity" in shapes
            else shapes
        )

    @property
    def axis_names(self) -> dict[str, str | int]:
        """What a saved graph has for its free axes, where that differs from their traced names."""
        names: dict[str, str | int] = dict(ECOSYSTEM_AXES) if self.runtime else {}
        if self.cache == "growing":
            names[WANTED_TOKENS] = 1 if self.prune_lm_head else names.get("seq", "seq")
        return names

    def _check_runtime(self) -> None:
        if self.runtime is None:
            return
        runtime = runtime_named(self.runtime)
        if self.ranks > (self.tp if self.runtime == "genai" else 1):
            instead = (
                "use --tp alone" if self.runtime == "genai" else "leave out --runtime, and pack the build"
            )
            raise ValueError(f"{runtime.name} cannot run these {self.ranks} ranks; {instead}")
        for flag, value, allowed in (
            ("target", self.target, runtime.targets),
            ("dtype", self.dtype, runtime.dtypes),
            ("cache", self.cache, ("growing",) if runtime.generates else ("growing", "static")),
        ):
            if value not in allowed:
                raise ValueError(f"{runtime.name} takes only --{flag} {' or '.join(allowed)}, not {value}")

    @property
    def graph_target(self) -> Target:
        """The target, with only the features that the runtime, the opset and the shapes allow."""
        target = replace(TARGETS[self.target], shapes=self.fixed_sizes)
        if self.fixed_sizes.keys() - {"batch"}:
            target = replace(target, capabilities=target.capabilities - {Capability.CONTROL_FLOW})
        if opset := self.opset:
            target = replace(
                target, opset=opset, newest_opset=opset, features=target.features - features_after(opset)
            )
        if self.runtime is None:
            return target
        runtime = runtime_named(self.runtime)
        return replace(
            target,
            features=target.features & runtime.features,
            capabilities=target.capabilities - runtime.lacks,
        )

    @property
    def runtime_generates(self) -> bool:
        return self.runtime is not None and runtime_named(self.runtime).generates

    @property
    def ranks(self) -> int:
        return self.mesh().size(*AXES)

    def mesh(self, rank: int = 0) -> Mesh:
        return Mesh(self.pp, self.ring, self.ulysses, self.patch, self.tp, rank, self.stage_layers)
