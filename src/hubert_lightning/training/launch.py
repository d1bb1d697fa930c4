"""How the ranks of a training job find each other, and share a node."""

import atexit
import os
import socket
from collections import Counter
from typing import Any

from lightning.pytorch.plugins.environments import ClusterEnvironment, SLURMEnvironment, TorchElasticEnvironment
from torch import distributed

from hubert_lightning.errors import UserError


def _on_slurm() -> bool:
    return SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()


def cluster_environment() -> list[ClusterEnvironment]:
    """Lightning's requeueing is off: it saves in mid-step, and loader workers inherit its handler."""
    if not _on_slurm():
        return []
    if int(os.environ["SLURM_NTASKS"]) > 1 and "SLURM_NTASKS_PER_NODE" not in os.environ:
        raise UserError("Ask SLURM for --ntasks-per-node, equal to trainer.devices, rather than --ntasks.")
    return [SLURMEnvironment(auto_requeue=False)]


def require_one_task_per_device(devices: int, nodes: int) -> None:
    """Otherwise the ranks that did start would wait half an hour for the others."""
    if not _on_slurm():
        return
    tasks = int(os.environ["SLURM_NTASKS"])
    if tasks != devices * nodes:
        raise UserError(
            f"SLURM started {tasks} tasks, but trainer.devices x trainer.num_nodes is {devices} x {nodes}. "
            f"Use --nodes={nodes} --ntasks-per-node={devices}, or change those two settings to match the job."
        )
    if tasks > 1 and "SLURM_STEP_ID" not in os.environ:
        raise UserError(f"This job has {tasks} tasks but only one was started. Put `srun` before `hubert`.")


@atexit.register
def _leave_the_group() -> None:
    """Gloo's threads abort the process if they are still letting go of a tensor when Python ends."""
    if distributed.is_initialized() and distributed.get_backend() == "gloo":  # Lightning does this for NCCL
        distributed.destroy_process_group()


def cores_of_rank(cores: set[int], world_size: int) -> int:
    """This rank's share of the cores that it may run on. Every rank must call it.

    Slurm may have bound each rank to its own cores already, or all to the same, so the ranks compare what they have.
    """
    places: list[Any] = [(socket.gethostname(), cores)] * world_size
    if world_size > 1:
        distributed.all_gather_object(places, places[0])
    users = Counter(core for host, allowed in places if host == socket.gethostname() for core in allowed)
    share = round(sum(1 / users[core] for core in cores))
    return min(share, int(os.environ.get("SLURM_CPUS_PER_TASK", share)))  # a site may bind nothing
