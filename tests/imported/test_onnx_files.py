"""An ONNX file as a source: what is split, what is refused, and what `verify`, `inspect` and `plan` say."""

import json
import shutil
import sys

import numpy as np
import onnx
import pytest

import graphbuilder as gb
from graphbuilder.tools.commands.inspection import inspect
from tests.support import random_graphs as graphs
from tests.support.commands import in_process, refuses, run_process
from tests.support.exports import in_plain_session
from tests.support.parity import label
from tests.support.random_graphs import INT64, WIDTH, Builder
from tests.support.tiny import relative_error

X = np.random.default_rng(0).standard_normal((2, 11, WIDTH), np.float32)


def transformer(path, between=lambda g, x: x, seed=1):
    g = Builder(seed)
    x = g.input("x", ["batch", "tokens", WIDTH])
    q, k, v = g.Split(g.linear(x, outputs=192), axis=2, num_outputs=3, results=3)
    x = g.Add(x, g.linear(g.Attention(q, k, v, q_num_heads=4, kv_num_heads=4), 64))
    x = g.LayerNormalization(between(g, x), g.weight(WIDTH))
    return g.save(path, y=g.linear(g.Gelu(g.linear(g.Tanh(g.linear(x, outputs=64)), 64, 128)), 128))


def assert_matches(path, folder, inputs):
    with gb.load(folder, threads=1) as model:
        assert relative_error(model.run(inputs)["y"], in_plain_session(path, inputs)["y"]) < 1e-4


def gathers(folder):
    return [(each["op"], each["why"]) for each in inspect(folder)["partition"]["gathers"][:-1]]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "block", [graphs.convolution, graphs.attention, graphs.gated_mlp], ids=lambda f: f.__name__
)
@pytest.mark.slow
def test_an_op_with_a_rule_needs_no_gather(tmp_path, block, seed):
    g, is_image = Builder(seed), block is graphs.convolution
    x = g.input("x", ["batch", WIDTH, "rows", 2] if is_image else ["batch", "tokens", WIDTH])
    path = g.save(tmp_path / "a.onnx", y=block(g, block(g, x)))
    folder = gb.build(path, tmp_path / "out", **{("patch", "ring", "ulysses")[seed % 3]: 3})
    assert not gathers(folder) and inspect(folder)["partition"]["split_by_token"] == 1
    for count in (1, 2, 7, 12):
        assert_matches(
            path, folder, {"x": g.weight(*((1, WIDTH, count, 2) if is_image else (2, count, WIDTH)))}
        )


def test_inspect_and_plan_say_where_it_gathers_and_why(tmp_path):
    path = transformer(tmp_path / "a.ONNX", lambda g, x: g.Softmax(g.linear(g.CumSum(x, 1)), axis=1))
    assert (
        "of its arithmetic is split by tokens"
        in in_process("build", path, "-o", tmp_path / "out", "--ring", 2).stdout
    )
    assert gathers(tmp_path / "out") == [
        ("CumSum", "the op has no rule"),
        ("Softmax", "it mixes the split axis"),
    ]
    assert_matches(path, tmp_path / "out", {"x": X})
    planned, built = (
        json.loads(in_process("plan", path, "--ring", 2, "--json").stdout),
        inspect(tmp_path / "out"),
    )
    assert planned["partition"]["gathers"] == list(built["partition"]["gathers"])
    for words in (
        ("plan", path, "--ring", 2),
        ("inspect", tmp_path / "out", "--html", tmp_path / "page.html"),
    ):
        shown = in_process(*words).stdout
        assert "the op has no rule" in shown and "100.0%" in shown
    assert "the op has no rule" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    "options", [{"tp": 2}, {"tp": 4, "quantize": "int4"}, {"tp": 3, "quantize": "int8"}], ids=label
)
def test_a_tensor_parallel_rank_stores_its_share(tmp_path, options):
    path = transformer(tmp_path / "a.onnx")
    folder = gb.build(path, tmp_path / "out", **options)
    assert gb.verify(folder).ok
    if "quantize" not in options:
        held = inspect(folder)["ranks"][0]["weight_bytes"]
        assert held < 0.6 * inspect(path)["ranks"][0]["weight_bytes"]


@pytest.mark.parametrize("mesh", [{}, {"ring": 3}, {"tp": 2, "ulysses": 2}], ids=label)
def test_verify_names_the_first_node_that_diverges(tmp_path, mesh):
    folder = gb.build(transformer(tmp_path / "a.onnx"), tmp_path / "out", **mesh)
    assert gb.verify(folder).ok and gb.verify(folder, inputs={"x": X}).ok
    model = onnx.load(tmp_path / "a.onnx")
    (tanh,) = (node for node in model.graph.node if node.op_type == "Tanh")
    tanh.op_type = "Softsign"
    onnx.save(model, tmp_path / "b.onnx")
    report = gb.verify(folder, source=tmp_path / "b.onnx")
    assert report["outputs"].status == "failed" and report.divergence.step == f"node {tanh.name}"


def test_verify_finds_a_wrong_quantized_weight_and_asks_for_a_lost_source(tmp_path):
    folder = gb.build(transformer(tmp_path / "a.onnx"), tmp_path / "out", quantize="int4")
    report = gb.verify(folder, source=transformer(tmp_path / "b.onnx", seed=2))
    assert report["weights"].status == report["outputs"].status == "failed" and report.divergence.weight
    (tmp_path / "a.onnx").unlink()
    refuses("verify", folder, saying="--source")


def test_run_takes_and_gives_whole_arrays_by_name(tmp_path):
    g = Builder()
    x, step = g.input("the input", ["batch size", None, WIDTH]), g.input("t", [], INT64)
    path = g.save(tmp_path / "a.onnx", file=g.Mul(graphs.attention(g, x), g.Cast(step, to=graphs.FLOAT)), y=x)
    inputs = {"the input": X.astype(np.float64), "t": 3}
    np.savez(tmp_path / "in.npz", **inputs)
    folder = gb.build(path, tmp_path / "out", patch=2)
    assert not in_process(
        "run", folder, "--input", tmp_path / "in.npz", "--output", tmp_path / "y.npz"
    ).returncode
    expected = in_plain_session(path, {"the input": X, "t": np.array(3)})
    assert all(relative_error(y, expected[name]) < 1e-5 for name, y in np.load(tmp_path / "y.npz").items())
    with gb.load(folder) as model:
        for change, saying in (
            ({"t": 0.5}, "'t' holds a number that int64 cannot"),
            ({"t": [1]}, r"'t' must be \[\], and is \[1\]"),
            ({"the input": X[..., :3]}, r"must be \[batch_size, the_input_1, 24\]"),
            ({"the input": X[:, :0]}, "is empty"),
            ({"the input": X * np.nan}, "holds NaN"),
            ({"x": X}, "the inputs must be the input, t"),
        ):
            with pytest.raises(gb.InputError, match=saying):
                model.run(inputs | change)
        for call in (model.start, lambda: model.generate("a"), lambda: model.embed(["a"])):
            with pytest.raises(gb.InputError):
                call()


def test_an_axis_of_one_may_broadcast_against_the_split_one(tmp_path):
    g = Builder()
    x, shift = g.input("x", ["batch", "tokens", WIDTH]), g.input("shift", [1, "shifts", WIDTH])
    path = g.save(tmp_path / "a.onnx", y=graphs.attention(g, g.Add(g.linear(shift), g.linear(x))))
    folder = gb.build(path, tmp_path / "out", ring=2)
    for tokens, shifts in ((11, 1), (11, 11), (1, 11)):
        assert_matches(path, folder, {"x": X[:, :tokens], "shift": X[:1, :shifts]})


def test_a_padding_mask_of_multi_head_attention(tmp_path):
    g = Builder()
    x, mask = (
        g.input("x", ["batch", "tokens", WIDTH]),
        g.input("mask", ["batch", "tokens"], onnx.TensorProto.INT32),
    )
    y = g.MultiHeadAttention(*(g.linear(x) for _ in "qkv"), "", mask, num_heads=3, domain="com.microsoft")
    folder = gb.build(path := g.save(tmp_path / "a.onnx", opset=14, y=y), tmp_path / "out", ulysses=3)
    assert not gathers(folder)
    assert_matches(path, folder, {"x": X, "mask": np.int32(np.arange(11) < [[11], [4]])})


def test_a_graph_with_a_cache_or_without_attention_passes_through_with_a_note(built, tmp_path, caplog):
    decoder = built("llama", cache="growing") / "model.onnx"
    with gb.load(gb.build(decoder, tmp_path / "decoder")) as model:
        ports = {each["name"]: each["shape"] for each in inspect(decoder)["ranks"][0]["inputs"]}
        inputs = {name: np.zeros((1, s[1], 0, s[3]), np.float32) for name, s in ports.items() if len(s) == 4}
        inputs |= {name: np.array([[1, 1, 1]]) for name in ports.keys() - inputs.keys()}
        assert relative_error(model.run(inputs)["logits"], in_plain_session(decoder, inputs)["logits"]) < 1e-5
    assert "KV cache" in caplog.text
    refuses(
        "build",
        decoder,
        "-o",
        tmp_path / "out",
        "--tp",
        2,
        saying="has a KV cache; build from its checkpoint",
    )
    g = Builder()
    gb.build(g.save(tmp_path / "a.onnx", y=g.linear(g.input("x", [2, 11, WIDTH]))), tmp_path / "out", patch=2)
    assert "no attention was found" in caplog.text


def test_refusals(built, tmp_path):
    path, out = transformer(tmp_path / "a.onnx"), ("-o", tmp_path / "out")
    for flags, saying in (
        (("--pp", 2), "--pp needs layers"),
        (("--dtype", "fp16"), "the file computes in fp32"),
        (("--runtime", "openvino"), "keeps its own ops"),
        (("--max-length", 9), "a whole source"),
    ):
        refuses("build", path, *out, *flags, saying=saying)
    refuses("build", built("llama", tp=2) / "rank0.onnx", *out, saying="one rank of a sharded build")
    refuses("build", tmp_path / "none.onnx", *out, saying="No such file")
    (tmp_path / "cut.onnx").write_bytes(path.read_bytes()[:999])
    refuses("build", tmp_path / "cut.onnx", *out, saying="is truncated")
    noisy = transformer(tmp_path / "b.onnx", lambda g, x: g.Add(x, g.RandomNormalLike(x)))
    refuses("build", noisy, *out, "--patch", 2, saying="random numbers")

    (inner := tmp_path / "inner").mkdir()
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="a.data")
    model = onnx.load(path, load_external_data=False)
    for tensor in (tensor for tensor in model.graph.initializer if tensor.external_data):
        tensor.external_data[0].value = "../a.data"
    (inner / "a.onnx").write_bytes(model.SerializeToString())
    refuses("build", inner / "a.onnx", *out, saying="a data path that leaves its folder")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.full
def test_a_file_of_over_2_gb_streams(tmp_path):
    g, width, layers = Builder(), 4096, 34
    x, size = g.input("x", [1, "tokens", width]), 4 * width * width
    for index in range(layers):
        weight = onnx.TensorProto(name=f"w{index}", data_type=graphs.FLOAT, dims=[width, width])
        weight.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": "a.data", "offset": index * size, "length": size}.items():
            weight.external_data.add(key=key, value=str(value))
        g.constants.append(weight)
        x = g.Add(x, g.Tanh(g.MatMul(x, weight.name)))
    with (tmp_path / "a.data").open("wb") as data:
        data.seek((layers - 1) * size)
        np.eye(width, dtype=np.float32).tofile(data)
    script = (
        "import sys, graphbuilder as gb; gb.build(*sys.argv[1:], patch=2); "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    done = run_process(
        [sys.executable, "-c", script, g.save(tmp_path / "a.onnx", y=x), tmp_path / "out"], timeout=300
    )
    assert int(done.stdout) < 1 << 19, done.stderr
    with gb.load(tmp_path / "out") as model:
        assert np.allclose(model.run({"x": np.ones((1, 3, width))})["y"], 1 + np.tanh(1))
    shutil.rmtree(tmp_path / "out")
