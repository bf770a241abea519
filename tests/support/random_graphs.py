"""ONNX graphs written by hand or at random, of ops that have a rule for sharding and ops that have none."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOAT, INT64, END = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, 2**63 - 1
WIDTH = 24


class Builder:
    """`builder.Op(*inputs, **attributes)` adds a node. An input that is not a name becomes a constant."""

    def __init__(self, seed=0):
        self.random, self._numbers = np.random.default_rng(seed), itertools.count()
        self.nodes, self.constants, self.inputs = [], [], []

    def __getattr__(self, op):
        def add(*inputs, results=1, **attributes):
            name = f"{op}{next(self._numbers)}"
            outputs = [f"{name}_{index}" for index in range(results)]
            self.nodes.append(
                helper.make_node(op, list(map(self._name, inputs)), outputs, name, **attributes)
            )
            return outputs[0] if results == 1 else outputs

        return add

    def input(self, name, shape, kind=FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def weight(self, *shape, fan_in=1):
        return self.random.standard_normal(shape, np.float32) / np.float32(fan_in**0.5)

    def size(self, x, axis):
        return self.Shape(x, start=axis, end=axis + 1)

    def linear(self, x, inputs=WIDTH, outputs=WIDTH):
        return self.Add(self.MatMul(x, self.weight(inputs, outputs, fan_in=inputs)), self.weight(outputs))

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def save(self, path, opset=23, **outputs):
        self.nodes += [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
        results = [helper.make_tensor_value_info(name, FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "graph", self.inputs, results, self.constants)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
        return path

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.constants.append(numpy_helper.from_array(array, f"constant{next(self._numbers)}"))
        return self.constants[-1].name


def convolution(g, x):
    kernel, dilation, groups = [g.pick(1, 2, 3, 5), g.pick(1, 3)], [g.pick(1, 1, 2), 1], g.pick(1, 1, 3)
    reach = [(size - 1) * step for size, step in zip(kernel, dilation, strict=True)]
    before = [int(g.random.integers(each + 1)) for each in reach]
    after = [each - first + g.pick(0, 0, 1) for each, first in zip(reach, before, strict=True)]
    weight = g.weight(WIDTH, WIDTH // groups, *kernel, fan_in=WIDTH // groups * np.prod(kernel))
    options = {"strides": [g.pick(1, 1, 2, 3), g.pick(1, 2)], "dilations": dilation, "group": groups}
    return g.Conv(x, weight, g.weight(WIDTH), pads=before + after, **options)


def _same_size(g, x, inputs=WIDTH):
    return g.Conv(x, g.weight(WIDTH, inputs, 3, 3, fan_in=9 * inputs), pads=[1] * 4)


def _old_group_norm(g, x):
    grouped = g.Reshape(x, [0, 4, -1])
    return g.Reshape(g.InstanceNormalization(grouped, g.weight(4), g.weight(4), epsilon=0.1), g.Shape(x))


def _as_tokens(g, x):
    tokens = g.Transpose(g.Reshape(x, [0, WIDTH, -1]), perm=[0, 2, 1])
    for _ in range(g.pick(1, 2)):
        tokens = g.pick(*ON_TOKENS)(g, tokens)
    return g.Reshape(g.Transpose(tokens, perm=[0, 2, 1]), g.Shape(x))


ON_IMAGES = (
    convolution,
    convolution,
    _old_group_norm,
    _as_tokens,
    _as_tokens,
    lambda g, x: g.GroupNormalization(x, g.weight(WIDTH), g.weight(WIDTH), num_groups=3, epsilon=0.1),
    lambda g, x: g.Add(x, _same_size(g, g.Mul(x, g.Sigmoid(x)))),
    lambda g, x: _same_size(g, g.Concat(x, g.Tanh(x), axis=1), 2 * WIDTH),
    lambda g, x: g.Resize(
        x, "", np.float32([1, 1, g.pick(2, 3, 1.5), 1]), mode=g.pick("nearest", "nearest", "linear")
    ),
    lambda g, x: g.Resize(x, "", "", g.Mul(g.Shape(x), [1, 1, 2, 1])),
    lambda g, x: g.Pad(x, [0, 0, g.pick(0, 1), 1, 0, 0, 0, 0]),
    lambda g, x: g.Softmax(x, axis=g.pick(1, 2, 3)),
    lambda g, x: g.Add(x, g.ReduceMean(x, g.pick([1], [3], [2, 3]))),
    lambda g, x: g.Transpose(x, perm=[0, 1, 3, 2]),
    lambda g, x: g.Concat(x, g.Neg(x), axis=g.pick(0, 2, 3)),
    lambda g, x: g.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4),
)


def attention(g, x, memory=None):
    """One of the ways in which files say attention, with or without a mask."""
    memory, heads, form = memory or x, g.pick(2, 3, 6), g.pick("op", "merged", "contrib", "matmul", "folded")
    kv_heads, size = (
        g.pick(heads, 1, heads // 2 if heads == 6 else heads) if form in ("op", "merged") else heads,
        8,
    )
    q, k, v = (g.linear(y, outputs=n * size) for y, n in ((x, heads), (memory, kv_heads), (memory, kv_heads)))
    causal, mask = memory is x and g.pick(0, 0, 1), ""
    if g.pick(0, 0, 1):
        rows, columns = (g.Cast(g.Range(0, g.Squeeze(g.size(y, 1)), 1), to=FLOAT) for y in (x, memory))
        mask = g.Mul(
            g.Sin(g.Add(g.Unsqueeze(rows, [1]), g.Mul(columns, 0.7))), g.weight(1, g.pick(1, heads), 1, 1)
        )
    if form == "contrib":
        options = {"num_heads": heads, "unidirectional": int(causal), "domain": "com.microsoft"}
        y = g.MultiHeadAttention(q, k, v, g.pick("", g.weight(3 * heads * size)), "", mask, **options)
    elif form == "merged":
        y = g.Attention(q, k, v, mask, q_num_heads=heads, kv_num_heads=kv_heads, is_causal=int(causal))
    else:
        q, k, v = (g.Transpose(g.Reshape(y, [0, 0, -1, size]), perm=[0, 2, 1, 3]) for y in (q, k, v))
        y = (
            g.Attention(q, k, v, mask, is_causal=int(causal), scale=0.5)
            if form == "op"
            else _by_hand(g, q, k, v, mask, form)
        )
        y = g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1])
    return g.Add(x, g.linear(y, heads * size))


def _by_hand(g, q, k, v, mask, form):
    if form == "folded":
        flat = [g.Reshape(y, g.Concat([-1], g.Shape(y, start=2), axis=0)) for y in (q, k, v)]
        scores = g.Mul(0.3, g.MatMul(flat[0], g.Transpose(flat[1], perm=[0, 2, 1])))
        return g.Reshape(g.MatMul(g.Softmax(scores), flat[2]), g.Shape(q))
    scores = g.Div(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), 3.0)
    return g.MatMul(g.Softmax(g.Add(scores, mask) if mask else scores), v)


def _joint(g, x):
    """Text and image tokens attend together, and are parted again."""
    text = g.linear(_text(g, x))
    both = attention(g, g.Concat(text, g.linear(x), axis=1))
    if g.pick(0, 1):
        return g.Slice(both, g.size(text, 1), [END], [1])
    return g.Split(both, g.Concat(g.size(text, 1), g.size(x, 1), axis=0), axis=1, results=2)[1]


def _text(g, x):
    """The text input, once for each row of `x`."""
    return g.Expand("text", g.Concat(g.size(x, 0), [1, 1], axis=0))


def gated_mlp(g, x):
    gate, up = g.Split(g.linear(x, outputs=64), axis=-1, num_outputs=2, results=2)
    return g.Add(x, g.linear(g.Mul(g.Gelu(gate), up), 32))


def _flattened(g, x):
    flat = g.Gemm(g.Reshape(x, [-1, WIDTH]), g.weight(WIDTH, WIDTH, fan_in=WIDTH), g.weight(WIDTH), transB=1)
    return g.Reshape(flat, g.Shape(x))


def _branch(g, x):
    def body(op):
        name = f"{x}_{op}{len(g.nodes)}"
        return helper.make_graph(
            [helper.make_node(op, [x], [name])], name, [], [helper.make_tensor_value_info(name, FLOAT, None)]
        )

    chosen = g.If(g.Greater(g.size(x, 1), [9]), then_branch=body("Neg"), else_branch=body("Abs"))
    return g.Reshape(chosen, g.Shape(x))


def _through_a_sequence(g, x):
    parts = g.SplitToSequence(x, WIDTH // 2, axis=2)
    first = attention(g, g.linear(g.SequenceAt(parts, 0), WIDTH // 2))
    return g.Reshape(g.Add(first, g.linear(g.SequenceAt(parts, 1), WIDTH // 2)), g.Shape(x))


ON_TOKENS = (
    attention,
    attention,
    gated_mlp,
    _joint,
    _flattened,
    _branch,
    _through_a_sequence,
    lambda g, x: attention(g, x, _text(g, x)),
    lambda g, x: g.LayerNormalization(g.linear(x), g.weight(WIDTH), g.weight(WIDTH)),
    lambda g, x: g.linear(g.RMSNormalization(g.linear(x), g.weight(WIDTH))),
    lambda g, x: g.Tanh(g.CumSum(g.linear(x), 1)),
    lambda g, x: g.Add(g.linear(x), g.Slice(x, [-1], [-END], [1], [-1])),
    lambda g, x: g.Mul(g.linear(x), g.ReduceMax(x, [g.pick(1, 2)])),
    lambda g, x: g.Add(g.Gather(x, [0], axis=1), g.linear(x)),
    lambda g, x: g.Gather(g.linear(x), g.random.permutation(WIDTH), axis=2),
    lambda g, x: g.Squeeze(g.Tanh(g.Unsqueeze(g.linear(x), [1])), [1]),
)


def random_graph(seed, path):
    """Saves a graph, and returns its inputs. Its axes are free unless the seed divides by 4."""
    g = Builder(seed)
    batch, height, width, text = (int(g.random.integers(1, most + 1)) for most in (2, 13, 5, 6))
    arrays = {"x": g.weight(batch, WIDTH, height, width), "text": g.weight(1, text, WIDTH)}
    x = g.input("x", ["batch", WIDTH, "height", "width"] if seed % 4 else arrays["x"].shape)
    g.input("text", [1, "words", WIDTH] if seed % 4 else arrays["text"].shape)
    x = _same_size(g, x)
    for _ in range(5):
        x = g.pick(*ON_IMAGES)(g, x)
    g.save(path, y=x)
    return arrays
