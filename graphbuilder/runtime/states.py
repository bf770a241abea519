"""What `model.start()` returns: a batch of sequences in progress."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphbuilder.core.dtypes import PRECISIONS
from graphbuilder.core.errors import InputError, NumericError
from graphbuilder.core.specs import AttentionSpec, BlockSpec, DecoderSpec
from graphbuilder.core.weights import Floats
from graphbuilder.runtime import inputs
from graphbuilder.runtime.devices import Buffer
from graphbuilder.runtime.engine import Engine
from graphbuilder.runtime.stepper import Arrays, Lengths, Stepper


class _State:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stepper: Stepper | None = None
        self._context_length = 0

    @property
    def lengths(self) -> list[int]:
        """How many tokens each row has in the cache."""
        return list(self._stepper.past) if self._stepper and any(self._stepper.past) else []

    def _stepper_for(self, batch: int) -> Stepper:
        """The batch is fixed once something is cached."""
        if self._stepper is None or (len(self._stepper.past) != batch and not self.lengths):
            self._stepper = Stepper(self._engine, batch, self._context_length)
        if len(self._stepper.past) != batch:
            raise InputError(f"this state has {len(self._stepper.past)} rows, and was given {batch}")
        return self._stepper

    def _check(self, values: NDArray[Any]) -> None:
        if (
            self._engine.check_finite
            and values.size
            and not (values.min() > -math.inf and values.max() < math.inf)
        ):
            raise not_finite(self._engine)


def not_finite(engine: Engine) -> NumericError:
    half = engine.manifest.options.dtype == "fp16"
    hint = "its activations may overflow fp16, so try --dtype bf16 or fp32" if half else "run `verify` on it"
    return NumericError(f"the model produced NaN or infinity; {hint}")


class DecoderState(_State):
    """A decoder's KV cache."""

    def __init__(self, engine: Engine, spec: DecoderSpec) -> None:
        super().__init__(engine)
        self._vocab_size = spec.vocab_size
        self._last: Floats = np.zeros((0, spec.vocab_size), np.float32)

    def feed(self, input_ids: inputs.Rows, *, all_positions: bool = False) -> Floats:
        """The logits [batch, vocab] at each row's last token. Rows may differ in length.

        An empty row stands still and repeats its logits. With `all_positions` they are
        [batch, longest row, vocab], with zeros past each row's end.
        """
        rows = inputs.token_rows(input_ids, self._vocab_size)
        if self._stepper and not all_positions and all(len(row) == 1 for row in rows):
            logits = self._stepper.advance([row[0] for row in rows])
            if logits is not None:
                self._last = logits
                self._check(logits)
                return logits.copy()
        ids, lengths = inputs.padded(rows)
        stepper, batch = self._stepper_for(len(ids)), len(ids)
        every = np.zeros((*ids.shape, self._vocab_size) if all_positions else (0, 0, 0), np.float32)
        with stepper.feeding(lengths):
            # A copy, since it may be the buffer that the step is about to overwrite.
            self._last = (
                self._last.copy()
                if any(stepper.past) and len(self._last)
                else np.zeros((batch, self._vocab_size), np.float32)
            )
            for columns, counts in stepper.chunks(lengths):
                logits = decoder_step(stepper, ids[:, columns], counts, all_positions)["logits"].read()
                for row, count in enumerate(counts):
                    if count:
                        self._last[row] = logits[row, min(count, logits.shape[1]) - 1]
                    if all_positions:
                        every[row, columns][:count] = logits[row, :count]
            self._check(every if all_positions else self._last)
        return every if all_positions else self._last.copy()


def decoder_step(
    stepper: Stepper, ids: NDArray[np.int64], lengths: Lengths, every: bool
) -> dict[str, Buffer]:
    """A growing-cache build gives logits at every position, whatever is asked."""
    arrays: Arrays = {"input_ids": ids}
    if stepper.engine.manifest.options.cache == "static":
        last = np.array([[max(length - 1, 0)] for length in lengths], np.int64)
        arrays["logit_positions"] = np.minimum(np.arange(ids.shape[1]), last) if every else last
    return stepper.step(arrays, lengths, ids.shape[1])


class LayerState(_State):
    """The caches of an attention layer or a Block: of its own tokens if it is causal, and of its context."""

    def __init__(
        self,
        engine: Engine,
        spec: AttentionSpec | BlockSpec,
        context: ArrayLike | None,
        lengths: ArrayLike | None,
    ) -> None:
        super().__init__(engine)
        self._spec, self._dtype = spec, PRECISIONS[engine.manifest.options.dtype]
        self._context: Arrays = {}
        if spec.context_size:
            if context is None:
                raise InputError("cross attention needs a context: start(context=...)")
            states, counts = inputs.sequences("context", context, lengths, spec.context_size, self._dtype)
            self._context = {"context": states.copy(), "context_lengths": counts}
            self._context_length = states.shape[1]
        elif context is not None or lengths is not None:
            raise InputError("this model takes no context; a spec with context_size does")

    def feed(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        head_mask: ArrayLike | None = None,
    ) -> Floats | tuple[Floats, Floats]:
        """x [batch, seq, hidden] to the same shape, with zeros past each row's length.

        `mask` broadcasts to [batch, heads, seq, keys], where a causal layer's keys are the longest row's
        cached tokens and then `seq`. With `probabilities` in the spec, they come second, in that shape.
        """
        spec = self._spec
        x, given = inputs.sequences("x", x, lengths, spec.hidden_size, self._dtype)
        (batch, seq, _), counts = x.shape, given.tolist()
        if self._context and batch != len(self._context["context"]):
            raise InputError(f"x has {batch} rows, and the context has {len(self._context['context'])}")
        stepper = self._stepper_for(batch)
        keys = self._context_length or max(stepper.past) + seq
        scores_shape = (batch, spec.heads if isinstance(spec, AttentionSpec) else 0, seq, keys)
        masks = self._masks(mask, head_mask, scores_shape)
        wanted = isinstance(spec, AttentionSpec) and spec.probabilities
        y = np.zeros(x.shape, np.float32)
        probabilities = np.zeros(scores_shape if wanted else (batch, 0, 0, 0), np.float32)

        with stepper.feeding(counts):
            for columns, real in stepper.chunks(counts) if spec.causal else [(slice(0, seq), counts)]:
                width = columns.stop - columns.start
                seen = max(stepper.past) + width if spec.causal else keys
                arrays = {"x": x[:, columns], **self._context, **masks}
                if "mask" in masks:
                    arrays["mask"] = masks["mask"][:, :, columns, :seen]
                outputs = stepper.step(arrays, real, width)
                if self._context:
                    self._context["context"] = self._context["context"][:, :0]
                output = outputs["y"].read()
                scores = outputs["probabilities"].read() if wanted else None
                for row, count in enumerate(real):
                    self._check(output[row, :count])
                    y[row, columns][:count] = output[row, :count]
                    if scores is not None:
                        probabilities[row, :, columns][:, :count, :seen] = scores[row, :, :count, :seen]
        return (y, probabilities) if wanted else y

    def _masks(self, mask: ArrayLike | None, head_mask: ArrayLike | None, shape: tuple[int, ...]) -> Arrays:
        spec, arrays = self._spec, {}
        if isinstance(spec, AttentionSpec) and spec.mask:
            arrays["mask"] = inputs.attention_mask(
                True if mask is None else mask, shape, boolean=spec.mask == "boolean"
            )
        if isinstance(spec, AttentionSpec) and spec.head_mask:
            given = np.ones(spec.heads) if head_mask is None else head_mask
            factors = inputs.array_of("head_mask", given, "fiub", "an array of numbers")
            if factors.size != spec.heads:
                raise InputError(
                    f"head_mask must have {spec.heads} numbers, not the shape {list(factors.shape)}"
                )
            arrays["head_mask"] = inputs.finite("head_mask", factors.reshape(-1), self._dtype)
        for name, value in (("mask", mask), ("head_mask", head_mask)):
            if value is not None and name not in arrays:
                raise InputError(
                    f"this model takes no {name}; set `{name} = true` in its spec and build again"
                )
        return arrays
