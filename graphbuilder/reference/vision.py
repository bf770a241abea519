"""The reference of an image encoder or a tower."""

from dataclasses import dataclass, replace

import numpy as np

from graphbuilder.core.signature import IMAGE_EMBEDDING, IMAGE_FEATURES, POOLED, Role
from graphbuilder.core.weights import Weights
from graphbuilder.reference.dense import activate, linear, mlp, norm
from graphbuilder.reference.interface import EXACT, Array, ReferenceInput
from graphbuilder.reference.stack import Stack
from graphbuilder.specs.images import ImagePooling, Projector, VisionSpec

_UNRECORDED = replace(EXACT, records_steps=False)


@dataclass(frozen=True)
class VisionReference:
    """A vision transformer, as a function of its inputs by name."""

    spec: VisionSpec
    weights: Weights

    def __call__(self, pixel_values: Array) -> dict[str, Array]:
        results = list(map(self._encode, pixel_values))
        return {name: np.array([each[name] for each in results]) for name in results[0]}

    def _encode(self, image: Array) -> dict[str, Array]:
        spec, size = self.spec, self.spec.patch_size
        rows, columns = (side // (size * spec.merge) * spec.merge for side in image.shape[1:])
        places = np.array(list(np.ndindex(rows, columns)))
        patches = np.array([image[:, y : y + size, x : x + size].ravel() for y, x in places * size])
        x = self._linear("patch_embedding", patches, spec.hidden_size, spec.patch_bias)
        table = self._take("embed_positions.weight", spec.table_side**2 + spec.class_token, spec.hidden_size)
        square = table[spec.class_token :].reshape(spec.table_side, spec.table_side, -1)
        down, across = (self._resampling(count) for count in (rows, columns))
        x += np.einsum("ya,xb,abc->yxc", down, across, square, optimize=True).reshape(x.shape)
        x = np.vstack([self._take("class_token", spec.hidden_size) + table[0], x]) if spec.class_token else x
        x = self._through_layers(self._norm("embedding_norm", x) if spec.embedding_norm else x, places)
        if isinstance(spec.head, Projector):
            return {IMAGE_FEATURES: self._project(spec.head, x, rows, columns)}
        return {Role.HIDDEN_STATES.value: x, **(self._pool(spec.head, x) if spec.head else {})}

    def _resampling(self, count: int) -> Array:
        """The matrix [count, table_side] that resizes one axis of the table of positions."""
        side, matrix = self.spec.table_side, np.zeros((count, self.spec.table_side))
        for index in range(count):
            if self.spec.resizes_table == "cubic":
                centre = (index + 0.5) * side / count - 0.5
                for tap in range(int(np.floor(centre)) - 1, int(np.floor(centre)) + 3):
                    # Keys' kernel, with torch's coefficient.
                    a, d = -0.75, abs(tap - centre)
                    weight = np.polyval([a + 2, -a - 3, 0, 1] if d <= 1 else [a, -5 * a, 8 * a, -4 * a], d)
                    matrix[index, np.clip(tap, 0, side - 1)] += weight
            else:
                matrix[index] = (1 - abs(np.arange(side) - index * (side - 1) / max(count - 1, 1))).clip(0)
        return matrix

    def _through_layers(self, x: Array, places: Array) -> Array:
        spec, angles = self.spec, None
        if spec.rotary_theta:
            quarter = spec.layers[0].head_dim // 4
            angles = np.kron(places, 1 / spec.rotary_theta ** np.linspace(0, 1, quarter, endpoint=False))
        stack = Stack([ReferenceInput(x, angles=angles)], _UNRECORDED)
        for index, layer in enumerate(spec.layers):
            scope = f"layers.{index}."
            scales = [
                self._take(f"{scope}layer_scale{n}", spec.hidden_size) if spec.layer_scale else 1
                for n in "12"
            ]
            weights = self.weights.scope(f"{scope}self_attn")
            x = x + scales[0] * stack.attend(layer, weights, self._norm(f"{scope}input_layernorm", x), index)
            normed = self._norm(f"{scope}post_attention_layernorm", x)
            x = x + scales[1] * mlp(spec.mlp, self.weights.scope(f"{scope}mlp"), normed, EXACT)
        return self._norm("norm", x) if spec.final_norm else x

    def _project(self, projector: Projector, x: Array, rows: int, columns: int) -> Array:
        def normed(x: Array) -> Array:
            return (
                norm(projector.norm, self.weights.scope("projector.norm"), x, EXACT) if projector.norm else x
            )

        if not projector.keeps_class_token:
            grid, size = x[-rows * columns :].reshape(rows, columns, -1), projector.merge
            corners = np.array(list(np.ndindex(rows // size, columns // size))) * size
            squares = np.array([grid[row : row + size, column : column + size] for row, column in corners])
            x = (
                normed(squares.mean(axis=(1, 2)))
                if projector.averages
                else normed(squares).reshape(len(squares), -1)
            )
        for index, size in enumerate(projector.sizes):
            x = self._linear(
                f"projector.{index}", activate(projector.activation, x) if index else x, size, projector.bias
            )
        return x

    def _pool(self, pooling: ImagePooling, states: Array) -> dict[str, Array]:
        x = self._read_by_probe(states) if pooling.attention else states[:1]
        x = self._norm("norm", x) if pooling.norm else x
        results = {POOLED: np.tanh(self._linear("pooler", x, x.shape[1], True)) if pooling.dense else x}
        if pooling.projection:
            results[IMAGE_EMBEDDING] = self._linear("projection", x, pooling.projection, False)
        if pooling.labels:
            x = np.append(x, states[1:].mean(axis=0))[None] if pooling.with_mean else x
            results[Role.LOGITS.value] = self._linear("classifier", x, pooling.labels, True)
        return {name: y[0] for name, y in results.items()}

    def _read_by_probe(self, states: Array) -> Array:
        spec, probe = self.spec, self._take("head.probe", self.spec.hidden_size)[None]
        layer, stack = (
            spec.layers[0].replace(context_size=spec.hidden_size),
            Stack([ReferenceInput(probe, context=states)], _UNRECORDED),
        )
        x = stack.attend_to_context(layer, self.weights.scope("head"), probe, 0)
        return np.asarray(
            x + mlp(spec.mlp, self.weights.scope("head.mlp"), self._norm("head.layernorm", x), EXACT)
        )

    def _take(self, name: str, *shape: int) -> Array:
        return self.weights.take(name, shape).numpy().astype(np.float64)

    def _linear(self, name: str, x: Array, size: int, bias: bool) -> Array:
        return linear(self.weights.scope(name), x, size, EXACT, bias=bias)

    def _norm(self, name: str, x: Array) -> Array:
        return norm(self.spec.norm, self.weights.scope(name), x, EXACT)
