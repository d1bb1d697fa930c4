"""Models that transformers cannot express, as safetensors and JSON in a folder or on the Hub."""

import base64
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from card_helpers import all_bytes, run_card
from extending_helpers import ONLINE
from inference_helpers import ctc_arguments, save_recognizer, spoken
from interop_helpers import AUDIO, fairseq_settings, fairseq_tensors, save_fairseq, torchaudio_model
from loopback_hub import NAME, serving
from probe_helpers import write_speech
from support import TINY, TINY_LIPS, fit_arguments, hubert, refusal, write_corpus

import hubert_lightning
from hubert_lightning.errors import UserError
from hubert_lightning.models.clip import Clip
from hubert_lightning.prepare.prepare import prepare
from hubert_lightning.system.files import fingerprint, read_json, write_json
from hubert_lightning.units.codebook import Codebook, read_header

MOUTHS = torch.randint(256, (9, 96, 96), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
DECODER = {"layers": 1, "width": 16, "heads": 2, "ffn_width": 16}
ONE_STEP = {"trainer": {"max_steps": 1, "val_check_interval": 1}}
LAYER = """
from pathlib import Path
from hubert_lightning.models.layers.transformer import TransformerLayer
Path("imported").touch()
class Mine(TransformerLayer):
    def __init__(self, config, table: str = "none"):
        super().__init__(config)
"""


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    rng, texts = np.random.default_rng(0), ["да ад 中文", "中文 文д да"]
    return write_corpus(tmp_path_factory.mktemp("spoken") / "corpus", [[spoken(text, rng) for text in texts]], texts)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A recogniser with a filterbank, and its export."""
    folder = tmp_path_factory.mktemp("native")
    model = save_recognizer(folder / "model.ckpt", TINY | {"frontend": "filterbank"})
    hubert("export", model, folder / "export")
    return model, folder / "export"


def assert_same_output(original, export, *arguments):
    """Of a command in which MODEL stands for each."""
    first, second = (
        hubert(*(model if word == "MODEL" else word for word in arguments), "--json").out
        for model in (original, export)
    )
    assert first == second != "", arguments


def assert_same_features(original, export, **inputs):
    first, second = (hubert_lightning.load(each).features([AUDIO], [1, 2], **inputs)[0] for each in (original, export))
    assert torch.equal(first, second)


@pytest.mark.parametrize(
    "settings",
    [
        {"mixing": "convolution", "frontend": "filterbank"},
        {"frontend": "mfcc", "frontend_width": 26},
        {"position_layers": 2, "position_kernel": 5},
        {"mixing": "wavlm", "projection_norm": False},
        TINY_LIPS,
        TINY_LIPS | {"frontend": "video"},
    ],
)
def test_each_shape_gives_the_same_features_and_its_card_runs(tmp_path, settings):
    model = save_recognizer(tmp_path / "model.ckpt", TINY | settings)
    assert hubert("export", model, tmp_path / "out", "--json").json["format"] == "native"
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"README.md", "config.json", "model.safetensors"}
    assert_same_features(model, tmp_path / "out", videos=[MOUTHS] if "resnet_width" in settings else None)
    assert run_card(tmp_path / "out")["features"].shape[1] == TINY["width"]


def test_commands_give_the_same_from_a_folder_and_from_the_hub(exported, corpus, tmp_path, monkeypatch):
    model, folder = exported
    monkeypatch.chdir(tmp_path)
    hubert("cluster", corpus, "original.safetensors", "--features", model, "--layer=1", "--clusters=4")
    with serving(folder, tmp_path / "cache") as hub:
        for number, export in enumerate((folder, NAME)):
            assert_same_features(model, export)
            for command in ("transcribe", "score"):
                assert_same_output(model, export, command, "MODEL", corpus)
            assert_same_output(model, export, "info", "MODEL")
            hubert("cluster", corpus, f"{number}.safetensors", "--features", export, "--layer=1", "--clusters=4")
            assert read_header(Path(f"{number}.safetensors")) == read_header(Path("original.safetensors"))
        assert set(hub.asked) == {"config.json", "model.safetensors"}
        hub.asked.clear()
        assert "has no codebook.safetensors" in refusal("units", NAME, corpus)
        assert "already a hubert-lightning model" in refusal("import", NAME, "again.ckpt")
        for mistyped in (f"./{NAME}", f"{NAME}.safetensors", f"cache/{NAME[-4:]}"):
            assert "does not exist" in refusal("info", mistyped)
        assert set(hub.asked) == {"codebook.safetensors"}


def test_a_decoder_is_kept_and_is_tested_from_the_hub(corpus, tmp_path, monkeypatch):
    model = {"decoder": DECODER, "ctc_weight": 0.3, "search": {"beam": 2}}
    hubert(*ctc_arguments(corpus, tmp_path / "fit", {"task": "decoder", "model": model | {"encoder": TINY}}, ONE_STEP))
    assert "has an attention decoder" in refusal("export", tmp_path / "fit", tmp_path / "out", "--format=transformers")
    hubert("export", tmp_path / "fit", tmp_path / "out", "--name", NAME)
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "out", tmp_path / "cache"):
        assert_same_output("fit", NAME, "transcribe", "MODEL", corpus)
        assert_same_output("fit", NAME, "test", "--ckpt_path", "MODEL", f"--data.test={corpus}")
        assert type(hubert_lightning.Recognition.load_from_checkpoint(NAME)) is hubert_lightning.SequenceToSequence
    pieces = base64.b64decode(read_json(tmp_path / "out/config.json")["model"]["decoder"]["pieces"]["model"])
    for private in (str(tmp_path.parent), "да ад 中文"):
        assert private.encode() not in all_bytes(tmp_path / "out") + pieces


def test_online_clustering_keeps_its_teacher_and_codebooks(tones, tmp_path):
    data, fit, out = {"train": tones["train"]}, tmp_path / "fit", tmp_path / "out"
    settings = {"task": "online", "model": ONLINE | {"teacher": {"decay": 0.5}}, "trainer": {"max_steps": 3}}
    hubert(*fit_arguments(data, fit, settings))
    own = tmp_path / "own.safetensors"
    hubert("export-codebook", fit, own, "--layer=2")
    hubert("export", fit, out, "--format=native", "--codebook", own)
    hubert("export-codebook", out, tmp_path / "again.safetensors", "--layer=2")
    assert read_header(tmp_path / "again.safetensors") == read_header(own)
    assert list(safetensors.torch.load_file(out / "codebook.safetensors")) == ["centroids"]
    assert_same_output(fit, out, "validate", "--ckpt_path", "MODEL", f"--data.valid={tones['valid']}")
    # transformers' form has no teacher, so there the codebook brings its own.
    hubert("export", fit, tmp_path / "theirs", "--codebook", own)
    for export in (out, tmp_path / "theirs"):
        assert_same_output(own, export, "units", "MODEL", tones["valid"])


def test_an_autoencoder_gives_the_same_units_and_error(tones, tmp_path):
    fit, out, book = tmp_path / "fit", tmp_path / "out", tmp_path / "book.safetensors"
    config = {
        "task": "autoencoder",
        "model": {"encoder": {"input_context": 1, "width": 8, "bottleneck": 4}, "pretraining": {"epochs": 0}},
        "data": {"train": tones["train"], "valid": tones["valid"], "epoch_steps": 2, "pool_seconds": 2},
        "trainer": {"default_root_dir": str(fit), "max_steps": 2, "precision": "32-true"},
    }
    hubert("fit", f"--config={json.dumps(config)}", "--data.batch_seconds=0.4", "--data.pack_seconds=0.4")
    hubert("cluster", tones["valid"], book, "--features", fit, "--clusters=4")
    hubert("export", fit, out, "--codebook", book)
    assert_same_output(book, out, "units", "MODEL", tones["valid"])
    assert_same_output(fit, out, "info", "MODEL")
    assert_same_output(fit, out, "validate", "--ckpt_path", "MODEL", f"--data.valid={tones['valid']}")
    shutil.copytree(tones["train"], out / "corpus")
    assert run_card(out)["features"].shape == (49, 4)
    (features,) = hubert_lightning.load(out).features([AUDIO])
    assert torch.equal(features, hubert_lightning.load(fit).features([AUDIO])[0])
    (clustered,) = Codebook.load(book).features.extractor(torch.device("cpu"), "fp32")([Clip(AUDIO)])
    torch.testing.assert_close(features, clustered.values)
    assert read_header(out / "units.safetensors")["settings"]["features"] == read_header(book)["settings"]["features"]


def test_another_tools_model_can_take_this_form(tmp_path):
    head = torch.nn.Linear(32, 8).state_dict(prefix="final_proj.") | {"label_embs_concat": torch.randn(7, 8)}
    tensors = fairseq_tensors(torchaudio_model(large=True), large=True) | head
    model = save_fairseq(tmp_path / "theirs.pt", model=tensors, cfg=fairseq_settings(large=True))
    assert "variance" not in hubert("export", model, tmp_path / "out", "--format=native").err
    assert_same_features(model, tmp_path / "out")
    assert hubert_lightning.MaskedPrediction.load_from_checkpoint(tmp_path / "out").targets[0]["units"] == 3
    card = (tmp_path / "out/README.md").read_text()
    assert "did not record how" in card and "No scores were known" in card and "theirs" not in card


def test_a_probe_gives_only_its_encoder_and_no_speaker(exported, tmp_path):
    corpus = prepare(write_speech(tmp_path, "train", 2, 0), tmp_path / "corpus", workers=1).location
    data = {"train": corpus, "batch_seconds": 2, "pack_seconds": 2}
    config = {"task": "speaker-probe", "model": {"init_from": str(exported[1])}, "data": data}
    hubert(
        "fit", f"--config={json.dumps(config)}", "--trainer.max_steps=1", "--trainer.default_root_dir", tmp_path / "fit"
    )
    assert b"bob" in (tmp_path / "fit/model.ckpt").read_bytes()
    assert "are left out" in hubert("export", tmp_path / "fit", tmp_path / "out").err
    assert_same_features(exported[0], tmp_path / "out")
    texts = (tmp_path / "out/config.json").read_text() + (tmp_path / "out/README.md").read_text()
    assert "bob" not in texts and "probe" not in texts.lower()
    assert all(".encoder." in name for name in safetensors.torch.load_file(tmp_path / "out/model.safetensors"))
    assert "without the task" in refusal("test", "--ckpt_path", tmp_path / "out", f"--data.test={corpus}")


def test_a_users_layer_is_imported_only_when_allowed_and_its_paths_stay_private(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_layer.py").write_text(LAYER)
    __import__("my_layer")
    try:
        save_recognizer("model.ckpt", TINY | {"mixing": "my_layer.Mine"})
        with_path = {"class_path": "my_layer.Mine", "init_args": {"table": str(tmp_path / "table.npy")}}
        save_recognizer("private.ckpt", TINY | {"mixing": with_path})
        assert "would reveal that location" in refusal("export", "private.ckpt", "out")
        hubert("export", "model.ckpt", "out")
        del sys.modules["my_layer"]
        Path("imported").unlink()
        assert "`--import my_layer`" in refusal("info", "out")
        with pytest.raises(UserError, match="import my_layer first"):
            hubert_lightning.load("out")
        assert not Path("imported").exists()
        assert_same_output("model.ckpt", "out", "info", "MODEL", "--import=my_layer.py")
        del sys.modules["my_layer"]
        assert "features" in run_card(tmp_path / "out")
    finally:
        sys.modules.pop("my_layer", None)


def test_the_options_of_a_users_data_module_stay_private(tones, tmp_path):
    class Mine(hubert_lightning.UnitData):
        def __init__(self, speakers: str, **kwargs):
            super().__init__(**kwargs)

    data = Mine("/secret/speakers.txt", **tones, batch_seconds=2, pack_seconds=2, min_seconds=0, mask_span=3)
    task = hubert_lightning.MaskedPrediction(encoder=hubert_lightning.EncoderConfig(**TINY))
    hubert_lightning.Trainer(default_root_dir=tmp_path / "fit", max_steps=1, limit_val_batches=0).fit(task, data)
    assert b"secret" in (tmp_path / "fit/model.ckpt").read_bytes()
    hubert("export", tmp_path / "fit", tmp_path / "out", "--format=native")
    assert b"secret" not in all_bytes(tmp_path / "out")
    assert read_json(tmp_path / "out/config.json")["model"]["batches"]["mask_span"] == 3


def rewritten(change, signed=False):
    def damage(folder):
        config = read_json(folder / "config.json")
        change(config)
        if signed:
            del config["fingerprint"]
            config["fingerprint"] = fingerprint(config)
        write_json(folder / "config.json", config)

    return damage


def with_bytes(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            with_bytes("model.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
            "does not match the checksum",
        ),
        (with_bytes("model.safetensors", lambda data: data[:100]), "git lfs pull"),
        (lambda folder: (folder / "model.safetensors").unlink(), "lacks model.safetensors"),
        (with_bytes("config.json", lambda data: data[:200]), "not valid JSON"),
        (with_bytes("config.json", lambda data: b"[]"), "should hold a JSON object"),
        (rewritten(lambda config: config["model"]["encoder"].update(heads=4)), "does not match its fingerprint"),
        (rewritten(lambda config: config.pop("version")), "does not match its fingerprint"),
        (rewritten(lambda config: config.update(version=2)), "export format 2, newer than 1: upgrade"),
        (rewritten(lambda config: config["model"].update(version=2), signed=True), "model format 2, newer than 1"),
    ],
)
def test_a_damaged_or_later_export_is_refused(exported, tmp_path, damage, cause):
    damage(shutil.copytree(exported[1], tmp_path / "copy"))
    assert cause in refusal("info", tmp_path / "copy")
    assert cause in refusal("test", "--ckpt_path", tmp_path / "copy")


def test_a_part_of_an_export_is_refused_and_a_failed_download_is_named(exported, corpus, tmp_path):
    assert "Give its folder" in refusal("transcribe", exported[1] / "model.safetensors", corpus)
    with serving(exported[1], tmp_path / "cache") as hub:
        hub.faults["model.safetensors"] = (503, "")
        assert f"model.safetensors of {NAME} could not be fetched" in refusal("info", NAME)


@pytest.mark.parametrize("form", ["native", "transformers"])
def test_a_codebook_shares_the_models_encoder_and_needs_it(corpus, tmp_path, form):
    model, book, out = save_recognizer(tmp_path / "model.ckpt"), tmp_path / "book.safetensors", tmp_path / "out"
    hubert("cluster", corpus, book, "--features", model, "--layer=1", "--clusters=4", "--standardize")
    hubert("export", model, out, "--format", form, "--codebook", book)
    assert list(safetensors.torch.load_file(out / "codebook.safetensors")) == ["centroids"]
    with serving(out, tmp_path / "cache"):
        for given in (out, out / "codebook.safetensors", NAME):
            assert_same_output(book, given, "units", "MODEL", corpus)

    (tmp_path / "alone").mkdir()
    alone = shutil.copy(out / "codebook.safetensors", tmp_path / "alone")
    assert "Keep the exported folder together" in refusal("units", alone, corpus)
    Codebook.load(out).save(Path(alone))
    assert_same_output(book, alone, "units", "MODEL", corpus)
    assert [read_header(Path(each))["version"] for each in (alone, out)] == [1, 2]
    assert read_header(out)["fingerprint"] == read_header(book)["fingerprint"]
