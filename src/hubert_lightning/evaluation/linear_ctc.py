"""A quick linear CTC probe on every layer of a model at once, trained on features that are held in memory."""

from collections.abc import Iterable, Iterator
from itertools import chain, count, islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from hubert_lightning.models.orthography import normalise
from hubert_lightning.models.vocabulary import BLANK, Kind, Vocabulary, frames_needed, spell
from hubert_lightning.system.progress import Progress

COMPONENTS = 256
MAX_COVARIANCE_FRAMES = 20_000
VARIANCE_FLOOR = 0.1  # added to each component's variance, so that whitening does not magnify noise
STEPS = 100
BATCH_SECONDS = 20
LEARNING_RATE = 0.03
BLANK_BIAS = 3.0  # most frames are blank, and learning that would take many of the few steps
HELD_OUT_EVERY = 5
MAX_UTTERANCE_SECONDS = 60  # CTC's time and memory grow with the square of an utterance's length


def spoken(text: str, kind: Kind) -> str:
    """Case and punctuation make no sound. Phones stay as they are written."""
    return text if kind == "phones" else normalise(text, fold_case=True, drop_punctuation=True)


def can_align(text: str, kind: Kind, num_frames: int, rate: int) -> bool:
    return 0 < frames_needed(spell(text, kind)) <= num_frames <= MAX_UTTERANCE_SECONDS * rate


def whitened(frames: Tensor) -> Tensor:
    """(frames, width) to its principal components at about unit variance, so that one rate suits every layer."""
    sample = frames[:: -(-len(frames) // MAX_COVARIANCE_FRAMES)]
    deviation, mean = torch.std_mean(sample, 0, correction=0)
    scale = 1 / deviation.clamp_min(1e-6)
    sample = (sample - mean) * scale
    variances, directions = torch.linalg.eigh(sample.T @ sample / len(sample))
    projection = scale[:, None] * directions * (variances + VARIANCE_FLOOR).rsqrt()
    return (frames - mean) @ projection[:, -COMPONENTS:]


class LinearProbes:
    """A linear map from each layer to the symbols of the transcripts. Every fifth utterance is held out of training."""

    def __init__(self, layers: Iterable[Tensor], lengths: list[int], texts: list[str], kind: Kind, rate: int) -> None:
        """Each of `layers` is (frames, width), for at least two utterances end to end that `can_align`."""
        self.features = features = torch.stack([whitened(layer) for layer in layers], 1)
        """(frames, layers, components)"""
        self.vocabulary = Vocabulary.of(texts, kind)
        self._by_utterance, self.lengths, self._batch_frames = features.split(lengths), lengths, BATCH_SECONDS * rate
        self.targets = [torch.tensor(self.vocabulary.encode(text)) for text in texts]
        self._held_out = range(0, len(texts), HELD_OUT_EVERY)
        _, num_layers, width = features.shape
        self._weight = features.new_zeros(num_layers, width, len(self.vocabulary.symbols))
        self._bias = features.new_zeros(num_layers, 1, len(self.vocabulary.symbols))
        self._bias[..., BLANK] = BLANK_BIAS

    def fit(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        training = np.delete(np.arange(len(self.lengths)), self._held_out)
        batches = chain.from_iterable(self._batches(rng.permutation(training)) for _ in count())
        optimizer = torch.optim.Adam([self._weight.requires_grad_(), self._bias.requires_grad_()], LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
        with torch.enable_grad(), Progress("probes", STEPS, "steps") as progress:
            for batch in islice(batches, STEPS):
                optimizer.zero_grad()
                (self._losses(batch).sum() / self._count_symbols(batch)).backward()  # the layers share no weight
                optimizer.step()
                schedule.step()
                progress.advance()

    @torch.no_grad()
    def held_out_losses(self) -> list[float]:
        """Each layer's, in nats per symbol."""
        losses = torch.stack([self._losses(batch) for batch in self._batches(self._held_out)])
        return (losses.sum(0) / self._count_symbols(self._held_out)).tolist()

    def log_probabilities(self) -> Iterator[Tensor]:
        """(frames, layers, symbols) for all the utterances in order, a batch at a time."""
        return map(self._log_probabilities, self._batches(range(len(self.lengths))))

    def _batches(self, numbers: Iterable[int]) -> Iterator[list[int]]:
        batch: list[int] = []
        for number in numbers:
            batch.append(number)
            if sum(self.lengths[each] for each in batch) >= self._batch_frames:
                yield batch
                batch = []
        if batch:
            yield batch

    def _count_symbols(self, numbers: Iterable[int]) -> int:
        return sum(len(self.targets[number]) for number in numbers)

    def _log_probabilities(self, batch: list[int]) -> Tensor:
        """(frames, layers, symbols)"""
        features = torch.cat([self._by_utterance[number] for number in batch]).transpose(0, 1)
        return torch.baddbmm(self._bias, features, self._weight).log_softmax(-1).transpose(0, 1)

    def _losses(self, batch: list[int]) -> Tensor:
        """(layers,) summed over the batch. CTC is given each utterance once for every layer."""
        num_layers, lengths = len(self._weight), [self.lengths[number] for number in batch]
        scores = pad_sequence(list(self._log_probabilities(batch).split(lengths))).flatten(1, 2)
        targets = [self.targets[number] for number in batch for _ in range(num_layers)]
        frame_counts = torch.tensor(lengths).repeat_interleave(num_layers)
        symbol_counts = torch.tensor([len(each) for each in targets])
        losses = functional.ctc_loss(
            scores, torch.cat(targets).to(scores.device), frame_counts, symbol_counts, BLANK, reduction="none"
        )
        return losses.view(len(batch), num_layers).sum(0)
