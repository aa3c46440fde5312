"""The code in the README and the docs runs, and their links lead somewhere."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import encode, picture

from stoker.tools.write_dataset import main as write_dataset

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    """The page's Python blocks, on the lines that they have in the page."""
    lines, inside = [], False
    for line in page.read_text().splitlines():
        lines.append(line if inside and not line.startswith("```") else "")
        inside = line == "```python" if line.startswith("```") else inside
    return "\n".join(lines)


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    root = tmp_path_factory.mktemp("docs")
    for number in range(64):
        (folder := root / "photos" / f"class{number % 4}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").write_bytes(encode(picture(100 + 2 * number, 230 - number, number)))
    assert write_dataset([str(root / "photos"), str(root / "train.stoker"), "--workers", "1"]) == 0
    shutil.copy(root / "train.stoker", root / "val.stoker")
    return root


def as_case(page):
    """Each page takes a process and compiles kernels, so only the README is among the quick tests."""
    return pytest.param(page, id=page.name, marks=[] if page == PAGES[0] else pytest.mark.integration)


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if code_of(page).strip()])
def test_the_pages_code_runs(page, workshop, tmp_path):
    folder = shutil.copytree(workshop, tmp_path / "work")
    (folder / "page.py").write_text(code_of(page))
    environment = {**os.environ, "PYTHONWARNINGS": "error::UserWarning:__main__"}
    done = subprocess.run([sys.executable, "page.py"], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def anchors_of(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    targets = [target for target in re.findall(r"\]\(([^)#]+)", prose) if "://" not in target]
    assert [target for target in targets if not (page.parent / target).exists()] == []
    links = re.findall(r"\]\(([^):#]*)#([^)]+)", prose)
    assert [(file, name) for file, name in links if name not in anchors_of(page.parent / (file or page.name))] == []


def test_the_reference_is_that_of_the_docstrings():
    script = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    assert script["PAGE"].read_text() == script["reference"](), "run: python docs/make_reference.py"
