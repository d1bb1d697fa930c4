"""The steps that the pipelines share: download, verify, unpack, write a manifest and prepare."""

import hashlib
import http.client
import json
import logging
import subprocess
import sys
import time
import urllib.error
import urllib.request
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from http import HTTPStatus
from pathlib import Path

from jsonargparse import auto_cli

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.prepare import prepare
from hubert_lightning.prepare.sources.folder import read_folder
from hubert_lightning.prepare.sources.record import Record
from hubert_lightning.system.files import atomic_write, write_text
from hubert_lightning.system.progress import Progress

log = logging.getLogger(__name__)

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 1.0
MEGABYTE = 1 << 20


def choose(corpus: str, kind: str, given: str, known: Collection[str]) -> list[str]:
    """The names in an option that has commas between them."""
    names = list(dict.fromkeys(given.split(",")))
    for name in names:
        if name not in known:
            raise UserError(f"{corpus} has no {kind} {name!r}. Choose from {', '.join(known)}.")
    return names


def fetch_archive(url: str, md5: str | None, root: Path) -> None:
    """Download into `root/downloads` and unpack into `root/audio`. Once that is done the archive may be deleted."""
    archive = root / "downloads" / url.rpartition("/")[2]
    if is_unpacked(archive.name, root):
        return
    download(url, archive, md5)
    log.info("Unpacking %s", archive)
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as files:
            files.extractall(root / "audio")
    else:
        # tar refuses paths that leave the folder. `tarfile` can do so only from Python 3.11.4, which Debian 12 lacks.
        (root / "audio").mkdir(exist_ok=True)
        unpack = ["tar", "--no-same-owner", "--no-same-permissions", "-xf", archive.resolve()]
        if subprocess.run(unpack, cwd=root / "audio").returncode:
            raise UserError(f"Cannot unpack {archive}. If the disk is not full, delete the file and run this again.")
    write_text(_mark(archive.name, root), md5 or "")


def is_unpacked(archive: str, root: Path) -> bool:
    return _mark(archive, root).exists()


def _mark(archive: str, root: Path) -> Path:
    return root / "audio" / f".{archive}.unpacked"


def download(url: str, path: Path, md5: str | None) -> None:
    """Continue any earlier attempt. `path` appears only when it is whole, and has the checksum if one is published."""
    if path.exists():
        if md5 and _md5(path) != md5:
            raise UserError(f"{path} does not have the published checksum. Delete it and run this again.")
        return
    partial = path.with_name(f"{path.name}.part")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    failures, furthest = 0, partial.stat().st_size
    while True:
        try:
            _append_rest(url, partial)
            break
        except (OSError, http.client.HTTPException) as error:
            size = partial.stat().st_size
            failures, furthest = 1 if size > furthest else failures + 1, max(size, furthest)
            if failures == ATTEMPTS:
                raise UserError(f"Cannot download {url}: {error}. Run this again to continue.") from None
            log.warning("Downloading %s failed (%s); trying again", url, error)
            time.sleep(FIRST_PAUSE_SECONDS * 2 ** (failures - 1))
    if md5 and _md5(partial) != md5:
        partial.unlink()
        raise UserError(f"{url} arrived with the wrong checksum and was deleted. Run this again, or give --mirror.")
    partial.replace(path)


def _append_rest(url: str, partial: Path) -> None:
    request = urllib.request.Request(url, headers={"Range": f"bytes={partial.stat().st_size}-"})
    try:
        response = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # nothing is left to fetch
            return
        if error.code in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise UserError(f"Cannot download {url}: {error}. Give another address with --mirror.") from None
        raise
    mode = "ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb"
    megabytes = -(-(response.length or 0) // MEGABYTE)
    with response, partial.open(mode) as file, Progress(partial.stem, megabytes, "MB") as progress:
        while block := response.read(MEGABYTE):
            file.write(block)
            progress.advance()
        if response.length:
            raise ConnectionError(f"the connection closed {response.length} bytes early")


def _md5(path: Path) -> str:
    log.info("Verifying %s", path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def transcribed_folders(root: Path, folders: Iterable[str]) -> Iterator[Record]:
    """English in LibriSpeech's layout under `root/audio`, with paths as seen from `root/manifests`."""
    for folder in folders:
        for record in read_folder(root / "audio" / folder):
            yield record._replace(path=f"../audio/{folder}/{record.path}", language="en")


def prepare_set(
    root: Path, name: str, records: Iterable[Record], workers: int | None, manifest_only: bool, video: bool = False
) -> None:
    """Write `root/manifests/NAME.jsonl` and prepare it as `root/NAME`. Prints the path to give to `hubert run`."""
    manifest = root / "manifests" / f"{name}.jsonl"
    with atomic_write(manifest) as file:
        for record in records:
            row = {field: getattr(record, field) for field in ("path", "text", "speaker", "language", "start", "end")}
            row["id"] = record.id if record.id_is_given else None
            file.write(json.dumps({field: value for field, value in row.items() if value is not None}).encode() + b"\n")
    if not manifest_only:
        prepare(manifest, root / name, workers, video=video)
    print(manifest if manifest_only else root / name)


def run(pipeline: Callable[..., None]) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        auto_cli(pipeline)
    except UserError as error:
        sys.exit(str(error))
