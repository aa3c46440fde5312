"""The on-disk cache of compiled kernels."""

import os
import re
import subprocess
import sys

import pytest

from stoker.pipeline.jit import kernel_cache


@pytest.fixture
def run(tmp_path):
    """Runs a kernel whose helper is in another file. Gives its result, and whether it had to be compiled."""
    package = tmp_path / "package"
    package.mkdir()
    (package / "top.py").write_text(
        "from stoker.pipeline.jit.kernels import kernel\nfrom .helper import step\n@kernel\ndef top(): return step()"
    )

    def run(value, cache=tmp_path / "cache"):
        helper = f"from stoker.pipeline.jit.kernels import inline\n@inline\ndef step(): return {value}"
        (package / "helper.py").write_text(helper)
        command = [sys.executable, "-B", "-c", "from package.top import top; print(top())"]
        environment = {**os.environ, "STOKER_CACHE_DIR": str(cache)}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
        return int(done.stdout), "Stoker is compiling" in done.stderr

    return run


def test_a_kernel_is_compiled_again_only_if_a_helper_changed_or_its_entry_is_damaged(run, tmp_path):
    assert [run(1), run(1), run(2)] == [(1, True), (1, False), (2, True)]
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-100])
    assert [run(2), run(2)] == [(2, True), (2, False)]


def test_without_a_writable_folder_there_is_no_cache(run, tmp_path):
    assert run(3, cache=tmp_path / "package" / "top.py" / "below-a-file") == (3, True)


def test_a_read_only_install_falls_back_to_the_users_cache(tmp_path, monkeypatch):
    from stoker.pipeline.jit.kernels import kernel

    (tmp_path / "install").write_text("a file, so that no folder can be made in it")
    monkeypatch.setattr(kernel_cache, "__file__", str(tmp_path / "install" / "kernel_cache.py"))
    monkeypatch.delenv("STOKER_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    assert kernel(lambda: 7)() == 7
    assert len(list((tmp_path / "user" / "stoker").iterdir())) == 1


@pytest.fixture
def script(tmp_path):
    """Runs a script in a new process, with a cache of its own. Gives its output, and what it compiled."""

    def run(source, **files):
        for name, text in files.items():
            (tmp_path / "package").mkdir(exist_ok=True)
            (tmp_path / "package" / f"{name}.py").write_text(IMPORTS + text)
        log = "import logging; logging.basicConfig(); logging.getLogger('stoker').setLevel('DEBUG')\n"
        environment = {**os.environ, "STOKER_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-B", "-c", log + source]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip(), re.findall(r"Compiling (\w+)", done.stderr)

    return run


IMPORTS = "from stoker.pipeline.jit.kernels import inline, kernel, routine\n"
TOP = """
from . import constants
@routine
def other(): return 10
@routine
def step(): return constants.VALUE
@kernel
def top(): return step() + other()
"""
CALL = "from package.top import top; print(top())"


def test_a_changed_constant_in_an_imported_module_compiles_only_what_uses_it(script):
    assert script(CALL, top=TOP, constants="VALUE = 1") == ("11", ["top", "step", "other"])
    assert script(CALL, top="# A comment.\n" + TOP, constants="UNUSED = VALUE = 1") == ("11", [])
    assert script(CALL, constants="VALUE = 2") == ("12", ["top", "step"])


def test_a_file_that_is_edited_after_its_import_leaves_no_stale_entry(script):
    edit = "import package.top, pathlib; pathlib.Path('package/constants.py').write_text('VALUE = 2'); "
    assert script(edit + CALL, top=TOP, constants="VALUE = 1")[0] == "11"
    assert script(CALL)[0] == "12"


def test_closures_of_one_name_from_different_processes_keep_their_own_code(script):
    make = """
def make(n):
    @routine
    def step(x): return x + n
    return kernel(lambda x: step(x))
"""
    start = "from package.top import make, kernel; a, b = make(1), make(2); "
    assert [script(start + f"print({name}(0))", top=make)[0] for name in "ab"] == ["1", "2"]
    assert script(start + "print(a(0), b(0), kernel(lambda x: (a(x), b(x)))(0))")[0] == "1 2 (1, 2)"


def test_code_that_holds_an_address_is_not_stored(script):
    top = """
import numpy as np
STRIDED = np.arange(10)[::2]
@routine
def step(n): return STRIDED[n]
@kernel
def top(): return step(2)
"""
    assert [script(CALL, top=top), script(CALL)] == [("4", ["top", "step"])] * 2


def test_without_one_of_numbas_internals_kernels_run_uncached_with_a_warning(script, tmp_path):
    source = f"""
import numba.core.codegen, pytest
del numba.core.codegen.JITCodeLibrary
with pytest.warns(RuntimeWarning, match="JITCodeLibrary.*pip install"):
    {CALL}
"""
    assert script(source, top=TOP, constants="VALUE = 1")[0] == "11"
    assert not (tmp_path / "cache").exists()


def test_a_cache_that_is_too_large_loses_the_entries_that_were_used_longest_ago(script, tmp_path):
    (tmp_path / "cache").mkdir()
    old, recent, foreign = (tmp_path / "cache" / name for name in (*(f"{n}-{32 * 'a'}.kernel" for n in "ab"), "notes"))
    for path, last_use in ((old, 1), (recent, 2), (foreign, 0)):
        path.write_bytes(bytes(600_000))
        os.utime(path, (last_use, 0))
    limit = "from stoker.pipeline.jit import kernel_cache; kernel_cache._MOST_BYTES = 10**6; "
    script(limit + CALL, top=TOP, constants="VALUE = 1")
    assert [path.exists() for path in (old, recent, foreign)] == [False, True, True]
