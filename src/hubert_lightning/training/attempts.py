"""When each process of a stage worked, on which GPU and with which code. Pre-emption makes many such attempts."""

import hashlib
import secrets
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hubert_lightning.settings.classes import imported_files
from hubert_lightning.system.files import fingerprint, read_json, write_json

ATTEMPTS_FOLDER = "attempts"
PACKAGE = Path(__file__).parents[1]
HEARTBEAT_SECONDS = 60.0


@dataclass
class Attempt:
    start: float
    end: float
    code: str
    gpu: str | None = None


@contextmanager
def recorded_attempt(folder: Path) -> Iterator[None]:
    """The record is renewed as the work goes on, so a process that is killed loses a minute of it at most."""
    path, stopped = folder / ATTEMPTS_FOLDER / f"{secrets.token_hex(6)}.json", threading.Event()
    attempt = Attempt(time.time(), time.time(), _loaded_code())

    def renew() -> None:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)  # a stage that needs no torch does not load it
        if cuda and cuda.is_initialized():
            attempt.gpu = cuda.get_device_name()
        attempt.end = time.time()
        with suppress(OSError):  # a full disk is for the work itself to report
            write_json(path, asdict(attempt))

    def beat() -> None:
        while not stopped.wait(HEARTBEAT_SECONDS):
            renew()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        renew()


def read_attempts(folder: Path) -> list[Attempt]:
    """The oldest first."""
    found = [Attempt(**read_json(path)) for path in (folder / ATTEMPTS_FOLDER).glob("[!.]*.json")]
    return sorted(found, key=lambda attempt: attempt.start)


def installed_code() -> dict[str, Any]:
    """The version, and a digest of each source file, the user's own classes included."""
    own = sorted(PACKAGE.rglob("[!.]*.py"))  # an editor's lock files start with a dot
    paths = {str(path.relative_to(PACKAGE)): path for path in own} | {str(path): path for path in imported_files()}
    files = {name: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for name, path in paths.items()}
    return {"version": version("hubert-lightning"), "files": files}


def code_name(code: dict[str, Any]) -> str:
    """Two checkouts of one version may differ. Where the files lie has no say."""
    return f"{code['version']} ({fingerprint(sorted(code['files'].values()))[:8]})"


@cache
def _loaded_code() -> str:
    """Edits that are made while a process runs do not reach it."""
    return code_name(installed_code())
