"""Files that appear whole or not at all, and the settings and fingerprints that say what they hold."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from hubert_lightning.errors import UserError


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


def flatten(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted name. List items count from 1."""
    if isinstance(settings, list | tuple):
        settings = dict(enumerate(settings, 1))
    if not isinstance(settings, Mapping):
        return {prefix.removesuffix("."): settings}
    return {name: leaf for key, value in settings.items() for name, leaf in flatten(value, f"{prefix}{key}.").items()}


def require_same_settings(place: object, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse to continue work that was begun with other settings, and name them."""
    old, new = flatten(stored), flatten(wanted)
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    if changed:
        changes = ", ".join(f"{name}={old.get(name)} (now {new.get(name)})" for name in changed[:5])
        raise UserError(f"{place} was made with {changes}. Restore that, or choose another output path.")


def require_format(place: object, header: Mapping[str, Any], kind: str, version: int) -> None:
    """Refuse a file of another kind, or one written by a later release."""
    if header.get("format") != kind:
        raise UserError(f"{place} is not a hubert-lightning {kind}.")
    if header["version"] > version:
        raise UserError(f"{place} has {kind} format {header['version']}, newer than {version}: upgrade hubert-lightning.")
