"""The shape of the project: its layers, its wheel and what importing it costs."""

import ast
import shutil
import subprocess
import sys
import zipfile
from importlib.util import resolve_name
from pathlib import Path

import pytest

import stoker

ROOT = Path(__file__).parents[2]
LAYERS = ["dataset_format", "pipeline", "fields", "loader", "tools"]


def installed_path(source):
    parts = source.relative_to(ROOT).parts
    return "/".join(["stoker", *parts[parts[0] == "api" :]])


def imports_of(source):
    return [node for node in ast.walk(ast.parse(source.read_text())) if isinstance(node, ast.Import | ast.ImportFrom)]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_folder_imports_only_those_above_it_and_by_relative_name(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    for source in (ROOT / layer).rglob("*.py"):
        package = installed_path(source).rpartition("/")[0].replace("/", ".")
        for node in imports_of(source):
            if getattr(node, "level", 0):
                target = resolve_name("." * node.level + (node.module or ""), package)
                assert target.partition(".")[2].split(".")[0] in allowed, f"{source} imports {target}"
            else:
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                assert not {name.split(".")[0] for name in names} & {"stoker", *LAYERS}, source


def test_llvm_ir_is_written_in_the_simd_package_only():
    sources = [source for layer in LAYERS for source in (ROOT / layer).rglob("*.py")]
    assert {source.parent.name for source in sources if "from llvmlite import ir" in source.read_text()} == {"simd"}


def test_the_wheel_holds_every_module(tmp_path):
    for folder in ["api", *LAYERS]:
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    expected = {installed_path(source) for folder in ["api", *LAYERS] for source in (ROOT / folder).rglob("*.py")}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == {
        *expected,
        "stoker/py.typed",
    }


def test_every_public_name_loads_and_is_offered_for_completion():
    assert set(stoker.__all__) <= set(dir(stoker))
    assert [getattr(stoker, name).__name__ for name in stoker.__all__] == stoker.__all__


def test_the_commands_and_the_fields_import_neither_torch_nor_numba():
    script = """
import sys, stoker.fields, stoker.tools.dump_dataset, stoker.tools.write_dataset
from stoker import Dataset, DatasetWriter
print(sorted({"torch", "numba", "ffcv"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
