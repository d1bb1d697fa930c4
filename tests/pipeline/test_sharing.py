"""A run trains on labels that were made elsewhere, and one arm's failure costs the others nothing."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from run_helpers import ONE_ROUND, quick_runs, ran, snapshot, write_tones
from support import assert_same_weights, hubert, refusal, spy, weights

from hubert_lightning.runs.stages import Run
from hubert_lightning.settings.reading import merged

AUDIO = ["--train", "train", "--valid", "valid"]
FIRST = ["run", "recipe.yaml", *AUDIO, "--out", "first", "--scored.final={features: round1, layer: 1, clusters: 4}"]
CODEBOOK = "first/round1/units/codebook.safetensors"


def arm(*targets, out="arm"):
    return ["run", "recipe.yaml", "--out", out, "--json", "--targets", *(targets or ["first/round1"])]


def status(folder):
    return {row["stage"]: row for row in hubert("status", folder, "--json").json}


def shards(folder):
    return sorted(str(path.parent.relative_to(folder)) for path in Path(folder).rglob("*.tar"))


@pytest.fixture(scope="module", autouse=True)
def quickly():
    with quick_runs():
        yield


@pytest.fixture(scope="module")
def finished(tmp_path_factory, quickly):
    """`noisy` has the names and sizes of `train`."""
    home = tmp_path_factory.mktemp("sharing")
    write_tones(home, "train", "noisy", "valid")
    (home / "recipe.yaml").write_text(yaml.safe_dump(ONE_ROUND))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        hubert(*FIRST)
    return home


@pytest.fixture(autouse=True)
def copied(finished, tmp_path, monkeypatch):
    """The copied audio has other times than the corpus has noted, which must not be noted in another run."""
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "copy", copy_function=shutil.copy))


@pytest.mark.parametrize("audio", [[], AUDIO], ids=["no audio", "the same sources"])
def test_another_runs_labels_and_corpora_are_read_where_they_are(audio):
    before = snapshot("first")
    assert ran(hubert(*arm(), *audio)) == ["round1.train"]
    assert_same_weights("arm/round1/model.ckpt", "first/round1/model.ckpt")
    assert ran(hubert(*arm(), *audio)) == []
    assert ran(hubert(*arm(), *audio, "--redo", "round1", "--model.learning_rate=1e-3")) == ["round1.train"]
    assert shards("arm") == [] and snapshot("first") == before


def test_every_way_to_name_the_labels_plans_the_same_training():
    hubert(*arm(out="second"), "--dry-run")
    labels = "first/round1/units/labels"
    ways = [["first"], ["first/round1/units"], [labels], [f"{labels}/valid", f"{labels}/train"], ["second/round1"]]
    commands = [arm(*way, out=f"way{number}") for number, way in enumerate(ways)]
    commands.append(["run", "recipe.yaml", "--out", "dotted", "--rounds.round1.targets=first/round1"])
    for command in commands:
        hubert(*command, "--dry-run")
        stages = Run.open(Path(command[3])).stages
        assert [stage.inputs for stage in stages] == [stage.inputs for stage in Run.open(Path("second")).stages]


def test_labels_from_hubert_label_are_predicted_beside_the_runs_own():
    for split in ("train", "valid"):
        hubert("prepare", split, f"corpus/{split}", "--workers=1")
        hubert("label", f"corpus/{split}", "first/final/units/codebook.safetensors", f"labels/{split}")
    command = ["run", "recipe.yaml", "--out", "arm", "--rounds.round1.targets=[labels, {clusters: 2}]"]
    assert "Give the audio as --train" in refusal(*command)
    assert "Give the prepared corpora that they were made from" in refusal(*command, *AUDIO)
    hubert(*command, "--train", "corpus/train", "--valid", "corpus/valid")
    assert [len(head) for name, head in weights("arm/round1/model.ckpt").items() if "embeddings" in name] == [4, 2]
    assert shards("arm") == ["round1/units/labels/train", "round1/units/labels/valid"]


def test_a_codebook_labels_other_audio_and_is_kept():
    shutil.copy(CODEBOOK, "given.safetensors")
    command = [*arm("given.safetensors"), "--train", "noisy", "--valid", "valid"]
    (row,) = hubert(*command).json
    assert (row["features"], row["clusters"]) == ("mfcc", 3)
    assert snapshot("arm/round1/units/labels/valid", times=False) == snapshot("first/round1/units/labels/valid", False)
    shutil.copy("first/final/units/codebook.safetensors", "given.safetensors")
    assert "add --redo round1.cluster" in refusal(*command)
    Path("given.safetensors").unlink()
    assert ran(hubert(*command, "--redo", "round1.train")) == ["round1.train"]


def test_scored_units_get_only_the_labels_that_they_lack_and_the_next_arm_none():
    (row,) = hubert(*arm("first/final")).json
    assert row["entropy_bits"] == json.loads(Path("first/final/units/quality.json").read_text())["entropy_bits"]
    assert shards("arm") == ["round1/units/labels/train"]
    assert ran(hubert(*arm("arm/round1", out="next"))) == ["round1.train"] and shards("next") == []


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([*arm(), "--train", "noisy"], "made from another corpus than this run's train audio"),
        ([*arm(), "--valid", "noisy"], "made from another corpus than this run's valid audio"),
        ([*arm(), *AUDIO, "--prepare.max_seconds=9"], "leaving out --train and --valid"),
        (arm("first/round1/units/labels/train"), "this run's valid audio"),
        (arm("first/round2"), "first/round1, "),
        (arm("nowhere"), "not an earlier round, and there is no such file"),
        (arm("valid"), "holds no finished labels"),
        (arm("first/round1/model.ckpt"), "is not a codebook"),
        (arm(out="first"), "in this run's own folder"),
        ([*arm(), "--rounds.round1.targets.clusters=5"], "Give one of them"),
        ([*arm(), "--scored.x.like=round1"], "made elsewhere"),
        ([*arm(), "--scored.set-aside.clusters=2"], "set-aside cannot name"),
        ([*arm(), "--abx.units=round1"], "Give their codebook as `model`"),
        (["run", "base", *arm()[2:], "--rounds.round2.targets=[round1]"], "must stand alone"),
        (["run", "finetune", *arm()[2:]], "this recipe has none"),
        (["run", "recipe.yaml", *AUDIO], "--out"),
    ],
)
def test_mistakes_are_refused_before_any_work(command, words):
    before = snapshot("first")
    assert words in refusal(*command)
    assert not Path("arm").exists() and snapshot("first") == before


@pytest.mark.parametrize(("rate", "words"), [(100, "training takes 50 or 25 Hz"), (25, "labels for each second")])
def test_labels_at_another_rate_are_refused(rate, words):
    header = Path("first/round1/units/labels/train/labels.json")
    header.write_text(json.dumps(json.loads(header.read_text()) | {"frame_rate": rate}))
    assert words in refusal(*arm())


def test_an_interrupted_arm_follows_a_moved_run_and_refuses_labels_that_were_made_again():
    hubert(*arm(), f"--trainer.callbacks={json.dumps([spy('Interrupt', step=0, name='SIGTERM')])}", fails=True)
    assert "Give them again" in refusal("run", "recipe.yaml", *AUDIO, "--out", "arm")
    Path("first").rename("moved")
    assert "no such file or folder" in refusal(*arm())
    assert "which has gone" in refusal("stage", "arm", "round1.train")  # as a job would
    Path("moved").rename("first")
    hubert(*FIRST, "--redo", "round1", "--rounds.round1.targets.clusters=5")
    assert "has changed since round1.train was planned" in refusal("stage", "arm", "round1.train")
    assert "under set-aside/" in refusal(*arm())
    Path("first").rename("moved")
    assert "Continuing from step 1" in hubert(*arm("moved/set-aside/1/round1")).err
    assert_same_weights("arm/round1/model.ckpt", "moved/set-aside/1/round1/model.ckpt")


def test_a_trained_arm_outlives_the_run_that_it_borrowed_from():
    hubert(*arm())
    hubert(*FIRST, "--redo", "round1", "--rounds.round1.targets.clusters=5")
    assert {row["state"] for row in status("arm").values()} == {"done"}
    shutil.rmtree("first")
    more = hubert(*arm(), *AUDIO, "--scored.x={features: round1, layer: 1, clusters: 2}")
    assert ran(more) == ["prepare", "x.cluster", "x.label", "x.evaluate"]


def test_an_arm_follows_scored_units_that_are_set_aside_and_never_reports_the_new_ones_as_its_own():
    rows = hubert(*arm("first/final")).json
    hubert(*FIRST, "--redo", "final", "--scored.final.clusters=2")
    assert "The units of round1 are not shown" in hubert("report", "arm").err
    assert "<h2>Unit usage" not in Path("arm/report.html").read_text()
    again = hubert(*arm("first/set-aside/1/final"))
    assert ran(again) == [] and again.json == rows


def test_an_arms_report_shows_no_audio_that_the_first_run_has_prepared_since():
    hubert(*arm())
    hubert("run", "recipe.yaml", "--train=valid", "--valid=noisy", "--out=first", "--redo", "prepare")
    said = hubert("report", "arm").err
    assert "The validation audio is not shown" in said and "The audio of round1.train is not counted" in said


def test_audio_that_is_still_to_be_prepared_needs_the_first_runs_settings():
    hubert("run", "recipe.yaml", *AUDIO, "--out", "planned", "--dry-run", "--prepare.language=en")
    assert "Give the same sources and --prepare settings" in refusal(*arm("planned/round1"))
    assert "Run or submit that run first" in refusal(*arm("planned/round1"), "--prepare.language=en")


def test_labels_that_are_still_to_be_made_are_named():
    hubert("run", "recipe.yaml", *AUDIO, "--out", "planned", "--dry-run")
    assert "which prepare of" in refusal(*arm("planned/round1"))
    shutil.rmtree("first/round1/units/labels")
    assert refusal(*arm()).endswith("first has yet to make. Run or submit that run first.")
    assert not Path("arm").exists()


def test_a_run_of_release_0_3_0_lends_its_labels():
    shutil.unpack_archive(Path(__file__).parents[1] / "released/half-finished-0.3.0.zip", "released")
    before = snapshot("released")
    assert ran(hubert(*arm("released/run/round2"))) == ["round1.train"] and snapshot("released") == before


def test_a_failed_arm_stops_only_what_needs_it():
    arms = {name: {"targets": "round1"} for name in ("bad", "good")}
    scored = {f"{name}-units": {"features": name, "layer": 1, "clusters": 2} for name in arms}
    Path("recipe.yaml").write_text(
        yaml.safe_dump(merged(ONE_ROUND, {"rounds": arms, "scored": scored}), sort_keys=False)
    )
    failing = json.dumps([{"class_path": "job_spies.Fail"}])
    result = hubert(*FIRST, f"--rounds.bad.trainer.callbacks={failing}", fails=True)
    assert ran(result) == ["bad.train", "good.train", "good-units.cluster", "good-units.label", "good-units.evaluate"]
    assert "bad.train failed, and the stages that do not need it go on" in result.err
    assert result.err.endswith("error: bad.train failed: This arm has diverged.\n")
    rows = status("first")
    assert (
        rows["bad.train"]["state"] == "failed"
        and rows["bad-units.label"]["cause"] == "It needs bad.train, which failed."
    )
    assert "Pre-training: good" in Path("first/report.html").read_text()
    assert ran(hubert(*FIRST)) == ["bad.train", "bad-units.cluster", "bad-units.label", "bad-units.evaluate"]


def test_a_stage_waits_for_its_inputs_alone():
    for path in Path().glob("*/?.wav"):
        path.with_suffix(".txt").write_text("a b")
    recipe = {
        "rounds": {"b": {"targets": "round1"}, "c": {"targets": {"features": "b", "layer": 1}}},
        "finetune": {"preset": "small-ctc", "model": {"init_from": "b"}},
        "score": {},
        "sweep": {"model": "round1"},
        "probe": {"asr": {"preset": "quick"}},
    }
    recipe["rounds"]["d"] = {"targets": "round1", "trainer": {"wandb": {"name": "b/model.ckpt"}}}  # any setting
    Path("recipe.yaml").write_text(yaml.safe_dump(merged(ONE_ROUND, recipe), sort_keys=False))
    hubert("run", "recipe.yaml", *AUDIO, "--out", "wide", "--dry-run")
    run = Run.open(Path("wide"))
    needs = {stage.name: [each.name for each in run.needs(stage) if each.name != "prepare"] for stage in run.stages}
    assert needs["round1.train"] == needs["b.train"] == ["round1.label"]
    assert needs["d.train"] == ["round1.label", "b.train"]
    assert needs["c.cluster"] == needs["finetune"] == ["b.train"]
    assert (needs["score"], needs["sweep"], needs["probe-asr.train"]) == (["finetune"], ["round1.train"], ["d.train"])


def test_the_passes_of_arms_do_not_add_up():
    command = ["run", "arms", *AUDIO, "--out", "arms", "--dry-run", "--data.min_seconds=0"]
    assert "passes over" not in hubert(*command, "--trainer.max_steps=200").err  # each makes 1,860
    assert "passes over" in hubert(*command, "--trainer.max_steps=250").err
