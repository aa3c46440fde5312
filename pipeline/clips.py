"""How clips go through a pipeline: a batch of B clips of T frames runs as a batch of B × T images.

The planner swaps a clip's decoder for the image decoder inside it, and its field for a `FrameStorage`. The per-sample
steps then see one frame at a time, with the random key of its sample. Before the first step that takes whole batches,
`Stacking` gives the batch its axis of frames. A video's record has a height and a width, as an image's does, so crops
are chosen, and followed by masks and boxes, once for each sample.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from ..dataset_format.common.errors import CorruptDatasetError, PipelineError, StokerError, UsageError
from ..dataset_format.common.memory import Array
from ..dataset_format.description import FieldEntry
from ..dataset_format.read.storage import Storage
from .builtin import BuiltinOperation
from .operation import Operation, StoredField
from .state import CHANNELS_BEFORE_TIME, Allocation, AssumedLayout, State


class Clips(NamedTuple):
    """The frames, or the rows of an array, that an output has in a batch."""

    #: Each frame's number in its video, and its time. Both have the shape (B, T) or (B, clips, T).
    numbers: Array
    times: Array | None
    #: The number of frames in each video.
    lengths: Array
    #: The frame from which offsets count, with a last axis of length 1.
    starts: Array
    #: The numbers before those outside the video were replaced.
    wanted: Array


class ClipRequest(NamedTuple):
    """What a `ClipOperation` is given for a batch. The arrays have a row for each sample."""

    indices: Array
    #: The random keys of this operation.
    keys: Array
    #: The records and the `storage_state` of its field.
    records: Array
    states: Array
    #: The first frame that each sample stands for, and the one after its last. That may lie past the video's end.
    windows: Array
    #: For a video field, this gives the `StoredVideo` of the sample at a position of the batch.
    video: Callable[[int], Any]
    #: This makes the error to raise, from a message or an exception and a sample's position in the batch.
    failure: Callable[[str | BaseException, int], StokerError]


class ClipOperation(BuiltinOperation):
    """The base of the decoders that choose frames or follow that choice. The loader calls their hooks itself."""

    is_decoder = True
    #: The output whose frames it follows: a name, True for the only one, or False for none.
    follow: str | bool = False

    #: False if it only describes the clips. Its output then needs no field of its own.
    _reads_field = True
    #: The name and the decoder of the output that `follow` refers to. The planner sets both.
    _leader_name = ""
    _leader: ClipOperation | None = None

    @property
    def _axes(self) -> tuple[int, ...]:
        """The axes that a sample has before those of one frame."""
        raise NotImplementedError

    def _frames(self) -> tuple[StoredField, Operation]:
        """The frames as a field of images, and their decoder. These are planned in place of this operation."""
        raise NotImplementedError

    @property
    def _depth(self) -> int:
        """The number of outputs in the line that it follows. They must run before it."""
        return 0 if self._leader is None else self._leader._depth + 1

    def _pick(self, request: ClipRequest, leader: Clips | None) -> Clips:
        """The frames of this output, without their times. Each number must be one that its video has."""
        raise NotImplementedError

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        _refuse_outside_loader()

    def generate_code(self) -> Callable[..., Any]:
        return _refuse_outside_loader


class ClipFollower(ClipOperation):
    """A decoder that gives something other than pixels for the frames of a clip."""

    def __init__(self, follow: str | bool = True) -> None:
        self.follow = checked_follow(follow)

    def _pick(self, request: ClipRequest, leader: Clips | None) -> Clips:
        assert leader is not None
        return leader

    def _gather(self, request: ClipRequest, clips: Clips) -> Array:
        """The whole batch."""
        raise NotImplementedError


def checked_follow(follow: Any) -> str | bool:
    if not isinstance(follow, str | bool):
        raise UsageError(f"follow must be the name of an output of clips, or True, not {follow!r}")
    return follow


def _refuse_outside_loader(*arguments: Any) -> NoReturn:
    raise PipelineError("it works only as the first step of a Loader's pipeline")


class FrameStorage(Storage):
    """The frames of a video field, as the steps of its pipeline see them. Each has the index of its video.

    It only describes them. The loader finds each batch's frames itself, since `clip` chooses them.
    """

    def __init__(self, clip: ClipOperation, fields: tuple[FieldEntry, ...]) -> None:
        videos = clip._source.storage
        super().__init__(videos.name, replace(videos.description, fields=fields), [])
        self.clip, self.size = clip, videos.size

    def path_of(self, index: int, field_number: int | None = None) -> str:
        return self.clip._source.storage.path_of(index, self.clip._source.number)

    def acquire(self, indices: Array) -> NoReturn:
        raise PipelineError("the frames of videos have no index of their own, so an operation cannot list them")

    def read_records(self, field_number: int) -> NoReturn:
        self.acquire(self.shard_bounds)

    def sample(self, index: int) -> NoReturn:
        """The loader asks for a sample only when compiled code could not use it, and a frame is then damaged."""
        raise CorruptDatasetError("a frame is damaged", self.path_of(index), index, self.description.field_names[0])

    def checked_samples(self, index: int, fields: Collection[int]) -> NoReturn:
        self.sample(index)


def reads_ranges(decoder: Operation, source: StoredField) -> bool:
    """Whether the decoder itself reads and checks what it uses of a video's value, which may be nothing."""
    is_sparing = isinstance(decoder, ClipOperation) or not getattr(decoder, "_reads_field", True)
    return is_sparing and source.entry.type == "video"


def clip_of(source: StoredField | None) -> ClipOperation | None:
    """The decoder that chose these frames, if the field is the frames of clips."""
    return source.storage.clip if source is not None and isinstance(source.storage, FrameStorage) else None


def field_of_samples(source: StoredField) -> StoredField:
    """The field that has a record for each sample. For the frames of clips, that is the field of their videos."""
    clip = clip_of(source)
    return source if clip is None else clip._source


def clip_axes(operation: Operation) -> tuple[int, ...]:
    """The axes of the clips that the operation's pipeline decodes. There are none if it decodes something else."""
    clip = clip_of(getattr(operation, "_source", None))
    return () if clip is None else clip._axes


def frame_state(operation: Operation, state: State) -> State:
    """If the operation is given whole clips, the state of one of their frames. Any other state is returned as it is."""
    axes = clip_axes(operation)
    if not axes or len(state.shape) <= 3:
        return state
    if state.layout is CHANNELS_BEFORE_TIME:
        return replace(state, shape=(state.shape[-4], *state.shape[-2:]), layout="chw")
    return replace(state, shape=state.shape[-3:])


def is_given_clips(operation: Operation, state: State) -> bool:
    """Whether the operation gets whole clips, whose layout is known."""
    return frame_state(operation, state) is not state and not isinstance(state.layout, AssumedLayout)


def check_for_torchvision(operation: Operation, state: State) -> None:
    """Refuse whole clips whose channels are not where torchvision looks for them. It would mix up their axes."""
    if is_given_clips(operation, state) and state._channel_axis != -3:
        raise PipelineError(
            f"torchvision takes clips as (T, C, H, W), but would be given {state}. Put ToTorchImage(time_first=True) "
            "before it, or run it on each frame, in a PythonTransform that comes before ToTensor and ToTorchImage"
        )


class Stacking(BuiltinOperation, builtin="Stacking"):
    """Turns the batch of all frames into a batch of clips, without copying."""

    keeps_geometry = True
    takes_any_size = True

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        return replace(previous_state, shape=(*clip_axes(self), *previous_state.shape)), None

    def generate_code(self) -> Callable[..., Any]:
        axes = clip_axes(self)
        return lambda frames, dst: frames.reshape(-1, *axes, *frames.shape[1:])

    def _describe(self) -> str:
        return f"{type(clip_of(self._source)).__name__}, stacking the frames"
