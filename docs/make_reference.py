"""Writes api.md from the docstrings: python docs/make_reference.py"""

import enum
import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import Any

MODULES = ["", ".fields", ".fields.decoders", ".transforms", ".pipeline", ".interop"]
PAGE = Path(__file__).with_name("api.md")
#: Subclasses of these only implement the protocol, which is described once.
PROTOCOLS = ("Field", "Operation")


def reference() -> str:
    parts = ["# API reference", "Built from the docstrings by `python docs/make_reference.py`."]
    for name in MODULES:
        module = import_module(f"stoker{name}")
        parts.append(f"## {module.__name__}")
        for member in module.__all__:
            parts += describe(member, getattr(module, member))
    return "\n\n".join(part for part in parts if part) + "\n"


def describe(name: str, thing: Any) -> list[str]:
    parts = [f"### {name}", f"`{name}{parameters(thing)}`" if parameters(thing) else "", prose(thing)]
    if isinstance(thing, enum.EnumMeta):
        return [*parts, ", ".join(f"`{option.name}`" for option in thing)]
    if inspect.isclass(thing):
        inherited = {key for base in thing.__mro__[1:] if base.__name__ in PROTOCOLS for key in dir(base)}
        for key, member in vars(thing).items():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if inspect.isfunction(function) and function.__doc__ and not key.startswith("_") and key not in inherited:
                call = "" if isinstance(member, property) else parameters(function)
                parts.append(f"**`.{key}{call}`** {prose(function)}")
    return parts


def parameters(thing: Any) -> str:
    """The signature without annotations, or nothing for what users do not call."""
    if inspect.isclass(thing) and (inspect.isabstract(thing) or issubclass(thing, BaseException | enum.Enum)):
        return ""
    kept = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return re.sub(r"<class '([\w.]+)'>", r"\1", str(inspect.Signature(kept)))


def prose(thing: Any) -> str:
    """The docstring, with its arguments as a list."""
    text, _, arguments = inspect.cleandoc(thing.__doc__ or "").partition("Args:\n")
    return text + re.sub(r"(?m)^ {8}", "  ", re.sub(r"(?m)^ {4}(\*{0,2}\w[\w, ]*):", r"- `\1`:", arguments))


if __name__ == "__main__":
    PAGE.write_text(reference())
