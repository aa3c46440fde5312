"""Every use of numba's private interfaces, other than the code generation in `simd`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

from numba import types
from numba.core import errors, imputils
from numba.core.bytecode import FunctionIdentity
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.datamodel import default_manager
from numba.core.extending import _Intrinsic
from numba.core.registry import CPUDispatcher
from numba.core.typing import templates

#: What numba raises for a function that it cannot compile.
COMPILE_ERRORS = (errors.NumbaError, errors.UnsupportedBytecodeError, TypeError)


def is_compiled(function: Any) -> bool:
    return isinstance(function, CPUDispatcher)


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    def add_ir_module(self, module: Any) -> None:
        # Inlined into a large caller, a hot loop would lose its registers to the code around it.
        for function in module.functions:
            if function.blocks and "alwaysinline" not in function.attributes and "stoker" in function.name:
                function.attributes.add("noinline")
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _LinkOnlyCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        context = self.state.targetctx
        self.state.library = _LinkOnlyLibrary(context.codegen(), function.__qualname__)
        self.state.flags.no_compile = True
        result = super().compile_extra(function)
        handle = object()  # Callers find a function by its entry point, of which there is none.
        context.insert_user_function(handle, result.fndesc, [result.library])
        return result._replace(entry_point=handle)


class Helper(CPUDispatcher):  # type: ignore[misc]
    """A function that is compiled only as far as LLVM IR, for its callers to link."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        options = {**options, "nopython": True, "no_cpython_wrapper": True}
        super().__init__(function, targetoptions=options, pipeline_class=_LinkOnlyCompiler)

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """Compile one version for all constant arguments. LLVM folds them when it inlines the function."""
        return super().get_call_template([types.unliteral(argument) for argument in arguments], keywords)

    def add_overload(self, result: Any) -> None:
        self.overloads[tuple(result.signature.args)] = result

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise TypeError(f"{self.py_func.__name__} can only be called from compiled code")


class Watcher(NullCache):  # type: ignore[misc]
    """Takes the place of a dispatcher's cache, which numba asks before it compiles and tells afterwards."""


def is_watched(dispatcher: Any) -> bool:
    return isinstance(dispatcher._cache, Watcher)


def compile_settings(dispatcher: Any) -> Any:
    """What decides a dispatcher's code, beside its Python function."""
    fixed = None if dispatcher._can_compile else [(s.args, s.return_type) for s in dispatcher.nopython_signatures]
    return type(dispatcher), dispatcher._compiler.pipeline_class, dispatcher.targetoptions, dispatcher.locals, fixed


def intrinsic_definition(value: Any) -> Any:
    return (value._defn, value._prefer_literal, value._ctor_kwargs) if isinstance(value, _Intrinsic) else None


def data_model(cls: type) -> Any:
    return default_manager._handlers.get(cls)


class ExtensionReader:
    """Reads numba's registries of typing rules and implementations, which only ever grow."""

    def __init__(self) -> None:
        self._positions: dict[int, int] = {}

    def read(self) -> Iterator[tuple[Any, Any, Any]]:
        """For each new entry: the function or attribute name that it extends, its code, and its options."""
        typing, lowering = templates.builtin_registry, imputils.builtin_registry
        for target, function_type in self._unread(typing.globals):
            if not isinstance(target, _Intrinsic):
                for template in getattr(function_type, "templates", ()):
                    yield target, *_template_code(template)
        for template in self._unread(typing.attributes):
            yield getattr(template, "_attr", None), *_template_code(template)
        for code, target, signature in self._unread(lowering.functions):
            yield target, code, signature
        for entries in (lowering.getattrs, lowering.setattrs, lowering.casts, lowering.constants):
            for code, *details in self._unread(entries):
                yield None, code, details

    def _unread(self, entries: list[Any]) -> list[Any]:
        unread = entries[self._positions.get(id(entries), 0) :]
        self._positions[id(entries)] = self._positions.get(id(entries), 0) + len(unread)
        return unread


def _template_code(template: Any) -> tuple[Any, Any]:
    if not hasattr(template, "_overload_func"):
        return template, None
    options = [getattr(template, name, None) for name in ("_jit_options", "prefer_literal", "metadata")]
    return template._overload_func, (options, template._inline.value)


def _number_functions_at_random() -> None:
    """Give the symbols of each process names of their own.

    numba tells functions of one name apart by a counter that starts at 1 in each process. Two closures that
    were cached by different processes could get the same symbol, and the linker would run one for the other.
    """
    FunctionIdentity._unique_ids = itertools.count(int.from_bytes(os.urandom(7)))


_number_functions_at_random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_number_functions_at_random)
