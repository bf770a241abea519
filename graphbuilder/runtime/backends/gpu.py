"""What the GPU backends have in common."""

from collections import Counter
from typing import Any, ClassVar

import onnx

from graphbuilder.folder.protos import all_nodes
from graphbuilder.runtime.backends.base import Backend, Load

_SPARE_SLOTS = 64


class GPU(Backend):
    """A backend whose memory the host cannot read in place."""

    # The ops that onnxruntime keeps on the host by design when they work on shapes.
    shape_arithmetic: ClassVar[frozenset[str]] = frozenset(
        {"Add", "Div", "Equal", "Mul", "Sub", "Where"}
        | {"Cast", "Concat", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
    )
    is_host = False
    step_tokens = 1 << 14

    def cache_capacity(self, needed: int, expected: int) -> int:
        # Few sizes mean few captured graphs.
        return 1 << (needed + max(_SPARE_SLOTS, expected) - 1).bit_length()

    def can_capture(self, graph: onnx.GraphProto) -> bool:
        return not any(node.op_type in ("If", "Scan", "Loop") for node in all_nodes(graph.node))

    def misplaced(self, session: Any) -> str:
        on_host = Counter(
            node.op_type
            for part in session.get_provider_graph_assignment_info()
            if part.ep_name.startswith("CPU")
            for node in part.get_nodes()
            if node.op_type not in self.shape_arithmetic
        )
        return ", ".join(f"{count} {op}" for op, count in on_host.most_common(4))

    @staticmethod
    def _record_placement(load: Load) -> None:
        load.options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
