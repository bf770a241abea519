"""Each `score_mod` and `mask_mod` as compiled C, against the same function in NumPy."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import graphbuilder as gb
from graphbuilder import ops
from graphbuilder.kernels.swap import swap_nodes
from graphbuilder.kernels.swap.editing import Swap
from tests.kernels.graphs import assert_close, normal, run_native, run_stock, swapped_ops

# What the mods below call, in NumPy.
NUMPY = SimpleNamespace(
    **vars(np),
    cast=lambda x, dtype: np.asarray(x).astype(dtype),
    constant=np.array,
    gather=np.take,
    relu=lambda x: np.maximum(x, 0),
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
)
TABLE = np.linspace(-1, 1, 7, dtype=np.float32)
MODS = {
    "blocks": {"mask_mod": lambda m, h, q, k: q // 100 == k // 100},
    "by head": {"mask_mod": lambda m, h, q, k: (abs(q - k) <= 40 * h) | ~(k >= 2)},
    "a signed remainder": {"mask_mod": lambda m, h, q, k: ((k - q) % 5 != 1) & ((q - k) % -3 > -2)},
    "nothing for some": {"mask_mod": lambda m, h, q, k: m.minimum(q, k) > m.maximum(h * 70, -k)},
    "cap and slopes": {
        "score_mod": lambda m, s, h, q, k: 3 * m.tanh(s / 3) - m.cast(abs(q - k) * h, "float32") / 90
    },
    "a table": {"score_mod": lambda m, s, h, q, k: s + m.gather(m.constant(TABLE), (q + k) % 14 - 7)},
    "functions": {
        "score_mod": lambda m, s, h, q, k: (
            m.sin(s) + m.cos(s) * m.sigmoid(s) + m.log(m.sqrt(m.exp(-abs(s)) + 1))
        ),
        "mask_mod": lambda m, h, q, k: k < q,
    },
    "choices": {
        "score_mod": lambda m, s, h, q, k: m.where(
            s > 0, m.relu(s) ** 1.5, m.maximum(m.minimum(s, -0.2), -1.0)
        )
    },
    "minus infinity": {"score_mod": lambda m, s, h, q, k: m.where(q + k < 150, -np.inf, s)},
}


def traced(folder, mods, target="cpu"):
    with gb.Graph(target) as graph:
        q = graph.input("q", "float32", ["batch", 4, "queries", 10])
        k, v = (graph.input(name, "float32", ["batch", 2, "keys", 10]) for name in "kv")
        bound = {name: lambda *given, mod=mod: mod(ops, *given) for name, mod in mods.items()}
        graph.output("y", ops.attention(q, k, v, scale=0.4, **bound))
    graph.save(folder / "model.onnx")
    return onnx.load(folder / "model.onnx")


def feeds_of(queries, keys):
    random = np.random.default_rng(0)
    return {"q": normal(random, 2, 4, queries, 10)} | {name: normal(random, 2, 2, keys, 10) for name in "kv"}


@pytest.mark.parametrize("name", MODS)
def test_against_numpy(library, tmp_path, name):
    mods, model = MODS[name], traced(tmp_path, MODS[name], "portable" if name == "blocks" else "cpu")
    for queries, keys, threads in ((1, 1, 1), (3, 333, 2), (301, 290, 3)):
        feeds, places = feeds_of(queries, keys), np.ogrid[:4, :queries, :keys]
        k, v = (feeds[each].repeat(2, 1).astype(np.float64) for each in "kv")
        scores = feeds["q"] @ k.swapaxes(2, 3) * 0.4
        odds = np.exp(mods["score_mod"](NUMPY, scores, *places) if "score_mod" in mods else scores)
        odds *= mods["mask_mod"](NUMPY, *places) if "mask_mod" in mods else 1
        (y,) = run_native(library, model, feeds, ops=["Attention"], threads=threads)
        assert_close(y, odds @ v / odds.sum(-1, keepdims=True).clip(1e-300), 2e-5)


def test_a_hidden_tile_is_never_read(library, tmp_path):
    feeds = feeds_of(5, 640)
    feeds["v"][:, :, 128:512] = np.nan
    model = traced(tmp_path, {"mask_mod": lambda m, h, q, k: (k < 100) | (k > 600)})
    assert np.isfinite(run_native(library, model, feeds, ops=["Attention"])[0]).all()


@pytest.mark.parametrize(
    "mod",
    [lambda m, h, q, k: q // (k - 3) > 0, lambda m, h, q, k: m.gather(m.constant(TABLE), q + k) > 0],
    ids=["division by zero", "outside a table"],
)
def test_a_mod_that_faults_is_an_error(library, tmp_path, mod):
    with pytest.raises(Exception, match="divided by zero, or looked outside a table"):
        run_native(library, traced(tmp_path, {"mask_mod": mod}), feeds_of(9, 9), ops=["Attention"])


def test_a_mod_without_c_stays_on_stock_kernels(library, tmp_path):
    model = traced(tmp_path, {"score_mod": lambda m, s, h, q, k: m.gelu(s)})
    assert not swapped_ops(library, model)
    assert np.isfinite(run_stock(model, feeds_of(3, 3))[0]).all()


def test_neither_names_nor_numbers_reach_the_source(tmp_path):
    sources = []
    for number, name in ((12345, "plain"), (54321, '*/ #include "x"\n')):
        model = traced(tmp_path, {"mask_mod": lambda m, h, q, k, number=number: q - k < number})
        for parent in model.graph.node:
            for each in (inner for attribute in parent.attribute for inner in attribute.g.node):
                each.name, each.doc_string = name, name
        swap_nodes(Swap(model, tmp_path, 1, sources.append))
    assert sources[0] == sources[1] and "12345" not in sources[0].text
