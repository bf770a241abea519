"""Gemma 4's embeddings by layer: a small vector for each token and layer, which gates a last part of it."""

import math

from graphbuilder import ops
from graphbuilder.core.weights import Weights
from graphbuilder.layers.blocks import Block
from graphbuilder.layers.dense import Linear, Norm
from graphbuilder.layers.vocabulary import Embedding
from graphbuilder.ops.arithmetic import ACTIVATIONS
from graphbuilder.specs.models import DecoderSpec
from graphbuilder.tracing.tensor import Tensor


def layer_embeddings(spec: DecoderSpec, weights: Weights, ids: Tensor, vectors: Tensor) -> Tensor:
    """Every layer's, end to end, from a table and from the tokens' own `vectors`."""
    size = spec.layer_embedding_size
    assert size is not None
    width, hidden = len(spec.layers) * size, spec.hidden_size
    looked_up = Embedding(weights.scope("embed_tokens_per_layer"), spec.vocab_size, width)(ids)
    projected = Linear(weights.scope("per_layer_model_projection"), hidden, width)(vectors * hidden**-0.5)
    norm = Norm(spec.norm, weights.scope("per_layer_projection_norm"), size)
    normed = ops.reshape(norm(ops.reshape(projected, (*ids.shape, -1, size))), projected.shape)
    return (normed + looked_up * math.sqrt(size)) * math.sqrt(0.5)


def with_layer_embedding(block: Block, x: Tensor, embedding: Tensor) -> Tensor:
    hidden, size, scope = block.spec.hidden_size, int(embedding.shape[2]), block.weights.scope
    gate = Linear(scope("per_layer_input_gate"), hidden, size)(ops.cast(x, block.dtype))
    y = Linear(scope("per_layer_projection"), size, hidden)(
        ACTIVATIONS[block.spec.mlp.activation](gate) * embedding
    )
    return x + block.output_norm("post_per_layer_input_norm", y)
