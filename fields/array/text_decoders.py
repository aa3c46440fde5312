"""The decoders that give a batch as a list of strings."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ...dataset_format.common.arguments import probability
from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.memory import Array
from ...pipeline.context import Context
from ...pipeline.interop.dtypes import TEXT
from ...pipeline.jit.draws import derive_key, integer, uniform
from ...pipeline.state import Allocation, State
from ..base import BUILTIN_FIELDS
from .elements import parse_text
from .sequence_decoders import RaggedDecoder

_CHOICE_DRAW, _DROP_DRAW = range(2)


class TextDecoder(RaggedDecoder, builtin="TextDecoder"):
    """Decodes a `TextField` to a list of strings."""

    _field_types: ClassVar[tuple[str, ...]] = ("text",)

    def __init__(self) -> None:
        super().__init__()

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        return replace(previous_state, jit_mode=False, shape=(-1,), dtype=TEXT), None

    def _decode(self, indices: Array, dst: Array, metadata: None, storage_state: Array) -> Any:
        lengths = self._lengths(indices, storage_state)
        data = self._place(storage_state, np.empty(lengths.sum(), np.uint8))
        texts: list[str] = []
        try:
            for start, stop in itertools.pairwise([0, *lengths.cumsum().tolist()]):
                texts.append(parse_text(data[start:stop]))
        except CorruptDatasetError as error:
            raise CorruptDatasetError(error.cause, sample=int(indices[len(texts)])) from None
        return texts


class RandomCaptionDecoder(TextDecoder, builtin="RandomCaptionDecoder"):
    """Gives one of each sample's captions, drawn anew in each epoch. A batch is a list of strings.

    It decodes a `JSONField` that holds a list of strings, or a `TextField`, which holds one. A sample without
    captions gives "". Outputs of the same field make the same draws, so that two tokenisers see the same caption.

    Args:
        drop_probability: The chance of giving "" instead, as classifier-free guidance needs.
        independent: Whether this output makes its own draws, as a second view of a field should.
    """

    with_context = True
    _field_types = ("json", "text")

    def __init__(self, drop_probability: float = 0.0, *, independent: bool = False) -> None:
        super().__init__()
        self.drop_probability, self.independent = probability("drop_probability", drop_probability), independent

    def generate_code(self) -> Callable[..., Any]:
        holds_lists = isinstance(self.field, BUILTIN_FIELDS["json"])
        # XOR with this turns the decoder's own key into one that all outputs of the field share.
        to_shared = np.uint64(0 if self.independent else self._stream ^ derive_key("caption", self._entry.name))

        def draw_captions(indices: Array, dst: Array, metadata: None, state: Array, context: Context) -> list[str]:
            texts, drawn = self._decode(indices, dst, metadata, state), []
            for sample, (text, key) in enumerate(zip(texts, context.keys ^ to_shared, strict=True)):
                captions = _parse_captions(text, int(indices[sample])) if holds_lists else [text]
                if captions is None:
                    context.fail(sample, 1, 0)
                elif not captions or uniform(key, _DROP_DRAW) < self.drop_probability:
                    drawn.append("")
                else:
                    drawn.append(captions[integer(key, _CHOICE_DRAW, 0, len(captions))])
            return drawn

        return draw_captions

    def describe_error(self, code: int, value: int) -> str:
        return 'its JSON is not a list of strings. Store the captions alone in a field, as in ["a dog", "a brown dog"]'


def _parse_captions(text: str, index: int) -> list[str] | None:
    """The captions in a JSON text, where a string counts as one and null as none. None if it holds anything else."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CorruptDatasetError(f"the value is not JSON ({error})", sample=index) from None
    captions = value if isinstance(value, list) else [] if value is None else [value]
    return captions if all(isinstance(caption, str) for caption in captions) else None
