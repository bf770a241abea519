"""Tells the owner of a diffusers folder how to export it, since it is taken only as an ONNX file."""

from pathlib import Path

from graphbuilder.checkpoint.documents import read_document
from graphbuilder.util.errors import SourceError

_PIPELINE_INDEX = "model_index.json"
# One step of the pipeline shows what its denoiser takes, whatever its family.
_EXPORT = """\
import diffusers, torch

pipeline = diffusers.DiffusionPipeline.from_pretrained({source!r})
denoiser, calls = getattr(pipeline, "transformer", None) or pipeline.unet, []
denoiser.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
pipeline("a cat", num_inference_steps=2, output_type="latent")  # give it your own height and width
args, kwargs = calls[0]
torch.onnx.export(denoiser, args, "denoiser.onnx", kwargs=kwargs, dynamo=True, opset_version=23)
"""


def refuse_diffusers(folder: Path, name: str) -> None:
    """Raises if the folder, which the user calls `name`, holds a pipeline of diffusers or a part of one."""
    config = folder / "config.json"
    is_part = config.is_file() and {"_diffusers_version", "model_type"} & read_document(config).keys() == {
        "_diffusers_version"
    }
    if is_part or (not config.exists() and (folder / _PIPELINE_INDEX).is_file()):
        in_pipeline = Path(name) == folder and (folder.parent / _PIPELINE_INDEX).is_file()
        source = str(folder.parent) if is_part and in_pipeline else name
        raise SourceError(
            f"{name} is from diffusers. Export its pipeline's denoiser as below, and build denoiser.onnx:\n\n"
            + _EXPORT.format(source=source)
        )
