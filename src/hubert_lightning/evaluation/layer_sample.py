"""Every layer of a model for a random sample of a source, from one pass over its audio."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.frames import count_frames
from hubert_lightning.inference.utterances import Utterance
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.kernels.precision import Precision, autocast, for_inference
from hubert_lightning.models.clip import Clip
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.frontends.filterbank import standardize
from hubert_lightning.models.windows import map_packs
from hubert_lightning.prepare.catalog import MAX_UTTERANCE_SECONDS
from hubert_lightning.system.progress import Progress
from hubert_lightning.units.codebook import require_finite

log = logging.getLogger(__name__)


class LayerSample:
    """Whole utterances in the source's order. They are decoded at once, and `encode` then holds their features."""

    def __init__(
        self,
        encoder: Encoder,
        candidates: Sequence[Utterance],
        minutes: float,
        seed: int,
        suits: Callable[[Utterance, int], bool] | None = None,
    ) -> None:
        """`suits` is given an utterance and its number of frames."""
        self._encoder, self.rate = encoder, encoder.input_spec.frame_rate
        self.layers = range(1, encoder.config.layers + 1)
        self.is_whole = True
        """Whether the minutes were enough for all the candidates."""
        self.unsuited = 0
        clips: dict[int, Clip] = {}
        faults, num_frames = [], 0
        for number in np.random.default_rng(seed).permutation(len(candidates)):
            if num_frames >= minutes * 60 * self.rate:
                self.is_whole = False
                break
            try:
                clip = candidates[number].clip(encoder.input_spec)
            except UserError as error:
                faults.append(error)
                continue
            length = count_frames(len(clip.audio), self.rate)
            if suits is None or suits(candidates[number], length):
                if length > max(MAX_UTTERANCE_SECONDS, minutes * 60) * self.rate:  # every layer of it would be held
                    raise UserError(
                        f"{candidates[number].name} lasts {length / self.rate / 60:.0f} minutes, and the sample is to "
                        f"be {minutes:g}. Cut the recordings with `hubert prepare`, and give that corpus."
                    )
                clips[number] = clip
                num_frames += length
            else:
                self.unsuited += 1
        if len(faults) > len(clips) + self.unsuited:  # something is wrong with the source, and not with a file
            raise faults[0]
        for fault in faults:
            log.warning("Left out: %s", fault)
        self.utterances = [candidates[number] for number in sorted(clips)]
        self._clips = [clips[number] for number in sorted(clips)]
        self.lengths = [count_frames(len(clip.audio), self.rate) for clip in self._clips]
        self._packs: list[Tensor] = []  # (frames, layers, width) each, on the host
        self.device = torch.device("cpu")

    def encode(self, device: torch.device, precision: Precision) -> None:
        encoder, self.device = for_inference(self._encoder, device, precision), device
        packs = map_packs(
            lambda pack: encoder.layer_outputs(pack, self.layers), self._clips, device, encoder.input_spec
        )
        with torch.no_grad(), autocast(device, precision), Progress("features", len(self._clips), "utterances") as bar:
            for values, lengths in packs:
                self._packs.append(values.cpu())
                bar.advance(len(lengths))
        self._clips = []

    def frames(self, layer: int, standardized: bool = False) -> Tensor:
        """(frames, width) float32, on the device."""
        frames = torch.cat([pack[:, layer - 1] for pack in self._packs]).to(self.device).float()
        if standardized:
            frames = standardize(frames, Frames.of_lengths(self.lengths).to(self.device))
        require_finite(frames)
        return frames
