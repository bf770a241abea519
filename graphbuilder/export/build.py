"""Builds every rank's graph from a source, and streams them to a folder."""

import hashlib
import shutil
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
from graphbuilder.core.source import Origin, Source
from graphbuilder.core.specs import AttentionSpec, BlockSpec, DecoderSpec
from graphbuilder.core.storage import DataFile
from graphbuilder.core.weights import Weight, Weights
from graphbuilder.export.genai import GENAI_CONFIG, genai_config
from graphbuilder.export.graphs import Block, attention_graph, block_graph, decoder_graph


def build(
    source: str | PathLike[str] | AttentionSpec | Block,
    output: str | PathLike[str],
    *,
    target: str = "cpu",
    dtype: str | None = None,
    quantize: str | None = None,
    cache: str = "static",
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
    options = Options(
        target=target,
        quantize=quantize,
        cache=cache,
        max_length=max_length,
        tp=tp,
        ulysses=ulysses,
        ring=ring,
        patch=patch,
        **({} if dtype is None else {"dtype": dtype}),
        **_pipeline(pp),
    )
    with replacing(Path(output), force=force) as staging:
        if isinstance(source, Block):
            if weights is not None or prefix is not None:
                raise OptionError("a Block brings its own weights, so it takes no `weights` or `prefix`")
            opened = _open_block(source, options.max_length)
        else:
            opened = models.open_source(source, weights=weights, prefix=prefix, max_length=options.max_length)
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
        options.target, dtype=options.dtype, quantize=options.quantize, mesh=options.mesh(rank)
    ) as graph:
        emit(graph, options, source.spec, source.weights)
    return graph


def _write(folder: Path, source: Source, options: Options, graphs: list[Graph]) -> None:
    source.weights.check_all_taken()
    names = ["model.onnx"] if len(graphs) == 1 else [f"rank{rank}.onnx" for rank in range(len(graphs))]
    # Ranks that differ only in their tokens hold the same weights, and share one data file.
    sharers: dict[int, list[int]] = defaultdict(list)
    for rank, graph in enumerate(graphs):
        sharers[graph.mesh.index("pp", "tp")].append(rank)
    sizes = [sum(stored.size for stored in graph.stored.values()) for graph in graphs]

    files: dict[str, FileEntry] = {}
    ranks: dict[int, RankEntry] = {}
    with progress("Writing weights", sum(sizes[group[0]] for group in sharers.values())) as advance:
        for group in sharers.values():
            with DataFile(folder / f"{names[group[0]]}.data", advance) as data:
                for rank in group:
                    graphs[rank].write(folder / names[rank], data)
            if data.entry:
                files[data.path.name] = data.entry
            for rank in group:
                ranks[rank] = RankEntry(
                    graph=names[rank],
                    data=data.path.name if data.entry else None,
                    weight_bytes=sizes[rank],
                    caches=graphs[rank].caches,
                    lowerings=graphs[rank].lowerings,
                )

    for name, path in source.text_files.items():
        shutil.copyfile(path, folder / name)
    spec = source.spec
    if isinstance(spec, DecoderSpec) and (options.cache, options.target, options.ranks) == (
        "growing",
        "cpu",
        1,
    ):
        (folder / GENAI_CONFIG).write_text(genai_config(spec, ranks[0], source.stop_tokens))
    for path in sorted(folder.iterdir()):
        if path.name not in files:
            content = path.read_bytes()
            files[path.name] = FileEntry(size=len(content), sha256=hashlib.sha256(content).hexdigest())
    kind = {DecoderSpec: "decoder", AttentionSpec: "attention", BlockSpec: "block"}[type(spec)]
    manifest = Manifest(
        source=source.origin,
        options=options,
        stop_tokens=source.stop_tokens,
        ranks=[ranks[rank] for rank in range(len(graphs))],
        files=files,
        **{kind: spec},
    )
    (folder / MANIFEST).write_text(manifest.to_json(), encoding="utf-8")
