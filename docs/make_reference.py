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
PREFACE = """\
The public API is what this page lists, under these module names, with the [commands](converting.md),
[`stoker.trainers`](scaling.md#trainers) and [FFCV's names](ffcv.md). Anything else may change.
`python docs/make_reference.py` builds the page from the docstrings."""
#: Comments like this one, and the public names that the next line sets or declares.
ATTRIBUTE = re.compile(r"(?m)((?:^ +#: .*\n)+) +((?:self\.)?[A-Za-z]\w*(?:, self\.\w+)*)(?::| =)")


def reference() -> str:
    parts = ["# API reference", PREFACE]
    for name in MODULES:
        module = import_module(f"stoker{name}")
        parts.append(f"## {module.__name__}")
        for member in module.__all__:
            parts += describe(member, getattr(module, member))
    return "\n\n".join(part for part in parts if part) + "\n"


def describe(name: str, thing: Any) -> list[str]:
    parts = [f"### {name}", f"`{name}{parameters(thing)}`" if parameters(thing) else "", prose(thing)]
    if isinstance(thing, enum.EnumMeta):
        return [*parts, attributes(thing, "")]
    if inspect.isclass(thing):
        parts.append(attributes(thing, "."))
        inherited = {key for base in thing.__mro__[1:] if base.__name__ in PROTOCOLS for key in dir(base)}
        for key, member in vars(thing).items():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if inspect.isfunction(function) and function.__doc__ and not key.startswith("_") and key not in inherited:
                call = "" if isinstance(member, property) else parameters(function)
                parts.append(f"**`.{key}{call}`** {prose(function)}")
    return parts


def attributes(kind: type, prefix: str) -> str:
    lines = []
    for comments, names in ATTRIBUTE.findall(inspect.getsource(kind)):
        listed = ", ".join(f"`{prefix}{name.removeprefix('self.')}`" for name in names.split(", "))
        lines.append(f"- {listed}: {' '.join(comments.replace('#:', '').split())}")
    return "\n".join(["Attributes:", "", *lines] if lines and prefix else lines)


def parameters(thing: Any) -> str:
    """The signature without annotations, or nothing for what users do not call."""
    if inspect.isclass(thing) and (inspect.isabstract(thing) or issubclass(thing, BaseException | enum.Enum)):
        return ""
    kept = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return re.sub(r"<(?:class ')?([\w.]+)(?:'|: \d+)>", r"\1", str(inspect.Signature(kept)))


def prose(thing: Any) -> str:
    """The docstring, with its arguments or attributes as a list."""
    whole = re.sub(
        r"Returns:\n +(\w)", lambda match: f"Returns {match[1].lower()}", inspect.cleandoc(thing.__doc__ or "")
    )
    text, *listed = re.split(r"(?:Args|Attributes):\n", whole)
    return text + re.sub(r"(?m)^ {8}", "  ", re.sub(r"(?m)^ {4}(\*{0,2}\w[\w, ]*):", r"- `\1`:", "".join(listed)))


if __name__ == "__main__":
    PAGE.write_text(reference())
