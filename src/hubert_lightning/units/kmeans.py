"""k-means whose points stay where they are, on a GPU or on the host. FAISS starts it and does the searching."""

import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.kernels import checks, switch
from hubert_lightning.units.codebook import nearest
from hubert_lightning.units.quantizer import Quantizer

MAX_STARTING_VALUES = 1 << 27  # the first centroids are chosen on the host, among at most 512 MB of the points

# A wheel with no kernels for the card aborts its process, so this runs in a child.
GPU_TRIAL = """
import sys, faiss, numpy
if faiss.get_num_gpus() == 0:
    sys.exit("it finds no GPU")
resources = faiss.StandardGpuResources()
resources.noTempMemory()
points = numpy.random.default_rng(0).normal(size=(4000, 32)).astype("float32")
faiss.knn_gpu(resources, points, points[:16], 1, device=int(sys.argv[1]))
"""


@cache
def begin_gpu_trial(device: torch.device) -> Future[subprocess.CompletedProcess[str]] | None:
    """Called early, it runs while the features are being computed."""
    if device.type != "cuda":
        return None
    command = [sys.executable, "-c", GPU_TRIAL, str(device.index or 0)]
    return ThreadPoolExecutor(1).submit(subprocess.run, command, capture_output=True, text=True, check=False)


def searches_on(device: torch.device) -> bool:
    """Whether FAISS can search on a GPU, and finds there what torch finds."""

    def check() -> None:
        if (trial := begin_gpu_trial(device)) and (ended := trial.result()).returncode:
            raise RuntimeError((ended.stderr.strip().splitlines() or [f"it exits with {ended.returncode}"])[-1])
        points = checks.noise((4000, 32), torch.empty(0, device=device))
        units, _ = Search(32, device)(points, points[:16].cpu())
        if (agreement := float((units == nearest(points, points[:16])).float().mean())) < 0.995:
            raise RuntimeError(f"it finds the nearest centroid of only {agreement:.0%} of the points")

    return checks.passes("FAISS", device, check)


class Search:
    """A FAISS index on a device, which reads the points and writes its answers in torch's own memory."""

    def __init__(self, width: int, device: torch.device) -> None:
        import faiss

        self._index: Any = faiss.IndexFlatL2(width)
        if device.type == "cuda":
            torch.cuda.empty_cache()  # FAISS has an allocator of its own
            self._resources = faiss.StandardGpuResources()
            self._resources.setDefaultNullStreamAllDevices()  # torch's stream, so their work stays in order
            self._index = faiss.index_cpu_to_gpu(self._resources, device.index or 0, self._index)

    def __call__(self, points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
        """Each of the contiguous float32 points' nearest centroid, and its squared distance."""
        import faiss

        self._index.reset()
        self._index.add(centroids.cpu().numpy())
        units, errors = points.new_empty(len(points), dtype=torch.long), points.new_empty(len(points))
        floats, indices = faiss.cast_integer_to_float_ptr, faiss.cast_integer_to_idx_t_ptr
        self._index.search_c(
            len(points), floats(points.data_ptr()), 1, floats(errors.data_ptr()), indices(units.data_ptr())
        )
        return units, errors


@dataclass(frozen=True)
class KMeans(Quantizer):
    """Lloyd's algorithm on every frame given, started by AFK-MC2."""

    clusters: int
    iterations: int = 25
    seed: int = 0

    def fit(self, frames: Tensor, device: torch.device) -> Tensor:
        if switch.is_gpu(device) and not searches_on(device):
            frames, device = frames.cpu(), torch.device("cpu")
        frames = frames.float().contiguous()
        search, centroids = Search(frames.shape[1], device), self._first_centroids(frames).to(frames.device)
        for _ in range(self.iterations):
            units, errors = search(frames, centroids)
            counts = units.bincount(minlength=self.clusters)
            centroids = torch.zeros_like(centroids).index_add_(0, units, frames) / counts.clamp_min(1)[:, None]
            if len(empty := (counts == 0).nonzero()[:, 0]):  # those start again at the points that are served worst
                centroids[empty] = frames[errors.topk(len(empty)).indices]
        return centroids.cpu()

    def begin(self, device: torch.device) -> None:
        begin_gpu_trial(device)

    def fitted_on(self, device: torch.device) -> str:
        return "cpu" if switch.is_gpu(device) and not searches_on(device) else device.type

    def _first_centroids(self, frames: Tensor) -> Tensor:
        import faiss

        most = max(4 * self.clusters, MAX_STARTING_VALUES // frames.shape[1])
        if len(frames) > most:
            frames = frames[np.sort(np.random.default_rng(self.seed).choice(len(frames), most, replace=False))]
        start = faiss.Kmeans(
            frames.shape[1],
            self.clusters,
            niter=0,
            seed=self.seed % 2**31,
            init_method=faiss.ClusteringInitMethod_AFK_MC2,
            min_points_per_centroid=1,
            max_points_per_centroid=len(frames) // self.clusters + 1,  # by default FAISS keeps only 256 each
        )
        start.train(frames.cpu().numpy())
        return torch.from_numpy(np.asarray(start.centroids))
