"""Refusing the flags that have no effect on a source, once it is known whether that has videos."""

from __future__ import annotations

from argparse import Namespace

from ...dataset_format.common.errors import UsageError
from ...fields.image.field import ImageField
from ...fields.video.field import VideoField
from ..console import warn
from ..sources.base import Source

_IMAGE_FLAGS = {"mode": "--mode", "background": "--background", "apply_orientation": "--no-orientation"}


def check_video_flags(arguments: Namespace, source: Source) -> None:
    kinds = {type(field) for field in source.fields.values()}
    if VideoField not in kinds:
        if arguments.fps is not None:
            raise UsageError(f"--fps is for videos, but the fields are {', '.join(source.fields)}. Leave it out")
        if arguments.videos and "fps" not in source.metadata:  # A robot's episodes need no camera.
            warn("--videos has no effect, since no column or member holds videos")
    elif ImageField not in kinds:
        for name, flag in _IMAGE_FLAGS.items():
            if getattr(arguments, name) not in (None, "RGB"):
                raise UsageError(f"{flag} is for images. Videos are stored upright and in RGB, so leave it out")
