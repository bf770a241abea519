"""Writes graphs with our nodes in them, and their packed weights."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from graphbuilder.core.graphs import stored_bytes
from graphbuilder.folder.manifest import FileEntry
from graphbuilder.folder.protos import all_tensors, external_place, read_model
from graphbuilder.kernels.packing import Matrix, pack
from graphbuilder.kernels.sources import ModSource, identifier
from graphbuilder.kernels.swap import swap_nodes
from graphbuilder.kernels.swap.collectives import PackedRank
from graphbuilder.kernels.swap.editing import Swap, refuse_packed
from graphbuilder.tracing.data_file import DataFile, Stored
from graphbuilder.util.cores import on_all_cores
from graphbuilder.util.errors import writing
from graphbuilder.util.progress import progress

# A larger tensor moves out of its graph, so that it is mapped too.
_MOST_INLINE_BYTES = 1 << 16
_COPIED_AT_ONCE = 1 << 24


class GraphPacker:
    """Packs graphs into `folder`, for the library of this id. It collects their mods and their files."""

    def __init__(self, folder: Path, library: int) -> None:
        self._folder, self._library = folder, library
        self.mods: dict[int, ModSource] = {}
        self.files: dict[str, FileEntry] = {}

    def write(self, graphs: Mapping[str, tuple[Path, PackedRank | None]], data_name: str) -> None:
        """Writes each graph under its name, with the weights of all in one file."""
        with writing(self._folder):
            (self._folder / data_name).parent.mkdir(parents=True, exist_ok=True)
        with DataFile(self._folder / data_name) as data:
            written: dict[str, ir.ExternalTensor] = {}
            for name, (source, rank) in graphs.items():
                model = self._packed(source, rank, data, written)
                with writing(self._folder / name):
                    (self._folder / name).write_bytes(model.SerializeToString())
                self.files[name] = FileEntry.of(self._folder / name)
        if data.size:
            self.files[data_name] = FileEntry(size=data.size, sha256=data.sha256)

    def _packed(
        self, source: Path, rank: PackedRank | None, data: DataFile, written: dict[str, ir.ExternalTensor]
    ) -> onnx.ModelProto:
        refuse_packed(original := read_model(source), source.parent)
        swap = swap_nodes(Swap(original, source.parent, self._library, self._adopt_mod), rank)
        model = swap.to_proto()
        written |= _write_matrices({k: v for k, v in swap.matrices.items() if k not in written}, data)
        for tensor in all_tensors(model):
            if tensor.name in written:
                tensor.dims[:] = written[tensor.name].shape.numpy()
                _point_to(tensor, written[tensor.name])
            elif place := external_place(tensor):
                numbers = stored_bytes(ir.serde.deserialize_tensor(tensor, source.parent))
                _point_to(tensor, _write(data, str(place), numbers))
            elif len(tensor.raw_data) > _MOST_INLINE_BYTES:
                name = str(identifier(source, tensor.name, data.size))
                _point_to(tensor, _write(data, name, np.frombuffer(tensor.raw_data, np.uint8)))
        return model

    def _adopt_mod(self, mod: ModSource) -> bool:
        self.mods[mod.id] = mod
        return True


def _write_matrices(matrices: Mapping[str, Matrix], data: DataFile) -> dict[str, ir.ExternalTensor]:
    places, packed = {}, on_all_cores(partial(pack, matrix) for matrix in matrices.values())
    with progress("Packing weights", len(matrices)) as advance:
        for name, numbers in zip(matrices, packed, strict=True):
            places[name] = _write(data, name, numbers)
            advance(1)
    return places


def _write(data: DataFile, name: str, numbers: NDArray[np.uint8]) -> ir.ExternalTensor:
    chunks = partial(np.array_split, numbers, numbers.size // _COPIED_AT_ONCE + 1)
    return data.place(Stored(name, ir.DataType.UINT8, numbers.shape, chunks))


def _point_to(tensor: onnx.TensorProto, place: ir.ExternalTensor) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key in ("location", "offset", "length"):
        tensor.external_data.add(key=key, value=str(getattr(place, key)))
