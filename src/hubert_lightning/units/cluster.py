"""The cluster stage."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import MAX_UNITS, unit_usage
from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.devices import choose_devices
from hubert_lightning.errors import UserError, require_seed
from hubert_lightning.files import require_same_settings
from hubert_lightning.models.precision import Precision
from hubert_lightning.units.codebook import Codebook, nearest, read_header
from hubert_lightning.units.features import open_features
from hubert_lightning.units.kmeans import KMeans
from hubert_lightning.units.reading import default_threads
from hubert_lightning.units.sample import draw, gather


def cluster(
    corpus: str | list[str],
    codebook: Path,
    features: str = "mfcc",
    layer: int | None = None,
    clusters: int = 100,
    sample: float | Literal["all"] = 10.0,
    standardize: bool = False,
    iterations: int = 25,
    sampling: Sampling = Sampling(),
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
    workers: int | None = None,
) -> dict[str, Any]:
    """Fit k-means to a sample of a corpus's frames, and write the codebook.

    Args:
        corpus: A prepared corpus, or several.
        codebook: The file to write.
        features: mfcc, hog, or a model. mfcc-static, mfcc-delta and mfcc-delta-delta are parts of three joined frames.
        layer: The model's layer, counted from 1.
        clusters: The number of units.
        sample: Hours of audio to fit on, drawn from the whole corpus, or `all`. A little is always held out.
        standardize: Give each utterance's features zero mean and unit variance, which removes much of the speaker.
        iterations: Passes of k-means over the sample.
        sampling: How to balance several corpora or languages.
        seed: Decides the sample and the first centroids.
        device: auto, cpu, cuda or cuda:N.
        precision: Of the model's features. `auto` is bf16 where the device has instructions for it.
        workers: Threads that decode audio.
    """
    require_sensible(clusters, sample, iterations, seed)
    devices = choose_devices(device)[:1]
    corpora = [Corpus(location) for location in (corpus if isinstance(corpus, list) else [corpus])]
    source = open_features(features, layer, standardize)
    quantizer = KMeans(clusters, iterations, seed)
    settings = {
        "corpus": [each.fingerprint for each in corpora],
        "features": source.settings,
        **asdict(quantizer),
        "sample": sample,
        "sampling": asdict(sampling),
        "precision": precision,
    }
    if Path(codebook).exists():
        header = read_header(codebook)
        require_same_settings(codebook, header["settings"], settings)
        return header["fit"]

    rate = source.intake.frame_rate
    draws = draw(corpora, sampling, None if sample == "all" else max(1, round(sample * 3600 * rate)), seed, rate)
    if (available := sum(int(each.fitted.sum()) for each in draws)) < clusters:
        raise UserError(f"{available} frames are too few for {clusters} clusters. Give more audio, or fewer clusters.")
    threads = default_threads(devices) if workers is None else workers
    fitted, held_out = gather(draws, source, source.extractor(devices[0], precision), threads)
    found, fitted_on = quantizer.fit(fitted.numpy(), use_gpu=devices[0].type == "cuda")
    centroids = torch.from_numpy(found)
    fit = {"device": fitted_on, "clusters": clusters, "frames": len(fitted), **held_out_quality(held_out, centroids)}
    Codebook.create(centroids, source, settings, fit).save(Path(codebook))
    return fit


def require_sensible(clusters: int, sample: float | Literal["all"], iterations: int, seed: int) -> None:
    require_seed(seed)
    if not 2 <= clusters <= MAX_UNITS:
        raise UserError(f"clusters must be from 2 to {MAX_UNITS}, not {clusters}.")
    if iterations < 1 or (sample != "all" and not 0 < sample < float("inf")):
        raise UserError("iterations must be at least 1, and sample a number of hours above 0, or `all`.")


def held_out_quality(frames: Tensor, centroids: Tensor) -> dict[str, float]:
    """The error is the mean squared distance from a frame to its centroid."""
    units = nearest(frames, centroids)
    error = float((frames - centroids[units]).square().sum(1).mean())
    return {"held_out_frames": len(frames), "held_out_error": error, **unit_usage(units.bincount().numpy())}
