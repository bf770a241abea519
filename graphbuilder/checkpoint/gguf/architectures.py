"""The config.json that a GGUF file's metadata stands for. What a file leaves unsaid is as in llama.cpp."""

import re
from collections.abc import Callable
from typing import Any

from gguf.constants import ExpertGatingFuncType

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.gguf.files import GGUF
from graphbuilder.util.errors import SourceError

Keys = dict[str, Any]
# Keys that mean the same in every architecture, and transformers' names for them.
_SAME = {
    "embedding_length": "hidden_size",
    "context_length": "max_position_embeddings seq_length",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon norm_epsilon",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk index_topk_blocks",
    "attention.indexer.block_size": "index_block_size",
    "attention.indexer.local_blocks": "index_local_blocks",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "shortconv.l_cache": "conv_L_cache",
    "use_parallel_residual": "use_parallel_residual",
}
_YARN = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_ext_factor": "extrapolation_factor",
    "yarn_truncate": "truncate",
}
# What the tensors' shapes bear out, or what serves only pictures or drafts.
_HARMLESS = re.compile(
    r"vocab_size|tensor_data_layout|rope\.(scaling\.finetuned|mrope.*)|.*value_length.*|(vision|mm|audio)\..*|.*token_id|mrope.*"
)
# The Gemma 2 and the Gemma 3 of 27B, which scale their scores otherwise, have so many layers.
_GEMMA_27B = {"gemma2": 46, "gemma3": 62}
# From this context up, a GLM-5 shares its indexers.
_GLM_5_2_CONTEXT = 1 << 20


class Metadata(Config):
    """An architecture's own keys, without their prefix."""

    @property
    def layer_count(self) -> int:
        """The layers after these predict further tokens."""
        return len(self.layers("block_count")) - self.integer("nextn_predict_layers", 0, least=0)

    def by_layer(self, key: str, usual: int | None = None) -> list[int]:
        """A size, which may be stated once or for each layer."""
        if not isinstance(self.get(key), list):
            return [self.integer(key, usual, least=0)] * self.layer_count
        if len(sizes := self.typed(key, list[int])) < self.layer_count:
            raise SourceError(f"{key} has fewer entries than there are layers")
        return sizes[: self.layer_count]

    def size(self, key: str, usual: int | None = None) -> int:
        """A size that is the same in each layer that has it."""
        if len(sizes := set(self.by_layer(key, usual)) - {0}) > 1:
            raise SourceError(
                f"{key} differs from layer to layer, which is not supported in this architecture"
            )
        return max(sizes, default=0)


def architecture_of(file: GGUF) -> tuple[str, Metadata]:
    if (kind := file.metadata.typed("general.type", str, "model")) != "model":
        raise SourceError(f"it is no model, but of the type {kind!r:.40}")
    if (name := file.metadata.typed("general.architecture", str)) not in ARCHITECTURES:
        raise SourceError(f"the architecture {name!r:.60} is not one of {', '.join(ARCHITECTURES)}")
    own = {
        key.removeprefix(f"{name}."): x
        for key, x in file.metadata.values.items()
        if key.startswith(f"{name}.")
    }
    return name, Metadata(own)


def config_of(file: GGUF, notes: list[str]) -> Config:
    name, stated = architecture_of(file)
    model_type, particular = ARCHITECTURES[name]
    stated.require(**{"attention.causal": True, "attention.clamp_kqv": 0, "pooling_type": 0})
    if "token_embd.weight" not in file.tensors:
        raise SourceError("it has no token_embd.weight")
    keys = {"model_type": model_type, **_common(file, stated)}
    keys |= particular(file, stated, Config(keys))
    if unread := sorted(key for key in stated.values.keys() - stated.asked if not _HARMLESS.fullmatch(key)):
        notes.append(
            f"the file has keys that we do not know, and that were ignored: {', '.join(unread):.300}"
        )
    return Config(keys)


def _common(file: GGUF, stated: Metadata) -> Keys:
    heads, is_gemma4 = stated.size("attention.head_count"), stated.has("attention.key_length_swa")
    if not heads:
        raise SourceError("attention.head_count is 0")
    # Gemma 4 states these by layer.
    size = (lambda key, usual: stated.by_layer(key, usual)[0]) if is_gemma4 else stated.size
    inner = size("feed_forward_length", 0) or None
    keys = {
        "head_dim": stated.integer("embedding_length") // heads,
        **{
            name: stated.get(key) for key, names in _SAME.items() for name in names.split() if stated.has(key)
        },
        **dict.fromkeys(("intermediate_size", "n_inner", "ffn_hidden_size"), inner),
        **dict.fromkeys(("num_key_value_heads", "num_kv_heads"), size("attention.head_count_kv", heads)),
        "num_attention_heads": heads,
        "num_hidden_layers": stated.layer_count,
        "vocab_size": file.tensors["token_embd.weight"].height,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": _has(file, "attn_(q|qkv|kv_a_mqa).bias"),
        "mlp_bias": _has(file, "ffn_up.bias"),
        "sliding_window": None,
    }
    head_dim = Config(keys).integer("head_dim")
    fraction = stated.integer("rope.dimension_count", head_dim) / head_dim
    return keys | {"rope_parameters": _rotary(file, stated) | {"partial_rotary_factor": fraction}}


def _rotary(file: GGUF, stated: Metadata) -> Keys:
    theta = {"rope_theta": stated.number("rope.freq_base", 10000)}
    length = stated.integer("context_length")
    original = stated.integer("rope.scaling.original_context_length", length)
    factor = stated.number("rope.scaling.factor", stated.number("rope.scale_linear", 0))
    kind = stated.choice(
        "rope.scaling.type", {k: k for k in ("none", "linear", "yarn", "longrope")}, "linear"
    )
    # Llama 3's scaling is stored as a divisor for each frequency, as LongRoPE's is.
    if short := file.tensors.get("rope_freqs.weight") or file.tensors.get("rope_factors_short.weight"):
        long = file.tensors.get("rope_factors_long.weight")
        if factor not in (0, 1) and kind != "none":
            raise SourceError("it scales its rotary both by a factor and by a tensor")
        return theta | {
            "rope_type": "longrope",
            "short_factor": short.numpy().ravel().tolist(),
            "long_factor": long and long.numpy().ravel().tolist(),
            "original_max_position_embeddings": original if long else length,
            "attention_factor": stated.number("rope.scaling.attn_factor", 1),
        }
    stated.require(**{"rope.scaling.attn_factor": 1})
    if not factor or kind == "none":
        return theta
    yarn = {name: stated.get(f"rope.scaling.{key}") for key, name in _YARN.items()}
    return theta | yarn | {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}


def _has(file: GGUF, part: str, layer: int | str = r"\d+") -> bool:
    return any(re.fullmatch(rf"blk\.{layer}\.{part}", name) for name in file.tensors)


def _layers_with(file: GGUF, stated: Metadata, part: str, having: Any, lacking: Any) -> list[Any]:
    return [having if _has(file, part, index) else lacking for index in range(stated.layer_count)]


def _plain(file: GGUF, stated: Metadata, config: Config) -> Keys:
    return {}


def _llama(file: GGUF, stated: Metadata, config: Config) -> Keys:
    return {"model_type": "mixtral"} if config.get("num_local_experts") else {}


def _ministral(file: GGUF, stated: Metadata, config: Config) -> Keys:
    gain = stated.number("rope.scaling.yarn_log_multiplier", 0)
    own = {
        "mscale": 1,
        "mscale_all_dim": gain,
        "llama_4_scaling_beta": stated.get("attention.temperature_scale"),
    }
    return {"rope_parameters": config.values["rope_parameters"] | own}


def _qwen(file: GGUF, stated: Metadata, config: Config) -> Keys:
    kinds = _layers_with(file, stated, "ffn_gate_inp.weight", True, False)
    dense = [index for index, has_experts in enumerate(kinds) if not has_experts]
    inner = config.get("intermediate_size") or config.get("moe_intermediate_size")
    experts = {
        "num_experts": config.get("num_local_experts"),
        "norm_topk_prob": True,
        "mlp_only_layers": dense,
    }
    return experts | {"intermediate_size": inner}


def _qwen_hybrid(file: GGUF, stated: Metadata, config: Config) -> Keys:
    # On text, all sections of a multimodal rotary have one position.
    stated.asked.update(("rope.dimension_sections", "full_attention_interval", "attention.recurrent_layers"))
    # Ollama says so where it has tiled the heads, as llama.cpp always does.
    stated.require(**{"ssm.v_head_reordered": True})
    heads = stated.integer("ssm.time_step_rank")
    return _qwen(file, stated, config) | {
        "layer_types": _layers_with(file, stated, "ssm_out.weight", "linear_attention", "full_attention"),
        "linear_num_value_heads": heads,
        "linear_num_key_heads": stated.integer("ssm.group_count"),
        "linear_key_head_dim": stated.integer("ssm.state_size"),
        "linear_value_head_dim": stated.integer("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": stated.integer("ssm.conv_kernel"),
    }


def _windows(stated: Metadata, period: int, usual: int = 0) -> Keys:
    """The last layer of each period has no window, unless the file lists those that have."""
    window, key = (
        stated.integer("attention.sliding_window", usual, least=0),
        "attention.sliding_window_pattern",
    )
    if isinstance(stated.get(key), list):
        slides = stated.by_layer(key)
    else:
        period = stated.integer(key, period, least=0)
        slides = [not period or (index + 1) % period for index in range(stated.layer_count)]
    kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
    return {"sliding_window": window or None, "layer_types": kinds}


def _gemma(file: GGUF, stated: Metadata, config: Config) -> Keys:
    is_27b = stated.layer_count == _GEMMA_27B.get(file.metadata.values["general.architecture"])
    width = config.integer("hidden_size") // config.integer("num_attention_heads")
    return {
        "query_pre_attn_scalar": width if is_27b else config.integer("head_dim"),
        "final_logit_softcapping": stated.get("final_logit_softcapping") or None,
    }


def _gemma2(file: GGUF, stated: Metadata, config: Config) -> Keys:
    caps = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    caps = {key: stated.get(key) if stated.has(key) else usual for key, usual in caps.items()}
    return _gemma(file, stated, config) | _windows(stated, 2, 4096) | caps


def _gemma3(file: GGUF, stated: Metadata, config: Config) -> Keys:
    local = {"rope_theta": stated.number("rope.freq_base_swa", stated.number("rope.local.freq_base", 10000))}
    # Ollama has names of its own for both bases.
    full = config.values["rope_parameters"]
    full = full | {"rope_theta": stated.number("rope.global.freq_base", full["rope_theta"])}
    by_type = {"full_attention": full, "sliding_attention": local}
    return _gemma(file, stated, config) | _windows(stated, 6) | {"rope_parameters": by_type}


def _gemma4(file: GGUF, stated: Metadata, config: Config) -> Keys:
    stated.refuse("expert_count")
    keys, head_dim = _gemma3(file, stated, config), stated.integer("attention.key_length_swa")
    stated.require(**{"rope.dimension_count_swa": head_dim})
    # The pairs that do not turn have huge divisors.
    divisors = (full := keys["rope_parameters"]["full_attention"]).get("short_factor", [1])
    share = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1) / len(divisors)}
    keys["rope_parameters"]["full_attention"] = share | {"rope_theta": full["rope_theta"]}
    heads = stated.by_layer("attention.head_count_kv")
    return keys | {
        "head_dim": head_dim,
        "per_layer_config": {
            str(index): {"num_key_value_heads": heads[index]}
            | ({"head_dim": config.get("head_dim")} if kind == "full_attention" else {})
            for index, kind in enumerate(keys["layer_types"])
        },
        "use_double_wide_mlp": len(set(stated.by_layer("feed_forward_length"))) > 1,
    }


def _phi3(file: GGUF, stated: Metadata, config: Config) -> Keys:
    original = config.values["rope_parameters"].get("original_max_position_embeddings")
    return _windows(stated, 0) | {"original_max_position_embeddings": original}


def _glm(file: GGUF, stated: Metadata, config: Config) -> Keys:
    stated.refuse("rope.dimension_sections")
    return {}


def _falcon(file: GGUF, stated: Metadata, config: Config) -> Keys:
    norms = 1 + _has(file, "attn_norm_2.weight")
    return {
        "new_decoder_architecture": True,
        "num_ln_in_parallel_attn": norms,
        "bias": config.get("mlp_bias"),
    }


def _smollm3(file: GGUF, stated: Metadata, config: Config) -> Keys:
    return {"no_rope_layers": stated.get("attention.rope_pattern")}


def _olmo2(file: GGUF, stated: Metadata, config: Config) -> Keys:
    # That is Olmo 3, whose windowed layers have a rotary of their own.
    stated.refuse("attention.sliding_window")
    return {}


def _granite(file: GGUF, stated: Metadata, config: Config) -> Keys:
    scale = stated.number("attention.scale", 0) or config.integer("head_dim") ** -0.5
    has_experts, turns = _has(file, "ffn_gate_inp.weight"), stated.flag("rope.scaling.finetuned", True)
    keys = {"attention_multiplier": scale, "model_type": "granitemoe" if has_experts else "granite"}
    if turns and not _has(file, "(ssm_out|ffn_down_shexp).weight"):
        stated.asked.update(key for key in stated.values if key.startswith("ssm."))
        return keys
    hidden, shared = config.integer("hidden_size"), config.get("shared_expert_intermediate_size")
    return keys | {
        "model_type": "granitemoehybrid",
        "layer_types": _layers_with(file, stated, "ssm_out.weight", "mamba", "attention"),
        "position_embedding_type": "rope" if turns else "nope",
        "num_local_experts": config.get("num_local_experts") if has_experts else 0,
        "shared_intermediate_size": shared or config.get("intermediate_size"),
        "mamba_n_heads": stated.get("ssm.time_step_rank"),
        "mamba_n_groups": stated.get("ssm.group_count"),
        "mamba_d_state": stated.get("ssm.state_size"),
        "mamba_d_conv": stated.get("ssm.conv_kernel"),
        "mamba_expand": stated.integer("ssm.inner_size", hidden) / hidden,
        "mamba_conv_bias": _has(file, "ssm_conv1d.bias"),
        "mamba_proj_bias": _has(file, "ssm_in.bias"),
    }


def _lfm2(file: GGUF, stated: Metadata, config: Config) -> Keys:
    stated.refuse("attention.sliding_window")
    return {
        "layer_types": _layers_with(file, stated, "shortconv.conv.weight", "conv", "full_attention"),
        "conv_bias": _has(file, "shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def _gpt_oss(file: GGUF, stated: Metadata, config: Config) -> Keys:
    return _windows(stated, 2)


def _sigmoid_experts(file: GGUF, stated: Metadata) -> Keys:
    stated.require(expert_gating_func=ExpertGatingFuncType.SIGMOID.value)
    stated.asked.add("leading_dense_block_count")
    if _has(file, "ffn_gate_inp.weight") and not _has(file, "exp_probs_b.bias"):
        raise SourceError("it has the router of DeepSeek-V2, which is not supported")
    return {
        "mlp_layer_types": _layers_with(file, stated, "ffn_gate_inp.weight", "sparse", "dense"),
        "routed_scaling_factor": stated.number("expert_weights_scale", 0) or 1,
        "norm_topk_prob": stated.flag("expert_weights_norm", False),
        "n_shared_experts": stated.integer("expert_shared_count", 1),
    }


def _deepseek(file: GGUF, stated: Metadata, config: Config) -> Keys:
    turned = stated.integer("rope.dimension_count")
    key, value = (
        stated.integer(f"attention.{name}_length_mla", stated.integer(f"attention.{name}_length"))
        for name in ("key", "value")
    )
    gain = 10 * stated.number("rope.scaling.yarn_log_multiplier", 0)
    rotary = {"partial_rotary_factor": 1, "mscale": gain, "mscale_all_dim": gain}
    return _sigmoid_experts(file, stated) | {
        "rope_parameters": config.values["rope_parameters"] | rotary,
        "num_key_value_heads": config.get("num_attention_heads"),
        "q_lora_rank": config.get("q_lora_rank") or None,
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": key - turned,
        "v_head_dim": value,
        "n_group": stated.integer("expert_group_count", 1, least=0) or 1,
        "topk_group": stated.integer("expert_group_used_count", 1, least=0) or 1,
    }


def _glm_5(file: GGUF, stated: Metadata, config: Config) -> Keys:
    keys = _deepseek(file, stated, config)
    if stated.has("attention.indexer.types"):
        return keys | {"indexer_types": ["SF"[bool(x)] for x in stated.by_layer("attention.indexer.types")]}
    shares = stated.integer("context_length") >= _GLM_5_2_CONTEXT
    return keys | ({"index_topk_freq": 4, "index_skip_topk_offset": 3} if shares else {})


def _minimax(file: GGUF, stated: Metadata, config: Config) -> Keys:
    stated.asked.add("attention.indexer.types")
    keys, inner = _sigmoid_experts(file, stated), config.integer("moe_intermediate_size")
    return keys | {
        "layer_types": _layers_with(
            file, stated, "indexer.k_proj.weight", "indexed_attention", "full_attention"
        ),
        "dense_intermediate_size": config.get("intermediate_size"),
        "intermediate_size": inner,
        "shared_intermediate_size": inner * keys["n_shared_experts"],
    }


# By llama.cpp's name: the family, and what gives the keys that are particular to it.
ARCHITECTURES: dict[str, tuple[str, Callable[[GGUF, Metadata, Config], Keys]]] = {
    "bloom": ("bloom", _plain),
    "chatglm": ("glm", _glm),
    "deepseek2": ("deepseek_v3", _deepseek),
    "deepseek32": ("deepseek_v32", _deepseek),
    "falcon": ("falcon", _falcon),
    "gemma2": ("gemma2", _gemma2),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "glm-dsa": ("glm_moe_dsa", _glm_5),
    "glm4": ("glm4", _glm),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "gpt2": ("gpt2", _plain),
    "gptneox": ("gpt_neox", _plain),
    "granite": ("granite", _granite),
    "granitehybrid": ("granitemoehybrid", _granite),
    "granitemoe": ("granitemoe", _granite),
    "lfm2": ("lfm2", _lfm2),
    "llama": ("llama", _llama),
    "minimax-m3": ("minimax_m3_vl_text", _minimax),
    "mistral3": ("ministral3", _ministral),
    "olmo2": ("olmo2", _olmo2),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2", _plain),
    "qwen3": ("qwen3", _plain),
    "qwen35": ("qwen3_5_text", _qwen_hybrid),
    "qwen35moe": ("qwen3_5_moe_text", _qwen_hybrid),
    "qwen3moe": ("qwen3_moe", _qwen),
    "qwen3next": ("qwen3_next", _qwen_hybrid),
    "smollm3": ("smollm3", _smollm3),
    "starcoder": ("gpt_bigcode", _plain),
    "starcoder2": ("starcoder2", _plain),
}
