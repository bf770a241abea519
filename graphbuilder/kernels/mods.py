"""Writes the C of a mod: the part of a graph that leads from attention's scores to their softmax.

Only what differs for each pair of a query and a key becomes C. The rest, constants included, stays in the
graph and reaches the kernel as operands. So the source is made of this file's templates and of counters, and
nothing that a graph says is ever copied into it.
"""

from dataclasses import dataclass
from functools import cache

import onnx_ir as ir

from graphbuilder.core.graphs import made_by
from graphbuilder.kernels.sources import ModSource, identifier

# As in csrc/mod.h.
MAX_OPERANDS = 28
_FLOAT, _BOOL = ir.DataType.FLOAT, ir.DataType.BOOL
# For each type: its name in csrc/element_type.h, and its C types in a tensor and in a variable.
_TYPES = {
    _FLOAT: ("FLOAT32", "float", "float"),
    ir.DataType.INT64: ("INT64", "int64_t", "int64_t"),
    ir.DataType.INT32: ("INT32", "int32_t", "int32_t"),
    _BOOL: ("BOOL", "uint8_t", "int32_t"),
}
_FOR_ANY_TYPE = {
    "Abs": "{0} < 0 ? -{0} : {0}",
    "Add": "{0} + {1}",
    "And": "{0} & {1}",
    "Cast": "{0}",
    "Equal": "{0} == {1}",
    "Greater": "{0} > {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "Identity": "{0}",
    "Less": "{0} < {1}",
    "LessOrEqual": "{0} <= {1}",
    "Max": "{0} > {1} ? {0} : {1}",
    "Min": "{0} < {1} ? {0} : {1}",
    "Mul": "{0} * {1}",
    "Neg": "-{0}",
    "Not": "!{0}",
    "Or": "{0} | {1}",
    "Sub": "{0} - {1}",
    "Where": "{0} ? {1} : {2}",
}
_FOR_INTEGERS = _FOR_ANY_TYPE | {"Div": "quotient({0}, {1}, &fault)", "Mod": "modulo({0}, {1}, &fault)"}
_FOR_FLOATS = _FOR_ANY_TYPE | {
    "Abs": "fabsf({0})",
    "Cos": "cosf({0})",
    "Div": "{0} / {1}",
    "Exp": "exponential({0})",
    "Log": "logf({0})",
    "Max": "({0} > {1}) | isnan({0}) ? {0} : {1}",
    "Min": "({0} < {1}) | isnan({0}) ? {0} : {1}",
    "Pow": "powf({0}, {1})",
    "Relu": "{0} < 0 ? 0 : {0}",
    "Sigmoid": "sigmoid({0})",
    "Sin": "sinf({0})",
    "Sqrt": "sqrtf({0})",
    "Tanh": "hyperbolic_tangent({0})",
    "Where": "choose({0}, {1}, {2})",
}
_TEST = """
static bool test{index}(const Operand *operands, size_t first, size_t end) {{
    int fault = 0, any = 0;
{setup}
    for (size_t key = first; key < end; key++) {{
{steps}
        any |= {shown};
    }}
    return any | fault;
}}
"""
_SOURCE = """\
#include "mod_functions.h"
{test_functions}
static bool apply(const Operand *operands, size_t first, size_t end, float *restrict scores) {{
    int fault = 0;
{score_setup}
    for (size_t key = first; key < end; key++) {{
        float score = scores[key - first];
{score_steps}
        scores[key - first] = {result} <= HIDDEN ? -INFINITY : {result};
    }}
    return !fault;
}}
"""


@dataclass(frozen=True)
class Mod:
    source: ModSource
    operands: list[ir.Value]


class _CannotCompileError(Exception):
    pass


def write_mod(scores: ir.Value, result: ir.Value, mask: ir.Value | None = None) -> Mod | None:
    """The mod that turns `scores` into `result`, or None if some op on the way has no C.

    `mask` does not depend on the scores, and is false, or at most HIDDEN, only where `result` is.
    """
    operands: dict[tuple[ir.Value, str], int] = {}
    # A user's mask_mod comes last, after the conditions on positions.
    both = made_by(mask, "And")
    conditions = [*filter(None, (*(both.inputs[1:] if both else ()), mask))]
    tests, scoring = [_Function(scores, operands) for _ in conditions], _Function(scores, operands)
    try:
        shown = [test.variable(each) for test, each in zip(tests, conditions, strict=True)]
        final = scoring.variable(result)
    except (_CannotCompileError, RecursionError):
        return None
    if len(operands) > MAX_OPERANDS or (mask and scoring.depends_on_scores(mask)):
        return None
    test_functions = (
        _TEST.format(
            index=index,
            setup="\n".join(test.setup),
            steps="\n".join(test.steps),
            shown=shown[index] + ("" if conditions[-1].dtype == _BOOL else " > HIDDEN"),
        )
        for index, test in enumerate(tests)
    )
    specs = [f"{{{_types(value)[0]}, {kind}}}" for value, kind in operands]
    functions = _SOURCE.format(
        test_functions="".join(test_functions),
        score_setup="\n".join(scoring.setup),
        score_steps="\n".join(scoring.steps),
        result=final,
    )
    listed = ", ".join(f"{{test{index}, {test.operand_bits}}}" for index, test in enumerate(tests))
    fields = f"{len(operands)}, {{{', '.join(specs)}}}, {{{listed}}}, apply"
    number = identifier(functions, fields)
    text = f"{functions}\nEXPORT const Mod mod_{number} = {{{number}, {fields}}};\n"
    return Mod(ModSource(number, text), [value for value, _ in operands])


class _Function:
    """The statements of one C function: `setup` runs once, and `steps` for each key."""

    def __init__(self, scores: ir.Value, operands: dict[tuple[ir.Value, str], int]) -> None:
        self.setup: list[str] = []
        self.steps: list[str] = []
        # A bit for each operand that it reads.
        self.operand_bits = 0
        self._scores, self._operands = scores, operands
        self.variable, self.depends_on_scores = cache(self._variable), cache(self._depends_on_scores)

    def _variable(self, value: ir.Value) -> str:
        """The name of a variable that holds the value for one key."""
        node = value.producer()
        if value is self._scores:
            return "score"
        if (
            node
            and (self.depends_on_scores(value) or _is_pairwise(value))
            and (text := self._expression(node))
        ):
            return self._declare(self.steps, value, text)
        if self.depends_on_scores(value):
            raise _CannotCompileError
        if _sizes(value)[-1] == 1:
            return self._declare(self.setup, value, f"{self._pointer(value, 'SAME_FOR_ALL_KEYS')}[0]")
        return self._declare(self.steps, value, f"{self._pointer(value, 'PER_KEY')}[key]")

    def _expression(self, node: ir.Node) -> str | None:
        inputs, made = [value for value in node.inputs if value], node.outputs[0].dtype
        if node.domain or not inputs or any(value.dtype not in _TYPES for value in inputs):
            return None
        if node.op_type == "Expand":
            return self.variable(inputs[0])
        if node.op_type == "Gather":
            return self._lookup(*inputs)
        template = (_FOR_FLOATS if inputs[-1].dtype == _FLOAT else _FOR_INTEGERS).get(node.op_type)
        if node.op_type == "Cast" and made != _FLOAT:
            template = (
                "{0} != 0" if made == _BOOL else "to_integer({0})" if inputs[0].dtype == _FLOAT else "{0}"
            )
        takes_all = template and f"{{{len(inputs) - 1}}}" in template and not node.attributes.get_int("fmod")
        return template.format(*map(self.variable, inputs)) if template and takes_all else None

    def _lookup(self, table: ir.Value, indices: ir.Value) -> str | None:
        if table.shape is None or len(table.shape) != 1 or self.depends_on_scores(table):
            return None
        entries = self._pointer(table, "TABLE")
        count = f"operands[{self._operands[table, 'TABLE']}].count"
        return f"{entries}[table_index({self.variable(indices)}, {count}, &fault)]"

    def _pointer(self, value: ir.Value, kind: str) -> str:
        index = self._operands.setdefault((value, kind), len(self._operands))
        self.operand_bits |= 1 << index
        declaration = f"    const {_types(value)[1]} *operand{index} = operands[{index}].data;"
        if declaration not in self.setup:
            self.setup.append(declaration)
        return f"operand{index}"

    def _declare(self, statements: list[str], value: ir.Value, expression: str) -> str:
        name, indent = f"value{len(self.setup) + len(self.steps)}", 4 if statements is self.setup else 8
        statements.append(f"{'':{indent}}{_types(value)[2]} {name} = {expression};")
        return name

    def _depends_on_scores(self, value: ir.Value) -> bool:
        node = value.producer()
        if value is self._scores or node is None or node.graph is not self._scores.graph:
            return value is self._scores
        return any(self.depends_on_scores(operand) for operand in node.inputs if operand)


def _types(value: ir.Value) -> tuple[str, str, str]:
    if value.dtype not in _TYPES:
        raise _CannotCompileError
    return _TYPES[value.dtype]


def _sizes(value: ir.Value) -> list[object]:
    """The value's shape as it broadcasts to [batch, heads, queries, keys]."""
    if value.shape is None or len(value.shape) > 4:
        raise _CannotCompileError
    return [*[1] * (4 - len(value.shape)), *value.shape]


def _is_pairwise(value: ir.Value) -> bool:
    return 1 not in _sizes(value)[2:]
