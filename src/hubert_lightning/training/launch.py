"""How the ranks of a training job find each other."""

import os

from lightning.pytorch.plugins.environments import ClusterEnvironment, SLURMEnvironment, TorchElasticEnvironment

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
