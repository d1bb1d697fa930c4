"""A recogniser on its device, as `transcribe`, `score` and `align` use it."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.inference.beam_search import BeamSearch, open_search
from hubert_lightning.inference.decoding import Decoding
from hubert_lightning.inference.options import one_device, require_positive
from hubert_lightning.inference.utterances import Utterance, Utterances
from hubert_lightning.interop.loading import load_recognizer
from hubert_lightning.kernels.precision import Precision, autocast, for_inference
from hubert_lightning.models.clip import Clip
from hubert_lightning.models.config import EncoderConfig, Streams
from hubert_lightning.models.encoder_decoder import EncoderDecoder
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.vocabulary import Vocabulary, Word
from hubert_lightning.models.windows import map_windows

log = logging.getLogger(__name__)

Result = TypeVar("Result")
# One utterance's successive (frames, symbols) log probabilities on the CPU, each with whether it is the last.
Windows = Iterator[tuple[Tensor, bool]]


class Transcript(NamedTuple):
    text: str
    words: list[Word] | None
    """With their frames. A decoder has none."""


class Listener(ABC):
    """Encodes utterances in packs."""

    def __init__(
        self, recognizer: Any, needs_both: bool, batch_seconds: float | None, device: torch.device, precision: Precision
    ) -> None:
        self._recognizer, self._needs_both, self._batch_seconds = recognizer, needs_both, batch_seconds
        self._device, self._precision = device, precision
        self.vocabulary: Vocabulary = recognizer.vocabulary
        self.rate: int = recognizer.encoder.config.input_spec.frame_rate

    @abstractmethod
    def decode_with(self, decoding: Decoding) -> None:
        """Takes those of the options that are for its kind of model."""

    @abstractmethod
    def transcribe(self, utterances: Utterances, title: str | None) -> Iterator[tuple[Utterance, Transcript]]: ...

    def _recordings(self, utterances: Utterances) -> Iterator[Iterator[Clip]]:
        return utterances.streams(self._recognizer.encoder.config.input_spec, self._needs_both)


class DecoderListener(Listener):
    def decode_with(self, decoding: Decoding) -> None:
        network = self._recognizer
        network.search = network.searching(decoding.search_for(network.search, network.ctc_weight > 0))
        network.whole_seconds = decoding.whole_seconds or network.whole_seconds
        for_inference(network.decoder, self._device, self._precision)

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self._recognizer.search) | {"whole_seconds": self._recognizer.whole_seconds}

    def transcribe(self, utterances: Utterances, title: str | None) -> Iterator[tuple[Utterance, Transcript]]:
        recordings, are_spoken = self._recordings(utterances), utterances.are_transcribed
        written = self._recognizer.transcribe(recordings, self._batch_seconds, self._precision, are_spoken)
        for utterance, each in utterances.named(written, title):
            if each.silent_seconds:
                log.warning("%s: no text for %.1f s of silence or steady noise.", utterance.name, each.silent_seconds)
            if not each.ended:
                log.warning(
                    "%s: the decoder was still writing at the length limit, so its text is cut short or loops.",
                    utterance.name,
                )
            yield utterance, Transcript(each.text, None)


class CtcListener(Listener):
    """Hands each utterance's scores on in windows, so that none is ever held whole."""

    search: BeamSearch | None = None
    """Without one, decoding is greedy."""

    def decode_with(self, decoding: Decoding) -> None:
        if decoding.lm:
            options = decoding.lexicon, decoding.beam, decoding.lm_weight, decoding.word_score
            self.search = open_search(self.vocabulary, self.rate, decoding.lm, *options)

    def transcribe(self, utterances: Utterances, title: str | None) -> Iterator[tuple[Utterance, Transcript]]:
        def read(windows: Windows) -> Transcript:
            path = self.search.path(windows) if self.search else torch.cat([best for best, _ in windows]).tolist()
            words = self.vocabulary.words(path)
            return Transcript(" ".join(word.text for word in words), words)

        return self.apply(read, utterances, title, best_only=self.search is None)

    def apply(
        self, function: Callable[[Windows], Result], utterances: Utterances, title: str | None, best_only: bool = False
    ) -> Iterator[tuple[Utterance, Result]]:
        """With `best_only`, a window holds each frame's best symbol in place of all their scores."""

        def encode(pack: Pack) -> Tensor:
            with torch.no_grad(), autocast(self._device, self._precision):
                scores = self._recognizer(pack)
            return (scores.argmax(1) if best_only else scores).cpu()  # one wait for the whole pack

        def results() -> Iterator[Result]:
            recordings, input_spec = self._recordings(utterances), self._recognizer.encoder.input_spec
            windows = map_windows(encode, recordings, self._device, input_spec, self._batch_seconds)
            for first in windows:
                own = _to_end_of_utterance(first, windows)
                result = function(own)
                deque(own, maxlen=0)  # whatever the function left unread
                yield result

        return utterances.named(results(), title)


def open_listener(
    model: str, streams: Streams | None, batch_seconds: float | None, device: str, precision: Precision
) -> Listener:
    require_positive(batch_seconds=batch_seconds)
    place = one_device(device)
    recognizer = load_recognizer(model).to(place)
    encoder = recognizer.encoder
    encoder = encoder.with_settings(streams=require_streams(model, encoder.config, streams).streams)
    recognizer.encoder = for_inference(encoder, place, precision)
    kind = DecoderListener if isinstance(recognizer, EncoderDecoder) else CtcListener
    return kind(recognizer, streams == "both", batch_seconds, place, precision)


def set_decoding(decoding: Decoding, *listeners: Listener) -> None:
    """An option must take effect in at least one of them."""
    decoding.require_effect([isinstance(listener, DecoderListener) for listener in listeners])
    for listener in listeners:
        listener.decode_with(decoding)


def require_streams(model: str, config: EncoderConfig, streams: Streams | None) -> EncoderConfig:
    """The model's shape when it is given those streams, if it can use them."""
    config = replace(config, streams=config.narrowed_to(streams))
    if streams == "both" and not (config.input_spec.hears and config.input_spec.sees):
        only = "audio" if config.input_spec.hears else "lips"
        raise UserError(f"{model} takes only {only}. Leave out --streams both.")
    return config


def _to_end_of_utterance(window: tuple[Tensor, bool], following: Windows) -> Windows:
    yield window
    while not window[1]:
        window = next(following)
        yield window
