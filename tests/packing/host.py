"""A host that has only onnxruntime. It runs the graphs of a job, and saves what they give.

python host.py JOB.pickle, where a job lists (library, graph, steps), and `{rank}` in a name is this
process's.
"""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

sys.modules["graphbuilder"] = None
RANK = int(os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or 0)
DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int8)": np.int8}


def run(library, graph, steps, capacity=32):
    """The outputs of each step. A cache that a step is not given starts as zeros, and carries over."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("HOST_THREADS", 1))
    options.register_custom_ops_library(library)
    session = ort.InferenceSession(graph.format(rank=RANK), options)
    inputs, names = {x.name: x for x in session.get_inputs()}, [y.name for y in session.get_outputs()]
    rows, results = len(next(iter(steps[0].values()))), []
    caches = {
        name: np.zeros([rows, *(n if isinstance(n, int) else capacity for n in x.shape[1:])], DTYPES[x.type])
        for name, x in inputs.items()
        if name.startswith(("past.", "past_key_values."))
    }
    for step in steps:
        given = {name: x for name, x in (caches | step).items() if name in inputs}
        outputs = dict(zip(names, session.run(None, given), strict=True))
        caches = {name: outputs.pop(f"present.{name.partition('.')[2]}") for name in caches}
        results.append(outputs)
    return results


if __name__ == "__main__":
    job = Path(sys.argv[1])
    job.with_suffix(f".{RANK}").write_bytes(
        pickle.dumps([run(*each) for each in pickle.loads(job.read_bytes())])
    )
