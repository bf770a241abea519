"""Every op and operator gives NumPy's result or is refused: with empty axes, and numbers on either side."""

import operator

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
