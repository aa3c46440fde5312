"""Work on CUDA devices, on side streams, so that it overlaps with the training step.

A runner waits for its batch's device work to end before it hands the batch over. So a delivered
tensor is ready on any stream, and no pinned buffer is released while a copy still reads it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch


class SideStreams:
    """One stream for each CUDA device that a loader's pipelines name. No other device is touched."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}

    def begin_epoch(self, devices: Iterable[torch.device]) -> None:
        for device in devices:
            if device not in self._streams:
                # With a high priority, our short kernels do not queue behind a whole training step.
                self._streams[device] = torch.cuda.Stream(device, priority=-1)
            # Operations may use tensors, such as a module's weights, that the caller has just written.
            self._streams[device].wait_stream(torch.cuda.current_stream(device))

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Within the block this thread's CUDA work goes to the side streams. It is complete afterwards."""
        for stream in list(self._streams.values()):
            # The previous device is not restored afterwards. Runners are our own threads, and switching one back to
            # device 0 would create a CUDA context there, which takes GPU memory.
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        try:
            yield
        finally:
            for stream in list(self._streams.values()):
                stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def hand_over(self, values: Iterable[Any]) -> None:
        """Keep the allocator from reusing these tensors' memory while the caller's stream still works on them."""
        for value in values if self._streams else ():
            if isinstance(value, torch.Tensor) and value.is_cuda:
                value.record_stream(torch.cuda.current_stream(value.device))
            elif isinstance(value, tuple | list):
                self.hand_over(value)
            elif isinstance(value, Mapping):
                self.hand_over(value.values())
