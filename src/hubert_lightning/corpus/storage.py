"""Reading bytes from a local folder or, through fsspec, from a URL."""

import io
import logging
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from hubert_lightning.errors import UserError

log = logging.getLogger(__name__)

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.5

Result = TypeVar("Result")


def is_url(location: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://", location) is not None


def read_bytes(folder: str, name: str, span: tuple[int, int] | None = None) -> bytes:
    """A whole file, or bytes `span[0]` up to `span[1]` of it."""
    if not is_url(folder):
        with open(f"{folder or '.'}/{name}", "rb") as file:  # noqa: PTH123  # a Path costs as much as the read
            if span is None:
                return file.read()
            file.seek(span[0])
            return file.read(span[1] - span[0])

    def fetch(storage: Any, path: str) -> bytes:
        if span is None:
            return storage.cat_file(path)
        data = storage.cat_file(path, start=span[0], end=span[1])
        if len(data) != span[1] - span[0]:
            raise OSError(f"got {len(data)} bytes for the range {span}; the server must support range requests")
        return data

    return _with_retries(folder, name, fetch)


class Stretch(io.RawIOBase):
    """Part of a file as a file of its own, of which only what is read gets fetched."""

    def __init__(self, folder: str, name: str, first: int, size: int) -> None:
        self.folder, self.file, self.first, self.size, self.place = folder, name, first, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.place = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self.place, io.SEEK_END: self.size}[whence]
        return self.place

    def readinto(self, buffer: Any) -> int:
        end = min(self.size, self.place + len(buffer))
        if end <= self.place:
            return 0
        data = read_bytes(self.folder, self.file, (self.first + self.place, self.first + end))
        buffer[: len(data)] = data
        self.place += len(data)
        return len(data)


def file_size(folder: str, name: str) -> int:
    if not is_url(folder):
        return Path(folder, name).stat().st_size
    return _with_retries(folder, name, lambda storage, path: storage.size(path))


def _with_retries(folder: str, name: str, request: Callable[[Any, str], Result]) -> Result:
    import fsspec
    from aiohttp import ClientConnectionError

    url = f"{folder.rstrip('/')}/{name}"
    try:
        storage, path = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {url}: {error}") from error
    attempt = 1
    while True:
        try:
            return request(storage, path)
        except Exception as error:  # each storage library raises its own kinds
            # fsspec reports a failed connection as a missing file, with the real cause attached.
            cause = error.__cause__ or error
            status = getattr(cause, "status", 0)
            passing = isinstance(cause, ClientConnectionError | TimeoutError) or status == 429 or status >= 500
            if isinstance(error, FileNotFoundError) and not passing:
                raise
            if attempt == ATTEMPTS:
                raise UserError(f"Cannot read {url} after {ATTEMPTS} attempts: {cause}") from error
            log.warning("Reading %s failed (%s); trying again", url, cause)
            time.sleep(FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))
            attempt += 1
