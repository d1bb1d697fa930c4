"""The corpora of a run: prepared already, or to be prepared from a source."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.corpus.prepare import survey
from hubert_lightning.corpus.storage import is_url
from hubert_lightning.errors import UserError
from hubert_lightning.files import fingerprint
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
    ids: frozenset[str]
    """Empty unless asked for."""
    preparation: dict[str, Any] | None
    """The arguments of `prepare`, unless the user gave a prepared corpus."""


def open_input(name: str, source: str, preparation: Preparation, with_ids: bool = False) -> Input:
    """A source and the corpus made of it have one fingerprint, so a run can go on after its source is deleted."""
    if Corpus.exists(source):
        corpus = Corpus(source if is_url(source) else Path(source).resolve())
        corpus.check()
        if preparation.video:
            corpus.require_video()
        made, seconds = corpus.header["settings"], corpus.header["seconds"]
        identity = _identity(made["source"]["fingerprint"], made)
        ids = frozenset(entry["id"] for entry in (corpus.metadata() if with_ids else ()))
        return Input(name, corpus.location, identity, len(corpus), seconds, corpus.header["transcribed"] > 0, ids, None)
    found = survey(Path(source), preparation.max_reject_share, with_ids, bool(preparation.video))
    location, settings = f"corpus/{name}", asdict(preparation)
    arguments = {"source": str(Path(source).absolute()), "corpus": location, **settings}
    transcribed = found.has_transcripts and preparation.transcripts
    identity = _identity(found.fingerprint, settings)
    return Input(name, location, identity, found.utterances, found.seconds, transcribed, found.ids, arguments)


def open_inputs(name: str, sources: list[str], preparation: Preparation, sampling: Sampling) -> list[Input]:
    """Training corpora, numbered if there are several."""
    sampling.require_corpora(len(sources))
    names = [name] if len(sources) == 1 else [f"{name}{number}" for number in range(1, len(sources) + 1)]
    inputs = [open_input(each, source, preparation) for each, source in zip(names, sources, strict=True)]
    if len({each.fingerprint for each in inputs}) < len(inputs):
        option = name.replace("-", ".")
        weights = option.replace("train", "sampling.weights")
        raise UserError(f"--{option} names one corpus twice. Give it once, and weight it with --{weights}.")
    return inputs


def _identity(source: str, settings: dict[str, Any]) -> str:
    made = [source, settings["language"], settings["transcripts"], float(settings["max_seconds"])]
    return fingerprint(made + ["video"] * bool(settings.get("video")))
