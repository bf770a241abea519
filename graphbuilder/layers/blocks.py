"""A decoder's blocks. Each joins a mixer, such as attention, a feed-forward and norms to the residual."""

from collections.abc import Callable
from dataclasses import dataclass

from graphbuilder import ops
from graphbuilder.core.dtypes import DType
from graphbuilder.core.weights import Weights
from graphbuilder.layers.dense import Norm
from graphbuilder.layers.streams import Streams
from graphbuilder.specs.models import DecoderSpec
from graphbuilder.tracing.tensor import Tensor

Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Block:
    """What all blocks have. The `mixer` is the only part that reads other tokens.

    The `residual` stream may be wider than the `dtype` that the parts compute in. `kept` drops the tokens
    that nothing after the mixer needs.
    """

    spec: DecoderSpec
    weights: Weights
    mixer: Layer
    feed_forward: Layer
    kept: Layer
    dtype: DType
    residual: DType
    cross_attention: Layer | None = None

    def __call__(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def input_norm(self, name: str, x: Tensor) -> Tensor:
        return ops.cast(self._norm(name, x), self.dtype)

    def output_norm(self, name: str, y: Tensor) -> Tensor:
        return self._norm(name, ops.cast(y, self.residual))

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y * self.spec.residual_scale

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return Norm(self.spec.norm, self.weights.scope(name), self.spec.hidden_size)(x)


class PreNormBlock(Block):
    """A norm before each part, as in Llama."""

    def __call__(self, x: Tensor) -> Tensor:
        x = self.add(x, self.mixer(self.input_norm("input_layernorm", x)))
        if self.cross_attention:
            x = self.add(x, self.cross_attention(self.input_norm("cross_attention_norm", x)))
        x = self.kept(x)
        return self.add(x, self.feed_forward(self.input_norm("post_attention_layernorm", x)))


class SandwichBlock(Block):
    """A norm before each part and one after it, as in Gemma 2."""

    def __call__(self, x: Tensor) -> Tensor:
        mixed = self.mixer(self.input_norm("input_layernorm", x))
        x = self.kept(self.add(x, self.output_norm("attention_output_norm", mixed)))
        y = self.feed_forward(self.input_norm("post_attention_layernorm", x))
        return self.add(x, self.output_norm("mlp_output_norm", y))


class OutputNormBlock(Block):
    """A norm only after each part, as in OLMo 2."""

    def __call__(self, x: Tensor) -> Tensor:
        mixed = self.mixer(ops.cast(x, self.dtype))
        x = self.kept(self.add(x, self.output_norm("attention_output_norm", mixed)))
        return self.add(x, self.output_norm("mlp_output_norm", self.feed_forward(ops.cast(x, self.dtype))))


class ParallelBlock(Block):
    """Both parts read the block's input, through one norm or one each, as in Falcon."""

    def __call__(self, x: Tensor) -> Tensor:
        second_norm = "input_layernorm" if self.spec.parallel == "one norm" else "post_attention_layernorm"
        mixed = self.kept(self.add(x, self.mixer(self.input_norm("input_layernorm", x))))
        return self.add(mixed, self.feed_forward(self.input_norm(second_norm, self.kept(x))))


class StreamsBlock(Block):
    """Each part reads several streams and adds to them, as in Qwen4."""

    def __call__(self, x: Tensor) -> Tensor:
        streams = Streams(self.spec, self.weights.scope("attn_hyper_connection"), x)
        x = self.kept(streams.added(self.mixer(streams.read())))
        streams = Streams(self.spec, self.weights.scope("mlp_hyper_connection"), x)
        return streams.added(self.feed_forward(streams.read()))


def block_type(spec: DecoderSpec) -> type[Block]:
    if spec.streams:
        return StreamsBlock
    if spec.parallel:
        return ParallelBlock
    if spec.output_norms:
        return SandwichBlock if spec.input_norms else OutputNormBlock
    return PreNormBlock
