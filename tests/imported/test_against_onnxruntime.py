"""An imported file gives onnxruntime's results: at every length, at every opset, and with integer weights."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper
from onnxruntime.quantization import QuantType, quantize_dynamic

import graphbuilder as gb
from graphbuilder.folder.protos import read_model
from graphbuilder.folder.reading import read_manifest
from graphbuilder.imported.reading import read_graph
from tests.support import tiny
from tests.support.random_graphs import END, FLOAT, INT64, Builder

ort.set_default_logger_severity(4)


def length(g, x):
    return g.size(x, 2)


def filled(g, count):
    return g.ConstantOfShape(g.Concat([1, 2], g.Max(count, [0]), axis=0))


def resized(scale, **options):
    return lambda g, x: g.Resize(x, "", np.float32([1, 1, scale]), **options)


def sliced(start, end, step=1):
    return lambda g, x: g.Slice(x, [start], [end], [2], [step])


def windowed(op, *weights, **options):
    return lambda g, x: getattr(g, op)(x, *(g.weight(*shape) for shape in weights), **options)


# Each takes x [1, 2, n], and changes its last axis.
RULES = {
    **{f"Resize {scale}": resized(scale, mode="linear") for scale in (0.5, 0.6, 0.7, 1.1, 1.5, 2, 1 / 3)},
    "Resize to sizes": lambda g, x: g.Resize(x, "", "", g.Add(g.Shape(x), [0, 0, 3])),
    **{
        f"Slice {each}": sliced(*each)
        for each in [
            (3, END),
            (-4, END),
            (0, -3),
            (2, -2),
            (-5, 4),
            (-6, -2),
            (1, 9, 2),
            (2, END, 3),
            (-1, -END, -1),
            (5, 1, -2),
            (-30, -END, -1),
        ]
    },
    "Slice by a size": lambda g, x: g.Slice(x, g.Sub(length(g, x), [5]), [END], [2]),
    "Slice to a half": lambda g, x: g.Slice(x, [1], g.Div(length(g, x), [2]), [2]),
    **{
        f"{op} {options}": windowed(op, *weights, kernel_shape=[4], **options)
        for op, weights in [
            ("Conv", [(2, 2, 4)]),
            ("MaxPool", []),
            ("AveragePool", []),
            ("ConvTranspose", [(2, 2, 4)]),
        ]
        for options in [
            {"strides": [3]},
            {"strides": [2], "pads": [1, 2]},
            {"strides": [3], "auto_pad": "SAME_UPPER"},
            {"dilations": [2], "strides": [2]},
        ]
    },
    "MaxPool, rounded up": windowed("MaxPool", kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1),
    "Pad": lambda g, x: g.Pad(x, [0, 0, 2, 0, 0, -3]),
    "Pad to a multiple": lambda g, x: g.Pad(
        x, g.Concat([0], g.Mod(g.Neg(length(g, x)), [4]), axis=0), "", [2]
    ),
    "Split": lambda g, x: g.Split(x, axis=2, num_outputs=3, results=3)[2],
    "Squeeze": lambda g, x: g.Reshape(g.Flatten(g.Squeeze(x)), [1, 0, -1]),
    "Tile": lambda g, x: g.Tile(x, [1, 1, 3]),
    "Div": lambda g, x: filled(g, g.Add(g.Div(g.Sub(length(g, x), [9]), [4]), [3])),
    "Div by a negative": lambda g, x: filled(g, g.Add(g.Div(length(g, x), [-3]), [20])),
    **{
        f"Mod {fmod}": lambda g, x, fmod=fmod: filled(
            g, g.Add(g.Mod(g.Sub(length(g, x), [9]), [4], fmod=fmod), [4])
        )
        for fmod in (0, 1)
    },
    "ReduceProd": lambda g, x: filled(g, g.ReduceProd(g.Shape(x), [0])),
    "Range": lambda g, x: filled(g, g.Shape(g.Range(5, g.Squeeze(length(g, x)), 2))),
    "Range backwards": lambda g, x: filled(g, g.Shape(g.Range(g.Squeeze(length(g, x)), 4, -3))),
    "Float sizes": lambda g, x: filled(g, g.Cast(g.Mul(g.Cast(length(g, x), to=FLOAT), 0.7), to=INT64)),
}


def results_by_length(path):
    """onnxruntime's results, at each length that it takes."""
    session = ort.InferenceSession(path)
    for count in range(1, 26):
        x = np.random.default_rng(count).standard_normal((1, 2, count), np.float32)
        try:
            yield x, session.run(None, {"x": x})[0]
        except (
            ort.capi.onnxruntime_pybind11_state.Fail,
            ort.capi.onnxruntime_pybind11_state.InvalidArgument,
            ort.capi.onnxruntime_pybind11_state.RuntimeException,
        ):
            continue


@pytest.mark.parametrize("name", RULES)
def test_a_size_formula_at_every_length(tmp_path, name):
    g = Builder()
    path = g.save(tmp_path / "m.onnx", y=RULES[name](g, g.input("x", [1, 2, "n"])))
    graph, results = read_graph(read_model(path), tmp_path), list(results_by_length(path))
    assert len(results) > 10
    for x, y in results:
        for size, expected in zip(graph.outputs["y"].sizes, y.shape, strict=False):
            assert size.free_symbols - graph.symbols or size.subs(*graph.symbols, x.shape[2]) == expected, (
                x.shape
            )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in RULES if name.startswith(("Resize", "Slice", "Conv", "Pad", "MaxPool"))]
)
@pytest.mark.full
def test_shards_at_every_length(tmp_path, name):
    g = Builder()
    x = g.Conv(g.input("x", [1, 2, "n"]), g.weight(2, 2, 3), pads=[1, 1])
    path = g.save(tmp_path / "m.onnx", y=g.Conv(RULES[name](g, x), g.weight(2, 2, 3), pads=[1, 1]))
    with gb.load(gb.build(path, tmp_path / "out", patch=3), threads=1) as model:
        for x, y in results_by_length(path):
            np.testing.assert_allclose(model.run({"x": x})["y"], y, atol=1e-4)


def assert_as_onnxruntime(path, x, tolerance=1e-4, **options):
    (expected,) = ort.InferenceSession(path).run(None, {"x": x})
    with gb.load(gb.build(path, path.with_name("out"), force=True, **options), threads=1) as model:
        assert tiny.relative_error(model.run({"x": x})["y"], expected) < tolerance


OLD = {
    "LayerNormalization": (14, lambda g, x: g.LayerNormalization(x, g.weight(6))),
    "RandomNormalLike": (17, lambda g, x: g.Add(x, g.Mul(g.RandomNormalLike(x), 0.0))),
    "GlobalLpPool": (9, lambda g, x: g.GlobalLpPool(x)),
    "GroupNormalization": (18, lambda g, x: g.GroupNormalization(x, g.weight(2), g.weight(2), num_groups=2)),
    "Upsample 7": (7, lambda g, x: g.Upsample(x, scales=[1.0, 1.0, 2.0, 1.5], mode="linear")),
    "Upsample 9": (9, lambda g, x: g.Upsample(x, np.float32([1, 1, 1.5, 3]))),
    "Resize 10": (10, lambda g, x: g.Resize(x, np.float32([1, 1, 2, 1.5]), mode="linear")),
    "Resize 10, nearest": (10, lambda g, x: g.Resize(x, np.float32([1, 1, 0.7, 1.5]))),
    "Scatter": (9, lambda g, x: g.Scatter(x, [[[[1]]]], np.float32([[[[5]]]]), axis=3)),
    "Softmax": (11, lambda g, x: g.Softmax(x, axis=2)),
    "Hardmax": (11, lambda g, x: g.Hardmax(x, axis=2)),
    "Slice": (9, lambda g, x: g.Slice(x, starts=[1], ends=[4], axes=[3])),
    "Split": (13, lambda g, x: g.Split(x, axis=3, results=2)[1]),
    "Clip": (7, lambda g, x: g.Clip(x, min=0.1)),
    "Pad": (7, lambda g, x: g.Pad(x, pads=[0, 0, 1, 0, 0, 0, 0, 2], value=1.5)),
    "ReduceMean": (13, lambda g, x: g.ReduceMean(x, axes=[1])),
    "BatchNormalization": (
        7,
        lambda g, x: g.BatchNormalization(x, *(abs(g.weight(4)) for _ in range(4)), spatial=1),
    ),
    "Dropout": (7, lambda g, x: g.Dropout(x, ratio=0.3)),
    "GridSample": (16, lambda g, x: g.GridSample(x, g.weight(1, 3, 3, 2), mode="bilinear")),
    "DFT": (17, lambda g, x: g.DFT(g.Unsqueeze(x, [4]))),
    "RoiAlign": (
        10,
        lambda g, x: g.RoiAlign(x, np.float32([[0, 1, 4, 5]]), [0], output_height=2, output_width=2),
    ),
}


@pytest.mark.parametrize("name", OLD)
def test_an_op_of_an_older_opset(tmp_path, name):
    g, (opset, add) = Builder(), OLD[name]
    path = g.save(tmp_path / "m.onnx", opset, y=add(g, g.input("x", [1, 4, 6, 6])))
    assert_as_onnxruntime(path, g.weight(1, 4, 6, 6))


def test_a_local_function_with_a_default_and_an_opset_of_its_own(tmp_path):
    g, inner = Builder(), helper.make_node("LeakyRelu", ["a"], ["b"])
    inner.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    model = onnx.load(g.save(tmp_path / "m.onnx", 18, y=g.F(g.input("x", [4, 6]), domain="local")))
    model.opset_import.append(helper.make_opsetid("local", 1))
    default, opsets = [helper.make_attribute("alpha", 0.5)], [helper.make_opsetid("", 17)]
    model.functions.append(
        helper.make_function("local", "F", ["a"], ["b"], [inner], opsets, attribute_protos=default)
    )
    onnx.save(model, tmp_path / "m.onnx")
    assert_as_onnxruntime(tmp_path / "m.onnx", g.weight(4, 6))


@pytest.mark.slow
@pytest.mark.full
def test_formulas_do_not_grow_with_nested_crops(tmp_path):
    g = Builder()
    x = g.input("x", [1, 2, "n"])
    for _ in range(30):
        x = g.Add(g.Slice(x, [1], [-1], [2]), g.Conv(x, g.weight(2, 2, 3, fan_in=60)))
    path = g.save(tmp_path / "m.onnx", y=x)
    assert str(read_graph(read_model(path), tmp_path).outputs["y"].sizes[2]) == "Max(0, n - 60)"
    assert_as_onnxruntime(path, g.weight(1, 2, 71), patch=2)


def test_links_as_in_the_hub_cache(tmp_path):
    g, (blobs, snapshot) = Builder(), (tmp_path / "blobs", tmp_path / "snapshot")
    model = onnx.load(g.save(tmp_path / "m.onnx", y=g.linear(g.input("x", [2, 24]))))
    blobs.mkdir(), snapshot.mkdir()
    onnx.save(model, blobs / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    for name in ("m.onnx", "m.data"):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / name[2:]))
    (expected,) = ort.InferenceSession(tmp_path / "m.onnx").run(None, {"x": (x := g.weight(2, 24))})
    np.testing.assert_allclose(
        gb.open_session(snapshot / "m.onnx").run(None, {"x": x})[0], expected, atol=1e-5
    )
    assert gb.verify(gb.build(snapshot / "m.onnx", tmp_path / "out")).ok


def integer_mlp(folder, kind):
    g = Builder()
    x = g.input("x", [1, "n", 128])
    if kind in ("QInt8", "QUInt8"):
        path = g.save(folder / "floats.onnx", 18, y=g.linear(g.Relu(g.linear(x, 128, 256)), 256, 128))
        quantize_dynamic(path, folder / "m.onnx", weight_type=QuantType[kind], per_channel=kind == "QInt8")
        return folder / "m.onnx"
    for inputs, outputs in ((128, 256), (256, 128)):
        if kind == "DequantizeLinear":
            codes = g.random.integers(-127, 128, (inputs, outputs), np.int8)
            x = g.MatMul(x, g.DequantizeLinear(codes, abs(g.weight(outputs)) / 500))
        else:
            blocks = inputs // 32
            codes, zeros = (
                g.random.integers(0, 256, shape, np.uint8)
                for shape in ((outputs, blocks, 16), (outputs, blocks // 2))
            )
            sizes = {"K": inputs, "N": outputs, "block_size": 32, "bits": 4}
            x = g.MatMulNBits(
                x, codes, g.weight(outputs, blocks) / 50, zeros, domain="com.microsoft", **sizes
            )
        x = g.Tanh(x)
    return g.save(folder / "m.onnx", 21, y=x)


@pytest.mark.parametrize("mesh", [{"tp": 2}, {"ulysses": 2}])
@pytest.mark.parametrize("kind", ["QInt8", "QUInt8", "DequantizeLinear", "MatMulNBits"])
def test_a_file_with_integer_weights_is_split(tmp_path, kind, mesh):
    report = gb.verify(gb.build(path := integer_mlp(tmp_path, kind), tmp_path / "out", **mesh), threads=1)
    assert report.ok and report["outputs"].error < 1e-5, str(report)
    manifest = read_manifest(tmp_path / "out")
    assert (manifest.main.partition.split_by_tensor or manifest.main.partition.split_by_token) == 1
    assert manifest.main.ranks[0].weight_bytes < (0.65 if "tp" in mesh else 1.2) * path.stat().st_size


def test_a_file_of_which_nothing_is_split_says_so(tmp_path, caplog):
    g = Builder()
    gb.build(g.save(tmp_path / "m.onnx", y=g.Tanh(g.input("x", [2, 4]))), tmp_path / "out", tp=2)
    assert "nothing in it can be split by --tp" in caplog.text


def test_attention_behind_an_expanded_mask_of_ones(tmp_path):
    g = Builder()
    x = g.input("x", [1, 2, "n", 8])
    ones = g.ConstantOfShape(
        g.Concat([1], length(g, x), axis=0), value=helper.make_tensor("", FLOAT, [1], [1])
    )
    mask = g.Expand(g.Unsqueeze(ones, [1, 2]), g.Concat([1, 1], length(g, x), g.size(ones, 1), axis=0))
    scores = g.Add(g.MatMul(x, g.Transpose(x, perm=[0, 1, 3, 2])), g.Mul(g.Sub(1.0, mask), -1e9))
    assert_as_onnxruntime(
        g.save(tmp_path / "m.onnx", y=g.MatMul(g.Softmax(scores), x)), g.weight(1, 2, 9, 8), ulysses=2
    )
    assert read_manifest(tmp_path / "out").main.partition.split_by_token == 1


SAMPLING = {
    "linear": {"mode": "linear"},
    "cubic": {"mode": "cubic"},
    "nearest": {},
    "torch's nearest": {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
}


@pytest.mark.parametrize("shape", [[1, 1, 20, 20], ["b", 1, 40, 33], [1, 1, "n", 20]], ids=str)
@pytest.mark.parametrize("sampling", SAMPLING)
def test_a_fixed_size_that_doubles_would_scale_to_one_less(tmp_path, sampling, shape):
    g = Builder()
    small = g.Resize(g.input("x", shape), "", np.float32([1, 1, 0.7, 0.7]), **SAMPLING[sampling])
    path = g.save(tmp_path / "m.onnx", 18, y=g.Conv(small, g.weight(1, 1, 3, 3), pads=[1, 1, 1, 1]))
    x = g.weight(*({"b": 2, "n": 30}.get(size, size) for size in shape))
    (expected,) = ort.InferenceSession(path).run(None, {"x": x})
    with gb.load(gb.build(path, tmp_path / "out", patch=2), threads=1, kernels="native") as model:
        np.testing.assert_allclose(model.run({"x": x})["y"], expected, atol=1e-5)
