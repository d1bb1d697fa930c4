"""The fingerprints of what stages read: corpora, labels, codebooks and models. None needs torch, or reads much."""

import json
import zipfile
from functools import lru_cache
from pathlib import Path

import safetensors

from hubert_lightning.corpus.storage import is_url, read_bytes
from hubert_lightning.system.files import fingerprint, read_json


def fingerprint_of(folder: Path, location: str) -> str | None:
    """Of a corpus's or label set's header, a codebook or a model. None if it is missing or cannot be read."""
    try:
        if is_url(location):
            url, _, name = location.rpartition("/")
            return json.loads(read_bytes(url, name))["fingerprint"]
        status = (folder / location).stat()
        return _read(folder / location, status.st_ino, status.st_ctime_ns)
    except (OSError, ValueError, KeyError, zipfile.BadZipFile, safetensors.SafetensorError):
        return None


@lru_cache(maxsize=1024)
def _read(path: Path, *_stamp: int) -> str:
    if path.suffix == ".json":
        return read_json(path)["fingerprint"]
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "np") as file:
            return json.loads(file.metadata()["hubert"])["fingerprint"]
    with zipfile.ZipFile(path) as archive:  # a checkpoint is a zip file, which lists each tensor's checksum
        return fingerprint([(each.file_size, each.CRC) for each in archive.infolist() if "/data/" in each.filename])
