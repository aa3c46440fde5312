"""Processes that share the work of compiling through the cache."""

import os
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs file locks")

# Typing `step` runs Python code, which records who compiles which kernel, and can wait, fail or die.
KERNELS = """
import os, pathlib, time
from numba.extending import overload
from stoker.pipeline.jit.kernels import early_routine, kernel

def wait_for(pattern):
    while not list(pathlib.Path().glob(pattern)):
        time.sleep(0.01)

def step(name): pass

@overload(step, prefer_literal=True)
def type_step(name):
    name, role = name.literal_value, os.environ.get("ROLE") if os.getpid() == int(os.environ["MAIN"]) else "assistant"
    pathlib.Path(f"{name} by {role} {os.getpid()}").touch()
    exec(os.environ[role])
    return lambda name: 1

@kernel
def first(): return step("first")

@kernel
def second(): return step("second") + 1

@early_routine
def helper(number: int) -> int: return step("helper") + number

@kernel
def caller(): return step("caller") + helper(1)
"""
MAIN = """
import os
os.environ["MAIN"] = str(os.getpid())
from kernels import {second} as second, first
from stoker.pipeline.jit import kernel_cache, parallel
from stoker.pipeline.jit.kernels import compile_for, compile_together
parallel._SIZE_WORTH_A_PROCESS, parallel.available_cores = 0, lambda: {cores}
kernel_cache._LONGEST_WAIT_SECONDS = {patience}
compile_together(lambda: [compile_for(second), compile_for(first)])
assert len(first.signatures) == len(second.signatures) == 1
print(first(), second())
"""


@pytest.fixture
def start(tmp_path):
    """Starts a process that needs both kernels. `actions` say what it, or an assistant, does while compiling one."""
    (tmp_path / "kernels.py").write_text(KERNELS)
    processes = []

    def start(role, cores=1, patience=600, second="second", **actions):
        environment = {**os.environ, "STOKER_CACHE_DIR": str(tmp_path / "cache"), "ROLE": role, **actions}
        command = [sys.executable, "-B", "-c", MAIN.format(cores=cores, patience=patience, second=second)]
        processes.append(subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def compilers(folder):
    return sorted(path.name.split()[2] for path in folder.glob("* by *"))


def wait_for(folder, pattern):
    while not (found := list(folder.glob(pattern))):
        time.sleep(0.01)
    return found[0]


def test_an_assistant_compiles_one_kernel_while_its_parent_compiles_the_other(start, tmp_path):
    assert start("main", cores=2, main="wait_for('* by assistant *')", assistant="").communicate()[0] == "1 2\n"
    assert compilers(tmp_path) == ["assistant", "main"]


def test_an_early_routine_is_compiled_once_and_beside_its_caller(start, tmp_path):
    actions = {"main": "wait_for('caller by assistant *')", "assistant": "wait_for('helper by main *')"}
    assert start("main", cores=2, second="caller", **actions).communicate()[0] == "1 3\n"
    assert len(list(tmp_path.glob("helper by *"))) == 1


def test_the_parent_compiles_what_a_dead_assistant_left(start, tmp_path):
    process = start("main", cores=2, main="wait_for('* by assistant *')", assistant="os.kill(os.getpid(), 9)")
    assert process.communicate()[0] == "1 2\n"
    assert compilers(tmp_path) == ["assistant", "main", "main"]


def test_an_assistant_ends_when_its_parent_is_killed(start, tmp_path):
    parent = start("main", cores=2, main="wait_for('never')", assistant="wait_for('never')")
    wait_for(tmp_path, "* by assistant *")
    parent.kill()
    # This process would wait for as long as the assistant lived and held its lock.
    assert start("next", patience=10**6, next="").communicate()[0] == "1 2\n"


def test_ranks_compile_each_kernel_once_between_them(start, tmp_path):
    actions = {"a": "wait_for('* by b *')", "b": "wait_for('* by a *')"}
    assert [rank.communicate()[0] for rank in [start(role, **actions) for role in "ab"]] == ["1 2\n"] * 2
    assert compilers(tmp_path) == ["a", "b"]


def test_a_process_that_holds_a_lock_for_too_long_is_passed_over(start, tmp_path):
    start("stuck", stuck="wait_for('never')")
    wait_for(tmp_path, "* by stuck *")
    assert start("next", patience=0.1, next="").communicate()[0] == "1 2\n"
    assert compilers(tmp_path) == ["next", "next", "stuck"]
