"""wandb's own agent and client, against a stand-in for its server."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import wandb
import yaml
from run_helpers import ONE_ROUND, quick_runs, snapshot, write_tones
from support import fit_arguments, hubert, refusal
from wandb_server import KEY, endings, received, serving, without_login

from hubert_lightning.settings.reading import SHIPPED, leaves

SWEEP = yaml.safe_load((SHIPPED / "sweeps/masks.yaml").read_text())
COMMAND = SWEEP["command"][2:-1]
TOKEN_SIZE = [f"--{name}={value}" for name, value in leaves({"data": ONE_ROUND["data"]}).items() if "span" not in name]
TOKEN_SIZE += ["--trainer.max_steps=3", "--trainer.log_every_n_steps=1", "--model.encoder.layers=1"]
TOKEN_SIZE += ["--scored.final.layer=1", "--scored.final.clusters=3"]


@pytest.fixture(autouse=True)
def server(offline_wandb, monkeypatch, tmp_path):
    without_login(monkeypatch, tmp_path)
    with serving(monkeypatch) as server, quick_runs():
        server.is_up = True
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        yield server


@pytest.fixture
def first(tmp_path):
    """The run whose labels the sweep file names. Training it is not needed."""
    write_tones(tmp_path, "train", "valid")
    Path("recipe.yaml").write_text(yaml.safe_dump(ONE_ROUND))
    with mock.patch.dict(os.environ, WANDB_MODE="disabled"):
        hubert("run", "recipe.yaml", "--train", "train", "--valid", "valid", "--out", "runs/first", "--dry-run")
        for stage in ("prepare", "round1.cluster", "round1.label"):
            hubert("stage", "runs/first", stage)


def as_trial(monkeypatch, name):
    """The variables that the agent sets."""
    for variable, value in {"SWEEP_ID": "sweep", "RUN_ID": name, "ENTITY": "team", "PROJECT": "project"}.items():
        monkeypatch.setenv(f"WANDB_{variable}", value)
    wandb.teardown()


def steps(server, name, key="train/loss"):
    return [row["trainer/global_step"] for row in received(server, name) if key in row]


def test_the_shipped_sweep_gives_each_trial_a_folder_and_one_run_with_the_metric(server, first, monkeypatch):
    server.sweep = yaml.safe_dump(SWEEP | {"command": SWEEP["command"] + TOKEN_SIZE})
    values = {"one": (0.002, 3), "two": (5e-05, 6)}
    for name, chosen in values.items():
        arguments = {key: {"value": value} for key, value in zip(SWEEP["parameters"], chosen, strict=True)}
        server.trials.append({"type": "run", "run_id": name, "program": SWEEP["program"], "args": arguments})
    before = snapshot("runs/first")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    code = "import wandb.cli.cli, wandb.wandb_agent; wandb.wandb_agent.Agent.POLL_INTERVAL = 0.2; wandb.cli.cli.cli()"
    agent = [sys.executable, "-c", code, "agent", "--forward-signals", "--count=2", "team/project/sweep"]
    done = subprocess.run(agent, capture_output=True, text=True, timeout=240, check=False)
    assert done.returncode == 0 and "Ignoring" not in done.stderr, done.stderr

    assert {run["name"] for run in server.runs} == set(values)
    assert [(run["name"], run["sweep"]) for run in server.runs if run["sweep"]] == [("one", "sweep"), ("two", "sweep")]
    for name, chosen in values.items():
        config = yaml.safe_load(Path("runs/masks", name, "round1/config.yaml").read_text())
        assert (config["model"]["learning_rate"], config["data"]["mask_span"]) == chosen
        logged = [
            json.loads(line) for line in Path("runs/masks", name, "round1/metrics.jsonl").read_text().splitlines()
        ]
        metric = SWEEP["metric"]["name"]
        assert [row[metric] for row in received(server, name) if metric in row] == [logged[-1][metric]]
        assert "final/entropy_bits" in received(server, name)[-1] and endings(server, name) == [0]
    assert {path.parts[3] for path in Path("runs/masks").rglob("*.tar")} == {"final"}  # each trial's own units
    assert snapshot("runs/first") == before


def test_a_preempted_trial_asks_to_be_requeued_and_continues(server, first, monkeypatch):
    command = [*COMMAND, *TOKEN_SIZE, "--scored.final=null"]
    as_trial(monkeypatch, "one")
    whole_job = {"class_path": "job_spies.SignalTheJob", "init_args": {"step": 1, "name": "SIGTERM"}}
    stopped = hubert(*command, f"--trainer.callbacks={json.dumps([whole_job])}", fails=True)
    assert stopped.code == 128 + signal.SIGTERM and "wandb did not finish" in stopped.err  # its service was ended too
    assert endings(server, "one")[-2:] == ["preempting", 1]
    assert "Continuing from step 2" in hubert(*command).err
    assert steps(server, "one")[-1] == 3 and endings(server, "one")[-1] == 0
    assert "run `wandb agent` itself as a job" in refusal(*command, "--slurm", "example")

    as_trial(monkeypatch, "two")  # on two devices, training has a process of its own
    hubert(*command, "--trainer.devices=2", "--data.batch_seconds=4")
    assert steps(server, "two") == [1, 2, 3] and steps(server, "two", "valid/loss") and endings(server, "two") == [0]


def test_a_trial_that_is_preempted_outside_training_says_so_too(server, first, monkeypatch):
    def leave(number, _frame):
        raise SystemExit(128 + number)

    as_trial(monkeypatch, "one")
    before = signal.signal(signal.SIGTERM, leave)
    with mock.patch("hubert_lightning.pipeline.local.execute", lambda *_: signal.raise_signal(signal.SIGTERM)):
        hubert(*COMMAND, *TOKEN_SIZE, fails=True)
    assert signal.signal(signal.SIGTERM, before) is leave and endings(server, "one") == ["preempting", 1]


def test_earlier_stages_log_under_their_own_names(server, first, monkeypatch):
    as_trial(monkeypatch, "one")
    Path("two.yaml").write_text(yaml.safe_dump(ONE_ROUND | {"rounds": {"a": {}, "b": {"targets": "a"}}}))
    hubert("run", "two.yaml", "--targets", "runs/first", "--out", "runs/two", "--rounds.b.trainer.max_steps=1")
    assert (steps(server, "one", "a/valid/loss"), steps(server, "one", "valid/loss")) == ([2], [1])


def test_trials_of_hubert_fit_get_folders_too(server, tones, monkeypatch):
    for name in ("one", "two"):
        as_trial(monkeypatch, name)
        hubert(*fit_arguments(tones, "fits", {"trainer": {"max_steps": 1}}))
        assert Path("fits", name, "model.ckpt").exists() and steps(server, name) == [1]
