import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import slurm_cluster
import yaml
from run_helpers import ONE_ROUND, quick_runs, write_tones
from slurm_cluster import ask, wait_until
from support import HUBERT, TINY_RECIPE, assert_same_weights, fit_arguments, hubert, hubert_process, refusal, spy

from hubert_lightning.settings.reading import merged
from hubert_lightning.training.checkpoints import saved_checkpoints

SITE = {"partition": "shared", "time": "0:20:00", "gpus": 0, "cpus": 1, "nodes": 2, "array": 2, "warning_seconds": 10}

# Stands in for `python -m hubert_lightning`. The first time, it waits before it writes a shard.
HESITANT = f"""#!{sys.executable}
import os, pathlib, sys, time
from hubert_lightning.cli import main
from hubert_lightning.corpus.writer import ShardWriter

marker, write = pathlib.Path(os.environ["SET_BY_SETUP"]), ShardWriter.write

def wait_and_write(*arguments, **options):
    if not marker.exists():
        marker.write_text(os.environ["SLURM_ARRAY_JOB_ID"])
        time.sleep(100)
    return write(*arguments, **options)

ShardWriter.write = wait_and_write
del sys.argv[1:3]
main()
"""


@pytest.fixture(scope="module", autouse=True)
def cluster(offline_wandb):
    if not slurm_cluster.is_installed() and "CI" not in os.environ:
        pytest.skip("They need Slurm. Install slurmctld, slurmd, slurm-client and munge.")
    with slurm_cluster.running():
        yield


@pytest.fixture
def command(speech, tmp_path):
    (tmp_path / "site.yaml").write_text(yaml.safe_dump(SITE | {"setup": ["echo set up for $SLURM_JOB_NAME"]}))
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(merged(TINY_RECIPE, {"trainer": {"max_steps": 8}})))
    return [
        "run",
        tmp_path / "tiny.yaml",
        "--train",
        speech / "train",
        "--valid",
        speech / "valid",
        "--prepare.workers=1",
    ]


def states(folder):
    return {row["stage"]: row for row in hubert("status", folder, "--json").json}


def wait_for(folder, path):
    def there():
        assert ask("squeue", "--noheader") or path.exists(), states(folder)
        return path.exists()

    wait_until(there, 300)


def dependencies(job):
    return set(re.findall(r"after\w+:(\d+)", " ".join(ask("squeue", "--noheader", f"--jobs={job}", "--format=%E"))))


def preempt(grace_seconds):
    subprocess.run(["scontrol", "update", "PartitionName=shared", f"GraceTime={grace_seconds}"], check=True)
    subprocess.run(
        ["sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true"], check=True
    )


def test_a_chain_survives_preemption_grace_times_and_the_time_limit_bit_for_bit(command, tmp_path):
    folder = tmp_path / 'my run\'s $(touch x) "folder"'
    pauses = yaml.safe_dump([spy("Pause", steps=[1, 3, 5])], default_flow_style=True)
    (tmp_path / "python").write_text(HESITANT)
    (tmp_path / "python").chmod(0o755)
    prepare = {
        "python": str(tmp_path / "python"),
        "sbatch": ["--export=NONE"],
        "setup": [f"export SET_BY_SETUP={tmp_path / 'preparing'}"],
        "array": 1,
    }
    site = yaml.safe_load((tmp_path / "site.yaml").read_text()) | {"stages": {"prepare": prepare}}
    (tmp_path / "site.yaml").write_text(yaml.safe_dump(site))
    submit = [*command, "--out", folder, "--slurm", tmp_path / "site.yaml", "--json"]
    submit.append(f"--rounds.round1.trainer.callbacks={pauses}")
    jobs = [row["job"] for row in hubert(*submit).json]
    queued = set(ask("squeue", "--noheader", "--format=%F"))
    assert [row["job"] for row in hubert(*submit).json] == jobs  # nothing is submitted twice
    assert set(ask("squeue", "--noheader", "--format=%F")) <= queued
    assert "has jobs on SLURM" in refusal(*command, "--out", folder)
    wait_for(folder, tmp_path / "preparing")
    preempt(grace_seconds=300)
    hubert(*command, "--out", tmp_path / "undisturbed", "--trainer.devices=2")

    wait_for(folder, folder / "round1" / "paused-1")
    job = states(folder)["round1.train"]
    assert job["state"] == "running" and states(folder)["round2.train"]["state"] == "queued"
    preempt(grace_seconds=0)
    wait_for(folder, folder / "round1" / "paused-3")
    preempt(grace_seconds=300)
    wait_for(folder, folder / "round1" / "paused-5")
    subprocess.run(["scancel", "--signal=USR1", job["job"]], check=True)  # what --signal sends before the time limit
    wait_for(folder, folder / "report.html")

    log = (folder / "stages" / "round1.train" / "log.txt").read_text()
    assert all(saved in log for saved in ("SIGTERM: saved step 2", "SIGTERM: saved step 4", "SIGUSR1: saved step 6"))
    assert log.count("set up for round1.train") == 4 and log.count("Requeueing job") == 2 and "Traceback" not in log
    assert len(list(folder.glob("round1/wandb/offline-run-*"))) == 4
    assert "Requeueing job" in (folder / "stages" / next(iter(states(folder))) / "log.txt").read_text()
    assert {row["state"] for row in states(folder).values()} == {"done"}
    for name in ("round1", "round2"):
        assert_same_weights(folder / name / "model.ckpt", tmp_path / "undisturbed" / name / "model.ckpt")
    assert not any(tmp_path.rglob("x"))


def test_a_chain_submitted_from_a_job_runs_until_a_stage_fails_and_status_says_why(command, tmp_path):
    folder, site = tmp_path / "run", ["--slurm", tmp_path / "site.yaml"]
    submit = [*HUBERT, *command, "--out", folder, *site, "--site.memory=2G", "--rounds.round1.targets.clusters=60000"]
    line = shlex.join(["srun", "--cpu-bind=mask_cpu:0x80", *map(str, submit)])
    subprocess.run(["sbatch", "--wait", "--mem-per-cpu=900", f"--output={tmp_path}/log", f"--wrap={line}"], check=True)
    wait_until(lambda: not ask("squeue", "--noheader"))
    rows = list(states(folder).values())
    assert [row["state"] for row in rows] == ["done", "failed", *["cancelled"] * (len(rows) - 3), "done"]
    assert rows[-2]["cause"] == "It needs round1.cluster, which failed."
    assert "This run is unfinished" in (folder / "report.html").read_text()
    assert "too few for 60000 clusters" in rows[1]["cause"] and rows[1]["cause"] in Path(rows[1]["log"]).read_text()

    again = hubert(*command, "--out", folder, *site, "--site.sbatch=[--hold]", "--json").json
    assert [row["state"] for row in again[:3]] == ["done", "queued", "queued"]
    longer = hubert(
        *command,
        "--out",
        folder,
        *site,
        "--site.sbatch=[--hold]",
        "--finetune.preset=small-ctc",
        "--site.nodes=1",
        "--json",
    )
    assert [row["job"] for row in longer.json if row["stage"] != "finetune"] == [row["job"] for row in again]
    assert longer.json[-2]["job"] in dependencies(again[-1]["job"])
    assert [row["state"] for row in longer.json[-2:]] == ["queued", "queued"]
    hubert("cancel", folder)
    wait_until(lambda: not ask("squeue", "--noheader"))
    assert states(folder)["round1.cluster"]["state"] == "cancelled"


@pytest.fixture
def arms(tmp_path, monkeypatch):
    """The command of a run with the arms round1, b and bad. Its jobs are held, and it has yet to label."""
    monkeypatch.chdir(tmp_path)
    write_tones(tmp_path, "train", "valid")
    rounds = {"b": {"targets": "round1", "data": {"mask_span": 2}}, "bad": {"targets": "round1"}}
    recipe = merged(ONE_ROUND, {"rounds": rounds, "scored": {"x": {"features": "bad", "layer": 1, "clusters": 2}}})
    Path("arms.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    Path("one.yaml").write_text(yaml.safe_dump(ONE_ROUND))
    # The jobs that are not the point end before they load Python.
    setup = ["case $SLURM_JOB_NAME in bad.*) exit 1;; report* | *.evaluate* | *.shards) exit 0;; esac"]
    site = SITE | {"nodes": 1, "array": 1, "setup": setup, "stages": {"label": {"sbatch": ["--hold"]}}}
    Path("site.yaml").write_text(yaml.safe_dump(site))
    command = ["run", "arms.yaml", "--train", "train", "--valid", "valid", "--out", "run"]
    with quick_runs():
        hubert(*command, "--dry-run")
        yield [*command, "--slurm", "site.yaml", "--json"]
    for folder in tmp_path.glob("*/run.json"):
        hubert("cancel", folder.parent)
    wait_until(lambda: not ask("squeue", "--noheader"))


def test_three_arms_on_one_label_set_train_at_once_and_a_fourth_fails_alone(arms):
    for stage in (["prepare"], ["round1.cluster"], ["round1.label", "--tasks=1"]):
        hubert("stage", "run", *stage)
    meet = {"class_path": "job_spies.Meet", "init_args": {"folder": str(Path("met").absolute()), "count": 3}}
    meeting = f"--trainer.callbacks={json.dumps([meet])}"
    hubert(*arms, meeting, "--scored.x=null", "--sweep.model=bad")  # Slurm takes a minute to cancel an array
    other = ["run", "one.yaml", "--targets", "run/round1", "--out", "other", "--model.learning_rate=1e-3", meeting]
    assert "add --slurm to queue behind it" in refusal(*other)
    waiting, _ = hubert(*other, "--slurm", "site.yaml", "--json").json
    assert waiting["state"] == "queued" and waiting["cause"] == f"It needs round1.label of {Path('run').resolve()}."
    subprocess.run(["scontrol", "release", states("run")["round1.label"]["job"].split(",")[0]], check=True)
    wait_until(lambda: not ask("squeue", "--noheader"), 300)

    rows = states("run")
    trained = [rows["round1.train"], rows["b.train"], states("other")["round1.train"]]
    assert [row["state"] for row in trained] == ["done"] * 3
    jobs = ",".join(row["job"] for row in trained)
    times = [
        line.split("|") for line in ask("squeue", "--noheader", "--states=all", f"--jobs={jobs}", "--format=%S|%e")
    ]
    assert len(times) == 3 and max(start for start, _ in times) < min(end for _, end in times)
    assert {str(path.parent) for path in Path().rglob("*.tar")} == {
        f"run/{kind}/{split}" for kind in ("corpus", "round1/units/labels") for split in ("train", "valid")
    }
    assert rows["bad.train"]["state"] == "failed"
    cancelled = {name: row["cause"] for name, row in rows.items() if row["state"] == "cancelled"}
    assert cancelled == {"sweep": "It needs bad.train, which failed."}


def test_one_arm_is_submitted_again_while_the_others_keep_their_jobs(arms):
    held = [*arms, "--site.sbatch=[--hold]"]
    first = {row["stage"]: row["job"] for row in hubert(*held).json}
    ahead = ["run", "one.yaml", "--targets", "run/round1", "--out", "other", *held[-4:]]
    assert dependencies(hubert(*ahead).json[0]["job"]) == {
        first[name].split(",")[1] for name in ("prepare", "round1.label")
    }
    assert "has jobs on SLURM" in refusal(*held, "--redo", "bad")
    ask("scancel", *(job for name in first if name.startswith(("bad.", "x.")) for job in first[name].split(",")))
    second = {row["stage"]: row["job"] for row in hubert(*held, "--redo", "bad", "--rounds.bad.data.seed=1").json}
    assert [name for name in first if first[name] != second[name]] == [
        "bad.train",
        "x.cluster",
        "x.label",
        "x.evaluate",
    ]
    assert {second["b.train"], second["bad.train"]} <= dependencies(second["report"])
    assert second["bad.train"] in dependencies(second["x.cluster"]) and first["b.train"] not in dependencies(
        second["bad.train"]
    )


def test_a_queued_arm_follows_the_first_run_to_its_new_jobs(arms):
    held = [*arms, "--site.sbatch=[--hold]"]
    ahead = ["run", "one.yaml", "--targets", "run/round1", "--out", "other", *held[-4:]]
    hubert(*held)
    hubert(*ahead)
    hubert("cancel", "run")
    labelling = next(row["job"].split(",")[1] for row in hubert(*held).json if row["stage"] == "round1.label")
    assert labelling in dependencies(hubert(*ahead).json[0]["job"])


def test_jobs_are_followed_in_a_hidden_partition_whatever_the_variables_say(command, tmp_path, monkeypatch):
    if os.geteuid() == 0:  # from whom nothing is hidden
        (tmp_path / "squeue").write_text(f'#!/bin/sh\nexec setpriv --reuid=65534 {shutil.which("squeue")} "$@"\n')
        (tmp_path / "squeue").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    folder = tmp_path / "run"
    submit = [*command, "--out", folder, "--slurm", tmp_path / "site.yaml", "--json"]
    submit += ["--site.partition=secret", "--site.sbatch=[--hold]"]
    with monkeypatch.context() as patch:
        for name in ("SQUEUE_PARTITION", "SCANCEL_PARTITION", "SBATCH_PARTITION", "SBATCH_JOB_NAME"):
            patch.setenv(name, "urgent")
        patch.setenv("SBATCH_WAIT", "1")
        jobs = [row["job"] for row in hubert(*submit).json]
        assert [row["job"] for row in hubert(*submit).json] == jobs
        with monkeypatch.context() as plain:
            plain.delenv("SQUEUE_PARTITION")
            assert set(ask("squeue", "--all", "--noheader", "--format=%P")) == {"secret"}
            assert os.geteuid() != 0 or not ask("squeue", "--noheader")
        hubert("cancel", folder)
    assert not ask("squeue", "--all", "--noheader")


def test_a_job_refuses_another_release_and_names_edited_files(command, tmp_path):
    folder = tmp_path / "run"
    submit = [*command, "--out", folder, "--slurm", tmp_path / "site.yaml", "--site.sbatch=[--hold]"]
    hubert(*submit)
    first, second, *_ = states(folder)
    record = folder / "stages" / "code.json"
    submitted = json.loads(record.read_text())
    record.write_text(json.dumps(submitted | {"version": "0.0.1"}))
    assert f"with hubert-lightning 0.0.1, and now finds {submitted['version']}" in refusal("stage", folder, first)
    hubert(*submit)
    assert "changed" not in hubert("stage", folder, first).err
    record.write_text(json.dumps(merged(submitted, {"files": {"models/encoder.py": "other"}})))
    assert ": models/encoder.py\n" in hubert("stage", folder, second).err
    hubert("cancel", folder)
    wait_until(lambda: not ask("squeue", "--noheader"))


def test_a_users_own_script_trains_and_scancel_saves_without_requeueing(tones, tmp_path):
    settings = {"trainer": {"num_nodes": 2, "callbacks": [spy("Pause", steps=[1])]}}
    line = shlex.join(["srun", *HUBERT, *fit_arguments(tones, tmp_path, settings)])
    (tmp_path / "job.sh").write_text(f"#!/bin/sh\n#SBATCH --nodes=2 --ntasks-per-node=1 --requeue\n{line}\n")
    (job,) = ask("sbatch", "--parsable", f"--output={tmp_path}/log", str(tmp_path / "job.sh"))
    wait_until((tmp_path / "paused-1").exists)
    subprocess.run(["scancel", job], check=True)
    wait_until(lambda: not ask("squeue", "--noheader"))
    assert ask("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T") == ["CANCELLED"]
    assert list(saved_checkpoints(tmp_path)) == [2] and not (tmp_path / "model.ckpt").exists()


def test_impossible_resources_are_refused_before_anything_is_queued(command, tmp_path):
    submit = [*command, "--out", tmp_path / "run", "--slurm", tmp_path / "site.yaml"]
    assert "round1.train/job.sbatch" in refusal(*submit, "--site.stages.train.cpus=99")
    assert "nowhere" in refusal(*submit, "--site.partition=nowhere")
    assert "could not be followed" in refusal(*submit, "--site.sbatch=[--job-name=mine]")
    assert "cannot be shared equally among 3 devices" in refusal(*submit, "--site.nodes=3")
    assert not ask("squeue", "--noheader")


def test_doctor_runs_as_a_job(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = hubert_process("doctor", "--slurm", tmp_path / "site.yaml").out.splitlines()
    steps = [f"{model} training step" for model in ("HuBERT", "lips", "convolution")]
    assert [line.split(": ok,")[0] for line in lines] == ["all-reduce", "kernels", "FAISS", "features", *steps, "speed"]
    assert "2 ranks" in lines[0] and "audio-seconds per second" in lines[-1]
