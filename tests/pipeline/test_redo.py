"""A run knows what each stage was made from, and makes stages again without destroying anything."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from run_helpers import ONE_ROUND, quick_runs, ran, write_tones
from support import files_under, hubert, refusal, spy

from hubert_lightning.settings.reading import merged

RECIPE = merged(ONE_ROUND, {"rounds": {"round2": {"targets": {"features": "round1", "layer": 1, "clusters": 3}}}})
ROUND2 = ["round2.cluster", "round2.label", "round2.evaluate", "round2.train"]


def command(*train, out="run"):
    return ["run", "recipe.yaml", "--train", *(train or ["clean"]), "--valid", "valid", "--out", out, "--json"]


def states():
    return {row["stage"]: row["state"] for row in hubert("status", "run", "--json").json}


@pytest.fixture(scope="module", autouse=True)
def quickly():
    with quick_runs():
        yield


@pytest.fixture(scope="module")
def finished(tmp_path_factory, quickly):
    """`clean` and `noisy` have the same names and sizes."""
    home = tmp_path_factory.mktemp("redo")
    write_tones(home, "clean", "noisy", "valid")
    (home / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        hubert(*command())
    return home


@pytest.fixture(autouse=True)
def copied(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "copy"))


def test_a_noised_copy_is_refused_as_a_source_and_as_a_corpus():
    planned = Path("run/run.json").read_text()
    hubert("prepare", "noisy", "prepared", "--workers=1")
    assert "round1.cluster of" in refusal(*command("prepared"))
    assert refusal(*command("noisy")).endswith("other contents. Give the source as it was, or add --redo prepare.")
    assert "would set" in refusal(*command("run/corpus/train"), "--redo", "prepare")
    assert Path("run/run.json").read_text() == planned
    assert len(ran(hubert(*command("noisy"), "--redo", "prepare"))) == 9
    assert Path("run/corpus/train/shard-000000.tar").read_bytes() == Path("prepared/shard-000000.tar").read_bytes()


def test_two_corpora_with_the_same_names_and_sizes_are_two():
    def prepared(*arguments):
        hubert(*arguments, "--dry-run")
        stages = json.loads(Path(arguments[arguments.index("--out") + 1], "run.json").read_text())["stages"]
        return [Path(call["source"]).name for stage in stages if stage["kind"] == "prepare" for call in stage["calls"]]

    shutil.copytree("clean", "again")
    assert prepared(*command("clean", "noisy", out="a")) == ["clean", "noisy", "valid"]
    assert prepared(*command(out="b"), "--autoencoder.train=noisy") == ["clean", "valid", "noisy"]
    assert prepared(*command(out="c"), "--autoencoder.train=again") == ["clean", "valid"]
    for twin in ("again", "run/corpus/train"):
        assert "names one corpus twice" in refusal(*command("clean", twin, out="d"))


def test_a_round_that_followed_a_deleted_one_is_not_passed_off_as_current():
    earlier = Path("run/round2/model.ckpt").read_bytes()
    shutil.rmtree("run/round1")
    assert [name for name, state in states().items() if state == "outdated"] == [*ROUND2, "report"]
    page = Path(hubert("report", "run").out.strip()).read_text()
    assert "their inputs have changed: round2.cluster" in page and "Pre-training: round2" not in page
    assert "<h2>Results" not in page
    assert ran(hubert(*command(), "--rounds.round1.trainer.max_steps=3"))[-4:] == ROUND2
    assert (
        Path("run/set-aside/1/round2/model.ckpt").read_bytes() == earlier != Path("run/round2/model.ckpt").read_bytes()
    )
    assert set(states().values()) == {"done"}


def test_a_replaced_model_outdates_what_followed_and_labels_that_come_out_the_same_do_not():
    shutil.rmtree("run/round1/units/labels")
    assert ran(hubert(*command())) == ["round1.label"] and not Path("run/set-aside").exists()
    shutil.copy("run/round2/model.ckpt", "run/round1/model.ckpt")
    assert [name for name, state in states().items() if state == "outdated"] == [*ROUND2, "report"]


def test_redo_keeps_everything_and_lets_settings_change():
    change, before = (
        "--rounds.round1.model.learning_rate=1e-3",
        {name: Path("run", name).read_bytes() for name in files_under("run")},
    )
    assert refusal(*command(), change).endswith("add --redo round1.train to set it aside.")
    assert "no stage or round round3" in refusal(*command(), "--redo", "round3")
    assert "round1.cluster of" in refusal(*command(), "--redo", "round1.train", "--rounds.round1.targets.clusters=4")
    forecast = hubert(*command(), "--redo", "round1.label", "--dry-run").json
    assert forecast["would_set_aside"] == ["round1.label", "round1.evaluate", "round1.train", *ROUND2, "report"]
    assert files_under("run") == sorted(before)
    assert ran(hubert(*command(), change, "--redo", "round1.train")) == ["round1.train", *ROUND2]
    for name in (name for name in before if not name.endswith(("run.json", "sources.safetensors"))):
        aside = Path("run/set-aside/1", name)
        assert (aside if aside.exists() else Path("run", name)).read_bytes() == before[name], name


def test_repeating_an_interrupted_redo_continues_it():
    redo = [*command(), "--redo", "round2", "--rounds.round2.targets.clusters=4", "--rounds.round2.trainer.max_steps=3"]
    hubert(*redo, f"--trainer.callbacks={json.dumps([spy('Interrupt', step=0, name='SIGTERM')])}", fails=True)
    result = hubert(*redo)
    assert ran(result) == ["round2.train"] and "Continuing from step 1" in result.err
    assert result.json[1]["clusters"] == 4 and not Path("run/set-aside/2").exists()


def test_rounds_that_are_done_need_not_fit_the_devices_of_a_later_command():
    assert "cannot be shared equally" in refusal(*command(), "--trainer.devices=3", "--redo", "round2.train")
    assert ran(hubert(*command(), "--trainer.devices=3")) == []


def test_a_removed_round_is_set_aside_only_when_asked():
    assert "add --redo round2.cluster" in refusal(*command(), "--rounds.round2=null")
    assert len(hubert(*command(), "--rounds.round2=null", "--redo", "round2.cluster").json) == 1


def test_fine_tuning_is_redone_with_other_settings_or_validation_audio():
    for path in Path().glob("*/?.wav"):
        path.with_suffix(".txt").write_text("a b")
    for name in ("valid", "noisy"):
        hubert("prepare", name, f"{name}-corpus", "--workers=1")
    tune = ["finetune", "run", "--train", "clean", "--out", "asr", "--preset=small-ctc", "--prepare.workers=1"]
    tune += ["--data.batch_seconds=2", "--finetune.data.pack_seconds=2", "--trainer.max_steps=1", "--valid"]
    assert "finetune trains on 3.2 s, in 0.62 passes" in hubert(*tune, "valid-corpus").err
    assert "add --redo finetune" in refusal(*tune, "noisy-corpus")
    assert "sampling.temperature=1.0 (now 2.0)" in refusal(*tune, "valid-corpus", "--sampling.temperature=2")
    assert "Give the audio as --train" in refusal(*tune, "valid-corpus", "--finetune.train=noisy")
    assert ran(hubert(*tune, "noisy-corpus", "--trainer.max_steps=2", "--redo", "finetune")) == ["finetune"]


def test_the_remedies_for_rejects_are_those_of_a_run():
    sound = Path("clean/0.wav").read_bytes()
    Path("clean/0.wav").write_bytes(sound[:5000])
    short = ["--rounds.round2=null", "--trainer.max_steps=1"]
    message = refusal(*command(out="a"), *short)
    assert "Repair them and add --redo prepare" in message
    shutil.copytree("a", "b")
    hubert(*command(out="b"), *short, message.split()[-1].removesuffix("."))
    assert re.search(r"1 file \(.* s\) rejected in preparing", Path("b/report.html").read_text())
    Path("clean/0.wav").write_bytes(sound)
    assert len(hubert(*command(out="a"), *short, "--redo", "prepare").json) == 1
