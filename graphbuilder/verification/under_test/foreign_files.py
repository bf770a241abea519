"""The layouts and side files of other tools' exports."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from graphbuilder.checkpoint.documents import read_document
from graphbuilder.util.errors import FolderError, SourceError

_USUAL_GRAPHS = (
    "model.onnx",
    "decoder_model_merged.onnx",
    "onnx/model.onnx",
    "onnx/decoder_model_merged.onnx",
)


def find_graph(folder: Path) -> Path | None:
    """The folder's main graph, or None if it holds no graph at all."""
    stated = genai_model(folder).get("decoder", {}).get("filename")
    found = sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])
    for name in (stated, *_USUAL_GRAPHS):
        if name and folder / name in found:
            return folder / name
    if len(found) > 1:
        raise FolderError(f"{folder} holds {len(found)} graphs, so name one, such as {found[0]}")
    return found[0] if found else None


def side_folder(graph: Path) -> Path:
    """The folder with a graph's tokenizer and configs."""
    return graph.absolute().parent.parent if graph.absolute().parent.name == "onnx" else graph.parent


def genai_model(folder: Path) -> dict[str, Any]:
    model = _document(folder / "genai_config.json").get("model")
    return model if isinstance(model, dict) and isinstance(model.get("decoder"), dict) else {}


def stated_stop_tokens(folder: Path) -> dict[str, list[int]]:
    """The stop tokens, by the file that a runtime would take them from."""
    documents = {
        "genai_config.json": genai_model(folder),
        "generation_config.json": _document(folder / "generation_config.json"),
    }
    stated = {
        name: document["eos_token_id"]
        for name, document in documents.items()
        if document.get("eos_token_id") is not None
    }
    return {name: tokens if isinstance(tokens, list) else [tokens] for name, tokens in stated.items()}


def _document(path: Path) -> dict[str, Any]:
    with suppress(SourceError):
        return read_document(path)
    return {}
