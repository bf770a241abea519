"""A kernel checks every length and offset that it is given. These nodes are handed wrong ones directly."""

import numpy as np
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from graphbuilder.kernels.packing import Format, Matrix, Numbers, pack
from graphbuilder.kernels.sources import sources_id
from graphbuilder.kernels.swap.editing import DOMAIN
from tests.kernels.graphs import examples, model_of, node, session_options


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def sound_node(op):
    """The inputs and the attributes of a node that runs."""

    def packed(outputs, inputs, stack=1):
        numbers = Numbers(
            ones(stack * outputs, inputs // 8, dtype=np.uint32), ones(stack * outputs, inputs // 32)
        )
        return pack(Matrix(Format.INT4, outputs, inputs, lambda: numbers, 32, stack))

    cached = {"q": ones(2, 3, 16), "k": ones(2, 3, 8), "v": ones(2, 3, 8)}
    cached |= dict.fromkeys(("past_k", "past_v"), ones(2, 1, 9, 8, dtype=np.int8))
    cached |= {"last": np.int32([8, 4]), "total": np.int32([9]), "cos": ones(9, 4), "sin": ones(9, 4)}
    cached |= {"sinks": ones(2), "k_scale": ones(8), "v_scale": ones(8), "counts": np.int32([3, 1])}
    whole = {"q": ones(2, 4, 3, 8), "k": ones(2, 2, 5, 8), "v": ones(2, 2, 5, 6)}
    whole |= {"lengths": np.int64([5, 2]), "sinks": ones(4), "k_scale": ones(16), "v_scale": ones(12)}
    whole |= {"chosen": None, "mask": ones(2, 1, 3, 5, dtype=bool)}
    experts = {
        "x": ones(2, 32),
        "logits": ones(2, 3),
        "first": packed(64, 32, 3),
        "second": packed(32, 32, 3),
    }
    return {
        "GroupQueryAttention": (cached, {"heads": 2, "kv_heads": 1}),
        "Attention": (whole, {"mod": 1}),
        "Attention to chosen keys": (whole | {"chosen": ones(2, 2, 3, 4, dtype=np.int64)}, {"mod": 1}),
        "ChooseKeys": (
            {
                "q": ones(2, 4, 3, 8),
                "keys": ones(2, 1, 9, 8),
                "positions": np.int64([[6, 7, 8], [0, 1, 2]]),
                "ends": np.int64([9, 2]),
                "weights": ones(2, 4, 3, 1),
            },
            {"top_k": 2, "block": 2, "recent": 1, "groups": 1, "is_causal": 1},
        ),
        "CacheWrite": (
            {
                "cache": ones(2, 2, 9, 6, dtype=np.int16),
                "new": ones(2, 3, 11),
                "past": np.int64([6, 0]),
                "lengths": np.int64([3, 1]),
            },
            {"has_token_scales": 1, "channels": [3, 11]},
        ),
        "Rotary": (
            {
                "x": ones(2, 3, 8),
                "cos": ones(9, 2),
                "sin": ones(9, 2),
                "positions": ones(2, 3, dtype=np.int64),
            },
            {"heads": 2},
        ),
        "LayerNorm": (
            {"x": ones(2, 5), "weight": ones(5), "residual": ones(2, 5), "bias": ones(5)},
            {"epsilon": 0.1},
        ),
        "CausalConv": ({"x": ones(2, 3, 5), "w": ones(5, 1, 4), "b": ones(5), "earlier": ones(2, 3, 5)}, {}),
        "LinearAttention": (
            {
                "q": ones(2, 3, 5),
                "k": ones(2, 3, 5),
                "v": ones(2, 3, 32),
                "past": ones(2, 2, 5, 16),
                "decay": ones(2, 3, 2),
                "beta": ones(2, 3, 2),
            },
            {},
        ),
        "MatMul": ({"x": ones(2, 64), "weights": packed(5, 64)}, {}),
        "MoE": (experts, {"top_k": 2}),
        "RMSNorm": ({"x": ones(2, 5), "weight": ones(5), "residual": ones(2, 5)}, {}),
        "SwiGLU": ({"gate": ones(2, 5), "up": ones(2, 5)}, {}),
    }[op]


def run(library, op, feeds, attributes):
    op, given = op.split()[0], {name: x for name, x in feeds.items() if x is not None}
    outputs = ["y", *{"GroupQueryAttention": ["keys", "values"], "LinearAttention": ["present"]}.get(op, [])]
    model = model_of(
        [
            node(
                f"{DOMAIN}.{op}",
                [name * (name in given) for name in feeds],
                outputs,
                **{"library": sources_id(), **attributes},
            )
        ],
        given,
    )
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    options = session_options()
    options.register_custom_ops_library(str(library.path))
    return ort.InferenceSession(model.SerializeToString(), options).run(None, given)


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("GroupQueryAttention", {"last": np.int32([9, 4])}, "longer than the cache"),
        ("GroupQueryAttention", {"last": np.int32([-5, 4])}, "longer than the cache"),
        (
            "GroupQueryAttention",
            {"last": np.int32([30, 4]), "total": np.int32([31])},
            "longer than the cache",
        ),
        ("GroupQueryAttention", {"last": np.int32([1, 4])}, "more new tokens"),
        ("GroupQueryAttention", {"counts": np.int32([4, 1])}, "more new tokens"),
        ("GroupQueryAttention", {"counts": np.int32([-1, 1])}, "more new tokens"),
        ("GroupQueryAttention", {"counts": np.int32([1])}, "one length for each row"),
        ("GroupQueryAttention", {"total": np.int32([-1])}, "one positive number"),
        ("GroupQueryAttention", {"cos": ones(8, 4), "sin": ones(8, 4)}, "longer than the rotary tables"),
        ("GroupQueryAttention", {"cos": ones(9, 5), "sin": ones(9, 5)}, "do not fit the heads"),
        ("GroupQueryAttention", {"v_scale": ones(1)}, "a scale for each channel"),
        ("GroupQueryAttention", {"kv_heads": 0}, "does not divide"),
        ("Attention", {"lengths": np.int64([6, 2])}, "outside the keys"),
        ("Attention", {"lengths": np.int64([-1, 2])}, "outside the keys"),
        ("Attention", {"mask": ones(2, 3, 3, 5, dtype=bool)}, "does not broadcast"),
        ("Attention", {"mod": 2}, "wrong type"),
        ("Attention", {"mod": 4000}, "not registered"),
        ("Attention", {"sinks": ones(3)}, "one sink for each head"),
        ("Attention", {"k": ones(2, 2, 5, 8, dtype=np.int16)}, "no room for its tokens' scales"),
        ("Attention", {"k": ones(2, 2, 5, 8, dtype=np.int64)}, "wrong type"),
        ("Attention", {"q": ones(2, 3, 32), "heads": 4, "q_channels": [8, 40]}, "do not fit together"),
        ("Attention to chosen keys", {"chosen": ones(2, 2, 2, 4, dtype=np.int64)}, "do not fit the queries"),
        ("CacheWrite", {"past": np.int64([7, 0])}, "longer than the cache"),
        ("CacheWrite", {"past": np.int64([-1, 0])}, "longer than the cache"),
        ("CacheWrite", {"channels": [-5, 3]}, "do not fit the cache"),
        ("Rotary", {"positions": np.full((2, 3), 9)}, "outside the rotary tables"),
        ("Rotary", {"positions": np.full((2, 3), -1)}, "outside the rotary tables"),
        ("MatMul", {"activation": 9}, "activation is unknown"),
        ("MatMul", {"x": ones(2, 63)}, "the weights' width"),
        ("MatMul", {"weights": ones(3, dtype=np.uint8)}, "weights are missing"),
        ("MoE", {"top_k": 4}, "out of range"),
        ("MoE", {"logits": ones(2, 2)}, "one logit for each expert"),
        ("RMSNorm", {"residual": ones(1, 5)}, "the shape of x"),
        ("SwiGLU", {"up": None}, "differ in shape"),
    ],
)
def test_says_what_is_wrong(library, op, changes, message):
    feeds, attributes = sound_node(op)
    run(library, op, feeds, attributes)
    for name, value in changes.items():
        (feeds if name in feeds else attributes)[name] = value
    with pytest.raises(InvalidArgument, match=message):
        run(library, op, feeds, attributes)


@pytest.mark.parametrize("word", range(6))
@pytest.mark.parametrize("value", [7, 1 << 20, (1 << 32) - 1])
def test_a_header_that_disagrees_with_its_weights(library, word, value):
    feeds, attributes = sound_node("MoE")
    feeds["first"][:64].view(np.uint32)[word] = value
    with pytest.raises(InvalidArgument, match=r"packed weights|do not fit"):
        run(library, "MoE", feeds, attributes)


@pytest.mark.parametrize(
    "op",
    [
        "GroupQueryAttention",
        "Attention",
        "Attention to chosen keys",
        "CacheWrite",
        "CausalConv",
        "ChooseKeys",
        "LayerNorm",
        "Rotary",
        "LinearAttention",
        "MatMul",
        "MoE",
        "RMSNorm",
        "SwiGLU",
    ],
)
@examples(80)
@given(st.data())
def test_any_shape_is_refused_or_read_within_its_bounds(library, op, data):
    feeds, attributes = sound_node(op)
    names = [name for name, x in feeds.items() if x is not None]
    for name in data.draw(st.sets(st.sampled_from(names), min_size=1, max_size=2)):
        sizes = st.tuples(
            *(st.sampled_from([size, size, size - 1, size + 1, 0]) for size in feeds[name].shape)
        )
        feeds[name] = np.resize(feeds[name], data.draw(sizes | st.lists(st.integers(0, 3), max_size=5)))
    try:
        y, *_ = run(library, op, feeds, attributes)
    except InvalidArgument as error:
        assert f"running {op.split()[0]} node" in str(error)
    else:
        assert np.isfinite(y).all()
