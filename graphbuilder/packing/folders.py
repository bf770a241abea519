"""Writes a packed folder: its graphs, its library, its side files and its manifest."""

import logging
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path

from graphbuilder.core.source import Origin, read_text_files
from graphbuilder.export.runtimes.genai import GENAI_CONFIG, with_library
from graphbuilder.folder.access import open_build, replacing, unchanged
from graphbuilder.folder.manifest import MANIFEST, FileEntry, Listing, Manifest, Packing
from graphbuilder.folder.protos import data_files, read_model
from graphbuilder.folder.reading import check_file
from graphbuilder.kernels.compiler import INSTALL_ZIGLANG, Compiler
from graphbuilder.kernels.isa import Platform, host_platform_name, platform_named
from graphbuilder.kernels.sources import identifier, library_units, sources_id
from graphbuilder.kernels.swap.collectives import PackedRank
from graphbuilder.packing.graphs import GraphPacker
from graphbuilder.util.errors import DeviceError, FolderError, OptionError, writing
from graphbuilder.verification.opening import locate_graph
from graphbuilder.verification.packed import PACKED_GRAPH, try_beside_source
from graphbuilder.verification.under_test.base import CannotRunError
from graphbuilder.verification.under_test.foreign_files import genai_model, side_folder


def pack(
    source: str | PathLike[str],
    output: str | PathLike[str],
    *,
    platform: str | None = None,
    force: bool = False,
) -> Path:
    """Packs a build or an .onnx file, and returns the folder.

    The keywords are the flags of `graphbuilder pack`.
    """
    target, found = platform_named(platform or host_platform_name()), locate_graph(Path(source))
    folder = Path(output).absolute()
    if (compiler := Compiler.ziglang(target)) is None:
        raise DeviceError(f"pack compiles its library with ziglang, which {INSTALL_ZIGLANG} brings")
    if folder.resolve() == (found if found.is_dir() else found.parent).resolve():
        raise FolderError(f"packing into {output} would replace its source; choose another folder")
    with replacing(folder, force=force) as staging:
        if found.is_file():
            _pack_file(found, staging, compiler)
        else:
            with unchanged(found, manifest := open_build(found)):
                _pack_build(found, manifest, staging, compiler)
        _try_out(found, staging, target)
    return Path(output)


def _pack_build(build: Path, manifest: Manifest, folder: Path, compiler: Compiler) -> None:
    if manifest.packed:
        raise FolderError(f"{build} is packed already")
    if manifest.options.target == "cuda" or manifest.options.dtype == "bf16":
        raise OptionError("a packed folder runs on the CPU, so build with --target cpu")
    for name, listed in manifest.files.items():
        check_file(build, name, listed)
    ranks = {
        entry.graph: PackedRank(rank, len(graph.ranks))
        for graph in manifest.graphs.values()
        for rank, entry in enumerate(graph.ranks)
    }
    # Graphs that share a data file still do.
    sharers: dict[str, dict[str, tuple[Path, PackedRank | None]]] = defaultdict(dict)
    for name in (name for name in manifest.files if name.endswith(".onnx")):
        data = next(iter(data_files(read_model(build / name))), f"{posixpath.basename(name)}.data")
        sharers[posixpath.join(posixpath.dirname(name), data)][name] = build / name, ranks.get(name)
    written = {*sharers, *(name for graphs in sharers.values() for name in graphs)}
    side_files = read_text_files(
        build, (name for name in manifest.files.keys() - written if not name.endswith(MANIFEST))
    )
    files = _write_contents(folder, compiler, identifier(sources_id(), manifest.files), sharers, side_files)

    packing = Packing(platform=compiler.platform.name, library=compiler.platform.library)
    for rank, entry in enumerate(manifest.main.ranks):
        if f"rank{rank}/{GENAI_CONFIG}" in files:
            files |= _link_into(folder / f"rank{rank}", [entry.graph, entry.data, packing.library], files)
    data_of = {name: data for data, graphs in sharers.items() for name in graphs if data in files}
    entries = {
        name: graph.replace(ranks=[entry.replace(data=data_of.get(entry.graph)) for entry in graph.ranks])
        for name, graph in manifest.graphs.items()
    }
    _write_manifest(folder, manifest.replace(packed=packing, files=files, graphs=entries))


def _pack_file(path: Path, folder: Path, compiler: Compiler) -> None:
    """Packs anyone's graph. The tokenizer beside it comes along, and so does a genai config that names it."""
    beside = side_folder(path)
    side_files = read_text_files(beside)
    if genai_model(beside).get("decoder", {}).get("filename") == path.name == PACKED_GRAPH:
        side_files |= read_text_files(beside, [GENAI_CONFIG])
    sharers = {f"{PACKED_GRAPH}.data": {PACKED_GRAPH: (path, None)}}
    files = _write_contents(
        folder, compiler, identifier(sources_id(), FileEntry.of(path)), sharers, side_files
    )
    packing = Packing(platform=compiler.platform.name, library=compiler.platform.library)
    _write_manifest(
        folder,
        Listing(source=Origin(kind="onnx", location=str(path.absolute())), packed=packing, files=files),
    )


def _write_contents(
    folder: Path,
    compiler: Compiler,
    library_id: int,
    sharers: Mapping[str, Mapping[str, tuple[Path, PackedRank | None]]],
    side_files: Mapping[str, bytes],
) -> dict[str, FileEntry]:
    """Writes all but the manifest, and lists it. `sharers` has the graphs of each data file."""
    packer, library = GraphPacker(folder, library_id), compiler.platform.library
    for data_name, graphs in sharers.items():
        packer.write(graphs, data_name)
    units = library_units(compiler.platform.instruction_sets, library_id, [*packer.mods.values()])
    compiler.make_library(units, folder / library, "Compiling the library")
    for name, content in side_files.items():
        if posixpath.basename(name) == GENAI_CONFIG:
            content = with_library(content, library)
        with writing(folder / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    return packer.files | {name: FileEntry.of(folder / name) for name in (library, *sorted(side_files))}


def _link_into(
    subfolder: Path, names: Iterable[str | None], files: Mapping[str, FileEntry]
) -> dict[str, FileEntry]:
    """Gives a subfolder hard links to its parent's files, since genai opens nothing outside its folder."""
    linked = files.keys() & set(names)
    with writing(subfolder):
        for name in linked:
            (subfolder / name).hardlink_to(subfolder.parent / name)
    return {f"{subfolder.name}/{name}": files[name] for name in sorted(linked)}


def _write_manifest(folder: Path, manifest: Listing) -> None:
    with writing(folder):
        (folder / MANIFEST).write_text(manifest.to_json(), encoding="utf-8")


def _try_out(source: Path, folder: Path, target: Platform) -> None:
    try:
        if target.name != host_platform_name():
            raise CannotRunError(f"this machine is not {target.name}")
        try_beside_source(folder, source)
    except CannotRunError as reason:
        logging.getLogger("graphbuilder").warning(
            "note: the packed folder has not been run, since %s", reason
        )
