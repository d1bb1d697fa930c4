"""The DataModule that every task shares: which rank reads which pack."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from lightning import LightningDataModule

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.mixture import Sampling, mix
from hubert_lightning.corpus.shards import ShardSet
from hubert_lightning.data.batch import Batch, Examples, Recordings
from hubert_lightning.data.dealing import packs_per_rank
from hubert_lightning.data.evaluation import DATA_FILE, NOISE, own_generators
from hubert_lightning.data.loaders import PackLoader
from hubert_lightning.data.noise import Noise
from hubert_lightning.data.schedule import Mixture, Schedule, Stream, packs_in_order, turns
from hubert_lightning.data.serving import evaluation_loader, prediction_loader, training_loader
from hubert_lightning.data.sizes import PassSizes
from hubert_lightning.data.streams import crop_and_flip, drop_a_stream
from hubert_lightning.errors import UserError, require_seed
from hubert_lightning.frames import VIDEO_RATE, count_frames
from hubert_lightning.models.clip import Clip, InputSpec
from hubert_lightning.settings.classes import plain_arguments
from hubert_lightning.settings.deciding import deciding
from hubert_lightning.system.files import write_json

log = logging.getLogger(__name__)

Locations = str | list[str] | None
MAX_WORKERS, MAX_VIDEO_WORKERS = 6, 12  # six decode about twice the audio that an H100 trains base on
SILENCE = Noise()
SPLITS = ("train", "valid", "test")
CROPS, ORDER, EVALUATION = range(3)  # keep the random streams apart


def listed(locations: Locations) -> list[str]:
    """From Python, a location may be a Path."""
    return [str(each) for each in ([locations] if isinstance(locations, str | Path) else locations or ())]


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
    """Deals packs out to the ranks. A subclass says which utterances it trains on, and what it makes of a pack's.

    The arguments of `__init__` are the settings under `data`, and every checkpoint stores them.
    """

    needs_labels: ClassVar[bool] = False
    """Whether it takes `train_labels` and `valid_labels`, for which a run then clusters and labels first."""
    sizes_class: ClassVar[type[PassSizes]] = PassSizes
    label_sets = 0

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
        packs_at_once: int | None = None,
    ) -> None:
        """Packs of audio from prepared corpora.

        Args:
            train: A prepared corpus, as a folder or a URL, or several.
            valid: The corpus to validate on.
            test: The corpus for `hubert test` and `hubert predict`.
            batch_seconds: Audio per update, over all devices. A multiple of pack_seconds.
            pack_seconds: Audio in a pack, which is the least that a device takes at once.
            sampling: How to balance several training corpora or languages.
            noise: Sound to add to the audio.
            overlap: A second kind, drawn independently, such as another talker.
            both_probability: How often an audio-visual model gets both of a training utterance's streams.
            audio_probability: Otherwise, how often it gets the audio rather than the lips.
            seed: Decides training's order, crops, masks and dropout.
            workers: Loader processes per device. By default none when training on a CPU from local files.
            packs_at_once: The most packs that a device takes in one pass. It changes speed and memory, not the data.
                By default as many as fit a GPU's memory, and 1 on a CPU.
        """
        super().__init__()
        self.save_hyperparameters(logger=False)
        self._arguments = plain_arguments(self.hparams)
        require_seed(seed)
        self.packs_per_update = packs_per_update(batch_seconds, pack_seconds)
        if not (0 <= both_probability <= 1 and 0 <= audio_probability <= 1):
            raise UserError("data.both_probability and data.audio_probability must be from 0 to 1.")
        if (workers or 0) < 0 or (packs_at_once is not None and packs_at_once < 1):
            raise UserError("data.workers cannot be negative, and data.packs_at_once must be at least 1.")
        self.packs_at_once = packs_at_once
        self.pass_sizes = dict.fromkeys(SPLITS, packs_at_once or 1)
        """The most packs in a pass, by split. The Trainer measures them on a GPU."""
        self.spare_cores = 0
        """This rank's cores, less the one that launches its work. The Trainer counts them."""
        self.pack_seconds, self.sampling, self.seed, self.workers = pack_seconds, sampling, seed, workers
        self.both_probability, self.audio_probability = both_probability, audio_probability
        splits = {"train": train, "valid": valid, "test": test}
        self.corpora = {split: [Corpus(place) for place in listed(places)] for split, places in splits.items()}
        self.noises = {"noise": noise, "overlap": overlap}
        self.sounds = {name: Corpus(each.corpus) for name, each in self.noises.items() if each.corpus}
        self.input_spec = InputSpec()
        self._schedule: Schedule | None = None
        self._continues_fixed_evaluation = False
        self._fixed_in_worker = True

    def __getstate__(self) -> dict[str, Any]:
        """For workers that are spawned, not forked. They need neither the Trainer nor, through it, the model."""
        return self.__dict__ | {"trainer": None, "_fixed_in_worker": self.has_fixed_evaluation}

    @property
    def has_fixed_evaluation(self) -> bool:
        """Whether validation is free of training's settings, as it is in all but training that 0.3.0 began.

        That goes on validating as it did, since a scheduler or a choice of checkpoint may rest on its earlier losses.
        """
        if self.trainer is None:
            return self._fixed_in_worker
        resumes = self.trainer.state.fn == "fit" and self.trainer.ckpt_path is not None
        return self._continues_fixed_evaluation or not resumes

    def state_dict(self) -> dict[str, Any]:
        return {"has_fixed_evaluation": self.has_fixed_evaluation}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._continues_fixed_evaluation = state_dict["has_fixed_evaluation"]

    def serve(self, input_spec: InputSpec) -> None:
        """The task calls this once it knows its model, so that no setting has to repeat what the model reads."""
        self.input_spec, self._schedule = input_spec, None
        for corpus in (corpus for corpora in self.corpora.values() for corpus in corpora if input_spec.sees):
            corpus.require_video()

    @property
    def pack_frames(self) -> int:
        return round(self.pack_seconds * self.input_spec.frame_rate)

    @property
    def max_frames(self) -> int:
        """The most of a pack that one utterance takes."""
        return self.pack_frames

    @property
    def pack_limit(self) -> float:
        """The frames that a pack is cropped to."""
        return math.inf

    @property
    def workers_for_gpu(self) -> int:
        return min(max(2, self.spare_cores), MAX_VIDEO_WORKERS if self.input_spec.sees else MAX_WORKERS)

    @abstractmethod
    def trainable(self, corpus: Corpus) -> np.ndarray:
        """The numbers of the utterances to train on. Any others are reported."""

    @abstractmethod
    def read(self, split: str, corpus: int, numbers: np.ndarray, rng: np.random.Generator) -> Examples:
        """The pack made of some utterances of one corpus."""

    def join(self, packs: Sequence[Any]) -> Any:
        """The batch for one pass."""
        return Batch.of(packs, self.input_spec)

    def stand_in(self, clips: list[Clip], mask: np.ndarray) -> Examples:
        """A pack of these clips with made-up targets, to measure memory with."""
        raise NotImplementedError

    @property
    def batch_settings(self) -> dict[str, Any]:
        """How batches are made from any corpus."""
        of_corpora = (*SPLITS, *(f"{split}_labels" for split in SPLITS), "sampling", *self.noises)
        settings = {name: value for name, value in deciding("data", self._arguments).items() if name not in of_corpora}
        return settings | {"batch_seconds": self.packs_per_update * self.pack_seconds}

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
    def record(self) -> dict[str, Any]:
        """What `hubert compare` must know of the data, by fingerprint, even when they have moved."""
        corpora = {split: [corpus.fingerprint for corpus in self.corpora[split]] for split in ("train", "valid")}
        sounds = {name: corpus.fingerprint for name, corpus in self.sounds.items()}
        kind = {"frame_rate": self.input_spec.frame_rate, "has_fixed_evaluation": self.has_fixed_evaluation}
        return corpora | sounds | kind

    @property
    def shard_sets(self) -> Sequence[ShardSet]:
        return [*(corpus for corpora in self.corpora.values() for corpus in corpora), *self.sounds.values()]

    def clips(self, corpus: Corpus, numbers: range | np.ndarray) -> tuple[list[Clip], list[dict[str, Any]]]:
        """What the model reads of some utterances, and their metadata."""
        utterances = list(corpus.read(numbers, self.input_spec.sees))
        return [Clip.of(each.audio, each.video) for each in utterances], [each.metadata for each in utterances]

    def augment(
        self, clips: list[Clip], split: str, corpus: int, numbers: np.ndarray, rng: np.random.Generator
    ) -> list[Clip]:
        noises = self.noises if self.input_spec.hears else {}
        for stream, (name, noise) in enumerate(noises.items(), NOISE):
            sounds = self.sounds.get(name, self.corpora[split][corpus])
            if noise.in_evaluation and self._has_own_noise(split):
                clips = noise.add_to_each(clips, numbers, sounds, own_generators(stream, corpus, numbers))
            else:
                clips = noise.add(clips, numbers, sounds, split == "train", rng)
        if split != "train":
            return clips
        if self.input_spec.hears and self.input_spec.sees:
            clips = [drop_a_stream(clip, self.both_probability, self.audio_probability, rng) for clip in clips]
        return [crop_and_flip(clip, rng) for clip in clips]

    def _has_own_noise(self, split: str) -> bool:
        """Where validation steers training, as the autoencoder's does, it keeps to the seed, as all training does."""
        return split != "train" and self.has_fixed_evaluation and not (split == "valid" and "valid" in self.settings)

    def packs_per_rank(self, world_size: int) -> int:
        return packs_per_rank(self.packs_per_update, world_size, self.pack_seconds)

    def check_shards(self) -> None:
        for shards in self.shard_sets:
            shards.check()

    @property
    def schedule(self) -> Schedule:
        if self._schedule is None:
            corpora = self._required("train")
            groups = mix(corpora, self.sampling, [self.trainable(corpus) for corpus in corpora])
            streams = []
            for number, group in enumerate(groups):
                lengths = count_frames(corpora[group.corpus].num_samples[group.numbers], self.input_spec.frame_rate)
                numbers = np.repeat(group.numbers, turns(lengths, self.max_frames))
                frames = self.frames(corpora[group.corpus], numbers)
                streams.append(Stream(numbers, frames, self.pack_frames, (self.seed, ORDER, number)))
            mixture = Mixture([group.share for group in groups])
            self._schedule = Schedule(mixture, streams, [group.corpus for group in groups])
        return self._schedule

    def training_reader(self) -> Callable[[int], Any]:
        """The function from a pack's number to what `read` makes of it."""
        return partial(self._training_pack, self.schedule)

    def training_packs(self) -> Callable[..., Any]:
        """The function from one or more packs' numbers to their batch."""
        return partial(self._batch, self.training_reader())

    def frames(self, corpus: Corpus, numbers: np.ndarray | slice) -> np.ndarray:
        """The room that each utterance takes in a pack."""
        return np.minimum(count_frames(corpus.num_samples[numbers], self.input_spec.frame_rate), self.max_frames)

    def evaluation_frames(self, corpus: Corpus, numbers: np.ndarray | slice) -> np.ndarray:
        return self.frames(corpus, numbers)

    @property
    def sizes(self) -> PassSizes:
        return self.sizes_class(self)

    def evaluation_share(self, split: str, world_size: int) -> int:
        """The most packs of a split that one rank gets."""
        return math.ceil(len(self.evaluation_packs(split)) / world_size)

    def train_dataloader(self) -> PackLoader:
        trainer: Any = self.trainer
        if hasattr(trainer, "folder") and trainer.is_global_zero and not trainer.fast_dev_run:  # our own Trainer
            write_json(Path(trainer.default_root_dir, DATA_FILE), self.record)
        if self.corpora["valid"] and not self.has_fixed_evaluation:
            log.info("An earlier release began this training, so it goes on validating as that release did.")
        return training_loader(self, trainer)

    def val_dataloader(self) -> PackLoader:
        return evaluation_loader(self, self.trainer, "valid")

    def test_dataloader(self) -> PackLoader:
        for name, noise in self.noises.items():
            if noise != SILENCE and not noise.in_evaluation:
                log.warning("data.%s is for training. To test in it, set data.%s.in_evaluation=true.", name, name)
        return evaluation_loader(self, self.trainer, "test")

    def predict_dataloader(self) -> PackLoader:
        return prediction_loader(self, self.trainer)

    def on_exception(self, exception: BaseException) -> None:
        """After a stop during validation, Lightning would leave the training workers, and the exit would wait."""
        assert self.trainer is not None
        self.trainer.fit_loop.teardown()

    def _batch(self, read: Callable[[int], Any], *numbers: int) -> Any:
        return self.join([read(number) for number in numbers])

    def _training_pack(self, schedule: Schedule, number: int) -> Examples:
        return self.read("train", *schedule.pack(number), np.random.default_rng([self.seed, CROPS, number]))

    def evaluation_packs(self, split: str) -> list[tuple[int, range]]:
        return [
            (number, utterances)
            for number, corpus in enumerate(self._required(split))
            for utterances in packs_in_order(self.evaluation_frames(corpus, slice(None)), self.pack_frames)
        ]

    def evaluation_batch(self, split: str, packs: list[tuple[int, range]], *numbers: int) -> Any:
        """A rank that has no packs left repeats the first, to keep in step."""
        read = []
        for number in numbers or [0]:
            corpus, utterances = packs[number]
            rng = np.random.default_rng([self.seed, EVALUATION, number])
            read.append(self.read(split, corpus, np.array(utterances), rng))
        return replace(self.join(read), is_filler=not numbers)

    def whole_utterances(self, packs: list[tuple[int, range]], *numbers: int) -> Recordings:
        recordings = Recordings([], [])
        for number in numbers:
            corpus, utterances = packs[number]
            clips, metadata = self.clips(self.corpora["test"][corpus], utterances)
            rng = np.random.default_rng([self.seed, EVALUATION, number])
            recordings.ids += [each["id"] for each in metadata]
            recordings.clips += self.augment(clips, "test", corpus, np.array(utterances), rng)
        return recordings

    def _required(self, split: str) -> list[Corpus]:
        if not self.corpora[split]:
            raise UserError(f"This command needs a prepared corpus in data.{split}.")
        return self.corpora[split]
