"""Recognising what a failed download leaves in place of a file: a Git LFS pointer, or a web page."""

from __future__ import annotations

import re

_LFS_START = b"version https://git-lfs"
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html[\s>])", re.IGNORECASE)


def failed_download(head: bytes) -> str | None:
    """What a file that starts with `head` is and what to do about it, or None if it is neither of the two."""
    if head.startswith(_LFS_START):
        return "a Git LFS pointer, and not the file that it stands for. Run `git lfs pull` in its repository"
    if _WEB_PAGE.match(head):
        return "a web page, such as a login or an error page. Use the URL that downloads the file"
    return None
