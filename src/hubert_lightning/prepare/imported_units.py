"""fairseq's `.km` files as a label set."""

import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import MAX_UNITS, LabelSet, UnitSequence, unit_usage
from hubert_lightning.corpus.writer import ShardWriter
from hubert_lightning.errors import UserError
from hubert_lightning.frames import FRAME_RATE, SAMPLE_RATE, count_frames
from hubert_lightning.prepare.rejects import Remedies
from hubert_lightning.system.disk_list import DiskList
from hubert_lightning.system.files import fingerprint
from hubert_lightning.system.text import line_error, read_keyed_lines, read_lines

log = logging.getLogger(__name__)

RATES = (100, 50, 25)
TOLERANCE_SECONDS = 0.1  # as in fairseq


def import_units(path: Path, corpus: Corpus, folder: Path) -> None:
    """`path` has a line for each record of the corpus's source."""
    num_units = _count_units(path)
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    # fairseq's files do not name their k-means model, but it keeps the splits of one model in one folder.
    splits = sorted((split.name, split.stat().st_size) for split in path.parent.glob("[!.]*.km"))
    settings = {"corpus": corpus.fingerprint, "codebook": fingerprint([num_units, splits]), "km": checksum}
    if LabelSet.exists(folder):
        ShardWriter(folder, LabelSet.kind, settings)  # refuses changed files
        return
    records = corpus.index["record"]
    with DiskList() as lines:
        lengths, counts = [], np.zeros(num_units, np.int64)
        for number, units in _read_units(path):
            if units.max(initial=0) >= num_units:
                raise line_error(path, number, f"has unit {units.max()}, which dict.km.txt lacks. Use the right file.")
            lines.append((units.astype(np.uint16).tobytes(),))
            lengths.append(len(units))
        rate = _infer_rate(path, np.array(lengths)[records], corpus)

        def on_frame_grid(number: int) -> np.ndarray:
            units = np.frombuffer(lines[records[number]][0], np.uint16)
            places = np.arange(count_frames(int(corpus.num_samples[number]))) * rate // FRAME_RATE
            return units[places.clip(max=len(units) - 1)]

        writer = ShardWriter(folder, LabelSet.kind, settings)
        metadata = corpus.metadata()
        for shard in range(len(corpus.shards)):
            sequences = (UnitSequence(next(metadata)["id"], on_frame_grid(n)) for n in corpus.utterances_of(shard))
            writer.write(shard, map(UnitSequence.to_sample, sequences))
        for number in range(len(corpus)):
            counts += np.bincount(on_frame_grid(number), minlength=num_units)
    writer.seal(len(corpus.shards), {"counts": counts.tolist(), "frame_rate": FRAME_RATE, **unit_usage(counts)})
    log.info("Imported %d units at %d Hz from %s into %s", num_units, rate, path, folder)


def _read_units(path: Path) -> Iterator[tuple[int, np.ndarray]]:
    for number, line in read_lines(path):
        try:
            units = np.array(line.split(), np.int64)
        except (ValueError, OverflowError):
            units = np.array([-1])
        if ((units < 0) | (units >= MAX_UNITS)).any():
            raise line_error(path, number, f"must hold only whole numbers from 0 to {MAX_UNITS - 1}. Correct it.")
        yield number, units


def _count_units(path: Path) -> int:
    """From the dictionary, or else from all the splits together, so that each split gets the same count."""
    dictionary = path.with_name("dict.km.txt")
    if not dictionary.exists():
        splits = {path, *path.parent.glob("[!.]*.km")}  # its own extension may be in capitals
        return 1 + max(int(units.max(initial=0)) for split in splits for _, units in _read_units(split))
    symbols = list(read_keyed_lines(dictionary))
    if not symbols or not all(symbol.isdecimal() and int(symbol) < MAX_UNITS for symbol in symbols):
        raise UserError(f"{dictionary} must list one unit number per line, each below {MAX_UNITS}. Correct it.")
    return 1 + max(map(int, symbols))


def _infer_rate(path: Path, lengths: np.ndarray, corpus: Corpus) -> int:
    seconds, records = corpus.num_samples / SAMPLE_RATE, corpus.index["record"]
    errors = {rate: np.abs(lengths / rate - seconds) for rate in RATES}
    rate = min(RATES, key=lambda rate: errors[rate].sum())
    for wrong in np.flatnonzero((errors[rate] > TOLERANCE_SECONDS) | (lengths == 0)):
        raise line_error(
            path,
            records[wrong] + 1,
            f"has {lengths[wrong]} units for {seconds[wrong]:.2f} s of audio. Every line must follow its manifest row "
            "at one rate of 25, 50 or 100 Hz. Correct the file, or move it away and "
            f"{Remedies.of(Path(corpus.location)).begin_again}.",
        )
    return rate
