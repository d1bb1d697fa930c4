"""The corpora of a run: prepared already, or to be prepared from a source."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.prepare import survey
from hubert_lightning.corpus.storage import is_url
from hubert_lightning.pipeline.recipe import Preparation


@dataclass(frozen=True)
class Input:
    name: str
    location: str
    """Of the prepared corpus."""
    fingerprint: str
    utterances: int
    seconds: float
    has_transcripts: bool
    preparation: dict[str, Any] | None
    """The arguments of `prepare`, unless the user gave a prepared corpus."""


def open_input(name: str, source: str, preparation: Preparation) -> Input:
    if Corpus.exists(source):
        corpus = Corpus(source if is_url(source) else Path(source).resolve())
        corpus.check()
        return Input(
            name,
            corpus.location,
            corpus.fingerprint,
            len(corpus),
            corpus.header["seconds"],
            corpus.header["transcribed"] > 0,
            None,
        )
    found, location = survey(Path(source)), f"corpus/{name}"
    arguments = {"source": str(Path(source).absolute()), "corpus": location, **asdict(preparation)}
    return Input(
        name,
        location,
        found.fingerprint,
        found.utterances,
        found.seconds,
        found.has_transcripts and preparation.transcripts,
        arguments,
    )
