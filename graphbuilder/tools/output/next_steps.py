"""What `build` says last: which runtimes can open the result, and what to type."""

import json
import shlex
from pathlib import Path

from graphbuilder.core.signature import Signature
from graphbuilder.core.source import VOCABULARY_FILES
from graphbuilder.core.target import TARGETS
from graphbuilder.export.runtimes.genai import GENAI_CONFIG
from graphbuilder.folder.manifest import Listing, Manifest


def opens_in(manifest: Manifest) -> list[str]:
    """The runtimes, with the one that it was built for first."""
    options, version = manifest.options, f"onnxruntime {manifest.lowest_onnxruntime} or later"
    if manifest.packed:
        return [f"{version}, with its library"]
    if options.ranks > 1:
        return [f"graphbuilder, on {version}", "any host, once it is packed"]
    named = {"transformers.js": ["transformers.js", "onnxruntime-web"], "openvino": ["OpenVINO"]}
    others = ["onnxruntime-genai"] if GENAI_CONFIG in manifest.files else named.get(options.runtime or "", [])
    return [*others, version, "graphbuilder"]


def next_steps(folder: Path, manifest: Manifest, source: str) -> list[str]:
    """The lines about a build that was just made from `source`."""
    options, path = manifest.options, shlex.quote(str(folder))
    gpu = "cuda" if options.dtype == "bf16" else options.target
    # Users of transformers.js need not have our plugin.
    device = f" --device {gpu}" * (TARGETS[gpu].is_gpu and options.runtime != "transformers.js")
    has_tokenizer = not manifest.files.keys().isdisjoint(VOCABULARY_FILES)
    inputs = '--prompt "Hello"' if has_tokenizer else "--input IN.npz --output OUT.npz"
    encoding = manifest.signature.encoding
    if has_tokenizer and encoding and encoding.labels == 1:
        inputs = '--query "A question" --prompt "A text"'
    if manifest.signature.speech:
        inputs = "--audio speech.wav"
    if (images := manifest.signature.images) and images.preprocessing:
        inputs = "--image photo.jpg" + (' --prompt "What is this?"' if has_tokenizer else "")
    lines = [
        f"Opens in: {'; '.join(opens_in(manifest))}",
        f"Right on the providers: {TARGETS[options.target].providers}",
        "Next:",
        f"  graphbuilder verify {path}{device}{_source_flag(manifest, shlex.quote(source))}",
        f"  graphbuilder run {path}{device} {inputs}",
    ]
    if options.target == "cpu" or (options.ranks > 1 and not device):
        lines.append(f"  graphbuilder pack {path} -o {shlex.quote(f'{folder}-packed')}")
    if options.runtime and options.ranks == 1:
        return [*lines, f"  {_opening_code(folder, manifest)}"]
    if options.ranks == 1:
        lines.append("To export for another runtime or an older onnxruntime, build with --runtime.")
    return lines


def steps_after_packing(folder: Path, listing: Listing) -> list[str]:
    assert listing.packed is not None
    whole, ranks = folder.absolute(), listing.options.ranks if isinstance(listing, Manifest) else 1
    lines = [
        f"In a host: options.register_custom_ops_library({json.dumps(str(whole / listing.packed.library))})"
    ]
    for subfolder in (each for each in ("", "rank0/") if each + GENAI_CONFIG in listing.files):
        lines.append(f"In genai: onnxruntime_genai.Model({json.dumps(str(whole / subfolder))})")
    if ranks > 1:
        lines.append(f"Start it with mpiexec -n {ranks}, and let each process open its own rank")
    source = _source_flag(listing, "FILE.py:NAME") if isinstance(listing, Manifest) else ""
    return [*lines, "Next:", f"  graphbuilder verify {shlex.quote(str(folder))} --trust-library{source}"]


def _source_flag(manifest: Manifest, source: str) -> str:
    """What `verify` must be told to find the reference of a model of one's own."""
    return f" --source {source}" if manifest.source.has_reference else ""


def _opening_code(folder: Path, manifest: Manifest) -> str:
    # A JSON string is a string in Python and in JavaScript too.
    whole, graph = (
        json.dumps(str(path.absolute())) for path in (folder, folder / manifest.main.ranks[0].graph)
    )
    match manifest.options.runtime:
        case "genai":
            return f"in Python: onnxruntime_genai.Model({whole})"
        case "transformers.js" if manifest.signature.images:
            return f"in JavaScript: await AutoModelForImageTextToText.from_pretrained({whole})"
        case "transformers.js":
            return f'in JavaScript: await pipeline("{_pipeline_task(manifest.signature)}", {whole})'
        case "openvino":
            return f"in Python: openvino.compile_model({graph})"
    return f"in Python: onnxruntime.InferenceSession({graph})"


def _pipeline_task(signature: Signature) -> str:
    if signature.is_conditioned:
        return "automatic-speech-recognition" if signature.speech else "text2text-generation"
    if signature.encoding is None:
        return "text-generation"
    if signature.encoding.labels is None:
        return "feature-extraction"
    return "token-classification" if signature.encoding.classifier.over == "each" else "text-classification"
