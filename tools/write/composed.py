"""A composed source on the command line, written as in Python: `'Join("a.stoker", "b.stoker")'`.

The text is parsed and never run, so it can hold only the composed sources, slices of a `Dataset`, and literal values.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ...dataset_format.common.errors import UsageError
from ...dataset_format.compose.join import Join
from ...dataset_format.compose.source import ComposedSource, plain_source
from ...dataset_format.files.locations import without_credentials

_START = re.compile(r"\s*(Join|Mix|FrameWindows|TokenRows|Dataset)\(")
_EXAMPLE = """Write it as in Python, within the shell's quotes: 'Join("images.stoker", "latents.stoker")'"""


def composed_source(arguments: list[str], storage_options: Mapping[str, Any] | None) -> ComposedSource | None:
    """The source that the arguments spell out, or None if they are ordinary names."""
    if not any(_START.match(text) and not os.path.exists(text) for text in arguments):
        return None
    if len(arguments) > 1:
        raise UsageError(f"a composed source must be the only SOURCE, but there are {len(arguments)}. {_EXAMPLE}")
    try:
        source = plain_source(_value_of(ast.parse(arguments[0].strip(), mode="eval").body, _classes(storage_options)))
        if not isinstance(source, ComposedSource):
            raise TypeError("it is not a dataset")
    except UsageError:
        raise
    except (SyntaxError, TypeError, IndexError, ValueError) as error:
        cause = f"cannot read the source {arguments[0]}: {error.args[0]}"
        raise UsageError(f"{without_credentials(cause)}. {_EXAMPLE}") from None
    return source


def _classes(storage_options: Mapping[str, Any] | None) -> dict[str, Callable[..., Any]]:
    from ...loader.dataset import Dataset
    from ...loader.frame_windows import FrameWindows
    from ...loader.mix import Mix
    from ...loader.rows.token_rows import TokenRows

    return {
        "Join": Join,
        "Mix": Mix,
        "FrameWindows": FrameWindows,
        "TokenRows": TokenRows,
        "Dataset": partial(Dataset, storage_options=storage_options),
    }


def _value_of(node: ast.expr, classes: Mapping[str, Callable[..., Any]]) -> Any:
    value_of = partial(_value_of, classes=classes)
    match node:
        case ast.Call(func=ast.Name(id=name)) if name in classes:
            keywords = {str(keyword.arg): value_of(keyword.value) for keyword in node.keywords}
            return classes[name](*map(value_of, node.args), **keywords)
        case ast.Subscript(value=ast.Call() | ast.Subscript()):
            return value_of(node.value)[value_of(node.slice)]
        case ast.Slice():
            return slice(*(None if bound is None else value_of(bound) for bound in (node.lower, node.upper, node.step)))
        case ast.List():
            return [value_of(element) for element in node.elts]
        case ast.Tuple():
            return tuple(map(value_of, node.elts))
        case ast.Dict():
            return {key and value_of(key): value_of(value) for key, value in zip(node.keys, node.values, strict=True)}
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise TypeError(
            f"{ast.unparse(node)} is not a name in quotes, a number or one of {', '.join(classes)}"
        ) from None
