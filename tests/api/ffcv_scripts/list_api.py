"""Prints the public names and signatures of FFCV. On FFCV 1.0.2 it printed api.txt."""

import enum
import importlib
import inspect
import pkgutil
import sys

#: The engine's insides, and FFCV's own benchmarks.
PRIVATE = ("_libffcv", "benchmarks", "memory_", "types", "pipeline.graph", "pipeline.pipeline.", "epoch_iterator")


def describe(value):
    if isinstance(value, type) and issubclass(value, enum.Enum):
        return " ".join(value.__members__)
    try:
        parameters = inspect.signature(getattr(value, "py_func", value)).parameters.values()
    except (TypeError, ValueError):
        return ""
    return "(" + ", ".join(_parameter(parameter) for parameter in parameters if parameter.name != "self") + ")"


def _parameter(parameter):
    text = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "") + parameter.name
    return text if parameter.default is parameter.empty else f"{text}={parameter.default}".replace(", ", ",")


def public_names():
    import ffcv

    found = pkgutil.walk_packages(ffcv.__path__, "ffcv.", onerror=lambda name: None)
    for name in ["ffcv", *(module.name for module in found)]:
        if any(part in f"{name}." for part in PRIVATE):
            continue
        module = importlib.import_module(name)
        for attribute, value in sorted(vars(module).items()):
            home = str(getattr(value, "__module__", ""))
            is_export = attribute in getattr(module, "__all__", ()) or (name == "ffcv" and home.startswith("ffcv"))
            if attribute.startswith("_") or not callable(value) or not (is_export or home == name):
                continue
            yield name, attribute, value
            for method, member in sorted(vars(value).items()) if isinstance(value, type) and home == name else ():
                if not method.startswith("_") and not isinstance(member, enum.Enum):
                    yield name, f"{attribute}.{method}", getattr(value, method)


if __name__ == "__main__":
    sys.stdout.writelines(f"{module} {name} {describe(value)}".strip() + "\n" for module, name, value in public_names())
