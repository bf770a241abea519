"""What an image encoder computes, how a picture becomes its pixels, and how those enter a prompt."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from graphbuilder.specs.layers import MAX_LAYERS, Activation, AttentionSpec, Length, NormSpec, Positive, Width
from graphbuilder.specs.models import MLPSpec
from graphbuilder.util.records import Record

# In pixels, once a picture is resized. A tower's rotary reaches that far.
MAX_RESIZED_SIDE = 1 << 16
Side = Annotated[int, Field(ge=1, le=1 << 13)]
# A height and a width.
Size = tuple[Side, Side]


class Preprocessing(Record):
    """From a picture to pixels. It is resized in one of four ways, by Pillow's filter number `resample`.

    That is to a `size`; to a `shortest_edge`; to a `longest_edge`, before it is cut into square `tile`s; or
    to a `multiple` on each side, with an area in the range `pixels`. A value then becomes (value * scale -
    mean) / std.
    """

    resample: Annotated[int, Field(ge=0, le=5)]
    size: Size | None = None
    shortest_edge: Side | None = None
    longest_edge: Side | None = None
    tile: Side | None = None
    # Without it, the whole picture is squeezed into one tile.
    splits: bool = True
    multiple: Side | None = None
    pixels: tuple[Length, Annotated[int, Field(ge=1)]] | None = None
    # It is first padded to a square, in the mean's colour.
    pads_to_square: bool = False
    # After resizing, only its middle is kept.
    crop: Size | None = None
    scale: Positive = 1 / 255
    mean: tuple[float, float, float] = (0, 0, 0)
    std: tuple[Positive, Positive, Positive] = (1, 1, 1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        ways = self.size, self.shortest_edge, self.longest_edge and self.tile, self.multiple and self.pixels
        if sum(map(bool, ways)) != 1:
            raise ValueError("the image processor must state one way to resize")
        return self


class ImageInput(Record):
    """How a model takes pictures. A token stands for a square of `stride` pixels.

    In a prompt, the chat template writes a `placeholder` for each picture. That becomes a `token` for each of
    the tower's vectors, laid out in a `style`: bare, as Idefics3's tiles, or framed by `placeholder` and
    `end` as in Gemma 3.
    """

    stride: Side
    preprocessing: Preprocessing | None = None
    # A classifier's.
    labels: tuple[str, ...] = ()
    token: int | None = None
    placeholder: int | None = None
    end: int | None = None
    style: Literal["bare", "tiles", "framed"] = "bare"
    # The tower's class token comes first.
    has_class_token: bool = False
    # A picture's tokens see each other both ways.
    is_two_way: bool = False
    # Multimodal rotary: for each pair of channels, whether it turns by time (0), row (1) or column (2).
    rotary_axes: tuple[Literal[0, 1, 2], ...] = ()


class ImagePooling(Record):
    """An image's one vector: its class token, or with `attention` what a learned query reads, as in SigLIP.

    That goes through any `norm`, and any `dense` layer with tanh. A `projection` makes an embedding of it. A
    classifier of so many `labels` reads it, and `with_mean` the mean of the patches too.
    """

    attention: bool = False
    norm: bool = False
    dense: bool = False
    projection: Width | None = None
    labels: Width | None = None
    with_mean: bool = False


class Projector(Record):
    """From a tower's states to a language model's embeddings.

    Squares of `merge` patches are put end to end after any `norm`, or with `averages`, averaged before it.
    Linear layers of these `sizes` follow, with the `activation` between them.
    """

    sizes: Annotated[tuple[Width, ...], Field(min_length=1)]
    merge: Side = 1
    averages: bool = False
    norm: NormSpec | None = None
    activation: Activation = "gelu"
    bias: bool = False
    keeps_class_token: bool = False


class VisionSpec(Record):
    """A vision transformer, with a norm before each part, and a table of `table_side` squared positions.

    It takes square images of `image_size`. With `resizes_table` it takes any, and the table is resized to
    their patches: by torch's bicubic rule, or linearly with the corners kept.
    """

    family: str
    hidden_size: Width
    image_size: Side
    patch_size: Side
    resizes_table: Literal["cubic", "linear"] | None = None
    class_token: bool = False
    patch_bias: bool = True
    norm: NormSpec
    embedding_norm: bool = False
    final_norm: bool = True
    # Each part's result is multiplied by a learned vector.
    layer_scale: bool = False
    # Half of each head's pairs turn by the patch's row, and half by its column.
    rotary_theta: Positive | None = None
    mlp: MLPSpec
    layers: Annotated[tuple[AttentionSpec, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    head: ImagePooling | Projector | None = None

    @property
    def table_side(self) -> int:
        return self.image_size // self.patch_size

    @property
    def merge(self) -> int:
        return self.head.merge if isinstance(self.head, Projector) else 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.table_side or (self.table_side % self.merge and not self.resizes_table):
            raise ValueError(f"{self.image_size} pixels make no whole squares of {self.merge} patches")
        return self
