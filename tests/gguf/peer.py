"""llama.cpp's converter, quantizer and runtime, which `make test-llama-cpp` installs.

They run in a process of their own, since the converter brings its own gguf package.
"""

import functools
import logging
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

HOME = Path(os.environ.get("LLAMA_CPP", Path(sys.prefix) / "llama.cpp"))
SOURCE = HOME / "source"


def _use_llama_cpp():
    sys.path[:0] = map(str, (SOURCE, SOURCE / "gguf-py", HOME / "site"))


@functools.cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use_llama_cpp)


def _call(name, *arguments):
    return globals()[name].__wrapped__(*arguments)


def _apart(function):
    return functools.wraps(function)(
        lambda *given: _process().submit(_call, function.__name__, *given).result()
    )


def convert(checkpoint, path, *flags):
    script = SOURCE / "convert_hf_to_gguf.py"
    subprocess.run([sys.executable, script, checkpoint, "--outfile", path, *flags], check=True)
    return path


@_apart
def convert_without_tokenizer(checkpoint, path, *flags):
    import conversion
    import convert_hf_to_gguf

    def without_tokenizer(self):
        self._set_vocab_none()
        self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

    conversion.load_all_models()
    for kind in (kinds := [conversion.base.TextModel]):
        kind.set_vocab = without_tokenizer
        kinds += kind.__subclasses__()
    sys.argv = ["convert", str(checkpoint), "--outfile", str(path), *flags]
    logging.disable(logging.WARNING)
    convert_hf_to_gguf.main()
    return path


@_apart
def quantize(source, path, kind):
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{'' if kind == 'ALL_F32' else 'MOSTLY_'}{kind}")
    options.allow_requantize = True
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), options) == 0
    return path


@_apart
def logits(path, row):
    """With a cache of float32."""
    import llama_cpp

    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    assert model, f"llama.cpp cannot load {path}"
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch, options.flash_attn_type = 256, 1, 1, 0
    options.type_k = options.type_v = llama_cpp.GGML_TYPE_F32
    context, batch = (
        llama_cpp.llama_init_from_model(model, options),
        llama_cpp.llama_batch_init(len(row), 0, 1),
    )
    batch.n_tokens = len(row)
    for place, token in enumerate(row):
        batch.token[place], batch.pos[place], batch.logits[place] = token, place, True
        batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
    assert llama_cpp.llama_decode(context, batch) == 0
    shape = len(row), llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    result = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), shape).copy()
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return result


@_apart
def tokenize(path, texts):
    import llama_cpp

    model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return [model.tokenize(text.encode(), add_bos=False, special=True) for text in texts]
