"""Reading a folder of WebDataset shards through its index. Corpora and label sets are both stored this way."""

import hashlib
import io
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from typing import IO, Any, ClassVar

import numpy as np
import safetensors.numpy

from hubert_lightning.corpus.storage import Stretch, file_size, read_bytes
from hubert_lightning.errors import UserError
from hubert_lightning.system.files import require_format

FORMAT_VERSION = 1
INDEX_FILE = "index.safetensors"
METADATA_FILE = "utterances.jsonl"
TAR_BLOCK, TAR_NAME, TAR_SIZE = 512, slice(0, 100), slice(124, 135)
CHECKS_AT_ONCE = 16  # each waits on the network or the file server
READ_BYTES = 1 << 22  # the most that one read fetches, unless a single utterance is larger
LONG_BYTES = 1 << 20  # an utterance over this, or about a minute, can be read in part
PART_BYTES = 1 << 16


def shard_name(shard: int) -> str:
    return f"shard-{shard:06d}.tar"


def sample_key(shard: int, position: int) -> str:
    """Keys are generated because WebDataset ends a key at its first dot. The user's id is in the sample's JSON."""
    return f"{shard:06d}-{position:06d}"


def _members(file: IO[bytes], size: int) -> Iterator[tuple[str, int, int]]:
    """The name, first byte and size of each file in a stretch of a shard. The caller checks the names.

    `tarfile` would take a third of a loader's time, to copy them in small steps and parse fields that are never set.
    """
    place = 0
    while place < size:
        file.seek(place)
        header, place = file.read(TAR_BLOCK), place + TAR_BLOCK
        if header[:1] == b"\0":  # zeros end a tar file
            return
        length = int(header[TAR_SIZE], 8)
        if not 0 <= length <= size - place:
            raise EOFError
        yield header[TAR_NAME].rstrip(b"\0").decode(), place, length
        place += length + -length % TAR_BLOCK


class ShardSet:
    """Utterances are numbered from 0 across the shards, in the order stored."""

    kind: ClassVar[str]
    made_by: ClassVar[str]
    stage: ClassVar[str]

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

    def samples(
        self, numbers: range | np.ndarray, as_files: bool = False, in_part: bool = False
    ) -> Iterator[dict[str, Any]]:
        """The given utterances as WebDataset samples of undecoded fields. Neighbours are fetched in one read.

        With `as_files` a field is an open file. With `in_part` too, a long one fetches only what is read from it.
        """
        numbers = np.asarray(numbers, dtype=np.int64)
        shards, offsets = np.searchsorted(self.shard_starts, numbers, side="right") - 1, self.index["offset"]
        # The last of a shard has no next offset, and is taken to be long.
        sizes = offsets.take(numbers + 1, mode="clip") - offsets[numbers]
        alone = in_part & ((sizes > LONG_BYTES) | (sizes <= 0))
        breaks = (np.diff(numbers) != 1) | (np.diff(shards) != 0) | (np.diff(offsets[numbers] // READ_BYTES) != 0)
        for run in np.split(np.arange(len(numbers)), np.flatnonzero(breaks | alone[1:] | alone[:-1]) + 1):
            if len(run):
                yield from self._read_run(int(shards[run[0]]), int(numbers[run[0]]), len(run), as_files, in_part)

    @contextmanager
    def open_field(self, number: int, extension: str) -> Iterator[IO[bytes]]:
        """One field of one utterance, which fetches only what is read from it. Unlike `samples`, it loads no torch."""
        shard = int(np.searchsorted(self.shard_starts, number, side="right")) - 1
        name, start = shard_name(shard), int(self.index["offset"][number])
        size = self.shards[shard]["bytes"] - start
        try:
            members = _members(self._part(name, start, size), size)
            _, place, length = next(member for member in members if member[0].endswith(f".{extension}"))
            yield self._part(name, start + place, length)
        except (OSError, EOFError, ValueError, RuntimeError, StopIteration) as error:
            raise self._damaged(name, f"cannot be read ({type(error).__name__})") from None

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

    def _read_run(self, shard: int, first: int, count: int, as_files: bool, in_part: bool) -> list[dict[str, Any]]:
        from webdataset.tariterators import group_by_keys  # imports torch

        name, offsets, after = shard_name(shard), self.index["offset"], first + count
        end = offsets[after] if after < self.shard_starts[shard + 1] else self.shards[shard]["bytes"]
        start, size, members = int(offsets[first]), int(end - offsets[first]), []
        try:
            if in_part and count == 1 and size > LONG_BYTES:
                for member, place, length in _members(self._part(name, start, size), size):
                    members.append({"fname": member, "data": self._part(name, start + place, length), "__url__": name})
            else:
                data = read_bytes(self.location, name, (start, start + size))
                for member, place, length in _members(io.BytesIO(data), len(data)):
                    field = data[place : place + length]
                    members.append({"fname": member, "data": io.BytesIO(field) if as_files else field, "__url__": name})
            samples = list(group_by_keys(members))
        except (FileNotFoundError, EOFError, ValueError) as error:
            raise self._damaged(name, f"cannot be read ({type(error).__name__})") from None
        position = first - int(self.shard_starts[shard])
        if [sample["__key__"] for sample in samples] != [sample_key(shard, position + i) for i in range(count)]:
            raise self._damaged(name, "does not hold the utterances that the index lists")
        return samples

    def _part(self, name: str, first: int, size: int) -> IO[bytes]:
        return io.BufferedReader(Stretch(self.location, name, first, size), PART_BYTES)

    def _damaged(self, name: str, fault: str) -> UserError:
        remedy = (
            f"Restore it, or run `{self.made_by}` into a new folder. If a run made it, `--redo {self.stage}` does that."
        )
        return UserError(f"{self.location.rstrip('/')}/{name} {fault}. {remedy}")
