"""The DataModule that every task shares: which rank reads which pack."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
from lightning import LightningDataModule

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.mixture import Sampling, mix
from hubert_lightning.corpus.shards import ShardSet
from hubert_lightning.corpus.storage import is_url
from hubert_lightning.corpus.workers import usable_cores
from hubert_lightning.data.batch import Batch, Recordings
from hubert_lightning.data.loaders import Endless, PackLoader, accumulation, equal_share
from hubert_lightning.data.noise import Noise
from hubert_lightning.data.schedule import Mixture, Stream, packs_in_order
from hubert_lightning.data.streams import crop_and_flip, drop_a_stream
from hubert_lightning.errors import UserError, require_seed
from hubert_lightning.frames import VIDEO_RATE, count_frames
from hubert_lightning.models.clip import Clip, Intake

log = logging.getLogger(__name__)

Locations = str | list[str] | None
MAX_WORKERS = 6
SILENCE = Noise()
CROPS, ORDER, EVALUATION = range(3)  # keep the random streams apart


def listed(locations: Locations) -> list[str]:
    return [locations] if isinstance(locations, str) else list(locations or ())


def packs_per_update(batch_seconds: float, pack_seconds: float) -> int:
    if pack_seconds * VIDEO_RATE < 1 or batch_seconds <= 0:
        raise UserError("data.batch_seconds and data.pack_seconds must be above 0.")
    packs = max(1, round(batch_seconds / pack_seconds))
    if abs(packs * pack_seconds - batch_seconds) > 1e-6:
        raise UserError(
            f"data.batch_seconds ({batch_seconds:g}) must be a multiple of data.pack_seconds ({pack_seconds:g}). "
            f"Set batch_seconds={packs * pack_seconds:g}, or change pack_seconds."
        )
    return packs


class PackedData(LightningDataModule, ABC):
    def __init__(
        self,
        train: Locations = None,
        valid: Locations = None,
        test: Locations = None,
        batch_seconds: float = 2800.0,
        pack_seconds: float = 87.5,
        sampling: Sampling = Sampling(),
        noise: Noise = SILENCE,
        overlap: Noise = SILENCE,
        both_probability: float = 0.5,
        audio_probability: float = 0.5,
        seed: int = 0,
        workers: int | None = None,
    ) -> None:
        """Packs of audio from prepared corpora.

        Args:
            train: A prepared corpus, as a folder or a URL, or several.
            valid: The corpus to validate on.
            test: The corpus for `hubert test` and `hubert predict`.
            batch_seconds: Audio per update, over all devices. A multiple of pack_seconds.
            pack_seconds: Audio that a device takes at once. It decides the memory needed.
            sampling: How to balance several training corpora or languages.
            noise: Sound to add to the audio.
            overlap: A second kind, drawn independently, such as another talker.
            both_probability: How often an audio-visual model gets both of a training utterance's streams.
            audio_probability: Otherwise, how often it gets the audio rather than the lips.
            seed: Decides the order, crops, masks and dropout.
            workers: Loader processes per device. By default none when training on a CPU from local files.
        """
        super().__init__()
        require_seed(seed)
        self.packs_per_update = packs_per_update(batch_seconds, pack_seconds)
        if not (0 <= both_probability <= 1 and 0 <= audio_probability <= 1):
            raise UserError("data.both_probability and data.audio_probability must be from 0 to 1.")
        self.pack_seconds, self.sampling, self.seed, self.workers = pack_seconds, sampling, seed, workers
        self.both_probability, self.audio_probability = both_probability, audio_probability
        splits = {"train": train, "valid": valid, "test": test}
        self.corpora = {split: [Corpus(place) for place in listed(places)] for split, places in splits.items()}
        self.noises = {"noise": noise, "overlap": overlap}
        self.sounds = {name: Corpus(each.corpus) for name, each in self.noises.items() if each.corpus}
        self.intake = Intake()

    def serve(self, intake: Intake) -> None:
        """The task calls this once it knows its model, so that no setting has to repeat what the model reads."""
        self.intake = intake
        for corpus in (corpus for corpora in self.corpora.values() for corpus in corpora if intake.sees):
            corpus.require_video()

    @property
    def pack_frames(self) -> int:
        return round(self.pack_seconds * self.intake.frame_rate)

    @property
    def max_frames(self) -> int:
        """The most of a pack that one utterance takes."""
        return self.pack_frames

    @abstractmethod
    def trainable(self, corpus: Corpus) -> np.ndarray:
        """The numbers of the utterances to train on. Any others are reported."""

    @abstractmethod
    def read(self, split: str, corpus: int, numbers: np.ndarray, rng: np.random.Generator) -> Batch:
        """The batch made of some utterances of one corpus."""

    @property
    def batch_settings(self) -> dict[str, Any]:
        """How batches are made from any corpus."""
        batch_seconds = self.packs_per_update * self.pack_seconds
        names = ("pack_seconds", "seed", "both_probability", "audio_probability")
        return {"batch_seconds": batch_seconds} | {name: getattr(self, name) for name in names}

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides the training batches."""
        corpora = [corpus.fingerprint for corpus in self.corpora["train"]]
        noises = {
            name: asdict(noise) | {"corpus": noise.corpus and self.sounds[name].fingerprint}
            for name, noise in self.noises.items()
        }
        return self.batch_settings | noises | {"train": corpora, "sampling": asdict(self.sampling)}

    @property
    def shard_sets(self) -> Sequence[ShardSet]:
        return [*(corpus for corpora in self.corpora.values() for corpus in corpora), *self.sounds.values()]

    def clips(self, corpus: Corpus, numbers: range | np.ndarray) -> tuple[list[Clip], list[dict[str, Any]]]:
        """What the model reads of some utterances, and their metadata."""
        utterances = list(corpus.read(numbers, video=self.intake.sees))
        return [Clip.of(each.audio, each.video) for each in utterances], [each.metadata for each in utterances]

    def augment(
        self, clips: list[Clip], split: str, corpus: int, numbers: np.ndarray, rng: np.random.Generator
    ) -> list[Clip]:
        for name, noise in self.noises.items() if self.intake.hears else ():
            clips = noise.add(clips, numbers, self.sounds.get(name, self.corpora[split][corpus]), split == "train", rng)
        if split != "train":
            return clips
        if self.intake.hears and self.intake.sees:
            clips = [drop_a_stream(clip, self.both_probability, self.audio_probability, rng) for clip in clips]
        return [crop_and_flip(clip, rng) for clip in clips]

    def accumulation(self, world_size: int) -> int:
        return accumulation(self.packs_per_update, world_size, self.pack_seconds)

    def check_shards(self) -> None:
        for shards in self.shard_sets:
            shards.check()

    def training_packs(self) -> Callable[[int], Batch]:
        """The function from a pack's number to its batch."""
        corpora = self._required("train")
        groups = mix(corpora, self.sampling, [self.trainable(corpus) for corpus in corpora])
        streams = [
            Stream(
                group.numbers,
                self.frames(corpora[group.corpus], group.numbers),
                self.pack_frames,
                (self.seed, ORDER, i),
            )
            for i, group in enumerate(groups)
        ]
        mixture = Mixture([group.share for group in groups])
        return partial(self._training_pack, mixture, streams, [group.corpus for group in groups])

    def frames(self, corpus: Corpus, numbers: np.ndarray | slice) -> np.ndarray:
        """The room that each utterance takes in a pack."""
        return np.minimum(count_frames(corpus.num_samples[numbers], self.intake.frame_rate), self.max_frames)

    def train_dataloader(self) -> PackLoader:
        assert self.trainer is not None
        first = self.trainer.global_step * self.packs_per_update + self.trainer.global_rank
        return self._loader(self.training_packs(), Endless(first, self.trainer.world_size))

    def val_dataloader(self) -> PackLoader:
        return self._evaluation_loader("valid")

    def test_dataloader(self) -> PackLoader:
        for name, noise in self.noises.items():
            if noise != SILENCE and not noise.in_evaluation:
                log.warning("data.%s is for training. To test in it, set data.%s.in_evaluation=true.", name, name)
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> PackLoader:
        assert self.trainer is not None
        packs = self._evaluation_packs("test")
        share = equal_share(len(packs), self.trainer.global_rank, self.trainer.world_size)
        return self._loader(partial(self._whole_utterances, packs), share)

    def on_exception(self, exception: BaseException) -> None:
        """After a stop during validation, Lightning would leave the training workers, and the exit would wait."""
        assert self.trainer is not None
        self.trainer.fit_loop.teardown()

    def _training_pack(self, mixture: Mixture, streams: list[Stream], corpora: list[int], number: int) -> Batch:
        stream, position = mixture.locate(number)
        rng = np.random.default_rng([self.seed, CROPS, number])
        return self.read("train", corpora[stream], streams[stream].pack(position), rng)

    def _evaluation_packs(self, split: str) -> list[tuple[int, range]]:
        return [
            (number, utterances)
            for number, corpus in enumerate(self._required(split))
            for utterances in packs_in_order(self.frames(corpus, slice(None)), self.pack_frames)
        ]

    def _evaluation_loader(self, split: str) -> PackLoader:
        assert self.trainer is not None
        packs = self._evaluation_packs(split)
        share = equal_share(len(packs), self.trainer.global_rank, self.trainer.world_size)
        return self._loader(partial(self._evaluation_pack, split, packs), share)

    def _evaluation_pack(self, split: str, packs: list[tuple[int, range]], number: int) -> Batch:
        corpus, utterances = packs[number % len(packs)]
        batch = self.read(split, corpus, np.array(utterances), np.random.default_rng([self.seed, EVALUATION, number]))
        return replace(batch, is_filler=number >= len(packs))

    def _whole_utterances(self, packs: list[tuple[int, range]], number: int) -> Recordings:
        corpus, utterances = packs[number] if number < len(packs) else (0, range(0))
        clips, metadata = self.clips(self.corpora["test"][corpus], utterances)
        rng = np.random.default_rng([self.seed, EVALUATION, number])
        return Recordings(
            [each["id"] for each in metadata], self.augment(clips, "test", corpus, np.array(utterances), rng)
        )

    def _required(self, split: str) -> list[Corpus]:
        if not self.corpora[split]:
            raise UserError(f"This command needs a prepared corpus in data.{split}.")
        return self.corpora[split]

    def _loader(self, read: Callable[[int], Any], numbers: Iterable[int]) -> PackLoader:
        assert self.trainer is not None
        device, workers = self.trainer.strategy.root_device, self.workers
        if workers is None and device.type == "cpu":  # the step keeps every core busy; only a network wait can overlap
            workers = 2 * any(is_url(shards.location) for shards in self.shard_sets)
        elif workers is None:
            workers = min(MAX_WORKERS, max(2, usable_cores() // self.trainer.num_devices - 1))
        return PackLoader(read, numbers, workers, device)
