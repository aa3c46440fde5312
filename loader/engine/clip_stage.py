"""The stages of clips. `ClipStage` chooses each sample's frames, finds their bytes, and runs them as images.

A stored video is laid out like a dataset of images, so each frame becomes a segment of one sample, which the workers
locate and verify as they do any other. Only the chosen frames are read and checked.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError, StokerError
from ...dataset_format.common.memory import Array, array_address, bytes_at
from ...dataset_format.compose.storage import ComposedStorage, windows_of
from ...dataset_format.layout import ALIGNMENT, POINTER_OFFSET_MASK, VALUE_HEADER_SIZE, Buffer
from ...dataset_format.read.storage import SEGMENT, Resident, Storage
from ...fields.video.record import FRAME_ROW, PACKETS
from ...fields.video.stored import MISFIT, ReadRange, Run, StoredVideo, misfits
from ...pipeline.clips import ClipFollower, ClipOperation, ClipRequest, clip_of
from ...pipeline.memory import DATA, DATA_SIZE, FRAMES
from ...pipeline.planning.step import Step
from ..workers.frame_segments import inspect_rows, point_at_frames, request_pages
from ..workers.locator import storage_states
from ..workers.step_table import StepRun
from .batch import Batch
from .batch_stage import BatchStage, gathered_records
from .buffers import Allocator
from .sample_stage import RunningJob, SampleStage, run_all

# Of a frame's two records, only the image has values.
_FRAME_CHECKS = np.array([1, 0], np.uint8)


class BatchVideos:
    """The videos that one field has in a batch, whether they are in memory or still in their files."""

    def __init__(self, step: Step, operation: ClipOperation, batch: Batch) -> None:
        source = operation._source
        self._step, self._batch, self._source = step, batch, source
        self.states = states = batch.states_of(source)
        offset = source.storage.description.record_offset(source.number)
        self.records = gathered_records(states, offset, source.entry.record_type)
        self._keys = batch.keys ^ np.uint64(operation._stream)

    @property
    def request(self) -> ClipRequest:
        """It is not kept: it refers to this object, and such a cycle would keep the batch's buffers from their pool."""
        indices = self._batch.indices
        windows = windows_of(self._source.storage, self._source.number, indices)
        return ClipRequest(indices, self._keys, self.records, self.states, windows, self.video, self.failure)

    def locate(self) -> None:
        """Check the records, and find where each video's value starts."""
        starts = (self.records["data_ptr"].astype(np.int64) & POINTER_OFFSET_MASK) + VALUE_HEADER_SIZE
        is_misfit = misfits(self.records, self.states[:, DATA_SIZE] - starts) | (starts % ALIGNMENT != 0)
        if is_misfit.any():
            raise self.failure(CorruptDatasetError(MISFIT), int(is_misfit.argmax()))
        #: Where each value is in memory, or would be if it had been read.
        self.addresses = self.states[:, DATA] + starts
        #: For the positions whose video was left in its file, the function that reads a part of the value.
        self.unread = {sample: self._file_reader(sample, *place) for sample, place in self._unread_places()}

    def video(self, sample: int) -> StoredVideo:
        record = self.records[sample]
        read = self.unread.get(sample) or partial(_read_memory, int(self.addresses[sample]))
        return StoredVideo(record, read, partial(self.failure, sample=sample))

    def failure(self, error: str | BaseException, sample: int) -> StokerError:
        if isinstance(error, CorruptDatasetError):  # A file that was cut short names itself, but not the sample.
            error = CorruptDatasetError(error.cause)
        return self._step.failure(error, int(self._batch.indices[sample]))

    def _unread_places(self) -> Iterator[tuple[int, tuple[Storage, int]]]:
        """The storage and the entry of the batch, for each sample whose storage reads its video in ranges."""
        storage, number, count = self._source.storage, self._source.number, len(self._batch)
        if not isinstance(storage, ComposedStorage):
            yield from ((sample, (storage, sample)) for sample in range(count * storage.skips_values_of(number)))
            return
        assert self._batch.resident.routes is not None
        first, origins = storage.lane_number(number) * count, storage.reader.origins
        for sample, origin in enumerate(self._batch.resident.routes.origin_of[first : first + count].tolist()):
            leaf, picks = origins[origin]
            if leaf.skips_values_of(picks[number].number or 0):
                yield sample, (leaf, first + sample)

    def _file_reader(self, sample: int, storage: Storage, entry: int) -> ReadRange:
        resident = self._batch.resident
        segment = resident.segments[resident.segment_of[entry]]
        shard = storage.shard_number(int(segment["first_index"]))
        offset = int(self.addresses[sample] - segment["data"] + segment["start"])
        return lambda start, stop, is_retry: storage.read_range(shard, offset + start, offset + stop, is_retry)


def _read_memory(address: int, start: int, stop: int, is_retry: bool) -> Buffer:
    return bytes_at(address + start, stop - start).data


class ChosenFrames:
    """The frames of a batch's clips, as segments. `numbers` has a row for each sample."""

    def __init__(self, videos: BatchVideos, numbers: Array, batch: Batch) -> None:
        self.videos, self.numbers = videos, numbers
        self.has_packets = videos.records["codec"] == PACKETS
        self._verified = np.frombuffer(bytearray(numbers.size), np.uint8)
        self._fetched: dict[int, list[Run]] = {}
        self.segments = np.frombuffer(bytearray(numbers.size * SEGMENT.itemsize), SEGMENT)
        own = self.segments.reshape(numbers.shape)
        point_at_frames(own, numbers, batch.indices, videos.records, videos.addresses, array_address(self._verified))
        if len(videos.unread) < len(batch):
            request_pages(np.delete(own, list(videos.unread), 0).ravel() if videos.unread else self.segments)
        run_all(batch.threads.fetchers, (partial(self._fetch, sample, own[sample], batch) for sample in videos.unread))
        self.times = np.empty(numbers.shape)
        if (sample := inspect_rows(own, videos.records, self.times)) >= 0:
            list(self.runs(sample))  # Checking in Python gives an error that names the frame.
            raise videos.failure(CorruptDatasetError("it changed while it was read"), sample)

    def runs(self, sample: int) -> Iterator[Run]:
        """The checked bytes of a sample's distinct frames, in their order."""
        if sample in self._fetched:
            return iter(self._fetched[sample])
        return self.videos.video(sample).runs(np.unique(self.numbers[sample]))

    def _fetch(self, sample: int, segments: Array, batch: Batch) -> None:
        """Read a sample's frames from its file, and point its segments at them."""
        runs, places = [], []
        for run in self.runs(sample):
            batch.cancellation.check()
            runs.append(run)
            data, start = array_address(np.frombuffer(run.data, np.uint8)), int(run.rows["offset"][0])
            rows = range(array_address(run.rows), array_address(run.rows) + run.rows.nbytes, FRAME_ROW.itemsize)
            places += [(row, data, start, start + len(run.data), 0) for row in rows]
        self._fetched[sample] = runs
        table = np.array(places)[np.unique(self.numbers[sample], return_inverse=True)[1]]
        for name, column in zip(("rows", "data", "start", "stop", "verified"), table.T, strict=True):
            segments[name] = column


class ClipStage(SampleStage):
    """Runs one output's per-sample steps on the frames of its clips. The batch's samples must have been located."""

    def __init__(self, run: StepRun, allocator: Allocator, num_workers: int) -> None:
        self._decoder = run.steps[0]
        clip, frames = clip_of(self._decoder.source), self._decoder.source.storage
        assert clip is not None
        self.clip, self.num_frames = clip, math.prod(clip._axes)
        super().__init__([run], frames, allocator.with_rows(self.num_frames), num_workers, _FRAME_CHECKS)

    def run(self, batch: Batch) -> None:
        videos, count = BatchVideos(self._decoder, self.clip, batch), self.num_frames
        videos.locate()
        clips = self.clip._pick(videos.request, batch.clips.get(self.clip._leader_name))
        numbers = clips.numbers.reshape(len(batch), count)
        chosen = ChosenFrames(videos, np.ascontiguousarray(numbers, np.int64), batch)
        resident = Resident(chosen.segments, np.arange(numbers.size, dtype=np.int64), chosen)
        states = storage_states(resident)
        states.reshape(len(batch), count, -1)[..., FRAMES] = videos.states[:, FRAMES, None]
        repeated = {name: getattr(batch, name).repeat(count, 0) for name in ("indices", "keys", "frames")}
        try:
            super().run(replace(batch, resident=resident, storage_state=states, **repeated))
        except CorruptDatasetError as error:
            for sample in np.flatnonzero(batch.indices == error.sample).tolist():
                list(chosen.runs(sample))  # Checking in Python gives an error that names the frame.
            raise
        batch.clips[self._decoder.output] = clips._replace(times=chosen.times.reshape(clips.numbers.shape))

    def _python_tasks(self, work: RunningJob, samples: Sequence[int]) -> list[Callable[[], None]]:
        """A clip of packets is one task, since its frames are decoded one after another."""
        chosen = work.batch.resident.owner
        assert isinstance(chosen, ChosenFrames)
        others = [frame for frame in samples if not chosen.has_packets[frame // self.num_frames]]
        clips = [partial(self._decode, work, chosen, sample) for sample in np.flatnonzero(chosen.has_packets).tolist()]
        return [*clips, *super()._python_tasks(work, others)]

    def _decode(self, work: RunningJob, chosen: ChosenFrames, sample: int) -> None:
        """Take each frame through its steps as soon as it is decoded, so that a thread holds only one."""
        from ...fields.video.packets import decode_runs
        from ...fields.video.pictures import CurrentFrame

        frames, places = range(sample * self.num_frames, (sample + 1) * self.num_frames), defaultdict(list)
        for frame, number in zip(frames, chosen.numbers[sample].tolist(), strict=True):
            places[number].append(frame)
        picture, decoded = CurrentFrame(), decode_runs(chosen.runs(sample), work.batch.cancellation.check)

        def in_turn() -> Iterator[int]:
            for number in sorted(places):
                picture.clear()
                try:
                    picture.show(*next(decoded))
                except Exception as error:
                    work.batch.cancellation.check()
                    raise chosen.videos.failure(error, sample) from error
                yield from places[number]

        self._interpreter.run_decoded(work, frames, picture.record, in_turn())


class ClipFollowingStage(BatchStage):
    """Runs a decoder that follows the frames of clips."""

    @property
    def clip(self) -> ClipFollower:
        assert isinstance(self.step.operation, ClipFollower)
        return self.step.operation

    def run(self, batch: Batch) -> None:
        request = BatchVideos(self.step, self.clip, batch).request
        batch.clips[self.step.output] = clips = self.clip._pick(request, batch.clips.get(self.clip._leader_name))
        try:
            batch.values[self.step.output] = self.clip._gather(request, clips)
        except CorruptDatasetError as error:
            raise self.step.failure(error) from None
