"""The on-disk cache of compiled kernels."""

import os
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
