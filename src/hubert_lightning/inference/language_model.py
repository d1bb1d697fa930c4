"""An n-gram model's file, as ARPA from any toolkit or as KenLM's binary: its words, and KenLM's view of it."""

import bz2
import gzip
import logging
import lzma
import mmap
import re
import tempfile
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from hubert_lightning.errors import UserError
from hubert_lightning.system.text import line_error

log = logging.getLogger(__name__)

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
SPACE = "|"  # between words, in a model over characters
KENLM_MAGIC = b"mmap lm "
OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
MAX_LINE_BYTES = 1 << 16
MAX_PREAMBLE_LINES = 1000
SECTION = re.compile(rb"\\(\d+)-grams:")


def read_words(lm: Path) -> list[str] | None:
    """All its 1-grams, or None for a binary model that was built without them."""
    if _begins_with(lm, KENLM_MAGIC):
        with lm.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            first = contents.rfind(b"<unk>\0")  # they come last, each ended by a zero
            words = contents[first:].split(b"\0")[:-1] if first >= 0 else None
    else:
        words = []
        for order, fields in _grams(lm):
            if order > 1:
                break
            words.append(fields[1])
    try:
        return None if words is None else [word.decode() for word in words]
    except UnicodeDecodeError:
        raise UserError(f"The words of {lm} are not UTF-8 text. Save it as UTF-8.") from None


def load_kenlm(lm: Path, words: list[str]) -> Any:
    """flashlight's KenLM, which numbers the words as they are given here."""
    from flashlight.lib.text.decoder.kenlm import KenLM
    from flashlight.lib.text.dictionary import Dictionary

    try:
        return KenLM(str(lm), Dictionary(words))
    except RuntimeError as error:
        if _begins_with(lm, KENLM_MAGIC):
            raise _unreadable(lm, error) from None
    # KenLM takes only its own strict form of ARPA. Copying a large model is slow, so that comes second.
    log.info("Rewriting %s for KenLM, in a temporary file", lm)
    with tempfile.NamedTemporaryFile(suffix=".arpa") as copy:
        _write_strictly(lm, copy)
        try:
            return KenLM(copy.name, Dictionary(words))
        except RuntimeError as error:
            raise _unreadable(lm, error) from None


def _write_strictly(lm: Path, copy: IO[bytes]) -> None:
    """With tabs, true counts, no preamble, no probability over 1 and no back-off weight at the highest order."""
    counts = {1: 0, 2: 0}  # KenLM needs two orders
    for order, _ in _grams(lm):
        counts[order] = counts.get(order, 0) + 1
    highest, written = max(counts), 0
    copy.write(b"\\data\\\n" + b"".join(b"ngram %d=%d\n" % count for count in counts.items()))
    for order, fields in _grams(lm):
        if order > written:
            copy.write(b"\n\\%d-grams:\n" % order)
            written = order
        probability = fields[0] if fields[0].startswith(b"-") else b"0"
        words = [word.lower() if word in (b"<S>", b"</S>") else word for word in fields[1 : order + 1]]
        backoff = fields[order + 1 :] if order < highest else []
        copy.write(b"\t".join([probability, b" ".join(words), *backoff]) + b"\n")
    copy.write(b"\n\\end\\\n" if written > 1 else b"\n\\2-grams:\n\n\\end\\\n")
    copy.flush()


def _grams(lm: Path) -> Iterator[tuple[int, list[bytes]]]:
    """Each n-gram's order and fields: its log10 probability, its words and any back-off weight."""
    lines = enumerate(_lines(lm), 1)
    if not any(line.lower() == b"\\data\\" for _, line in islice(lines, MAX_PREAMBLE_LINES)):
        raise UserError(f"{lm} is neither an ARPA file in UTF-8 nor a KenLM model. `hubert ngram` makes one from text.")
    order = 0
    for number, line in lines:
        if line.startswith(b"\\"):
            if line.lower() == b"\\end\\":
                return
            if section := SECTION.fullmatch(line.lower()):
                order = int(section[1])
                continue
        if order and line:
            fields = line.split()
            if len(fields) - order not in (1, 2) or not re.fullmatch(rb"[-+.\deE]+|-inf", fields[0]):
                raise line_error(lm, number, f"is not a {order}-gram after its log probability. Make the model again.")
            yield order, fields
    raise UserError(f"{lm} stops before its \\end\\ line. Copy or make it again.")


def _lines(lm: Path) -> Iterator[bytes]:
    opener = next((opener for magic, opener in OPENERS.items() if _begins_with(lm, magic)), open)
    try:
        with opener(lm, "rb") as file:
            while line := file.readline(MAX_LINE_BYTES):
                yield line.removeprefix(BOM_UTF8).strip()
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"{lm} is damaged ({error}). Copy it again.") from None


def _begins_with(lm: Path, magic: bytes) -> bool:
    try:
        with lm.open("rb") as file:
            return file.read(len(magic)) == magic
    except OSError as error:
        raise UserError(f"Cannot read {lm}: {error.strerror}. Give an ARPA file or a KenLM model as --lm.") from None


def _unreadable(lm: Path, error: RuntimeError) -> UserError:
    return UserError(f"KenLM cannot read {lm}: {' '.join(str(error).split())}")
