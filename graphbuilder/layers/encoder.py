"""The forward function of the built-in encoders."""

import numpy as np

from graphbuilder import ops
from graphbuilder.core.weights import Weights
from graphbuilder.layers.decoder import MakeAttention
from graphbuilder.layers.dense import MLP, Linear, Norm
from graphbuilder.layers.stages import pipeline
from graphbuilder.layers.tokens import Tokens
from graphbuilder.layers.vocabulary import Embedding
from graphbuilder.specs.models import EncoderSpec
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor


class Encoder:
    """An embedding and a block for each layer. It gives the hidden states of this rank's tokens."""

    def __init__(self, spec: EncoderSpec, attention: MakeAttention, weights: Weights, tokens: Tokens) -> None:
        self._spec, self._attention, self._weights, self._tokens = spec, attention, weights, tokens

    def of_tokens(self, ids: Tensor, positions: Tensor, token_types: Tensor) -> Tensor:
        spec, weights, hidden = self._spec, self._weights, self._spec.hidden_size

        def embed(ids: Tensor) -> Tensor:
            assert spec.encoding is not None
            x = Embedding(weights.scope("embed_tokens"), spec.encoding.vocab_size, hidden)(ids)
            if spec.learned_types:
                table = weights.take("embed_types.weight", (spec.encoding.token_types, hidden), "positions")
                x = x + ops.embedding(token_types, table)
            return self._with_positions(x, positions)

        layers = len(spec.layers)
        return pipeline(
            ids, self._tokens, self._layer, layers=layers, hidden_size=hidden, embed=embed, head=self._head
        )

    def of_spectrogram(self, features: Tensor) -> Tensor:
        """Every rank has all of `features` [batch, mel_bins, frames]. Two frames make a token."""
        spec, tokens = self._spec, self._tokens

        def convolved(name: str, x: Tensor, stride: int) -> Tensor:
            """A matmul of each frame and its two neighbours, since a Conv would need cuDNN on CUDA."""
            frames, width = int(x.shape[1]), int(x.shape[2])
            places = ops.constant(np.arange(0, frames, stride)[:, None] + np.arange(3))
            windows = ops.transpose(ops.gather(ops.pad(x, 1, frames + 2, before=1), places, 1), (0, 1, 3, 2))
            linear = Linear(
                self._weights.scope(name), 3 * width, spec.hidden_size, bias=True, purpose="convolution"
            )
            return ops.gelu(linear(ops.reshape(windows, (*windows.shape[:2], 3 * width))))

        def embed(positions: Tensor) -> Tensor:
            x = ops.transpose(ops.cast(features, current_graph().dtype), (0, 2, 1))
            x = convolved("conv2", convolved("conv1", x, 1), 2)
            return self._with_positions(tokens.split(x), positions)

        layers, hidden = len(spec.layers), spec.hidden_size
        return pipeline(
            tokens.positions(),
            tokens,
            self._layer,
            layers=layers,
            hidden_size=hidden,
            embed=embed,
            head=self._head,
        )

    def _with_positions(self, x: Tensor, positions: Tensor) -> Tensor:
        spec = self._spec
        if spec.learned_positions:
            shape = spec.learned_positions, spec.hidden_size
            x = x + ops.embedding(positions, self._weights.take("embed_positions.weight", shape, "positions"))
        x = self._norm("embedding_norm", x) if spec.embedding_norm else x
        current_graph().probe(x, "embedding")
        return x

    def _layer(self, index: int, x: Tensor) -> Tensor:
        spec, scope = self._spec, f"layers.{index}."
        attention = self._attention(spec.layers[index], self._weights.scope(f"{scope}self_attn"))
        mlp = MLP(spec.mlp, self._weights.scope(f"{scope}mlp"))
        if not spec.pre_norm:
            x = self._norm(f"{scope}post_attention_layernorm", x + attention(x, self._tokens))
            return self._norm(f"{scope}post_mlp_layernorm", x + mlp(x))
        is_normed = index == 0 and spec.embedding_norm
        x = x + attention(x if is_normed else self._norm(f"{scope}input_layernorm", x), self._tokens)
        return x + mlp(self._norm(f"{scope}post_attention_layernorm", x))

    def _head(self, x: Tensor) -> Tensor:
        return self._norm("norm", x) if self._spec.pre_norm else x

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return Norm(self._spec.norm, self._weights.scope(name), self._spec.hidden_size)(x)
