"""The options that say how to decode, and which kind of recogniser each is for."""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields, replace
from importlib.util import find_spec
from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.inference.options import require_positive
from hubert_lightning.models.decoder_search import SearchConfig
from hubert_lightning.models.pauses import LEAST_WHOLE_SECONDS

MOST_WHOLE_SECONDS = 120
FOR_LANGUAGE_MODELS = ("lexicon", "lm_weight", "word_score")
FOR_DECODERS = ("length_penalty", "length_limit", "ctc_weight", "whole_seconds")


@dataclass(frozen=True)
class Decoding:
    """As `hubert transcribe` describes them. None leaves the choice to the model."""

    lm: Path | None = None
    lexicon: Path | None = None
    beam: int | None = None
    lm_weight: float | None = None
    word_score: float | None = None
    length_penalty: float | None = None
    length_limit: float | None = None
    ctc_weight: float | None = None
    whole_seconds: float | None = None

    def __post_init__(self) -> None:
        """What can be refused before any model is loaded."""
        if not self.lm and (given := self._given(*FOR_LANGUAGE_MODELS)):
            raise UserError(f"Only beam search uses {given}. Give --lm too.")
        if self.lm and not find_spec("flashlight"):
            raise UserError("Beam search needs the `beam` extra: pip install flashlight-text")
        require_positive(beam=self.beam)
        for name in ("lm_weight", "word_score"):
            if math.isinf(getattr(self, name) or 0):
                raise UserError(f"{self._given(name)} is infinite. Give a number.")
        if self.whole_seconds is not None and not LEAST_WHOLE_SECONDS <= self.whole_seconds <= MOST_WHOLE_SECONDS:
            raise UserError(f"--whole-seconds must be from {LEAST_WHOLE_SECONDS} to {MOST_WHOLE_SECONDS}.")

    def require_effect(self, have_decoders: Collection[bool]) -> None:
        """Given, for each model that is to be decoded, whether it has an attention decoder."""
        if self.lm and all(have_decoders):
            raise UserError(
                "--lm is for CTC models. This one has a decoder, which is its own language model. Leave it out."
            )
        if any(have_decoders):
            return
        if given := self._given(*FOR_DECODERS):
            raise UserError(f"Only a model with a decoder uses {given}, and this one has a CTC head. Leave it out.")
        if self.beam and not self.lm:
            raise UserError("Only beam search uses --beam. Give --lm too.")

    def search_for(self, search: SearchConfig, has_ctc_head: bool, model: str = "The model") -> SearchConfig:
        """A decoder's own settings with these options in their place."""
        own = asdict(self)
        search = replace(search, **{each.name: own[each.name] for each in fields(search) if own[each.name] is not None})
        if search.ctc_weight and not has_ctc_head:
            raise UserError(
                f"{model} has no CTC head for --ctc-weight. Leave it out, or train with a model.ctc_weight."
            )
        if search.beam == 1 and self.length_penalty is not None:
            raise UserError("--length-penalty would do nothing, since a beam of 1 has no choice of lengths.")
        return search

    def _given(self, *names: str) -> str:
        return " and ".join(f"--{name.replace('_', '-')}" for name in names if getattr(self, name) is not None)
