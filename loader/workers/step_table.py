"""`StepTable`: a stage's per-sample steps as a table that the workers can run, with the memory that each step uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.errors import PipelineError
from ...dataset_format.common.memory import CACHE_LINE, Array, array_address
from ...dataset_format.layout import align
from ...pipeline.context import Context
from ...pipeline.jit import entry as register
from ...pipeline.jit.entry import Operand, entry_address, type_of, words_of
from ...pipeline.jit.kernels import COMPILE_ERRORS
from ...pipeline.memory import STATE_COLUMNS
from ...pipeline.planning.step import Step
from ...pipeline.sizes import Side, byte_count
from ...pipeline.state import AllocationQuery, SharedQuery
from .job import BLANK, STEP

_INT, _BYTE = np.dtype(np.int64), np.dtype(np.uint8)


class StepRun(NamedTuple):
    """Consecutive per-sample steps of one output."""

    steps: Sequence[Step]
    #: The whole-batch step that gives them their input, or None if they start with the decoder.
    previous: Step | None


class PlacedStep(NamedTuple):
    """A step with the places of its arguments. Its result is copied to `spill` if it would not outlast the call."""

    step: Step
    arguments: tuple[Any, ...]
    spill: Operand
    output_register: int


class StepTable:
    """Decides where each step reads and writes, and compiles the steps.

    Run `n` writes its result to batch buffer `2n`. It reads from buffer `2n + 1`, unless it starts with a decoder.

    Results in between go to the thread's own scratch memory, and so stay in the CPU's cache.
    """

    def __init__(self, runs: Sequence[StepRun]) -> None:
        self.num_registers = register.FIRST_BUFFER + 2 * len(runs)
        self.scratch_size = align(8 * self.num_registers, CACHE_LINE)
        self.placed: list[PlacedStep] = []
        self._kept: list[Array] = []  # The table holds only their addresses.
        sizes: dict[object, int] = {}
        for query in (query for run in runs for step in run.steps for query in step.queries):
            if isinstance(query, SharedQuery):
                sizes[query.key] = max(query.nbytes, sizes.get(query.key, 0))
        self._shared = {key: self._take_scratch(size) for key, size in sizes.items()}
        rows = [row for number, run in enumerate(runs) for row in self._place(run, register.FIRST_BUFFER + 2 * number)]
        self.table = np.array(rows, STEP)

    def _place(self, run: StepRun, output_register: int) -> list[tuple[int, ...]]:
        rows: list[tuple[int, ...]] = []
        writer = _direct_writer(run.steps)
        for step in run.steps:
            start, buffers = self.scratch_size, []
            for number, query in enumerate(step.queries):
                is_direct = step is writer and number == 0
                place = (output_register, 0) if is_direct else (register.SCRATCH, self._scratch_for(query))
                buffers.append(_sample_operand(step, *place, query.shape, query.dtype))
            to_clear = 0 if step.operation.fills_dst else self.scratch_size - start
            spill_place = register.SCRATCH, self._take_scratch(step.state.nbytes)
            spill = _sample_operand(step, *spill_place, step.state.shape, step.state.dtype)
            arguments = _arguments(step, buffers, copy_offset=self.scratch_size)
            placed = PlacedStep(step, arguments, spill, output_register if step is run.steps[-1] else 0)
            self.placed.append(placed)
            words, *template = self._describe_arguments(step, words_of((arguments, spill)))
            reads_buffer = step is run.steps[0] and run.previous is not None
            rows.append(
                (
                    _entry(placed),
                    words,
                    int(np.uint64(step.stream).astype(np.int64)),
                    output_register + 1 if reads_buffer else 0,
                    placed.output_register,
                    start,
                    to_clear,
                    *template,
                    step.source.storage.lane_number(step.source.number) if step.is_decoder else 0,
                )
            )
        return rows

    def _describe_arguments(self, step: Step, words: list[int]) -> tuple[int, ...]:
        """A row's `words`, and its members from `template` on. The step's copy is the next piece of scratch memory."""
        settings, sides = b"", {}
        if step.settings is not None and step.sides_in_settings:
            members: Any = step.settings.dtype.fields
            settings = step.settings.tobytes()
            sides = {members[name][1] // 8: side for name, side in step.sides_in_settings.items()}
        sides |= {len(settings) // 8 + number: word for number, word in enumerate(words) if isinstance(word, Side)}
        template = np.frombuffer(settings + np.array(words, np.int64).tobytes(), np.int64)
        self._kept.append(template)
        if not sides:
            return array_address(template), 0, 0, 0, 0, 0
        blanks = np.array([(position, side.word, side.factor) for position, side in sides.items()], BLANK)
        self._kept.append(blanks)
        offset = self._take_scratch(template.nbytes)
        copied = array_address(template), template.nbytes, offset
        return offset + len(settings), *copied, array_address(blanks), len(blanks)

    def _scratch_for(self, query: AllocationQuery) -> int:
        return self._shared[query.key] if isinstance(query, SharedQuery) else self._take_scratch(query.nbytes)

    def _take_scratch(self, nbytes: int) -> int:
        offset = self.scratch_size
        self.scratch_size += align(nbytes, CACHE_LINE)
        return offset


def _direct_writer(steps: Sequence[Step]) -> Step | None:
    """The step whose `dst` can be the sample's place in the batch, which saves copying it there."""
    last = next((step for step in reversed(steps) if step.queries), None)
    if last is None or not last.operation.fills_dst:
        return None
    return last if last.queries[0].nbytes == last.state.nbytes == steps[-1].state.nbytes else None


def _sample_operand(step: Step, base: int, offset: int, shape: tuple[int, ...], dtype: Any) -> Operand:
    seen = step.seen_dtype(dtype)
    if step.operation._sees_bytes:
        return Operand(base, offset, (1, byte_count(shape, seen.itemsize)), _BYTE)
    return Operand(base, offset, (1, *shape), seen)


def _arguments(step: Step, buffers: list[Operand], copy_offset: int) -> tuple[Any, ...]:
    indices = Operand(register.INDEX, 0, (1,), _INT)
    if step.is_decoder:
        description, record_type = step.source.storage.description, step.source.entry.record_type
        offset, shape = description.record_offset(step.source.number), (description.num_samples, *record_type.shape)
        # Decoders look up `metadata[index]`, but only this sample's record is in memory. An array that repeats that
        # record at every index gives the right answer.
        metadata = Operand(register.ROW, offset, shape, record_type.base, readonly=True, repeated=True)
        storage_state = Operand(register.STORAGE_STATE, 0, (1, STATE_COLUMNS), _INT)
        arguments: list[Any] = [indices, step.as_dst(buffers), metadata, storage_state]
    else:
        batch = _sample_operand(step, register.VALUE, 0, step.input_state.shape, step.input_state.dtype)
        arguments = [batch, step.as_dst(buffers), *([indices] if step.with_indices else [])]
    if step.operation.with_context:
        keys: Any = Operand(register.OWN, 8 * register.KEY, (1,), np.dtype(np.uint64))
        errors: Any = Operand(register.OWN, 8 * register.ERROR_CODE, (1, 2), _INT)
        arguments.append(Context(keys, _settings_operand(step, copy_offset), errors))
    return tuple(arguments)


def _settings_operand(step: Step, copy_offset: int) -> Operand | None:
    settings = step.settings
    if settings is None:
        return None
    place = (register.SCRATCH, copy_offset) if step.sides_in_settings else (register.ABSOLUTE, array_address(settings))
    return Operand(*place, settings.shape or None, settings.dtype)


def _entry(placed: PlacedStep) -> int:
    step = placed.step
    if not step.is_compiled:
        return 0
    types = type_of(placed.arguments), type_of(placed.spill)
    try:
        return entry_address(step.function, *types, seeds_generators=step.may_use_global_random)
    except PipelineError as error:
        raise step.failure(str(error)) from None
    except COMPILE_ERRORS as error:
        raise step.compile_failure(error) from error
