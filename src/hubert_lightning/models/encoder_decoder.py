"""A recogniser that writes with an attention decoder."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.kernels.precision import Precision, at_least_fp32, autocast, no_autocast
from hubert_lightning.models.clip import Clip
from hubert_lightning.models.decoder import Decoder, DecoderConfig
from hubert_lightning.models.decoder_search import SearchConfig, search
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.orthography import is_unspaced
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.pauses import cut_at_pauses, is_lifeless
from hubert_lightning.models.pieces import Pieces
from hubert_lightning.models.recognizer import encode_for_head
from hubert_lightning.models.vocabulary import Vocabulary
from hubert_lightning.models.windows import map_packs


class Written(NamedTuple):
    text: str
    ended: bool
    """False if the decoder was still writing at the length limit."""
    silent_seconds: float = 0.0
    """For so long it wrote nothing, since there was only silence or steady noise."""


class EncoderDecoder(nn.Module):
    def __init__(
        self,
        encoder: Encoder,
        decoder: DecoderConfig,
        vocabulary: Vocabulary,
        pieces: Pieces,
        ctc_weight: float,
        search: SearchConfig,
        whole_seconds: float,
    ) -> None:
        super().__init__()
        self.encoder, self.pieces, self.ctc_weight, self.search = encoder, pieces, ctc_weight, search
        self.vocabulary = vocabulary
        """The characters that its pieces are made of, to which references are brought."""
        self.whole_seconds = whole_seconds
        """A longer recording is cut at pauses."""
        self.decoder = Decoder(decoder, encoder.config.width, len(pieces))
        self.ctc_head = nn.Linear(encoder.config.width, len(pieces)) if ctc_weight else None

    @property
    def description(self) -> dict[str, Any]:
        """All but the encoder and the weights, in plain types."""
        parts = {
            "decoder": self.decoder.config,
            "vocabulary": self.vocabulary,
            "pieces": self.pieces,
            "search": self.search,
        }
        numbers = {"ctc_weight": self.ctc_weight, "whole_seconds": self.whole_seconds}
        return {name: asdict(part) for name, part in parts.items()} | numbers  # type: ignore[call-overload]

    @classmethod
    def described(cls, encoder: Encoder, description: dict[str, Any]) -> Self:
        kinds = {"decoder": DecoderConfig, "vocabulary": Vocabulary, "pieces": Pieces, "search": SearchConfig}
        return cls(encoder, **description | {name: kind(**description[name]) for name, kind in kinds.items()})

    def forward(self, pack: Pack, hidden_channels: Tensor | None = None, frozen: bool = False) -> Tensor:
        """The (frames, width) that the decoder attends to. With `frozen`, the encoder does not learn."""
        return encode_for_head(self.encoder, pack, hidden_channels, frozen)

    def ctc_log_probabilities(self, encoded: Tensor) -> Tensor:
        assert self.ctc_head is not None
        with no_autocast(encoded.device):
            return self.ctc_head(at_least_fp32(encoded)).log_softmax(1)

    def searching(self, config: SearchConfig) -> SearchConfig:
        """Those settings as they apply to this model."""
        return replace(config, ctc_weight=self.ctc_weight) if config.ctc_weight is None else config

    def write(self, encoded: Tensor, frames: Frames, config: SearchConfig) -> list[Written]:
        """The text of each utterance."""
        config = self.searching(config)
        ctc = self.ctc_log_probabilities(encoded) if config.ctc_weight else None
        found = search(self.decoder, encoded, frames, config, ctc)
        return [Written(self.pieces.decode(each.pieces), each.ended) for each in found]

    @torch.no_grad()
    def transcribe(
        self,
        recordings: Iterable[Iterable[Clip]],
        pack_seconds: float | None = None,
        precision: Precision | None = None,
        are_spoken: bool = False,
    ) -> Iterator[Written]:
        """Recordings of any length, each in successive blocks. Without a `precision`, the caller's autocast holds.

        The decoder would invent a text for a lifeless part, so that gets none. Speech in loud noise can seem lifeless
        too, so if the recordings `are_spoken`, one that is not cut always gets its text.
        """
        device, input_spec = self.decoder.embeddings.device, self.encoder.input_spec
        begun: deque[tuple[float, bool]] = deque()  # each part's silent seconds, and whether it ends its recording

        def parts() -> Iterator[Clip]:
            for blocks in recordings:
                for number, (part, is_last) in enumerate(cut_at_pauses(blocks, self.whole_seconds, input_spec)):
                    has_speech = (are_spoken and is_last and number == 0) or not is_lifeless(part, input_spec)
                    begun.append((0 if has_speech else len(part.audio) / SAMPLE_RATE, is_last))
                    yield part

        def in_precision() -> AbstractContextManager[Any]:
            return autocast(device, precision) if precision else nullcontext()

        def encode(pack: Pack) -> Tensor:
            with in_precision():
                return self(pack)

        so_far: list[Written] = []
        for encoded, lengths in map_packs(encode, parts(), device, input_spec, pack_seconds, whole=True):
            with in_precision():
                texts = self.write(encoded, Frames.of_lengths(lengths).to(device), self.search)
            for written in texts:
                silent_seconds, is_last = begun.popleft()
                so_far.append(Written("", True, silent_seconds) if silent_seconds else written)
                if is_last:
                    yield _joined(so_far)
                    so_far = []


def _joined(parts: list[Written]) -> Written:
    texts = [part.text for part in parts if part.text]
    text = ("" if is_unspaced(texts) else " ").join(texts)
    return Written(text, all(part.ended for part in parts), sum(part.silent_seconds for part in parts))
