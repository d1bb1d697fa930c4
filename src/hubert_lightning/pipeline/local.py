"""Running the stages on this machine, one after another."""

import ctypes
import gc
import logging
import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress

import torch

from hubert_lightning.errors import UserError
from hubert_lightning.pipeline.code_record import CODE_FILE
from hubert_lightning.pipeline.execute import WANDB_FALLBACK_FILE, execute
from hubert_lightning.pipeline.trial import as_trial
from hubert_lightning.runs.stages import ERROR_FILE, LOG_FILE, Run, Stage
from hubert_lightning.system.files import write_text
from hubert_lightning.system.signals import STOP_SIGNALS
from hubert_lightning.system.slurm import own_job, requeueing_on

log = logging.getLogger(__name__)

PR_SET_PDEATHSIG = 1


def run_locally(run: Run) -> None:
    os.environ.pop("SLURM_NTASKS", None)  # inside a user's own job, Lightning must still start its ranks itself
    for name in (CODE_FILE, WANDB_FALLBACK_FILE):  # they hold for one submission
        (run.folder / name).unlink(missing_ok=True)
    with requeueing_on([signal.SIGTERM, signal.SIGUSR1] if own_job() else []), as_trial(run):
        _run_stages(run)


def _run_stages(run: Run) -> None:
    """A failure stops only the stages that need its result. The command fails once the others have run."""
    failures: dict[str, BaseException] = {}
    lost: list[Stage] = []  # those that have failed, and all that need them
    has_gone_on = False
    for number, stage in enumerate(run.stages, 1):
        if not _is_due(run, stage, lost):
            continue
        log.info("[%d/%d] %s", number, len(run.stages), stage.name)
        try:
            _run_stage(run, stage)
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and error.code != 1:  # a signal stops the whole run
                raise
            failures[stage.name] = _without_variables(error)
            lost = run.with_dependents([*lost, stage])
            if any(_is_due(run, later, lost) for later in run.stages[number:]):
                has_gone_on = True
                log.error(
                    "%s failed, and the stages that do not need it go on: %s", stage.name, _cause(run, stage, error)
                )
        gc.collect()
        torch.cuda.empty_cache()
    if len(failures) > 1 or (has_gone_on and all(isinstance(error, UserError) for error in failures.values())):
        causes = (f"{name} failed: {_cause(run, run.stage(name), error)}" for name, error in failures.items())
        raise UserError(" ".join(causes))
    if failures:
        raise failures.popitem()[1]


def _is_due(run: Run, stage: Stage, lost: list[Stage]) -> bool:
    if stage.kind == "report":  # after a failure, it is worth the wait only if some model has been trained
        return not lost or any(each.kind == "train" and run.is_done(each) for each in run.stages)
    return stage not in lost and not run.is_done(stage)


def _without_variables(error: BaseException) -> BaseException:
    """Its traceback would keep the failed model on the GPU while the next one trains."""
    link: BaseException | None = error
    while link:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    return error


def _cause(run: Run, stage: Stage, error: BaseException) -> str:
    return run.note(stage, ERROR_FILE) or str(error)


def _run_stage(run: Run, stage: Stage) -> None:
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
    except Exception as error:
        if not isinstance(error, UserError):
            print(traceback.format_exc(), file=to_file.stream)
        raise
    finally:
        logger.removeHandler(to_file)
        to_file.close()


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
    error_file, stops = run.notes(stage) / ERROR_FILE, []
    error_file.unlink(missing_ok=True)

    def pass_on(number: int, _frame: object) -> None:
        stops.append(number)
        child.send_signal(number)

    with subprocess.Popen(
        command, preexec_fn=_die_with_parent if sys.platform == "linux" else None, process_group=0
    ) as child:
        before = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
        code = child.wait()
        for number, handler in before.items():
            signal.signal(number, handler)
    if code < 0:
        with suppress(ProcessLookupError):  # the other ranks would hold their GPUs until they timed out
            os.killpg(child.pid, signal.SIGKILL)
    if code < 0 and -code in stops:
        raise SystemExit(128 - code)
    if code < 0 or (code == 0 and not run.is_done(stage)):
        if not error_file.exists():  # where a rank has failed, Lightning kills the others
            write_text(error_file, _likely_cause(stage, code))
        raise UserError(error_file.read_text())
    if code:  # the child has said why
        raise SystemExit(code)


def _likely_cause(stage: Stage, code: int) -> str:
    if code == 0:
        return f"{stage.name} ended without its model. Run the same command to continue."
    if code == -signal.SIGKILL:
        cause = "Most often the machine's memory has run out: free some, or lower data.workers."
    elif code == -signal.SIGBUS:
        cause = "Most often /dev/shm is full: enlarge it, or lower data.workers."
    else:
        cause = "`hubert doctor` checks the drivers and kernels."
    return (
        f"A process of {stage.name} was killed by {signal.Signals(-code).name}. {cause} "
        "Running the command again continues from the last checkpoint."
    )


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
