"""Mixtures of experts: the layouts that checkpoints have, sharding, quantization, and what is computed."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from safetensors.numpy import load_file, save_file

import graphbuilder as gb
from graphbuilder.tools.commands.inspection import inspect
from tests.support.parity import assert_matches, label
from tests.support.reports import assert_all_passed

# E2M1, from the Open Compute Project's MX specification.
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def copy_with(source, folder, weights=None, **config):
    shutil.copytree(source, folder)
    if weights:
        save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "deepseek_v3"])
def test_experts_stacked_as_transformers_holds_them(checkpoint, tmp_path, family):
    source, oracle = checkpoint(family)
    weights = {name: tensor.numpy().copy() for name, tensor in oracle.state_dict().items()}
    assert weights.keys() != load_file(source / "model.safetensors").keys()
    assert_matches(gb.build(copy_with(source, tmp_path / "source", weights), tmp_path / "out"), oracle)


def test_mxfp4(checkpoint, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source, random = checkpoint("gpt_oss")[0], np.random.default_rng(0)
    oracle, weights = AutoModelForCausalLM.from_pretrained(source), load_file(source / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, columns, rows = weights.pop(name).shape
        blocks = weights[f"{name}_blocks"] = random.integers(
            0, 256, (experts, rows, columns // 32, 16), np.uint8
        )
        scales = weights[f"{name}_scales"] = random.integers(121, 124, blocks.shape[:3], np.uint8)
        decoded = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32)
        assert decoded[0, 1, 0] == FP4[blocks[0, 0, 0, 0] >> 4] * 2.0 ** (int(scales[0, 0, 0]) - 127)
        oracle.get_parameter(name).data = decoded
    folder = copy_with(source, tmp_path / "source", weights, quantization_config={"quant_method": "mxfp4"})
    assert_matches(gb.build(folder, tmp_path / "out", tp=2), oracle)


def test_a_rank_stores_only_its_share(built):
    def expert_bytes(folder):
        models = (onnx.load(path, load_external_data=False) for path in sorted(folder.glob("*.onnx")))
        return [sum(np.prod(t.dims) * 4 for t in m.graph.initializer if "experts" in t.name) for m in models]

    (whole,) = expert_bytes(built("mixtral"))
    assert whole == 2 * 5 * 3 * 64 * 128 * 4
    assert expert_bytes(built("mixtral", tp=2)) == [whole // 2] * 2


def test_the_loop_runs_only_the_chosen_experts(built, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(
        built("mixtral", target="portable", cache="growing") / "model.onnx", options
    )
    feeds = {given.name: np.zeros((1, 2, 0, 16), np.float32) for given in session.get_inputs()}
    session.run(
        None,
        feeds | dict.fromkeys(("input_ids", "attention_mask", "position_ids"), np.ones((1, 1), np.int64)),
    )
    events = json.loads(Path(session.end_profiling()).read_text())
    # Two of five, in each of two layers.
    assert (
        sum("mlp/ScatterND" in event["name"] and event["name"].endswith("kernel_time") for event in events)
        == 4
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"quantize": "int4", "tp": 2}, {"quantize": "int8"}], ids=label)
@pytest.mark.parametrize(("family", "fused"), [("gpt_oss", True), ("qwen3_moe-odd", False)])
def test_quantized_experts(built, family, fused, options):
    folder = built(family, **options)
    assert ("com.microsoft.QMoE" in inspect(folder)["ranks"][0]["ops"]) == fused
    assert_all_passed(gb.verify(folder, threads=1))


def test_verify_names_a_wrong_expert(checkpoint, built, tmp_path):
    source = checkpoint("mixtral")[0]
    weights = load_file(source / "model.safetensors")
    weights["model.layers.1.block_sparse_moe.experts.3.w3.weight"][7] *= -1
    report = gb.verify(
        built("mixtral", tp=2), source=copy_with(source, tmp_path / "other", weights), threads=1
    )
    assert (report.divergence.layer, report.divergence.step, report.divergence.rank) == (1, "MLP", 0)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 6}, "cannot choose 6 experts among 5"),
        ("mixtral", {"num_local_experts": 6}, r"experts\.5\.w1\.weight' is missing"),
        ("mixtral", {"num_local_experts": 10**9}, "less than or equal to 4096"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"n_group": 5}, "groups of 12 experts"),
        ("gemma3_text", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("falcon", {"alibi": True}, "alibi"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(checkpoint, tmp_path, family, config, message):
    with pytest.raises(gb.SourceError, match=message):
        gb.build(copy_with(checkpoint(family)[0], tmp_path / "source", **config), tmp_path / "out")


def test_cuda_refuses_experts_that_its_kernel_cannot_take(checkpoint, tmp_path):
    with pytest.raises(gb.OptionError, match="no gated gelu"):
        gb.build(checkpoint("mixtral-gelu")[0], tmp_path, target="cuda")
