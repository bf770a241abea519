"""llama.cpp as a contender. `make llama-cpp` compiles it for this processor."""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.common import THREADS
from benchmarks.peers import Start
from tests.gguf.peer import HOME

sys.path.append(str(HOME / "site"))
import llama_cpp

_CONTEXT = 2560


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
