"""Paths and URLs as text: telling them apart, sorting them, and hiding the credentials in them."""

from __future__ import annotations

import os
import re

from ..common.errors import UsageError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:_-]+://")
# The `user:password@` of a URL. The password may hold slashes, because secret keys often do and users do not escape
# them. A colon is not taken to start a password if it starts a port number or the `::` of a chained URL.
# Azure and Oracle write a bucket in that place, as in `abfss://container@account...`, which is part of the name.
_NOT_A_BUCKET = "".join(rf"(?!(?<=\b{protocol}://)[\w$.-]+@)" for protocol in ("abfs", "abfss", "az", "oci"))
_CREDENTIALS = re.compile(rf"(?<=://){_NOT_A_BUCKET}([^/\s]*|[^/\s:@\[]+:(?!\d+/|:)[^@\s]*)@")
_QUERY = re.compile(r"\?([^\s=?]*=\S*)")
_RANGE = re.compile(r"\{(\d{1,6})\.\.(\d{1,6})\}")
_CHOICES = re.compile(r"\{([^{}]*,[^{}]*)\}")


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def location_text(location: object) -> str:
    """A path or a URL as text. A `file://` URL becomes its path, so that it works without fsspec."""
    if not isinstance(location, str | os.PathLike):
        raise UsageError(f"a dataset is named by a path, a URL or a list of them, not by a {type(location).__name__}")
    return os.fsdecode(location).removeprefix("file://")


def public_name(location: str) -> str:
    """The location as messages may show it: a URL loses its user, password and query, which may be credentials."""
    return without_credentials(location) if is_url(location) else location


def without_credentials(text: str) -> str:
    return _QUERY.sub("", _CREDENTIALS.sub("", text))


def credentials_in(url: str) -> list[str]:
    """The passwords and query values of a URL. A user name without a password counts, since it may be a token."""
    passwords = [login.partition(":")[2] or login for login in _CREDENTIALS.findall(url)]
    return passwords + [pair.partition("=")[2] for query in _QUERY.findall(url) for pair in query.split("&")]


def is_signed(location: str) -> bool:
    """Whether a URL has a query. That is usually a signature, which gives access to no other object."""
    return is_url(location) and _QUERY.search(location) is not None


def is_pattern(location: str) -> bool:
    return any(character in public_name(location) for character in "*?[")


def expand_braces(location: str) -> list[str]:
    """The names that `part-{000..127}` or `{train,extra}` stands for, as in a shell. A URL's query is left alone."""
    searched = _QUERY.sub("", location) if is_url(location) else location
    if match := _RANGE.search(searched):
        choices = [f"{number:0{len(match[1])}}" for number in range(int(match[1]), int(match[2]) + 1)]
    elif match := _CHOICES.search(searched):
        choices = match[1].split(",")
    else:
        return [location]
    return [name for choice in choices for name in expand_braces(location.replace(match[0], choice, 1))] or [location]


def natural_order(location: str) -> tuple[list[str | int], str]:
    """A sort key that puts part-9 before part-10, and is the same on every system."""
    parts = re.split("([0-9]+)", location)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], location
