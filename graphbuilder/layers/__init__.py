"""Layers, each written once. They take their share of the work from the current graph's mesh."""

from graphbuilder.core.sharding import HeadPlan
from graphbuilder.core.weights import Weight, Weights
from graphbuilder.layers.attention import Attention
from graphbuilder.layers.attention_core import Context, attend
from graphbuilder.layers.choice import choose_keys
from graphbuilder.layers.dense import MLP, Linear, Norm
from graphbuilder.layers.recurrent import LinearAttention, ShortConv
from graphbuilder.layers.stages import pipeline
from graphbuilder.layers.tokens import Tokens
from graphbuilder.layers.vocabulary import Embedding, Head
from graphbuilder.ops.choice import Index
from graphbuilder.tracing.mistakes import explaining_mistakes

__all__ = [
    "MLP",
    "Attention",
    "Context",
    "Embedding",
    "Head",
    "HeadPlan",
    "Index",
    "Linear",
    "LinearAttention",
    "Norm",
    "ShortConv",
    "Tokens",
    "Weight",
    "Weights",
    "attend",
    "choose_keys",
    "pipeline",
]


globals().update({name: explaining_mistakes(globals()[name]) for name in __all__ if name != "Weight"})
