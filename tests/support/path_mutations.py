"""Kinds of fault that lie on one path through one kind of build, and what each does to a user's results.

The effect is measured through `gb.load` or a plain session, and the noise against transformers: `verify` has
no part in either.
"""

import json
import shutil
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import graphbuilder as gb
from graphbuilder.folder.protos import bodies, dtype_of
from tests.support import tiny
from tests.support.checkpoints import edit as edit_json
from tests.support.checkpoints import with_text_files
from tests.support.tampering import editing

LENGTH = 256
# A prompt of two tiles, a chunk, and single tokens.
CUTS = [0, 200, 252, 253, 254, 255, LENGTH]
# The family of each kind of build, and its options.
BUILDS = {
    # Only fp32 activations are folded.
    "folded": ("gpt_bigcode", {"dtype": "fp32"}),
    "tiled": ("bloom", {}),
    "looped experts": ("mixtral", {"target": "portable"}),
    "experts": ("gpt_oss", {}),
    "plain": ("llama", {}),
    "exported": ("llama", {"runtime": "genai"}),
    "embedder": ("bert", {}),
    "sharded": ("llama", {"tp": 2}),
}
KINDS = {}


def kind(group, build):
    def register(plant):
        KINDS[plant.__name__.replace("_", " ")] = (group, build, plant)

    return register


def _factor(chance):
    """From barely there to gross."""
    return 1 + 10 ** chance.uniform(-2, 0)


def _scale_result(edit, body, factor):
    result = body.output[0]
    old, result.name = result.name, f"{result.name}_planted"
    body.node.append(
        onnx.helper.make_node("Mul", [old, edit.constant(np.array(factor, dtype_of(result)))], [result.name])
    )


def _scale_input(edit, node, index, factor):
    types = {value.name: value for value in edit.graph.value_info}
    edit.reroute(node, index, "Mul", np.array(factor, dtype_of(types[node.input[index]])))


def _scale_part(edit, name, chance):
    """One entry of the tensor's first axis. Of a quantized weight, its scales."""

    def scale(values):
        values[chance.randrange(len(values))] *= _factor(chance)

    names = [tensor.name for tensor in edit.graph.initializer if name in tensor.name]
    edit.change(chance.choice([each for each in names if not each.endswith("codes")]), scale)


@kind("branches", "folded")
def one_arm_scaled(edit, chance):
    _scale_result(edit, chance.choice(bodies(chance.choice(edit.nodes("If")))), _factor(chance))


@kind("branches", "looped experts")
def idle_expert_scales_the_sum(edit, chance):
    arms = {attribute.name: attribute.g for attribute in chance.choice(edit.nodes("If")).attribute}
    _scale_result(edit, arms["else_branch"], _factor(chance))


@kind("loop bodies", "tiled")
def later_tiles_add_earlier_queries(edit, chance):
    edit.reroute(chance.choice(edit.nodes("Scan")), 0, "CumSum", np.int64(0))


@kind("loop bodies", "looped experts")
def each_turn_scaled(edit, chance):
    _scale_result(edit, bodies(chance.choice(edit.nodes("Scan")))[0], _factor(chance))


@kind("last token", "plain")
def answers_from_the_first_token(edit, chance):
    edit.count_from_zero("logit_positions")


@kind("padding", "exported")
def left_padding_not_moved(edit, chance):
    packing = next(node for node in edit.nodes("GatherElements") if node.input[0] == "input_ids")
    packing.CopyFrom(onnx.helper.make_node("Identity", ["input_ids"], packing.output))


@kind("padding", "exported")
def padding_counts_as_tokens(edit, chance):
    for node in [
        node for node in edit.graph.node if "attention_mask" in node.input and node.op_type != "Shape"
    ]:
        edit.reroute(node, list(node.input).index("attention_mask"), "Max", np.int64(1))


@kind("pooling", "embedder")
def other_pooling(edit, chance):
    change = chance.choice(
        [{"pooling": ["cls"]}, {"pooling": ["max"]}, {"normalize": True}, {"text_length": 20}]
    )
    signature = json.loads((manifest := edit.path.with_name("manifest.json")).read_text())["signature"]
    edit_json(manifest, signature=signature | {"encoding": signature["encoding"] | change})


def _mixture(edit, chance):
    return chance.choice(edit.nodes("MoE") or edit.nodes("QMoE"))


@kind("experts", "experts")
def one_expert_scaled(edit, chance):
    _scale_part(edit, "experts.down_proj.weight", chance)


@kind("experts", "experts")
def other_number_of_experts(edit, chance):
    edit.set(_mixture(edit, chance), k=chance.choice([1, 3]))


@kind("experts", "experts")
def router_sharpened(edit, chance):
    _scale_input(edit, _mixture(edit, chance), 1, _factor(chance))


@kind("experts", "experts")
def other_clamp(edit, chance):
    edit.set(_mixture(edit, chance), swiglu_limit=1.5 * _factor(chance))


@kind("sinks", "experts")
def one_sink_scaled(edit, chance):
    _scale_part(edit, "sinks", chance)


@kind("sinks", "experts")
def sinks_left_out(edit, chance):
    chance.choice(edit.nodes("GroupQueryAttention")).input[11] = ""


@kind("one rank", "sharded")
def one_row_of_a_shard(edit, chance):
    _scale_part(edit, "_proj.weight", chance)


@kind("one rank", "sharded")
def share_of_a_sum_scaled(edit, chance):
    _scale_input(edit, chance.choice(edit.nodes("AllReduce")), 0, _factor(chance))


def _results(folder):
    """What users get from a build. A decoder's first LENGTH rows are one text's logits at every position."""
    (row,) = tiny.rows(LENGTH)
    with gb.load(folder, threads=1, kernels="stock", check_finite=False) as model:
        if model.is_encoder:
            return model.embed([tiny.words(np.clip(row[:count], 4, None)) for count in (3, 30, 60)])
        state = model.start()
        results = [state.feed([row[a:b]], all_positions=True)[0] for a, b in pairwise(CUTS)]
        results.append(model.start().feed([row[:9], row[:30]]))
    if (folder / "genai_config.json").exists():
        session = ort.InferenceSession(folder / "model.onnx")
        given = {
            "input_ids": np.array([[0, 0, *row[:5]]]),
            "attention_mask": np.array([[0, 0, 1, 1, 1, 1, 1]]),
        }
        empty = {
            i.name: np.zeros((1, 2, 0, 16), "f2" if "16" in i.type else "f4") for i in session.get_inputs()
        }
        results.append(session.run(["logits"], empty | given)[0][0, 2:])
    return np.concatenate(results)


@dataclass
class Build:
    """A correct build, its results, and how far its precision takes those from transformers'."""

    folder: Path
    results: np.ndarray
    noise: float

    @staticmethod
    def measure(name, work, **precision):
        family, options = BUILDS[name]
        oracle = tiny.oracle(family)
        tiny.save_checkpoint(family, oracle, source := work / "weights")
        if family in tiny.ENCODERS:
            source = with_text_files(source, work / "source")
        results = _results(folder := gb.build(source, work / "out", **precision | options))
        if family in tiny.ENCODERS:
            # Our fp32 build stands in for transformers, to which other tests hold it.
            return Build(
                folder,
                results,
                max(tiny.relative_error(results, _results(gb.build(source, work / "fp32"))), 1e-6),
            )
        return Build(
            folder, results, tiny.relative_error(results[:LENGTH], tiny.logits(oracle, tiny.rows(LENGTH)[0]))
        )

    def mutate(self, name, chance, scratch):
        """Plants a fault in a copy. Returns its effect over the noise, and whether verify fails it."""
        shutil.rmtree(scratch, ignore_errors=True)
        with editing(max(shutil.copytree(self.folder, scratch).glob("*.onnx"))) as edit:
            KINDS[name][2](edit, chance)
        effect = np.nan_to_num(
            tiny.relative_error(_results(scratch), self.results), nan=np.inf, posinf=np.inf
        )
        return effect / self.noise, not gb.verify(scratch, threads=1).ok
