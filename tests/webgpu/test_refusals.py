"""What the provider would get wrong or leave to the CPU is refused, whatever a build's target."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphbuilder as gb
from graphbuilder import ops
from tests.support import tiny
from tests.support.commands import refuses
from tests.support.parity import feed_in_steps
from tests.webgpu.parity import ONE_ROW, assert_matches, genai_export, on_webgpu

pytestmark = pytest.mark.webgpu
ALLOWED = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
OLDER = {"runtime": "onnxruntime-1.31"}


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("gemma2", {**OLDER, "quantize": "int4"}, "ignores softcap"),
        ("llama", {"quantize": "int4"}, "ignores query_seqlens"),
        ("llama", {"target": "cuda"}, "ignores query_seqlens"),
        ("llama", {"cache_dtype": "int8"}, "ignores"),
        ("llama", OLDER, r"on the CPU \(\d+ FusedMatMul"),
        ("llama", {**OLDER, "quantize": "int8"}, "on the CPU .*MatMulIntegerToFloat"),
        ("llama", {"target": "portable"}, "on the CPU .*(Attention|TensorScatter)"),
        ("llama", {"target": "portable", "quantize": "int4"}, "on the CPU .*DequantizeLinear"),
        ("bloom", {"target": "portable", "ring": 2}, "on the CPU"),
        ("deepseek_v3", {"quantize": "int4"}, "QMoE can lose tokens|on the CPU"),
        ("bert", {"quantize": "int4"}, "on the CPU"),
    ],
)
def test_a_build_for_another_target_is_refused(built, family, options, reason):
    with pytest.raises(gb.Error, match=f"({reason}).*build it with --target webgpu"):
        on_webgpu(built(family, **options))


@pytest.mark.parametrize(("quantize", "reason"), [("int4", "QMoE can lose tokens"), (None, "on the CPU")])
def test_fused_experts_are_refused(built, quantize, reason):
    def hide_nothing(head, query, key):
        """It keeps GroupQueryAttention out of the graph, which would be refused first."""
        return key >= 0

    with pytest.raises(gb.Error, match=reason):
        on_webgpu(built("mixtral", target="cuda", quantize=quantize, mask_mod=hide_nothing))


@pytest.mark.skipif(ALLOWED not in os.environ, reason="this machine has a card")
def test_a_software_device_is_used_only_when_asked_for_and_only_if_it_is_right(built, tmp_path):
    words = ("run", built("llama", target="webgpu"), "--device", "webgpu", "--prompt", "w1")
    refuses(*words, saying="no GPU", env={name: os.environ[name] for name in os.environ.keys() - {ALLOWED}})

    # The same driver, without ours in front that hides its subgroups.
    ours = Path(os.environ["VK_DRIVER_FILES"])
    (tmp_path / "driver.json").write_text(
        ours.read_text().replace("./driver.so", str(ours.parent / "mesa/lib/libvulkan_lvp.so"))
    )
    refuses(
        *words,
        saying="miscomputes attention",
        env=os.environ | {"VK_DRIVER_FILES": str(tmp_path / "driver.json")},
    )


@pytest.mark.skipif(ALLOWED not in os.environ, reason="a card can bind more")
def test_a_cache_that_no_shader_can_bind_is_refused(built):
    with on_webgpu(built("llama", target="webgpu")) as model:
        allocate = model._executor.programs[0].allocate_cache
        assert len(allocate([(np.dtype("float32"), (2, 4, 1 << 15, 128))])) == 1
        with pytest.raises(MemoryError):
            allocate([(np.dtype("float32"), (3, 4, 1 << 15, 128))])


def test_a_build_for_the_cpu_that_loads_is_right(built):
    """Its embedding's bytes are gathered on the host."""
    folder = built("llama3", **OLDER, quantize="int4", cache="static")
    with on_webgpu(folder) as model, gb.load(built("llama3", target="portable", quantize="int4")) as on_cpu:
        actual, expected = (feed_in_steps(each, tiny.rows(50), ONE_ROW) for each in (model, on_cpu))
    assert tiny.relative_error(actual[0], expected[0]) < 1e-4


def test_a_graph_that_cannot_be_captured_still_runs(built, checkpoint):
    def with_a_host_node(score, head, query, key):
        return ops.where(ops.cast(ops.cast(key, "int8"), "int64") >= -128, score, 0)

    assert_matches(built("llama", target="webgpu", score_mod=with_a_host_node), checkpoint("llama")[1])


def test_another_tools_graph_verifies_unless_a_kernel_would_ignore_part_of_it(tmp_path):
    source, export = genai_export(tmp_path, "fp32")
    report = gb.verify(export, source=source, device="webgpu")
    assert report.ok and report["decode"].status == "passed"

    model = onnx.load(export / "model.onnx", load_external_data=False)
    attention = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    next(each for each in attention.attribute if each.name == "softcap").f = 30
    onnx.save(model, export / "model.onnx")
    with pytest.raises(gb.Error, match="ignores softcap"):
        gb.verify(export, device="webgpu")


def test_another_tools_nodes_on_the_cpu_are_noted(built, checkpoint, tmp_path):
    for path in built("llama", target="portable", cache="growing").glob("model.onnx*"):
        shutil.copy(path, tmp_path)
    report = gb.verify(tmp_path, source=checkpoint("llama")[0], device="webgpu")
    assert report.ok and "some nodes ran on the CPU" in report.notes[0]
