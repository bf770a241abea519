"""Brings the README, the changelog and the examples into the MkDocs site, and lists the public names."""

import re
from importlib import import_module
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
_OUTSIDE = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}
_LINK_TO_CODE = re.compile(r"\]\(\.\./([\w/]+\.(?:py|c|html|toml))\)")


def on_files(files: Files, config: Any) -> Files:
    """Adds the top level's pages, and a page for each source file that the docs link to."""
    for name, page in _OUTSIDE.items():
        files.append(File.generated(config, page, content=(ROOT / name).read_text().replace("](docs/", "](")))
    for name in {name for page in ROOT.glob("docs/*.md") for name in _LINK_TO_CODE.findall(page.read_text())}:
        code = f"# {name}\n\n````{Path(name).suffix[1:]}\n{(ROOT / name).read_text()}````\n"
        files.append(File.generated(config, f"code/{name}.md", content=code))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Points links at those pages, and turns a package's entry into one for each of its public names."""
    markdown = _LINK_TO_CODE.sub(r"](code/\1.md)", markdown).replace("](../C", "](C")
    return re.sub(r"^::: (\S+)$", lambda match: _entries(match[1]), markdown, flags=re.MULTILINE)


def _entries(package: str) -> str:
    module = import_module(package)
    found = (getattr(module, name) for name in module.__all__)
    return "\n\n".join(f"::: {each.__module__}.{each.__name__}" for each in found if callable(each))
