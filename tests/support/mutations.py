"""Kinds of fault that can be planted in any export with fused kernels, and what each does to its output.

The effect is measured in a plain onnxruntime session, and the noise against transformers: `verify` has no
part in either.
"""

import json
import shutil
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort

import graphbuilder as gb
from graphbuilder.util.sample import sample_text
from tests.support import tiny
from tests.support.tampering import editing, refresh_checksums

VOCAB, LENGTH, LAYERS = 384, 1024, 3
TEMPLATE = "{% for m in messages %}<{{ m.role }}> {{ m.content }}\n{% endfor %}<assistant>"
KINDS = {}
# Which input of each quantized kernel holds its matrix's scales.
SCALES_INPUT = {"MatMulNBits": 2, "MatMulIntegerToFloat": 3}


def write_checkpoint(folder):
    """Returns the transformers model."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    ends = {"bos_token_id": 0, "eos_token_id": 0, "max_position_embeddings": LENGTH}
    model = tiny.make_model("llama", vocab_size=VOCAB, num_hidden_layers=LAYERS, **sizes, **ends)
    model.save_pretrained(folder)
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([sample_text()], VOCAB, show_progress=False, special_tokens=["<end>"])
    PreTrainedTokenizerFast(
        tokenizer_object=trained, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return model


def kind(group, *, quantized_only=False):
    def register(plant):
        KINDS[plant.__name__.replace("_", " ")] = (group, plant, quantized_only)

    return register


def _attention(edit, chance):
    return chance.choice(edit.nodes("GroupQueryAttention"))


def _norms(edit):
    return edit.nodes("SkipSimplifiedLayerNormalization")


def _matmuls(edit):
    stored = {tensor.name for tensor in edit.graph.initializer}
    return [node for node in edit.graph.node if "MatMul" in node.op_type and node.input[1] in stored]


def _size(chance):
    """From barely there to gross."""
    return 10 ** chance.uniform(-2, 0)


def _multiply(part, factor):
    def change(values):
        values[part] *= factor

    return change


@kind("attributes")
def attention_scale(edit, chance):
    edit.set(_attention(edit, chance), scale=32**-0.5 * (1 + _size(chance)))


@kind("attributes")
def rotary_pairing(edit, chance):
    edit.set(_attention(edit, chance), rotary_interleaved=1)


@kind("attributes")
def softcap(edit, chance):
    edit.set(_attention(edit, chance), softcap=3 / _size(chance))


@kind("attributes")
def norm_epsilon(edit, chance):
    edit.set(chance.choice(_norms(edit)), epsilon=_size(chance) ** 2)


@kind("masks")
def window(edit, chance):
    edit.set(_attention(edit, chance), local_window_size=int(LENGTH * 0.95 * _size(chance)))


@kind("masks")
def no_causal_mask(edit, chance):
    edit.set(_attention(edit, chance), causal=0)


@kind("masks")
def length_off_by_one(edit, chance):
    edit.reroute(_attention(edit, chance), 5, "Sub", np.int32(1))


@kind("tables")
def stretch_of_positions(edit, chance):
    start = chance.randrange(LENGTH - 1)
    edit.change(
        _attention(edit, chance).input[8], _multiply(slice(start, start + int(LENGTH * _size(chance))), -1)
    )


@kind("tables")
def one_position(edit, chance):
    edit.change(
        _attention(edit, chance).input[chance.choice([7, 8])], _multiply(chance.randrange(1, LENGTH), 0)
    )


@kind("tables")
def one_layers_own_table(edit, chance):
    node, theta = _attention(edit, chance), 10000 * (1 + _size(chance))
    angles, dtype = (
        np.outer(np.arange(2 * LENGTH), theta ** -(np.arange(16) / 16)),
        edit.weight(node.input[7]).dtype,
    )
    node.input[7:9] = [edit.constant(wave(angles).astype(dtype)) for wave in (np.cos, np.sin)]


@kind("weights")
def matrix_scaled(edit, chance):
    node = chance.choice(_matmuls(edit))
    edit.change(node.input[SCALES_INPUT.get(node.op_type, 1)], _multiply(..., 1 + _size(chance)))


@kind("weights")
def two_rows_swapped(edit, chance):
    def swap(values):
        rows = chance.sample(range(len(values)), 2)
        values[rows] = values[rows[::-1]]

    edit.change(chance.choice(_matmuls(edit)).input[1], swap)


@kind("weights")
def one_number(edit, chance):
    def spoil(values):
        place = chance.randrange(values.size)
        values.flat[place] = (
            values.flat[place] ^ 0x88 if values.dtype == np.uint8 else values.flat[place] + 0.5
        )

    edit.change(chance.choice(_matmuls(edit)).input[1], spoil)


@kind("weights")
def norm_channel(edit, chance):
    edit.change(chance.choice(_norms(edit)).input[2], _multiply(chance.randrange(128), 1 + 2 * _size(chance)))


@kind("weights")
def embedding_rows(edit, chance):
    tables = [
        t.name
        for t in edit.graph.initializer
        if "embed_tokens" in t.name and len(t.dims) > 1 and "scale" not in t.name and "zero" not in t.name
    ]

    def erase(values):
        values[chance.sample(range(len(values)), int(len(values) * _size(chance)) or 1)] = 0

    edit.change(chance.choice(tables), erase)


@kind("weights", quantized_only=True)
def one_scale(edit, chance):
    def spoil(values):
        values.flat[chance.randrange(values.size)] *= 1 + 8 * _size(chance)

    node = chance.choice([node for node in _matmuls(edit) if node.op_type in SCALES_INPUT])
    edit.change(node.input[SCALES_INPUT[node.op_type]], spoil)


@kind("wiring")
def two_layers_swap_a_matrix(edit, chance):
    # In int8, a rotation comes before the matrix itself.
    last_of_layer = {
        node.name.partition("down_proj")[0]: node for node in _matmuls(edit) if "down_proj" in node.name
    }
    first, second = chance.sample(list(last_of_layer.values()), 2)
    first.input[1:], second.input[1:] = list(second.input[1:]), list(first.input[1:])


@kind("wiring")
def keys_and_values_swapped(edit, chance):
    node = _attention(edit, chance)
    node.input[3], node.input[4] = node.input[4], node.input[3]


@kind("wiring")
def cosine_for_sine(edit, chance):
    node = _attention(edit, chance)
    node.input[7], node.input[8] = node.input[8], node.input[7]


@kind("wiring")
def residual_leaks(edit, chance):
    node = chance.choice(_norms(edit))
    edit.reroute(
        node, 0, "Mul", np.array(1 - _size(chance), edit.weight(_attention(edit, chance).input[7]).dtype)
    )


@kind("wiring")
def other_activation(edit, chance):
    node = chance.choice(edit.nodes("QuickGelu") or edit.nodes("Sigmoid"))
    if node.op_type == "Sigmoid":
        node.op_type = "HardSigmoid"
    else:
        edit.set(node, alpha=1.702)


def _edit_json(path, change):
    change(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


@kind("side files")
def stop_token(edit, chance):
    token, folder = chance.randrange(1, VOCAB), edit.path.parent
    if (folder / "manifest.json").exists():
        _edit_json(folder / "manifest.json", lambda document: document.update(stop_tokens=[token]))
    else:
        _edit_json(
            folder / "genai_config.json", lambda document: document["model"].update(eos_token_id=token)
        )


@kind("side files")
def two_token_ids_swapped(edit, chance):
    def swap(document):
        vocabulary = document["model"]["vocab"]
        a, b = chance.sample([piece for piece in vocabulary if piece.isascii() and piece.isalpha()], 2)
        vocabulary[a], vocabulary[b] = vocabulary[b], vocabulary[a]

    _edit_json(edit.path.with_name("tokenizer.json"), swap)


@kind("side files")
def chat_template(edit, chance):
    old, new = chance.choice([("\n", " "), ("<assistant>", ""), ("in messages", "in messages[-1:]")])
    edit.path.with_name("chat_template.jinja").write_text(TEMPLATE.replace(old, new))


def whole_context_logits(path):
    """Every token of the vocabulary and every position.

    A long prompt, a chunk, and then a token at a time.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(path, options)
    inputs, names = (
        {i.name: i for i in session.get_inputs()},
        [output.name for output in session.get_outputs()],
    )
    shape = (1, 2, 0 if "attention_mask" in inputs else LENGTH, 32)
    cache = {
        n: np.zeros(shape, "f2" if "16" in i.type else "f4")
        for n, i in inputs.items()
        if n.startswith("past_key")
    }
    logits, start = [], 0
    for stop in (LENGTH - 24, *range(LENGTH - 4, LENGTH + 1)):
        known = {
            "input_ids": context()[None, start:stop],
            "attention_mask": np.ones((1, stop), np.int64),
            "past_lengths": np.array([start]),
            "lengths": np.array([stop - start]),
            "total_length": np.array([stop], np.int32),
            "logit_positions": np.arange(stop - start)[None],
        }
        outputs = dict(zip(names, session.run(None, {n: (known | cache)[n] for n in inputs}), strict=True))
        cache, start = {n: outputs[n.replace("past_key_values", "present")] for n in cache}, stop
        logits.append(outputs["logits"][0])
    return np.concatenate(logits, dtype=np.float32)


def context():
    return np.random.default_rng(0).permutation(LENGTH) % VOCAB


@dataclass
class Export:
    """A correct export, its logits, and how far its precision takes those from transformers'."""

    folder: object
    source: object
    logits: np.ndarray
    noise: float

    @staticmethod
    def measure(folder, source, oracle):
        logits = whole_context_logits(folder / "model.onnx")
        return Export(folder, source, logits, tiny.relative_error(logits, tiny.logits(oracle, context())))

    def mutate(self, name, chance, scratch):
        """Plants a fault in a copy.

        Returns its effect as a multiple of the noise, and whether verify fails it.
        """
        group, plant, _ = KINDS[name]
        shutil.rmtree(scratch, ignore_errors=True)
        with editing(shutil.copytree(self.folder, scratch) / "model.onnx") as edit:
            plant(edit, chance)
        if (scratch / "manifest.json").exists():
            refresh_checksums(scratch)
        try:
            # A side file that changes at all changes the text.
            effect = (
                np.inf
                if group == "side files"
                else tiny.relative_error(whole_context_logits(scratch / "model.onnx"), self.logits)
            )
        except Exception:  # onnxruntime refuses the graph
            effect = np.inf
        return np.nan_to_num(effect, nan=np.inf, posinf=np.inf) / self.noise, not gb.verify(
            scratch, source=self.source, threads=1
        ).ok
