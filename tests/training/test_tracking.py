"""Real wandb, offline or against a server on loopback."""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import wandb
import yaml
from job_spies import descendants
from support import TINY_RECIPE, fit_arguments, hubert, refusal, spy
from wandb_files import history, records
from wandb_server import KEY, received, serving, without_login

from hubert_lightning.training import wandb_run
from hubert_lightning.training.dashboard import BARS, CURVES, workspace
from hubert_lightning.training.logged import read_metrics
from hubert_lightning.training.monitor import peak_flops
from hubert_lightning.training.tracking import WandbConfig


@pytest.fixture(autouse=True)
def no_login(offline_wandb, monkeypatch, tmp_path):
    without_login(monkeypatch, tmp_path)


@pytest.fixture
def server(monkeypatch):
    with serving(monkeypatch) as server:
        yield server


@pytest.fixture
def one_round(speech, tmp_path):
    recipe = TINY_RECIPE | {"rounds": {"round1": TINY_RECIPE["rounds"]["round1"]}}
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(recipe))
    sources = ["--train", min((speech / "train").iterdir()), "--valid", speech / "valid", "--prepare.workers=1"]
    return ["run", tmp_path / "tiny.yaml", *sources, "--out", tmp_path / "run"]


def wandb_command(*arguments):
    subprocess.run([sys.executable, "-m", "wandb", *arguments], check=True, capture_output=True)


def upload_as_told(log, options=""):
    (notice,) = (line for line in log.splitlines() if "wandb is offline" in line)
    command = notice.partition("To upload: ")[2].replace("wandb sync", f"wandb sync {options}")
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(command, shell=True, env=os.environ | path, check=True, capture_output=True, text=True).stderr


def test_the_mode_follows_the_login_and_its_host(server, monkeypatch, tones, tmp_path):
    assert WandbConfig().resolved_mode() == "offline"
    log = hubert(*fit_arguments(tones, tmp_path / "fit"), "--trainer.wandb.mode=online").err
    assert f"no login for {server.url}" in log and "wandb sync" in log
    assert "Run `wandb login`" in refusal("dashboard", "--entity", "team")
    assert not server.requests

    wandb_command("login", "--no-verify", "--host", server.url, KEY)
    monkeypatch.delenv("WANDB_BASE_URL")
    wandb.teardown()
    assert WandbConfig().resolved_mode() == "online" and wandb_run.job_variables() == {"WANDB_BASE_URL": server.url}


def test_after_wandb_offline_no_stage_or_job_goes_online(server, one_round, monkeypatch, tmp_path):
    wandb_command("offline")  # which holds for this directory, and stages run in another
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    hubert(*one_round, "--slurm", "example", "--site.nodes=1", "--site.gpus=0", "--dry-run")
    scripts = [path.read_text() for path in tmp_path.rglob("*.sbatch")]
    assert scripts and all("export WANDB_MODE=offline\n" in script and KEY not in script for script in scripts)
    wandb.teardown()
    log = hubert(*one_round).err
    assert "WANDB_MODE=online" in refusal("dashboard", "--entity", "team")
    assert not server.requests and any("train/loss" in row for row in history(tmp_path))
    listed = upload_as_told(log, "--dry-run")  # the stand-in server takes no artifacts
    assert f"Would sync {len({run.run_id for run in records(tmp_path, 'run')})} run(s)" in listed


def test_only_the_first_stage_waits_for_a_server_that_is_down(server, one_round, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    monkeypatch.setattr(wandb_run, "HURRIED_SECONDS", 2)
    log = hubert(*one_round).err
    stages = [row["stage"] for row in hubert("status", tmp_path / "run", "--json").json if row["stage"] != "report"]
    assert server.requests and log.count("could not go online") == 1
    assert {run.display_name for run in records(tmp_path, "run")} == set(stages)

    (tmp_path / "run" / "round1" / "model.ckpt").unlink()
    assert "failed in an earlier stage" in hubert("stage", tmp_path / "run", "round1.train").err  # as a job would


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
def test_training_ends_well_when_wandb_dies_or_hangs(tones, tmp_path, monkeypatch, name):
    monkeypatch.setattr(wandb_run, "FINISH_SECONDS", 1)
    monkeypatch.setattr(wandb_run, "HURRIED_SECONDS", 1)
    harm = {"class_path": "job_spies.SignalWandb", "init_args": {"step": 1, "name": name}}
    settings = {"trainer": {"wandb": {"upload_model": True, "upload_audio": True}, "callbacks": [harm]}}
    try:
        assert "wandb did not finish" in hubert(*fit_arguments(tones, tmp_path / "fit", settings)).err
        hubert(*fit_arguments(tones, tmp_path / "next"))
    finally:
        for pid, program in descendants(os.getpid()).items():
            if program == "wandb-core":
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
    assert (tmp_path / "fit" / "model.ckpt").exists()
    for rows in (read_metrics(tmp_path / "fit"), history(tmp_path / "next")):
        assert sum("train/loss" in row for row in rows) == 4


def test_settings_that_wandb_rejects_neither_stop_a_stage_nor_send_it_online(server, one_round, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_MODE", "ofline")
    assert "Going on without wandb" in hubert(*one_round).err and not server.requests
    assert (tmp_path / "run" / "report.html").exists() and wandb_run.job_variables() == {"WANDB_MODE": "disabled"}


def test_with_a_login_the_metrics_reach_the_server(server, tones, monkeypatch, tmp_path):
    server.is_up = True
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    log = hubert(*fit_arguments(tones, tmp_path / "fit")).err
    assert "wandb sync" not in log and any(b"train/loss" in body for body in server.requests), log


def test_what_a_killed_service_wrote_can_be_synced_as_the_log_says(server, tones, monkeypatch, tmp_path):
    harm = {"class_path": "job_spies.SignalWandb", "init_args": {"step": 2, "name": "SIGTERM", "after_seconds": 1}}
    log = hubert(*fit_arguments(tones, tmp_path / "my fit", {"trainer": {"callbacks": [harm]}})).err
    server.is_up = True
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    wandb_command(*shlex.split(log.partition("To upload what it has: wandb")[2].splitlines()[0]))
    assert any(b"train/loss" in body for body in server.requests)


@pytest.mark.parametrize(("card", "tflops"), [("L4", 121), ("L40S", 362), ("H100 NVL", 835), ("H100 80GB HBM3", 989)])
def test_utilisation_is_against_the_cards_own_dense_rate(card, tflops):
    with mock.patch("torch.cuda.get_device_name", return_value=f"NVIDIA {card}"):
        assert peak_flops.__wrapped__(torch.device("cuda"), torch.bfloat16) == 1e12 * tflops


def test_restarts_keep_one_id_and_lose_no_point(tones, tmp_path, server, monkeypatch):
    log = ""
    for step in (1, 3, 99):
        settings = {"trainer": {"max_steps": 6, "callbacks": [spy("Interrupt", step=step, name="SIGTERM")]}}
        log += hubert(*fit_arguments(tones, tmp_path / "my fit", settings), fails=step < 6).err
    assert len({run.run_id for run in records(tmp_path, "run")}) == 1 and not server.requests
    assert all(run.resume for run in records(tmp_path, "run"))  # or each part would replace the last on syncing
    server.is_up = True
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    upload_as_told(log)
    uploaded = received(server, (tmp_path / "my fit/wandb-id.txt").read_text())
    for rows in (history(tmp_path), read_metrics(tmp_path / "my fit"), uploaded):
        assert [row["trainer/global_step"] for row in rows if "train/loss" in row] == [1, 2, 3, 4, 5, 6]
    assert not list(records(tmp_path, "artifact")) and not any("valid/audio" in row for row in history(tmp_path))


def test_audio_and_weights_go_only_on_request(tones, tmp_path):
    hubert(
        *fit_arguments(tones, tmp_path / "fit", {"trainer": {"wandb": {"upload_model": True, "upload_audio": True}}})
    )
    assert [artifact.type for artifact in records(tmp_path, "artifact")] == ["model"]
    assert any("valid/audio" in row for row in history(tmp_path))


def test_every_panel_of_the_dashboard_is_logged_by_a_run(speech, tmp_path):
    recipe = TINY_RECIPE | {"finetune": {"preset": "small-ctc", "trainer": {"max_steps": 2}}}
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(recipe))
    train = min((speech / "train").iterdir())
    sources = ["--train", train, "--valid", speech / "valid", "--phones", speech / "valid.phones.ctm"]
    hubert("run", tmp_path / "tiny.yaml", *sources, "--out", tmp_path / "run", "--prepare.workers=1")
    decoder = [
        "--task=decoder",
        "--model.decoder={layers: 1, width: 16, heads: 2, ffn_width: 16}",
        "--trainer.max_steps=1",
    ]
    corpus = tmp_path / "run/corpus/valid"
    decoder += [f"--model.init_from={tmp_path / 'run/round1'}", f"--data.train={corpus}", f"--data.valid={corpus}"]
    hubert("fit", *decoder, "--data.batch_seconds=20", "--data.pack_seconds=20", "--trainer.limit_val_batches=1")
    panels = [keys for section in CURVES.values() for keys in section.values()] + list(BARS.values())
    logged = {key for row in history(tmp_path) for key in row}
    assert {key for keys in panels for key in keys} | {"valid/transcripts"} <= logged
    assert sum(len(section.panels) for section in workspace("team", "project").sections) == len(panels)

    runs = {run.run_id: run for run in records(tmp_path / "run", "run")}.values()
    stages = [row["stage"] for row in hubert("status", tmp_path / "run", "--json").json if row["stage"] != "report"]
    assert sorted(run.display_name for run in runs) == sorted(stages) and len({run.run_group for run in runs}) == 1
    uploads = [artifact for artifact in records(tmp_path, "artifact") if artifact.type != "run_table"]
    assert [entry.path for artifact in uploads for entry in artifact.manifest.contents] == ["centroids-units.npy"] * 2
