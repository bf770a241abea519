"""Accounts for the keys of a config.json that a family has not read."""

import re
from typing import Any

from graphbuilder.checkpoint.config import Config

# Keys that change the arithmetic in some library, each with the values at which it does not.
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        """
        add_cross_attention alibi attention_chunk_size attn_logit_softcapping attn_temperature_tuning clip_qkv
        dual_chunk_attention_config final_logit_softcapping llama_4_scaling logit_softcapping
        num_kv_shared_layers per_layer_config qk_layer_norms qk_layernorm rope_interleaved swiglu_limit
        use_bidirectional_attention use_dynamic_ntk use_logn_attn use_qk_norm use_resampler
        """.split(),  # noqa: SIM905
        (False, {}, []),
    ),
    **dict.fromkeys(
        """
        embedding_multiplier logit_scale logits_scaling residual_multiplier routed_scaling_factor scale_depth
        scale_emb
        """.split(),  # noqa: SIM905
        (1,),
    ),
    "is_causal": (True,),
    "output_gate_type": ("silu", "swish"),
}
# What serves only training, generation's defaults, other libraries' speed, or says where a model came from.
_HARMLESS = re.compile(
    r"""
    .*(dropout|pdrop|layerdrop|_id|_ids|_version|dtype|_checkpointing|_loss_coef|_path|_config|init).*
    | _.* | (output|return|summary|mask|unsloth|mtp|use_flash|is)_.* | .*(label|token)s?(2id)? | auto_map
    | architectures | model_type | problem_type | finetuning_task | task_specific_params | tokenizer_class
    | prefix | n_ctx | n_special | use_cache | cache_implementation | pretraining_tp | torchscript
    | use_bfloat16 | tf_legacy_loss | pruned_heads | tie_encoder_decoder | chunk_size_feed_forward
    | attn_implementation | reference_compile | ep_size | num_nextn_predict_layers | router_jitter_noise
    | aux_loss_alpha | seq_aux | apply_spec_augment | median_filter_width | classifier_proj_size
    | use_weighted_layer_sum | max_length | min_length | num_beams | do_sample | temperature | top_k | top_p
    | typical_p | early_stopping | num_beam_groups | num_return_sequences | .*_penalty
    | .*no_repeat_ngram_size | remove_invalid_values | cross_attention_hidden_size | tie_word_embeddings
    | mamba_chunk_size | deterministic_flash_attn | sparse_pred.* | reorder_and_upcast_attn | slow_but_exact
    | .*softmax_in_fp32 | neftune_noise_alpha | pixel_shuffle_factor
    """,
    re.VERBOSE,
)


# What transformers writes beside the keys that it derives it from, or that only the weights' shapes bear out.
_DERIVED = frozenset(
    """
    decoder_bias layer_norm_eps layer_types mamba_d_head max_window_layers num_key_value_heads qk_head_dim
    scale_embedding sinusoidal_pos_embds vocab_size_per_layer_input
    """.split()  # noqa: SIM905
)


def check_unread_keys(config: Config, notes: list[str]) -> None:
    """Refuses a key that would change the result, and adds a note for any that we do not know at all."""
    unread = sorted(
        key for key, value in config.values.items() if key not in config.asked and value is not None
    )
    for key in _IDLE_VALUES.keys() & unread:
        config.require_one_of(key, _IDLE_VALUES[key])
    if unknown := [
        key for key in unread if key not in {*_IDLE_VALUES, *_DERIVED} and not _HARMLESS.fullmatch(key)
    ]:
        notes.append(
            f"config.json has keys that we do not know, and that were ignored: {', '.join(unknown):.300}"
        )
