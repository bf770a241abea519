"""ONNX's own Attention op."""

from graphbuilder.core.dims import replaced
from graphbuilder.core.dtypes import FLOAT32
from graphbuilder.core.target import Capability, Feature
from graphbuilder.ops.arithmetic import cast, where
from graphbuilder.ops.lowerings.primitive import sees_a_key
from graphbuilder.ops.lowerings.problem import Problem
from graphbuilder.ops.shapes import expand, unsqueeze
from graphbuilder.tracing.tensor import Tensor

NAME = "standard"
WHY = "ONNX's Attention op takes any mask"
_FLOAT32_CODE = 1


def declines(problem: Problem) -> str | None:
    if not problem.graph.target.has(Feature.ATTENTION):
        return "the runtime has no reliable Attention op"
    if problem.changes_scores:
        return "it has no way to change the scores"
    if problem.softcap and not problem.graph.target.has(Capability.SOFTCAP_BESIDE_MASK):
        return "softcap beside a mask is not known to be applied in the right order on a GPU"
    return None


def lower(problem: Problem) -> Tensor:
    plain = problem.plain()
    q, k, v, mask = plain.q, plain.k, plain.v, plain.mask
    batch, _, queries, _ = q.shape
    simple = mask.window is None and mask.dense is None
    bias = lengths = seeing = None
    causal = False
    if simple and mask.causal and mask.key_lengths is None and mask.query_offset is None:
        causal = True
    elif simple and not mask.causal and mask.key_lengths is not None:
        lengths = expand(mask.key_lengths, (batch,))
        seeing = unsqueeze(lengths > 0, 1, 2, 3)
    elif (bias := mask.bias(queries, k.shape[2])) is not None:
        # A causal step on a cache comes here too. is_causal with nonpad_kv_seqlen could say the same, but
        # onnxruntime changed how that pair aligns in 1.28, within one opset.
        # `seeing` is found after the cast, in which a very negative number may become -inf.
        bias = cast(bias, q.dtype)
        # A cached query sees at least itself, unless a dense mask hides that.
        seeing = None if problem.cache and mask.causal and simple else sees_a_key(cast(bias, FLOAT32))
        bias = expand(bias, replaced(bias.shape, 2, queries))

    output = plain.graph.emit(
        "Attention",
        [q, k, v, bias, None, None, lengths],
        q.dtype,
        replaced(q.shape, 3, v.shape[3]),
        needs=[Feature.ATTENTION],
        is_causal=int(causal),
        scale=plain.scale,
        softcap=plain.softcap and float(plain.softcap),
        softmax_precision=_FLOAT32_CODE,
    )
    return cast(output if seeing is None else where(seeing, output, 0), problem.q.dtype)
