"""The uses of numba's private interfaces, other than the code generation in `simd`.

Importing this module raises ImportError if the installed numba lacks one of them. `kernels` then does
without it, and without the cache.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types
from numba.core import imputils, serialize, sigutils
from numba.core.bytecode import FunctionIdentity
from numba.core.caching import NullCache as NullCache
from numba.core.codegen import JITCodeLibrary, RuntimeLinker
from numba.core.compiler import Compiler, CompileResult, compile_result
from numba.core.compiler_lock import global_compiler_lock as global_compiler_lock
from numba.core.compiler_machinery import register_pass
from numba.core.datamodel import default_manager
from numba.core.extending import _Intrinsic
from numba.core.lowering import Lower
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.runtime import rtsys
from numba.core.typed_passes import NativeLowering
from numba.core.typing import templates

#: What this module calls or overrides. An override of a method that was renamed would be ignored without an error.
_HOOKS = (
    (JITCodeLibrary, "add_ir_module finalize _ensure_finalized _finalize_dynamic_globals _get_module_for_linking"),
    (cpu_target.target_context.codegen().create_library(""), "_final_module _linking_libraries _dynamic_globals"),
    (Compiler, "compile_extra define_pipelines"),
    (NativeLowering, "lowering_class"),
    (Lower, "incref decref delvar"),
    (cpu_target.typing_context, "resolve_value_type _lookup_global"),
    (CompileResult, "_reduce _rebuild"),
    (FunctionIdentity, "_unique_ids"),
    (numba.njit(lambda: None), "_cache _can_compile _compiler.pipeline_class get_call_template add_overload"),
    (numba.extending.intrinsic(lambda context: None), "_defn _prefer_literal _ctor_kwargs"),
    (cpu_target.target_context.codegen(), "magic_tuple _tm _engine._defined_symbols"),
    (default_manager, "_handlers"),
    (templates, "builtin_registry.globals builtin_registry.attributes"),
    (imputils.builtin_registry, "functions getattrs setattrs casts constants"),
)
try:
    for _owner, _names in _HOOKS:
        operator.attrgetter(*_names.split())(_owner)
except AttributeError as error:
    raise ImportError(str(error)) from error


def is_compiled(function: Any) -> bool:
    return isinstance(function, CPUDispatcher)


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    """A helper's LLVM IR. It is neither linked with its callees nor assembled until a kernel needs it."""

    def __init__(self, codegen: Any, name: str) -> None:
        super().__init__(codegen, name)
        #: The bitcode of the helper and of all that it calls. Each piece comes after its callers,
        #: because the linker drops a function that nothing has called so far.
        self.pieces: list[bytes] = []

    def add_ir_module(self, module: Any) -> None:
        # Inlined into a large caller, a hot loop would lose its registers to the code around it.
        for function in module.functions:
            if function.blocks and "alwaysinline" not in function.attributes and "stoker" in function.name:
                function.attributes.add("noinline")
        # numba gives each function a pointer to its Python objects. This linkage lets LLVM drop the unused ones.
        for variable in module.global_values:
            if variable.linkage == "common":
                variable.linkage = "linkonce_odr"
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        """As numba's own, which also builds a pass manager for each function that is only declared."""
        module.data_layout = self._final_module.data_layout
        for function in module.functions:
            if not function.is_declaration:
                builder = llvm.create_pass_builder(self.codegen._tm, llvm.create_pipeline_tuning_options(3))
                builder.getFunctionPassManager().run(function, builder)

    def finalize(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True
        pieces = [super()._get_module_for_linking().as_bitcode()]
        for callee in dict.fromkeys(self._linking_libraries):
            is_helper = isinstance(callee, _LinkOnlyLibrary)
            pieces += callee.pieces if is_helper else [callee._get_module_for_linking().as_bitcode()]
            self._dynamic_globals += callee._dynamic_globals
        self.pieces = list(dict.fromkeys(reversed(pieces)))[::-1]

    def _get_module_for_linking(self) -> Any:
        self._ensure_finalized()
        return _link(self.pieces)


def _link(pieces: list[bytes]) -> Any:
    module, *callees = map(llvm.parse_bitcode, pieces)
    for callee in callees:
        module.link_in(callee)
    return module


class _RememberingFunction(types.Function):  # type: ignore[misc]
    """An operator's type, which resolves each combination of operand types once."""

    def __init__(self, operator_templates: tuple[Any, ...]) -> None:
        super().__init__(operator_templates)
        self._resolved: dict[tuple[Any, ...], Any] = {}

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        if keywords or not all(argument.is_precise() for argument in arguments):
            return super().get_call_type(context, arguments, keywords)
        if (key := tuple(arguments)) not in self._resolved:
            self._resolved[key] = super().get_call_type(context, arguments, keywords)
        return self._resolved[key]


default_manager.register(_RememberingFunction, numba.extending.models.OpaqueModel)
_remembering_function = functools.cache(_RememberingFunction)


class _HelperTyping:
    """numba's typing context, with operators that remember their types.

    numba tries dozens of rules for each `a + b`, several times over, which takes a tenth of the time to compile.
    """

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_value_type(self, value: Any) -> Any:
        is_operator = value is bool or getattr(value, "__module__", None) == "_operator"
        if is_operator and (found := self._lookup_global(value)) is not None:
            return _remembering_function(found.templates)
        return self._context.resolve_value_type(value)


_helper_typing = functools.cache(_HelperTyping)  # numba compiles an overload anew for each context that it sees.


@functools.cache
def _is_counted(models: Any, value_type: Any) -> bool:
    return bool(models[value_type].contains_nrt_meminfo())


class _HelperLower(Lower):  # type: ignore[misc]
    """Writes no reference counting for values that have no count, such as spans and tuples of them.

    numba takes every tuple apart in search of counts, each time that it is named. LLVM then has to remove all that.
    """

    def incref(self, value_type: Any, value: Any) -> None:
        if _is_counted(self.context.data_model_manager, value_type):
            super().incref(value_type, value)

    def decref(self, value_type: Any, value: Any) -> None:
        if _is_counted(self.context.data_model_manager, value_type):
            super().decref(value_type, value)

    def delvar(self, name: str) -> None:
        if _is_counted(self.context.data_model_manager, self.typeof(name)):
            super().delvar(name)


@register_pass(mutates_CFG=True, analysis_only=False)
class _HelperLowering(NativeLowering):  # type: ignore[misc]
    _name = "stoker_helper_lowering"
    lowering_class = _HelperLower


class _LinkOnlyCompiler(Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> Any:
        """Leave out two slow passes: one fuses expressions of arrays, and the other inlines inner functions."""
        has_inner_functions = any(map(inspect.iscode, self.state.func_id.code.co_consts))
        unneeded = ["NopythonRewrites"] if has_inner_functions else ["NopythonRewrites", "InlineClosureLikes"]
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [
            (_HelperLowering if step is NativeLowering else step, description)
            for step, description in pipeline.passes
            if step.__name__ not in unneeded
        ]
        return [pipeline]

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        context = self.state.targetctx  # A copy, which only this compilation uses.
        self.state.typingctx = context.typing_context = _helper_typing(self.state.typingctx)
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


def attach_cache(dispatcher: Any, cache: Any) -> None:
    """numba asks the cache before it compiles, and tells it afterwards. All of that runs within `cache.compile`."""
    dispatcher._cache, dispatcher.compile = cache, functools.partial(cache.compile, dispatcher.compile)


def has_cache(dispatcher: Any) -> bool:
    return isinstance(dispatcher.compile, functools.partial)


def target_cpu() -> tuple[str, str, str]:
    """The platform, the name and the features of the CPU that numba compiles for."""
    return cpu_target.target_context.codegen().magic_tuple()  # type: ignore[no-any-return]


def argument_types(signature: Any) -> tuple[Any, ...]:
    return tuple(sigutils.normalize_signature(signature)[0])


def serialise(result: Any) -> bytes | None:
    """A compiled function as bytes for `restore`, or None if it refers to addresses in this process."""
    library, description = result.library, result.fndesc
    if library.has_dynamic_globals or result.lifted:
        return None
    if isinstance(library, _LinkOnlyLibrary):
        pieces, kernel = library.pieces, None
        description.typemap = description.calltypes = None
    else:
        # Parsing the bitcode takes longer than loading the machine code, so it waits for a caller to be compiled.
        (name, kind, (machine_code, bitcode)), *rest = result._reduce()
        empty = library.codegen.create_library(name)._final_module.as_bitcode()
        pieces, kernel = [bitcode], ((name, kind, (machine_code, empty)), *rest)
    if any(RuntimeLinker.PREFIX.encode() in piece for piece in pieces):  # Functions that call each other in a circle.
        return None
    return serialize.dumps((pieces, description, result.signature, kernel))  # type: ignore[no-any-return]


def restore(context: Any, pieces: list[bytes], description: Any, signature: Any, kernel: Any) -> Any:
    """The compiled function whose bytes `serialise` made, once they are unpickled."""
    rtsys.initialize(context)  # All that cached code needs; `context.refresh()` would import every lowering.
    if kernel is None:
        library = _LinkOnlyLibrary(context.codegen(), description.qualname)
        library.pieces, library._finalized = pieces, True
        return compile_result(
            target_context=context, entry_point=object(), signature=signature, fndesc=description, library=library
        )
    context.codegen()._engine._defined_symbols |= {description.mangled_name, description.llvm_cpython_wrapper_name}
    result = CompileResult._rebuild(context, *kernel)
    result.library._get_module_for_linking = functools.partial(_link, pieces)
    return result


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
