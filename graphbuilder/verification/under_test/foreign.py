"""Anyone's decoder or encoder under test, if it has the ecosystem's input names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphbuilder.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from graphbuilder.core.signature import Signature, Task
from graphbuilder.core.source import read_text_files
from graphbuilder.core.weights import Weights
from graphbuilder.folder.protos import all_nodes, dtype_of, read_model, shape_of
from graphbuilder.kernels.library import Library, choose_library
from graphbuilder.models import Definition
from graphbuilder.reference.interface import Array, Past, by_token
from graphbuilder.runtime.backends.cpu import HOST
from graphbuilder.runtime.execution.lone_graph import LoneGraph
from graphbuilder.runtime.execution.sessions import Settings
from graphbuilder.specs.layers import DEFAULT_MAX_LENGTH, AttentionSpec
from graphbuilder.specs.models import Encoding
from graphbuilder.util.errors import InputError
from graphbuilder.verification.instruments.control_flow import count_control_flow
from graphbuilder.verification.instruments.samples import LayerInputs
from graphbuilder.verification.under_test.base import Activation, CannotRunError, Mode, ModelUnderTest, Traits
from graphbuilder.verification.under_test.foreign_files import genai_model, side_folder, stated_stop_tokens
from graphbuilder.verification.weights.errors import EMBEDDING
from graphbuilder.verification.weights.matching import commonest_bits, match_by_content, stored_matrices
from graphbuilder.verification.weights.stored import WeightShard

_PAST = re.compile(r"past_key_values\.(\d+)\.(key|value)")
_STATE = re.compile(r"past(\.\d+\.(conv|recurrent)|_(conv|recurrent|ssm)\.\d+)")
_LOGIT_COUNTS = ("num_logits_to_keep", "logits_to_keep")
_KNOWN = (
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "token_type_ids",
    "use_cache_branch",
    *_LOGIT_COUNTS,
)
_HIDDEN_STATES = ("last_hidden_state", "token_embeddings")
_WHOLE_BATCH_SCALES = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul"}
# Where neither the graph nor a source says how many tokens there are.
_SAFE_VOCABULARY = 100


class ForeignGraph(ModelUnderTest):
    """One graph, run as any other is. A `source` or a `signature` fills in sizes that it leaves open."""

    def __init__(
        self,
        path: Path,
        source: Definition | None,
        settings: Settings,
        signature: Signature | None = None,
        library: Library | None = None,
    ) -> None:
        super().__init__(library)
        self.path, self.model, self._settings, self._source = path, read_model(path), settings, source
        graph = self.model.graph
        constants = {tensor.name for tensor in graph.initializer}
        self.inputs = {value.name: value for value in graph.input if value.name not in constants}
        self.pasts = {name: match for name in self.inputs if (match := _PAST.fullmatch(name))}
        self.presents = {name: name.replace("past_key_values", "present") for name in self.pasts}
        self.states = {
            name: shape_of(value)[1:] for name, value in self.inputs.items() if _STATE.fullmatch(name)
        }
        self.presents |= {name: name.replace("past", "present") for name in self.states}
        outputs = {value.name: value for value in graph.output}
        strange = [
            name
            for name, value in self.inputs.items()
            if name not in (*_KNOWN, *self.presents, *(signature.token_inputs if signature else ()))
            or not dtype_of(value)
        ]
        if strange or self.inputs.keys().isdisjoint(_KNOWN[:2]):
            raise InputError(
                f"cannot drive {path}: it does not understand the inputs "
                f"{', '.join(strange or self.inputs)}. "
                f"A decoder takes some of {', '.join(_KNOWN[:-1])} and past_key_values.N.key|value"
            )
        self.output = _main_output(outputs, signature or (source.signature if source else None))
        if missing := [name for name in (self.output, *self.presents.values()) if name not in outputs]:
            raise InputError(f"cannot drive {path}: it has no output '{missing[0]}'")

        layers = source.reference.attention_layers if source and source.reference else {}
        self.cache_shapes = {name: self._cache_shape(name, layers) for name in self.pasts}
        logits_shape = (None, None, *shape_of(outputs[self.output]))
        self.signature = signature or self._signature(logits_shape[-1])
        dtypes = {*map(dtype_of, self.inputs.values()), dtype_of(outputs[self.output])}
        dtypes |= {matrix.dtype for matrix in stored_matrices(self.model, path.parent) if matrix.dtype}
        self.traits = Traits(
            "bf16" if BFLOAT16 in dtypes else "fp16" if FLOAT16 in dtypes else "fp32",
            commonest_bits(self.model, path.parent),
            has_float32_angles=True,
            has_unknown_layout=True,
            has_resaved_text_files=True,
            may_pad_left=True,
            has_cache=bool(self.presents),
            gives_every_position=logits_shape[-2] != 1 and len(logits_shape) != 4,
            takes_any_batch=False,
            scales_whole_batch=any(node.op_type in _WHOLE_BATCH_SCALES for node in all_nodes(graph.node)),
            # onnxruntime's NumPy interface cannot feed bfloat16 to a GPU either.
            is_widened=BFLOAT16 in dtypes,
            is_on_webgpu=settings.device.name == "webgpu",
        )
        self.layer_inputs = LayerInputs(self.signature)
        self._loaded: dict[Mode, LoneGraph] = {}

    def start(self, mode: Mode, rows: int = 1, *, pad_left: bool = False) -> "_ForeignRun":
        counts_paths = (
            mode == Mode.INSIDE and self._settings.device.is_host and count_control_flow(self.model)
        )
        if mode in (Mode.EXACT, Mode.INSIDE) and not counts_paths:
            mode = Mode.EXACT if self.traits.bits else Mode.AS_SHIPPED
        if mode not in self._loaded:
            self._loaded.clear()
            self.rewrite(model := read_model(self.path), mode)
            if counts_paths:
                self.paths.instrument(model, None)
            library = self.library or (choose_library("native") if mode.is_native else None)
            self._loaded[mode] = LoneGraph(
                model, self.path, replace(self._settings, passes=HOST.load_passes(library))
            )
            if misplaced := self._settings.device.misplaced(self._loaded[mode].program.sessions[0]):
                self.notes = (f"some nodes ran on the CPU ({misplaced})",)
        flags = self.paths.output_names(None) if counts_paths else []
        return _ForeignRun(self, self._loaded[mode], rows, pad_left, flags)

    def unchecked_outputs(self) -> list[str]:
        known = {self.output, *self.presents.values()}
        return [value.name for value in self.model.graph.output if value.name not in known]

    def graph_files(self) -> Mapping[int | None, Path]:
        return {None: self.path}

    def shards(self, source: Weights) -> list[WeightShard]:
        return match_by_content(self.model, self.path.parent, source)

    def text_files(self) -> Mapping[str, bytes]:
        return read_text_files(side_folder(self.path))

    def stop_tokens(self) -> Mapping[str, Sequence[int]]:
        return stated_stop_tokens(side_folder(self.path))

    def dtype(self, name: str) -> Any:
        dtype = dtype_of(self.inputs[name])
        return FLOAT32 if dtype == BFLOAT16 else dtype

    def embed(self, ids: Array) -> Array:
        """The inputs_embeds of these tokens. Without a source, any fixed vector stands for each token."""
        if self._source and EMBEDDING in self._source.weights.entries:
            table = self._source.weights.entries[EMBEDDING]
            return np.array([[table.read(token, token + 1)[0] for token in row] for row in ids.tolist()])
        if not isinstance(width := shape_of(self.inputs["inputs_embeds"])[-1], int):
            raise CannotRunError("the width of inputs_embeds is unknown without --source")
        return np.array(
            [[np.random.default_rng(token).standard_normal(width) for token in row] for row in ids]
        )

    def _signature(self, width: int | str | None) -> Signature:
        known = self._source.signature if self._source else None
        length = known.max_length if known else DEFAULT_MAX_LENGTH
        if known and known.encoding:
            types = known.encoding.token_types if "token_type_ids" in self.inputs else 1
            return known.replace(encoding=known.encoding.replace(token_types=types))
        if self.output in _HIDDEN_STATES:
            encoding = Encoding(vocab_size=_SAFE_VOCABULARY)
            return Signature(
                task=Task.EMBED,
                width=width if isinstance(width, int) else 1,
                encoding=encoding,
                causal=False,
                max_length=length,
            )
        stated_length = genai_model(side_folder(self.path)).get("context_length")
        return Signature(
            task=Task.GENERATE,
            vocab_size=width if isinstance(width, int) else (known and known.vocab_size) or _SAFE_VOCABULARY,
            causal=True,
            max_length=min(length, stated_length) if isinstance(stated_length, int) else length,
        )

    def _cache_shape(self, name: str, layers: Mapping[int, AttentionSpec]) -> tuple[int, int]:
        """A cache's heads and their size. onnxruntime-genai leaves the second to a file beside the graph."""
        shape, index = shape_of(self.inputs[name]), int(self.pasts[name][1])
        if layers and index not in layers:
            raise InputError(f"the source is not that of {self.path}: it has fewer layers")
        stated = genai_model(side_folder(self.path)).get("decoder", {})
        usual = (
            (layers[index].kv_heads, layers[index].head_dim)
            if layers
            else (stated.get("num_key_value_heads"), stated.get("head_size"))
        )
        sizes = [
            dim if isinstance(dim, int) else known for dim, known in zip(shape[1::2], usual, strict=False)
        ]
        if len(shape) != 4 or not all(isinstance(size, int) for size in sizes):
            raise InputError(
                f"cannot drive {self.path}: the heads of '{name}' {list(shape)} are unknown; try --source"
            )
        return sizes[0], sizes[1]


def _main_output(outputs: Mapping[str, object], known: Signature | None) -> str:
    """An encoder's hidden states, or else the logits."""
    encoding = known.encoding if known else None
    embeds = not encoding.labels if encoding else known is None and "logits" not in outputs
    usual = _HIDDEN_STATES[0] if encoding else "logits"
    return next((name for name in _HIDDEN_STATES if name in outputs), usual) if embeds else "logits"


class _ForeignRun:
    """A batch in progress on the ecosystem's inputs. `flags` are the outputs that say which branches ran."""

    def __init__(
        self, graph: ForeignGraph, loaded: LoneGraph, rows: int, pad_left: bool, flags: list[str]
    ) -> None:
        self._graph, self._loaded, self._left, self._flags = graph, loaded, pad_left, flags
        self.widest = graph.signature.max_length
        self._mask, self._fed = np.zeros((rows, 0), np.int64), 0
        # All that the last step gave, by name.
        self.outputs: dict[str, Array] = {}
        self._pasts: dict[str, Array] = {
            name: np.zeros((rows, heads, 0, size)) for name, (heads, size) in graph.cache_shapes.items()
        }
        self._pasts |= {name: np.zeros((rows, *map(int, shape))) for name, shape in graph.states.items()}

    def feed(self, rows: Sequence[Array], token_types: Sequence[Array] | None = None) -> list[Array]:
        graph, seq = self._graph, max(map(len, rows))
        if self._mask.size and not self._pasts:
            raise CannotRunError("the graph has no KV cache")
        encoding, shape = graph.signature.encoding, (len(rows), seq)
        ids = np.full(shape, (encoding.padding_token or 0) if encoding else 0, np.int64)
        real, types = np.zeros(shape, bool), np.zeros(shape, np.int64)
        token_types = token_types or [graph.layer_inputs.token_types(len(row)) for row in rows]
        for index, row in enumerate(rows):
            columns = slice(seq - len(row), seq) if self._left else slice(len(row))
            ids[index, columns], types[index, columns], real[index, columns] = row, token_types[index], True
        if not real.all() and "attention_mask" not in graph.inputs:
            raise CannotRunError("the graph takes no attention_mask")
        mask = np.concatenate([self._mask, real], axis=1)
        token_inputs = graph.layer_inputs.token_inputs([(0, mask.shape[1])] * len(rows))
        known = {
            "input_ids": ids,
            "inputs_embeds": graph.embed(ids) if "inputs_embeds" in graph.inputs else ids,
            "attention_mask": mask,
            "position_ids": np.maximum(mask.cumsum(axis=1)[:, -seq:] - 1, 0),
            "token_type_ids": types,
            "use_cache_branch": np.array([self._mask.size > 0]),
            **{
                name: np.full([1] * len(shape_of(graph.inputs[name])), seq)
                for name in _LOGIT_COUNTS
                if name in graph.inputs
            },
            **self._pasts,
            **{name: np.array(values) for name, values in token_inputs.items()},
        }
        feeds = {name: known[name].astype(graph.dtype(name), copy=False) for name in graph.inputs}
        outputs = self.outputs = self._loaded.run(feeds)
        self._mask, self._fed, self._pasts = (
            mask,
            seq,
            {past: outputs[new] for past, new in graph.presents.items()},
        )
        graph.paths.record(None, {name: outputs[name] for name in self._flags})
        # A pruned head gives only the last column, which in a padded row is no token's.
        logits = outputs[graph.output].reshape(len(rows), -1, outputs[graph.output].shape[-1])
        if graph.signature.task == Task.EMBED:
            # A classifier's logits stand for every token.
            logits = np.broadcast_to(logits, (*ids.shape, logits.shape[-1]))
        return [row[keep[seq - len(row) :]] for row, keep in zip(logits, real, strict=True)]

    def fill_cache(self, length: int, past: Past) -> None:
        self._mask = np.ones((1, length), np.int64)
        for name, match in self._graph.pasts.items():
            self._pasts[name] = past(int(match[1]))[match[2] == "value"][None].astype(
                self._graph.dtype(name), copy=False
            )

    def activations(self) -> Iterator[Activation]:
        positions = np.arange(self._mask.shape[1] - self._fed, self._mask.shape[1])
        for name, match in self._graph.pasts.items():
            yield Activation(
                None,
                int(match[1]),
                f"{match[2]}s",
                positions,
                0,
                by_token(self._pasts[name][0][:, positions]),
            )
