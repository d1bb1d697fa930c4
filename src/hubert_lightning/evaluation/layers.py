"""`hubert sweep`: scoring every layer of a model by phone times, or by transcripts, or by neither."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import UnitSequence
from hubert_lightning.errors import UserError, require_seed
from hubert_lightning.evaluation.alignments import require_phones_for_tier
from hubert_lightning.evaluation.layer_sample import LayerSample
from hubert_lightning.evaluation.linear_ctc import MAX_UTTERANCE_SECONDS, LinearProbes, can_align, spoken
from hubert_lightning.evaluation.quality import alignments_for, count_pairs, coverage, scores, unmatched_error
from hubert_lightning.evaluation.symbol_times import symbols_by_frame
from hubert_lightning.frames import count_frames
from hubert_lightning.inference.options import one_device, require_positive
from hubert_lightning.inference.utterances import Utterance, Utterances
from hubert_lightning.interop.loading import load_encoder
from hubert_lightning.kernels.precision import Precision
from hubert_lightning.models.rank import effective_rank, gram_matrix
from hubert_lightning.models.vocabulary import Kind
from hubert_lightning.system.progress import Progress
from hubert_lightning.units.choosing import CLUSTERS
from hubert_lightning.units.codebook import nearest
from hubert_lightning.units.kmeans import KMeans

log = logging.getLogger(__name__)


Rows = list[dict[str, Any]]


def sweep(
    model: str,
    corpus: str,
    phones: Path | None = None,
    clusters: int | None = None,
    minutes: float = 20.0,
    standardize: bool = False,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
    symbols: Kind | None = None,
    transcripts: bool = True,
    phone_tier: str | None = None,
) -> Rows:
    """Cluster each layer of a model, and mark the one whose units say most about phone times, or else transcripts.

    With neither, give each layer's effective rank.

    Args:
        model: A checkpoint, a run folder, or a Hugging Face name or folder.
        corpus: A prepared corpus, a folder of audio or a manifest.
        phones: A CTM file, or a folder of TextGrids or .phn files.
        clusters: The number of units. Default: 100.
        minutes: The audio to sample. Every layer's features for it are held in memory.
        standardize: Give each utterance's features zero mean and unit variance.
        seed: Decides the sample, the first centroids and the probes' batches.
        device: auto, cpu, cuda or cuda:N.
        precision: `auto` is bf16 where the device has instructions for it.
        symbols: What the transcripts are read as: characters, which is the default, or phones with spaces between.
        transcripts: Without them, give the effective rank even of transcribed audio.
        phone_tier: The TextGrids' tier of phones, if it is not `phones` or `MAU`.
    """
    require_options(phones, phone_tier, clusters, minutes, seed, symbols, transcripts)
    job = _Sweep(model, clusters or CLUSTERS, minutes, standardize, seed, one_device(device), precision)
    utterances = list(Utterances(corpus, transcripts=transcripts and not phones))
    transcribed = [utterance for utterance in utterances if utterance.text]
    if phones:
        rows = job.by_phones(utterances, Path(phones), phone_tier, corpus)
    elif transcripts and transcribed:
        rows = job.by_transcripts(transcribed, symbols or "characters", corpus)
    else:
        require_no_clustering(clusters, symbols)
        return job.by_rank(utterances)
    best = best_layer(rows)
    return [row | {"best": row["layer"] == best} for row in rows]


def require_options(
    phones: Path | None,
    phone_tier: str | None,
    clusters: int | None,
    minutes: float,
    seed: int,
    symbols: Kind | None,
    transcripts: bool,
) -> None:
    require_positive(clusters=clusters, minutes=minutes)
    require_seed(seed)
    if phones and (symbols or not transcripts):
        raise UserError("With --phones no transcript is read. Leave out --symbols and --no-transcripts.")
    require_phones_for_tier(phones, phone_tier)


def require_no_clustering(clusters: int | None, symbols: Kind | None) -> None:
    if clusters or symbols:
        raise UserError("With no phone times or transcripts, nothing is clustered. Leave out --clusters and --symbols.")


def best_layer(rows: Rows) -> int:
    """Of a sweep by phone times or transcripts."""
    score = "pnmi" if "pnmi" in rows[0] else "symbol_nmi"
    return max(rows, key=lambda row: row[score])["layer"]


@dataclass(frozen=True)
class _Sweep:
    model: str
    clusters: int
    minutes: float
    standardize: bool
    seed: int
    device: torch.device
    precision: Precision

    def by_phones(self, utterances: list[Utterance], phones: Path, tier: str | None, source: str) -> Rows:
        alignments = alignments_for(phones, tier, source, (utterance.id for utterance in utterances))
        aligned = [utterance for utterance in utterances if utterance.id in alignments.spans]
        if not aligned:
            raise unmatched_error(utterances[0].id, next(iter(alignments.spans)))
        sample = LayerSample(load_encoder(self.model), aligned, self.minutes, self.seed)
        self._require_frames(sample, f"{phones} aligns", source)
        sample.encode(self.device, self.precision)
        # Only a corpus knows its whole length without being decoded.
        all_frames = count_frames(Corpus(source).num_samples, sample.rate).sum() if Corpus.exists(source) else None
        rows = []
        for layer, units in self._units(sample):
            parts = zip(sample.utterances, np.split(units, np.cumsum(sample.lengths)[:-1]), strict=True)
            sequences = (UnitSequence(utterance.id, own) for utterance, own in parts)
            joint = count_pairs(sequences, alignments, self.clusters, sample.rate)
            rows.append({"layer": layer, **scores(joint, sample.rate), **coverage(joint, all_frames, sample.rate)})
        return rows

    def by_transcripts(self, utterances: list[Utterance], kind: Kind, source: str) -> Rows:
        """As `by_phones`, with the times that probes find for the transcripts' symbols in place of phone times."""
        encoder = load_encoder(self.model)

        def suits(utterance: Utterance, num_frames: int) -> bool:
            return can_align(spoken(utterance.text or "", kind), kind, num_frames, encoder.input_spec.frame_rate)

        sample = LayerSample(encoder, utterances, self.minutes, self.seed, suits)
        if len(sample.utterances) < 2:
            raise UserError(
                f"A probe needs two utterances of up to {MAX_UTTERANCE_SECONDS} s with a frame for each symbol of "
                f"their transcripts, and {self.minutes:g} minutes of {source} hold {len(sample.utterances)}. "
                + (
                    "List shorter segments in a manifest, or give --phones."
                    if sample.is_whole
                    else "Give more minutes."
                )
            )
        if sample.unsuited:
            log.warning(
                "Left out, because they last over %d s or have no frame for each symbol: %d utterances.",
                MAX_UTTERANCE_SECONDS,
                sample.unsuited,
            )
        self._require_frames(sample, "The transcripts cover", source)
        sample.encode(self.device, self.precision)
        texts = [spoken(utterance.text or "", kind) for utterance in sample.utterances]
        probes = LinearProbes(map(sample.frames, sample.layers), sample.lengths, texts, kind, sample.rate)
        probes.fit(self.seed)
        losses, symbols = probes.held_out_losses(), symbols_by_frame(probes, sample.rate)
        rows = []
        for layer, units in self._units(sample):
            joint = np.zeros((len(probes.vocabulary.symbols), self.clusters), dtype=int)
            np.add.at(joint, (symbols, units), 1)
            rows.append({"layer": layer, "symbol_nmi": scores(joint)["pnmi"], "probe_loss": losses[layer - 1]})
        return rows

    def by_rank(self, utterances: list[Utterance]) -> Rows:
        sample = LayerSample(load_encoder(self.model), utterances, self.minutes, self.seed)
        sample.encode(self.device, self.precision)
        rows = []
        with Progress("ranks", len(sample.layers), "layers") as progress:
            for layer in sample.layers:
                rank = effective_rank(gram_matrix(sample.frames(layer, self.standardize)))
                rows.append({"layer": layer, "effective_rank": float(rank)})
                progress.advance()
        log.info("Effective rank compares checkpoints, and not layers. To choose one, give transcripts or --phones.")
        return rows

    def _units(self, sample: LayerSample) -> Iterator[tuple[int, np.ndarray]]:
        """Each layer, with a unit for every frame of the sample."""
        with Progress("k-means", len(sample.layers), "layers") as progress:
            for layer in sample.layers:
                frames = sample.frames(layer, self.standardize)
                centroids = KMeans(self.clusters, seed=self.seed).fit(frames, self.device)
                yield layer, nearest(frames, centroids.to(self.device)).cpu().numpy()
                progress.advance()

    def _require_frames(self, sample: LayerSample, subject: str, source: str) -> None:
        num_frames = sum(sample.lengths)
        if num_frames >= self.clusters:
            return
        shortage = f"{num_frames} frames of {source}, for {self.clusters} clusters"
        if sample.is_whole:
            raise UserError(f"{subject} only {shortage}. Give more such audio, or fewer --clusters.")
        raise UserError(f"--minutes {self.minutes} gives {shortage}. Give more minutes.")
