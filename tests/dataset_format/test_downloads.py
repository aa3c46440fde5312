"""Ranges that are written to a file as they arrive."""

import errno
import io
from types import SimpleNamespace

import pytest

from stoker.dataset_format.remote.objects import Download
from stoker.dataset_format.remote.rules import StoreRules

DATA = bytes(range(256)) * 10_000


def system_that(reply):
    return StoreRules(SimpleNamespace(cat_file=lambda path, start, end: reply(DATA[start:end])))


SOUND = system_that(lambda data: data)


def test_an_attempt_replaces_what_a_short_one_wrote():
    target = io.BytesIO()
    target.write(b"head")
    with Download(7, len(DATA), target) as download:
        with pytest.raises(OSError, match="100 bytes came"):
            download.attempt(system_that(lambda data: bytes(100)), "object")
        download.attempt(SOUND, "object")
    assert target.getvalue() == b"head" + DATA[7:]


def test_a_reply_that_is_too_long_does_not_outgrow_its_place():
    target = io.BytesIO()
    with Download(0, 1_500_000, target) as download, pytest.raises(OSError, match="more than 1,500,000 bytes"):
        download.attempt(system_that(lambda data: DATA), "object")
    assert len(target.getvalue()) <= 1_500_000


def test_a_late_reply_does_not_overwrite_that_of_a_later_attempt():
    def overtaken(data):
        download.attempt(SOUND, "object")
        return bytes(len(data))

    target = io.BytesIO()
    with Download(0, 1000, target) as download, pytest.raises(TimeoutError):
        download.attempt(system_that(overtaken), "object")
    assert target.getvalue() == DATA[:1000]


def test_nothing_is_written_after_the_end():
    target = io.BytesIO()
    with Download(0, 1000, target) as download:
        pass
    with pytest.raises(TimeoutError):
        download.attempt(SOUND, "object")
    assert not target.getvalue()


def test_an_error_of_the_file_is_not_one_of_the_request():
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    download = Download(0, 1000, Full())
    download.attempt(SOUND, "object")
    with pytest.raises(OSError, match="No space"), download:
        pass
