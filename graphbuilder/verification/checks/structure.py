"""The checks that read a build without running it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from graphbuilder.core.target import COLLECTIVES, KERNELS, MICROSOFT, TARGETS, Capability
from graphbuilder.folder.protos import all_nodes, data_files, read_model
from graphbuilder.folder.reading import check_file
from graphbuilder.runtime.execution.collectives import Collective, collectives_in
from graphbuilder.util.errors import DamageError, summary
from graphbuilder.verification.report import Check
from graphbuilder.verification.under_test.builds import BuildUnderTest

# onnxruntime registers these in ONNX's own domain, where the standard does not have them.
_UNOFFICIAL = {"SimplifiedLayerNormalization"}


@dataclass(frozen=True)
class _Findings:
    problems: dict[str, str]
    # None if the graph could not be read.
    collectives: list[Collective] | None


def check_structure(build: BuildUnderTest) -> list[Check]:
    """The checks of files, graphs and collectives. Each process looks at its own ranks' files."""
    manifest, world, hashed = build.manifest, build.world, set[str]()
    # The files that belong to no graph are checked with the main one.
    side_files = manifest.files.keys() - {name for graph in manifest.graphs.values() for name in graph.files}
    side_files = side_files if build.graph is manifest.main else set()
    local = [_check_rank(build, each.rank, side_files, hashed) for each in world.communicators]
    ranks = [findings for process in world.exchange("checking files", local) for findings in process]
    target = TARGETS[manifest.options.target]
    passed = {
        "files": f"{len(side_files | build.graph.files)} files match their checksums",
        "onnx": "the ONNX checker accepts every graph",
        "target": "only standard ONNX ops"
        + (" and onnxruntime's own" if target.has(Capability.CONTRIB_OPS) else ""),
    }
    if manifest.packed:
        passed["target"] += ", and its library's"
    if manifest.source.kind == "onnx":
        del passed["target"]
    unread = any(findings.collectives is None for findings in ranks)
    checks = []
    for name, detail in passed.items():
        if problems := [findings.problems[name] for findings in ranks if name in findings.problems]:
            checks.append(Check(name, "failed", problems[0]))
        elif unread and name != "files":
            checks.append(Check(name, "skipped", "a graph could not be read"))
        else:
            checks.append(Check(name, "passed", detail))
    if len(ranks) > 1 and unread:
        checks.append(Check("collectives", "skipped", "a graph could not be read"))
    elif len(ranks) > 1:
        schedules = [findings.collectives or [] for findings in ranks]
        problem = disagreement(schedules)
        detail = f"{len(ranks)} ranks agree on {sum(map(len, schedules))} calls"
        checks.append(Check("collectives", "failed" if problem else "passed", problem or detail))
    return checks


def _check_rank(build: BuildUnderTest, rank: int, side_files: set[str], hashed: set[str]) -> _Findings:
    folder, manifest, entry, problems = build.folder, build.manifest, build.graph.ranks[rank], {}
    try:
        for name in sorted({*side_files, *filter(None, (entry.graph, entry.data))} - hashed):
            check_file(folder, name, manifest.files[name])
            hashed.add(name)
    except (DamageError, OSError) as error:
        problems["files"] = str(error)
    try:
        model = read_model(folder / entry.graph)
        if unlisted := data_files(model).keys() - {entry.data and Path(entry.data).name}:
            raise DamageError(f"{entry.graph} reads {min(unlisted)}, which is not its data file")
        collectives = [collective for _, collective in collectives_in(model.graph, rank)]
    except DamageError as error:
        return _Findings({**problems, "onnx": str(error)}, None)

    allowed = {""} | ({MICROSOFT} if TARGETS[manifest.options.target].has(Capability.CONTRIB_OPS) else set())
    allowed |= {KERNELS} if manifest.packed else {COLLECTIVES} if build.world.size > 1 else set()
    # An imported file brings its own ops, and its own claims about their shapes.
    is_ours = manifest.source.kind != "onnx"
    for node in all_nodes(model.graph.node) if is_ours else ():
        if node.domain not in allowed or (not node.domain and not onnx.defs.has(node.op_type)):
            op = f"{node.domain}.{node.op_type}".lstrip(".")
            problems["target"] = (
                f"{entry.graph} has {op}, which the {manifest.options.target} target does not allow"
            )
    if problem := _onnx_problem(model, strict=is_ours):
        problems["onnx"] = f"{entry.graph}: {problem}"
    return _Findings(problems, collectives)


def onnx_check(model: onnx.ModelProto, *, strict: bool) -> Check:
    problem = _onnx_problem(model, strict=strict)
    return Check("onnx", "failed" if problem else "passed", problem or "the ONNX checker accepts it")


def _onnx_problem(original: onnx.ModelProto, *, strict: bool) -> str | None:
    """What the ONNX checker objects to. With `strict` it also infers every type and shape."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    # Weights stand in as inputs, so that they are never loaded.
    graph, names = model.graph, {value.name for value in model.graph.input}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            if tensor.name not in names:
                graph.input.append(
                    onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                )
            del graph.initializer[index]
    # The checker insists on a shape for each output, which onnxruntime does not need.
    for value in (value for value in graph.output if not strict and value.type.HasField("tensor_type")):
        value.type.tensor_type.shape.SetInParent()
    model.opset_import.append(onnx.helper.make_opsetid("unofficial", 1))
    for node in all_nodes(graph.node):
        if node.op_type in _UNOFFICIAL:
            node.domain = "unofficial"
    try:
        onnx.checker.check_model(model, full_check=strict)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return summary(error)
    return None


def disagreement(schedules: Sequence[Sequence[Collective]]) -> str | None:
    """Plays every rank's collectives against the others', as if each blocked until its partners came."""
    queues = defaultdict(
        list, {r: [c for c in s if c.op != "ShiftWait"][::-1] for r, s in enumerate(schedules)}
    )
    while busy := [queue[-1] for queue in queues.values() if queue]:
        for call in busy:
            partners = [queues[rank][-1] for rank in call.group if queues[rank]]
            if len(partners) == len(call.group) and all(_meets(call, partner) for partner in partners):
                if problem := _mismatch(partners):
                    return problem
                for rank in call.group:
                    queues[rank].pop()
                break
        else:
            call = busy[0]
            other = next(r for r in call.group if not queues[r] or not _meets(call, queues[r][-1]))
            there = f"is at {_describe(queues[other][-1])}" if queues[other] else "has finished"
            return f"rank {call.rank} would wait at {_describe(call)}, while rank {other} {there}"
    return None


def _meets(a: Collective, b: Collective) -> bool:
    if a.op in ("Send", "Recv") and a.rank != b.rank:
        return {a.op, b.op} == {"Send", "Recv"} and a.group == b.group[::-1]
    return (a.label, a.group) == (b.label, b.group)


def _mismatch(calls: Sequence[Collective]) -> str | None:
    first = calls[0]
    # An all-to-all's first axis differs by design, and its sizes are compared instead.
    skip = int(first.op == "AllToAll")
    for i, call in enumerate(calls):
        if (call.dtype, call.shape[skip:]) != (first.dtype, first.shape[skip:]):
            return (
                f"in {first.label}, rank {first.rank} has {first.dtype}{list(first.shape)} "
                f"and rank {call.rank} has {call.dtype}{list(call.shape)}"
            )
        if skip and call.send_sizes != tuple(
            size for other in calls for size in other.receive_sizes[i : i + 1]
        ):
            return f"in {first.label}, rank {call.rank} sends other sizes than its partners expect"
    return None


def _describe(call: Collective) -> str:
    return f"{call.label} over ranks {list(call.group)}"
