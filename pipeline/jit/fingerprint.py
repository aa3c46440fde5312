"""Fingerprints: digests of everything that numba builds into a function's machine code.

numba compiles the function that is loaded, whatever its file says by now, and treats each global, closure
cell and default that it names as a constant. A fingerprint covers the same things, and so on through every
function that is reached. It leaves out docstrings, line numbers and paths, which change no result.
Python, NumPy, numba and llvmlite are known by name only, because the cache's key holds their versions.
"""

from __future__ import annotations

import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import itertools
import re
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numba
import numpy as np

from ..simd import span, vector  # noqa: F401 - Their operators count for every kernel, whatever else is imported.
from . import internals

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "numba", "llvmlite"}
_PLAIN_TYPES = {type(None), type(...), bool, int, float, complex, str, bytes, range}
_LARGEST_ARRAY = 10**6  # numba refers to a larger array by its address, which holds for one process only.
_IRRELEVANT_MEMBERS = {"__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl", "pass_id"}
#: Finds the argument of each LOAD_GLOBAL, which is twice the number of its name, plus a flag.
_GLOBAL_LOADS = re.compile(re.escape(bytes([dis.opmap["LOAD_GLOBAL"]])) + b"(?=(.))", re.DOTALL)


class NoFingerprintError(Exception):
    """Something may be built into the machine code that another process could not recognise."""


def fingerprint(*values: Any) -> str:
    """A digest of compiled functions or other values, as they were when each was first seen here."""
    return _digest(values, _remembered_summary)


def confirm(function: Any, confirmed: set[Any] | None = None) -> bool:
    """Call this when numba has compiled `function`. It tells whether the fingerprint describes that code.

    It does not if a global has changed since the function was first seen. The function then loses its
    fingerprint for good, and so do its callers, since numba keeps the code even if the global changes back.
    Functions that are compiled in one go may share the set `confirmed`, so that what they share is checked once.
    """
    confirmed, checked, nothing = set() if confirmed is None else confirmed, set(), _Summary(None)

    def check(part: Any) -> _Summary:
        remembered = _remembered_summary(part)
        # A helper that has code was confirmed when it got it.
        has_code = internals.is_compiled(part) and internals.has_cache(part) and part.overloads
        if part is not function and (has_code or part in confirmed):
            return nothing
        current = _Summary(part)
        if (current.digest, current.parts) != (remembered.digest, remembered.parts):
            raise NoFingerprintError
        checked.add(part)
        return current

    try:
        _digest((function,), check)
    except NoFingerprintError:
        _summaries[function] = None
        return False
    confirmed |= checked
    return True


def reached_functions(function: Any) -> list[Any]:
    """A compiled function, and all compiled functions that it calls, directly or not."""
    found = [function]
    for caller in found:
        parts = dict.fromkeys(_remembered_summary(caller).parts)
        found += [part for part in parts if internals.is_compiled(part) and part not in found]
    return found


def _digest(values: tuple[Any, ...], summarise: Any) -> str:
    """Functions may refer to each other in a circle, so each is numbered and references are hashed as numbers."""
    digest, numbers = hashlib.sha256(), dict[int, int]()
    summaries, triggers = [_Summary(values)], set[Any]()
    for summary in summaries:
        for part in summary.parts:
            if id(part) not in numbers:
                numbers[id(part)] = len(summaries)
                summaries.append(summarise(part))
        digest.update(summary.digest + repr([numbers[id(part)] for part in summary.parts]).encode())
        triggers |= summary.triggers
        if summary is summaries[-1]:
            summaries += _extensions.take_triggered(triggers, numbers)
    return digest.hexdigest()[:32]


class _Summary:
    """One function, class or value. Other functions and classes that it refers to are listed in `parts`."""

    def __init__(self, value: Any) -> None:
        self.parts: list[Any] = []
        #: What may bring in an extension of numba: see `_Extensions`.
        self.triggers: set[Any] = set()
        if internals.is_compiled(value):
            description = self._function(value.py_func), self._value(internals.compile_settings(value))
        elif isinstance(value, FunctionType):
            description = self._function(value)
            self.triggers.add(id(value))
        else:
            description = self._class(value) if isinstance(value, type) else self._value(value)
        self.digest = hashlib.sha256(repr(description).encode()).digest()

    def _function(self, function: FunctionType) -> Any:
        code = _read_code(function.__code__)
        named = {name: function.__globals__[name] for name in code.globals if name in function.__globals__}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                named[f"cell {name}"] = cell.cell_contents
            except ValueError:
                raise NoFingerprintError(f"{name} has no value yet") from None
        for name, value in named.items():
            if isinstance(value, ModuleType) and not _is_library(value.__name__):
                named[name] = list(_attributes_read(function.__code__, name.removeprefix("cell "), value))
        self.triggers |= code.attributes | {_OWN if _package(function.__module__) == _package(__name__) else _ANY}
        defaults = function.__defaults__, function.__kwdefaults__
        return _name(function), code.digest, self._value(named), self._value(defaults)

    def _class(self, cls: type) -> Any:
        if issubclass(cls, BaseException) and cls.__module__ != "__main__" and "<locals>" not in cls.__qualname__:
            return _name(cls)  # Compiled code imports it when it raises.
        if issubclass(cls, tuple) and hasattr(cls, "_fields"):
            return _name(cls), cls._fields, self._value(cls.__new__.__defaults__)
        if issubclass(cls, enum.Enum):
            return _name(cls), self._value((cls.__bases__, {name: m.value for name, m in cls.__members__.items()}))
        members = {name: member for name, member in vars(cls).items() if name not in _IRRELEVANT_MEMBERS}
        return _name(cls), self._value((cls.__bases__, members, internals.data_model(cls)))

    def _value(self, value: Any) -> Any:
        """A description whose repr is the same in every process."""
        kind = type(value)
        if kind in _PLAIN_TYPES:
            return value
        if isinstance(value, tuple | list):
            return self._value(kind), [self._value(item) for item in value]
        if isinstance(value, FunctionType | type | BuiltinFunctionType) and _is_library_object(value):
            return (_name(value),)
        if isinstance(value, FunctionType | type) or internals.is_compiled(value):
            self.parts.append(value)
            return ("part",)
        if kind is dict:
            return "dict", [(self._value(key), self._value(item)) for key, item in value.items()]
        if isinstance(value, ModuleType) and _is_library(value.__name__):
            return "module", value.__name__
        if isinstance(value, np.ndarray | np.generic) and value.nbytes <= _LARGEST_ARRAY and not value.dtype.hasobject:
            layout = kind.__name__, value.shape, value.strides, self._value(value.dtype)
            return layout, hashlib.sha256(value.tobytes()).digest()
        if isinstance(value, set | frozenset) and {type(item) for item in value} <= _PLAIN_TYPES:
            return "set", sorted(map(repr, value))
        if isinstance(value, np.dtype | np.ufunc) or kind.__module__.startswith("llvmlite.ir."):
            return kind.__name__, repr(value) if isinstance(value, np.dtype) else str(value)
        return self._value((kind, _state(value)))


def _state(value: Any) -> Any:
    """What sets an object apart from others of its class."""
    if isinstance(value, numba.types.Type):
        return value.name, value.key
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, property):
        return value.fget
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
        return value.__wrapped__
    if (definition := internals.intrinsic_definition(value)) is not None:
        return definition
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if _is_library_object(value):
        return _name(value)
    raise NoFingerprintError(f"it uses a value of type {type(value).__name__}")


_summaries: weakref.WeakKeyDictionary[Any, _Summary | None] = weakref.WeakKeyDictionary()


def _remembered_summary(part: Any) -> _Summary:
    if part not in _summaries:
        if internals.is_compiled(part) and part.overloads and not internals.has_cache(part):
            raise NoFingerprintError(f"{part.__name__} was compiled earlier, perhaps with other globals")
        _summaries[part] = _Summary(part)
    if (summary := _summaries[part]) is None:
        raise NoFingerprintError(f"something that {part.__name__} uses has changed while the program ran")
    return summary


class _Code(NamedTuple):
    """A code object, together with those of the functions and classes that it defines."""

    digest: bytes
    globals: tuple[str, ...]
    attributes: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _read_code(code: CodeType) -> _Code:
    """It searches the bytecode for pairs of operation and argument, since `dis` is too slow for each start."""
    instructions, constants = code.co_code, list(code.co_consts)
    if dis.opmap["IMPORT_NAME"] in instructions[::2]:
        raise NoFingerprintError(f"{code.co_name} imports a module when it is called")
    if constants and isinstance(constants[0], str) and not any(bytes([op, 0]) in instructions for op in dis.hasconst):
        constants[0] = None  # A string that is never loaded is the docstring.
    names = list(code.co_names)
    if code.co_flags & inspect.CO_OPTIMIZED and len(names) <= 128:  # Otherwise any of the names may be a global.
        loaded = {argument[0] // 2 for argument in _GLOBAL_LOADS.findall(instructions)}
        names = [name for number, name in enumerate(names) if number in loaded]
    attributes = set(code.co_names)
    for number, constant in enumerate(constants):
        if isinstance(constant, CodeType):
            inner = _read_code(constant)
            constants[number] = inner.digest
            names += inner.globals
            attributes |= inner.attributes
        elif isinstance(constant, frozenset):
            constants[number] = sorted(map(repr, constant))
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    variables = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    description = instructions, code.co_exceptiontable, constants, arguments, variables
    return _Code(hashlib.sha256(repr(description).encode()).digest(), tuple(names), frozenset(attributes))


def _attributes_read(code: CodeType, name: str, module: ModuleType) -> Iterator[Any]:
    """The value of each `name.a.b` in the code. Where the module is used as a whole, it is yielded itself."""
    value = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "EXTENDED_ARG":
            continue
        if isinstance(value, ModuleType) and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            value = getattr(value, instruction.argval, None)
            continue
        if value is not None:
            yield value
        is_load = instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
        value = module if is_load and instruction.argval == name else None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _attributes_read(constant, name, module)


# The triggers of extensions that code uses without naming them, such as `span[0]`. Stoker's functions use
# only Stoker's, so another library's extensions neither change their fingerprints nor take them away.
_OWN, _ANY = "Stoker's operators", "all operators"


class _Extensions:
    """What has been taught to numba from outside, by `overload` and its like, filed under what triggers it.

    A trigger is the id of an overloaded function, the name of an overloaded attribute, `_OWN` or `_ANY`.
    """

    def __init__(self) -> None:
        self._new = internals.ExtensionReader()
        self._filed: defaultdict[Any, list[tuple[str, int, tuple[Any, ...]]]] = defaultdict(list)
        self._numbers = itertools.count()
        self._summaries: dict[int, _Summary] = {}

    def take_triggered(self, triggers: set[Any], taken: dict[int, int]) -> list[_Summary]:
        """The triggered extensions that are not yet in `taken`, in an order that imports do not affect."""
        self._file_new()
        found = [entry for trigger in triggers & self._filed.keys() for entry in self._filed[trigger]]
        summaries = []
        for *_, definition in sorted(found, key=lambda entry: entry[:2]):
            if id(definition) not in taken:
                taken[id(definition)] = -1
                if id(definition) not in self._summaries:
                    self._summaries[id(definition)] = _Summary(definition)
                summaries.append(self._summaries[id(definition)])
        return summaries

    def _file_new(self) -> None:
        for target, code, details in self._new.read():
            if isinstance(target, FunctionType) and not _is_library_object(target):
                triggers: list[Any] = [id(target)]
            elif _is_library(code.__module__):
                continue
            elif _package(code.__module__) != _package(__name__):
                triggers = [_ANY]
            else:
                triggers = [target] if isinstance(target, str) else [_OWN, _ANY]
            name = f"{_name(code)} {getattr(target, '__name__', target)}"  # Those made in a loop may share it.
            entry = name, next(self._numbers), (target, code, details)
            for trigger in triggers:
                self._filed[trigger].append(entry)


_extensions = _Extensions()


def _name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


@functools.cache
def _is_library(module: str | None) -> bool:
    return _package(module) in _LIBRARIES


def _is_library_object(value: Any) -> bool:
    """Whether a library defines it under its name. A closure that a library made may hold anything."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "<")
    return _is_library(module) and "<" not in name
