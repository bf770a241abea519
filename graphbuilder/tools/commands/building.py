"""The commands that take a source, `build` and `plan`, which share most of their flags."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import graphbuilder as gb
from graphbuilder.tools.commands import flags
from graphbuilder.util.errors import OptionError


def build(
    context: typer.Context,
    source: flags.Source,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    runtime: flags.Runtime = None,
    target: flags.Target = None,
    opset: flags.Opset = None,
    shapes: flags.Shapes = None,
    dtype: flags.DType = None,
    quantize: flags.Quantize = None,
    cache: flags.Cache = None,
    cache_dtype: flags.CacheDType = None,
    calibrate: flags.Calibrate = False,
    calibration_text: flags.CalibrationText = None,
    max_length: flags.MaxLength = None,
    tp: flags.TensorRanks = 1,
    pp: flags.Stages = "1",
    ulysses: flags.UlyssesRanks = 1,
    ring: flags.RingRanks = 1,
    patch: flags.PatchRanks = 1,
    weights: Annotated[
        str | None, Option(metavar="FILE|CHECKPOINT", help="The weights of a lone attention layer.")
    ] = None,
    prefix: Annotated[str | None, Option(metavar="NAME", help="That layer's name within --weights.")] = None,
    revision: flags.Revision = None,
    subfolder: flags.Subfolder = None,
    adapter: flags.Adapter = None,
    task: Annotated[
        str | None, Option(metavar="generate|embed", help="What a decoder is for. Default: as its files say.")
    ] = None,
    inputs_embeds: Annotated[
        bool, Option("--inputs-embeds", help="Let a decoder take embeddings in place of tokens.")
    ] = False,
    hidden_states: Annotated[
        bool, Option("--hidden-states", help="Let a decoder give its hidden states too.")
    ] = False,
    prune_lm_head: Annotated[
        bool, Option("--prune-lm-head", help="With --runtime, give only the logits of each row's last token.")
    ] = False,
    text_only: flags.TextOnly = False,
    force: Annotated[bool, Option("--force", help="Build into a folder that is not empty.")] = False,
) -> None:
    """Compile a model or an attention layer into a build folder."""
    from graphbuilder.tools.output.display import show_build

    show_build(gb.build(**context.params), source)


def plan(
    context: typer.Context,
    source: flags.Source,
    runtime: flags.Runtime = None,
    target: flags.Target = None,
    opset: flags.Opset = None,
    shapes: flags.Shapes = None,
    dtype: flags.DType = None,
    quantize: flags.Quantize = None,
    cache: flags.Cache = None,
    cache_dtype: flags.CacheDType = None,
    calibrate: flags.Calibrate = False,
    calibration_text: flags.CalibrationText = None,
    max_length: flags.MaxLength = None,
    tp: flags.TensorRanks = 1,
    pp: flags.Stages = "1",
    ulysses: flags.UlyssesRanks = 1,
    ring: flags.RingRanks = 1,
    patch: flags.PatchRanks = 1,
    revision: flags.Revision = None,
    subfolder: flags.Subfolder = None,
    adapter: flags.Adapter = None,
    text_only: flags.TextOnly = False,
    batch: Annotated[int, Option(min=1, help="Sequences in the cache at once.")] = 1,
    tokens: Annotated[
        int | None, Option("--context", min=1, help="Tokens in each. Default: the longest.")
    ] = None,
    devices: Annotated[int | None, Option(min=1, help="List the meshes of so many ranks that fit.")] = None,
    device_memory: Annotated[
        float | None, Option(min=0, metavar="GB", help="The memory of each device.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Show each rank's weights, cache and traffic from the config alone, or find the meshes that fit."""
    from graphbuilder.models import is_onnx_file
    from graphbuilder.tools.commands import planning
    from graphbuilder.tools.output import display

    if (devices is None) != (device_memory is None):
        raise OptionError("--devices and --device-memory go together")
    own = ("source", "batch", "tokens", "devices", "device_memory", "as_json")
    given = {name: value for name, value in context.params.items() if name not in own}
    if is_onnx_file(source):
        if devices or tokens or batch > 1:
            raise OptionError(
                "--devices, --context and --batch weigh a KV cache, so they are not for an ONNX file"
            )
        facts = planning.plan_onnx_file(source, given)
    elif devices and device_memory is not None:
        facts = planning.Plan(source, given, batch, tokens).meshes(devices, device_memory * 1e9)
    else:
        facts = planning.Plan(source, given, batch, tokens).ranks()
    print(json.dumps(facts, indent=2)) if as_json else display.show_plan(facts)
