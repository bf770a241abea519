"""llama.cpp as a contender. `pip install llama-cpp-python gguf` compiles it for this processor."""

import json
from collections.abc import Callable
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray
from safetensors.torch import load_file

from benchmarks.common import THREADS
from benchmarks.peers import Start

_CONTEXT = 2560


def write_q4_0(checkpoint: Path, path: Path) -> None:
    """A Llama checkpoint, without its tokenizer, quantized by llama.cpp itself."""
    config, halves = json.loads((checkpoint / "config.json").read_text()), path.with_suffix(".f16")
    layers, head_dim = config["num_hidden_layers"], config["hidden_size"] // config["num_attention_heads"]
    writer, names = gguf.GGUFWriter(halves, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    for name, tensor in load_file(checkpoint / "model.safetensors").items():
        array = (tensor.half() if tensor.ndim == 2 else tensor.float()).numpy()
        if "q_proj" in name or "k_proj" in name:
            # Its rotary pairs are interleaved.
            array = array.reshape(-1, 2, head_dim // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama_cpp.llama_model_quantize(bytes(halves), bytes(path), options):
        raise RuntimeError(f"llama.cpp could not quantize {halves}")
    halves.unlink()


def opened(path: Path, **options: object) -> llama_cpp.Llama:
    threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
    return llama_cpp.Llama(str(path), n_ctx=_CONTEXT, verbose=False, **threads, **options)


def contender(path: Path, *, flash_attn: bool) -> Start:
    model = opened(path, flash_attn=flash_attn)

    def best_token() -> int:
        return int(np.ctypeslib.as_array(llama_cpp.llama_get_logits(model.ctx), (model.n_vocab(),)).argmax())

    def start(prompt: NDArray[np.int64], steps: int) -> Callable[[], object]:
        model.reset()
        model.eval(prompt.tolist())
        return lambda: model.eval([best_token()])

    return start


def logits(path: Path, ids: NDArray[np.int64]) -> NDArray[np.float32]:
    model, rows = opened(path, logits_all=True), []
    for row in ids:
        model.reset()
        model.eval(row.tolist())
        rows.append(model.scores[: len(row)].copy())
    return np.array(rows)
