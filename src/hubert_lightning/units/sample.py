"""Drawing the frames to cluster."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.mixture import Sampling, mix
from hubert_lightning.errors import UserError
from hubert_lightning.frames import count_frames
from hubert_lightning.kernels import memory, switch
from hubert_lightning.kernels.frames import places_in_runs
from hubert_lightning.kernels.precision import Precision
from hubert_lightning.models.clip import Clip
from hubert_lightning.system.host_memory import host_bytes
from hubert_lightning.system.progress import Progress
from hubert_lightning.system.transfer import send
from hubert_lightning.units.codebook import require_finite
from hubert_lightning.units.features import Features
from hubert_lightning.units.reading import read_ahead

HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_FRAMES = 30_000
WORKING_BYTES = 8 << 30  # left on a GPU for computing the features, and then for FAISS


@dataclass(frozen=True)
class Draw:
    """Whole utterances of one corpus in stored order, and which of each one's frames go where."""

    corpus: Corpus
    numbers: np.ndarray
    fitted: np.ndarray
    """Frames taken for the fit, from the start."""
    held_out: np.ndarray
    """Frames held out, from the end."""


def draw(corpora: Sequence[Corpus], sampling: Sampling, num_frames: int | None, seed: int, rate: int) -> list[Draw]:
    """Random utterances with `num_frames` to fit on, or with all that are not held out. None is drawn twice."""
    groups = mix(corpora, sampling)
    lengths = [count_frames(corpora[group.corpus].num_samples[group.numbers], rate) for group in groups]
    # The largest sample that keeps the groups' proportions.
    available = round(min(frames.sum() / group.share for group, frames in zip(groups, lengths, strict=True)))
    spare = min(MAX_HELD_OUT_FRAMES, HELD_OUT_SHARE * min(available, num_frames or available))
    wanted = min(num_frames or available, available - spare)
    edges = np.round(np.cumsum([0, *(group.share for group in groups)]) * wanted).astype(int)
    draws = []
    for number, (group, frames) in enumerate(zip(groups, lengths, strict=True)):
        order = np.random.default_rng([seed, number]).permutation(len(frames))
        frames, fitted, held_out = frames[order], np.zeros_like(frames), np.zeros_like(frames)
        held_out[order] = _take(frames[::-1], max(1, int(spare * group.share)))[::-1]
        fitted[order] = _take(frames - held_out[order], frames.sum() if num_frames is None else np.diff(edges)[number])
        used = fitted + held_out > 0
        draws.append(Draw(corpora[group.corpus], group.numbers[used], fitted[used], held_out[used]))
    return draws


def _take(frames: np.ndarray, total: int) -> np.ndarray:
    return np.clip(total - (frames.cumsum() - frames), 0, frames)


def gather(
    draws: Sequence[Draw], features: Features, device: torch.device, precision: Precision, threads: int
) -> tuple[Tensor, Tensor]:
    """The frames to fit on, which stay on the device if they fit there, and the held-out ones on the host."""
    total, width = sum(int(each.fitted.sum()) for each in draws), features.width
    extract = features.extractor(device, precision)
    fitted, held_out, filled = _room_for(total, width, device), [], 0
    with Progress("features", sum(len(each.numbers) for each in draws), "utterances") as progress:
        for each in draws:
            utterances = read_ahead(each.corpus, [each.numbers], features.input_spec.sees, threads)
            done = 0
            for frames, lengths in extract(Clip.of(one.audio, one.video) for one in utterances if one):
                owner, place = places_in_runs(np.array(lengths))
                heads = _chosen(frames, place < each.fitted[done + owner])
                fitted[filled : filled + len(heads)] = heads
                held_out.append(_chosen(frames, place >= np.array(lengths)[owner] - each.held_out[done + owner]))
                filled, done = filled + len(heads), done + len(lengths)
                progress.advance(len(lengths))
    tails = torch.cat(held_out).cpu()
    require_finite(fitted)
    require_finite(tails)
    return fitted, tails


def _chosen(frames: Tensor, chosen: np.ndarray) -> Tensor:
    return frames.index_select(0, send(torch.from_numpy(np.flatnonzero(chosen)), frames.device))


def _room_for(rows: int, width: int, device: torch.device) -> Tensor:
    needed = 4 * rows * width
    if switch.is_gpu(device) and needed + WORKING_BYTES < memory.free_bytes(device):
        return torch.empty(rows, width, device=device)
    host = host_bytes()
    if needed > 0.8 * host:
        raise UserError(
            f"The sample takes {needed / 1e9:.0f} GB, and this process may use {host / 1e9:.0f}. "
            "Lower --sample, or give the job more memory."
        )
    return torch.empty(rows, width)
