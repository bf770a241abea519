"""Models that users write with the layers. The built-in ones are made from these too."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from os import PathLike
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from graphbuilder.checkpoint.opening import locate
from graphbuilder.core.dims import Dim
from graphbuilder.core.dtypes import as_dtype
from graphbuilder.core.signature import Port, Role, Signature, Task
from graphbuilder.core.source import Origin
from graphbuilder.core.weights import Weight, Weights
from graphbuilder.layers import Context, Tokens
from graphbuilder.models.definition import Definition, ModelInputs
from graphbuilder.models.text import with_text
from graphbuilder.reference.users import UsersReference
from graphbuilder.specs.layers import DEFAULT_MAX_LENGTH
from graphbuilder.tracing.mistakes import explaining_mistakes, users_line
from graphbuilder.tracing.tensor import Tensor
from graphbuilder.util.errors import Error, GraphError, SourceError


class Function:
    """A model of your own from named arrays to named arrays, to pass to `build`.

    `inputs` gives each one's dtype and shape, as in `{"x": ("float32", ["batch", "seq", 64])}`.
    `forward(weights, **inputs)` is traced once for each rank, with whole inputs, and returns whole outputs by
    name. The `reference` gives the same for `verify`. It is a function of NumPy arrays, or a torch module.

    `LanguageModel` and `Block` are the functions of a sequence, whose inputs the builder declares and splits.
    """

    def __init__(
        self,
        forward: Callable[..., Mapping[str, Tensor]],
        inputs: Mapping[str, tuple[DTypeLike, Sequence[Dim]]],
        weights: Mapping[str, ArrayLike | Weight],
        *,
        reference: Callable[..., Mapping[str, ArrayLike]] | None = None,
    ) -> None:
        self._forward, self._inputs, self._weights, self._reference = forward, inputs, weights, reference

    def define(self, max_length: int | None = None) -> Definition:
        return Definition(
            "function",
            lambda weights, inputs: _traced(self._forward, weights, **inputs),
            Weights.of(self._weights),
            Signature.of_function(max_length or DEFAULT_MAX_LENGTH),
            _origin(self._forward, self._reference),
            inputs={name: _port(name, declared) for name, declared in self._inputs.items()},
            oracle=self._reference,
        )


@dataclass(frozen=True)
class LanguageModel(Function):
    """A model of your own from token ids to logits, to pass to `build`.

    `forward(weights, ids, tokens)` is traced once for each rank, with that rank's tokens. `tokenizer` is a
    checkpoint's folder or Hugging Face id, whose tokenizer, chat template and stop tokens the build takes.
    The `reference`, for `verify`, is a torch module, or a function from one sequence's ids to its logits.
    """

    forward: Callable[[Weights, Tensor, Tokens], Tensor]
    vocab_size: int
    weights: Mapping[str, ArrayLike | Weight]
    _: KW_ONLY
    max_length: int = DEFAULT_MAX_LENGTH
    tokenizer: str | PathLike[str] | None = None
    stop_tokens: Sequence[int] | None = None
    reference: Callable[..., ArrayLike] | None = None

    def define(self, max_length: int | None = None) -> Definition:
        def forward(weights: Weights, inputs: ModelInputs) -> dict[Role, Tensor]:
            return {Role.LOGITS: _traced(self.forward, weights, inputs.x, inputs.tokens)}

        if not all(isinstance(token, int) for token in self.stop_tokens or ()):
            raise SourceError(f"stop_tokens must be a list of token ids, not {self.stop_tokens!r:.60}")
        model = Definition(
            "language model",
            forward,
            Weights.of(self.weights),
            Signature(
                task=Task.GENERATE,
                vocab_size=self.vocab_size,
                causal=True,
                max_length=max_length or self.max_length,
            ),
            _origin(self.forward, self.reference),
            None if self.reference is None else UsersReference(self.reference),
        )
        model = (
            model
            if self.tokenizer is None
            else with_text(model, [locate(self.tokenizer).with_text(generates=True)])
        )
        return model if self.stop_tokens is None else replace(model, stop_tokens=tuple(self.stop_tokens))


@dataclass(frozen=True)
class Block(Function):
    """A model of your own from [batch, seq, hidden_size] to the same shape, to pass to `build`.

    `forward(weights, x, tokens, context)` is traced once for each rank, with that rank's tokens. A `causal`
    one keeps KV caches of up to `max_length` tokens between steps. `reference(x)`, or `reference(x,
    context)`, gives one sequence's result, for `verify(..., source=block)`.
    """

    forward: Callable[[Weights, Tensor, Tokens, Context | None], Tensor]
    hidden_size: int
    weights: Mapping[str, ArrayLike | Weight]
    context_size: int | None = None
    causal: bool = False
    max_length: int = DEFAULT_MAX_LENGTH
    reference: Callable[..., ArrayLike] | None = None

    def define(self, max_length: int | None = None) -> Definition:
        def forward(weights: Weights, inputs: ModelInputs) -> dict[Role, Tensor]:
            return {
                Role.OUTPUT_VECTORS: _traced(self.forward, weights, inputs.x, inputs.tokens, inputs.context)
            }

        signature = Signature(
            task=Task.TENSORS,
            width=self.hidden_size,
            context_size=self.context_size,
            causal=self.causal,
            max_length=max_length or self.max_length,
            any_length=not self.causal,
        )
        reference = None if self.reference is None else UsersReference(self.reference)
        return Definition(
            "block",
            forward,
            Weights.of(self.weights),
            signature,
            _origin(self.forward, self.reference),
            reference,
        )


def with_reference(
    source: Definition | None, signature: Signature, function: Callable[..., ArrayLike]
) -> Definition:
    """The source with a user's reference in place of its own. With no source, it is only that reference."""
    blank = Definition(
        "reference", lambda *_: {}, Weights({}), signature, _origin(function), can_be_traced=False
    )
    if signature.task == Task.FUNCTION:
        return replace(source or blank, oracle=function)
    return replace(source or blank, reference=UsersReference(function))


def _port(name: str, declared: tuple[DTypeLike, Sequence[Dim]]) -> Port:
    match declared:
        case (dtype, [*shape]):
            return Port(name=name, dtype=as_dtype(dtype).name, shape=shape)
    raise SourceError(f"the input '{name}' needs a dtype and a shape, as in ('float32', ['batch', 4])")


def _origin(forward: object, reference: object = None) -> Origin:
    if not (callable(forward) and (reference is None or callable(reference))):
        raise SourceError("a model's forward and its reference must be functions")
    return Origin(
        kind="python", location=getattr(forward, "__name__", "forward"), has_reference=reference is not None
    )


def _traced(forward: Callable[..., Any], /, *arguments: Any, **inputs: Tensor) -> Any:
    """Calls a user's forward function.

    An error there notes the user's line, which the command line prints.
    """
    try:
        return explaining_mistakes(forward)(*arguments, **inputs)
    except Error as error:
        error.add_note(f"at {users_line(error)}")
        raise
    except (ArithmeticError, LookupError, NameError) as error:
        raise GraphError(f"{users_line(error)}: {type(error).__name__}: {error}") from error
