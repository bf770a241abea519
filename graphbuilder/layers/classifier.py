"""The head of a classifier of texts or of tokens."""

from graphbuilder import ops
from graphbuilder.core.weights import Weights
from graphbuilder.layers.dense import Linear, Norm
from graphbuilder.layers.tokens import Tokens
from graphbuilder.ops.arithmetic import ACTIVATIONS
from graphbuilder.specs.models import ClassifierSpec
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor


def classify(
    spec: ClassifierSpec, labels: int, weights: Weights, states: Tensor, ids: Tensor, tokens: Tokens
) -> Tensor:
    """The logits [batch, labels], or those of each of this rank's tokens."""
    hidden, x = int(states.shape[2]), states if spec.over == "each" else _pooled(spec, states, ids, tokens)
    if spec.activation:
        x = Linear(weights.scope("pooler"), hidden, hidden, bias=spec.pooler_bias, purpose="classifier")(x)
        x = ops.tanh(x) if spec.activation == "tanh" else ACTIVATIONS[spec.activation](x)
    if spec.norm:
        x = Norm(spec.norm, weights.scope("pooler_norm"), hidden)(x)
    logits = Linear(weights.scope("classifier"), hidden, labels, bias=spec.bias, purpose="classifier")(x)
    return logits if spec.over == "each" else ops.reshape(logits, (tokens.batch, labels))


def _pooled(spec: ClassifierSpec, states: Tensor, ids: Tensor, tokens: Tokens) -> Tensor:
    """[batch, 1, hidden], on every rank."""
    if spec.over == "first":
        return tokens.select(states, ops.expand(ops.constant([[0]]), (tokens.batch, 1)))
    with current_graph().mixing_tokens():
        places = ops.arange(tokens.seq)
        real = places < tokens.end
        if spec.over == "mean":
            kept = ops.where(ops.unsqueeze(real, 2), ops.cast(tokens.join(states), "float32"), 0)
            shares = ops.cast(real, "float32") / ops.cast(tokens.end, "float32")
            return ops.cast(ops.matmul(ops.unsqueeze(shares, 1), kept), states.dtype)
        if spec.skipped_token is None:
            return tokens.select(states, tokens.end - 1)
        counts = tokens.join(ops.cast(ids != spec.skipped_token, "float32"))
        return tokens.select(states, ops.argmax(ops.where(real, counts * ops.cast(places, "float32"), 0)))
