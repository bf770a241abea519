"""What the layers compute that mix tokens through a state of a fixed size, in place of a KV cache."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from graphbuilder.specs.layers import MAX_WIDTH, HeadCount, Positive, Width, check_matrix
from graphbuilder.util.records import Record

# How many tokens a short convolution spans.
KernelSize = Annotated[int, Field(ge=2, le=64)]


class ShortConvSpec(Record):
    """LFM2's mixer: out(c * conv(b * x)), with b, c and x projected from the input."""

    kind: Literal["short_conv"] = "short_conv"
    hidden_size: Width
    kernel: KernelSize = 3
    bias: bool = False


class LinearAttentionSpec(Record):
    """Linear attention after a short convolution. Each of `heads` has a state [key_dim, value_dim].

    The `rule` is Gated DeltaNet's, as in Qwen3.5, or Mamba-2's, whose C, B and x are the queries, keys and
    values. A query and a key serve `heads / key_heads` heads.
    """

    kind: Literal["linear_attention"] = "linear_attention"
    rule: Literal["gated_delta", "mamba2"] = "gated_delta"
    hidden_size: Width
    heads: HeadCount
    key_heads: HeadCount = Field(default_factory=lambda fields: fields.get("heads", 1))
    key_dim: Width
    value_dim: Width
    kernel: KernelSize = 4
    conv_bias: bool = False
    # On the projections.
    bias: bool = False
    eps: Positive = 1e-6
    # The function of the output's gate.
    gate: Literal["silu", "sigmoid"] = "silu"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.heads % self.key_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of key_heads ({self.key_heads})")
        if (widest := self.heads * max(self.key_dim, self.value_dim)) > MAX_WIDTH:
            raise ValueError(f"heads x their size is past the limit of {MAX_WIDTH}")
        check_matrix(widest, self.hidden_size)
        return self
