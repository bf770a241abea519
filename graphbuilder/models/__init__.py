"""The one place that knows what kinds of model there are. Everything else sees a Definition."""

from graphbuilder.models.custom import with_reference
from graphbuilder.models.definition import Definition
from graphbuilder.models.sources import Source, checkpoint_folder, is_onnx_file, open_source, source_of_build

__all__ = [
    "Definition",
    "Source",
    "checkpoint_folder",
    "is_onnx_file",
    "open_source",
    "source_of_build",
    "with_reference",
]
