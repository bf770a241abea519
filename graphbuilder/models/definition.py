"""A model, as the builder and the verifier see it.

A forward function, weights, a signature and perhaps a reference.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from graphbuilder.core.dtypes import DType
from graphbuilder.core.signature import MAIN_GRAPH, Port, Signature, Wire
from graphbuilder.core.source import Origin, Penalties
from graphbuilder.core.weights import Weight, Weights
from graphbuilder.layers import Context, Tokens
from graphbuilder.reference.interface import Reference
from graphbuilder.specs.layers import Precision
from graphbuilder.tracing.model_scope import MaskMod, ScoreMod
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import OptionError
from graphbuilder.util.records import Record


@dataclass(frozen=True)
class ModelInputs:
    """The inputs of a model of sequences. `x` is this rank's share of the token ids or vectors.

    The signature says which of the others there are.
    """

    x: Tensor
    tokens: Tokens
    context: Context | None = None
    mask: Tensor | None = None
    head_mask: Tensor | None = None
    # An encoder's, for this rank's tokens.
    positions: Tensor | None = None
    token_types: Tensor | None = None
    # A decoder's, for this rank's tokens.
    embeddings: Tensor | None = None


class TaskSettings(Record):
    """What a checkpoint's decoder is built to take and give. By default, its files tell its `task`."""

    error_type = OptionError

    task: Literal["generate", "embed"] | None = None
    inputs_embeds: bool = False
    hidden_states: bool = False
    # It leaves out any tower.
    text_only: bool = False

    @staticmethod
    def of(signature: Signature) -> "TaskSettings":
        """Reads the input and output settings from a build's signature."""
        return TaskSettings(
            task=signature.task.value if signature.takes_tokens else None,
            inputs_embeds=bool(signature.embedding_size),
            hidden_states=bool(signature.state_size),
            text_only=signature.images is None,
        )


@dataclass(frozen=True)
class Definition:
    """`forward` is traced once for each rank, and gives the model's outputs by role.

    It takes `ModelInputs`, unless it is a function. That takes its `inputs`, and gives its outputs, by name.
    """

    name: str
    forward: Callable[[Weights, Any], Mapping[Any, Tensor]]
    weights: Weights
    signature: Signature
    origin: Origin
    reference: Reference | None = None
    # What the manifest keeps of a built-in model, by key.
    specs: Mapping[str, Record] = field(default_factory=dict)
    # The tokenizer's and the chat template's files, by name.
    text_files: Mapping[str, bytes] = field(default_factory=dict)
    # Those of an embedder's Dense modules.
    dense_weights: Mapping[str, Weight] = field(default_factory=dict)
    # The keys of the checkpoint's configs that other runtimes read, such as pad_token_id and id2label.
    runtime_config: Mapping[str, Any] = field(default_factory=dict)
    # The image processor's settings by their files' names, for other runtimes.
    processor_files: Mapping[str, Any] = field(default_factory=dict)
    may_overflow_fp16: bool = False
    # Its source is quantized throughout, so a matrix that cannot keep its codes gets 8 bits, and not floats.
    is_quantized: bool = False
    # The 16-bit type in which its checkpoint says that it was saved.
    saved_as: DType | None = None
    stop_tokens: tuple[int, ...] = ()
    penalties: Penalties = field(default_factory=Penalties)
    # What was merged into the source, left out of it, or not applied.
    notes: tuple[str, ...] = ()
    # For every self-attention layer.
    score_mod: ScoreMod | None = None
    mask_mod: MaskMod | None = None
    # A function's.
    inputs: Mapping[str, Port] = field(default_factory=dict)
    # A function's reference, which takes its inputs by name.
    oracle: Callable[..., Any] | None = None
    # The precision of a model that cannot be built in another.
    dtype: Precision | None = None
    # The graphs that run before this one, by name, and how they feed it.
    upstream: Mapping[str, "Definition"] = field(default_factory=dict)
    wires: tuple[Wire, ...] = ()
    # False for a reference that stands alone.
    can_be_traced: bool = True

    @property
    def graphs(self) -> dict[str, "Definition"]:
        """Each of the model's graphs by name, in the order in which they run."""
        return {**self.upstream, MAIN_GRAPH: self}
