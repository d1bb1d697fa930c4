"""Running the stages on this machine, one after another."""

import ctypes
import gc
import logging
import os
import signal
import subprocess
import sys
import time

import torch

from hubert_lightning.errors import UserError
from hubert_lightning.pipeline.execute import LOG_FILE, execute
from hubert_lightning.pipeline.stages import Run, Stage
from hubert_lightning.signals import STOP_SIGNALS

log = logging.getLogger(__name__)

PR_SET_PDEATHSIG = 1


def run_locally(run: Run) -> None:
    os.environ.pop("SLURM_NTASKS", None)  # inside a user's own job, Lightning must still start its ranks itself
    for number, stage in enumerate(run.stages, 1):
        if run.is_done(stage) and stage.kind != "report":
            continue
        log.info("[%d/%d] %s", number, len(run.stages), stage.name)
        notes, started = run.notes(stage), time.monotonic()
        notes.mkdir(parents=True, exist_ok=True)
        logger, to_file = logging.getLogger("hubert_lightning"), logging.FileHandler(notes / LOG_FILE)
        logger.addHandler(to_file)
        try:
            if stage.kind == "train" and local_devices(stage) > 1:
                _in_new_process(run, stage)
            else:
                execute(run, stage)
            log.info("%s took %.2f s", stage.name, time.monotonic() - started)
        finally:
            logger.removeHandler(to_file)
            to_file.close()
        gc.collect()
        torch.cuda.empty_cache()


def local_devices(stage: Stage) -> int:
    trainer = stage.calls[0].get("trainer", {})
    devices = trainer.get("devices", "auto")
    if devices in ("auto", -1):
        return 1 if trainer.get("accelerator") == "cpu" else max(1, torch.cuda.device_count())
    if isinstance(devices, int):
        return devices
    return len(devices if isinstance(devices, list) else devices.strip(",").split(","))


def _in_new_process(run: Run, stage: Stage) -> None:
    """Lightning starts each further rank by repeating the command line, so that must be the one stage."""
    command = [sys.executable, "-m", "hubert_lightning", "stage", str(run.folder), stage.name]
    with subprocess.Popen(
        command, preexec_fn=_die_with_parent if sys.platform == "linux" else None, process_group=0
    ) as child:
        before = {number: signal.signal(number, lambda number, _: child.send_signal(number)) for number in STOP_SIGNALS}
        code = child.wait()
        for number, handler in before.items():
            signal.signal(number, handler)
    if code < 0:
        raise UserError(f"{stage.name} was killed by {signal.Signals(-code).name}. Run the same command to continue.")
    if code or not run.is_done(stage):
        raise SystemExit(code or 1)


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
