"""A wandb run that follows wandb's own settings, and whose errors and hangs stay in a thread of its own."""

import logging
import os
import secrets
import shlex
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, ClassVar

from hubert_lightning.system.files import RUN_FILE, write_text
from hubert_lightning.system.signals import received_signals

log = logging.getLogger(__name__)

STEP_KEY = "trainer/global_step"
START_SECONDS = 30.0
FINISH_SECONDS = 60.0
HURRIED_SECONDS = 5.0
"""For finishing on a signal or an error, and for stopping wandb's service."""
RETRY_SECONDS = 3600.0
"""How long a run's later stages go by an earlier one's failure."""


def user_settings() -> Any:
    """What wandb makes of its environment variables and files. It reads them once, in the working directory."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # its service would send reports even when offline
    import wandb
    from wandb.sdk.wandb_setup import singleton  # wandb.setup() would start the service as well

    try:
        return singleton().settings
    except Exception:
        wandb.teardown()  # or the next call would get what was read up to the error, which says "online"
        raise


def has_login() -> bool:
    from wandb.sdk.lib.wbauth import authenticate_session  # wandb.login() would ask the server who it is

    host = user_settings().base_url
    return authenticate_session(host=host, source="hubert", prompt=False, update_session=False) is not None


def user_mode() -> str:
    if os.environ.get("WANDB_MODE") == "disabled":  # spares importing wandb
        return "disabled"
    mode = user_settings().mode
    return {"dryrun": "offline", "run": "online"}.get(mode, mode)


def trial_id() -> str | None:
    """The id of the sweep's trial, if `wandb agent` has started this process."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def job_variables() -> dict[str, str]:
    """The settings that say where data go, for a job that starts elsewhere and may get none of this environment."""
    try:
        if (mode := user_mode()) == "disabled":
            return {"WANDB_MODE": mode}
        settings = user_settings()
    except Exception as error:
        log.warning("The jobs will run without wandb, which cannot read its settings: %s", _one_line(error))
        return {"WANDB_MODE": "disabled"}
    chosen = [name for name in ("mode", "base_url", "entity", "project") if name in settings.model_fields_set]
    return {f"WANDB_{name.upper()}": getattr(settings, name) for name in chosen if getattr(settings, name)}


@contextmanager
def for_stage(fallback_file: Path) -> Iterator[None]:
    """Enter this before changing directory: `wandb offline` holds only for the directory that it was run in."""
    with suppress(Exception):  # starting the run will report it
        user_mode()
    WandbRun.fallback_file = fallback_file
    try:
        yield
    finally:
        WandbRun.fallback_file = None


class WandbRun:
    """No method raises, and none waits without a limit. A folder has one run, whose id survives restarts."""

    fallback_file: ClassVar[Path | None] = None
    """Where a stage notes the mode that it fell back to, so that the later ones need not wait to find out."""

    def __init__(self, folder: Path, mode: Callable[[], str], **names: str | None) -> None:
        self.folder, self.names = folder, names
        self.run: Any = None
        self._actions: SimpleQueue[Callable[[Any], object] | None] = SimpleQueue()
        self._upload_seconds = 0.0
        try:
            self._start(mode())
        except Exception as error:
            log.warning("Going on without wandb, which failed to start: %s", _one_line(error))

    def send(self, action: Callable[[Any], object], size: int = 0) -> None:
        """Have `action(run)` called soon. Finishing will allow a second for each megabyte of `size`."""
        if self.run is not None and not self._sent.done():
            self._upload_seconds += size / 1e6
            self._actions.put(action)

    def finish(self, status: str) -> None:
        if self.run is None:
            return
        if signal.SIGINT in received_signals and status == "preempted":  # a sweep must not hand it out again
            status = "stopped"
        if not self._finish(status) and status == "preempted" and trial_id() and self._mode == "online":
            # The job's SIGTERM has ended wandb's service too, and the sweep has yet to hear that it is to requeue.
            again = WandbRun(self.folder, lambda: "online", **self.names)
            if again.run is not None:
                again._finish(status)

    def _finish(self, status: str) -> bool:
        """Whether wandb has taken everything."""
        if status == "preempted":
            self.send(lambda run: run.mark_preempting())
        self._exit_code, has_finished = int(status != "success"), False
        self._actions.put(None)
        try:
            self._sent.result(FINISH_SECONDS + self._upload_seconds if status == "success" else HURRIED_SECONDS)
            has_finished = True
        except Exception as error:
            log.warning("wandb did not finish: %s. To upload what it has: %s", _one_line(error), self._sync_command)
            if status == "success" and isinstance(error, TimeoutError):
                self._note_fallback("disabled" if self._mode == "offline" else "offline")
        self._stop_service()
        self.run = None
        return has_finished

    def _start(self, mode: str) -> None:
        if mode != "disabled" and (fallback := self._noted_fallback()) not in (None, mode):
            log.info("wandb is %s, because it failed in an earlier stage.", fallback)
            mode = fallback or mode
        if mode == "disabled":
            return
        if mode != "offline" and not has_login():
            log.warning("wandb has no login for %s. `wandb login` makes one.", user_settings().base_url)
            mode = "offline"
        settings = user_settings()
        seconds = settings.init_timeout if "init_timeout" in settings.model_fields_set else START_SECONDS
        try:
            self.run = in_thread(partial(self._init, mode, seconds)).result(seconds + HURRIED_SECONDS)
        except Exception as error:
            self._stop_service()  # which would refuse the id a second time
            if mode == "offline":
                if isinstance(error, TimeoutError):
                    self._note_fallback("disabled")
                raise
            log.warning("wandb could not go online at %s: %s", settings.base_url, _one_line(error))
            self._note_fallback("offline")
            return self._start("offline")
        self._begin_sending(mode)
        if mode == "offline":
            folder = self.folder.resolve()  # a stage's is one or two levels inside its run's
            _say_how_to_upload(next((each for each in folder.parents[:2] if (each / RUN_FILE).is_file()), folder))

    def _begin_sending(self, mode: str) -> None:
        self._mode, self._sync_command = mode, shlex.join(["wandb", "sync", self.run.settings.sync_dir])
        self._sent = in_thread(self._send_all)

    def _init(self, mode: Any, seconds: float) -> Any:
        import wandb

        id_file = self.folder / "wandb-id.txt"
        if not id_file.exists():
            write_text(id_file, trial_id() or secrets.token_hex(6))
        identity = {"id": id_file.read_text(), "project": user_settings().project or "hubert-lightning"}
        if trial_id():  # the agent's variables decide both, and wandb warns if they are given
            identity = {}
        settings = wandb.Settings(
            console="off",
            init_timeout=seconds,
            save_code=False,
            x_transaction_log_flush_interval=0.5,  # the service dies with the job's SIGTERM, and flushes nothing then
        )
        if mode == "offline":
            settings.silent = True
        run = wandb.init(
            id=identity.get("id"),
            resume="allow",
            mode=mode,
            dir=self.folder,
            project=self.names["project"] or identity.get("project"),
            entity=self.names["entity"],
            group=self.names["group"],
            name=self.names["name"],
            reinit="create_new",
            settings=settings,
        )
        run.define_metric("*", step_metric=STEP_KEY)
        return run

    def _send_all(self) -> None:
        run, has_warned = self.run, False
        for action in iter(self._actions.get, None):
            try:
                action(run)
            except Exception as error:
                if not has_warned:
                    log.warning("wandb missed something, and the work goes on: %s", _one_line(error))
                has_warned = True
        self._close(run)

    def _close(self, run: Any) -> None:
        run.finish(exit_code=self._exit_code)

    def _stop_service(self) -> None:
        """Left to wandb, this happens at exit, where it waits without a limit or prints a traceback."""
        import wandb
        from wandb.sdk.wandb_setup import singleton

        with suppress(Exception):
            if wandb.run is None and singleton().most_recent_active_run in (None, self.run):  # the caller has no run
                settings = user_settings().clone()
                with suppress(Exception):
                    in_thread(wandb.teardown).result(HURRIED_SECONDS)
                user_settings().update_from_settings(settings)  # they were read in another directory

    def _note_fallback(self, mode: str) -> None:
        if self.fallback_file:
            with suppress(OSError):
                write_text(self.fallback_file, mode)

    def _noted_fallback(self) -> str | None:
        path = self.fallback_file
        if path and path.exists() and time.time() - path.stat().st_mtime < RETRY_SECONDS:
            return path.read_text()
        return None


@cache
def _say_how_to_upload(folder: Path) -> None:
    """Once in a process. `wandb sync` does not search, and takes all the restarts in a folder named wandb."""
    log.info("wandb is offline. To upload: find %s -name wandb -exec wandb sync {} +", shlex.quote(str(folder)))


def in_thread(function: Callable[[], Any]) -> Future[Any]:
    """Python would wait at exit for an executor's thread."""
    future: Future[Any] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # wandb also calls sys.exit
            future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    threading.Thread(target=work, name="wandb", daemon=True).start()
    return future


def _one_line(error: Exception) -> str:
    words = " ".join(str(error).split()).rstrip(".")
    return words or ("it did not answer in time" if isinstance(error, TimeoutError) else type(error).__name__)
