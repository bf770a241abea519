"""The protocol of caches: every kind keeps to it, and a new kind is one class."""

import json
import random
import shutil

import numpy as np
import pytest

import graphbuilder as gb
from graphbuilder.runtime.cache.dense import DenseCache
from tests.support import tiny

HOLDERS = {
    "self": "llama",
    "window": "mistral",
    "state": "qwen3_5_text",
    "cross": "t5",
    "index": "qwen4_text",
}


def test_each_kind_has_a_model_here():
    assert HOLDERS.keys() == DenseCache.by_pool.keys()


@pytest.mark.parametrize("pool", HOLDERS)
def test_a_moved_copied_and_trimmed_row_goes_on_as_a_fresh_one(built, pool):
    chance = random.Random(pool)
    with gb.load(built(HOLDERS[pool]), threads=1) as model:
        contexts = {}
        if pool == "cross":
            contexts = {"context": model.encode({"input_ids": [[3, 4, 5]] * 2})}
        state, rows = model.start(**contexts), [[], []]
        assert pool in {kind.pool for kind in state._cache.kinds}
        for _ in range(12):
            new = [
                [chance.randrange(tiny.VOCAB) for _ in range(chance.choice([1, 2, 5 if contexts else 19]))]
                for _ in rows
            ]
            rows, logits = [old + ids for old, ids in zip(rows, new, strict=True)], state.feed(new)
            assert tiny.relative_error(logits, model.start(**contexts).feed(rows)) < 1e-4
            if chance.random() < 0.5:
                rows = [row[: max(len(row) - chance.randrange(3), 1)] for row in rows]
                state.rewind(list(map(len, rows)))
            state = state.fork() if chance.random() < 0.5 else state


def test_a_new_kind_of_cache_takes_one_class(built, tmp_path, monkeypatch):
    folder = shutil.copytree(built("llama"), tmp_path / "build")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["ranks"][0]["caches"][1]["kind"] = "coarse"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with gb.load(folder, threads=1) as model, pytest.raises(gb.Error, match="unknown kind 'coarse'"):
        model.start()

    monkeypatch.setattr(DenseCache, "by_pool", dict(DenseCache.by_pool))

    class CoarseCache(DenseCache):
        """It can go back only to a multiple of four tokens."""

        pool = "coarse"

        def reachable(self, row, length):
            return length // 4 * 4

    prompts = tiny.rows(11, 5)
    with gb.load(folder, threads=1) as model, gb.load(built("llama"), threads=1) as plain:
        options = {"max_new_tokens": 20, "stop_tokens": [], "lookup": True}
        assert model.generate_tokens(prompts, **options) == plain.generate_tokens(prompts, **options)
        (state := model.start()).feed(prompts[:1])
        assert state._cache.reachable(0, 7) == 4
        state.rewind(7)
        assert np.allclose(state.feed([[9]]), plain.start().feed([[*prompts[0][:7], 9]]), atol=1e-4)
