"""Drives anyone's decoder that has the ecosystem's input names."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphbuilder.checkpoint.documents import read_document
from graphbuilder.core.dtypes import PRECISIONS
from graphbuilder.core.errors import Error, InputError
from graphbuilder.core.specs import DecoderSpec
from graphbuilder.runtime.protos import all_nodes, dtype_of, read_model, shape_of
from graphbuilder.runtime.sessions import Settings, open_session, summary
from graphbuilder.verification.subjects import CannotRunError, Piece, Row, Seed, by_token

_PAST = re.compile(r"past_key_values\.(\d+)\.(key|value)")
_KNOWN = ("input_ids", "attention_mask", "position_ids", "use_cache_branch")
_QUANTIZED_OPS = {
    "MatMulNBits",
    "DequantizeLinear",
    "MatMulInteger",
    "DynamicQuantizeMatMul",
    "QLinearMatMul",
}


class ForeignGraph:
    """`spec`, if there is a source, fills in sizes that the graph leaves open."""

    def __init__(self, path: Path, spec: DecoderSpec | None) -> None:
        self.path, self.model = path, read_model(path)
        graph = self.model.graph
        constants = {tensor.name for tensor in graph.initializer}
        inputs = {value.name: value for value in graph.input if value.name not in constants}
        outputs = {value.name: value for value in graph.output}
        self.dtypes = {name: dtype_of(value) for name, value in inputs.items()}
        self.pasts = {name: match for name in inputs if (match := _PAST.fullmatch(name))}
        strange = [name for name in inputs if name not in (*_KNOWN, *self.pasts) or self.dtypes[name] is None]
        if strange or "input_ids" not in inputs:
            raise InputError(
                f"cannot drive {path}: it does not understand the inputs {', '.join(strange or inputs)}. "
                f"A decoder takes {', '.join(_KNOWN[:3])} and past_key_values.N.key|value"
            )
        self.presents = {name: name.replace("past_key_values", "present") for name in self.pasts}
        if missing := [name for name in ("logits", *self.presents.values()) if name not in outputs]:
            raise InputError(f"cannot drive {path}: it has no output '{missing[0]}'")

        self.heads = {name: self._heads(name, shape_of(inputs[name]), spec) for name in self.pasts}
        width = (None, *shape_of(outputs["logits"]))[-1]
        self.vocab_size = width if isinstance(width, int) else spec.vocab_size if spec else 100
        self.quantized = any(node.op_type in _QUANTIZED_OPS for node in all_nodes(graph.node))
        kinds = {*self.dtypes.values(), dtype_of(outputs["logits"])}
        self.precision = next((name for name in ("bf16", "fp16") if PRECISIONS[name] in kinds), "fp32")
        self.session: Any = None

    def open(self, settings: Settings) -> None:
        self.session = open_session(self.model, self.path, settings)

    def _heads(self, name: str, shape: tuple[int | str, ...], spec: DecoderSpec | None) -> tuple[int, int]:
        if len(shape) == 4:
            usual = (spec.layers[0].kv_heads, spec.layers[0].head_dim) if spec else self._stated_heads()
            heads, size = (
                dim if isinstance(dim, int) else known for dim, known in zip(shape[1::2], usual, strict=True)
            )
            if heads and size:
                return heads, size
        raise InputError(
            f"cannot drive {self.path}: the heads of '{name}' {list(shape)} are unknown; try --source"
        )

    def _stated_heads(self) -> tuple[int, int]:
        """onnxruntime-genai leaves the head size out of the graph, and gives it in a file beside it."""
        try:
            decoder = read_document(self.path.with_name("genai_config.json"))["model"]["decoder"]
            return int(decoder["num_key_value_heads"]), int(decoder["head_size"])
        except (Error, LookupError, TypeError, ValueError):
            return 0, 0


class ForeignRun:
    """Graphs differ in the side on which they expect padding, so `left` chooses."""

    def __init__(self, graph: ForeignGraph, batch: int, *, left: bool = False) -> None:
        self._graph, self._left = graph, left
        self._mask = np.zeros((batch, 0), np.int64)
        self._new = 0
        self._pasts = {
            name: np.zeros((batch, heads, 0, size), graph.dtypes[name])
            for name, (heads, size) in graph.heads.items()
        }

    def feed(self, rows: Sequence[Row]) -> list[NDArray[Any]]:
        graph, seq = self._graph, max(map(len, rows))
        if self._mask.size and not self._pasts:
            raise CannotRunError("the graph has no KV cache")
        ids, real = np.zeros((len(rows), seq), np.int64), np.zeros((len(rows), seq), bool)
        for index, row in enumerate(rows):
            columns = slice(seq - len(row), seq) if self._left else slice(len(row))
            ids[index, columns], real[index, columns] = row, True
        if not real.all() and "attention_mask" not in graph.dtypes:
            raise CannotRunError("the graph takes no attention_mask")
        mask = np.concatenate([self._mask, real], axis=1)
        known = {
            "input_ids": ids,
            "attention_mask": mask,
            "position_ids": np.maximum(mask.cumsum(axis=1)[:, -seq:] - 1, 0),
            "use_cache_branch": np.array([self._mask.size > 0]),
            **self._pasts,
        }
        feeds = {name: known[name].astype(dtype, copy=False) for name, dtype in graph.dtypes.items()}
        try:
            logits, *presents = graph.session.run(["logits", *graph.presents.values()], feeds)
        except Exception as error:  # onnxruntime's errors share no base class
            raise Error(f"onnxruntime failed: {summary(error)}") from None
        if logits.shape[:2] != ids.shape:
            raise CannotRunError("the graph does not give logits at every position")
        self._mask, self._new, self._pasts = mask, seq, dict(zip(graph.presents, presents, strict=True))
        return [row[keep] for row, keep in zip(logits, real, strict=True)]

    def seed(self, length: int, past: Seed) -> None:
        self._mask = np.ones((1, length), np.int64)
        for name, match in self._graph.pasts.items():
            self._pasts[name] = past(int(match[1]))[match[2] == "value"][None]

    def pieces(self) -> Iterator[Piece]:
        end = self._mask.shape[1]
        positions = np.arange(end - self._new, end)
        for name, match in self._graph.pasts.items():
            held = self._pasts[name][0, :, end - self._new : end]
            yield Piece(None, int(match[1]), f"{match[2]}s", positions, 0, by_token(held))
