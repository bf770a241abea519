"""`gb.load` and the model that it returns."""

import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack, overload

from numpy.typing import ArrayLike

from graphbuilder.core.errors import InputError, OptionError
from graphbuilder.core.source import read_text_files
from graphbuilder.core.weights import Floats
from graphbuilder.folder.access import unchanged
from graphbuilder.runtime.encoder_rows import EncoderRows
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.execution.huge_pages import on_huge_pages
from graphbuilder.runtime.generation import generate
from graphbuilder.runtime.inputs import TokenIds
from graphbuilder.runtime.ranks.communicator import DEFAULT_TIMEOUT
from graphbuilder.runtime.ranks.joining import join_world
from graphbuilder.runtime.retrieval import Retriever
from graphbuilder.runtime.state import State
from graphbuilder.runtime.text.sampling import Sampler
from graphbuilder.runtime.text.tokenizer import Tokenizer, tokenizer_from
from graphbuilder.runtime.token_rows import TokenRows
from graphbuilder.runtime.vector_rows import VectorRows


class Generation(TypedDict, total=False):
    """Greedy unless `temperature`, `top_k` or `top_p` is given. `stop_tokens` replace the checkpoint's."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop_tokens: Collection[int] | None
    lookup: bool


def load(
    path: str | PathLike[str],
    *,
    device: str = "cpu",
    threads: int | None = None,
    comm: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    check_finite: bool = True,
) -> "Model":
    """Opens a build folder. Whatever then happens to the folder, the model stays as it was loaded.

    `threads` is per rank. With `comm`, an mpi4py communicator, this process runs one rank; without it, all.
    A rank waits at most `timeout` seconds for another. `check_finite` makes NaN or infinity an error.
    """
    folder = Path(path)
    manifest, world = join_world(folder, comm, timeout)
    try:
        weight_bytes = manifest.ranks[0].weight_bytes if device == "cpu" else 0
        with unchanged(folder, manifest), on_huge_pages(weight_bytes):
            engine = Engine(
                folder, manifest, world, device=device, threads=threads, check_finite=check_finite
            )
            text_files = {
                name: content for name, content in read_text_files(folder).items() if name in manifest.files
            }
        model = Model(engine, text_files)
    except BaseException:
        world.close()
        raise
    if comm is None:
        # A state may outlive its model, and still needs the ranks' threads.
        weakref.finalize(model._engine, world.close)
    return model


class Model:
    """Use it from one thread at a time. Under MPI, every rank makes the same calls and gets the results."""

    def __init__(self, engine: Engine, text_files: Mapping[str, bytes]) -> None:
        self._engine, self._text_files = engine, text_files

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.unload()
        self._engine.world.close()

    @property
    def is_decoder(self) -> bool:
        """It takes tokens and gives logits. An encoder gives vectors, and a layer takes them too."""
        return self._engine.manifest.signature.vocab_size is not None

    @property
    def is_encoder(self) -> bool:
        """It can `embed`, and with a classifier, `rerank`."""
        return self._engine.manifest.signature.encoding is not None

    @property
    def bytes_sent(self) -> dict[int, int]:
        """By each rank of this process, since it was loaded."""
        return {program.rank: program.bytes_sent for program in self._engine.programs}

    def start(self, *, context: ArrayLike | None = None, context_lengths: ArrayLike | None = None) -> State:
        """An empty cache, whose `feed` takes token ids for a language model and vectors for a layer."""
        if self._engine.manifest.signature.input_vocabulary is None:
            return State(VectorRows(self._engine, context, context_lengths))
        if context is not None or context_lengths is not None:
            raise InputError(f"{'a decoder' if self.is_decoder else 'an encoder'} takes no context")
        return State(TokenRows(self._engine) if self.is_decoder else EncoderRows(self._engine))

    def embed(self, texts: Sequence[str]) -> Floats:
        """[texts, width], pooled, normalised and cut to length as the checkpoint says."""
        return self._retriever.embed(texts)[0]

    def rerank(self, query: str, texts: Sequence[str]) -> Floats:
        """[texts]: a cross-encoder's logit for each. A higher one answers the query better."""
        return self._retriever.rerank(query, texts)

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

    def generate_tokens(self, input_ids: TokenIds, **options: Unpack[Generation]) -> list[list[int]]:
        """The token ids that follow each row, without the stop token. It needs no tokenizer."""
        steps = list(self._generate(input_ids, options))
        return [[step[row] for step in steps if row in step] for row in range(len(input_ids))]

    def _generate(self, rows: TokenIds, options: Generation) -> Iterator[dict[int, int]]:
        if unknown := options.keys() - Generation.__annotations__.keys():
            raise OptionError(f"generation has no option '{min(unknown)}'")
        sampler = Sampler(
            options.get("temperature"), options.get("top_k"), options.get("top_p"), options.get("seed")
        )
        stop = options.get("stop_tokens")
        stop = self._engine.manifest.stop_tokens if stop is None else stop
        if (
            not isinstance(stop, Collection)
            or isinstance(stop, str | bytes)
            or not all(isinstance(token, Integral) and not isinstance(token, bool) for token in stop)
        ):
            raise OptionError(f"stop_tokens must be a list of token ids, not {stop!r:.60}")
        self._require_language_model()
        return generate(
            self._engine,
            rows,
            sampler,
            options.get("max_new_tokens"),
            set(stop),
            lookup=options.get("lookup", False),
        )

    def _encode(self, prompt: object, chat: bool) -> list[int]:
        if not isinstance(prompt, str):
            raise InputError(
                f"a prompt is text, not {type(prompt).__name__}; generate_tokens takes token ids"
            )
        return self._tokenizer.encode(prompt, chat=chat)

    def _require_language_model(self) -> None:
        if self.is_encoder:
            raise InputError("this build is an encoder: it can embed and rerank texts, but not generate them")
        if not self.is_decoder:
            raise InputError("this build is a layer, not a language model: it takes tensors, not a prompt")

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        self._require_language_model()
        return tokenizer_from(self._text_files)

    @cached_property
    def _retriever(self) -> Retriever:
        return Retriever(self._engine, self._text_files)
