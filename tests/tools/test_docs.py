"""The manual's code runs as it stands, its links lead somewhere, and every public name has a docstring."""

import inspect
import re
import subprocess
import sys

import pytest

import graphbuilder as gb
from tests.support import ROOT
from tests.support.commands import in_process

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(
    r'^(<!-- not run: [^\n]+ -->\n)?```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE
)


def blocks(page):
    """Each block that is to run: its language, any file that it is, and its code."""
    found = _BLOCK.findall(page.read_text())
    return [block for is_left_out, *block in found if not is_left_out and block[0] != "text"]


def marks(page):
    downloads = any(re.search(r"[\w-]+/(SmolLM2|t5-|all-)", code) for *_, code in blocks(page))
    return [pytest.mark.download, *[pytest.mark.full] * (page.name != "README.md")] if downloads else []


@pytest.mark.slow
@pytest.mark.parametrize("page", [pytest.param(p, id=p.name, marks=marks(p)) for p in PAGES if blocks(p)])
def test_the_code_in_the_docs_runs(page, tmp_path):
    """Files and `graphbuilder` commands come in their order, and then the page's Python as one program."""
    python, file = "", None
    for language, title, code in blocks(page):
        if title or language == "toml":
            (file := tmp_path / (title or "layer.toml")).write_text(code)
        elif language == "diff":
            old, new = (
                "".join(line[1:] for line in code.splitlines(True) if line[0] == sign) for sign in "-+"
            )
            assert old in file.read_text()
            file.write_text(file.read_text().replace(old, new))
        elif language == "python":
            python += code
        for line in (
            line for line in code.splitlines() if language == "sh" and line.startswith("graphbuilder ")
        ):
            command, _, fault = line.partition("  # First divergence")
            done = subprocess.run(
                f"'{sys.executable}' -m {command}", shell=True, cwd=tmp_path, capture_output=True, text=True
            )
            assert done.returncode == bool(fault) and fault in done.stdout, done.stdout + done.stderr
    subprocess.run([sys.executable, "-c", python], cwd=tmp_path, check=True)


def test_links_in_the_docs_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links and [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_every_command_has_its_section():
    commands = re.findall(r"^  ([a-z]+)  ", in_process("--help").stdout, re.MULTILINE)
    headings = " ".join(re.findall(r"^## (.*)", (ROOT / "docs/cli.md").read_text(), re.MULTILINE))
    assert len(commands) > 8 and set(commands) <= set(headings.split())


def test_every_public_name_has_a_docstring():
    found = [getattr(package, name) for package in (gb, gb.ops, gb.layers) for name in package.__all__]
    assert [each.__name__ for each in found if not vars(each).get("__doc__", inspect.getdoc(each))] == []
