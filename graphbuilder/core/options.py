"""The options of a build."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from graphbuilder.core.errors import OptionError
from graphbuilder.core.records import Record
from graphbuilder.core.sharding import AXES, Mesh, consecutive, split_evenly
from graphbuilder.core.specs import Length, Precision

MAX_RANKS = 1 << 12
Quantization = Literal["int8", "int4"]
RankCount = Annotated[int, Field(ge=1, le=MAX_RANKS)]


def _default_dtype(fields: dict[str, Any]) -> Precision:
    return "fp16" if fields.get("target") == "cuda" else "fp32"


class Options(Record):
    """`pp` counts the pipeline's stages, and `stage_layers` may say how many layers each holds."""

    error_type = OptionError

    target: Literal["cpu", "cuda", "portable"] = "cpu"
    dtype: Precision = Field(default_factory=_default_dtype)
    quantize: Quantization | None = None
    cache: Literal["static", "growing"] = "static"
    max_length: Length | None = None
    tp: RankCount = 1
    pp: RankCount = 1
    stage_layers: tuple[Annotated[int, Field(ge=0)], ...] | None = None
    ulysses: RankCount = 1
    ring: RankCount = 1
    patch: RankCount = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dtype == "bf16" and self.target == "cpu":
            raise ValueError("onnxruntime has no bf16 kernels for the CPU; use --target cuda or --dtype fp32")
        if self.patch > 1 and self.ulysses * self.ring > 1:
            raise ValueError("--patch cannot be combined with --ulysses or --ring")
        if self.ring > 1 and self.cache == "growing":
            raise ValueError("--ring splits the cache by token, so it needs --cache static")
        if self.ranks > MAX_RANKS:
            raise ValueError(f"{self.ranks} ranks are past the limit of {MAX_RANKS}")
        return self

    @property
    def ranks(self) -> int:
        return self.mesh().size(*AXES)

    def mesh(self, rank: int = 0) -> Mesh:
        return Mesh(self.pp, self.ring, self.ulysses, self.patch, self.tp, rank)

    def stages(self, layers: int) -> list[range]:
        """The layers of each stage."""
        if self.stage_layers is None:
            if self.pp > layers:
                raise OptionError(f"--pp {self.pp} is more than the model's {layers} layers")
            return split_evenly(layers, self.pp)
        if sum(self.stage_layers) != layers:
            raise OptionError(f"--pp lists {sum(self.stage_layers)} layers, but the model has {layers}")
        if 0 in self.stage_layers[1:-1]:
            raise OptionError("only the first and last stages of --pp may hold no layer")
        return consecutive(self.stage_layers)
