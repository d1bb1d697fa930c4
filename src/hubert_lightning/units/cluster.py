"""The cluster stage."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import MAX_UNITS, unit_usage
from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.errors import UserError, require_seed
from hubert_lightning.kernels.precision import Precision
from hubert_lightning.settings.resume_guard import require_same_settings
from hubert_lightning.system.devices import choose_devices
from hubert_lightning.units.codebook import Codebook, nearest, read_header
from hubert_lightning.units.features import open_features
from hubert_lightning.units.kmeans import KMeans, begin_gpu_trial
from hubert_lightning.units.kohonen import LAST_RADIUS, Kohonen, parse_lattice
from hubert_lightning.units.reading import default_threads
from hubert_lightning.units.sample import draw, gather

CLUSTERS = 100


def cluster(
    corpus: str | list[str],
    codebook: Path,
    features: str = "mfcc",
    layer: int | None = None,
    clusters: int | None = None,
    sample: float | Literal["all"] = 10.0,
    standardize: bool = False,
    iterations: int = 25,
    sampling: Sampling = Sampling(),
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
    workers: int | None = None,
    lattice: str | None = None,
    radius: float | None = None,
    context: int = 0,
) -> dict[str, Any]:
    """Fit k-means or a Kohonen net to a sample of a corpus's frames, and write the codebook.

    Args:
        corpus: A prepared corpus, or several.
        codebook: The file to write.
        features: mfcc, gammatone, hog, a model or an autoencoder. mfcc-static, mfcc-delta and mfcc-delta-delta are
            parts of three joined frames.
        layer: The model's layer, counted from 1.
        clusters: The number of units. By default 100, or the lattice's neurons.
        sample: Hours of audio to fit on, drawn from the whole corpus, or `all`. A little is always held out.
        standardize: Give each utterance's features zero mean and unit variance, which removes much of the speaker.
        iterations: Passes over the sample.
        sampling: How to balance several corpora or languages.
        seed: Decides the sample and the first centroids.
        device: auto, cpu, cuda or cuda:N.
        precision: Of the model's features. `auto` is bf16 where the device has instructions for it.
        workers: Threads that decode audio.
        lattice: Fit a Kohonen net with these rows and columns, as in 10x10, in place of k-means.
        radius: Where its neighbourhood stops shrinking, in lattice steps: 0.4 by default. More gives a smoother map.
        context: Join each frame with so many 10 ms frames on each side.
    """
    require_sample(sample)
    quantizer = choose_quantizer(clusters, lattice, radius, iterations, seed)
    clusters = quantizer.clusters
    devices = choose_devices(device)[:1]
    corpora = [Corpus(location) for location in (corpus if isinstance(corpus, list) else [corpus])]
    source = open_features(features, layer, standardize, context)
    settings = {
        "corpus": [each.fingerprint for each in corpora],
        "features": source.settings,
        "context": context,
        **quantizer_settings(quantizer),
        "sample": sample,
        "sampling": asdict(sampling),
        "precision": precision,
    }
    if Path(codebook).exists():
        header = read_header(codebook)
        require_same_settings(codebook, header["settings"], settings)
        return header["fit"]

    rate = source.input_spec.frame_rate
    draws = draw(corpora, sampling, None if sample == "all" else max(1, round(sample * 3600 * rate)), seed, rate)
    if (available := sum(int(each.fitted.sum()) for each in draws)) < clusters:
        raise UserError(f"{available} frames are too few for {clusters} clusters. Give more audio, or fewer clusters.")
    threads = default_threads(devices) if workers is None else workers
    if isinstance(quantizer, KMeans):
        begin_gpu_trial(devices[0])
    fitted, held_out = gather(draws, source, devices[0], precision, threads)
    centroids, fitted_on = quantizer.fit(fitted, devices[0])
    fit = {"device": fitted_on, "clusters": clusters, "frames": len(fitted), **held_out_quality(held_out, centroids)}
    if isinstance(quantizer, Kohonen):
        fit["topographic_error"] = quantizer.topographic_error(held_out, centroids)
    Codebook.create(centroids, source, settings, fit).save(Path(codebook))
    return fit


def require_sample(sample: float | Literal["all"]) -> None:
    if sample != "all" and not 0 < sample < float("inf"):
        raise UserError("sample must be a number of hours above 0, or `all`.")


def choose_quantizer(
    clusters: int | None, lattice: str | None, radius: float | None, iterations: int, seed: int
) -> KMeans | Kohonen:
    require_seed(seed)
    if iterations < 1:
        raise UserError("iterations must be at least 1.")
    if radius is not None and (lattice is None or not 0.01 <= radius < float("inf")):
        raise UserError("radius is a Kohonen net's, so it needs a lattice, and must be at least 0.01.")
    quantizer = (
        KMeans(CLUSTERS if clusters is None else clusters, iterations, seed)
        if lattice is None
        else Kohonen(*parse_lattice(lattice), iterations, radius or LAST_RADIUS, seed)
    )
    if clusters not in (None, quantizer.clusters):
        raise UserError(f"A {lattice} lattice has {quantizer.clusters} units, not {clusters}. Set clusters to match.")
    if not 2 <= quantizer.clusters <= MAX_UNITS:
        raise UserError(f"clusters must be from 2 to {MAX_UNITS}, not {quantizer.clusters}.")
    return quantizer


def quantizer_settings(quantizer: KMeans | Kohonen) -> dict[str, Any]:
    """The arguments of `choose_quantizer`, with the defaults filled in."""
    return {name: getattr(quantizer, name, None) for name in ("clusters", "lattice", "radius", "iterations", "seed")}


def held_out_quality(frames: Tensor, centroids: Tensor) -> dict[str, float]:
    """The error is the mean squared distance from a frame to its centroid."""
    units = nearest(frames, centroids)
    error = float((frames - centroids[units]).square().sum(1).mean())
    return {"held_out_frames": len(frames), "held_out_error": error, **unit_usage(units.bincount().numpy())}
