"""Every kind of source as one stream of records."""

from pathlib import Path

from hubert_lightning.corpus.sources.folder import read_folder
from hubert_lightning.corpus.sources.record import Listing
from hubert_lightning.errors import UserError


def open_source(source: Path) -> Listing:
    if not source.is_dir():
        raise UserError(f"{source} is not a folder. Give a folder of audio.")
    return Listing(source, read_folder(source))
