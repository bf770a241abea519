"""Every op and operator gives NumPy's result or is refused: with empty axes, and numbers on either side."""

import math
import operator
from functools import partial

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import graphbuilder as gb
from graphbuilder import ops

OPERATORS = "add sub mul truediv floordiv mod pow lt le gt ge eq ne and_ or_ xor".split()  # noqa: SIM905
BINARY = {name: (getattr(operator, name),) * 2 for name in OPERATORS}
BINARY |= {
    name: (getattr(ops, name), getattr(np, name)) for name in ("minimum", "maximum", "equal", "floor_divide")
}
UNARY = {name: (getattr(operator, name),) * 2 for name in ("neg", "abs", "invert")}
UNARY |= {name: (getattr(ops, name), getattr(np, name)) for name in ("exp", "sin", "cos", "tanh")}
UNARY |= {
    "log": (lambda x: ops.log(abs(x)), lambda x: np.log(abs(x))),
    "sqrt": (lambda x: ops.sqrt(abs(x)), lambda x: np.sqrt(abs(x))),
    "sigmoid": (ops.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "silu": (ops.silu, lambda x: x / (1 + np.exp(-x))),
    "relu": (ops.relu, lambda x: x.clip(0)),
    "softplus": (ops.softplus, lambda x: np.logaddexp(x, 0)),
    "where": (lambda x: ops.where(x > 1, x, 3), lambda x: np.where(x > 1, x, 3)),
    "where, reversed": (lambda x: ops.where(x > 1, 3, x), lambda x: np.where(x > 1, 3, x)),
    **{
        to: (lambda x, to=to: ops.cast(x, to), lambda x, to=to: x.astype(to))
        for to in ("int64", "float32", "bool")
    },
    "transpose": (lambda x: ops.transpose(x, [*range(x.rank)][::-1]), np.transpose),
    "flatten": (lambda x: ops.reshape(x, [-1]), np.ravel),
    "reshape": (lambda x: ops.reshape(x, [1, *x.shape[::-1]]), lambda x: x.reshape(1, *x.shape[::-1])),
    "expand": (lambda x: ops.expand(ops.unsqueeze(x, 0), [2, *x.shape]), lambda x: np.stack([x, x])),
    "matmul": (lambda x: ops.matmul(x, x, transpose_b=True), lambda x: x @ x.mT),
}


UNARY |= {
    "rsqrt": (lambda x: ops.rsqrt(abs(x)), lambda x: abs(x) ** -0.5),
    "erf": (ops.erf, lambda x: np.vectorize(math.erf, otypes="d")(x)),
    "clip": (lambda x: ops.clip(x, -2, 3), lambda x: x.clip(-2, 3)),
    "squeeze": (lambda x: ops.squeeze(ops.unsqueeze(x, 0), 0), np.asarray),
    "onnx_node": (lambda x: ops.onnx_node("Floor", x), np.floor),
    "onnx_node, with a shape": (lambda x: ops.onnx_node("Trilu", x, upper=0) + 0 * x.mT.mT, np.tril),
    "tap": (lambda x: ops.tap("x", x), np.asarray),
    "vector @": (lambda x: x.flatten() @ x.flatten(), lambda x: x.ravel() @ x.ravel()),
    "array @": (lambda x: np.ones((2, 2)) @ x, lambda x: np.ones((2, 2)) @ x),
    "unbind": (lambda x: ops.stack(list(x)), np.asarray),
    "repeat_interleave": (lambda x: x.repeat_interleave(2, -1), lambda x: x.repeat(2, -1)),
    "chunk": (lambda x: x.chunk(2, -1)[0], lambda x: np.array_split(x, 2, -1)[0]),
}
# These read the same in both.
UNARY |= {
    code: (eval(f"lambda x: {code}"),) * 2
    for code in (
        "x.T",
        "x.mT",
        "x @ x.mT",
        "x.sum()",
        "x.mean((0, -1))",
        "x.min()",
        "x.swapaxes(0, -1)",
        "+x",
    )
}


def _padded(x, axis):
    return np.pad(
        x, [(1, 6 - x.shape[axis]) if other == axis % x.ndim else (0, 0) for other in range(x.ndim)]
    )


ALONG_AN_AXIS = {
    "sum": (ops.reduce_sum, lambda x, axis: x.sum(axis, keepdims=True)),
    "mean": (ops.reduce_mean, lambda x, axis: x.mean(axis, keepdims=True)),
    "max": (ops.reduce_max, lambda x, axis: x.max(axis, keepdims=True)),
    "argmax": (ops.argmax, lambda x, axis: x.argmax(axis, keepdims=True)),
    "softmax": (ops.softmax, lambda x, axis: np.exp(x) / np.exp(x).sum(axis, keepdims=True)),
    "top_k": (lambda x, axis: ops.top_k(x, 1, axis)[0], lambda x, axis: x.max(axis, keepdims=True)),
    "unsqueeze": (ops.unsqueeze, np.expand_dims),
    "concat": (lambda x, axis: ops.concat([x, x], axis), lambda x, axis: np.concatenate([x, x], axis)),
    "narrow": (lambda x, axis: ops.narrow(x, axis, 1, 1), lambda x, axis: x.take([1], axis)),
    "pad": (lambda x, axis: ops.pad(x, axis, 7, before=1), _padded),
    "gather": (
        lambda x, axis: ops.gather(x, ops.constant([[-1, 0]]), axis),
        lambda x, axis: x.take([[-1, 0]], axis),
    ),
}
ALONG_AN_AXIS |= {
    "min": (ops.reduce_min, lambda x, axis: x.min(axis, keepdims=True)),
    "cumsum": (ops.cumsum, np.cumsum),
    "log_softmax": (ops.log_softmax, lambda x, axis: x - np.log(np.exp(x).sum(axis, keepdims=True))),
    "sort": (ops.sort, np.sort),
    "argsort": (
        lambda x, axis: ops.argsort(x, axis, descending=True),
        lambda x, axis: np.argsort(-x, axis, stable=True),
    ),
    "stack": (lambda x, axis: ops.stack([x, x], axis), lambda x, axis: np.stack([x, x], axis)),
    "take_along_axis": (lambda x, axis: ops.take_along_axis(x, ops.argsort(x, axis), axis), np.sort),
    "max, dropping the axis": (lambda x, axis: x.amax(dim=axis), np.max),
}
SHAPES = st.lists(st.integers(0, 3), max_size=3).map(tuple)
DTYPES = st.sampled_from(["float32", "float32", "int64", "int32", "bool"])
NUMBERS = st.sampled_from([1, -1, 2, -3, 7, 1.0, 0.5, -2.0, True, False, 2**40])


def array(shape, dtype, seed):
    """No number is 0, so that any can divide."""
    random = np.random.default_rng(seed)
    if dtype == "bool":
        return np.asarray(random.random(shape) < 0.5)
    return np.asarray(random.integers(2, 12, shape) * random.choice([-1, 1], shape) / 2, dtype)


def compare(ours, theirs, *arrays, free=False):
    """Returns whether the op took the arrays. A graph that was made must give NumPy's result."""
    with gb.Graph() as graph:
        shapes = [[f"n{size}" if free and size > 1 else size for size in x.shape] for x in arrays]
        try:
            inputs = [graph.input(f"x{i}", x.dtype, shapes[i]) for i, x in enumerate(arrays)]
            graph.output("y", y := ours(*inputs))
        except gb.GraphError:
            return False
    with np.errstate(all="ignore"):
        expected = np.asarray(theirs(*arrays))
    assert all(
        isinstance(ours, str) or ours == size for ours, size in zip(y.shape, expected.shape, strict=True)
    )
    if np.isfinite(expected).all():
        report = gb.check_graph(graph, lambda *_: expected, dict(zip(graph.inputs, arrays, strict=True)))
        assert report.ok, str(report)
    return True


@pytest.mark.parametrize("name", BINARY)
def test_two_operands(name):
    (ours, theirs), taken = BINARY[name], []

    @settings(max_examples=25)
    @given(SHAPES, DTYPES, NUMBERS, st.booleans())
    def holds(shape, dtype, number, free):
        a, b = array(shape, dtype, 0), array(shape[1:], dtype, 1)
        taken.append(compare(ours, theirs, a, b, free=free))
        compare(lambda x: ours(x, number), lambda x: theirs(x, number), a)
        compare(lambda x: ours(number, x), lambda x: theirs(number, x), a)
        compare(lambda x: ours(b, x), lambda x: theirs(b, x), a)

    holds()
    assert any(taken)


@pytest.mark.parametrize("name", [*UNARY, *ALONG_AN_AXIS])
def test_one_operand(name):
    (ours, theirs), taken = (UNARY | ALONG_AN_AXIS)[name], []

    @settings(max_examples=40)
    @given(SHAPES, DTYPES, st.integers(-3, 2), st.booleans())
    @example((2, 3), "bool", 0, True)
    def holds(shape, dtype, axis, free):
        more = [axis] if name in ALONG_AN_AXIS else []
        taken.append(
            compare(lambda x: ours(x, *more), lambda x: theirs(x, *more), array(shape, dtype, 0), free=free)
        )

    holds()
    assert any(taken)


ENDS = st.one_of(st.none(), st.integers(-4, 4))
INDICES = st.one_of(
    st.builds(slice, ENDS, ENDS, st.sampled_from([None, None, 2, -1, -2])),
    st.sampled_from([None, ..., 0, -1, [0, -1], [[0]]]),
)


def test_indexing():
    taken = []

    @settings(max_examples=150)
    @given(
        st.lists(st.integers(1, 4), min_size=1, max_size=3),
        st.lists(INDICES, max_size=3).map(tuple),
        st.booleans(),
    )
    def holds(shape, key, free):
        taken.append(compare(lambda x: x[key], lambda x: x[key], array(shape, "float32", 0), free=free))

    holds()
    # Many of the keys have too many entries, which NumPy refuses too.
    assert np.mean(taken) > 0.5
    assert compare(*[lambda x: x[1:] - x[:-1]] * 2, array((3, 2), "float32", 0), free=True)


def test_einsum():
    sizes, taken = {"a": 2, "b": 3, "c": 1, "d": 4, "...": 2}, []
    terms = st.lists(st.sampled_from(list(sizes)), unique=True, max_size=3)

    @settings(max_examples=80)
    @given(st.lists(terms, min_size=1, max_size=3), st.one_of(st.none(), terms), st.booleans())
    def holds(operands, result, free):
        equation = ",".join(map("".join, operands)) + ("" if result is None else "->" + "".join(result))
        arrays = [
            array([sizes[label] for label in term], "float32", seed) for seed, term in enumerate(operands)
        ]
        taken.append(compare(partial(ops.einsum, equation), partial(np.einsum, equation), *arrays, free=free))

    holds()
    assert np.mean(taken) > 0.5


MISTAKES = [
    *(
        "x[0.5]",
        "x[x > 0]",
        "x[0, 0, 0, 0]",
        "x[:, :, 9]",
        "x.reshape(2.5, -1)",
        "x.view(None)",
        "x @ 'a'",
        "x * 'seq'",
    ),
    *(
        "float(x)",
        "len(x)",
        "np.asarray(x)",
        "x.shape[1] - 1",
        "range(x.shape[1])",
        "x.shape[1] ** -0.5",
        "x + None",
    ),
    *(
        "ops.softmax(x, dim=-1)",
        "ops.stack(x)",
        "ops.concat(x, 0)",
        "ops.split(x, 2)",
        "ops.transpose(x, 1, 2)",
    ),
    *(
        "ops.einsum(x, x)",
        "ops.einsum('ab', x)",
        "ops.linear(x, np.ones((4, 4)))",
        "ops.parameter(np.ones(4))",
    ),
    *(
        "ops.constant([x])",
        "ops.onnx_node('Nothing', x)",
        "ops.onnx_node('Relu', x, beta=1)",
        "ops.tap(x, 'name')",
    ),
    *(
        "ops.clip(1, x, x)",
        "x.sum(axes=1)",
        "x.__setitem__(0, 1)",
        "layers.Linear(None, 4, 4)",
        "ops.rotary(x, 3)",
    ),
]


@pytest.mark.parametrize("code", MISTAKES)
def test_an_ordinary_mistake_is_a_graph_error(code):
    with gb.Graph() as graph, pytest.raises(gb.GraphError):
        eval(code, {**globals(), "layers": gb.layers, "x": graph.input("x", "float32", ["batch", "seq", 4])})


MIXING = [
    *(
        "x[:, 1:]",
        "x[:, -1:]",
        "x[:, ::-1]",
        "x.cumsum(1)",
        "ops.sort(x, 1)",
        "x.min(1, True)",
        "x.log_softmax(1)",
    ),
    *(
        "x @ (x.mT @ x)",
        "ops.einsum('bqd,bkd->bqd', x, x)",
        "ops.einsum('bqd,bke,bkd->bqe', x, x, x)",
        "x - x.mean()",
    ),
    *("ops.take_along_axis(x, x.astype('int64'), 1)", "ops.onnx_node('Softmax', x, axis=1)"),
]


@pytest.mark.parametrize("code", MIXING)
def test_what_mixes_tokens_is_refused_in_a_causal_model(tmp_path, code):
    with pytest.raises(gb.GraphError, match="mixes tokens"):
        gb.build(gb.Block(eval(f"lambda _, x, *__: {code}"), 4, {}, causal=True), tmp_path)


def test_narrow_past_a_free_axis_fails_when_it_runs(tmp_path):
    function = gb.Function(
        lambda _, x: {"y": ops.reduce_mean(ops.narrow(x, 0, 3, 4))}, {"x": ("float32", ["n"])}, {}
    )
    with gb.load(gb.build(function, tmp_path)) as model:
        assert model.run({"x": np.arange(8)})["y"] == 4.5
        with pytest.raises(gb.Error, match="narrow runs past the end"):
            model.run({"x": np.arange(5)})


def test_a_mask_of_queries_broadcasts_over_the_keys():
    with gb.Graph() as graph:
        q = graph.input("q", "float32", [1, 1, 4, 8])
        graph.output(
            "y", ops.attention(q, q, q, ops.Mask(dense=ops.constant([[True], [True], [False], [True]])))
        )

    def reference(q):
        odds = np.exp(q @ q.mT / 8**0.5)
        return odds / odds.sum(-1, keepdims=True) @ q * np.array([[1], [1], [0], [1]])

    assert gb.check_graph(graph, reference).ok
