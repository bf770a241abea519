"""What a model needs of a build's options. `build` and `plan` both come here, so they refuse alike."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from numpy.typing import DTypeLike

from graphbuilder.core.dtypes import as_dtype
from graphbuilder.core.options import Options
from graphbuilder.core.runtimes import runtime_named
from graphbuilder.core.sharding import PADDING_SLACK
from graphbuilder.core.signature import ALL_TOKENS, MAIN_GRAPH, Role, Signature, Task
from graphbuilder.export.runtimes import genai, transformers_js, vision_language
from graphbuilder.models import Definition
from graphbuilder.specs.layers import Precision
from graphbuilder.tracing.graph import Graph
from graphbuilder.util.errors import OptionError

_TOKEN_DTYPES = ("int64", "int32", "float32", "bool")
# A token input's name is an input of the graph, an argument of mods, and a keyword of `State.feed`.
_TAKEN_NAMES = {*Role, "score", "head", "query", "key", "all_positions", "hidden_states"}


def options_for(model: Definition, options: Options, *, dtype_was_given: bool) -> Options:
    """The options with this model's default dtype, or an error if they do not suit it."""
    signature = model.signature
    if model.dtype:
        return _options_for_a_file(model.dtype, options, dtype_was_given)
    if options.shapes and model.wires:
        raise OptionError(
            "--shapes is not for a model of several graphs, whose context changes from step to step"
        )
    if signature.token_inputs and options.runtime_generates:
        raise OptionError(f"{options.runtime} cannot give a model token inputs")
    if signature.images and signature.takes_tokens and options.runtime_generates:
        vision_language.require_plain_positions(signature.images)
    if (
        (signature.embedding_size and not signature.images) or signature.state_size
    ) and options.runtime_generates:
        raise OptionError(f"--inputs-embeds and --hidden-states are not for {options.runtime}")
    if signature.is_conditioned and (options.calibrate or options.cache_dtype or signature.token_inputs):
        raise OptionError("--calibrate, --cache-dtype and token inputs are not for a model of several graphs")
    if signature.is_conditioned and options.runtime == "genai":
        genai.require_lone_whisper(signature, options)
    is_taken = (
        signature.takes_tokens if options.runtime == "transformers.js" else signature.task == Task.GENERATE
    )
    if options.runtime_generates and not is_taken:
        raise OptionError(
            f"{options.runtime} runs only language models; for a layer, use --runtime onnxruntime-X.Y"
        )
    takes_more = signature.embedding_size or signature.is_conditioned
    if options.prune_lm_head and (signature.task != Task.GENERATE or takes_more):
        raise OptionError("--prune-lm-head is for language models that take only tokens")
    if options.calibrate and signature.task != Task.GENERATE:
        raise OptionError("--calibrate is for language models")
    if options.cache_dtype and not signature.causal:
        raise OptionError("--cache-dtype needs a causal model, which has a KV cache")
    if options.runtime == "transformers.js":
        transformers_js.tokenizer_files(model)
    if model.is_quantized and not options.quantize:
        options = options.replace(quantize="int8")
    if model.may_overflow_fp16 and options.dtype == "fp16" and not dtype_was_given:
        has_bf16 = options.runtime is None or "bf16" in runtime_named(options.runtime).dtypes
        return options.replace(dtype="bf16" if has_bf16 else "fp32")
    return options


def takes_only_text(options: Options) -> bool:
    """Whether a checkpoint's tower is left out, since these options have no room for one."""
    return bool(options.shapes) or options.runtime == "genai"


def with_fixed_sizes(signature: Signature, options: Options, ranks: Sequence[Graph]) -> Signature:
    """The signature, with the limit on a row's tokens that `--shapes` sets.

    It refuses an axis that no input has.
    """
    if not (sizes := options.shapes):
        return signature
    free = {dim for rank in ranks for x in rank.inputs.values() for dim in x.shape if isinstance(dim, str)}
    if unknown := sizes.keys() - free:
        raise OptionError(
            f"--shapes names '{min(unknown)}', and the free axes are {', '.join(sorted(map(str, free)))}"
        )
    if signature.task == Task.FUNCTION:
        return signature
    if not signature.causal:
        if sizes.get("seq", 0) > signature.max_length and not signature.any_length:
            raise OptionError(f"--shapes seq is past the model's {signature.max_length} positions")
        return signature.replace(max_length=sizes["seq"], any_length=False) if "seq" in sizes else signature
    # A step's padding must stay inside the tables of positions.
    limits = [signature.max_length + min(PADDING_SLACK - sizes.get("seq", 0), 0)]
    limits += [size for name, size in sizes.items() if name in ("capacity", ALL_TOKENS, "keys")]
    if min(limits) < 1:
        raise OptionError(f"--shapes seq is past the model's {signature.max_length} positions")
    return signature.replace(max_length=min(limits))


def options_of(graph: str, options: Options) -> Options:
    """The options for one of a model's graphs. Only the main one's layers are dealt to stages by count."""
    return options if graph == MAIN_GRAPH else options.replace(stage_layers=None)


def with_token_inputs(model: Definition, token_inputs: Mapping[str, DTypeLike]) -> Definition:
    """The model with the values that come with each token, by name and dtype."""
    if not token_inputs:
        return model
    if model.signature.task == Task.FUNCTION or not isinstance(token_inputs, Mapping):
        raise OptionError("token_inputs is for a model of sequences, and is like {'document': 'int64'}")
    dtypes = {name: as_dtype(dtype).name for name, dtype in token_inputs.items()}
    for name, dtype in dtypes.items():
        if not str(name).isidentifier() or name in _TAKEN_NAMES:
            raise OptionError(f"a token input needs a plain name that nothing else has, and not {name!r:.60}")
        if dtype not in _TOKEN_DTYPES:
            raise OptionError(f"the token input '{name}' must be one of {', '.join(_TOKEN_DTYPES)}")
    return replace(model, signature=model.signature.replace(token_inputs=dtypes))


def _options_for_a_file(dtype: Precision, options: Options, dtype_was_given: bool) -> Options:
    """An ONNX file's nodes are kept as they are."""
    if dtype_was_given and options.dtype != dtype:
        raise OptionError(
            f"the file computes in {dtype}, and keeps that; export it again for another --dtype"
        )
    if options.runtime or options.opset or options.target == "webgpu":
        raise OptionError("an ONNX file keeps its own ops, so it takes no --runtime, --opset or webgpu")
    if options.calibrate or options.cache_dtype or options.cache != "static":
        raise OptionError("--calibrate, --cache and --cache-dtype are not for an ONNX file")
    return options.replace(dtype=dtype)
