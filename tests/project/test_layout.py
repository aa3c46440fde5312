"""The shape of the source: the direction of its imports, the size of its folders, and its names."""

import ast
import graphlib
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
#: Each folder with its subfolders. Both lists run from the lowest to the highest, and imports may only lead down.
LAYERS = {
    "dataset_format": ["common", "files", "read", "remote", "compose", "access", "write"],
    "pipeline": ["simd", "jit", "interop", "imaging", "transforms", "planning"],
    "fields": ["array", "tiles", "jpeg", "image", "mask", "box", "keypoint", "video"],
    "loader": ["order", "workers", "rows", "engine", "report"],
    "tools": ["sources", "inspection", "write"],
    "api": ["compose", "ffcv_compat"],
}
SOURCES = sorted(source.relative_to(ROOT) for layer in LAYERS for source in (ROOT / layer).rglob("*.py"))


def nodes_of(source, kind):
    return [node for node in ast.walk(ast.parse((ROOT / source).read_text())) if isinstance(node, kind)]


def file_of(module):
    parts = module.split(".")[1:]
    path = Path(*parts) if parts and parts[0] in LAYERS else Path("api", *parts)
    return next((file for file in (path / "__init__.py", Path(f"{path}.py")) if (ROOT / file).is_file()), None)


def imported_by(source):
    """The files that a file imports, also inside functions and for annotations."""
    package = ".".join(["stoker", *source.parent.parts[source.parts[0] == "api" :]])
    for node in nodes_of(source, ast.ImportFrom):
        if node.level:
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (file_of(f"{module}.{alias.name}") or file_of(module) for alias in node.names)


IMPORTS = {source: set(imported_by(source)) for source in SOURCES}


def test_imports_lead_only_to_lower_folders():
    for source, targets in IMPORTS.items():
        for target in targets:
            (layer, folder, *_), (target_layer, target_folder, *_) = source.parts, target.parts
            assert list(LAYERS).index(target_layer) <= list(LAYERS).index(layer), f"{source} imports {target}"
            if layer == target_layer and len(source.parts) > 2 and len(target.parts) > 2:
                assert LAYERS[layer].index(target_folder) <= LAYERS[layer].index(folder), f"{source} imports {target}"


def test_no_files_import_each_other_in_a_circle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())  # It raises an error that lists the circle.
    assert sorted(order) == SOURCES


def test_the_source_imports_itself_by_relative_name_only():
    for source in SOURCES:
        names = [alias.name for node in nodes_of(source, ast.Import) for alias in node.names]
        names += [node.module for node in nodes_of(source, ast.ImportFrom) if not node.level]
        assert not {name.split(".")[0] for name in names} & {"stoker", *LAYERS}, source


@pytest.mark.parametrize("top", [*LAYERS, "tests", "benchmarks", "examples"])
def test_no_folder_holds_over_25_python_files(top):
    counts = Counter(source.parent for source in (ROOT / top).rglob("*.py"))
    assert {folder: count for folder, count in counts.items() if count > 25} == {}


def test_no_two_classes_share_a_name():
    """FFCV's names are left out, since its classes are meant to have the names of those that they stand in for."""
    own = [source for source in SOURCES if source.parent.name != "ffcv_compat"]
    counts = Counter(node.name for source in own for node in nodes_of(source, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_llvm_ir_is_written_in_the_simd_package_only():
    writers = [source for source in SOURCES if "from llvmlite import ir" in (ROOT / source).read_text()]
    assert {source.parent.name for source in writers} == {"simd"}


def test_numbas_internals_are_imported_in_the_jit_and_simd_packages_only():
    users = [source for source in SOURCES if "numba.core" in (ROOT / source).read_text()]
    assert {source.parent.name for source in users} <= {"jit", "simd"}
