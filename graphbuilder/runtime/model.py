"""`gb.load` and the model that it returns."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self, Unpack, overload

from numpy.typing import ArrayLike

from graphbuilder.core.errors import InputError, OptionError
from graphbuilder.core.weights import Floats
from graphbuilder.folder.access import unchanged
from graphbuilder.folder.reading import read_side_files
from graphbuilder.kernels.library import Kernels
from graphbuilder.runtime.answer import Answer, Completion, Generation
from graphbuilder.runtime.conversation import Chat
from graphbuilder.runtime.encoder_rows import EncoderRows
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.execution.huge_pages import on_huge_pages
from graphbuilder.runtime.generation import generate
from graphbuilder.runtime.inputs import TokenIds, token_rows
from graphbuilder.runtime.prompts import TEMPLATE_OPTIONS, encode_prompt, is_conversation
from graphbuilder.runtime.ranks.communicator import DEFAULT_TIMEOUT
from graphbuilder.runtime.ranks.joining import join_world
from graphbuilder.runtime.retrieval import Retriever
from graphbuilder.runtime.state import State
from graphbuilder.runtime.text.chat import Messages
from graphbuilder.runtime.text.tokenizer import Decoder, Tokenizer, tokenizer_from
from graphbuilder.runtime.token_rows import TokenRows
from graphbuilder.runtime.vector_rows import VectorRows


def load(
    path: str | PathLike[str],
    *,
    device: str = "cpu",
    threads: int | None = None,
    comm: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    check_finite: bool = True,
    kernels: Kernels = "auto",
) -> "Model":
    """Opens a build folder. Whatever then happens to the folder, the model stays as it was loaded.

    `threads` is per rank. With `comm`, an mpi4py communicator, this process runs one rank; without it, all.
    A rank waits at most `timeout` seconds for another. `check_finite` makes NaN or infinity an error.
    `kernels` is "native" for ours, "stock" for onnxruntime's, or "auto" for ours wherever they can run.
    """
    folder = Path(path)
    manifest, world = join_world(folder, comm, timeout)
    try:
        weight_bytes = manifest.ranks[0].weight_bytes if device == "cpu" else 0
        with unchanged(folder, manifest), on_huge_pages(weight_bytes):
            engine = Engine(
                folder,
                manifest,
                world,
                device=device,
                threads=threads,
                kernels=kernels,
                check_finite=check_finite,
            )
            side_files = read_side_files(folder, manifest)
        model = Model(engine, side_files)
    except BaseException:
        world.close()
        raise
    if comm is None:
        # A state may outlive its model, and still needs the ranks' threads.
        weakref.finalize(model._engine, world.close)
    return model


class Model:
    """Use it from one thread at a time. Under MPI, every rank makes the same calls and gets the results."""

    def __init__(self, engine: Engine, side_files: Mapping[str, bytes]) -> None:
        self._engine, self._side_files = engine, side_files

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
    def kernels(self) -> str:
        """Whose kernels run the model: "native" for ours, or "stock" for onnxruntime's."""
        return self._engine.kernels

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

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """It has `encode(text)` and `decode(ids)`."""
        if not self.is_encoder:
            self._require_language_model()
        return tokenizer_from(self._side_files)

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: str | Messages, *, chat: bool = True, **options: Unpack[Generation]
    ) -> str: ...

    @overload
    def generate(
        self, prompt: Sequence[str | Messages], *, chat: bool = True, **options: Unpack[Generation]
    ) -> list[str]: ...

    def generate(self, prompt: Any, *, chat: bool = True, **options: Unpack[Generation]) -> str | list[str]:
        """The text that follows a prompt or a conversation, or each of a list.

        `chat` applies the chat template.
        """
        is_batch = isinstance(prompt, list | tuple) and not is_conversation(prompt)
        answers = self._finished(self._answers_to(prompt if is_batch else [prompt], chat, options), options)
        texts = [answer.new_text() for answer in answers]
        return texts if is_batch else texts[0]

    def complete(
        self, prompt: str | Messages, *, chat: bool = True, **options: Unpack[Generation]
    ) -> Completion:
        """`generate`'s text, with its tokens, its log-probabilities and the reason that it ended."""
        return self._finished(self._answers_to([prompt], chat, options), options)[0].completion()

    def stream(
        self, prompt: str | Messages, *, chat: bool = True, **options: Unpack[Generation]
    ) -> Iterator[str]:
        """`generate`'s text, piece by piece as it is made."""
        (answer,) = self._answers_to([prompt], chat, options)
        return filter(None, (answer.new_text() for _ in self._steps([answer], options)))

    def chat(self, **options: Unpack[Generation]) -> Chat:
        """A conversation that keeps its cache. The options, such as `system`, hold for every turn."""
        self._require_language_model()
        return Chat(self._engine, self.tokenizer, options)

    def generate_tokens(self, input_ids: TokenIds, **options: Unpack[Generation]) -> list[list[int]]:
        """The token ids that follow each row, without the stop token. Only `stop` needs a tokenizer."""
        if given := [name for name in TEMPLATE_OPTIONS if options.get(name) is not None]:
            raise OptionError(f"{given[0]} is for the chat template, which token ids do not go through")
        return [answer.tokens for answer in self._finished(self._answers(input_ids, options), options)]

    def _generate(self, rows: TokenIds, options: Generation) -> Iterator[None]:
        """`generate_tokens`, a step at a time."""
        return self._steps(self._answers(rows, options), options)

    def _answers_to(self, given: Sequence[str | Messages], chat: bool, options: Generation) -> list[Answer]:
        self._require_language_model()
        prompts = [encode_prompt(self.tokenizer, prompt, chat, options) for prompt in given]
        return self._answers(
            [p.tokens for p in prompts], options, [p.decoder(self.tokenizer) for p in prompts]
        )

    def _answers(
        self, input_ids: TokenIds, options: Generation, decoders: Sequence[Decoder | None] = ()
    ) -> list[Answer]:
        self._require_language_model()
        manifest = self._engine.manifest
        rows = token_rows(input_ids, manifest.signature.vocab_size or 0)
        decoders = decoders or [self.tokenizer.decoder(row) if options.get("stop") else None for row in rows]
        longest = max(map(len, rows))
        return [
            Answer(manifest, row, options, decoders[i], row=i, longest=longest) for i, row in enumerate(rows)
        ]

    def _steps(self, answers: Sequence[Answer], options: Generation) -> Iterator[None]:
        return generate(TokenRows(self._engine), answers, lookup=options.get("lookup", False))

    def _finished(self, answers: list[Answer], options: Generation) -> list[Answer]:
        for _ in self._steps(answers, options):
            pass
        return answers

    def _require_language_model(self) -> None:
        if self.is_encoder:
            raise InputError("this build is an encoder: it can embed and rerank texts, but not generate them")
        if not self.is_decoder:
            raise InputError("this build is a layer, not a language model: it takes tensors, not a prompt")

    @cached_property
    def _retriever(self) -> Retriever:
        return Retriever(self._engine, self._side_files)
