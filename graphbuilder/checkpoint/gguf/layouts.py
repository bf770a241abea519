"""Gives a GGUF file's tensors our names, and undoes what llama.cpp's converter did to them.

It goes by the decoder's spec, so it needs no description of any family. Norms are stored as we hold them.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from graphbuilder.checkpoint.gguf.files import GGUF
from graphbuilder.checkpoint.gguf.tensors import Order, Tensor
from graphbuilder.checkpoint.wrappers import note_left_out
from graphbuilder.core.sharding import consecutive
from graphbuilder.core.weights import Floats
from graphbuilder.specs.layers import AttentionSpec
from graphbuilder.specs.models import DecoderSpec
from graphbuilder.specs.recurrent import LinearAttentionSpec
from graphbuilder.util.errors import SourceError

_OF_THE_MODEL = {
    "token_embd": "embed_tokens",
    "position_embd": "embed_positions",
    "output_norm": "norm",
    "output": "lm_head",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
# By a module's name, or by a tensor's whole name.
_OF_A_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_ffw_norm": "mlp_output_norm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    **{f"indexer.{part}": f"self_attn.indexer.{part}" for part in ("q_proj", "k_proj", "q_norm", "k_norm")},
    "indexer.attn_q_b": "self_attn.indexer.q_proj",
    "indexer.attn_k": "self_attn.indexer.k_proj",
    "indexer.proj": "self_attn.indexer.weights_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate_up", "down")},
    "ffn_gate_inp": "mlp.router",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "exp_probs_b.bias": "mlp.router.choice_bias",
    "attn_gate": "mixer.z_proj",
    "ssm_alpha": "mixer.a_proj",
    "ssm_beta": "mixer.b_proj",
    "ssm_conv1d": "mixer.conv",
    "ssm_norm": "mixer.norm",
    "ssm_out": "mixer.o_proj",
    "ssm_a": "mixer.A_log",
    "ssm_d": "mixer.D",
    "ssm_dt.bias": "mixer.dt_bias",
    # Ollama's name for it.
    "ssm_dt": "mixer.dt_bias",
    "shortconv.conv": "mixer.conv",
    "shortconv.out_proj": "mixer.o_proj",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "scalar",
}
# In these, the two channels of each rotary pair have been put side by side.
_PAIRED = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
# In these, the value heads are tiled over the key heads, and not grouped by them.
_TILED = ("qwen35", "qwen35moe")
_IN_THE_CONFIG = re.compile(r"rope_(freqs|factors_\w+)\.weight")
_OF_OTHER_SENSES = re.compile(r"(v|a|mm)\.")


def tensors_for(spec: DecoderSpec, file: GGUF, notes: list[str]) -> dict[str, Tensor]:
    """The file's tensors by our names. One that we do not know keeps its own, and is refused as unused."""
    architecture, named = file.metadata.values["general.architecture"], dict[str, Tensor]()
    layers, drafting = [dict[str, Tensor]() for _ in spec.layers], []
    names = _OF_THE_MODEL | {"token_embd_norm": "embedding_norm" if spec.embedding_norm else "norm"}
    for name, tensor in file.tensors.items():
        match = re.fullmatch(r"blk\.(\d{1,9})\.(.+)", name)
        if match and int(match[1]) < len(layers):
            layers[int(match[1])][match[2]] = tensor
        elif name.startswith("mtp.") or (match and file.metadata.get(f"{architecture}.nextn_predict_layers")):
            drafting.append(name)
        elif not (_IN_THE_CONFIG.fullmatch(name) or _OF_OTHER_SENSES.match(name)):
            named[_renamed(name, names)] = tensor
    note_left_out(drafting, "predict further tokens", notes)
    note_left_out(filter(_OF_OTHER_SENSES.match, file.tensors), "read images or sound", notes)
    for index, tensors in enumerate(layers):
        own = _Layer(tensors).as_ours(spec, index, architecture)
        named |= {f"layers.{index}.{name}": tensor for name, tensor in own.items()}
    return named


def _renamed(name: str, names: Mapping[str, str]) -> str:
    module, _, part = name.rpartition(".")
    return names.get(name) or (f"{names[module]}.{part}" if module in names else name)


class _Layer:
    """One layer's tensors. They keep llama.cpp's names until the end."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors

    def as_ours(self, spec: DecoderSpec, index: int, architecture: str) -> dict[str, Tensor]:
        if isinstance(mixer := spec.layers[index], AttentionSpec):
            self._attention(mixer, is_paired=architecture in _PAIRED, owns_cache=index not in spec.shared_kv)
        elif not isinstance(mixer, LinearAttentionSpec):
            self._split("shortconv.in_proj", {f"mixer.{part}_proj": spec.hidden_size for part in "bcx"})
        elif mixer.rule == "mamba2":
            self._mamba(mixer)
        else:
            self._delta_rule(mixer, is_tiled=architecture in _TILED)
        # The decay is stored, and not its logarithm.
        self._change("ssm_a", lambda x: x.vector(lambda decay: np.log(np.maximum(-decay, 1e-37))))
        if spec.mlp.gated and "ffn_gate.weight" not in self._tensors:
            self._split("ffn_up", dict.fromkeys(("ffn_gate", "ffn_up"), spec.mlp.inner_size))
        self._experts()
        after = "attention_output_norm" if spec.output_norms else "post_attention_layernorm"
        names = _OF_A_LAYER | {"post_attention_norm": after}
        # Falcon's second norm is its attention's.
        if "attn_norm_2.weight" in self._tensors:
            names |= {"attn_norm_2": "input_layernorm", "attn_norm": "post_attention_layernorm"}
        return {_renamed(name, names): tensor for name, tensor in self._tensors.items()}

    def _attention(self, spec: AttentionSpec, *, is_paired: bool, owns_cache: bool) -> None:
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self._split("attn_qkv", {"attn_q": queries * (1 + spec.gate), "attn_k": keys, "attn_v": keys})
        if spec.gate:
            self._split("attn_q", {"attn_q": queries, "self_attn.gate_proj": queries}, repeats=spec.heads)
        for name, heads in (("attn_q", spec.heads), ("attn_k", spec.kv_heads)) if is_paired else ():
            self._reorder(name, _transposed(heads, spec.head_dim // 2, 2, 1))
        if {"attn_k_b.weight", "attn_v_b.weight"} <= self._tensors.keys():
            halves = (self._tensors.pop(f"attn_{part}_b.weight") for part in "kv")
            self._tensors["attn_kv_b.weight"] = _joined_latent(*halves)
        # Gemma 4's values may be its keys.
        if spec.v_norm and "attn_k.weight" in self._tensors:
            self._tensors.setdefault("attn_v.weight", self._tensors["attn_k.weight"])
        unread = ("attn_k.", "attn_v.", "attn_k_norm.") * (not owns_cache) + ("indexer.",) * (
            spec.indexer == "shared"
        )
        self._tensors = {name: x for name, x in self._tensors.items() if not name.startswith(unread)}

    def _delta_rule(self, spec: LinearAttentionSpec, *, is_tiled: bool) -> None:
        keys, values = spec.key_heads * spec.key_dim, spec.heads * spec.value_dim
        qkv = {"mixer.q_proj": keys, "mixer.k_proj": keys, "mixer.v_proj": values}
        gates = dict.fromkeys(("ssm_beta", "ssm_alpha"), spec.heads)
        self._split("attn_qkv", qkv)
        self._split("attn_qkv_gate", qkv | {"attn_gate": values})
        self._split("ssm_beta_alpha", gates)
        # Qwen3-Next has these by key head.
        self._split("ssm_in", qkv | {"attn_gate": values}, repeats=spec.key_heads)
        self._split("ssm_ba", gates, repeats=spec.key_heads)
        if not is_tiled:
            return
        grouped = partial(_transposed, 1, spec.heads // spec.key_heads, spec.key_heads)
        heads, channels = grouped(1), grouped(spec.value_dim)
        for name in ("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
            self._reorder(name, heads)
        for name in ("mixer.v_proj", "attn_gate"):
            self._reorder(name, channels)
        self._reorder("ssm_conv1d", np.concatenate([np.arange(2 * keys), 2 * keys + channels]))
        self._change(
            "ssm_out", lambda x: replace(x, column_order=channels) if x.shape[1:] == (values,) else x
        )

    def _mamba(self, spec: LinearAttentionSpec) -> None:
        """Mamba has its x, B and C in the order of v, k and q."""
        keys, values = spec.key_heads * spec.key_dim, spec.heads * spec.value_dim
        sizes = {"z": values, "v": values, "k": keys, "q": keys, "a": spec.heads}
        self._split("ssm_in", {f"mixer.{part}_proj": size for part, size in sizes.items()})
        self._reorder("ssm_conv1d", np.concatenate(consecutive([values, keys, keys])[::-1]))
        for name in ("ssm_d", "ssm_norm"):
            self._change(name, Tensor.vector)

    def _experts(self) -> None:
        tensors = self._tensors
        if (both := tensors.get("ffn_gate_up_exps.weight")) and len(both.shape) == 3:
            self._reorder("ffn_gate_up_exps", _transposed(both.shape[0], 2, both.shape[1] // 2, 1))
        tensors |= {name: x.vector() for name, x in tensors.items() if name.endswith("_exps.bias")}
        for part in ("weight", "bias"):
            if {f"ffn_gate_exps.{part}", f"ffn_up_exps.{part}"} <= tensors.keys():
                gate, up = (tensors.pop(f"ffn_{name}_exps.{part}") for name in ("gate", "up"))
                tensors[f"ffn_gate_up_exps.{part}"] = gate.alternated(up)
        self._change(
            "ffn_gate_inp_shexp", lambda x: Tensor.of_floats(x.name, (1, x.shape[-1]), lambda *_: x.numpy())
        )

    def _names_of(self, module: str) -> list[str]:
        return [name for name in (module, f"{module}.weight", f"{module}.bias") if name in self._tensors]

    def _change(self, module: str, change: Callable[[Tensor], Tensor]) -> None:
        self._tensors |= {name: change(self._tensors[name]) for name in self._names_of(module)}

    def _reorder(self, module: str, order: Order) -> None:
        self._change(module, lambda tensor: _with_height(tensor, len(order)).rows(order))

    def _split(self, module: str, sizes: Mapping[str, int], *, repeats: int = 1) -> None:
        """Rows hold `size / repeats` of each part in turn, `repeats` times over."""
        places = np.arange(sum(sizes.values())).reshape(repeats, -1)
        runs = consecutive([size // repeats for size in sizes.values()])
        for name in self._names_of(module):
            whole = _with_height(self._tensors.pop(name), places.size)
            for part, run in zip(sizes, runs, strict=True):
                self._tensors[name.replace(module, part)] = whole.rows(
                    places[:, run.start : run.stop].ravel()
                )


def _with_height(tensor: Tensor, rows: int) -> Tensor:
    if tensor.height != rows:
        raise SourceError(f"'{tensor.name}' has shape {list(tensor.shape)}, but needs {rows} rows")
    return tensor


def _transposed(count: int, outer: int, inner: int, size: int) -> Order:
    """The order in which rows [count, outer, inner, size] are [count, inner, outer, size]."""
    return np.arange(count * outer * inner * size).reshape(count, outer, inner, size).swapaxes(1, 2).ravel()


def _joined_latent(keys: Tensor, values: Tensor) -> Tensor:
    """The matrix that gives each head's key and value, from [heads, rank, key] and [heads, value, rank]."""
    if len(keys.shape) != 3 or values.shape[::2] != keys.shape[:2]:
        raise SourceError(f"'{keys.name}' and '{values.name}' do not fit each other")
    (heads, rank, key_dim), value_dim = keys.shape, values.shape[1]
    size, (of_keys, of_values) = key_dim + value_dim, (keys.weight(), values.weight())

    def read(start: int, stop: int) -> Floats:
        first, last = start // size, -(-stop // size)
        k = of_keys.read(first * rank, last * rank).reshape(-1, rank, key_dim).mT
        v = of_values.read(first * value_dim, last * value_dim).reshape(-1, value_dim, rank)
        return np.concatenate([k, v], axis=1).reshape(-1, rank)[start - first * size :][: stop - start]

    return Tensor.of_floats(keys.name, (heads * size, rank), read)
