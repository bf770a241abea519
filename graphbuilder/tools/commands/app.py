"""The commands and their flags. Each imports what it needs when it runs, so that `--help` is quick."""

import json
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import graphbuilder as gb
from graphbuilder.tools.commands import building, flags
from graphbuilder.tools.mpi import launcher
from graphbuilder.util.errors import OptionError

# The flags that the commands carry out themselves.
_NOT_KEYWORDS = ("how", "hosts", "as_json", "html")
app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"graphbuilder {gb.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Builds attention and whole models as ONNX graphs, and shards, runs and verifies them."""


app.command()(building.build)
app.command()(building.plan)


@app.command()
def pack(
    source: flags.FolderOrFile,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    platform: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="linux-x86_64, linux-aarch64, macos-arm64 or windows-x86_64. Default: this one.",
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Pack into a folder that is not empty.")] = False,
) -> None:
    """Write a folder that runs on our kernels in any onnxruntime host, without Python."""
    from graphbuilder.tools.output.display import show_packed

    show_packed(gb.pack(source, output, platform=platform, force=force))


@app.command()
def run(
    context: typer.Context,
    folder: flags.Folder,
    prompt: Annotated[list[str] | None, Option(metavar="TEXT", help="Repeat it for a batch.")] = None,
    prompt_file: Annotated[Path | None, Option(metavar="FILE", help="Read the prompt from a file.")] = None,
    query: Annotated[
        str | None, Option(metavar="TEXT", help="Score each prompt against this, with a cross-encoder.")
    ] = None,
    audio: Annotated[Path | None, Option(metavar="FILE", help="Transcribe this, with Whisper.")] = None,
    image: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A picture to ask about, embed or classify. Repeatable."),
    ] = None,
    language: Annotated[str | None, Option(metavar="CODE", help="Of --audio. Default: detected.")] = None,
    source: Annotated[Path | None, Option("--input", metavar="IN.npz", help="Tensors to feed.")] = None,
    output: Annotated[Path | None, Option(metavar="OUT.npz", help="Where their results go.")] = None,
    all_positions: Annotated[
        bool, Option("--all-positions", help="Logits for every token of --input.")
    ] = False,
    max_new_tokens: flags.NewTokens = None,
    chat: Annotated[bool, Option(help="Wrap the prompt in the model's chat template.")] = True,
    system: flags.System = None,
    enable_thinking: flags.Thinking = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    seed: flags.Seed = None,
    repetition_penalty: flags.Repetition = None,
    stop: flags.Stop = None,
    stop_tokens: Annotated[
        list[int] | None,
        Option("--stop-token", metavar="ID", help="Stop at this token, not at the model's own."),
    ] = None,
    lookup: Annotated[
        bool | None,
        Option(
            "--lookup/--no-lookup",
            help="Draft ahead from earlier text. Default: where that leaves the text the same.",
        ),
    ] = None,
    token_input: flags.TokenInput = None,
    device: flags.Device = "cpu",
    threads: flags.Threads = None,
    kernels: flags.Kernels = flags.KernelChoice.AUTO,
    how: flags.How = None,
    hosts: flags.Hosts = None,
    timeout: flags.Timeout = 60,
) -> None:
    """Generate, embed, rerank or tag text, transcribe audio, or feed tensors from an .npz file."""
    from graphbuilder.tools.commands import running

    prompts = [*(prompt or []), *([running.read_prompt(prompt_file)] if prompt_file else [])]
    if sum(map(bool, (prompts or image, audio, source))) != 1 or (source is None) != (output is None):
        raise OptionError("give either --prompt, or both --input and --output, or --audio, or --image")
    if language and not audio:
        raise OptionError("--language goes with --audio")
    comm = launcher.communicator(how, folder, hosts, timeout)
    speaks, options = launcher.speaks(comm), flags.generation_options(context.params)
    if audio and any(value not in (None, False) for value in options.values()):
        raise OptionError("--audio is decoded greedily, and takes no flag of generation")
    arrays = running.read_arrays(source, output) if source else {}
    with gb.load(
        folder, device=device, threads=threads, kernels=kernels.value, comm=comm, timeout=timeout
    ) as model:
        if audio:
            running.print_pieces([model.transcribe(audio, language=language)], speaks=speaks)
            return
        if model.is_image_encoder and output is None:
            running.print_pictures(model, image or [], prompts, speaks=speaks)
            return
        if image:
            running.print_text(model, running.questions_on(image, prompts), chat, options, speaks=speaks)
            return
        if output is None and (model.is_encoder or query is not None):
            running.print_scores(model, prompts, query, options["token_inputs"], speaks=speaks)
            return
        if output is None:
            running.print_text(model, prompts, chat, options, speaks=speaks)
            return
        results = running.run_arrays(model, arrays, all_positions, options)
    if speaks:
        running.write_arrays(output, results)


@app.command()
def chat(
    context: typer.Context,
    folder: flags.Folder,
    system: flags.System = None,
    enable_thinking: flags.Thinking = None,
    max_new_tokens: flags.NewTokens = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    seed: flags.Seed = None,
    repetition_penalty: flags.Repetition = None,
    stop: flags.Stop = None,
    token_input: flags.TokenInput = None,
    device: flags.Device = "cpu",
    threads: flags.Threads = None,
    kernels: flags.Kernels = flags.KernelChoice.AUTO,
) -> None:
    """Talk with a model in the terminal."""
    from graphbuilder.tools.commands.chat import chat_loop

    options = flags.generation_options(context.params)
    with gb.load(folder, device=device, threads=threads, kernels=kernels.value) as model:
        chat_loop(model.chat(**options))


@app.command()
def serve(
    folder: flags.Folder,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="GRAPHBUILDER_API_KEY", help="Require this bearer token.")
    ] = None,
    max_batch: Annotated[int, Option(min=1, help="Prompts or texts that run at once.")] = 16,
    max_queue: Annotated[int, Option(min=0, help="Requests that may wait. More are refused.")] = 128,
    cache_memory: Annotated[int, Option(min=1, metavar="MB", help="For all KV caches together.")] = 4096,
    device: flags.Device = "cpu",
    threads: flags.Threads = None,
    kernels: flags.Kernels = flags.KernelChoice.AUTO,
    how: flags.How = None,
    hosts: flags.Hosts = None,
    timeout: flags.Timeout = 60,
) -> None:
    """Serve a build over the OpenAI protocol."""
    if not all(map(find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise OptionError('the server needs more packages, which pip install "graphbuilder[serve]" brings')
    from graphbuilder.runtime.execution.executor import Executor
    from graphbuilder.serving import server

    if api_key == "":
        raise OptionError("--api-key is empty")
    comm = launcher.communicator(how, folder, hosts, timeout, drains=True)
    limits = server.Limits(max_batch, max_queue, cache_memory << 20)
    executor = Executor.open(
        folder, device=device, threads=threads, kernels=kernels.value, comm=comm, timeout=timeout
    )
    with closing(executor):
        server.serve(executor, folder.resolve().name, server.Address(host, port, api_key), limits)


@app.command()
def verify(
    context: typer.Context,
    path: flags.FolderOrFile,
    source: Annotated[
        str | None, Option(help="The checkpoint or model.py:NAME to compare with, if not the recorded one.")
    ] = None,
    transformers: Annotated[
        bool, Option("--transformers", help="Also compare with the transformers library.")
    ] = False,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="Measure perplexity, KL and top-1 on all of this text.")
    ] = None,
    max_kl: Annotated[float | None, Option(metavar="X", help="Fail above this mean KL divergence.")] = None,
    against: Annotated[
        Path | None, Option(metavar="DIR|FILE.onnx", help="Also compare with this graph on the text.")
    ] = None,
    inputs: Annotated[
        Path | None,
        Option("--input", metavar="IN.npz", help="Inputs, and any outputs that they should give."),
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Fail if any check is skipped.")] = False,
    trust_library: Annotated[
        bool, Option("--trust-library", help="Run a packed folder's library, which is code.")
    ] = False,
    device: flags.Device = "cpu",
    threads: flags.Threads = None,
    kernels: flags.Kernels = flags.KernelChoice.AUTO,
    how: flags.How = None,
    hosts: flags.Hosts = None,
    timeout: flags.Timeout = 60,
    as_json: flags.Json = False,
    html: flags.Html = None,
) -> None:
    """Check a graph against an independent reference. Exits with 1 if it cannot vouch for it."""
    from graphbuilder.tools.commands import running
    from graphbuilder.tools.output import display, files, page

    if html:
        files.check_output(html)
    comm = launcher.communicator(how, path, hosts, timeout)
    keywords = {name: value for name, value in context.params.items() if name not in _NOT_KEYWORDS}
    keywords["inputs"] = inputs and running.read_arrays(inputs)
    report = gb.verify(**keywords, comm=comm)
    if launcher.speaks(comm):
        if html:
            page.write_page(html, path, report)
        print(report.to_json()) if as_json else display.show_report(report)
    raise launcher.verdict(report.ok)


@app.command()
def inspect(path: flags.FolderOrFile, as_json: flags.Json = False, html: flags.Html = None) -> None:
    """Show a graph's inputs, ops, lowerings, and what each rank holds and sends."""
    from graphbuilder.tools.commands import inspection
    from graphbuilder.tools.output import display, files, page

    if html:
        files.check_output(html)
    facts = inspection.inspect(path)
    if html:
        page.write_page(html, path, None)
    print(json.dumps(facts, indent=2)) if as_json else display.show_inspection(facts)


@app.command()
def bench(
    folder: flags.Folder,
    prompt_tokens: Annotated[int | None, Option(min=1, help="Default 512, or as many as fit.")] = None,
    new_tokens: Annotated[int, Option(min=1, help="Decode steps to time.")] = 32,
    batch: Annotated[int, Option(min=1, help="Sequences to run at once.")] = 1,
    repeats: Annotated[int, Option(min=1, help="Runs to take the median of.")] = 3,
    device: flags.Device = "cpu",
    threads: flags.Threads = None,
    kernels: flags.Kernels = flags.KernelChoice.AUTO,
    how: flags.How = None,
    hosts: flags.Hosts = None,
    timeout: flags.Timeout = 60,
    as_json: flags.Json = False,
) -> None:
    """Measure a build's speed and memory, and where its time goes."""
    from graphbuilder.tools.commands import benchmark
    from graphbuilder.tools.output import display

    comm = launcher.communicator(how, folder, hosts, timeout)
    work = benchmark.Workload(prompt_tokens, new_tokens, batch, repeats)
    figures = benchmark.measure(
        folder, work, device=device, threads=threads, kernels=kernels.value, comm=comm, timeout=timeout
    )
    if launcher.speaks(comm):
        print(json.dumps(figures, indent=2)) if as_json else display.show_benchmark(figures)


@app.command()
def demo(kernels: flags.Kernels = flags.KernelChoice.AUTO) -> None:
    """Build, run and verify a ChatGLM2 attention layer on two ranks, with no download."""
    from graphbuilder.tools.commands.demo import run_demo

    raise launcher.verdict(run_demo(kernels.value))
