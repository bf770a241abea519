"""Generation from prompts with pictures, whose vectors another of the build's graphs makes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.core.signature import PIXELS, Role
from graphbuilder.core.weights import Floats
from graphbuilder.runtime.engine.runner import Chunk, ModelRunner
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.runtime.engine.sequence import GenerationSequence
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.execution.step import Inputs
from graphbuilder.runtime.inputs.image_prompts import encode_with_images
from graphbuilder.runtime.inputs.images import normalized
from graphbuilder.runtime.tasks.function import checked_inputs, run_step
from graphbuilder.runtime.tasks.generate import GenerationTask
from graphbuilder.runtime.tasks.images import in_batches
from graphbuilder.specs.images import ImageInput
from graphbuilder.text.chat import Messages
from graphbuilder.text.prompts import Prompt, Tile, is_conversation
from graphbuilder.text.tokenizer import checked_prompt

# The tower's results are kept for later questions on the same pictures, up to so much memory.
_KEPT_BYTES = 1 << 28


class ImageSequence(GenerationSequence):
    """A sequence with pictures. All that a step needs of them follows from the prompt alone."""

    def __init__(self, images: ImageInput, manifest: Any, prompt: Prompt, *arguments: Any) -> None:
        super().__init__(manifest, prompt, *arguments)
        self.tiles, self.salt, self._is_two_way = prompt.tiles, prompt.cache_salt, images.is_two_way
        self._ids = np.array(prompt.tokens)
        # The last token's offsets hold for the answer too.
        self.rotary_offsets = np.zeros((len(prompt.tokens) + 1, 3), np.int64)
        self.lookahead = np.zeros(len(prompt.tokens) + 1, np.int64)
        for tile in prompt.tiles:
            own, places = slice(tile.tokens.start, tile.tokens.stop), np.arange(len(tile.tokens))
            self._ids[own], self.lookahead[own] = -1, places[::-1]
            rows, columns = (side // images.stride for side in tile.pixels.shape[:2])
            self.rotary_offsets[own] += (
                np.stack([0 * places, *np.divmod(places, columns)], 1) - places[:, None]
            )
            self.rotary_offsets[own.stop :] += max(rows, columns) - len(places)

    @property
    def input_ids(self) -> list[int]:
        if self.computed > len(self._ids):
            return self.tokens
        return [*self._ids.tolist(), *self.tokens[len(self._ids) :]]

    def whole_chunk(self, count: int) -> int:
        """Tokens that see each other both ways must share a step."""
        last = min(self.computed + count - 1, len(self._ids))
        return count + int(self.lookahead[last]) if self._is_two_way else count

    def tiles_within(self, positions: range) -> list[Tile]:
        return [
            tile
            for tile in self.tiles
            if max(tile.tokens.start, positions.start) < min(tile.tokens.stop, positions.stop)
        ]


class VisionLanguageTask(GenerationTask):
    """Generation in which the tower runs on the tiles that a step reaches, and no sooner.

    The sequences that are answering then never wait for more than a step's share of a picture.
    """

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        assert executor.signature.images is not None
        self._images = executor.signature.images
        # By a client's salt and a tile's digest, the least recently used first.
        self._vectors: dict[bytes, Floats] = {}
        # The tiles that the current step reaches, by the same keys.
        self._reached: dict[bytes, Tile] = {}

    def encode(self, prompt: str | Messages, params: SamplingParams, *, chat: bool = True) -> Prompt:
        if not (
            chat is True and self.tokenizer.template and (isinstance(prompt, str) or is_conversation(prompt))
        ):
            return super().encode(prompt, params, chat=chat)
        messages = (
            [{"role": "user", "content": checked_prompt(prompt)}] if isinstance(prompt, str) else prompt
        )
        longest = self.executor.signature.max_length
        return encode_with_images(self.tokenizer, self._images, messages, params.for_template, longest)

    def sequence(
        self, prompt: Prompt, params: SamplingParams, index: int = 0, *, with_text: bool = True
    ) -> GenerationSequence:
        if not prompt.tiles:
            return super().sequence(prompt, params, index, with_text=with_text)
        parts = self._text_parts(prompt, params, with_text)
        return ImageSequence(self._images, self.executor.manifest, prompt, params, index, *parts)

    def split(
        self, runner: ModelRunner, batch: Mapping[GenerationSequence, int]
    ) -> Iterator[dict[GenerationSequence, int]]:
        self._reached = {
            sequence.salt + tile.digest: tile
            for sequence, count in batch.items()
            if isinstance(sequence, ImageSequence)
            for tile in sequence.tiles_within(range(sequence.computed, sequence.computed + count))
        }
        return super().split(runner, batch)

    def _other_inputs(self, chunk: Chunk, places: Mapping[GenerationSequence, int]) -> Inputs:
        sequences = [each for each in places if isinstance(each, ImageSequence)]
        if not sequences:
            return {}
        shape = len(chunk.rows), chunk.width
        vectors = np.zeros((*shape, self.executor.signature.embedding_size or 0), np.float32)
        offsets, lookahead = np.zeros((*shape, 3), np.int64), np.zeros(shape, np.int64)
        for sequence in sequences:
            row, first = places[sequence], sequence.computed
            positions = np.arange(first, first + chunk.counts[row])
            offsets[row, : len(positions)] = sequence.rotary_offsets.take(positions, 0, mode="clip")
            lookahead[row, : len(positions)] = sequence.lookahead.take(positions, mode="clip")
            for tile in sequence.tiles_within(range(first, first + len(positions))):
                own = positions[(positions >= tile.tokens.start) & (positions < tile.tokens.stop)]
                vectors[row, own - first] = self._vectors_of(sequence.salt + tile.digest)[
                    own - tile.tokens.start
                ]
        return {Role.EMBEDDINGS: vectors, Role.ROTARY_OFFSETS: offsets, Role.LOOKAHEAD: lookahead}

    def _vectors_of(self, key: bytes) -> NDArray[Any]:
        if key not in self._vectors:
            self._run_tower(self._reached[key].pixels.shape)
        self._vectors[key] = self._vectors.pop(key)
        return self._vectors[key]

    def _run_tower(self, shape: tuple[int, ...]) -> None:
        """Makes the vectors of all of this step's tiles of one shape that lack them."""
        tower, output = self.executor.source_of(Role.EMBEDDINGS)
        assert self._images.preprocessing is not None
        spare = sum(vectors.nbytes for vectors in self._vectors.values()) - _KEPT_BYTES
        for key in [key for key in self._vectors if key not in self._reached]:
            spare -= self._vectors.pop(key).nbytes if spare > 0 else 0
        lacking = {
            key: tile.pixels
            for key, tile in self._reached.items()
            if key not in self._vectors and tile.pixels.shape == shape
        }
        for keys in in_batches(lacking):
            pixels = normalized([lacking[key] for key in keys], self._images.preprocessing)
            # A NaN is left to fail the one sequence that has it.
            results = run_step(tower, checked_inputs(tower.graph.inputs, {PIXELS: pixels})).output(output)
            self._vectors |= {key: vectors.copy() for key, vectors in zip(keys, results, strict=True)}
