"""What a model needs of a build's options. `build` and `plan` both come here, so they refuse alike."""

from graphbuilder.core.errors import OptionError
from graphbuilder.core.options import Options
from graphbuilder.core.runtimes import runtime_named
from graphbuilder.core.signature import Task
from graphbuilder.export import transformers_js
from graphbuilder.models import Definition


def options_for(model: Definition, options: Options, *, dtype_was_given: bool) -> Options:
    """The options with this model's default dtype, or an error if they do not suit it."""
    signature = model.signature
    is_taken = (
        signature.takes_tokens if options.runtime == "transformers.js" else signature.task == Task.GENERATE
    )
    if options.runtime_generates and not is_taken:
        raise OptionError(
            f"{options.runtime} runs only language models; for a layer, use --runtime onnxruntime-X.Y"
        )
    if options.calibrate and signature.task != Task.GENERATE:
        raise OptionError("--calibrate is for language models")
    if options.cache_dtype and not signature.causal:
        raise OptionError("--cache-dtype needs a causal model, which has a KV cache")
    if options.runtime == "transformers.js":
        transformers_js.tokenizer_files(model)
    if model.may_overflow_fp16 and options.dtype == "fp16" and not dtype_was_given:
        has_bf16 = options.runtime is None or "bf16" in runtime_named(options.runtime).dtypes
        return options.replace(dtype="bf16" if has_bf16 else "fp32")
    return options
