"""The rules that drop what our builds do to work around the stock kernels."""

import onnx_ir as ir

from graphbuilder.core.target import SWITCH
from graphbuilder.kernels.swap.editing import DOMAIN, Swap, made_by, remove

_QUERY_LENGTHS = 12


def keep_one_branch(swap: Swap, node: ir.Node) -> None:
    """Both branches of these Ifs compute the same, each at the sizes where its stock kernel is quick.

    Folded decode has GroupQueryAttention in its second branch, and an int8 cache in both, of which the first
    reads the codes themselves. The ring has its tiles in the second.
    """
    branches = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
    kept = next((branch for branch in branches if _takes_every_size(branch)), None)
    if kept is None or not swap.is_our_build or str(node.name).startswith(SWITCH):
        return
    results, nodes = list(kept.outputs), list(kept)
    kept.outputs.clear()
    kept.remove(nodes)
    node.prepend(nodes)
    for old, new in zip(node.outputs, results, strict=True):
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name, new.type, new.shape = old.name, old.type, old.shape
    remove(node)


def skip_zeroing_of_padding(swap: Swap, node: ir.Node) -> None:
    """Folded decode needs its padding zeroed. Our kernel never reads padding, once it knows the lengths."""
    zeroing = made_by(node.inputs[0], "Where")
    if swap.is_our_build and zeroing and node.inputs[_QUERY_LENGTHS] and swap.equals(zeroing.inputs[2], 0):
        is_real = made_by(zeroing.inputs[0], "Unsqueeze")
        test = made_by(is_real.inputs[0], "Less") if is_real else None
        lengths = made_by(test.inputs[1], "Unsqueeze") if test and made_by(test.inputs[0], "Range") else None
        given = made_by(node.inputs[_QUERY_LENGTHS], "Cast")
        if lengths and given and lengths.inputs[0] is given.inputs[0]:
            node.replace_input_with(0, zeroing.inputs[1])


def _takes_every_size(branch: ir.Graph) -> bool:
    return any(
        node.domain == DOMAIN
        and (node.op_type == "GroupQueryAttention" or "gives_log_sum_exp" in node.attributes)
        for node in branch.all_nodes()
    )
