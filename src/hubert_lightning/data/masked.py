"""The DataModule for pre-training: cropped and masked audio, with no labels."""

import logging
import math
from dataclasses import asdict, replace
from typing import Any, Literal

import numpy as np
from torch import Tensor

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.data.batch import Examples
from hubert_lightning.data.evaluation import MASKS, PICTURES, Evaluation, own_generators
from hubert_lightning.data.masks import require_spans, span_mask
from hubert_lightning.data.packed import PackedData
from hubert_lightning.data.schedule import fit_to_budget, require_crop
from hubert_lightning.data.sizes import PassSizes, usual_room
from hubert_lightning.data.streams import substitute
from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE, count_frames, count_samples
from hubert_lightning.kernels.frames import Room
from hubert_lightning.models.clip import Clip, InputSpec
from hubert_lightning.models.pack import Levels
from hubert_lightning.models.windows import WHOLE_SECONDS

log = logging.getLogger(__name__)

PAPER_MASKS = Evaluation()


def require_masking(masking: str, input_spec: InputSpec) -> None:
    if masking == "inputs" and not input_spec.sees:
        raise UserError("data.masking=inputs is for a model that reads lips. Use `features`.")


class _CroppedSizes(PassSizes):
    def largest_room(self, split: str, packs: int) -> Room:
        if split == "train":
            return super().largest_room(split, packs)
        data = self.data  # evaluation has its own crops, and one of them may be longer than a pack
        lengths = [data.evaluation_frames(data.corpora[split][n], each) for n, each in data.evaluation_packs(split)]
        frames, utterances, longest = usual_room(lengths, 1, math.inf)
        return Room(packs * frames, packs * utterances, longest)


class MaskedData(PackedData):
    """Crops utterances to fill each pack exactly, and draws their masks."""

    sizes_class = _CroppedSizes

    def __init__(
        self,
        crop_seconds: float = 15.62,
        min_seconds: float = 2.0,
        mask_probability: float = 0.8,
        mask_span: int = 10,
        masking: Literal["features", "inputs"] = "features",
        video_mask_probability: float = 0.3,
        video_mask_span: int = 5,
        evaluation: Evaluation = PAPER_MASKS,
        **kwargs: Any,
    ) -> None:
        """Cropped and masked audio.

        Args:
            crop_seconds: Longer training utterances are cropped at random.
            min_seconds: Shorter training utterances are left out.
            mask_probability: The share of training frames that would be masked if spans never overlapped.
            mask_span: Frames in a masked span.
            masking: One mask, on the front end's output; or, for a model that reads lips, one on each stream.
            video_mask_probability: With masks on the inputs, the video's own. Its masked runs are replaced by others.
            video_mask_span: Likewise.
            evaluation: The crops and masks of validation and tests, which the settings above leave alone.
        """
        super().__init__(**kwargs)
        require_spans(mask_probability, mask_span, "mask")
        require_spans(video_mask_probability, video_mask_span, "video_mask")
        require_crop(crop_seconds)
        self.crop_seconds, self.min_seconds = crop_seconds, min_seconds
        self.mask_probability, self.mask_span, self.masking = mask_probability, mask_span, masking
        self.video_mask_probability, self.video_mask_span = video_mask_probability, video_mask_span
        self.evaluation = evaluation

    def serve(self, input_spec: InputSpec) -> None:
        require_masking(self.masking, input_spec)
        super().serve(input_spec)

    @property
    def max_frames(self) -> int:
        return min(self.pack_frames, round(self.crop_seconds * self.input_spec.frame_rate))

    @property
    def pack_limit(self) -> float:
        return self.pack_frames

    @property
    def record(self) -> dict[str, Any]:
        return super().record | {"evaluation": asdict(self.evaluation)}

    @property
    def validates_with_other_masks(self) -> bool:
        """Than it trains with. Its validation scores may then be poor, though training has gone well."""
        if not self.has_fixed_evaluation:
            return False
        own = (self.evaluation.mask_probability, self.evaluation.mask_span, "features")
        return own != (self.mask_probability, self.mask_span, self.masking)

    def evaluation_frames(self, corpus: Corpus, numbers: np.ndarray | slice) -> np.ndarray:
        if not self.has_fixed_evaluation:
            return self.frames(corpus, numbers)
        rate = self.input_spec.frame_rate
        return np.minimum(count_frames(corpus.num_samples[numbers], rate), round(self.evaluation.crop_seconds * rate))

    def trainable(self, corpus: Corpus) -> np.ndarray:
        numbers = np.flatnonzero(corpus.num_samples >= self.min_seconds * SAMPLE_RATE)
        if not len(numbers):
            raise UserError(f"{corpus.location} has no utterance as long as data.min_seconds. Lower that setting.")
        if left_out := len(corpus) - len(numbers):
            log.info("Left out of training, because they are shorter than data.min_seconds: %d utterances", left_out)
        return numbers

    def read(self, split: str, corpus: int, numbers: np.ndarray, rng: np.random.Generator) -> Examples:
        source = self.corpora[split][corpus]
        if is_fixed := split != "train" and self.has_fixed_evaluation:
            lengths = self.evaluation_frames(source, numbers).tolist()
            spans = self.evaluation.mask_probability, self.evaluation.mask_span
            generators = own_generators(MASKS, corpus, numbers)
        else:
            lengths = fit_to_budget(self.frames(source, numbers), self.pack_frames).tolist()
            spans, generators = (self.mask_probability, self.mask_span), [rng] * len(numbers)
        stretches, targets, masks = [], [], []
        for units, length, own in zip(self.frame_targets(split, corpus, numbers), lengths, generators, strict=True):
            first = int(own.integers(units.shape[1] - length + 1))  # on a frame boundary, so labels keep their frames
            stretches.append(None if length == units.shape[1] else (first, length))
            targets.append(units[:, first : first + length])
            masks.append(span_mask(length, *spans, own))
        crops, uncropped, ids = self._crops(source, numbers, stretches)
        clips, mask, audio_mask = self.augment(crops, split, corpus, numbers, rng), np.concatenate(masks), None
        # The level to standardise by is the whole utterance's, unless noise has changed it.
        levels = [a if b.audio is c.audio else c.audio for a, b, c in zip(uncropped, crops, clips, strict=True)]
        if self.masking == "inputs":
            if is_fixed:  # the same frames are hidden as from any other model, in the way that this one has learned
                generators = own_generators(PICTURES, corpus, numbers)
            else:
                masks = [span_mask(n, self.video_mask_probability, self.video_mask_span, rng) for n in lengths]
            clips = list(map(_mask_video, clips, masks, generators))
            audio_mask = mask & self.input_spec.hears
            mask = audio_mask | np.concatenate(masks)
        return Examples(clips, mask, np.concatenate(targets, 1), ids, int(rng.integers(1 << 62)), audio_mask, levels)

    def frame_targets(self, split: str, corpus: int, numbers: np.ndarray) -> list[np.ndarray]:
        """(label sets, frames) for each whole utterance. Here there are no label sets."""
        lengths = count_frames(self.corpora[split][corpus].num_samples[numbers], self.input_spec.frame_rate)
        return [np.zeros((0, length), np.int64) for length in lengths]

    def stand_in(self, clips: list[Clip], mask: np.ndarray) -> Examples:
        targets = np.zeros((self.label_sets, len(mask)), np.int64)
        return Examples(clips, mask, targets, [""] * len(clips), 0, mask if self.masking == "inputs" else None)

    def _crops(
        self, corpus: Corpus, numbers: np.ndarray, stretches: list[tuple[int, int] | None]
    ) -> tuple[list[Clip], list[Tensor], list[str]]:
        """Each utterance's stretch of frames, all of its audio that was decoded, and its id.

        Only the stretch is decoded, unless the model needs the utterance's level. A long recording has no one level:
        in inference too its windows are standardised alone.
        """
        rate, standardizes, spans, cuts = self.input_spec.frame_rate, Levels in self.input_spec.tables, [], []
        for stretch, num_samples in zip(stretches, corpus.num_samples[numbers].tolist(), strict=True):
            if stretch is None or (standardizes and num_samples <= WHOLE_SECONDS * SAMPLE_RATE):
                spans.append((0, num_samples))
                cuts.append(stretch)
            else:
                first = stretch[0] * SAMPLE_RATE // rate
                spans.append((first, first + count_samples(stretch[1], rate)))
                cuts.append(None)
        # As int16 they are half the bytes to copy, here and on the way to the device.
        as_floats = standardizes or any(noise.probability or noise.in_evaluation for noise in self.noises.values())
        read = list(corpus.read(numbers, self.input_spec.sees, spans, "float32" if as_floats else "int16"))
        decoded = [Clip.of(each.audio, each.video) for each in read]
        crops = [clip.frames(*cut, rate) if cut else clip for clip, cut in zip(decoded, cuts, strict=True)]
        return crops, [clip.audio for clip in decoded], [each.metadata["id"] for each in read]


def _mask_video(clip: Clip, mask: np.ndarray, rng: np.random.Generator) -> Clip:
    return clip if clip.video is None else replace(clip, video=substitute(clip.video, mask, rng))
