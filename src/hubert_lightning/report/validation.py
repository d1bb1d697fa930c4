"""A run's validation audio, phone times and labels, as far as they can still be found."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.corpus.silence import MOSTLY, silence_caution, silence_share
from hubert_lightning.corpus.storage import is_url
from hubert_lightning.errors import UserError
from hubert_lightning.evaluation.alignments import Alignments, read_alignments
from hubert_lightning.evaluation.pieces import follow_pieces
from hubert_lightning.runs.lenders import require_as_read
from hubert_lightning.runs.stages import Run

log = logging.getLogger(__name__)


class Validation:
    def __init__(self, run: Run) -> None:
        self.gaps: list[str] = []
        """What is missing or out of date, and why."""
        self.corpus: Corpus | None = None
        self.phones: Path | None = None
        self.alignments: Alignments | None = None
        self.phones_fingerprint = next((s.settings["phones"] for s in run.stages if s.kind == "evaluate"), None)
        """Of the phone times as they are now or, if they have gone, as the run knew them."""
        self.labels: dict[str, LabelSet] = {}
        self._silence_shares: dict[str, float] = {}  # by corpus

        outdated = run.outdated()
        stale = {output for stage in run.stages if stage.name in outdated for output in stage.outputs}
        for call in run.calls("evaluate"):
            folder = run.folder / call.get("labels", f"{call['folder']}/labels/valid")
            if LabelSet.exists(folder) and f"{call['folder']}/labels/valid/labels.json" not in stale:
                name = call["folder"].removesuffix("/units")
                with self.optional(f"The units of {name} are not shown."):
                    require_as_read(run, f"{folder}/labels.json")
                    self.labels[name] = LabelSet(folder)
        location = run.corpora["valid"][0]
        with self.optional("The validation audio is not shown."):
            require_as_read(run, f"{location}/corpus.json")
            self.corpus = Corpus(location if is_url(location) else _find(run, location))
        if run.phones:
            with self.optional("Plots that need phone times are left out."):
                self._read_phones(_find(run, run.phones), run.phone_tier)

    @contextmanager
    def optional(self, consequence: str) -> Iterator[None]:
        """A part of the report that cannot be made does not cost the user the rest."""
        try:
            yield
        except UserError as error:
            self._note(f"{consequence} {error}")

    def silence_share(self, corpora: list[Corpus]) -> float:
        """Of training corpora together. One that is mostly silent is noted, since that explains poor units."""
        for corpus in corpora:
            if corpus.location not in self._silence_shares:
                share = self._silence_shares[corpus.location] = silence_share(corpus)
                if share > MOSTLY:
                    self._note(silence_caution(corpus, share, "--prepare.speech_only=true"))
        seconds = [corpus.header["seconds"] for corpus in corpora]
        return float(np.average([self._silence_shares[corpus.location] for corpus in corpora], weights=seconds))

    def _read_phones(self, path: Path, tier: str | None) -> None:
        if not path.exists():
            raise UserError(f"{path} has gone. Restore it, or repeat `hubert run` with its new place as --phones.")
        self.phones, self.alignments = path, read_alignments(path, tier)
        scored_with, self.phones_fingerprint = self.phones_fingerprint, self.alignments.fingerprint
        if scored_with not in (None, self.phones_fingerprint):
            self._note("The phone times have changed. The table and the scores by round still use the old ones.")
        if shards := self.corpus or next(iter(self.labels.values()), None):
            self.alignments = follow_pieces(self.alignments, shards)

    def _note(self, gap: str) -> None:
        log.warning("%s", gap)
        self.gaps.append(gap)


def _find(run: Run, location: str) -> Path:
    """A user's file that was kept inside the run's folder has moved with it."""
    path = run.folder / location
    tails = (run.folder.joinpath(*path.parts[depth:]) for depth in range(1, len(path.parts)))
    return next((each for each in (path, *tails) if each.exists()), path)
