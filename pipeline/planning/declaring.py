"""The first half of planning: learn the state and the memory of each operation of an output.

On the way, neighbours are fused where possible, and random choices are turned into flat lists of steps.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from ...dataset_format.common.arguments import one_of
from ...dataset_format.common.errors import CorruptDatasetError, PipelineError, describe_exception
from ..branching import Branching
from ..builtin import BuiltinOperation, Role, is_unmodified
from ..clips import ClipOperation, Stacking, clip_axes, clip_of, field_of_samples
from ..interop.dtypes import DICT
from ..jit.draws import derive_key
from ..memory import memory_read
from ..moves import GATE, Move
from ..operation import Operation
from ..sizes import Side, is_uneven, patching_of, sides_in
from ..state import Allocation, AllocationQuery, AssumedLayout, State
from ..transforms.base import UnsuitableInputError, image_shape
from ..transforms.padding import evening_step
from .any_size import after_trial, check_takes_patches, check_takes_size, trial_state
from .chains import Chain, Instances, OperationUse, uses_of
from .clip_plan import decodes_clips
from .follower import FollowedImage, Follower
from .following import check_replayable, moves_of

#: The name of each step so far, with the state before it. Steps that were fused are listed one by one.
History: TypeAlias = Sequence[tuple[str, State]]
_EVENING_STREAM = derive_key("evening")


class Declared(NamedTuple):
    """An operation that has declared its state and memory, but has not generated its code yet."""

    operation: Operation
    stream: int
    before: State
    after: State
    allocation: Allocation
    #: What it does to the image's geometry, including what the operations fused into it do.
    moves: tuple[Move, ...]

    @property
    def per_sample(self) -> bool:
        return self.operation.per_sample and self.before.on_cpu and self.after.on_cpu and not self.before.is_ragged


def declare(chain: Chain, instances: Instances) -> list[Declared]:
    state = State(jit_mode=True, device=torch.device("cpu"), shape=(), dtype=np.dtype(np.uint8))
    first, *later = uses_of(chain)
    followed, uses = _followed_image(chain, instances, first.operation), [first]
    if isinstance(first.operation, Follower):
        with locating_errors(chain, first.operation):
            follower: Any = _bound(instances.of(first, True), first.stream, chain, followed)
            uses = follower._expansion(first)
    return _declare_all(chain, instances, [*uses, *later], state, [], followed)


def chain_of_frames(chain: Chain, instances: Instances) -> Chain:
    """The chain to plan. For an output of clips, its field is their frames, and its decoder an image's."""
    if not decodes_clips(chain):
        return chain
    first = uses_of(chain)[0]
    with locating_errors(chain, first.operation):
        clip = _bound(instances.of(first, True), first.stream, chain, None)
        assert isinstance(clip, ClipOperation)
        source, decoder = clip._frames()
        operations = [decoder, *chain.operations[1:]]
        if isinstance(decoder, BuiltinOperation):
            operations = decoder._pipeline_for(source, operations)
    return chain.rewrite_frames(chain._replace(source=source, operations=operations, views=(), is_image=True))


@contextlib.contextmanager
def locating_errors(chain: Chain, operation: Operation, history: History = ()) -> Iterator[None]:
    """Turn any error in the block into a `PipelineError` that names the file, the output and the operation."""
    try:
        yield
    except CorruptDatasetError:
        raise
    except Exception as error:
        place = f"{chain.source.storage.name}, field {chain.name!r}, {type(operation).__name__}"
        if isinstance(error, UnsuitableInputError):
            # The first entry is the decoder, before which nothing can go.
            places = [f"Put it before {name}" for name, before in history[1:] if error.accepts(before)]
            raise PipelineError(f"{place}: {error}. {places[-1] if places else error.otherwise}") from None
        if isinstance(error, PipelineError):
            error.args = (f"{place}: {error}",)
            raise
        raise PipelineError(f"{place}: {describe_exception(error)}") from error


def _declare_all(
    chain: Chain,
    instances: Instances,
    uses: Sequence[OperationUse],
    state: State,
    history: History,
    followed: FollowedImage | None = None,
) -> list[Declared]:
    done: list[Declared] = []
    starts_chain = not history
    sees_frames = starts_chain and clip_of(chain.source) is not None
    fusing: BuiltinOperation | None = None  # The previous step, if it may take over the work of the next.
    sees_patches = False

    def add(declared: Declared) -> None:
        nonlocal state, fusing
        if is_unmodified(declared.operation) and fusing is not None and fusing._absorb(declared.operation):
            last = done.pop()
            after, allocation = _declared(last.operation, last.before)
            declared = last._replace(after=after, allocation=allocation, moves=last.moves + declared.moves)
        done.append(declared)
        state, fusing = declared.after, declared.operation if is_unmodified(declared.operation) else None

    def even_out() -> None:
        """Give the samples one shape. Until now, the steps have seen each at its own size."""
        nonlocal sees_patches
        sees_patches = patching_of(state.shape) is not None
        step = evening_step(state, getattr(done[0].operation, "_padding_value", 0))
        add(_declare_one(_bound(step, _EVENING_STREAM, chain, None), _EVENING_STREAM, state))

    def stack() -> None:
        """Make clips of the frames. Until now, the steps have seen one frame at a time."""
        nonlocal sees_frames
        if not done:
            raise PipelineError("a decoder inside ClipDecoder must take one frame at a time. Set per_sample = True")
        if is_uneven(state.shape):
            even_out()
        add(_declare_one(_bound(Stacking(), _EVENING_STREAM, chain, None), _EVENING_STREAM, state))
        sees_frames = False

    for use in uses:
        if isinstance(use.operation, Branching):
            done += _declare_branches(chain, instances, use, state, history)
            fusing = None
            continue
        is_decoder, before = not history, state
        with locating_errors(chain, use.operation, history):
            operation = _bound(instances.of(use, is_decoder), use.stream, chain, followed if is_decoder else None)
            if isinstance(operation, BuiltinOperation):
                operation._accept_moves([move for step in done for move in step.moves])
            if sees_frames and not _takes_frames(operation, use.stream, state):
                stack()
            declared = _declare_one(operation, use.stream, state)
            if starts_chain and is_uneven(state.shape) and not declared.per_sample:
                even_out()
                declared = _declare_one(operation, use.stream, state)
            if sees_patches and len(state.shape) == 2 + len(clip_axes(operation)):
                check_takes_patches(operation, state)
            add(declared)
            if sees_frames and _is_layout(operation):  # Later steps see whole clips, in whichever layout it gives.
                stack()
        history = [*history, (type(operation).__name__, before)]
    if sees_frames or (starts_chain and is_uneven(state.shape)):
        with locating_errors(chain, done[-1].operation):
            (stack if sees_frames else even_out)()
    return done


def _is_layout(operation: Operation) -> bool:
    return is_unmodified(operation) and operation._role == Role.LAYOUT


def _takes_frames(operation: Operation, stream: int, state: State) -> bool:
    """Whether the operation can run on each frame of a clip. A few built-in ones know that only once declared."""
    if is_unmodified(operation) and not type(operation).per_sample and operation._role in (Role.PIXELS, Role.LAYOUT):
        return _declare_one(operation, stream, state).per_sample
    return operation.per_sample


def _declare_one(operation: Operation, stream: int, state: State) -> Declared:
    check_takes_size(operation, state)
    if (state._is_text or state.dtype is DICT) and is_unmodified(operation) and not operation._takes_text_or_dict:
        raise PipelineError(
            f"it needs an array or a tensor, but is given {state}. Before it, put a PythonTransform that turns the "
            "text into one, such as a tokeniser's input_ids alone"
        )
    if operation._makes_trial and sides_in(state.shape):
        after, allocation = after_trial(state, *_declared(operation, trial_state(state)))
    else:
        after, allocation = _declared(operation, state)
    return Declared(operation, stream, state, after, allocation, moves_of(operation, stream, state, after))


def _declare_branches(
    chain: Chain, instances: Instances, use: OperationUse, state: State, history: History
) -> list[Declared]:
    """For each branch, a gate followed by the branch's operations."""
    done, low = [], 0.0
    for number, (probability, uses) in enumerate(use.branches, 1):
        children = _declare_all(chain, instances, uses, state, history)
        high = low + probability
        if number == len(use.branches) and abs(high - 1) < 1e-9:
            high = 1.0  # Rounding must not let a sample miss every choice.
        if children:
            gate = _bound(instances.of(use, False), use.stream, chain, None)
            assert isinstance(gate, Branching)
            gate._chance, gate._skip = (low, high), len(children)
            move = Move(GATE, chance=(low, high), skip=sum(len(child.moves) for child in children), stream=use.stream)
            done += [Declared(gate, use.stream, state, state, None, (move,) if move.skip else ()), *children]
        low = high
    return done


def _followed_image(chain: Chain, instances: Instances, decoder: Operation) -> FollowedImage | None:
    if chain.leader is None:
        return None
    leader = chain_of_frames(chain.leader, instances)
    with locating_errors(chain, decoder):
        # Any decoder of an array gives the image as stored, and a follower only repeats moves. Others may crop it.
        check_replayable(leader.name, uses_of(leader)[0 if leader.is_image and leader.leader is None else 1 :])
    steps = declare(leader, instances)
    with locating_errors(chain, decoder):
        unmoved = next((step.before for step in steps if step.moves), steps[-1].after)
        size = None if leader.is_image else image_shape(unmoved)[:2]
    moves = [move for step in steps for move in step.moves]
    interpolations = [_interpolation_of(step.operation) for step in steps for _ in step.moves]
    return FollowedImage(leader.name, field_of_samples(leader.source), moves, size, interpolations, steps[0].operation)


def _interpolation_of(operation: Operation) -> Any:
    """The interpolation with which a second image repeats an operation's move. A drawn one is not repeated."""
    own = getattr(operation, "interpolation", None) if isinstance(operation, BuiltinOperation) else None
    return "bilinear" if own in (None, "random") else own


def _bound(operation: Operation, stream: int, chain: Chain, followed: FollowedImage | None) -> Operation:
    """Tell the operation about its field and its place in the pipeline, and return it."""
    source = chain.source
    if isinstance(operation, BuiltinOperation):
        operation._stream, operation._views = stream, chain.views
        operation._slot, operation._buckets = chain.slot, chain.buckets
    if isinstance(operation, Follower):
        operation._followed, operation._stream = followed, stream
    follower: Any = operation
    leader = chain.clip_leader if isinstance(operation, ClipOperation) else None
    while leader is not None:
        decoder: Any = leader.operations[0]
        follower._leader_name, follower._leader = leader.name, decoder._planned_copy()
        follower, leader = follower._leader, leader.clip_leader
    operation._source, operation.memory_read = source, memory_read
    operation.accept_field(source.field)
    # The records of all samples take a read of the whole index, so only an operation that asks gets them.
    if type(operation).accept_globals is not Operation.accept_globals:
        operation.accept_globals(source.storage.records(source.number), memory_read)
    return operation


def _declared(operation: Operation, previous: State) -> tuple[State, Allocation]:
    """Call `declare_state_and_memory`, and check what it returns."""
    # A user's operation gets the layout marked as assumed. If the mark comes back, it did not state a layout.
    is_users = not isinstance(operation, BuiltinOperation)
    layout = AssumedLayout(previous.layout) if is_users else previous.layout
    declared = operation.declare_state_and_memory(replace(previous, layout=layout))
    if not (isinstance(declared, tuple) and len(declared) == 2 and isinstance(declared[0], State)):
        raise PipelineError(f"declare_state_and_memory must return (State, AllocationQuery or None), not {declared!r}")
    state, asked = replace(declared[0], shape=_checked_shape(declared[0].shape)), declared[1]
    one_of("the declared layout", state.layout, ("hwc", "chw"))
    if is_users and isinstance(state.layout, AssumedLayout):
        state.layout = previous._layout_for(state.shape)
    if state.jit_mode and not state.on_cpu:
        raise PipelineError(f"it is compiled, so it cannot work on {state.device}. Put it before ToDevice")
    are_several = isinstance(asked, tuple | list)
    given: Any = asked if are_several else [] if asked is None else [asked]
    queries = tuple(_checked_query(query) for query in given)
    if operation.per_sample and not previous.is_ragged and (state.is_ragged or any(-1 in q.shape for q in queries)):
        raise PipelineError("a per-sample operation needs a fixed shape. Set per_sample = False")
    return state, queries if are_several else queries[0] if queries else None


def _checked_query(query: Any) -> AllocationQuery:
    if not isinstance(query, AllocationQuery):
        raise PipelineError(f"memory is asked for with an AllocationQuery, a tuple of them or None, not {query!r}")
    return replace(query, shape=_checked_shape(query.shape))


def _checked_shape(shape: Any) -> tuple[int, ...]:
    with contextlib.suppress(TypeError):
        extents = tuple(extent if isinstance(extent, Side) else operator.index(extent) for extent in shape)
        if min(extents[1:], default=0) >= 0 and min(extents[:1], default=0) >= -1:
            return extents
    raise PipelineError(f"a shape is a tuple of whole numbers, without the batch axis; got {shape!r}")
