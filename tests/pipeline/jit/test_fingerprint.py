"""What changes a function's fingerprint, and what does not."""

import ctypes
import itertools
import re
import subprocess
import sys
import types
from pathlib import Path

import numba
import pytest

from stoker.pipeline.jit.fingerprint import NoFingerprintError, confirm, fingerprint

HEADER = """
import collections, enum, operator, numba, numpy as np
from numba.extending import overload, register_jitable
from stoker.pipeline.jit.kernels import inline, kernel, routine
from stoker.pipeline.simd.emit import I64, primitive
"""
_file_numbers = itertools.count()


def define(source, **names):
    """Runs the source as a module, each time from another path, and returns its `top`."""
    names["__name__"] = "example"
    exec(compile(HEADER + source, f"file{next(_file_numbers)}.py", "exec"), names)
    return names["top"]


TOP = "\n@kernel\ndef top(x): return X"
CALL = "\n@kernel\ndef top(x): return step(x)"
CHANGES = {
    "literal": ("@kernel\ndef top(x): return x + {}", 1, 2),
    "literal's type": ("@kernel\ndef top(x): return x + {}", 1, 1.0),
    "string that is also the docstring": ("@kernel\ndef top(x):\n '{0}'\n return '{0}'", "a", "b"),
    "global": ("X = {}" + TOP, 1, True),
    "sign of zero": ("X = {}" + TOP, 0.0, -0.0),
    "global of an inner function": ("X = {}\n@kernel\ndef top(x): return (lambda: X)()", 1, 2),
    "global after many names": ("X = {}" + TOP.replace("X", "".join(f"x.a{n}," for n in range(300)) + "X"), 1, 2),
    "array's element": ("X = np.zeros(5000); X[2500] = {}" + TOP, 1, 2),
    "array's shape": ("X = np.zeros({})" + TOP, (2, 3), (3, 2)),
    "scalar's type": ("X = np.{}(1)" + TOP, "int32", "uint32"),
    "dtype's field": ("X = np.dtype([('{}', 'i4')])" + TOP, "a", "b"),
    "dtype's alignment": ("X = np.dtype('u1,i4', align={})" + TOP, True, False),
    "named tuple's fields": ("X = collections.namedtuple('X', '{}')" + TOP, "a b", "b a"),
    "named tuple's default": ("X = collections.namedtuple('X', 'a', defaults=[{}])" + TOP, 1, 2),
    "enum's value": ("X = enum.IntEnum('X', dict(a={})).a" + TOP, 1, 2),
    "library function": ("X = np.{}" + TOP, "sin", "cos"),
    "default": ("@kernel\ndef top(x, y={}): return y", 1, 2),
    "closure": ("top = (lambda n: kernel(lambda x: n))({})", 1, 2),
    "helper's global": ("X = {}\n@inline\ndef step(x): return X" + CALL, 1, 2),
    "helper's kind": ("@{}\ndef step(x): return x" + CALL, "inline", "routine"),
    "helper's option": ("@numba.njit(fastmath={})\ndef step(x): return x" + CALL, True, False),
    "recursive helper": ("@numba.njit\ndef step(x): return step(x - 1) if x else {}" + CALL, 1, 2),
    "jitable function": ("@register_jitable\ndef step(x): return {}" + CALL, 1, 2),
    "overload": ("def step(x): pass\n@overload(step)\ndef _(x): return lambda x: {}" + CALL, 1, 2),
    "intrinsic": ("def n(): return {}\n@primitive\ndef step(x): return x, lambda *_: I64(n())" + CALL, 1, 2),
}  # fmt: skip


@pytest.mark.parametrize(("source", "before", "after"), CHANGES.values(), ids=CHANGES)
def test_whatever_numba_freezes_counts(source, before, after):
    first, same, other = (fingerprint(define(source.format(value))) for value in (before, before, after))
    assert first == same != other


def test_comments_docstrings_lines_and_unused_globals_do_not_count():
    source = "size = {0}\n{1}@inline\ndef step(x):\n 'Text {0}.'\n return x.size  # {0}" + CALL
    assert fingerprint(define(source.format(1, ""))) == fingerprint(define(source.format(2, "\n\n")))


def test_of_a_module_only_the_attributes_that_are_read_count():
    def of(used, unused, body="outer.inner.used"):
        outer, inner = types.ModuleType("outer"), types.ModuleType("outer.inner")
        outer.inner, inner.used, inner.unused = inner, used, unused
        return fingerprint(define(f"@kernel\ndef top(): return {body}", outer=outer))

    assert of(1, 1) == of(1, 2) != of(2, 1)
    with pytest.raises(NoFingerprintError, match="module"):
        of(1, 1, "len(outer.inner)")


@pytest.mark.parametrize("value", ["object()", "np.zeros(10**6)", "ctypes.CFUNCTYPE(None)(print)", "np.array([None])"])
def test_a_value_that_another_process_could_not_recognise_has_none(value):
    with pytest.raises(NoFingerprintError):
        fingerprint(define(f"X = {value}" + TOP, ctypes=ctypes))


def test_a_helper_that_was_compiled_unseen_has_none():
    step = numba.njit(lambda x: x)
    step(1)
    with pytest.raises(NoFingerprintError, match="compiled earlier"):
        fingerprint(define(CALL, step=step))


def test_a_helper_compiled_while_its_global_was_changed_loses_it_for_good():
    top = define("X = 1\n@inline\ndef step(x): return X" + CALL)
    names = top.py_func.__globals__
    assert confirm(top)
    names["X"] = 2
    names["step"].compile((numba.int64,))
    names["X"] = 1
    assert not confirm(top)


@pytest.mark.parametrize(
    ("module", "path"),
    [("simd.span", "_get_item"), ("simd.vector", "compare"), ("context", "Context.uniform")],
)
def test_code_that_is_reached_only_through_a_type_counts(module, path, monkeypatch):
    __import__(name := f"stoker.pipeline.{module}")
    top = define("@kernel\ndef top(context, span, vector): return context.uniform(0, span[0]), vector < 1")
    assert confirm(top)
    function = eval(path, vars(sys.modules[name]))
    monkeypatch.setattr(function, "__code__", function.__code__.replace(co_consts=(*function.__code__.co_consts, 1)))
    assert not confirm(top)


def test_every_kernel_has_one_that_does_not_depend_on_the_process_or_its_imports():
    script = """
import importlib, sys
from stoker.pipeline.jit.fingerprint import fingerprint
from stoker.pipeline.jit.kernels import is_kernel
for name in sys.argv[1:]:
    for value in list(vars(importlib.import_module(name)).values()):
        if is_kernel(value):
            print(value.__module__, value.__name__, fingerprint(value))
"""
    root = Path(__file__).parents[3]
    paths = [path for folder in ("pipeline", "fields") for path in sorted((root / folder).rglob("*.py"))]
    sources = [path for path in paths if re.search(r"^@(\w*kernel|linked)$", path.read_text(), re.MULTILINE)]
    modules = [".".join(("stoker", *path.relative_to(root).with_suffix("").parts)) for path in sources]
    forwards, backwards = (
        set(subprocess.check_output([sys.executable, "-c", script, *order], text=True).splitlines())
        for order in (modules, modules[::-1])
    )
    assert len(forwards) > 20 and forwards == backwards
