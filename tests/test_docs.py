"""The documentation's examples run, and it lists every finding."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE_PATTERN = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FINDING_CODE_PATTERN = r'(?:make_finding\(|\bCheck\(|(?:\bcode|_CODE) ?= ?)\s*"(\w+)"'


def run_shell(script, directory):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    process = subprocess.run(
        ["bash", "-ec", script], cwd=directory, env=os.environ | {"PATH": path}, capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A directory in which the README's first command has run."""
    directory = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "data", directory / "data")
    run_shell(re.search(r"\./run (tabular train .*)", PAGES[0].read_text())[1], directory)
    return directory


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE_PATTERN.search(page.read_text())],
    ids=lambda page: page.name,
)
def test_examples_run(page, checkout, monkeypatch):
    monkeypatch.chdir(checkout)
    namespace = {}
    for language, code in EXAMPLE_PATTERN.findall(page.read_text()):
        if language == "python":
            exec(code, namespace)
        elif not code.startswith("./run"):
            run_shell(code, checkout)


def test_every_finding_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "tabular").rglob("*.py"))
    codes = set(re.findall(FINDING_CODE_PATTERN, source))
    documented = (ROOT / "docs" / "findings.md").read_text()
    assert len(codes) > 45
    assert [code for code in codes if f"`{code}`" not in documented] == []
