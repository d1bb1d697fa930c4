import json
import shutil
from pathlib import Path

import pytest
import soundfile
import torch
import yaml
from support import TINY_RECIPE, hubert, refusal, tone_corpus

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.models.clip import Clip
from hubert_lightning.units.features import open_features

RECIPE = TINY_RECIPE | {
    "data": TINY_RECIPE["data"] | {"min_seconds": 0},
    "autoencoder": {
        "model": {"encoder": {"width": 32, "bottleneck": 12}, "pretraining": {"bernoulli_rate": 0.2}},
        "data": {"epoch_steps": 10, "batch_seconds": 0.64, "pack_seconds": 0.64, "pool_seconds": 3},
        "trainer": {"max_steps": 40},
    },
    "rounds": {"round1": {"targets": {"features": "autoencoder", "lattice": "2x4", "context": 1, "iterations": 5}}},
    "scored": {"sweep": {"features": "gammatone", "lattice": ["2x3"], "context": [0, 2], "iterations": 5}},
}


@pytest.fixture(scope="module")
def finished(tones, tmp_path_factory):
    """The autoencoder hears two other corpora, and its Kohonen units are a HuBERT round's targets."""
    folder = tmp_path_factory.mktemp("kohonen")
    others = [tone_corpus(folder / name, [12], seed)[0] for seed, name in enumerate("abc", 5)]
    labels = LabelSet(tones["valid_labels"])
    lines = [
        f"{each.id} 1 {frame / 50} 0.02 tone{unit}\n"
        for each in labels.read(range(len(labels)))
        for frame, unit in enumerate(each.units)
    ]
    (folder / "phones.ctm").write_text("".join(lines))
    (folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    arguments = ["run", folder / "recipe.yaml", "--train", tones["train"], "--valid", tones["valid"], "--json"]
    arguments += ["--phones", folder / "phones.ctm", "--out", folder / "run"]
    arguments += [f"--autoencoder.train={json.dumps(others[:2])}", f"--autoencoder.valid={others[2]}"]
    return folder / "run", arguments, hubert(*arguments).json


def test_every_set_of_units_is_scored_and_its_lattice_drawn(finished):
    folder, _, rows = finished
    assert [(row["units"], row["lattice"], row["clusters"], row["context"]) for row in rows] == [
        ("round1", "2x4", 8, 1),
        ("sweep-2x3-context0", "2x3", 6, None),
        ("sweep-2x3-context2", "2x3", 6, 2),
    ]
    assert all(row["frame_accuracy"] > row["commonest_phone_accuracy"] + 0.2 for row in rows)
    report = (folder / "report.html").read_text()
    lattices = report.partition("Kohonen lattices")[2].partition("</section>")[0]
    assert lattices.count("<svg") == 3 and ">tone1<" in lattices and "Boltzmann machine" in report


def test_the_autoencoder_hears_only_its_own_corpora(finished, tones):
    folder, arguments, _ = finished
    heard = torch.load(folder / "autoencoder/model.ckpt", weights_only=True)["hubert"]["settings"]["data"]
    others = [Corpus(folder.parent / name / "corpus").fingerprint for name in "abc"]
    assert (heard["train"], heard["valid"]) == (others[:2], others[2:])
    codebook = hubert("info", folder / "round1/units/codebook.safetensors", "--json").json
    assert codebook["settings"]["corpus"] == [Corpus(tones["train"]).fingerprint] and codebook["topographic_error"] < 1
    assert "autoencoder.train of" in refusal(*arguments, f"--autoencoder.valid={tones['valid']}")


def test_the_codebook_alone_gives_a_file_its_stored_labels(finished, tones, tmp_path):
    units = finished[0] / "round1/units"
    soundfile.write(tmp_path / "a.wav", next(Corpus(tones["valid"]).read(range(1))).audio, 16_000, "FLOAT")
    found = hubert("units", shutil.copy(units / "codebook.safetensors", tmp_path), tmp_path / "a.wav", "--json").json
    assert found["units"] == next(LabelSet(units / "labels/valid").read(range(1))).units.tolist()


@pytest.mark.parametrize(
    ("name", "layer", "reach"), [("mfcc", None, 2), ("gammatone", None, 2), ("autoencoder", None, 2), ("round1", 1, 1)]
)
def test_context_reaches_20_ms_each_way_whatever_the_features(finished, tones, name, layer, reach):
    name = str(finished[0] / name) if name in ("autoencoder", "round1") else name
    clip = Clip.of(next(Corpus(tones["valid"]).read(range(1))).audio, None)
    plain, joined = (
        next(open_features(name, layer, False, context).extractor(torch.device("cpu"), "fp32")([clip])).values
        for context in (0, 2)
    )
    joined = joined.view(len(plain), 2 * reach + 1, -1)
    torch.testing.assert_close([joined[1:, 0], joined[:, reach], joined[:-1, -1]], [plain[:-1], plain, plain[1:]])


def test_a_model_goes_with_a_lattice_and_an_autoencoder_with_k_means(finished, tones, tmp_path):
    for number, options in enumerate([["round1", "--layer=1", "--lattice=2x2"], ["autoencoder", "--clusters=4"]]):
        cluster = ["cluster", tones["valid"], tmp_path / str(number), "--features", finished[0] / options[0]]
        fit = hubert(*cluster, *options[1:], "--json").json
        assert fit["clusters"] == 4 and ("topographic_error" in fit) == (number == 0)
    assert "lattice=None (now 2x2)" in refusal(*cluster, "--lattice=2x2")
    assert "have no layers" in refusal(*cluster, "--layer=1")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["--scored.x.lattice=10by10"], "10x10"),
        (["--scored.x.lattice=3x3", "--scored.x.clusters=100"], "has 9 units, not 100"),
        (["--scored.x.radius=1"], "needs a lattice"),
        (["--scored.x.context=-1"], "from 0 to 100"),
        (["--scored.x.features=round1", "--scored.x.layer=1", "--scored.x.context=1"], "a multiple of 2"),
        (["--scored.x.features=autoencoder", "--scored.x.layer=1"], "need no `layer`"),
        (["--rounds.round1.model.init_from=autoencoder"], "an autoencoder"),
    ],
)
def test_mistakes_are_refused_before_any_work(finished, overrides, words):
    assert words in refusal(*finished[1], "--dry-run", *overrides)


def test_the_papers_recipe_takes_a_gpu_for_each_pack_on_slurm(tones, tmp_path):
    arguments = ["run", "kohonen", "--train", tones["train"], "--valid", tones["valid"], "--slurm=example", "--dry-run"]
    for gpus in (1, 4):
        scripts = hubert(*arguments, "--out", tmp_path / str(gpus), f"--data.pack_seconds={5.12 / gpus}", "--json").json
        script = Path(*(path for path in scripts["scripts"].values() if "autoencoder.train" in path)).read_text()
        assert f"--gres=gpu:{gpus}\n" in script and f"--devices {gpus} --nodes 1" in script
    assert sum(".cluster" in name for name in scripts["scripts"]) == 9


def test_a_released_run_is_not_taken_for_one_with_a_lattice(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/format-1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    arguments = ["run", "recipe.yaml", "--train", "train.tsv", "--valid", "valid.tsv", "--out", "run", "--dry-run"]
    clusters = hubert("info", "run/round1/units/codebook.safetensors", "--json").json["clusters"]
    assert "lattice=None" in refusal(*arguments, f"--rounds.round1.targets.lattice=1x{clusters}")
