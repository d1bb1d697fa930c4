"""The cluster stage."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import MAX_UNITS, unit_usage
from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.errors import UserError
from hubert_lightning.kernels.precision import Precision
from hubert_lightning.settings.classes import Choice
from hubert_lightning.settings.resume_guard import require_same_settings
from hubert_lightning.system.devices import choose_devices
from hubert_lightning.units.choosing import choose_quantizer
from hubert_lightning.units.codebook import Codebook, nearest, read_header
from hubert_lightning.units.features import open_learned_codebook
from hubert_lightning.units.reading import default_threads
from hubert_lightning.units.sample import draw, gather

SCORING_HOURS = 0.25  # for a codebook that needs no fitting


def cluster(
    corpus: str | list[str],
    codebook: Path,
    features: Choice = "mfcc",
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
    quantizer: Choice | None = None,
) -> dict[str, Any]:
    """Fit k-means or a Kohonen net to a sample of a corpus's frames, and write the codebook.

    Args:
        corpus: A prepared corpus, or several.
        codebook: The file to write.
        features: mfcc, gammatone, hog, a model, an autoencoder, or a class path. mfcc-static, mfcc-delta and
            mfcc-delta-delta are parts of three joined frames.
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
        quantizer: kmeans, kohonen, learned (the model's own codebook for the layer), or a class path. By default
            k-means, or with a lattice the Kohonen net.
    """
    require_sample(sample)
    method, method_settings = choose_quantizer(quantizer, clusters, lattice, radius, iterations, seed)
    clusters = method_settings["clusters"]
    devices = choose_devices(device)[:1]
    corpora = [Corpus(location) for location in (corpus if isinstance(corpus, list) else [corpus])]
    source = method.open_features(features, layer, standardize, context)
    settings = {
        "corpus": [each.fingerprint for each in corpora],
        "features": source.settings,
        "context": context,
        **method_settings,
        "sample": sample,
        "sampling": asdict(sampling),
        "precision": precision,
    }
    if Path(codebook).exists():
        header = read_header(codebook)
        require_same_settings(codebook, header["settings"], settings)
        return header["fit"]

    if method.is_learned_by_model and (sample == "all" or sample > SCORING_HOURS):
        sample = SCORING_HOURS
    rate = source.input_spec.frame_rate
    draws = draw(corpora, sampling, None if sample == "all" else max(1, round(sample * 3600 * rate)), seed, rate)
    if (available := sum(int(each.fitted.sum()) for each in draws)) < (clusters or 1):
        raise UserError(f"{available} frames are too few for {clusters} clusters. Give more audio, or fewer clusters.")
    threads = default_threads(devices) if workers is None else workers
    method.begin(devices[0])
    fitted, held_out = gather(draws, source, devices[0], precision, threads)
    centroids = method.fit(fitted, devices[0]).detach().float().cpu().contiguous()
    _require_centroids(centroids, clusters, source.width, type(method).__name__)
    fit = {"device": method.fitted_on(devices[0]), "clusters": len(centroids), "frames": len(fitted)}
    fit |= held_out_quality(held_out, centroids) | method.scores(held_out, centroids)
    Codebook.create(centroids, source, settings, fit).save(Path(codebook))
    return fit


def export_codebook(model: str, codebook: Path, layer: int | None = None) -> dict[str, Any]:
    """Write a codebook that online clustering has learned, for `hubert label` and `hubert units`.

    Args:
        model: A checkpoint or a run folder.
        codebook: The file to write. It must not exist.
        layer: The layer whose codebook it is, counted from 1.
    """
    if Path(codebook).exists():
        raise UserError(f"{codebook} already exists. Choose another output path.")
    source, centroids = open_learned_codebook(model, layer)
    fit = {"clusters": len(centroids)}
    Codebook.create(centroids, source, {"features": source.settings, "quantizer": "learned"}, fit).save(Path(codebook))
    return fit


def _require_centroids(centroids: Tensor, clusters: int | None, width: int, name: str) -> None:
    if centroids.shape != (clusters or len(centroids), width) or not 2 <= len(centroids) <= MAX_UNITS:
        raise UserError(f"{name}.fit gave {tuple(centroids.shape)}. Return ({clusters or 'clusters'}, {width}).")
    if not centroids.isfinite().all():
        raise UserError(f"{name}.fit gave centroids that hold NaN or infinity.")


def require_sample(sample: float | Literal["all"]) -> None:
    if sample != "all" and not 0 < sample < float("inf"):
        raise UserError("sample must be a number of hours above 0, or `all`.")


def held_out_quality(frames: Tensor, centroids: Tensor) -> dict[str, float]:
    """The error is the mean squared distance from a frame to its centroid."""
    units = nearest(frames, centroids)
    error = float((frames - centroids[units]).square().sum(1).mean())
    return {"held_out_frames": len(frames), "held_out_error": error, **unit_usage(units.bincount().numpy())}
