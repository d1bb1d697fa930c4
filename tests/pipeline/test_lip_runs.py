"""All three systems in one tiny recipe, on videos whose letters can be both seen and heard."""

import json

import numpy as np
import pytest
import torch
import yaml
from support import (
    NO_DROPOUT,
    TINY,
    TINY_LIPS,
    assert_same_weights,
    fit_arguments,
    hubert,
    hubert_process,
    read_audio,
    refusal,
)
from video_helpers import write_video

import hubert_lightning
from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.media.audio import encode_flac
from hubert_lightning.media.video import stream_mouths
from hubert_lightning.runs.stages import Run
from hubert_lightning.settings.reading import find_settings, read_settings

DATA = {"batch_seconds": 4, "pack_seconds": 4}
RECIPE = {
    "model": {"encoder": TINY_LIPS},
    "data": DATA | {"min_seconds": 0, "mask_span": 2},
    "trainer": {"max_steps": 2, "precision": "32-true"},
    "rounds": {
        "visual": {"targets": {"features": "hog", "clusters": 4}, "model": {"encoder": {"frontend": "video"}}},
        "audio": {"size": "small", "targets": "visual", "model": {"encoder": TINY | {"frontend": "filterbank"}}},
        "both": {
            "targets": {"features": "audio", "layer": 1, "clusters": 5},
            "data": {"masking": "inputs", "noise": {"probability": 0.5}},
        },
    },
    "scored": {"final": {"features": "both", "layer": 2, "clusters": 6, "precision": "fp32"}},
    "finetune": {
        "preset": "lips-small",
        "model": {"learning_rate": 1e-2},
        "data": DATA | {"mask_probability": 0, "both_probability": 0.2, "audio_probability": 0.3},
        "trainer": {"max_steps": 120},
    },
}


@pytest.fixture(scope="module")
def finished(talking, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lips")
    (folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE, sort_keys=False))
    sources = ["--train", talking / "train.tsv", "--valid", talking / "valid.tsv", "--phones", talking / "phones.ctm"]
    rows = hubert(
        "run", folder / "recipe.yaml", *sources, "--out", folder / "run", "--prepare.workers=1", "--json"
    ).json
    return folder / "run", rows


@pytest.fixture(scope="module")
def example(talking, tmp_path_factory):
    """A validation video, a silent copy, its audio alone, and what is said."""
    name, text = (talking / "valid.tsv").read_text().splitlines()[1].split("\t")
    folder = tmp_path_factory.mktemp("example")
    silent = write_video(folder / "silent.mp4", np.concatenate(list(stream_mouths(talking / name))), audio=None)
    (folder / "audio.flac").write_bytes(encode_flac(read_audio(talking / name)))
    return talking / name, silent, folder / "audio.flac", text


def test_the_run_scores_units_at_both_rates_and_learns_to_recognise(finished):
    folder, rows = finished
    assert [row["units"] for row in rows] == ["visual", "both", "final", "finetune"]
    assert [LabelSet(folder / name / "units/labels/valid").frame_rate for name in ("visual", "both")] == [25, 50]
    assert rows[0]["pnmi"] > 0.9 and rows[-1]["wer"] == 0
    assert "left out" not in (folder / "report.html").read_text().replace("Hours left out", "")
    assert not (folder / "audio/units").exists()


@pytest.mark.parametrize("streams", ["lips", "audio", "both", None])
def test_it_transcribes_from_either_stream(finished, example, streams):
    video, silent, audio, text = example
    files = {"lips": [video, silent], "audio": [video, audio], "both": [video], None: [video, silent, audio]}[streams]
    options = ["--streams", streams] if streams else []
    lines = list(map(json.loads, hubert("transcribe", finished[0], *files, *options, "--json").out.splitlines()))
    assert [line["text"] for line in lines] == [text] * len(files)
    assert 0.3 < lines[0]["words"][-1]["end"] <= 0.96


def test_noise_in_testing_reaches_the_audio_and_not_the_lips(finished):
    def scores(streams, *options):
        arguments = ["--ckpt_path", finished[0], "--data.test", finished[0] / "corpus/valid", *options]
        folder = finished[0].parent / f"{streams}{len(options)}"
        hubert("test", *arguments, "--model.streams", streams, "--trainer.default_root_dir", folder)
        return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])

    noise = ["--data.noise.in_evaluation=true", "--data.noise.snr_db=-20"]
    assert scores("audio", *noise)["test/wer"] > scores("audio")["test/wer"] + 0.3
    assert scores("lips", *noise)["test/wer"] == 0


def test_units_of_a_file_are_nearly_its_stored_labels(finished, example):
    """The corpus holds the pictures as JPEG."""
    for name in ("visual", "final"):
        labels = LabelSet(finished[0] / name / "units/labels/valid")
        (stored,) = (each.units for each in labels.read(range(4)) if each.id == example[0].stem)
        found = hubert("units", finished[0] / name / "units/codebook.safetensors", example[0], "--json").json["units"]
        assert len(found) == 24 and np.mean(found == stored) > 0.9


def test_features_from_python_and_to_a_file_agree(finished, example, tmp_path):
    hubert("features", finished[0], example[1], "--layer", 2, "--out", tmp_path / "features.npz")
    mouths = torch.from_numpy(np.concatenate(list(stream_mouths(example[1]))))
    (expected,) = hubert_lightning.load(finished[0]).features(None, videos=[mouths])
    np.testing.assert_allclose(np.load(tmp_path / "features.npz")[str(example[1])], expected, atol=1e-5)


def test_a_missing_stream_is_named(finished, example, speech, tones, tmp_path):
    run, (_, silent, audio, _) = finished[0], example
    assert "no video" in refusal("transcribe", run, audio, "--streams=lips")
    assert "audio" in refusal("transcribe", run, silent, "--streams=audio")
    assert "no video" in refusal("units", run / "visual/units/codebook.safetensors", audio)
    assert "has no video" in refusal("cluster", tones["train"], tmp_path / "codebook", "--features=hog")
    assert "has no video" in refusal(*fit_arguments(tones, tmp_path / "fit", {"model": {"encoder": TINY_LIPS}}))
    sources = ["--train", speech / "train", "--valid", speech / "valid", "--out", tmp_path / "run"]
    assert "No video" in refusal("run", "av-small", *sources) and not (tmp_path / "run").exists()
    sources = ["--train", run / "corpus/train", "--valid", run / "corpus/valid", "--out", tmp_path / "asr"]
    assert "cannot use audio" in refusal("finetune", run / "visual", *sources, "--model.streams=audio")
    assert "front end" in refusal("export", run, tmp_path / "export", "--format=transformers")


@pytest.mark.parametrize(
    ("recipe", "options", "task", "steps"),
    [
        *((name, [], "decoder", 30_000) for name in ("visual", "cross-modal", "av-base")),
        ("av-large", ["--rounds.round5.targets.layer=1"], "decoder", 18_000),
        ("visual", ["--finetune.preset=auto"], "ctc", 30_000),
    ],
)
def test_the_paper_size_recipes_end_with_the_decoder(finished, tmp_path, recipe, options, task, steps):
    run = finished[0]
    sources = ["--train", run / "corpus/train", "--valid", run / "corpus/valid", "--out", tmp_path]
    teacher = ["--teacher", run / "both"] if recipe == "av-large" else []
    few = ["--data.min_seconds=0", *(f"--rounds.{name}.targets.clusters=4" for name in rounds_with_units(recipe))]
    hubert("run", recipe, *sources, *teacher, *few, *options, "--dry-run")
    stage = Run.open(tmp_path).stage("finetune")
    assert (stage.task, stage.settings["trainer"]["max_steps"]) == (task, steps)


def rounds_with_units(recipe):
    rounds = read_settings(find_settings(recipe, ["recipes"]))["rounds"]
    return [name for name, each in rounds.items() if isinstance(each["targets"], dict)]


def test_two_ranks_resume_exactly_with_packs_that_have_no_video(finished, tmp_path):
    run = finished[0]
    data = {"train": str(run / "corpus/train"), "train_labels": str(run / "both/units/labels/train")}
    settings = {
        "model": {"encoder": TINY_LIPS | NO_DROPOUT, "optimizer": "muon"},
        "data": {"batch_seconds": 4, "pack_seconds": 1, "masking": "inputs", "both_probability": 0.2},
        "trainer": {"devices": 2, "max_steps": 6, "checkpoints": {"every_steps": 3}},
    }
    hubert_process(*fit_arguments(data, tmp_path / "whole", settings))
    middle = tmp_path / "whole/checkpoints/step-0000003.ckpt"
    hubert_process(*fit_arguments(data, tmp_path / "parts", settings), "--ckpt_path", middle)
    assert_same_weights(tmp_path / "whole/model.ckpt", tmp_path / "parts/model.ckpt")
