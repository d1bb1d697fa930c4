import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from support import TINY, TINY_RECIPE, assert_same_weights, files_under, hubert, refusal, spy, weights

import hubert_lightning
from hubert_lightning.fit.parsing import parse_fit_settings
from hubert_lightning.pipeline.slurm.site import read_site
from hubert_lightning.settings.reading import SHIPPED, merged, parse_overrides, read_settings


def tiny(speech, folder, *changes):
    folder.parent.joinpath("tiny.yaml").write_text(yaml.safe_dump(merged(TINY_RECIPE, *changes)))
    sources = ["--train", speech / "train", "--valid", speech / "valid", "--phones", speech / "valid.phones.ctm"]
    return ["run", folder.parent / "tiny.yaml", *sources, "--out", folder, "--prepare.workers=1", "--json"]


BEST = {"scored": {"final": {"features": "round2", "layer": "best", "clusters": 6}}}


@pytest.fixture(scope="module")
def finished(speech, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    return folder, hubert(*tiny(speech, folder, BEST)).json


def test_the_loop_ends_with_each_rounds_quality(finished, speech):
    folder, rows = finished
    assert [(row["units"], row["features"], row["clusters"]) for row in rows] == [
        ("round1", "mfcc", 8),
        ("round2", "round1", 6),
        ("final", "round2", 6),
    ]
    scores = hubert(
        "evaluate", folder / "round1/units/labels/valid", "--phones", speech / "valid.phones.ctm", "--json"
    ).json
    assert rows[0]["pnmi"] == scores["pnmi"] > 0.1
    layers = json.loads((folder / "final/units/layers.json").read_text())
    assert rows[2]["layer"] == max(layers, key=lambda row: row["pnmi"])["layer"] and len(layers) == 2
    assert torch.equal(
        hubert_lightning.load(folder).mask_vector, weights(folder / "round2/model.ckpt")["network.encoder.mask_vector"]
    )
    assert {row["state"] for row in hubert("status", folder, "--json").json} == {"done"}


def test_a_moved_run_is_finished_still_and_refuses_another_cluster_count(finished, speech, tmp_path):
    folder = Path(shutil.copytree(finished[0], tmp_path / "moved"))
    again = hubert(*tiny(speech, folder, BEST), "--data.workers=1", "--trainer.log_every_n_steps=1")
    assert again.json == finished[1] and "] round" not in again.err and "] final" not in again.err
    message = refusal(*tiny(speech, folder, BEST), "--rounds.round2.targets.clusters=7")
    assert "round2.cluster" in message and "clusters=6 (now 7)" in message
    assert "trainer.max_steps=4 (now 5)" in refusal(*tiny(speech, folder, BEST), "--trainer.max_steps=5")
    prepared = ["--train", folder / "corpus/train", "--valid", folder / "corpus/valid"]
    assert hubert(*tiny(speech, folder, BEST)[:2], *prepared, *tiny(speech, folder, BEST)[6:]).json == finished[1]
    part = min((speech / "train").iterdir())
    assert "train=" in refusal(*tiny(speech, folder, BEST)[:3], part, *tiny(speech, folder, BEST)[4:])


def test_an_interrupted_run_continues_to_the_same_result(finished, speech, tmp_path):
    stop = {"rounds": {"round2": {"trainer": {"callbacks": [spy("Interrupt", step=1, name="SIGINT")]}}}}
    hubert(*tiny(speech, tmp_path / "run", BEST, stop), fails=True)
    states = {row["stage"]: row["state"] for row in hubert("status", tmp_path / "run", "--json").json}
    assert (states["round2.label"], states["round2.train"], states["final.cluster"]) == ("done", "stopped", "waiting")
    assert "not been written yet" in refusal("info", tmp_path / "run")
    assert hubert(*tiny(speech, tmp_path / "run", BEST)).json == finished[1]
    assert_same_weights(tmp_path / "run/round2/model.ckpt", finished[0] / "round2/model.ckpt")


def shrunk(finished, out):
    """Arguments that bring a paper-size recipe down to seconds, on corpora that are prepared already."""
    corpus = finished[0] / "corpus"
    sizes = [
        "--data.batch_seconds=6",
        "--data.pack_seconds=6",
        "--trainer.max_steps=1",
        f"--model.encoder={json.dumps(TINY)}",
    ]
    return ["--train", corpus / "train", "--valid", corpus / "valid", "--out", out, *sizes, "--json"]


@pytest.mark.parametrize("recipe", ["ensemble", "product"])
def test_several_label_sets_are_predicted_at_once(finished, tmp_path, recipe):
    rows = hubert("run", recipe, *shrunk(finished, tmp_path / "run"), "--scored.final=null").json
    heads = [tensor for name, tensor in weights(tmp_path / "run/round1/model.ckpt").items() if "embeddings" in name]
    assert [len(head) for head in heads] == [row["clusters"] for row in rows] and len(rows) == 3
    assert len({row["entropy_bits"] for row in rows}) == 3


def test_continue_keeps_the_teachers_encoder_on_two_corpora(finished, tones, tmp_path):
    changes = ["--rounds.round1.targets.layer=2", "--rounds.round1.targets.clusters=5", "--model.learning_rate=0"]
    second = ["--train", tones["train"], "--sampling.temperature=2", "--data.min_seconds=0"]
    arguments = ["run", "continue", *shrunk(finished, tmp_path / "run"), "--teacher", finished[0], *changes, *second]
    hubert(*arguments, "--scored.final=null")  # as the recipe was when only the teacher was scored
    again = hubert(*arguments)
    assert "] round1." not in again.err
    assert [(row["features"], row["layer"], row["clusters"]) for row in again.json] == [
        ("teacher", 2, 5),
        ("round1", 2, 5),
    ]
    torch.testing.assert_close(
        hubert_lightning.load(tmp_path / "run").state_dict(), hubert_lightning.load(finished[0]).state_dict()
    )
    assert sorted(path.name for path in (tmp_path / "run/round1/units/labels").iterdir()) == [
        "train1",
        "train2",
        "valid",
    ]


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_recipe_plans(path, finished, talking, tmp_path):
    sources = ["--train", talking / "train.tsv", "--valid", talking / "valid.tsv", "--phones", talking / "phones.ctm"]
    arguments = ["run", path.stem, *sources, "--out", tmp_path, "--dry-run", "--json"]
    arguments += ["--data.min_seconds=0"] * ("rounds" in read_settings(path))
    if "small" not in path.stem and path.stem not in ("demo", "arms"):
        arguments += ["--slurm", "example"]
    if path.stem in ("large", "xlarge", "continue", "av-large"):
        assert "Give it as --teacher" in refusal(*arguments)
        assert "has no layer" in refusal(*arguments, "--teacher", finished[0])
        arguments += [f"--rounds.{next(iter(read_settings(path)['rounds']))}.targets.layer=2"]
    estimate = hubert(*arguments, *["--teacher", finished[0]] * ("teacher" in path.read_text())).json
    assert estimate["gpu_hours"]["total"] > 0 and estimate["disk_gb"] > 0 and "assumed" in estimate["basis"]
    if path.stem == "base":  # at the measured 7,638 audio-seconds per second
        assert estimate["gpu_hours"]["round2.train"] == pytest.approx(400_000 * 2800 / 7638 / 3600, rel=0.01)


@pytest.mark.parametrize(
    "path", [*SHIPPED.glob("models/*.yaml"), *SHIPPED.glob("finetune/*.yaml")], ids=lambda path: path.stem
)
def test_every_shipped_fit_config_parses(path):
    parsed = parse_fit_settings(read_settings(path), path)
    assert parsed.data.batch_seconds % parsed.data.pack_seconds == 0


def test_a_dry_run_or_a_rerun_without_phones_changes_nothing(finished, speech, tmp_path):
    folder = Path(shutil.copytree(finished[0], tmp_path / "run"))
    arguments, planned = tiny(speech, folder, BEST), (folder / "run.json").read_text()
    hubert(*arguments, "--dry-run", "--finetune.preset=small-ctc")
    assert (folder / "run.json").read_text() == planned
    assert hubert(*arguments[:6], *arguments[8:]).json == finished[1]
    assert "no phone times for the validation audio" in refusal(*arguments, "--valid", speech / "train")


def test_dry_run_writes_scripts_and_starts_nothing(speech, tmp_path):
    sources = ["--train", speech / "train", "--valid", speech / "valid", "--out", tmp_path / "a b"]
    scripts = hubert("run", "base", *sources, "--slurm", "example", "--dry-run", "--json").json["scripts"]
    train = (tmp_path / "a b/stages/round1.train/job.sbatch").read_text()
    for option in ("--nodes=4", "--ntasks-per-node=8", "--gres=gpu:8", "--time=24:00:00", "--signal=USR1@300"):
        assert f"#SBATCH {option}\n" in train
    assert "#SBATCH --array=0-15" in (tmp_path / "a b/stages/round1.label/shards.sbatch").read_text()
    assert "gres" not in (tmp_path / "a b/stages/prepare/shards.sbatch").read_text()
    assert all(subprocess.run(["bash", "-n", path], check=False).returncode == 0 for path in scripts.values())
    assert not any(name.endswith(".tar") for name in files_under(tmp_path))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("--train=nowhere", "nowhere"),
        ("--phones=nowhere", "nowhere"),
        ("--rounds.round2.targets.layer=3", "no layer 3"),
        ("--rounds.round1.targets={features: round2, layer: 1}", "before that round"),
        ("--rounds.round3.targets.layer=1", "no round round3"),
        ("--trainer.max_step=1", "max_step"),
        ("--trainers.max_steps=1", "unknown setting trainers"),
        ("--model.learning_rate=fast", "learning_rate"),
        ("--data.train=x", "sets data.train itself"),
        ("--model.encoder=big", "encoder"),
        ("--model.init_from=[a, b]", "init_from"),
        ("--rounds.round2.data.masking=inputs", "reads lips"),
        ("--rounds.round2.data.noise.probability=2", "from 0 to 1"),
        ("--finetune.model.streams=lips", "cannot use lips"),
        ("--model.encoder.frontend=video", "No video"),
        ("--teacher=x", "does not use --teacher"),
        ("--redo=round1", "nothing to redo"),
        ("--rounds.round1=null", "Add --rounds.round2=null"),
        ("--rounds.round1.size=null", "`size` is empty"),
        ("--rounds.round1.model=null", "cannot be removed"),
        ("--rounds.round1.targets.precision=bf16", "always made in float32"),
        ("--scored.finl=null", "no scored.finl to remove"),
        ("--sampling.temperature=2", "there is one"),
        ("--sampling.by=language", "has none"),
        ("--prepare.max_seconds=1", "from 2 to 600"),
    ],
)
def test_mistakes_are_refused_before_any_work(speech, tmp_path, mistake, words):
    assert words in refusal(*tiny(speech, tmp_path / "run"), mistake)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_are_read_as_typed(tmp_path, encoding):
    text = "# A title\r\n\r\ntime: 24:00:00\r\naccount: 007\r\npartition: no\r\nsustained_tflops: 5e1\r\n"
    (tmp_path / "site.yaml").write_bytes(text.encode(encoding))
    site = read_site(str(tmp_path / "site.yaml"), parse_overrides(["--stages.train.gpus", "4"]))["train"]
    assert (site.time, site.account, site.partition, site.sustained_tflops, site.gpus) == (
        "24:00:00",
        "007",
        "no",
        50,
        4,
    )


def test_a_repeated_setting_is_refused(speech, tmp_path):
    arguments = tiny(speech, tmp_path / "run")
    arguments[1].write_text(arguments[1].read_text() + "trainer: {max_steps: 9}\n")
    assert "trainer is set twice" in refusal(*arguments)


def test_help_and_corpus_commands_load_no_torch(finished):
    code = "import sys; from hubert_lightning.cli import main; main(); assert 'torch' not in sys.modules"
    for arguments, word in (
        (["--help"], "transcribe"),
        (["info", finished[0] / "corpus/train"], "seconds"),
        (["status", finished[0]], "done"),
    ):
        assert (
            word
            in subprocess.run(
                [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True
            ).stdout
        )
