"""Files that appear whole or not at all, and the settings and fingerprints that say what they hold."""

import errno
import fcntl
import hashlib
import json
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from hubert_lightning.errors import UserError

RUN_FILE = "run.json"


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, flush to the disk, then rename, so that a crash leaves the old file as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Delete what killed writers left behind. Call it only when nothing else writes to the folder."""
    for partial in folder.glob(".*.partial"):
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def fingerprint(value: Any) -> str:
    """A short digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def require_format(place: object, header: Mapping[str, Any], kind: str, version: int) -> None:
    """Refuse a file of another kind, or one written by a later release."""
    if header.get("format") != kind:
        raise UserError(f"{place} is not a hubert-lightning {kind}.")
    if header["version"] > version:
        raise UserError(
            f"{place} has {kind} format {header['version']}, newer than {version}: upgrade hubert-lightning."
        )


@contextmanager
def sole_writer(folder: Path, patience_seconds: float = 10.0) -> Iterator[None]:
    """Hold the folder against other processes. The kernel drops the lock when its holder dies."""
    folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + patience_seconds
    with (folder / ".lock").open("w") as lock:
        while True:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except (BlockingIOError, PermissionError):
                if time.monotonic() > deadline:
                    raise UserError(f"Another process is working in {folder}. Wait for it, or stop it.") from None
                time.sleep(0.1)
            except OSError:  # some cluster file systems have no locks
                break
        yield


def has_writer(folder: Path) -> bool:
    """Whether another process holds `sole_writer`."""
    try:
        with (folder / ".lock").open() as lock:
            fcntl.lockf(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.EAGAIN, errno.EACCES)
    return False
