"""Writing a folder of shards, one at a time, from any number of processes, across restarts."""

import hashlib
import io
import shutil
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from hubert_lightning.corpus.shards import FORMAT_VERSION, INDEX_FILE, METADATA_FILE, sample_key, shard_name
from hubert_lightning.errors import UserError
from hubert_lightning.settings.resume_guard import require_same_settings
from hubert_lightning.system.files import (
    atomic_write,
    fingerprint,
    read_json,
    remove_partials,
    write_json,
)

RECEIPTS_FOLDER = ".receipts"
SETTINGS_FILE = "settings.json"


@dataclass(frozen=True)
class Sample:
    fields: dict[str, bytes]
    """The tar members, by extension. `json` is required, on one line."""
    row: dict[str, int] = field(default_factory=dict)
    """The utterance's entries in the index."""


@dataclass(frozen=True)
class Part:
    """One of `count` workers that share a job. It takes the shards whose number is `index` modulo `count`."""

    index: int = 0
    count: int = 1


def stored_settings(folder: Path, kind: str) -> dict[str, Any] | None:
    """Those with which a folder was begun or finished, if it was."""
    if (header := folder / f"{kind}.json").exists():
        return read_json(header)["settings"]
    begun = folder / RECEIPTS_FOLDER / SETTINGS_FILE
    return read_json(begun) if begun.exists() else None


def stored_notes(folder: Path, shards: Iterable[int]) -> Iterator[tuple[int, Any]]:
    """Of those of the shards that an unfinished folder has finished."""
    receipts = ((shard, _receipt(folder, shard)) for shard in shards)
    return ((shard, read_json(path)["notes"]) for shard, path in receipts if path.exists())


def _receipt(folder: Path, shard: int) -> Path:
    return folder / RECEIPTS_FOLDER / f"{shard:06d}.json"


class ShardWriter:
    """A finished shard leaves a receipt. `seal` gathers the receipts into the index and writes the header last."""

    def __init__(self, folder: Path, kind: str, settings: dict[str, Any]) -> None:
        self.folder, self.kind, self.settings = folder, kind, settings
        self._header = folder / f"{kind}.json"
        self._receipts = folder / RECEIPTS_FOLDER
        begun = self._receipts / SETTINGS_FILE
        if self.sealed:
            require_same_settings(folder, read_json(self._header)["settings"], settings)
            shutil.rmtree(self._receipts, ignore_errors=True)
        elif begun.exists():
            require_same_settings(folder, read_json(begun), settings)
        elif folder.exists() and any(path != self._receipts for path in folder.iterdir()) and not begun.exists():
            raise UserError(f"{folder} already holds other files. Choose a new or empty folder.")
        else:
            write_json(begun, settings)

    @property
    def sealed(self) -> bool:
        return self._header.exists()

    def missing(self, num_shards: int, part: Part | None = None) -> list[int]:
        """The shards that are still to be written."""
        part = part or Part()
        share = range(part.index, num_shards, part.count)
        return [] if self.sealed else [shard for shard in share if not self._receipt(shard).exists()]

    def write(self, shard: int, samples: Iterable[Sample], notes: Any = None) -> None:
        """`notes` is stored once `samples` is used up, so a generator of samples may fill it in as it goes."""
        path = self.folder / shard_name(shard)
        rows, metadata = [], []
        with atomic_write(path) as file, tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as tar:
            for position, sample in enumerate(samples):
                rows.append({"offset": file.tell(), **sample.row})
                metadata.append(sample.fields["json"].decode())
                for extension, data in sample.fields.items():
                    member = tarfile.TarInfo(f"{sample_key(shard, position)}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        with path.open("rb") as written:
            checksum = hashlib.file_digest(written, "sha256").hexdigest()
        entry = {"utterances": len(rows), "bytes": path.stat().st_size, "sha256": checksum}
        columns = {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}
        write_json(self._receipt(shard), {"entry": entry, "columns": columns, "metadata": metadata, "notes": notes})

    def forget(self, shard: int) -> None:
        """Have a shard written again."""
        self._receipt(shard).unlink()

    def notes(self, num_shards: int) -> Iterator[Any]:
        return (read_json(self._receipt(shard))["notes"] for shard in range(num_shards))

    def seal(self, num_shards: int, summary: dict[str, Any]) -> None:
        entries = []
        columns: dict[str, list[np.ndarray]] = {}
        with atomic_write(self.folder / METADATA_FILE) as file:
            for shard in range(num_shards):
                receipt = read_json(self._receipt(shard))
                entries.append(receipt["entry"])
                file.writelines(f"{line}\n".encode() for line in receipt["metadata"])
                for name, values in receipt["columns"].items():
                    columns.setdefault(name, []).append(np.array(values, dtype=np.int64))
        with atomic_write(self.folder / INDEX_FILE) as file:
            file.write(safetensors.numpy.save({name: np.concatenate(parts) for name, parts in columns.items()}))
        remove_partials(self.folder)
        header = {"format": self.kind, "version": FORMAT_VERSION, "fingerprint": fingerprint(entries)}
        write_json(self._header, {**header, "settings": self.settings, **summary, "shards": entries})
        shutil.rmtree(self._receipts)

    def _receipt(self, shard: int) -> Path:
        return _receipt(self.folder, shard)
