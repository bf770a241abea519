"""The table of formats in which a matrix can be quantized."""

from dataclasses import dataclass
from typing import Literal

# The width of the Hadamard rotation, and a multiple of every block size. Ranks cut rows at multiples of it.
GRID = 64


@dataclass(frozen=True)
class WeightFormat:
    """weight = (code - zero point) * scale, where each `block_size` numbers of a row share the last two.

    Without a `block_size`, the row is rotated, and has one scale. Without `zero_points`, that is the middle
    code. `reaches` are the codes, counted from the middle, that the quantizer tries for a block's largest
    number.
    """

    bits: int
    block_size: int | None
    reaches: tuple[float, ...] = ()
    zero_points: Literal["codes", "floats"] | None = None

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    def enclosing(self, columns: range) -> range:
        """The whole blocks around some columns. A rank keeps each block that it touches."""
        size = self.block_size or GRID
        return range(columns.start // size * size, -(-columns.stop // size) * size)


FORMATS = {
    # Zero points cost onnxruntime's decode a fifth of its speed. A scale may be negative instead, which gives
    # the one extra code to the side that needs it.
    "int4": WeightFormat(4, 32, (-8.0, -8.9, -8.45, -7.6, -7.2, 7.0)),
    "int8": WeightFormat(8, 64, (127.0,)),
    "int8-rotated": WeightFormat(8, None, (127.0,)),
    # The quantizer does not make these. They hold the codes that a checkpoint brings.
    "int4-asymmetric": WeightFormat(4, 32, zero_points="codes"),
    "int8-asymmetric": WeightFormat(8, 64, zero_points="codes"),
    "int4-offset": WeightFormat(4, 32, zero_points="floats"),
    "int8-short": WeightFormat(8, 32, (127.0,)),
    "int8-offset": WeightFormat(8, 32, zero_points="floats"),
}


def format_holding(bits: int, zero_points: str | None) -> str | None:
    """The name of the format with blocks that holds such codes, if there is one."""
    names = (name for name, each in FORMATS.items() if (each.bits, each.zero_points) == (bits, zero_points))
    return next((name for name in names if FORMATS[name].block_size), None)
