"""FAISS k-means, on the GPU where FAISS can really use one."""

import logging
import subprocess
import sys
from dataclasses import dataclass
from functools import cache

import numpy as np

log = logging.getLogger(__name__)

# A wheel with no kernels for the card aborts its process, so this runs in a child.
GPU_TRIAL = """
import faiss, numpy
points = numpy.random.default_rng(0).normal(size=(4000, 32)).astype("float32")
on_cpu, on_gpu = (faiss.Kmeans(32, 16, niter=5, seed=0, gpu=gpu).train(points) for gpu in (False, True))
assert abs(on_gpu / on_cpu - 1) < 0.01, f"the error is {on_gpu} on the GPU and {on_cpu} on the CPU"
"""


@cache
def gpu_fault() -> str | None:
    """Why FAISS cannot cluster on a GPU here, or None if it can and agrees with the CPU."""
    import faiss

    if faiss.get_num_gpus() == 0:
        return "FAISS finds no GPU"
    trial = subprocess.run([sys.executable, "-c", GPU_TRIAL], capture_output=True, text=True, check=False)
    if trial.returncode:
        return f"FAISS fails on this GPU ({(trial.stderr.strip().splitlines() or [str(trial.returncode)])[-1]})"
    return None


@dataclass(frozen=True)
class KMeans:
    """Lloyd's algorithm on every frame given, started by AFK-MC2."""

    clusters: int
    iterations: int = 25
    seed: int = 0

    def fit(self, frames: np.ndarray, use_gpu: bool) -> tuple[np.ndarray, str]:
        """The centroids, and the kind of device that found them."""
        import faiss

        if use_gpu and (fault := gpu_fault()):
            log.warning("%s, so k-means runs on the CPU", fault)
            use_gpu = False
        kmeans = faiss.Kmeans(
            frames.shape[1],
            self.clusters,
            niter=self.iterations,
            seed=self.seed % 2**31,
            gpu=use_gpu,
            init_method=faiss.ClusteringInitMethod_AFK_MC2,
            min_points_per_centroid=1,
            max_points_per_centroid=len(frames) // self.clusters + 1,  # by default FAISS keeps only 256 each
        )
        kmeans.train(frames)
        return np.asarray(kmeans.centroids), "cuda" if use_gpu else "cpu"
