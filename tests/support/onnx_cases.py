"""The cases that the onnx package generates for its own ops, as graphs of ours."""

import warnings
from importlib import import_module

import onnx
from onnx.backend.test.case import node as node_cases

import graphbuilder as gb
from graphbuilder import ops

STAGES = ["scaled", "capped", "masked", "probabilities"]


def collect():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in ("attention", "rotaryembedding", "tensorscatter"):
            import_module(f"{node_cases.__name__}.{module}")
    return [case for case in node_cases._NodeTestCases if "_expanded" not in case.name]


CASES = collect()


def attention(inputs, options, wanted):
    q, k, v, dense, past_key, past_value, lengths = (*inputs, *[None] * 7)[:7]
    merged = q.rank == 3
    if merged:
        q = ops.split_heads(q, options.pop("q_num_heads"))
        k, v = (ops.split_heads(x, options["kv_num_heads"]) for x in (k, v))
    offset = None if lengths is None else lengths - q.shape[2]
    if past_key is not None:
        offset = ops.constant([past_key.shape[2]])
        k, v = ops.concat([past_key, k], 2), ops.concat([past_value, v], 2)
    window = tuple(options.pop(f"{side}_window_size", -1) for side in ("left", "right"))
    mask = ops.Mask(
        causal=bool(options.pop("is_causal", 0)),
        window=None if window == (-1, -1) else tuple(None if size < 0 else size for size in window),
        key_lengths=lengths,
        query_offset=offset,
        dense=dense,
    )
    settings = {"scale": options.pop("scale", None), "softcap": options.pop("softcap", 0) or None}
    stage = STAGES[options.pop("qk_matmul_output_mode", 0)]
    # Our softmax is always in float32.
    assert options.keys() <= {"softmax_precision", "q_num_heads", "kv_num_heads"}
    if wanted == 4:
        y, scores = ops.attention_and_scores(q, k, v, mask, stage=stage, **settings)
    else:
        y, scores = ops.attention(q, k, v, mask, **settings), None
    return ops.merge_heads(y) if merged else y, k, v, scores


def rotary(inputs, options, wanted):
    x, cos, sin, positions = (*inputs, None)[:4]
    heads = ops.split_heads(x, options["num_heads"]) if x.rank == 3 else x
    pairs = (options.get("rotary_embedding_dim") or heads.shape[3]) // 2
    table = ops.RotaryTable(
        *(ops.narrow(t, -1, 0, pairs) for t in (cos, sin)), bool(options.get("interleaved"))
    )
    y = ops.rotary(heads, positions, table)
    return [ops.merge_heads(y) if x.rank == 3 else y]


def scatter(inputs, options, wanted):
    return [ops.scatter(*inputs, axis=options.get("axis", -2), circular=options.get("mode") == b"circular")]


def traced(case, target):
    """The case as a graph of our ops, with its inputs by name and its expected outputs."""
    (node,), ((inputs, expected),) = case.model.graph.node, case.data_sets
    inputs, expected = (
        [onnx.numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else a for a in arrays]
        for arrays in (inputs, expected)
    )
    arrays = dict(zip(filter(None, node.input), inputs, strict=True))
    options = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    translate = {"Attention": attention, "RotaryEmbedding": rotary, "TensorScatter": scatter}[node.op_type]
    with gb.Graph(target) as graph:
        tensors = [
            graph.input(name, arrays[name].dtype, arrays[name].shape) if name else None for name in node.input
        ]
        for name, result in zip(node.output, translate(tensors, options, len(node.output)), strict=False):
            if name:
                graph.output(name, result)
    return graph, arrays, expected
