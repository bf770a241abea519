"""The forward function of the built-in image encoders and towers."""

from graphbuilder import ops
from graphbuilder.core.dims import Dim, product
from graphbuilder.core.signature import IMAGE_EMBEDDING, IMAGE_FEATURES, POOLED, Role
from graphbuilder.core.weights import Purpose, Weights
from graphbuilder.layers.decoder import MakeAttention
from graphbuilder.layers.dense import MLP, Linear, Norm
from graphbuilder.layers.stages import pipeline
from graphbuilder.layers.tokens import Tokens
from graphbuilder.ops.arithmetic import ACTIVATIONS
from graphbuilder.ops.images import resized
from graphbuilder.ops.rope import for_tokens
from graphbuilder.ops.shapes import size_on_device
from graphbuilder.specs.images import MAX_RESIZED_SIDE, ImagePooling, Projector, VisionSpec
from graphbuilder.specs.layers import AttentionSpec, RotarySpec
from graphbuilder.tracing.graph import current_graph
from graphbuilder.tracing.tensor import Tensor


class VisionTransformer:
    """Every rank has all of `pixels` [batch, 3, height, width].

    Pixels past the last whole token are unread.
    """

    def __init__(self, spec: VisionSpec, attention: MakeAttention, weights: Weights, pixels: Tensor) -> None:
        self._spec, self._attention, self._weights, self._pixels = spec, attention, weights, pixels
        graph, self._batch = current_graph(), pixels.shape[0]
        # How many squares of merged patches there are down and across.
        self._squares: list[Dim] = [
            side // (spec.patch_size * spec.merge)
            if isinstance(side, int)
            else graph.define(name, ops.size(side).divide_towards_zero(spec.patch_size * spec.merge))
            for name, side in zip(("rows", "columns"), pixels.shape[2:], strict=True)
        ]
        self._grid = [product([count, spec.merge]) for count in self._squares]
        self._patches = count = product(self._grid)
        if spec.class_token:
            count = count + 1 if isinstance(count, int) else graph.define("tokens", ops.size(count) + 1)
        self._tokens = Tokens(self._batch, count)
        self._tokens.rotary = self._axial_rotary if spec.rotary_theta else None

    def outputs(self) -> dict[str, Tensor]:
        spec, tokens = self._spec, self._tokens
        own = pipeline(
            tokens.positions(),
            tokens,
            self._layer,
            layers=len(spec.layers),
            hidden_size=spec.hidden_size,
            embed=self._embed,
            head=lambda x: self._norm("norm", x) if spec.final_norm else x,
        )
        states = tokens.join(own)
        if isinstance(spec.head, Projector):
            results = {IMAGE_FEATURES: self._project(spec.head, states)}
        else:
            results = {
                Role.HIDDEN_STATES.value: states,
                **(self._pool(spec.head, states) if spec.head else {}),
            }
        return {name: ops.cast(y, "float32") for name, y in results.items()}

    def _embed(self, _: Tensor) -> Tensor:
        spec, (rows, columns), size, seq = self._spec, self._grid, self._spec.patch_size, self._tokens.seq
        x = ops.narrow(ops.narrow(self._pixels, 2, 0, product([rows, size])), 3, 0, product([columns, size]))
        x = ops.transpose(x.reshape(self._batch, 3, rows, size, columns, size), (0, 2, 4, 1, 3, 5))
        x = ops.cast(x.reshape(self._batch, self._patches, -1), current_graph().dtype)
        x = self._linear("patch_embedding", x, spec.hidden_size, spec.patch_bias, "convolution")
        shape = spec.table_side**2 + spec.class_token, spec.hidden_size
        table = ops.parameter(self._weights.take("embed_positions.weight", shape, "positions"), x.dtype)
        x = x + self._on_the_grid(table[int(spec.class_token) :])
        if spec.class_token:
            first = self._vector("class_token", x) + table[:1]
            x = ops.pad(x, 1, seq, before=1) + ops.pad(first, 0, seq)
        x = self._tokens.split(x)
        return self._norm("embedding_norm", x) if spec.embedding_norm else x

    def _on_the_grid(self, table: Tensor) -> Tensor:
        """The table of positions, with a row for each of this image's patches."""
        if not (mode := self._spec.resizes_table):
            return table
        square = ops.cast(table.mT, "float32").reshape(1, -1, *[self._spec.table_side] * 2)
        return ops.cast(resized(square, self._grid, mode).reshape(-1, self._patches).mT, table.dtype)

    def _axial_rotary(self, layer: AttentionSpec) -> ops.RotaryTable:
        places, width = self._tokens.positions(), size_on_device(self._grid[1])
        rotary = RotarySpec(theta=self._spec.rotary_theta)
        table = ops.rotary_table(layer.head_dim // 2, rotary, MAX_RESIZED_SIDE // self._spec.patch_size)
        row = places.divide_towards_zero(width)
        down, across = (for_tokens(table, x) for x in (row, places - row * width))
        return ops.RotaryTable(ops.concat([down.cos, across.cos]), ops.concat([down.sin, across.sin]))

    def _layer(self, index: int, x: Tensor) -> Tensor:
        spec, scope = self._spec, f"layers.{index}."
        attention = self._attention(spec.layers[index], self._weights.scope(f"{scope}self_attn"))
        y = attention(self._norm(f"{scope}input_layernorm", x), self._tokens)
        x = x + (y * self._vector(f"{scope}layer_scale1", y) if spec.layer_scale else y)
        y = MLP(spec.mlp, self._weights.scope(f"{scope}mlp"))(
            self._norm(f"{scope}post_attention_layernorm", x)
        )
        return x + (y * self._vector(f"{scope}layer_scale2", y) if spec.layer_scale else y)

    def _project(self, projector: Projector, x: Tensor) -> Tensor:
        spec, (rows, columns), merge = self._spec, self._squares, projector.merge
        norm = projector.norm and Norm(
            projector.norm, self._weights.scope("projector.norm"), spec.hidden_size
        )
        if not projector.keeps_class_token:
            x = ops.narrow(x, 1, int(spec.class_token), self._patches)
            x = norm(x) if norm and not projector.averages else x
            x = ops.transpose(x.reshape(self._batch, rows, merge, columns, -1), (0, 1, 3, 2, 4))
            x = x.reshape(self._batch, product(self._squares), merge**2, spec.hidden_size)
            x = x.mean(2) if projector.averages else x.reshape(*x.shape[:2], -1)
            x = norm(x) if norm and projector.averages else x
        for index, size in enumerate(projector.sizes):
            x = self._linear(
                f"projector.{index}",
                ACTIVATIONS[projector.activation](x) if index else x,
                size,
                projector.bias,
            )
        return x

    def _pool(self, pooling: ImagePooling, states: Tensor) -> dict[str, Tensor]:
        x = self._read_by_probe(states) if pooling.attention else ops.narrow(states, 1, 0, 1)
        x = self._norm("norm", x) if pooling.norm else x
        results = {
            POOLED: ops.tanh(self._linear("pooler", x, int(x.shape[2]), True, "classifier"))
            if pooling.dense
            else x
        }
        if pooling.projection:
            results[IMAGE_EMBEDDING] = self._linear("projection", x, pooling.projection, False, "classifier")
        if pooling.labels:
            means = [ops.reduce_mean(ops.narrow(states, 1, 1, self._patches), 1)] if pooling.with_mean else []
            results[Role.LOGITS.value] = self._linear(
                "classifier", ops.concat([x, *means]), pooling.labels, True, "classifier"
            )
        return {name: y.reshape(self._batch, -1) for name, y in results.items()}

    def _read_by_probe(self, states: Tensor) -> Tensor:
        spec, hidden = self._spec, self._spec.hidden_size
        probe = ops.expand(self._vector("head.probe", states).reshape(1, 1, -1), (self._batch, 1, hidden))
        q, k, v = (
            ops.split_heads(self._linear(f"head.{name}_proj", x, hidden, True), spec.layers[0].heads)
            for name, x in zip("qkv", (probe, states, states), strict=True)
        )
        x = self._linear("head.o_proj", ops.merge_heads(ops.attention(q, k, v)), hidden, True)
        return x + MLP(spec.mlp, self._weights.scope("head.mlp"))(self._norm("head.layernorm", x))

    def _linear(self, name: str, x: Tensor, size: int, bias: bool, purpose: Purpose = "projection") -> Tensor:
        return Linear(self._weights.scope(name), int(x.shape[2]), size, bias=bias, purpose=purpose)(x)

    def _vector(self, name: str, like: Tensor) -> Tensor:
        return ops.parameter(self._weights.take(name, (self._spec.hidden_size,)), like.dtype)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return Norm(self._spec.norm, self._weights.scope(name), self._spec.hidden_size)(x)
