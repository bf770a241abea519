"""Builds every rank's graph from a source, and streams them to a folder."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path

from graphbuilder import models
from graphbuilder.core.errors import OptionError
from graphbuilder.core.folder import replacing
from graphbuilder.core.graph import Graph
from graphbuilder.core.manifest import MANIFEST, FileEntry, Manifest, ModelSpec, RankEntry
from graphbuilder.core.options import Options
from graphbuilder.core.progress import progress
from graphbuilder.core.runtimes import ECOSYSTEM_AXES
from graphbuilder.core.saving import with_bodies, write_model
from graphbuilder.core.source import Origin, Source
from graphbuilder.core.specs import AttentionSpec, BlockSpec, DecoderSpec
from graphbuilder.core.storage import DataFile
from graphbuilder.core.target import Feature, lowest_onnxruntime
from graphbuilder.core.weights import Weight, Weights
from graphbuilder.export import transformers_js
from graphbuilder.export.genai import GENAI_CONFIG, genai_config
from graphbuilder.export.graphs import Block, attention_graph, block_graph, decoder_graph


def build(
    source: str | PathLike[str] | AttentionSpec | Block,
    output: str | PathLike[str],
    *,
    runtime: str | None = None,
    target: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    cache: str | None = None,
    max_length: int | None = None,
    tp: int = 1,
    pp: int | str | Sequence[int] = 1,
    ulysses: int = 1,
    ring: int = 1,
    patch: int = 1,
    weights: str | PathLike[str] | None = None,
    prefix: str | None = None,
    force: bool = False,
) -> Path:
    """Writes a build folder and returns its path. The keywords are the flags of `graphbuilder build`."""
    # Their defaults depend on the other options.
    chosen = {"target": target, "dtype": dtype, "cache": cache}
    options = Options(
        runtime=runtime,
        quantize=quantize,
        max_length=max_length,
        tp=tp,
        ulysses=ulysses,
        ring=ring,
        patch=patch,
        **{name: value for name, value in chosen.items() if value is not None},
        **_pipeline(pp),
    )
    with replacing(Path(output), force=force) as staging:
        if isinstance(source, Block):
            if weights is not None or prefix is not None:
                raise OptionError("a Block brings its own weights, so it takes no `weights` or `prefix`")
            opened = _open_block(source, options.max_length)
        else:
            opened = models.open_source(source, weights=weights, prefix=prefix, max_length=options.max_length)
        if options.runtime_generates and not isinstance(opened.spec, DecoderSpec):
            raise OptionError(
                f"{runtime} runs only language models; for a layer, use --runtime onnxruntime-X.Y"
            )
        emit = _emitter(opened.spec, source)
        _write(
            staging, opened, options, [_rank_graph(emit, opened, options, r) for r in range(options.ranks)]
        )
    return Path(output)


def _pipeline(pp: int | str | Sequence[int]) -> dict[str, object]:
    if isinstance(pp, str):
        try:
            counts = [int(count) for count in pp.split(",")]
        except ValueError:
            raise OptionError(f"--pp takes a count, or layers per stage such as 14,14, not {pp!r}") from None
        pp = counts if len(counts) > 1 else counts[0]
    return {"pp": len(pp), "stage_layers": tuple(pp)} if isinstance(pp, Sequence) else {"pp": pp}


def _open_block(block: Block, max_length: int | None) -> Source:
    spec = BlockSpec(
        hidden_size=block.hidden_size,
        context_size=block.context_size,
        causal=block.causal,
        max_length=max_length or block.max_length,
    )
    weights = Weights({name: Weight.from_array(name, array) for name, array in block.weights.items()})
    return Source(
        spec, weights, Origin(kind="python", location=getattr(block.forward, "__name__", "forward"))
    )


def _emitter(spec: ModelSpec, source: object) -> Callable[..., None]:
    if isinstance(source, Block):
        return partial(block_graph, forward=source.forward)
    return decoder_graph if isinstance(spec, DecoderSpec) else attention_graph


def _rank_graph(emit: Callable[..., None], source: Source, options: Options, rank: int) -> Graph:
    with Graph(
        options.graph_target, dtype=options.dtype, quantize=options.quantize, mesh=options.mesh(rank)
    ) as graph:
        emit(graph, options, source.spec, source.weights)
    return graph


def _file_names(options: Options, rank: int) -> tuple[str, str]:
    """Of a rank's graph, and of its weights."""
    if options.runtime == "transformers.js":
        return transformers_js.file_names(options)
    graph = "model.onnx" if options.ranks == 1 else f"rank{rank}.onnx"
    return graph, f"{graph}.data"


def _write(folder: Path, source: Source, options: Options, graphs: list[Graph]) -> None:
    source.weights.check_all_taken()
    spec, names = source.spec, [_file_names(options, rank) for rank in range(len(graphs))]
    (folder / names[0][0]).parent.mkdir(exist_ok=True)
    # Made first, since a tokenizer that does not suit the runtime should be refused before the long part.
    side_files = {name: path.read_bytes() for name, path in source.text_files.items()}
    if options.runtime == "transformers.js":
        assert isinstance(spec, DecoderSpec)
        side_files |= transformers_js.side_files(spec, options, source.stop_tokens, side_files)
    # Ranks that differ only in their tokens hold the same weights, and share one data file.
    sharers: dict[int, list[int]] = defaultdict(list)
    for rank, graph in enumerate(graphs):
        sharers[graph.mesh.index("pp", "tp")].append(rank)
    sizes = [sum(stored.size for stored in graph.stored.values()) for graph in graphs]

    files: dict[str, FileEntry] = {}
    ranks: dict[int, RankEntry] = {}
    with progress("Writing weights", sum(sizes[group[0]] for group in sharers.values())) as advance:
        for group in sharers.values():
            data_name = names[group[0]][1]
            with DataFile(folder / data_name, advance) as data:
                for rank in group:
                    write_model(
                        graphs[rank],
                        folder / names[rank][0],
                        data,
                        ECOSYSTEM_AXES if options.runtime else None,
                    )
            if data.entry:
                files[data_name] = data.entry
            for rank in group:
                ranks[rank] = RankEntry(
                    graph=names[rank][0],
                    data=data_name if data.entry else None,
                    weight_bytes=sizes[rank],
                    caches=graphs[rank].caches,
                    lowerings=graphs[rank].lowerings,
                )

    suits_genai = (options.cache, options.target, options.ranks, options.runtime) == (
        "growing",
        "cpu",
        1,
        None,
    )
    if isinstance(spec, DecoderSpec) and (suits_genai or options.runtime == "genai"):
        side_files[GENAI_CONFIG] = genai_config(spec, options, ranks[0], source.stop_tokens)
    for name, content in side_files.items():
        (folder / name).write_bytes(content)
    for name in sorted([*side_files, *(graph for graph, _ in names)]):
        content = (folder / name).read_bytes()
        files[name] = FileEntry(size=len(content), sha256=hashlib.sha256(content).hexdigest())
    features = {feature for graph in graphs for feature in graph.features}
    has_group_query = any(node.op_type == "GroupQueryAttention" for node in with_bodies(graphs[0].nodes))
    kind = {DecoderSpec: "decoder", AttentionSpec: "attention", BlockSpec: "block"}[type(spec)]
    manifest = Manifest(
        source=source.origin,
        options=options,
        lowest_onnxruntime=str(lowest_onnxruntime(features)),
        batched_chunks=not has_group_query or Feature.GQA_QUERY_LENGTHS in features,
        stop_tokens=source.stop_tokens,
        ranks=[ranks[rank] for rank in range(len(graphs))],
        files=files,
        **{kind: spec},
    )
    (folder / MANIFEST).write_text(manifest.to_json(), encoding="utf-8")
