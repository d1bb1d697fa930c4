"""Scoring every layer of a model in one pass."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import UnitSequence
from hubert_lightning.errors import UserError, require_seed
from hubert_lightning.evaluation.alignments import read_alignments
from hubert_lightning.evaluation.pieces import follow_pieces
from hubert_lightning.evaluation.quality import count_pairs, coverage, scores
from hubert_lightning.frames import count_frames
from hubert_lightning.inference.options import one_device, require_positive
from hubert_lightning.interop.loading import load_encoder
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.kernels.precision import Precision, autocast, for_inference
from hubert_lightning.models.clip import Clip
from hubert_lightning.models.frontends.filterbank import standardize as standardized
from hubert_lightning.models.windows import map_packs
from hubert_lightning.system.progress import Progress
from hubert_lightning.units.codebook import nearest, require_finite
from hubert_lightning.units.kmeans import KMeans


def sweep(
    model: str,
    corpus: str,
    phones: Path,
    clusters: int = 100,
    minutes: float = 20.0,
    standardize: bool = False,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
    phone_tier: str | None = None,
) -> list[dict[str, Any]]:
    """Cluster each layer of a model, and score its units against phone times.

    Args:
        model: A checkpoint, a run folder, or a Hugging Face name or folder.
        corpus: A prepared corpus.
        phones: A CTM file, or a folder of TextGrids or .phn files.
        clusters: The number of units.
        minutes: Aligned audio to cluster and score. Every layer's features for it are held in memory.
        standardize: Give each utterance's features zero mean and unit variance.
        seed: Decides the sample and the first centroids.
        device: auto, cpu, cuda or cuda:N.
        precision: `auto` is bf16 where the device has instructions for it.
        phone_tier: The TextGrids' tier of phones, if it is not `phones` or `MAU`.
    """
    require_positive(clusters=clusters, minutes=minutes)
    require_seed(seed)
    where, audio = one_device(device), Corpus(corpus)
    alignments = follow_pieces(read_alignments(phones, phone_tier), audio)
    encoder = for_inference(load_encoder(model), where, precision)
    rate, sees = encoder.input_spec.frame_rate, encoder.input_spec.sees
    ids = {number: entry["id"] for number, entry in enumerate(audio.metadata()) if entry["id"] in alignments.spans}
    order = np.random.default_rng(seed).permutation(np.array(list(ids), dtype=int))
    lengths = count_frames(audio.num_samples[order], rate)
    chosen = np.sort(order[lengths.cumsum() - lengths < minutes * 60 * rate])
    if (num_frames := count_frames(audio.num_samples[chosen], rate).sum()) < clusters:
        if len(chosen) < len(order):
            raise UserError(
                f"--minutes {minutes} gives {num_frames} frames for {clusters} clusters. Give more minutes."
            )
        raise UserError(
            f"{phones} aligns only {num_frames} frames of {corpus}, for {clusters} clusters. "
            "Check that their ids match, or give fewer --clusters."
        )

    layers, outputs, sizes = range(1, encoder.config.layers + 1), [], []
    clips = (Clip.of(utterance.audio, utterance.video) for utterance in audio.read(chosen, sees))
    with torch.no_grad(), autocast(where, precision), Progress("features", len(chosen), "utterances") as progress:
        for output in map_packs(lambda pack: encoder.layer_outputs(pack, layers), clips, where, encoder.input_spec):
            outputs.append(output.values.cpu())
            sizes += output.lengths
            progress.advance(len(output.lengths))
    rows, all_frames = [], count_frames(audio.num_samples, rate).sum()
    for layer in layers:
        frames = torch.cat([output[:, layer - 1] for output in outputs]).to(where).float()
        if standardize:
            frames = standardized(frames, Frames.of_lengths(sizes).to(where))
        require_finite(frames)
        centroids, _ = KMeans(clusters, seed=seed).fit(frames, where)
        units = nearest(frames, centroids.to(where)).cpu().split(sizes)
        sequences = (UnitSequence(ids[number], found.numpy()) for number, found in zip(chosen, units, strict=True))
        joint = count_pairs(sequences, alignments, clusters, rate)
        rows.append({"layer": layer, **scores(joint, rate), **coverage(joint, all_frames, rate)})
    return rows
