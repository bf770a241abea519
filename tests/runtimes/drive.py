"""Feeds graphs to a runtime as its users would, without graphbuilder: drive.py RUNTIME JOBS.pickle

A job is a graph's path and its steps, each a pair of token ids and their mask. Each job's logits, or the
runtime's complaint, replace it in the file.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

CAPACITY = 40


def open_in_onnxruntime(path):
    import onnxruntime as ort

    assert sys.argv[1] == "onnxruntime-" + ort.__version__.rpartition(".")[0], ort.__version__
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    inputs = {i.name: (i.shape, "f2" if "16" in i.type else "f4") for i in session.get_inputs()}
    return inputs, lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def open_in_openvino(path):
    import openvino as ov

    exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
    model = ov.Core().compile_model(path, "CPU", exact)
    inputs = {
        min(i.names, key=lambda name: "/" in name): (
            [d.get_length() if d.is_static else None for d in i.partial_shape],
            i.element_type.to_dtype(),
        )
        for i in model.inputs
    }
    return inputs, lambda feeds: {n: v.copy() for port, v in model(feeds).items() for n in port.names}


def capacity_of(shape):
    return shape[2] if isinstance(shape[2], int) else CAPACITY


def logits_of(inputs, run, steps):
    batch, growing = len(steps[0][0]), "attention_mask" in inputs
    cache = {
        name: np.zeros((batch, shape[1], 0 if growing else capacity_of(shape), shape[3]), dtype)
        for name, (shape, dtype) in inputs.items()
        if name.startswith("past_key_values")
    }
    states = {name: kind for name, kind in inputs.items() if name.startswith("past.")}
    cache |= {name: np.zeros((batch, *shape[1:]), dtype) for name, (shape, dtype) in states.items()}
    mask, logits = np.zeros((batch, 0), np.int64), []
    for ids, real in steps:
        past, mask, seq = mask.sum(1), np.concatenate([mask, real], 1), ids.shape[1]
        known = {
            "input_ids": ids,
            "attention_mask": mask,
            "position_ids": np.maximum(mask.cumsum(1) - 1, 0)[:, -seq:],
            "past_lengths": past,
            "lengths": real.sum(1),
            "total_length": np.array([past.max() + seq], np.int32),
            "logit_positions": np.tile(np.arange(seq), (batch, 1)),
            **cache,
        }
        outputs = run({name: known[name] for name in inputs})
        cache = {name: outputs["present." + name.partition(".")[2]] for name in cache}
        logits.append(outputs["logits"])
    return np.concatenate(logits, 1)


def attempt(path, scenarios):
    try:
        opened = (open_in_openvino if sys.argv[1] == "openvino" else open_in_onnxruntime)(path)
    except AssertionError:
        raise
    except Exception as error:
        return f"does not load: {error}"
    results = {}
    for name, steps in scenarios.items():
        try:
            results[name] = logits_of(*opened, steps)
        except Exception as error:
            results[name] = f"refused: {error}"
    return results


if __name__ == "__main__":
    file = Path(sys.argv[2])
    file.write_bytes(pickle.dumps([attempt(*job) for job in pickle.loads(file.read_bytes())]))
