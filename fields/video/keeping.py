"""Storing a file's packets, and finding the keyframe from which each frame can be decoded.

A container's flags cannot be trusted for that. A frame of an open group of pictures needs the keyframe before its own,
a stream with intra refresh takes many frames to recover, and some files flag every packet. So a decoder like the
loader's is started at each flagged packet, and a frame gets the latest start that gave the plain decode's planes.
"""

from __future__ import annotations

import struct
from array import array
from typing import Any, NamedTuple

import av

from ...dataset_format.common.errors import UsageError
from .files import Shown, VideoFile
from .packets import PACKET, SETUP, PacketDecoder, Setup, stamped_packet
from .pictures import Converter, upright_size
from .store import VideoWriter

# H.264 and HEVC hold back at most 16 frames, so by this many packets a decoder has shown whether its start is good.
_MOST_TRIALS = 18
_NONE = -1
_WANTED = struct.Struct("<d3q")


class _Trial(NamedTuple):
    #: The number of the value that holds its setup.
    start: int
    decoder: PacketDecoder


class _Starts:
    """Compares what the trials give with the plain decode. Packets are known by their numbers."""

    def __init__(self) -> None:
        #: For each packet, the checksum of the frame that it began, and the best start for that frame.
        self.checksums, self.starts = array("q"), array("q")
        self._converter, self._proven = Converter(), 0
        self._trials: list[_Trial] = []
        #: The starts and checksums of trials' frames that the plain decode has not given yet.
        self._early: dict[int, list[tuple[int, int]]] = {}

    def begin(self, start: int, setup: Setup) -> None:
        if len(self._trials) == _MOST_TRIALS:
            del self._trials[1]
        self._trials.append(_Trial(start, PacketDecoder(setup)))

    def send(self, data: memoryview, is_keyframe: bool) -> None:
        self.checksums.append(_NONE)
        self.starts.append(_NONE)
        packet = stamped_packet(data, len(self.starts) - 1, is_keyframe)
        for trial in self._trials:
            self._add(trial, trial.decoder.send(packet))

    def compare(self, frames: list[Shown]) -> None:
        """Take frames of the plain decode, and end the trials that a later one has replaced."""
        for frame in (shown.frame for shown in frames):
            if frame.pts is None or self.checksums[frame.pts] != _NONE:
                raise _not_keepable("a packet holds several frames")
            self.checksums[frame.pts] = self._converter.checksum(frame)
            for start, checksum in self._early.pop(frame.pts, ()):
                self._judge(frame.pts, start, checksum)
        self.end_trials(self._proven)

    def end_trials(self, before: float) -> None:
        while self._trials and self._trials[0].start < before:
            trial = self._trials.pop(0)
            self._add(trial, trial.decoder.send(None))

    def _add(self, trial: _Trial, frames: list[av.VideoFrame]) -> None:
        for frame in frames:
            if frame.pts is not None:
                self._judge(frame.pts, trial.start, self._converter.checksum(frame))

    def _judge(self, number: int, start: int, checksum: int) -> None:
        if self.checksums[number] == _NONE:
            self._early.setdefault(number, []).append((start, checksum))
        elif self.checksums[number] == checksum:
            self.starts[number], self._proven = max(self.starts[number], start), max(self._proven, start)


def keep_packets(video: VideoFile, writer: VideoWriter) -> None:
    setup, starts = Setup.of(video.context), _Starts()
    values, wanted, final = array("q"), bytearray(), None  # The number of each packet's value, and the wanted frames.
    for packet, frames in video.steps():
        if packet is not None:
            setup, is_start = _updated(setup, packet, video.context), packet.is_keyframe or not values
            if is_start:
                starts.begin(writer.add_value(setup.to_bytes(), SETUP), setup)
            values.append(writer.add_value(memoryview(packet), PACKET))
            starts.send(memoryview(packet), is_start)
        starts.compare(frames)
        for final in (shown for shown in frames if shown.is_wanted):
            wanted += _WANTED.pack(final.time, final.frame.pts, *upright_size(final.frame, video.orientation))
    starts.end_trials(float("inf"))
    for time, number, height, width in _WANTED.iter_unpack(wanted):
        if (first := starts.starts[number]) == _NONE:
            raise _not_keepable(f"the packets alone do not give frame {len(writer)}")
        # A packet that begins no frame may hold the second field of the frame before it.
        has_rest = number + 1 < len(values) and starts.checksums[number + 1] == _NONE
        last, stamp = values[number + has_rest], values[number] - first
        writer.add_frame(time, first, last, (height, width), orientation=video.orientation, stamp=stamp)
    if final is not None:
        writer.duration = final.time + final.duration - _WANTED.unpack_from(wanted)[0]


def _updated(setup: Setup, packet: Any, context: Any) -> Setup:
    """Files that were joined may bring new parameters. A decoder may also find that it must hold back more frames."""
    if packet.has_sidedata("new_extradata"):
        setup = setup._replace(extradata=bytes(packet.get_sidedata("new_extradata")))
    return setup._replace(reorder_depth=context.reorder_depth) if packet.is_keyframe else setup


def _not_keepable(cause: str) -> UsageError:
    return UsageError(f"this video's packets cannot be kept, because {cause}. Use codec='tiled' or codec='tiled-jpeg'")
