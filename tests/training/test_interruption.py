import contextlib
import multiprocessing
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import yaml
from slurm_cluster import wait_until
from spies import packs
from support import (
    HUBERT,
    TINY_RECIPE,
    assert_same_weights,
    files_under,
    fit_arguments,
    hubert,
    hubert_process,
    refusal,
    spy,
    weights,
)
from wandb_files import history

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.training.checkpoints import saved_checkpoints

pytestmark = pytest.mark.usefixtures("offline_wandb")

TWO_RANKS = {
    "data": {"workers": 2, "batch_seconds": 32},
    "trainer": {"devices": 2, "max_steps": 12, "val_check_interval": 5},
}


def watched(*spies):
    return {"trainer": {"callbacks": [spy("Record"), *spies]}}


@pytest.fixture(scope="module")
def undisturbed(offline_wandb, tones, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    hubert_process(*fit_arguments(tones, folder, TWO_RANKS, watched()))
    return folder


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_to_every_process_saves_once_and_resuming_is_exact(tones, undisturbed, tmp_path, name):
    interrupt = {"class_path": "job_spies.SignalTheJob", "init_args": {"step": 4, "micro_batch": 1, "name": name}}
    stopped = hubert_process(*fit_arguments(tones, tmp_path, TWO_RANKS, watched(interrupt)), fails=True)
    assert time.time() - float((tmp_path / "signalled").read_text()) < 15
    assert stopped.code == 128 + getattr(signal, name)
    assert files_under(tmp_path / "checkpoints") == ["step-0000005.ckpt"] and not (tmp_path / "model.ckpt").exists()
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 1  # rank 0's alone
    assert [row["trainer/global_step"] for row in history(tmp_path) if "train/loss" in row][:4] == [1, 2, 3, 4]
    if name == "SIGTERM":
        hubert_process(*fit_arguments(tones, tmp_path, TWO_RANKS, watched()))
        assert packs(tmp_path) == packs(undisturbed)
        assert_same_weights(tmp_path / "model.ckpt", undisturbed / "model.ckpt")


def test_a_run_begun_on_one_rank_continues_on_two(tones, undisturbed, tmp_path):
    alone = {"data": {"workers": 0}, "trainer": {"devices": 1}}
    hubert(
        *fit_arguments(tones, tmp_path, TWO_RANKS, alone, watched(spy("Interrupt", step=2, name="SIGINT"))), fails=True
    )
    before = packs(tmp_path)
    (tmp_path / "packs-0.jsonl").unlink()
    hubert_process(*fit_arguments(tones, tmp_path, TWO_RANKS, watched()))
    assert before + packs(tmp_path) == packs(undisturbed)
    assert_same_weights(tmp_path / "model.ckpt", undisturbed / "model.ckpt", tolerance=2e-4)


def test_five_preemptions_keep_two_checkpoints_and_the_milestones(tones, tmp_path, monkeypatch):
    settings = {
        "trainer": {"max_steps": 12, "checkpoints": {"keep": 2, "milestone_steps": 3}, "precision": "bf16-mixed"}
    }
    hubert(*fit_arguments(tones, tmp_path / "straight", settings))
    for step in range(5):
        stop = watched(spy("Interrupt", step=step, name="SIGTERM"))
        log = hubert(*fit_arguments(tones, tmp_path / "run", settings, stop), fails=True).err
        assert step == 0 or f"Continuing from step {step}" in log
    assert list(saved_checkpoints(tmp_path / "run")) == [3, 4, 5]
    decoded, read = [], Corpus.read
    monkeypatch.setattr(Corpus, "read", lambda self, *a, **k: decoded.append(self.location) or read(self, *a, **k))
    hubert(*fit_arguments(tones, tmp_path / "run", settings))
    assert decoded.count(tones["train"]) == (12 - 5) * 4 + 1  # Lightning reads one pack ahead
    assert list(saved_checkpoints(tmp_path / "run")) == [3, 6, 9, 12]
    assert_same_weights(tmp_path / "run" / "model.ckpt", tmp_path / "straight" / "model.ckpt")


def test_an_error_in_validation_leaves_no_worker_for_the_exit_to_wait_on(tones, tmp_path):
    valid = shutil.copytree(tones["valid"], tmp_path / "valid")
    shard = valid / "shard-000001.tar"
    shard.write_bytes(shard.read_bytes().replace(b"fLaC", b"junk"))
    settings = {"data": {"valid": str(valid), "workers": 1}, "trainer": {"val_check_interval": 1}}
    before = set(multiprocessing.active_children())
    assert "shard-000001.tar is damaged" in refusal(*fit_arguments(tones, tmp_path / "run", settings))
    left = set(multiprocessing.active_children()) - before
    for worker in left:
        worker.kill()
    assert not left


def test_checkpoints_are_saved_by_time_and_pruned(tones, tmp_path):
    hubert(*fit_arguments(tones, tmp_path, {"trainer": {"checkpoints": {"every_minutes": 1e-9}}}))
    assert list(saved_checkpoints(tmp_path)) == [3, 4]
    shutil.move(tmp_path / "model.ckpt", tmp_path / "first.ckpt")  # as if killed before the final model was written
    hubert(*fit_arguments(tones, tmp_path))
    assert_same_weights(tmp_path / "model.ckpt", tmp_path / "first.ckpt")
    shutil.rmtree(tmp_path / "checkpoints")
    assert "holds a finished model" in refusal(*fit_arguments(tones, tmp_path))


@pytest.fixture
def at_step_two(tones, tmp_path):
    hubert(*fit_arguments(tones, tmp_path, watched(spy("Interrupt", step=1, name="SIGTERM"))), fails=True)
    return tmp_path / "checkpoints" / "step-0000002.ckpt"


def test_sigkill_during_a_save_leaves_the_previous_checkpoint(tones, tmp_path, at_step_two):
    killed = hubert_process(*fit_arguments(tones, tmp_path, watched(spy("KillWhileSaving", step=4))), fails=True)
    assert killed.code == -signal.SIGKILL and any(tmp_path.rglob("*.partial"))
    assert "Continuing from step 2" in hubert(*fit_arguments(tones, tmp_path)).err
    assert not any(tmp_path.rglob("*.partial"))


def has_ended(pid):
    """It may end while it is being read. One that waits to be reaped has no command line."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return not Path("/proc", pid, "cmdline").read_bytes()
    return True


def test_a_killed_rank_of_a_local_run_leaves_its_cause_and_no_process(speech, tmp_path):
    (tmp_path / "tiny.yaml").write_text(
        yaml.safe_dump(TINY_RECIPE | {"rounds": {"round1": TINY_RECIPE["rounds"]["round1"]}})
    )
    sources = ["--train", min((speech / "train").iterdir()), "--valid", speech / "valid", "--prepare.workers=1"]
    command = ["run", tmp_path / "tiny.yaml", *sources, "--out", tmp_path / "run"]
    message = refusal(*command, "--trainer.devices=2", "--trainer.callbacks=[{class_path: job_spies.KillRankZero}]")
    assert "round1.train was killed by SIGKILL" in message and "memory" in message and "data.workers" in message
    (row,) = (row for row in hubert("status", tmp_path / "run", "--json").json if row["state"] == "failed")
    assert row["cause"] in message
    other_rank = (tmp_path / "run" / "round1" / "other-rank").read_text()
    wait_until(lambda: has_ended(other_rank), 5)
    hubert(*command, "--data.workers=0")


def test_a_full_disk_is_a_loud_error(tones, tmp_path, at_step_two):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (at_step_two.stat().st_size // 2, limits[1]))
    try:
        message = refusal(*fit_arguments(tones, tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Could not save" in message and "File too large" in message
    assert files_under(at_step_two.parent) == [at_step_two.name] and weights(at_step_two)


def test_a_read_only_folder_is_a_loud_error(tones, tmp_path, at_step_two):
    at_step_two.parent.chmod(0o555)
    without_privilege = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    failed = hubert_process(*fit_arguments(tones, tmp_path), fails=True, launcher=[*without_privilege, *HUBERT])
    assert "Could not save" in failed.err and "Permission denied" in failed.err
    assert weights(at_step_two)


def test_a_setting_that_changes_the_result_is_refused_by_name(tones, tmp_path, at_step_two):
    assert "model.learning_rate=0.003 (now 0.1)" in refusal(
        *fit_arguments(tones, tmp_path), "--model.learning_rate=0.1"
    )
    assert "data.mask_span=4 (now 5)" in refusal(*fit_arguments(tones, tmp_path), "--data.mask_span=5")
    assert "trainer.max_steps=4 (now 9)" in refusal(*fit_arguments(tones, tmp_path), "--trainer.max_steps=9")
    hubert(*fit_arguments(tones, tmp_path), "--trainer.log_every_n_steps=2", "--data.workers=1")


def test_a_run_of_nans_stops_with_the_reason(tones, tmp_path):
    settings = {"trainer": {"max_steps": 30}, "data": {"batch_seconds": 4}}
    message = refusal(*fit_arguments(tones, tmp_path, settings, watched(spy("Poison", steps=list(range(2, 30))))))
    assert "not finite in the last 10 updates, up to step 12" in message
    assert not (tmp_path / "model.ckpt").exists()


def test_out_of_memory_names_the_setting(tones, tmp_path):
    assert "Lower data.pack_seconds" in refusal(*fit_arguments(tones, tmp_path, watched(spy("Greedy"))))


def test_a_wrong_task_count_fails_at_once_with_the_fix(tones, tmp_path, monkeypatch):
    for name, value in {
        "NTASKS": 1,
        "NTASKS_PER_NODE": 1,
        "JOB_NAME": "train",
        "PROCID": 0,
        "LOCALID": 0,
        "NODEID": 0,
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert "--ntasks-per-node=2" in refusal(*fit_arguments(tones, tmp_path), "--trainer.devices=2")
