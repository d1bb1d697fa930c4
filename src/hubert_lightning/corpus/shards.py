"""Reading a folder of WebDataset shards through its index. Corpora and label sets are both stored this way."""

import hashlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import safetensors.numpy

from hubert_lightning.corpus.storage import file_size, read_bytes
from hubert_lightning.errors import UserError
from hubert_lightning.files import require_format

FORMAT_VERSION = 1
INDEX_FILE = "index.safetensors"
METADATA_FILE = "utterances.jsonl"
TAR_BLOCK, TAR_NAME, TAR_SIZE = 512, slice(0, 100), slice(124, 135)
CHECKS_AT_ONCE = 16  # each waits on the network or the file server
READ_BYTES = 1 << 22  # the most that one read fetches, unless a single utterance is larger


def shard_name(shard: int) -> str:
    return f"shard-{shard:06d}.tar"


def sample_key(shard: int, position: int) -> str:
    """Keys are generated because WebDataset ends a key at its first dot. The user's id is in the sample's JSON."""
    return f"{shard:06d}-{position:06d}"


def _members(data: bytes, shard: str) -> Iterator[dict[str, Any]]:
    """The files in a stretch of a shard, of which the caller checks the names.

    `tarfile` would take a third of a loader's time, to copy them in small steps and parse fields that are never set.
    """
    place = 0
    while data[place : place + 1] not in (b"", b"\0"):  # zeros end a tar file
        header, place = data[place : place + TAR_BLOCK], place + TAR_BLOCK
        name, size = header[TAR_NAME].rstrip(b"\0").decode(), int(header[TAR_SIZE], 8)
        if not 0 <= size <= len(data) - place:
            raise EOFError
        yield {"fname": name, "data": data[place : place + size], "__url__": shard}
        place += size + -size % TAR_BLOCK


class ShardSet:
    """Utterances are numbered from 0 across the shards, in the order stored."""

    kind: ClassVar[str]
    made_by: ClassVar[str]

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        try:
            self.header: dict[str, Any] = json.loads(read_bytes(self.location, f"{self.kind}.json"))
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(f"{self.location} holds no finished {self.kind}. Make it with `{self.made_by}`.") from None
        except ValueError as error:
            raise UserError(f"{self.location}/{self.kind}.json is damaged: {error}") from None
        require_format(self.location, self.header, self.kind, FORMAT_VERSION)
        self.fingerprint: str = self.header["fingerprint"]
        self.shards: list[dict[str, Any]] = self.header["shards"]
        self.shard_starts = np.cumsum([0] + [shard["utterances"] for shard in self.shards])

    @classmethod
    def exists(cls, location: str | os.PathLike[str]) -> bool:
        try:
            return file_size(os.fspath(location), f"{cls.kind}.json") > 0
        except (FileNotFoundError, NotADirectoryError):
            return False

    def __len__(self) -> int:
        return int(self.shard_starts[-1])

    @cached_property
    def index(self) -> dict[str, np.ndarray]:
        """Columns with a row per utterance. `offset` is the byte at which it starts in its shard."""
        try:
            columns = safetensors.numpy.load(read_bytes(self.location, INDEX_FILE))
        except (FileNotFoundError, safetensors.SafetensorError) as error:
            raise self._damaged(INDEX_FILE, f"cannot be read ({error})") from None
        if len(columns["offset"]) != len(self):
            raise self._damaged(INDEX_FILE, "belongs to another folder")
        return columns

    def metadata(self) -> Iterator[dict[str, Any]]:
        """Each utterance's JSON in order, from a copy kept beside the shards, so that no audio is read."""
        rest = b""
        try:
            for block in self._blocks(METADATA_FILE):
                *lines, rest = (rest + block).split(b"\n")
                yield from map(json.loads, lines)
        except (FileNotFoundError, ValueError) as error:
            raise self._damaged(METADATA_FILE, f"cannot be read ({type(error).__name__})") from None

    def utterances_of(self, shard: int) -> range:
        return range(self.shard_starts[shard], self.shard_starts[shard + 1])

    def samples(self, numbers: range | np.ndarray) -> Iterator[dict[str, Any]]:
        """The given utterances as WebDataset samples of undecoded fields. Neighbours are fetched in one read."""
        numbers = np.asarray(numbers, dtype=np.int64)
        shards = np.searchsorted(self.shard_starts, numbers, side="right") - 1
        blocks = self.index["offset"][numbers] // READ_BYTES
        breaks = (np.diff(numbers) != 1) | (np.diff(shards) != 0) | (np.diff(blocks) != 0)
        for run in np.split(np.arange(len(numbers)), np.flatnonzero(breaks) + 1):
            if len(run):
                yield from self._read_run(int(shards[run[0]]), int(numbers[run[0]]), len(run))

    def check(self, reread: bool = False) -> None:
        """Refuse missing, cut and swapped shards. With `reread`, also compare every byte with its checksum."""
        with ThreadPoolExecutor(CHECKS_AT_ONCE) as pool:
            list(pool.map(partial(self._check_shard, reread=reread), range(len(self.shards))))

    def _check_shard(self, number: int, reread: bool) -> None:
        shard, name = self.shards[number], shard_name(number)
        try:
            size = file_size(self.location, name)
        except FileNotFoundError:
            raise self._damaged(name, "is missing") from None
        if size != shard["bytes"]:
            raise self._damaged(name, f"has {size} bytes where the index says {shard['bytes']}")
        first_key = sample_key(number, 0).encode()  # a tar file begins with its first member's name
        if shard["utterances"] and read_bytes(self.location, name, (0, len(first_key))) != first_key:
            raise self._damaged(name, "holds another shard's utterances")
        if reread and self._checksum(name) != shard["sha256"]:
            raise self._damaged(name, "does not match its checksum")

    def _blocks(self, name: str) -> Iterator[bytes]:
        size = file_size(self.location, name)
        for start in range(0, size, READ_BYTES):
            yield read_bytes(self.location, name, (start, min(size, start + READ_BYTES)))

    def _checksum(self, name: str) -> str:
        digest = hashlib.sha256()
        for block in self._blocks(name):
            digest.update(block)
        return digest.hexdigest()

    def _read_run(self, shard: int, first: int, count: int) -> list[dict[str, Any]]:
        from webdataset.tariterators import group_by_keys  # imports torch

        name, offsets, after = shard_name(shard), self.index["offset"], first + count
        end = offsets[after] if after < self.shard_starts[shard + 1] else self.shards[shard]["bytes"]
        try:
            data = read_bytes(self.location, name, (int(offsets[first]), int(end)))
            samples = list(group_by_keys(_members(data, name)))
        except (FileNotFoundError, EOFError, ValueError) as error:
            raise self._damaged(name, f"cannot be read ({type(error).__name__})") from None
        position = first - int(self.shard_starts[shard])
        if [sample["__key__"] for sample in samples] != [sample_key(shard, position + i) for i in range(count)]:
            raise self._damaged(name, "does not hold the utterances that the index lists")
        return samples

    def _damaged(self, name: str, fault: str) -> UserError:
        remedy = f"Restore it, or run `{self.made_by}` into a new folder."
        return UserError(f"{self.location.rstrip('/')}/{name} {fault}. {remedy}")
