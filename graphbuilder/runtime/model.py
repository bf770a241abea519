"""`gb.load` and the model that it returns."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self, Unpack, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from graphbuilder.core.signature import Task
from graphbuilder.core.weights import Floats
from graphbuilder.kernels.library import Kernels
from graphbuilder.runtime.chat import Chat
from graphbuilder.runtime.engine.engine import Engine
from graphbuilder.runtime.engine.sampling_params import GenerationOptions, SamplingParams
from graphbuilder.runtime.engine.scheduler import SHARED_TOKENS, SchedulerConfig
from graphbuilder.runtime.engine.sequence import Completion, GenerationSequence
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.inputs.arrays import TokenIds, token_rows
from graphbuilder.runtime.inputs.audio import Audio, samples_of
from graphbuilder.runtime.inputs.images import Picture
from graphbuilder.runtime.inputs.token_inputs import TokenInputs
from graphbuilder.runtime.ranks.communicator import DEFAULT_TIMEOUT
from graphbuilder.runtime.state import FEEDERS, State
from graphbuilder.runtime.tasks.conditioned import generation_task
from graphbuilder.runtime.tasks.embed import EmbeddingTask, Tag
from graphbuilder.runtime.tasks.function import Arrays
from graphbuilder.runtime.tasks.generate import GenerationTask
from graphbuilder.runtime.tasks.images import ImageTask
from graphbuilder.runtime.tasks.transcribe import WINDOWS_AT_ONCE, steering_for, transcript, transcription
from graphbuilder.runtime.tasks.whole import make_context, run_graph
from graphbuilder.text.chat import Messages
from graphbuilder.text.prompts import Prompt, is_conversation
from graphbuilder.text.tokenizer import Tokenizer, tokenizer_from
from graphbuilder.util.errors import InputError, OptionError

_BATCH_PREFIXES = 8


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
    options = {"threads": threads, "kernels": kernels, "check_finite": check_finite}
    return Model(Executor.open(Path(path), device=device, comm=comm, timeout=timeout, **options))


class Model:
    """A loaded build. Threads that share it take turns. Under MPI, every rank makes the same calls."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._task = executor, executor.signature.task

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._executor.close()

    @property
    def is_decoder(self) -> bool:
        """True if the model takes tokens and gives logits. An encoder and a layer give vectors."""
        return self._task == Task.GENERATE

    @property
    def is_encoder(self) -> bool:
        """True if the model can `embed`, and with a classifier, `rerank`."""
        return self._task == Task.EMBED

    @property
    def is_tagger(self) -> bool:
        """True if the model classifies tokens, and so can `tag`."""
        encoding = self._executor.signature.encoding
        return encoding is not None and encoding.classifier.over == "each"

    @property
    def is_image_encoder(self) -> bool:
        """True if the model can `embed` pictures, and with a classifier, `classify` them."""
        return self._task == Task.FUNCTION and self._executor.signature.images is not None

    @property
    def labels(self) -> Sequence[str]:
        """The names of an image classifier's logits. Any other model has none."""
        return images.labels if (images := self._executor.signature.images) else ()

    @property
    def kernels(self) -> str:
        """Whose kernels run the model: "native" for ours, or "stock" for onnxruntime's."""
        return self._executor.kernels

    @property
    def bytes_sent(self) -> dict[int, int]:
        """The bytes that each rank of this process has sent since it was loaded."""
        return {program.rank: program.bytes_sent for program in self._executor.programs}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, which has `encode(text)` and `decode(ids)`."""
        return tokenizer_from(self._executor.side_files) if self.is_encoder else self._generation.tokenizer

    def start(self, *, context: ArrayLike | None = None, context_lengths: ArrayLike | None = None) -> State:
        """An empty cache, whose `feed` takes token ids for a language model and vectors for a layer."""
        if self._task == Task.FUNCTION:
            raise InputError("this build is a function, which keeps no state; use model.run")
        return State(FEEDERS[self._task](self._executor, context, context_lengths))

    def run(self, inputs: Mapping[str, ArrayLike], *, all_positions: bool = False) -> Arrays:
        """The model's whole outputs by name, for whole inputs by name, on any mesh.

        A model of sequences takes the arguments of `start` and `feed`, as arrays whose rows have `lengths`.
        An encoder-decoder takes `input_ids` or `input_features`, and `decoder_input_ids`.
        """
        with self._executor.turn:
            return run_graph(self._executor, inputs, all_positions)

    def encode(self, inputs: Mapping[str, ArrayLike]) -> Floats:
        """An encoder-decoder's states [batch, tokens, hidden], for `start(context=...)`.

        It takes `input_features`, or `input_ids` with any `lengths`.
        """
        with self._executor.turn:
            return make_context(self._executor, inputs)

    def embed(
        self,
        texts: Sequence[str] | Sequence[Picture],
        *,
        dimensions: int | None = None,
        token_inputs: TokenInputs = None,
    ) -> Floats:
        """The embeddings [texts, width], pooled, normalised and cut to length as the checkpoint says.

        `dimensions` keeps only the first so many, for a model that was trained for that. An image encoder
        takes pictures instead: paths, bytes or PIL images.
        """
        if self.is_image_encoder:
            if dimensions or token_inputs:
                raise OptionError("an image encoder takes no dimensions or token inputs")
            return self._of_pictures(texts, classifies=False)
        task = self._embedding
        embeddings = Engine(task).results(task.texts(cast(Sequence[str], texts), token_inputs))
        return task.shortened(np.array(embeddings, np.float32).reshape(-1, task.width), dimensions)

    def classify(self, pictures: Sequence[Picture]) -> list[dict[str, float]]:
        """An image classifier's probability of each label, for each picture, the likeliest first."""
        labels, results = self.labels, []
        for logits in self._of_pictures(pictures, classifies=True):
            odds = np.exp(logits.astype(np.float64) - logits.max())
            # Two labels may have one name.
            results.append(shares := dict[str, float]())
            for place in np.argsort(-odds, kind="stable"):
                shares[labels[place]] = shares.get(labels[place], 0) + float(odds[place] / odds.sum())
        return results

    def _of_pictures(self, pictures: Sequence[Picture], *, classifies: bool) -> Floats:
        if not isinstance(pictures, list | tuple) or not pictures:
            raise InputError("an image encoder takes a list of one or more pictures")
        task = ImageTask(self._executor)
        return np.array(Engine(task).results(task.sequences(pictures, classifies=classifies)), np.float32)

    def rerank(self, query: str, texts: Sequence[str], *, token_inputs: TokenInputs = None) -> Floats:
        """A cross-encoder's logit for each text. A higher one answers the query better."""
        task = self._embedding
        results = Engine(task).results(task.pairs(query, texts, token_inputs))
        return np.array([logits[0, 0] for logits in results], np.float32)

    def tag(self, texts: Sequence[str], *, token_inputs: TokenInputs = None) -> list[list[Tag]]:
        """A token classifier's `label`, `score`, `start` and `end` for each token of each text."""
        return self._embedding.tags(texts, token_inputs)

    def transcribe(self, audio: Audio, *, language: str | None = None, task: str | None = None) -> str:
        """The speech in an audio file, in its bytes, or in float samples of one channel at 16 kHz.

        `language` is a code such as "de", and is detected by default. The `task` "translate" gives English.
        """
        manifest = self._executor.manifest
        steering, tokenizer = steering_for(manifest, language, task), self.tokenizer
        engine = Engine(self._generation, SchedulerConfig(max_sequences=WINDOWS_AT_ONCE))
        return transcript(
            manifest, tokenizer, engine.results(transcription(manifest, samples_of(audio), steering))
        )

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: str | Messages, *, chat: bool = True, **options: Unpack[GenerationOptions]
    ) -> str: ...

    @overload
    def generate(
        self, prompt: Sequence[str | Messages], *, chat: bool = True, **options: Unpack[GenerationOptions]
    ) -> list[str]: ...

    def generate(
        self, prompt: Any, *, chat: bool = True, **options: Unpack[GenerationOptions]
    ) -> str | list[str]:
        """The text that follows a prompt or a conversation, or each of a list.

        `chat` applies the chat template. A vision-language model takes a picture as a part of a message:
        {"type": "image", "image": a path, bytes or a PIL image}.
        """
        is_batch = isinstance(prompt, list | tuple) and not is_conversation(prompt)
        texts = [
            each.text
            for each in self._complete(self._sequences(prompt if is_batch else [prompt], chat, options))
        ]
        return texts if is_batch else texts[0]

    def complete(
        self, prompt: str | Messages, *, chat: bool = True, **options: Unpack[GenerationOptions]
    ) -> Completion:
        """`generate`'s text, with its parts, its tokens, their log-probabilities and why it ended."""
        return self._complete(self._sequences([prompt], chat, options))[0]

    def stream(
        self, prompt: str | Messages, *, chat: bool = True, **options: Unpack[GenerationOptions]
    ) -> Iterator[str]:
        """`generate`'s text, piece by piece as it is made."""
        outputs = Engine(self._generation).run(self._sequences([prompt], chat, options))
        return (output.text for output in outputs if output.text)

    def chat(self, **options: Unpack[GenerationOptions]) -> Chat:
        """A conversation that keeps its cache. The options, such as `system`, hold for every turn."""
        if self._executor.signature.is_conditioned:
            raise InputError(
                "a model whose prompt becomes its context holds no conversation; use generate or transcribe"
            )
        return Chat(self._generation, options)

    def generate_tokens(self, input_ids: TokenIds, **options: Unpack[GenerationOptions]) -> list[list[int]]:
        """The token ids that follow each row, without the stop token. Only `stop` needs a tokenizer."""
        task, params = self._generation, SamplingParams.of(options)
        if given := params.for_template:
            raise OptionError(f"{min(given)} is for the chat template, which token ids do not go through")
        rows = token_rows(input_ids, self._executor.signature.input_vocabulary)
        sequences = task.sequences(list(map(Prompt, rows)), params, with_text=bool(params.stop))
        return [completion.tokens for completion in self._complete(sequences)]

    def _sequences(
        self, prompts: Sequence[str | Messages], chat: bool, options: GenerationOptions
    ) -> list[GenerationSequence]:
        task, params = self._generation, SamplingParams.of(options)
        if not prompts:
            raise InputError("there is no prompt: the list is empty")
        return task.sequences([task.encode(prompt, params, chat=chat) for prompt in prompts], params)

    def _complete(self, sequences: Sequence[GenerationSequence]) -> list[Completion]:
        # Keeping prefixes takes memory, so it is done only for prompts that share one.
        starts = [
            each.block_hashes.up_to(SHARED_TOKENS) for each in sequences if len(each.tokens) > SHARED_TOKENS
        ]
        config = SchedulerConfig(prefixes=_BATCH_PREFIXES * (len(set(starts)) < len(starts)))
        return Engine(self._generation, config).results(sequences)

    @cached_property
    def _generation(self) -> GenerationTask:
        return generation_task(self._executor)

    @cached_property
    def _embedding(self) -> EmbeddingTask:
        return EmbeddingTask(self._executor)
