"""Planning for `Follower`s: which image each follows, whether its steps can be replayed, and the steps that do that."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ...dataset_format.common.errors import PipelineError
from ..branching import Branching, RandomApply
from ..builtin import BuiltinOperation, is_unmodified
from ..clips import ClipOperation
from ..imaging.options import Fill
from ..interop.libraries import random_moves_in
from ..moves import GATE, Move
from ..operation import Operation
from ..sizes import scaled_side, sides_in
from ..state import State
from ..transforms.base import image_shape
from ..transforms.mosaic import MosaicStep
from ..transforms.python_transform import PythonTransform
from ..transforms.repeating import repeating_step
from .chains import Chain, OperationUse, uses_of
from .clip_plan import decodes_clips
from .follower import FollowedImage, Follower


def with_leaders(chains: Sequence[Chain]) -> list[Chain]:
    """The chains, with the image output that each follower follows. Second images go first, since they may lead too."""
    chains = [chain._replace(leader=_leader(chain, chains)) if _scale_of(chain) else chain for chain in chains]
    return [chain if _scale_of(chain) else chain._replace(leader=_leader(chain, chains)) for chain in chains]


def warn_of_unfollowed(chains: Sequence[Chain]) -> None:
    """Warn of outputs that seem to belong to the pixels of an image, and that will not line up with them."""
    for chain in chains:
        decoder = chain.operations[0]
        if isinstance(decoder, Follower):
            _check_own_moves(chain, decoder)
            _check_others_moves(chain, decoder, chains)
            if decoder.follow is True and chain.leader is None:
                for other in (other for other in chains if len(_stored_shape(other)) == 3 and _may_move(other)):
                    _warn(
                        chain,
                        f"it does not follow {other.name!r}, whose pipeline has steps that may move pixels. Give its "
                        f"decoder follow={other.name!r} if that is its image, and otherwise follow=False",
                    )
            continue
        for other in chains:
            if isinstance(other.operations[0], Follower):
                continue
            is_moved = _moves(other) or _others_moves(other)
            if other.source.number != chain.source.number and _is_left_behind(chain, other) and is_moved:
                _warn(
                    chain,
                    f"it has the height and width of {other.name!r}, but is not cropped or flipped with it. "
                    "If it holds a label for each pixel, store it in a MaskField, which follows its image. Otherwise "
                    f"start its pipeline with FollowingImageDecoder({other.name!r}){_replacing(other)}",
                )
            elif (scale := _scale_of_pair(chain, other)) and (_moves_at_random(chain) or _moves_at_random(other)):
                _warn(
                    chain,
                    f"it seems to be one of a pair with {other.name!r}, but each draws its own crops and flips. To "
                    f"line them up, start its pipeline with FollowingImageDecoder({other.name!r}, scale={scale}), and "
                    f"leave out its own geometric steps{_replacing(other)}",
                )


def moves_of(operation: Operation, stream: int, before: State, after: State) -> tuple[Move, ...]:
    """The move that an operation declares, if any. One from a user's code is checked against the declared states."""
    is_users = _declares_own_move(operation)
    move = operation.declare_geometry() if is_users or is_unmodified(operation) else None
    if move is None:
        return ()
    if is_users:
        if not isinstance(move, Move) or operation.is_decoder:
            raise PipelineError(f"declare_geometry is for transforms, and returns a Move or None, not {move!r}")
        if move.height and sides_in(before.shape):
            raise PipelineError("only Move.flip works on images whose size varies. Start with a decoder of one size")
        size = (move.height, move.width) if move.height else image_shape(before)[:2]
        if size != image_shape(after)[:2]:
            raise PipelineError(f"its Move gives the size {size}, but it declares {after}. Make the two agree")
    return (move._replace(stream=stream),)


def repeating_uses(
    followed: FollowedImage, start: int, zoom: int, interpolation: Any, fill: Fill, is_plain: bool
) -> list[OperationUse]:
    """The steps that repeat the moves from `start` on, with the same draws, on an image `zoom` times as large.

    An `interpolation` of None means each move's own. `is_plain` is what `is_plain_image` says of the image.
    """

    def uses_between(number: int, end: int) -> Iterator[OperationUse]:
        while number < end:
            move, own = followed.moves[number], followed.interpolations[number]
            if move.kind == GATE:
                (low, high), children = move.chance, list(uses_between(number + 1, number + 1 + move.skip))
                gate = RandomApply([child.operation for child in children])
                yield OperationUse(gate, move.stream, [(low, []), (high - low, children)])
            else:
                height, width = scaled_side(move.height, zoom), scaled_side(move.width, zoom)
                scaled = move._replace(height=height, width=width, zoom=zoom)
                step = repeating_step(scaled, own if interpolation is None else interpolation, fill, is_plain)
                if isinstance(step, MosaicStep):
                    step._first, step._image = followed.moves[0], followed.source
                yield OperationUse(step, move.stream)
            number += 1 + move.skip

    return list(uses_between(start, len(followed.moves)))


def check_replayable(output: str, uses: Sequence[OperationUse]) -> None:
    """Refuse an image's pipeline if one of its operations may move pixels without describing how."""
    for operation in _all_operations(uses):
        if not _can_be_followed(operation):
            name = operation._describe() if isinstance(operation, PythonTransform) else type(operation).__name__
            raise PipelineError(
                f"it cannot follow {output!r} past {name}, which may move pixels in a way that cannot be replayed. "
                f"{operation._replay_advice}, or pass follow=False for the values as stored"
            )


def _check_own_moves(chain: Chain, decoder: Follower) -> None:
    """Catch a geometric transform that was copied into a follower's pipeline. One without draws may be meant."""
    leaders = [] if chain.leader is None else [type(step) for step in _all_operations(uses_of(chain.leader))]
    for step in _all_operations(uses_of(chain)[1:]):
        name = type(step).__name__
        if is_unmodified(step) and _has_move(step) and not decoder._gives_pixels:
            raise PipelineError(
                f"{chain.source.storage.name}, field {chain.name!r}: {name} moves pixels, but is given coordinates. "
                "Put it only in the pipeline of the image, which they follow"
            )
        if _has_move(step) and name.startswith("Random") and type(step) in leaders:
            _warn(
                chain,
                f"it follows its image's {name} already, and its own draws anew, so the two will not line up. "
                "Leave that step out of this pipeline",
            )


def _check_others_moves(chain: Chain, decoder: Follower, chains: Sequence[Chain]) -> None:
    """Catch a target that another library's transform moves, which never draws as its image's does."""
    has_image = any(other.is_image and other.source.number != chain.source.number for other in chains)
    if (names := _others_moves(chain)) and (chain.leader is not None or has_image):
        _warn(
            chain,
            f"its {names[0]} draws for this output alone, so it will not line up with its image. Leave that step out, "
            f"put Stoker's own transform in the image's pipeline, and let {type(decoder).__name__} follow the image",
        )


def _others_moves(chain: Chain) -> list[str]:
    """The names of torchvision's and albumentations' random crops, flips and warps in the chain."""
    wrapped = (step._wrapped for step in _all_operations(uses_of(chain)) if step._wrapped is not None)
    return [name for each in wrapped for name in random_moves_in(each)]


def _replacing(image: Chain) -> str:
    """The rest of the advice to follow an image, if one of its steps cannot be followed."""
    names = _others_moves(image)
    return f". In the pipeline of {image.name!r}, use Stoker's own transform in place of {names[0]}" if names else ""


def _warn(chain: Chain, message: str) -> None:
    warnings.warn(f"{chain.source.storage.name}, field {chain.name!r}: {message}", stacklevel=1)


def _leader(chain: Chain, chains: Sequence[Chain]) -> Chain | None:
    decoder, place = chain.operations[0], f"{chain.source.storage.name}, field {chain.name!r}"
    if not isinstance(decoder, Follower) or decoder.follow is False:
        return None
    leaders = [other for other in chains if not isinstance(other.operations[0], Follower)]
    clips = [other for other in leaders if decodes_clips(other)]
    leaders = [other for other in leaders if not isinstance(other.operations[0], ClipOperation)]
    images, arrays = [other for other in leaders if other.is_image], [other for other in leaders if not other.is_image]
    seconds = [] if _scale_of(chain) else [other for other in chains if other.is_image and _scale_of(other)]
    if decoder.follow is True:
        # A second image of the same size has the same geometry. With a larger one, coordinates could refer to either.
        found = images or clips or [other for other in arrays if _moves(other)]
        found += [other for other in seconds if _scale_of(other) != 1]
        if len(found) > 1:
            example = f"{type(decoder).__name__}(follow={found[0].name!r})"
            raise PipelineError(f"{place} could follow any of {_listed(found)}. Name one: {example}")
        return found[0] if found else None
    images += [*clips, *seconds, *(other for other in arrays if len(_stored_shape(other)) == 3 or _moves(other))]
    leader = next((image for image in images if image.name == decoder.follow), None)
    if leader is None:
        raise PipelineError(
            f"{place} cannot follow {decoder.follow!r}: the outputs that are images are {_listed(images) or 'none'}"
        )
    if leader.leader is not None and any(isinstance(step, MosaicStep) for step in leader.leader.operations):
        raise PipelineError(
            f"{place} cannot follow the second image {leader.name!r} past Mosaic. Let it follow {leader.leader.name!r}"
        )
    return leader


def _scale_of(chain: Chain) -> int | None:
    """For a second image, how many times larger it is than the image that it follows."""
    decoder = chain.operations[0]
    return decoder._image_scale if isinstance(decoder, Follower) else None


def _listed(chains: Sequence[Chain]) -> str:
    return ", ".join(repr(chain.name) for chain in chains)


def _stored_shape(chain: Chain) -> tuple[Any, ...]:
    """The shape of an array field. It is empty for other fields."""
    return tuple(chain.source.entry.parameters.get("shape", ()))


def _is_left_behind(chain: Chain, image: Chain) -> bool:
    """Whether `chain` has the size of `image`. A second image with moves of its own is taken for an unrelated one."""
    is_moved = _moves(chain) or _others_moves(chain)
    return bool(_stored_sizes(chain) & _stored_sizes(image)) and not (chain.is_image and is_moved)


def _scale_of_pair(chain: Chain, other: Chain) -> int | None:
    """How many times larger an image field is than another, if the two seem to be pairs and it should follow.

    Unrelated images often have one size. Pairs are those that `--pair` wrote, or whose sizes vary in the same way.
    """
    if not (chain.is_image and other.is_image):
        return None
    own, others = (
        [size for side in ("height", "width") for size in each.source.entry.range_of(side)] for each in (chain, other)
    )
    scale = own[0] // max(others[0], 1)
    fits = own == [scale * size for size in others] and (scale, chain.source.number) > (1, other.source.number)
    is_declared = "pair_scales" in chain.source.storage.description.metadata
    return scale if fits and (is_declared or not _stored_sizes(chain)) else None


def _moves_at_random(chain: Chain) -> bool:
    own = (type(step).__name__ for step in _all_operations(uses_of(chain)) if _has_move(step))
    return any(name.startswith("Random") for name in own) or bool(_others_moves(chain))


def _stored_sizes(chain: Chain) -> set[tuple[Any, ...]]:
    """The (height, width) that all values of the field may have. For an array, that depends on its layout."""
    if chain.is_image:
        heights, widths = (chain.source.entry.range_of(side) for side in ("height", "width"))
        return {(heights.low, widths.low)} if heights.low == heights.high and widths.low == widths.high else set()
    shape = _stored_shape(chain)
    return {shape[:2], shape[-2:]} if len(shape) in (2, 3) else set()


def _all_operations(uses: Sequence[OperationUse]) -> Iterator[Operation]:
    """The operations, with those inside a random choice in its place."""
    for use in uses:
        if isinstance(use.operation, Branching):
            yield from _all_operations([child for _, children in use.branches for child in children])
        else:
            yield use.operation


def _declares_own_move(operation: Operation) -> bool:
    return type(operation).declare_geometry not in (Operation.declare_geometry, BuiltinOperation.declare_geometry)


def _has_move(operation: Operation) -> bool:
    is_builtin = isinstance(operation, BuiltinOperation) and type(operation)._move is not BuiltinOperation._move
    return is_builtin or _declares_own_move(operation)


def _moves(chain: Chain) -> bool:
    """Whether a step crops, flips, resizes or warps the output."""
    decoder, *transforms = _all_operations(uses_of(chain))
    is_cropped = chain.is_image and not isinstance(decoder, chain.source.field.get_decoder_class())
    return is_cropped or any(map(_has_move, transforms))


def _may_move(chain: Chain) -> bool:
    return not all(map(_can_be_followed, _all_operations(uses_of(chain)[1:])))


def _can_be_followed(operation: Operation) -> bool:
    """A subclass that replaces a built-in operation's code must declare its geometry itself."""
    if is_unmodified(operation) or _declares_own_move(operation):
        return operation.keeps_geometry or _has_move(operation)
    is_inherited = isinstance(operation, BuiltinOperation) and not operation._is_overridden("keeps_geometry")
    return operation.keeps_geometry and ("keeps_geometry" in vars(operation) or not is_inherited)
