"""The folder from which a listing's relative paths start."""

import logging
import os
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from hubert_lightning.prepare.sources.record import Listing, Record
from hubert_lightning.system.names import find_file

log = logging.getLogger(__name__)

TRIED_PATHS = 100


def find_root(folder: Path, paths: list[str], inside: str = "") -> Path:
    """The nearest that holds most of the files: the listing's folder, one above it, or the working directory.

    Other toolkits' paths start from where their recipe is run, and their listings do not say where that was.
    """
    relative = list(islice((path for path in paths if not path.startswith("/")), TRIED_PATHS))
    # A run works in its own folder, and then only PWD knows where it was started.
    bases = [folder, *folder.resolve().parents, Path.cwd(), Path(os.environ.get("PWD", "."))]
    best, most = folder / inside, 0
    for root in (base / inside for base in bases):
        if 2 * most > len(relative) or not relative:  # one further off may be another copy, such as the clean one
            break
        if (found := sum(find_file(root / path) is not None for path in relative)) > most:
            best, most = root, found
    if best != folder / inside:
        log.info("The listed files are not in %s, and are read from %s", folder / inside, best)
    return best


def rooted(folder: Path, records: Iterator[Record], inside: str = "") -> Listing:
    first = list(islice(records, TRIED_PATHS))
    root = find_root(folder, [record.path for record in first], inside)
    return Listing(root, chain(first, records))
