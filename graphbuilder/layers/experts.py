"""A mixture of experts. Each tensor-parallel rank holds the same share of every expert's inner channels."""

import math

from graphbuilder import ops
from graphbuilder.core.dtypes import FLOAT32
from graphbuilder.core.sharding import scaled
from graphbuilder.core.weights import Weight, Weights
from graphbuilder.layers.dense import MLP, Linear
from graphbuilder.ops.moe import StackedLinear, mixture
from graphbuilder.quantization.formats import GRID
from graphbuilder.specs.models import ExpertsSpec
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor

# Below any logit or score, and within the range of float16.
_NEVER = -1e4


class Experts:
    """Its weights are `router`, `shared_experts`, `shared_expert_gate`, and `experts.{gate_up,down}_proj`.

    Those two hold every expert, one below another, and the first alternates rows of the gate and of up.
    """

    def __init__(self, spec: ExpertsSpec, weights: Weights) -> None:
        hidden, inner, count = spec.mlp.hidden_size, spec.mlp.inner_size, spec.count
        mesh = current_graph().mesh
        share = mesh.tp_share(inner, "channels of an expert", multiple=GRID)
        self._spec, self._weights = spec, weights

        def take(name: str, *shape: int) -> Weight:
            return weights.take(f"experts.{name}", shape, "experts")

        gate_up = take("gate_up_proj.weight", count * 2 * inner, hidden).rows_of_each(count, scaled(share, 2))
        gate_up_bias = down_bias = None
        if spec.mlp.bias:
            gate_up_bias = take("gate_up_proj.bias", count * 2 * inner).rows_of_each(count, scaled(share, 2))
            # On one rank only, or it would be added once for each.
            down_bias = None if mesh.index("tp") else take("down_proj.bias", count * hidden)
        self._gate_up = StackedLinear(gate_up, gate_up_bias, range(hidden))
        self._down = StackedLinear(take("down_proj.weight", count * hidden, inner), down_bias, share)
        self._shared = None
        if spec.shared_size:
            self._shared = MLP(spec.mlp.replace(inner_size=spec.shared_size), weights.scope("shared_experts"))

    def __call__(self, x: Tensor) -> Tensor:
        graph = current_graph()
        with graph.scope(self._weights.path):
            logits, total = self._route(x)
            y = mixture(x, logits, self._spec, self._gate_up, self._down)
            y = y * self._spec.scale if total is None else y * ops.cast(total * self._spec.scale, y.dtype)
            y = ops.all_reduce(y + self._shared_part(x), graph.mesh.group("tp"))
            graph.probe(y, "mlp")
            return y

    def _shared_part(self, x: Tensor) -> Tensor | float:
        y = self._shared.partial_sum(x) if self._shared else 0
        if not self._spec.shared_gate:
            return y
        gate = Linear(
            self._weights.scope("shared_expert_gate"), self._spec.mlp.hidden_size, 1, purpose="gate"
        )
        return ops.sigmoid(gate(x)) * y

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Logits that are largest for the chosen experts, and the sum of their weights unless that is 1."""
        spec = self._spec
        router = self._router("weight", spec.count, spec.mlp.hidden_size)
        logits = ops.matmul(ops.cast(x, "float32"), router, transpose_b=True)
        if spec.router_bias:
            logits = logits + self._router("bias", spec.count)
        # Padding may hold NaN, which kernels cannot rank.
        logits = ops.where(abs(logits) < math.inf, logits, 0)
        if spec.scoring == "softmax":
            chosen_scores = ops.top_k(ops.softmax(logits), spec.chosen)[0]
            return logits, None if spec.normalize else ops.reduce_sum(chosen_scores)
        scores = 1 / (1 + ops.exp(-logits))
        chosen = _among_best(
            self._in_best_groups(scores + self._router("choice_bias", spec.count)), spec.chosen
        )
        total = None if spec.normalize else ops.reduce_sum(ops.where(chosen, scores, 0))
        return ops.where(chosen, ops.log(ops.maximum(scores, 1e-30)), _NEVER), total

    def _in_best_groups(self, scores: Tensor) -> Tensor:
        spec = self._spec
        if spec.chosen_groups == spec.groups:
            return scores
        grouped = ops.reshape(scores, (*scores.shape[:-1], spec.groups, -1))
        merits = ops.reshape(ops.reduce_sum(ops.top_k(grouped, 2)[0]), grouped.shape[:-1])
        kept = ops.unsqueeze(_among_best(merits, spec.chosen_groups), -1)
        return ops.reshape(ops.where(kept, grouped, _NEVER), scores.shape)

    def _router(self, name: str, *shape: int) -> Tensor:
        """In float32, since rounding would change which experts are chosen."""
        return ops.parameter(self._weights.take(f"router.{name}", shape, "router"), FLOAT32)


def _among_best(scores: Tensor, count: int) -> Tensor:
    return scores >= ops.narrow(ops.top_k(scores, count)[0], -1, count - 1, 1)
