"""`gb.load` and the model that it returns."""

import weakref
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack, overload

from numpy.typing import ArrayLike

from graphbuilder.core.errors import InputError, OptionError
from graphbuilder.core.specs import DecoderSpec
from graphbuilder.runtime.communicator import DEFAULT_TIMEOUT
from graphbuilder.runtime.engine import Engine, join_world
from graphbuilder.runtime.generation import generate
from graphbuilder.runtime.inputs import Rows
from graphbuilder.runtime.sampling import Sampler
from graphbuilder.runtime.states import DecoderState, LayerState
from graphbuilder.runtime.tokenizer import Tokenizer, load_tokenizer


class Generation(TypedDict, total=False):
    """Greedy unless `temperature`, `top_k` or `top_p` is given. `stop_tokens` replace the checkpoint's."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop_tokens: Collection[int] | None


def load(
    path: str | PathLike[str],
    *,
    device: str = "cpu",
    threads: int | None = None,
    comm: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    check_finite: bool = True,
) -> "Model":
    """Opens a build folder.

    `threads` is per rank. With `comm`, an mpi4py communicator, this process runs one rank; without it, all.
    A rank waits at most `timeout` seconds for another. `check_finite` makes NaN or infinity an error.
    """
    manifest, world = join_world(Path(path), comm, timeout)
    try:
        model = Model(
            Engine(Path(path), manifest, world, device=device, threads=threads, check_finite=check_finite)
        )
    except BaseException:
        world.close()
        raise
    if comm is None:
        # A state may outlive its model, and still needs the ranks' threads.
        weakref.finalize(model._engine, world.close)
    return model


class Model:
    """Use it from one thread at a time. Under MPI, every rank makes the same calls and gets the results."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.unload()
        self._engine.world.close()

    @property
    def is_decoder(self) -> bool:
        """It takes tokens and gives logits. Other builds take and give vectors."""
        return self._engine.manifest.decoder is not None

    @property
    def bytes_sent(self) -> dict[int, int]:
        """By each rank of this process, since it was loaded."""
        return {program.rank: program.bytes_sent for program in self._engine.programs}

    def start(self, *, context: ArrayLike | None = None, context_lengths: ArrayLike | None = None) -> Any:
        """An empty cache, whose `feed` takes token ids for a decoder and floats for a layer."""
        spec = self._engine.manifest.spec
        if not isinstance(spec, DecoderSpec):
            return LayerState(self._engine, spec, context, context_lengths)
        if context is not None or context_lengths is not None:
            raise InputError("a decoder takes no context")
        return DecoderState(self._engine, spec)

    @overload
    def generate(self, prompt: str, *, chat: bool = True, **options: Unpack[Generation]) -> str: ...  # type: ignore[overload-overlap]

    @overload
    def generate(
        self, prompt: Sequence[str], *, chat: bool = True, **options: Unpack[Generation]
    ) -> list[str]: ...

    def generate(
        self, prompt: str | Sequence[str], *, chat: bool = True, **options: Unpack[Generation]
    ) -> str | list[str]:
        """The text that follows a prompt, or each of a list of them. `chat` applies the chat template."""
        prompts = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
        rows = self.generate_tokens([self._encode(text, chat) for text in prompts], **options)
        texts = [self._tokenizer.decode(row) for row in rows]
        return texts[0] if isinstance(prompt, str) else texts

    def stream(self, prompt: str, *, chat: bool = True, **options: Unpack[Generation]) -> Iterator[str]:
        """`generate`'s text, piece by piece as it is made."""
        steps, decoder = self._generate([self._encode(prompt, chat)], options), self._tokenizer.decoder()

        def pieces() -> Iterator[str]:
            for step in steps:
                yield decoder.push(step[0])
            yield decoder.flush()

        return filter(None, pieces())

    def generate_tokens(self, input_ids: Rows, **options: Unpack[Generation]) -> list[list[int]]:
        """The token ids that follow each row, without the stop token. It needs no tokenizer."""
        steps = list(self._generate(input_ids, options))
        return [[step[row] for step in steps if row in step] for row in range(len(input_ids))]

    def _generate(self, rows: Rows, options: Generation) -> Iterator[dict[int, int]]:
        if unknown := options.keys() - Generation.__annotations__.keys():
            raise OptionError(f"generation has no option '{min(unknown)}'")
        sampler = Sampler(
            options.get("temperature"), options.get("top_k"), options.get("top_p"), options.get("seed")
        )
        stop = options.get("stop_tokens")
        stop = self._engine.manifest.stop_tokens if stop is None else stop
        if isinstance(stop, str) or not isinstance(stop, Collection):
            raise OptionError(f"stop_tokens must be a list of token ids, not {stop!r}")
        return generate(self._engine, self._decoder, rows, sampler, options.get("max_new_tokens"), set(stop))

    def _encode(self, prompt: object, chat: bool) -> list[int]:
        if not isinstance(prompt, str):
            raise InputError(
                f"a prompt is text, not {type(prompt).__name__}; generate_tokens takes token ids"
            )
        return self._tokenizer.encode(prompt, chat=chat)

    @property
    def _decoder(self) -> DecoderSpec:
        if (spec := self._engine.manifest.decoder) is None:
            raise InputError("this build is a layer, not a language model: it takes tensors, not a prompt")
        return spec

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        _ = self._decoder
        return load_tokenizer(self._engine.folder)
