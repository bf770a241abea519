"""`graphbuilder bench`: a build's speed and memory, and where its time goes."""

import json
import sys
import tempfile
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from graphbuilder import ops
from graphbuilder.core.signature import Signature, Task
from graphbuilder.folder.protos import attributes, read_model, tensor_bytes
from graphbuilder.kernels.library import Kernels
from graphbuilder.kernels.swap.editing import DOMAIN
from graphbuilder.runtime.engine.engine import Engine
from graphbuilder.runtime.engine.sampling_params import SamplingParams
from graphbuilder.runtime.engine.scheduler import SchedulerConfig
from graphbuilder.runtime.execution.executor import Executor
from graphbuilder.runtime.execution.program import Binding, Program
from graphbuilder.runtime.execution.sessions import Settings
from graphbuilder.runtime.model import Model
from graphbuilder.runtime.ranks.joining import join_world
from graphbuilder.runtime.state import State
from graphbuilder.runtime.tasks.generate import GenerationTask
from graphbuilder.text.prompts import Prompt
from graphbuilder.tracing.graph import Graph
from graphbuilder.util.errors import OptionError

_PROMPT_TOKENS, _CONTEXT_TOKENS, _PROFILED_STEPS = 512, 77, 8
# Larger than any processor's cache.
_BANDWIDTH_SHAPE = (1 << 15, 1 << 12)
_MIXTURES = {"MoE", "QMoE"}
_READ = {
    "FusedMatMul",
    "MatMul",
    "MatMulNBits",
    "MatMulIntegerToFloat",
    "DequantizeLinear",
    "Transpose",
    *_MIXTURES,
}


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int | None
    new_tokens: int
    batch: int
    repeats: int


def measure(
    folder: Path,
    work: Workload,
    *,
    device: str,
    threads: int | None,
    kernels: Kernels,
    comm: Any,
    timeout: float,
) -> dict[str, Any]:
    manifest, world = join_world(folder, comm, timeout)
    try:
        spec = manifest.signature
        if spec.task == Task.FUNCTION:
            raise OptionError("bench makes up tokens, and a function takes arrays of its own; time model.run")
        steps = min(work.new_tokens, spec.max_length // 2) if spec.causal else 0
        prompt = work.prompt_tokens or min(_PROMPT_TOKENS, spec.max_length - steps)
        if steps and prompt + steps > spec.max_length:
            raise OptionError(f"{prompt} + {steps} tokens do not fit in the build's {spec.max_length}")
        work = replace(work, prompt_tokens=prompt, new_tokens=steps)

        load = partial(Executor, folder, manifest, world, device=device, threads=threads, kernels=kernels)
        executor = load()
        runs = [list(_timed_steps(executor, work)) for _ in range(work.repeats + 1)][1:]
        peak = max(world.exchange("comparing memory", _peak_memory()))
        streamed = sum(world.exchange("counting bytes", _bytes_per_step(folder, executor, work)))
        settings = [Settings(program.device, executor.threads) for program in executor.programs]
        executor.unload()
        bandwidth = _bandwidth(executor, settings) if steps else None
        with tempfile.TemporaryDirectory() as scratch:
            executor = load(profile=Path(scratch))
            by_op = _time_by_op(executor, replace(work, new_tokens=min(steps, _PROFILED_STEPS)))
    finally:
        world.close()

    first = median(run[0] for run in runs)
    step = median(sum(run[1:]) / steps for run in runs) if steps else None
    return {
        "device": device,
        "kernels": executor.kernels,
        "ranks": manifest.options.ranks,
        "batch": work.batch,
        "prompt_tokens": prompt,
        "new_tokens": steps,
        "repeats": work.repeats,
        "time_to_first_token_s": first,
        "prefill_tokens_per_s": work.batch * prompt / first,
        "decode_tokens_per_s": step and work.batch / step,
        "peak_memory_bytes": peak or None,
        "decode_bytes_per_s": step and streamed / step,
        "memory_bytes_per_s": bandwidth,
        "bandwidth_share": step and bandwidth and streamed / step / bandwidth,
        "time_by_op": by_op,
    }


def _timed_steps(executor: Executor, work: Workload) -> Iterator[float]:
    """The seconds that the prompt takes, and then each decode step."""
    spec, random, shape = executor.signature, np.random.default_rng(0), (work.batch, work.prompt_tokens or 1)
    steps: Iterator[object]
    if spec.is_conditioned:
        context = random.standard_normal((work.batch, spec.context_length or 0, spec.context_size or 0))
        ids = random.integers(0, spec.input_vocabulary, shape)
        steps = _fed(Model(executor).start(context=context), spec, [ids, *[ids[:, :1]] * work.new_tokens])
    elif spec.task == Task.GENERATE:
        steps = _generation_steps(executor, random.integers(0, spec.input_vocabulary, shape).tolist(), work)
    elif spec.task == Task.EMBED:
        steps = _fed(Model(executor).start(), spec, [random.integers(0, spec.input_vocabulary, shape)])
    else:
        x = random.standard_normal((*shape, spec.width or 0), np.float32)
        context = random.standard_normal((work.batch, _CONTEXT_TOKENS, spec.context_size or 0))
        state = Model(executor).start(context=context if spec.context_size else None)
        steps = _fed(state, spec, [x, *[x[:, :1]] * work.new_tokens])
    start = time.perf_counter()
    for _ in steps:
        yield time.perf_counter() - start
        start = time.perf_counter()


def _fed(state: State, signature: Signature, steps: list[NDArray[Any]]) -> Iterator[object]:
    for x in steps:
        ones: dict[str, Any] = dict.fromkeys(signature.token_inputs, np.ones(x.shape[:2]))
        yield state.feed(x, **ones)


def _generation_steps(executor: Executor, prompts: list[list[int]], work: Workload) -> Iterator[object]:
    """Pauses each time that every row has one more token."""
    task, ones = GenerationTask(executor), dict.fromkeys(executor.signature.token_inputs, 1)
    params = SamplingParams(max_new_tokens=work.new_tokens + 1, stop_tokens=[], token_inputs=ones)
    sequences = task.sequences(list(map(Prompt, prompts)), params, with_text=False)
    outputs = Engine(task, SchedulerConfig(max_sequences=work.batch)).run(sequences)
    return islice(outputs, work.batch - 1, None, work.batch)


def _peak_memory() -> int:
    """This process's peak resident bytes, or 0 on Windows, which has no `resource` module."""
    try:
        import resource
    except ImportError:
        return 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _bytes_per_step(folder: Path, executor: Executor, work: Workload) -> int:
    """What a decode step must read: every matrix, and the cache. Tables are only looked up."""
    total, tokens = 0, (work.prompt_tokens or 0) + work.new_tokens // 2
    for program in executor.programs:
        entry = executor.graph.ranks[program.rank]
        graph = read_model(folder / entry.graph).graph
        shares = {
            name: _share_read(node, graph, work.batch)
            for node in graph.node
            for name in node.input
            if node.op_type in _READ
        }
        total += int(sum(tensor_bytes(tensor) * shares.get(tensor.name, 0) for tensor in graph.initializer))
        cached = sum(
            min(tokens, cache.window or tokens) * cache.bytes_per_token + cache.state_bytes
            for cache in entry.caches
        )
        total += work.batch * cached // executor.manifest.options.ring
    return total


def _share_read(node: onnx.NodeProto, graph: onnx.GraphProto, rows: int) -> float:
    """The share of a node's weights that a step reads: only the experts that some row chose."""
    if node.op_type not in _MIXTURES:
        return 1
    experts = next((tensor.dims[0] for tensor in graph.initializer if tensor.name == node.input[2]), None)
    return float(1 - (1 - attributes(node)["k"] / experts) ** rows) if experts else 1


def _bandwidth(executor: Executor, settings: list[Settings]) -> float:
    """Bytes a second that all ranks reach together when each only adds up a large array."""
    world = executor.world
    with Graph("portable") as graph:
        graph.output("sums", ops.reduce_sum(graph.input("x", "float32", _BANDWIDTH_SHAPE)))
    with tempfile.TemporaryDirectory() as scratch:
        graph.save(path := Path(scratch, "read.onnx"))
        programs = [
            Program(read_model(path), path, *each) for each in zip(settings, world.communicators, strict=True)
        ]
    x = np.ones(_BANDWIDTH_SHAPE, np.float32)
    shares = [x if i == 0 else x.copy() for i in range(len(programs))]
    bindings = [
        Binding(p, {"x": p.device.holding(a)}, reusable=True) for p, a in zip(programs, shares, strict=True)
    ]
    rates = []
    for _ in range(5):
        world.exchange("measuring bandwidth", None)
        start = time.perf_counter()
        world.run(lambda local: bindings[local].run())
        rate = len(programs) * x.nbytes / (time.perf_counter() - start)
        rates.append(sum(world.exchange("measuring bandwidth", rate)))
    return max(rates)


def _time_by_op(executor: Executor, work: Workload) -> dict[str, dict[str, float]]:
    """Each op's share of the time that this process's ranks spend in kernels. Our ops have their domain."""
    for _ in range(2):
        list(_timed_steps(executor, work))
    phases: dict[str, Counter[str]] = defaultdict(Counter)
    for session in (session for program in executor.programs for session in program.sessions):
        events = json.loads(Path(session.end_profiling()).read_text())
        starts = sorted(event["ts"] for event in events if event["name"] == "model_run")
        for event in events:
            op = event.get("args", {}).get("op_name")
            run = bisect_right(starts, event["ts"]) - 1
            # The first half warmed up, and the nodes inside a branch or a loop report themselves.
            if event["cat"] == "Node" and op not in (None, "If", "Scan") and run >= len(starts) // 2:
                op = f"{DOMAIN}.{op}" if event["name"].startswith(DOMAIN) else op
                phases["decode" if run >= len(starts) - work.new_tokens else "prefill"][op] += event["dur"]
    return {
        phase: {op: spent / (times.total() or 1) for op, spent in times.most_common()}
        for phase, times in phases.items()
    }
