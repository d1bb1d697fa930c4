"""`hubert doctor`: checks of what cannot be tested without the user's hardware."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric

from hubert_lightning.doctor.device_checks import MODELS, check_features, check_kernels, check_step, measure_rate
from hubert_lightning.errors import UserError
from hubert_lightning.kernels.checks import faults
from hubert_lightning.pipeline.slurm.jobs import script
from hubert_lightning.pipeline.slurm.site import read_site
from hubert_lightning.system import slurm as scheduler
from hubert_lightning.system.devices import require_usable_gpus
from hubert_lightning.system.files import write_text
from hubert_lightning.training.ballot import Ballot
from hubert_lightning.training.launch import require_one_task_per_device
from hubert_lightning.units.kmeans import KMeans, searches_on


def doctor(
    slurm: str | None = None, devices: int | None = None, nodes: int = 1, overrides: dict[str, Any] | None = None
) -> str | None:
    """Check an all-reduce, FAISS, the fast kernels, features and training steps, and measure how fast base trains.

    Args:
        slurm: A site. The checks then run as a short job on its training resources, and this waits for it.
        devices: Devices per node. By default every GPU, or two CPU processes.
        nodes: Nodes.
        overrides: Changes to the site, under `site`.
    """
    if slurm:
        return _as_job(slurm, (overrides or {}).get("site", {}))
    require_usable_gpus(range(torch.cuda.device_count()))
    on_gpu = torch.cuda.is_available()
    devices = devices or torch.cuda.device_count() or 2
    require_one_task_per_device(devices, nodes)
    fabric = Fabric(accelerator="cuda" if on_gpu else "cpu", devices=devices, num_nodes=nodes)
    fabric.launch()
    checks: dict[str, Callable[[], str]] = {"all-reduce": lambda: _all_reduce(fabric)}
    if fabric.is_global_zero:
        own = {"kernels": check_kernels, "FAISS": _faiss, "features": check_features}
        checks |= {name: partial(check, fabric.device) for name, check in own.items()}
        checks |= {f"{model} training step": partial(check_step, fabric.device, model) for model in MODELS}
        checks["speed"] = partial(measure_rate, fabric.device)
    failed = []
    for name, check in checks.items():
        try:
            finding = check()
            if fabric.is_global_zero:
                print(f"{name}: ok, {finding}", flush=True)
        except Exception as error:
            print(f"{name}: FAILED, {' '.join(str(error).split())[:500]}", flush=True)
            failed.append(name)
    fabric.barrier()
    if failed:
        raise UserError(f"These checks failed: {', '.join(failed)}.")
    return None


def _all_reduce(fabric: Fabric) -> str:
    total = fabric.all_reduce(torch.full((1 << 20,), fabric.global_rank + 1.0), reduce_op="sum")
    if not torch.all(torch.as_tensor(total) == sum(range(fabric.world_size + 1))):
        raise RuntimeError("the sum is wrong")
    ballot = Ballot(fabric.world_size, late=True)  # as GPUs vote on when to save
    if [ballot.count([True]) for _ in range(2)][-1] != [fabric.world_size]:
        raise RuntimeError("the ranks' votes are miscounted")
    return f"{fabric.world_size} ranks on {fabric.device.type}"


def _faiss(device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    if on_gpu and not searches_on(device):
        raise RuntimeError(f"{faults['FAISS', device]}, so clustering would run on the CPU")
    centroids = KMeans(4).fit(torch.eye(4, device=device).repeat_interleave(50, 0), device)
    if centroids.round().sum(0).tolist() != [1] * 4:
        raise RuntimeError("k-means misses four plain clusters")
    return "it searches on the GPU as torch does" if on_gpu else "on the CPU; there is no GPU here"


def _as_job(site: str, overrides: dict[str, Any]) -> str:
    resources = read_site(site, overrides)["train"]
    path = Path(f"hubert-doctor-{os.getpid()}.sbatch")  # here, because /tmp is seldom shared with the nodes
    log = path.with_suffix(".log")
    arguments = f"-m hubert_lightning doctor --devices {resources.tasks_per_node} --nodes {resources.nodes}"
    write_text(path, script("hubert-doctor", resources, [f"--output={log}"], arguments, ranks=True))
    print(f"Waiting for the job. Its log is {log}", file=sys.stderr)
    try:
        scheduler.sbatch(path, "--wait", "--time=15")
    except UserError as error:
        raise UserError(f"The job failed:\n{log.read_text()[-3000:]}" if log.exists() else str(error)) from None
    finally:
        path.unlink()
    return "\n".join(line for line in log.read_text().splitlines() if ": ok, " in line)
