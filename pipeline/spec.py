"""`PipelineSpec`: where an output comes from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .operation import Operation


@dataclass
class PipelineSpec:
    """A pipeline that names its field, so that one field can feed several outputs.

    Args:
        source: The name of the field, or an operation in another pipeline, whose result this one starts from.
        decoder: By default the first transform, if it is a decoder, or else the field's own.
        transforms: The operations after the decoder.
    """

    source: str | Operation
    decoder: Operation | None = None
    transforms: Sequence[Operation] | None = None
