"""Finding a file whose name differs from the one given only in Unicode form, or in the case of its extension."""

import os
import unicodedata
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and most text files hold the two as one character."""
    return unicodedata.normalize("NFC", name)


def plain_file_name(name: str) -> str:
    """The same for names that match."""
    stem, dot, extension = composed(name).rpartition(".")
    return stem + dot + extension.lower() if dot else extension


def find_file(path: str | Path) -> Path | None:
    """The path as the disk spells it. None if no name matches, or several do."""
    path = Path(path)
    if os.path.exists(path):  # noqa: PTH110 - Path.exists raises where a folder cannot be entered
        return path
    if path.parent != path and (folder := find_file(path.parent)):
        with suppress(OSError):
            matches = _names_in(folder.absolute(), folder.stat().st_mtime_ns).get(plain_file_name(path.name), [])
            return folder / matches[0] if len(matches) == 1 else None
    return None


@lru_cache(maxsize=64)
def _names_in(folder: Path, changed_at: int) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name in os.listdir(folder):  # noqa: PTH208
        names[plain_file_name(name)].append(name)
    return names
