"""The wheel, the public names, and what importing them costs."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import stoker

ROOT = Path(__file__).parents[2]
LAYERS = ["dataset_format", "pipeline", "fields", "loader", "tools"]


def installed_path(source):
    parts = source.relative_to(ROOT).parts
    return "/".join(["stoker", *parts[parts[0] == "api" :]])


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
