"""An image encoder's embeddings and labels for pictures."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from graphbuilder.core.signature import IMAGE_EMBEDDING, PIXELS, POOLED, Role
from graphbuilder.core.weights import Floats
from graphbuilder.runtime.engine.runner import ModelRunner
from graphbuilder.runtime.engine.sequence import Output, Sequence
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.inputs.images import Picture, Pixels, normalized, open_picture, tiles_of
from graphbuilder.runtime.tasks.function import run_function
from graphbuilder.text.prompts import Prompt
from graphbuilder.util.errors import InputError

_PIXELS_AT_ONCE = 1 << 19
K = TypeVar("K")


class PictureSequence(Sequence):
    """A picture whose result is the graph's `output` for it. It counts as one token."""

    def __init__(self, pixels: Pixels, output: str, index: int) -> None:
        super().__init__(Prompt([0]), index)
        self.pixels, self.output_name = pixels, output


class ImageTask:
    """Turns pictures into sequences, and runs them for an engine."""

    def __init__(self, executor: Executor) -> None:
        images = executor.signature.images
        if images is None or executor.signature.takes_tokens:
            raise InputError("this build is no image encoder")
        if images.preprocessing is None:
            raise InputError(
                "this model's checkpoint had no preprocessor_config.json; use model.run on pixels"
            )
        self.executor, self.labels, self._preprocessing = executor, images.labels, images.preprocessing

    def sequences(self, pictures: Iterable[Picture], *, classifies: bool = False) -> list[PictureSequence]:
        """The sequences that give each picture's embedding, or if it `classifies`, its logits."""
        wanted = (Role.LOGITS.value,) if classifies else (IMAGE_EMBEDDING, POOLED)
        if (output := next((name for name in wanted if name in self.executor.graph.outputs), None)) is None:
            raise InputError(f"this model has no output {wanted[-1]}; use model.run")
        pixels = (tiles_of(open_picture(picture), self._preprocessing)[-1][0] for picture in pictures)
        return [PictureSequence(each, output, index) for index, each in enumerate(pixels)]

    def split(
        self, runner: ModelRunner, batch: Mapping[PictureSequence, int]
    ) -> Iterator[dict[PictureSequence, int]]:
        return (dict.fromkeys(group, 1) for group in in_batches({each: each.pixels for each in batch}))

    def run(self, runner: ModelRunner, group: Mapping[PictureSequence, int]) -> list[Output]:
        pixels = normalized([each.pixels for each in group], self._preprocessing)
        results: Mapping[str, Floats] = run_function(self.executor, {PIXELS: pixels})
        return [each.output(results[each.output_name][row]) for row, each in enumerate(group)]


def in_batches(tiles: Mapping[K, Pixels]) -> Iterator[list[K]]:
    """The keys of tiles that have one shape, and are few enough to go through a tower together."""
    by_shape: dict[tuple[int, ...], list[K]] = defaultdict(list)
    for key, pixels in tiles.items():
        by_shape[pixels.shape].append(key)
    for (height, width, _), keys in by_shape.items():
        most = max(_PIXELS_AT_ONCE // (height * width), 1)
        yield from (keys[first : first + most] for first in range(0, len(keys), most))
