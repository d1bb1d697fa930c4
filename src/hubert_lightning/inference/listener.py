"""A recogniser on its device, as `transcribe`, `score` and `align` use it."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.inference.beam_search import BeamSearch
from hubert_lightning.inference.options import one_device, require_positive
from hubert_lightning.inference.utterances import Utterance, Utterances
from hubert_lightning.interop.loading import load_recognizer
from hubert_lightning.kernels.precision import Precision, autocast, for_inference
from hubert_lightning.models.config import EncoderConfig, Streams
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.vocabulary import Word
from hubert_lightning.models.windows import map_windows

Result = TypeVar("Result")
# One utterance's successive (frames, symbols) log probabilities on the CPU, each with whether it is the last.
Windows = Iterator[tuple[Tensor, bool]]


class Listener:
    """Encodes utterances in packs, and hands each one's scores on in windows, so that none is ever held whole."""

    def __init__(
        self, model: str, streams: Streams | None, batch_seconds: float | None, device: str, precision: Precision
    ) -> None:
        require_positive(batch_seconds=batch_seconds)
        self._device, self._precision, self._batch_seconds = one_device(device), precision, batch_seconds
        self._recognizer = load_recognizer(model).to(self._device)
        encoder = self._recognizer.encoder
        encoder = encoder.with_settings(streams=require_streams(model, encoder.config, streams).streams)
        self._needs_both = streams == "both"
        self._recognizer.encoder = for_inference(encoder, self._device, precision)
        self.vocabulary, self.rate = self._recognizer.vocabulary, encoder.config.input_spec.frame_rate

    def transcribe(
        self, utterances: Utterances, search: BeamSearch | None, title: str | None
    ) -> Iterator[tuple[Utterance, list[Word]]]:
        """Greedily, unless there is a `search`."""

        def read(windows: Windows) -> list[Word]:
            path = search.path(windows) if search else torch.cat([best for best, _ in windows]).tolist()
            return self.vocabulary.words(path)

        return self.apply(read, utterances, title, best_only=search is None)

    def apply(
        self, function: Callable[[Windows], Result], utterances: Utterances, title: str | None, best_only: bool = False
    ) -> Iterator[tuple[Utterance, Result]]:
        """With `best_only`, a window holds each frame's best symbol in place of all their scores."""

        def encode(pack: Pack) -> Tensor:
            with torch.no_grad(), autocast(self._device, self._precision):
                scores = self._recognizer(pack)
            return (scores.argmax(1) if best_only else scores).cpu()  # one wait for the whole pack

        def results() -> Iterator[Result]:
            encoder = self._recognizer.encoder
            recordings = utterances.streams(encoder.config.input_spec, self._needs_both)
            windows = map_windows(encode, recordings, self._device, encoder.input_spec, self._batch_seconds)
            for first in windows:
                own = _to_end_of_utterance(first, windows)
                result = function(own)
                deque(own, maxlen=0)  # whatever the function left unread
                yield result

        return utterances.named(results(), title)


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
