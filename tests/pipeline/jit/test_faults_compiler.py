"""Forks while another thread compiles or imports, and CPUs whose features LLVM does not report."""

import os
import subprocess
import sys

import pytest

FORKING = """
import os, signal, sys, threading, time
import numba, numba.extending
from stoker import Loader

def fork_and(work):
    if (child := os.fork()) == 0:
        signal.alarm(int(sys.argv[2]))  # It ends a child that hangs.
        os._exit(0 if work() else 1)
    assert os.waitpid(child, 0)[1] == 0

def gets_each_sample(loader):
    return [n for (batch,) in loader for n in batch.flatten().tolist()] == list(range(100))

has_started = threading.Event()
"""
HANG_SECONDS = os.environ.get("STOKER_TEST_HANG_SECONDS", "300")
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")


def run(script, *arguments, **options):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@needs_fork
def test_a_child_that_is_forked_while_another_thread_compiles_can_load(numbers):
    script = """
def slow(): pass

@numba.extending.overload(slow)
def type_slowly():
    has_started.set()
    time.sleep(0.3)
    return lambda: 1

threading.Thread(target=numba.njit(lambda: slow())).start()
has_started.wait()
fork_and(lambda: gets_each_sample(Loader(sys.argv[1], 10)))
assert gets_each_sample(Loader(sys.argv[1], 10))
"""
    run(FORKING + script, numbers, HANG_SECONDS)


@needs_fork
def test_a_child_that_is_forked_while_another_thread_imports_can_import_the_same(numbers, tmp_path):
    """As Pillow's plugins are, by the thread that meets the first PNG."""
    module = "import __main__, time\n__main__.has_started.set()\ntime.sleep(0.3)\nis_complete = True"
    (tmp_path / "plugin.py").write_text(module)
    script = """
Loader(sys.argv[1], 10)
threading.Thread(target=__import__, args=["plugin"]).start()
has_started.wait()
fork_and(lambda: __import__("plugin").is_complete)
"""
    run(FORKING + script, numbers, HANG_SECONDS, cwd=tmp_path)


@pytest.mark.parametrize(("cpu", "has_crc"), [("apple-m1", True), ("apple-m4", True), ("generic", False)])
def test_apple_silicon_gets_its_crc_instruction_though_llvm_reports_no_features(cpu, has_crc):
    script = """
import sys, llvmlite.binding as llvm, numba

def report_nothing():
    raise RuntimeError("failed to get host cpu features.")

llvm.get_process_triple = lambda: "arm64-apple-darwin23.0.0"
llvm.get_host_cpu_name, llvm.get_host_cpu_features = lambda: sys.argv[1], report_nothing
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
from stoker.pipeline.simd import target
print(target.HAS_CRC_INSTRUCTION)
if target.HAS_CRC_INSTRUCTION:
    module = llvm.parse_assembly('''
        declare i32 @llvm.aarch64.crc32x(i32, i64)
        define i32 @f(i32 %a, i64 %b) { %c = call i32 @llvm.aarch64.crc32x(i32 %a, i64 %b)  ret i32 %c }''')
    name = sys.argv[1] if llvm.llvm_version_info >= (19,) else "apple-m1"
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(name)
    assert "crc32x" in machine.emit_assembly(module)
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_CPU")}
    assert run(script, cpu, env=environment).strip() == str(has_crc)
