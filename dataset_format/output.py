"""Where a builder's bytes go."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator

from .atomic import atomic_write
from .builder import FileBuilder
from .description import Description
from .errors import StokerError

_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


@contextlib.contextmanager
def build_file(path: str, schema: Description) -> Iterator[FileBuilder]:
    """A builder whose file takes the name `path` when the block ends well. Call `finish` within it."""
    try:
        # The index is spooled beside the output, since the system's temporary folder is often memory.
        with atomic_write(path) as file, tempfile.TemporaryFile(dir=os.path.dirname(file.name)) as spool:
            yield FileBuilder(file, spool, schema)
    except OSError as error:
        advice = "Free some space or write elsewhere" if error.errno in _NO_ROOM else "Check the folder and its rights"
        raise StokerError(f"cannot write {path}: {error.strerror or error}. {advice}") from error
