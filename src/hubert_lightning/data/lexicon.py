"""A pronunciation lexicon, which turns transcripts into phones."""

import re
from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.models.orthography import lower_case, normalise
from hubert_lightning.system.files import fingerprint
from hubert_lightning.system.text import line_error, read_lines

COMMENT = re.compile(r"^(;;;|#\s).*|\s#\s.*")
VARIANT = re.compile(r"(?<=.)\(\d+\)$")  # as in CMUdict's `read(2)`
PROBABILITY = re.compile(r"\d*\.\d+([eE]-?\d+)?|1")  # Kaldi and MFA may put some before the phones
HEADINGS = ("phones", "phonemes", "pronunciation", "transcription")


class Lexicon:
    """Lines of a word and its phones, as CMUdict, Kaldi and MFA write them. A word's first pronunciation is used."""

    def __init__(self, path: Path) -> None:
        self._phones: dict[str, str] = {}
        for number, line in read_lines(path):
            word, *phones = re.split(r"[\s,;]+", COMMENT.sub("", line).strip(" \t,;"))
            if not word or (not self._phones and " ".join(phones).lower() in HEADINGS):
                continue
            while len(phones) > 1 and PROBABILITY.fullmatch(phones[0]):
                del phones[0]
            if not phones:
                raise line_error(path, number, "has no phones. A lexicon's lines are like: SPEECH S P IY1 CH.")
            self._phones.setdefault(lower_case(VARIANT.sub("", word)), " ".join(phones))
        if not self._phones:
            raise UserError(f"{path} has no words. A lexicon's lines are like: SPEECH S P IY1 CH.")
        self.fingerprint = fingerprint(self._phones)

    def phones_of(self, text: str) -> str | None:
        """With spaces between them, or None if a word is missing. Case does not count, nor punctuation around words."""
        words = []
        for word in lower_case(text).split():
            words += [word] if word in self._phones else normalise(word, True, True).split()
        if not words or not all(word in self._phones for word in words):
            return None
        return " ".join(self._phones[word] for word in words)
