"""`hubert doctor`: checks of what cannot be tested without the user's hardware."""

import copy
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric import Fabric

from hubert_lightning import slurm as scheduler
from hubert_lightning.data.masks import span_mask
from hubert_lightning.errors import UserError
from hubert_lightning.files import write_text
from hubert_lightning.frames import SAMPLE_RATE, count_frames
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.precision import autocast
from hubert_lightning.models.predictor import ObjectiveConfig, Predictor
from hubert_lightning.pipeline.jobs import script
from hubert_lightning.pipeline.site import read_site
from hubert_lightning.training.launch import require_one_task_per_device
from hubert_lightning.units.kmeans import KMeans, gpu_fault

MAX_BF16_ERROR = 0.05


def doctor(
    slurm: str | None = None, devices: int | None = None, nodes: int = 1, overrides: dict[str, Any] | None = None
) -> str | None:
    """Check FAISS on the GPU, an all-reduce over all devices, and a training step, each against the CPU.

    Args:
        slurm: A site. The checks then run as a short job on its training resources, and this waits for it.
        devices: Devices per node. By default every GPU, or two CPU processes.
        nodes: Nodes.
        overrides: Changes to the site, under `site`.
    """
    if slurm:
        return _as_job(slurm, (overrides or {}).get("site", {}))
    on_gpu = torch.cuda.is_available()
    devices = devices or torch.cuda.device_count() or 2
    require_one_task_per_device(devices, nodes)
    fabric = Fabric(accelerator="cuda" if on_gpu else "cpu", devices=devices, num_nodes=nodes)
    fabric.launch()
    checks: dict[str, Callable[[], str]] = {"all-reduce": lambda: _all_reduce(fabric)}
    if fabric.is_global_zero:
        checks |= {"FAISS": lambda: _faiss(on_gpu), "training step": lambda: check_step(fabric.device, compiled=on_gpu)}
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
    return f"{fabric.world_size} ranks on {fabric.device.type}"


def _faiss(on_gpu: bool) -> str:
    if on_gpu and (fault := gpu_fault()):
        raise RuntimeError(f"{fault}, so clustering would run on the CPU")
    if not on_gpu:
        points = np.repeat(np.eye(4, dtype=np.float32), 50, 0)
        if KMeans(4).fit(points, use_gpu=False)[0].round().sum(0).tolist() != [1] * 4:
            raise RuntimeError("k-means misses four plain clusters")
    return "the GPU agrees with the CPU" if on_gpu else "on the CPU; there is no GPU here"


def check_step(device: torch.device, compiled: bool) -> str:
    """A two-layer base model at the default precision, against float32 on the CPU."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    config = EncoderConfig(layers=2, input_dropout=0, dropout=0, attention_dropout=0, layer_drop=0)
    reference = Predictor(Encoder(config), ObjectiveConfig(), [100])
    tested = copy.deepcopy(reference).to(device)
    if compiled:
        tested.encoder.compile_layers()
    waveforms = [0.1 * torch.randn(round(seconds * SAMPLE_RATE)) for seconds in (0.7, 2.3, 1.5)]
    mask = np.concatenate([span_mask(count_frames(len(each)), 0.8, 10, rng) for each in waveforms])
    pack, units = Pack.of(waveforms, mask), torch.randint(100, (1, len(mask)))
    reference(pack, units)["loss"].backward()
    with autocast(device, "auto"):
        loss = tested(pack.to(device), units.to(device))["loss"]
    loss.backward()
    expected, found = (torch.cat([p.grad.flatten().cpu() for p in model.parameters()]) for model in (reference, tested))  # type: ignore[union-attr]
    error = float((found - expected).norm() / expected.norm())
    if not error < MAX_BF16_ERROR:
        raise RuntimeError(f"the gradient is {error:.1%} away from the CPU's")
    regularised = Predictor(
        tested.encoder.with_settings(dropout=0.1, attention_dropout=0.1).train(), ObjectiveConfig(), [100]
    )
    if compiled:
        regularised.encoder.compile_layers()
    for count in (3, 2):  # with dropout, and in a second shape
        pack = Pack.of(waveforms[:count], mask[: sum(pack.frames.lengths[:count])])
        with autocast(device, "auto"):
            loss = regularised.to(device)(pack.to(device), units.to(device))["loss"]
        loss.backward()
    if not torch.nn.utils.get_total_norm(p.grad for p in regularised.parameters() if p.grad is not None).isfinite():
        raise RuntimeError("the gradient with dropout is not finite")
    return f"the gradient on {device} is {error:.2%} away from float32 on the CPU"


def _as_job(site: str, overrides: dict[str, Any]) -> str:
    resources = read_site(site, overrides)["train"]
    path = Path(f"hubert-doctor-{os.getpid()}.sbatch")  # here, because /tmp is seldom shared with the nodes
    log = path.with_suffix(".log")
    arguments = f"-m hubert_lightning doctor --devices {resources.tasks_per_node} --nodes {resources.nodes}"
    write_text(path, script("hubert-doctor", resources, [f"--output={log}"], arguments, ranks=True))
    print(f"Waiting for the job. Its log is {log}", file=sys.stderr)
    try:
        scheduler.call("sbatch", "--wait", "--time=15", str(path))
    except UserError as error:
        raise UserError(f"The job failed:\n{log.read_text()[-3000:]}" if log.exists() else str(error)) from None
    finally:
        path.unlink()
    return "\n".join(line for line in log.read_text().splitlines() if ": ok, " in line)
