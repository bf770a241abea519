"""Reads manifests of format 3, in which an encoder-decoder's encoder was a second build, in a subfolder."""

import hashlib
import json
from pathlib import Path
from typing import Any

from graphbuilder.core.signature import MAIN_GRAPH, Role, Wire
from graphbuilder.folder.manifest import MANIFEST, nested

_ENCODER = "encoder"


def upgraded_manifest(old: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The same manifest in format 4."""
    new = old | {"source": {key: value for key, value in dict(old["source"]).items() if key != "part"}}
    if (listed := old["files"].get(f"{_ENCODER}/{MANIFEST}")) is None:
        return new
    content = (folder / _ENCODER / MANIFEST).read_bytes()
    if hashlib.sha256(content).hexdigest() != listed["sha256"]:
        raise ValueError(f"{folder / _ENCODER} is not the encoder that this build was made with")
    encoder = nested(json.loads(content))["graphs"][MAIN_GRAPH]
    for rank in encoder["ranks"]:
        rank |= {key: f"{_ENCODER}/{rank[key]}" for key in ("graph", "data") if rank[key]}
    wire = Wire(graph=_ENCODER, output=Role.HIDDEN_STATES, to_graph=MAIN_GRAPH, to_input=Role.CONTEXT)
    return new | {"graphs": {_ENCODER: encoder, **old["graphs"]}, "wires": [wire]}
