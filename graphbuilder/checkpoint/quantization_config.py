"""A pre-quantized checkpoint's settings: which methods we read, and what each of their keys means to us."""

from pathlib import Path

from graphbuilder.checkpoint.config import Config
from graphbuilder.checkpoint.documents import read_document
from graphbuilder.checkpoint.keys import Keys
from graphbuilder.util.errors import SourceError

# AutoGPTQ, AutoAWQ and ModelOpt once wrote files of their own.
OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}

# Which modules are quantized, and to how many bits, shows in their tensors. Keys that say how to round
# activations are harmless, since we leave those unrounded.
_COMMON = Keys(
    honoured="quant_method modules_to_not_convert modules_to_convert",
    harmless="dequantize _load_in_4bit _load_in_8bit",
)
_GPTQ = _COMMON + Keys(
    honoured="""
        bits w_bit group_size q_group_size sym zero_point desc_act dynamic lm_head method format
        checkpoint_format version pack_dtype block_name_to_quantize modules_in_block_to_quantize
    """,
    harmless="""
        meta backend tokenizer dataset damp_percent damp_auto_increment true_sequential static_groups
        act_group_aware model_seqlen module_name_preceding_first_block batch_size pad_token_id
        max_input_length cache_block_outputs model_name_or_path model_file_base_name use_exllama
        exllama_config disable_exllama use_cuda_fp16 activation do_fuse fuse_max_seq_len modules_to_fuse
    """,
    refused="rotation adapter is_marlin_format",
)
_AUTO_ROUND = _GPTQ + Keys(
    honoured="packing_format data_type extra_config regex_config",
    harmless="""
        autoround_version provider act_bits act_data_type act_group_size act_sym act_dynamic amp
        enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps iters lr
        low_gpu_mem_usage minmax_lr nsamples quant_block_list scale_dtype seqlen supported_types
        static_attention_dtype static_kv_dtype static_attention_granularity static_kv_granularity
        to_quant_block_names
    """,
    refused="super_bits super_group_size rotation_configs rotation_config hadamard_config",
)
_FP8 = _COMMON + Keys(
    honoured="weight_block_size fmt scale_fmt expert_dtype ignored_layers",
    harmless="activation_scheme activation_scale_ub",
    refused="weight_scale_semantics rotation rotation_configs",
)
_COMPRESSED_TENSORS = _COMMON + Keys(
    honoured="config_groups format ignore quantization_status sparsity_config",
    harmless="version kv_cache_scheme global_compression_ratio run_compressed use_optimized_inference",
    refused="transform_config moe_sparsity_config",
)
_MODELOPT = _COMMON + Keys(
    honoured="quant_algo quantization config_groups ignore exclude_modules group_size",
    harmless="producer kv_cache_quant_algo kv_cache_scheme",
    refused="pre_quant_scale has_zero_point",
)
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "fp8_pb_wo", "MXFP8")
# AutoRound also exports under GPTQ's and AWQ's names, with keys of its own.
METHODS = {
    "gptq": _AUTO_ROUND,
    "awq": _AUTO_ROUND,
    "auto-round": _AUTO_ROUND,
    "compressed-tensors": _COMPRESSED_TENSORS,
    "fp8": _FP8,
    "fbgemm_fp8": _FP8,
    "modelopt": _MODELOPT,
    "mxfp4": _COMMON,
}
# Of one of compressed-tensors' `config_groups`, and of that group's `weights`.
GROUP_KEYS = Keys(honoured="targets weights format", harmless="input_activations output_activations")
WEIGHT_KEYS = Keys(
    honoured="num_bits type symmetric group_size strategy block_structure actorder scale_dtype zp_dtype",
    harmless="dynamic observer observer_kwargs",
    refused="sub_block_structure scale_block_structure",
)
_COMPRESSED_FORMATS = (
    "dense",
    "fakequant",
    "mixed-precision",
    *(f"{kind}-quantized" for kind in ("naive", "int", "float", "pack", "mxfp8")),
)
# The method and the layout whose tensors AutoRound writes.
_PACKING_FORMATS = {
    "auto_round": ("gptq", "gptq_v2"),
    "auto_round:gptqmodel": ("gptq", "gptq_v2"),
    "auto_round:auto_gptq": ("gptq", "gptq"),
    "auto_round:auto_awq": ("awq", "gemm"),
}


def read_quantization_config(folder: Path, notes: list[str]) -> Config:
    """The checked settings, with AutoRound's restated as GPTQ's or AWQ's. Empty if there are none."""
    settings = _stated(folder)
    method = settings.typed("quant_method", str, "").lower()
    if method not in METHODS:
        return settings
    METHODS[method].check(settings, "quantization_config", notes)
    if method == "compressed-tensors":
        _check_compressed_tensors(settings, notes)
    if method == "modelopt":
        settings.with_defaults(**settings.typed("quantization", dict, {})).require_one_of(
            "quant_algo", _MODELOPT_ALGORITHMS
        )
    if method != "auto-round":
        return Config({**settings.values, "quant_method": method})
    settings.require(data_type="int")
    method, layout = settings.choice("packing_format", _PACKING_FORMATS, "auto_round:auto_gptq")
    return Config({**settings.values, "quant_method": method, "checkpoint_format": layout})


def check_method(settings: Config) -> None:
    """Refuses a method that we cannot read."""
    if (method := settings.typed("quant_method", str, "")) and method not in METHODS:
        raise SourceError(
            f"the checkpoint is pre-quantized ({method!r:.40}), and only {', '.join(METHODS)} are read; "
            "build from the unquantized one, with --quantize"
        )


def _stated(folder: Path) -> Config:
    config = Config(read_document(folder / "config.json") if (folder / "config.json").is_file() else {})
    # A multimodal model may state them for its text model alone.
    config = config.with_defaults(**config.typed("text_config", dict, {}))
    own = next((name for name in OWN_FILES if (folder / name).is_file()), None)
    in_own_file = {"quant_method": OWN_FILES[own]} | read_document(folder / own) if own else {}
    for key in filter(config.has, ("quantization_config", "compression_config", "quantization")):
        return Config({"quant_method": key} | in_own_file | config.typed(key, dict))
    return Config(
        {"quant_method": "quantization_bit"} if config.values.get("quantization_bit") else in_own_file
    )


def _check_compressed_tensors(settings: Config, notes: list[str]) -> None:
    settings.require_one_of("format", _COMPRESSED_FORMATS)
    Config(settings.typed("sparsity_config", dict, {})).require(format="dense")
    for name, fields in settings.typed("config_groups", dict, {}).items():
        # A preset's name has only a list of targets.
        group = Config(fields if isinstance(fields, dict) else {})
        GROUP_KEYS.check(group, f"quantization_config's {name}", notes)
        group.require_one_of("format", _COMPRESSED_FORMATS)
        weights = Config(group.typed("weights", dict, {}))
        WEIGHT_KEYS.check(weights, f"quantization_config's {name}.weights", notes)
        weights.require_one_of("num_bits", (2, 4, 8))
