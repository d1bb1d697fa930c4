"""What only a card can show. Run them with `make test-gpu`."""

import copy
import math

import numpy as np
import pytest
import torch
from extending_helpers import OTHER_METHODS, fit_method
from spies import notes
from support import NO_DROPOUT, fit_arguments, hubert, hubert_process, spy, tone_corpus

from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.data.masks import span_mask
from hubert_lightning.doctor import device_checks
from hubert_lightning.frames import count_frames
from hubert_lightning.kernels import checks, graphs, switch
from hubert_lightning.kernels.frames import Frames, Room
from hubert_lightning.kernels.precision import autocast
from hubert_lightning.kernels.runner import LayerRunner
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.decoder import Decoder, DecoderConfig
from hubert_lightning.models.decoder_search import SearchConfig, search
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.predictor import ObjectiveConfig, Predictor
from hubert_lightning.training.logged import read_metrics
from hubert_lightning.units.cluster import held_out_quality
from hubert_lightning.units.kmeans import KMeans

pytestmark = pytest.mark.gpu

GPU, CPU = torch.device("cuda:0"), torch.device("cpu")
LAYOUTS = {"base": {}, "large": {"norm_first": True, "conv_norm": "layer", "standardize_audio": True}}
SMALL = {"frontend_width": 64, "width": 128, "heads": 2, "layers": 3, "ffn_width": 256, "position_kernel": 16}
DEFAULTS = {"model": {"encoder": SMALL}, "trainer": {"precision": "bf16-mixed", "devices": 1}}


@pytest.fixture(autouse=True)
def no_fast_path_gives_way():
    torch.manual_seed(0)
    torch.compiler.reset()
    before = dict(checks.faults)
    yield
    assert not {name: fault for name, fault in checks.faults.items() if fault and fault != before.get(name)}


def test_every_kernel_passes_its_check():
    assert "Triton attention" in device_checks.check_kernels(GPU)
    assert "within" in device_checks.check_features(GPU)


@pytest.mark.parametrize("model", device_checks.MODELS)
def test_the_doctors_steps(model):
    assert "with replayed layers" in device_checks.check_step(GPU, model)


def batches_for(model):
    rng = np.random.default_rng(0)
    for lengths, parts in (([15, 9, 3.3, 14], [2, 2]), ([4, 5], [2]), ([15.5, 15, 12, 13, 11, 14], [1, 2, 3])):
        waveforms = [torch.from_numpy(rng.normal(0, 0.1, int(16_000 * each)).astype("f4")) for each in lengths]
        mask = np.concatenate([span_mask(count_frames(len(each)), 0.8, 10, rng) for each in waveforms])
        pack = Pack.of(waveforms, mask, tables=model.encoder.input_spec.tables, parts=parts)
        yield pack.to(GPU), torch.from_numpy(rng.integers(100, size=(1, len(mask)))).to(GPU)


def gradient(model, precision="bf16", seed=0):
    model.zero_grad()
    for number, batch in enumerate(batches_for(model)):
        torch.manual_seed(seed + number)
        with autocast(GPU, precision):
            loss = model(*batch)["loss"]
        loss.backward()
    return [torch.cat([each.grad.flatten() for each in model.parameters()])]


def replayed(**settings):
    model = Predictor(Encoder(EncoderConfig(layers=4, **settings)), ObjectiveConfig(), [100]).to(GPU)
    model.encoder.runner = LayerRunner(compile=True, room=Room(4375, 8, 781))
    return model


@pytest.mark.parametrize("layout", LAYOUTS)
def test_accumulated_gradients_are_near_float32_also_after_the_weights_change(layout):
    model = replayed(**LAYOUTS[layout], **NO_DROPOUT | {"layer_drop": 0.3})
    for _ in range(2):
        plain = copy.deepcopy(model)
        plain.encoder.runner = LayerRunner()
        with switch.reference_kernels():
            expected = gradient(plain, "fp32")
        assert checks.distance(gradient(model), expected) < 0.02 and model.encoder.runner.replayed
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.005)


def test_replayed_dropout_follows_the_seed():
    model = replayed(layer_drop=0)
    first, again, other = (gradient(model, seed=seed) for seed in (0, 0, 7))
    assert checks.distance(again, first) < 0.01 < 0.05 < checks.distance(other, first)


def test_features_are_the_cpus_whatever_their_neighbours():
    encoder, short = Encoder(EncoderConfig(layers=2)).eval(), 0.1 * torch.randn(30_000)
    expected = encoder.features([short])
    found = encoder.to(GPU).features([100 * torch.randn(90_000), short, torch.full((9000,), torch.nan)])[1]
    assert checks.distance([found.cpu()], expected) < 1e-4


@pytest.mark.parametrize("strategy", ["auto", "ddp"])
def test_fit_replays_never_waits_and_follows_the_plain_path(tones, tmp_path, strategy):
    steps = {"trainer": {"max_steps": 30, "log_every_n_steps": 30, "strategy": strategy}}
    if strategy == "ddp":  # two passes, so that graphs meet DDP's accumulation
        steps["data"] = {"packs_at_once": 2}
    watched = {"trainer": {"callbacks": [spy("NotePasses"), spy("ForbidWaits")]}}
    hubert_process(*fit_arguments(tones, tmp_path / "fast", DEFAULTS, steps, watched), timeout=500)
    seen = notes(tmp_path / "fast")
    assert all(seen["replayed"]) and set(seen["packs"]) == {2 if strategy == "ddp" else 4} and not seen["faults"]
    hubert_process(*fit_arguments(tones, tmp_path / "plain", DEFAULTS, steps), env={"HUBERT_KERNELS": "reference"})
    fast, plain = (read_metrics(tmp_path / name)[0]["train/loss"] for name in ("fast", "plain"))
    assert fast == pytest.approx(plain, rel=0.03)


def test_fewer_packs_are_taken_where_memory_is_short(tmp_path):
    train, labels = tone_corpus(tmp_path, [300])
    data = [f"--data.train={train}", f"--data.train_labels={labels}", "--data.min_seconds=0"]
    trainer = ["--trainer.max_steps=2", "--trainer.devices=1", "--trainer.callbacks+=spies.NotePasses"]
    total = torch.cuda.mem_get_info(GPU)[1]
    torch.cuda.set_per_process_memory_fraction(min(1.0, 0.1 + 12e9 / total), GPU)
    try:
        hubert("fit", "--config=base", *data, *trainer, f"--trainer.default_root_dir={tmp_path / 'fit'}")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, GPU)
    assert 1 < max(notes(tmp_path / "fit")["packs"]) < 8
    assert math.isfinite(read_metrics(tmp_path / "fit")[-1]["train/loss"])


@pytest.mark.parametrize("place", [GPU, CPU], ids=["points on the GPU", "points on the host"])
def test_k_means_on_the_gpu_is_as_good_as_on_the_cpu(place):
    points = torch.randn(50_000, 64) + torch.randn(100, 64).repeat(500, 1)
    found, expected = KMeans(100).fit(points.to(place), GPU), KMeans(100).fit(points, CPU)
    where = KMeans(100).fitted_on(GPU)
    errors = [held_out_quality(points, each)["held_out_error"] for each in (found, expected)]
    assert where == "cuda" and errors[0] == pytest.approx(errors[1], rel=0.005)


@pytest.mark.parametrize("method", OTHER_METHODS)
def test_the_other_methods_train_without_waiting(tones, tmp_path, method):
    trainer = {"max_steps": 8, "log_every_n_steps": 100, "devices": 1, "callbacks": [spy("ForbidWaits")]}
    assert "Going on without" not in fit_method(method, tones, tmp_path, trainer).err
    assert np.isfinite(read_metrics(tmp_path)[-1]["valid/loss"])


@pytest.mark.parametrize("width", [128, 384], ids=["Triton's attention", "flash attention"])
def test_the_decoder_trains_and_searches_as_on_the_cpu(width):
    decoder = Decoder(DecoderConfig(2, width, 2, 256, 0, 0, 0), 64, 30)
    encoded, ctc, previous = torch.randn(240, 64), torch.randn(240, 30).log_softmax(1), torch.randint(30, (50,))
    gradients, texts = [], []
    for device, precision in ((CPU, "fp32"), (GPU, "bf16")):
        frames, rows = (Frames.of_lengths(each).to(device) for each in ([150, 3, 87], [30, 1, 19]))
        decoder, encoded, ctc, previous = (each.to(device) for each in (decoder, encoded, ctc, previous))
        config = SearchConfig(5, length_limit=0.1, ctc_weight=0.3)
        texts.append([each.pieces for each in search(decoder, encoded, frames, config, ctc)])
        with autocast(device, precision):
            logits = decoder(previous, rows, encoded, frames)
            assert all(math.isfinite(each.score) for each in search(decoder, encoded, frames, config, ctc))
        found = checks.with_gradients(logits, [each for each in decoder.parameters() if each.ndim > 1])
        gradients.append([each.cpu() for each in found])
    # In bf16 some ReLUs change sides, so that a CPU too is a tenth away. A wrong kernel would be near 1.
    assert texts[0] == texts[1] and checks.distance(gradients[1], gradients[0]) < 0.25


def test_labels_are_the_cpus(tones, tmp_path):
    hubert("cluster", tones["train"], tmp_path / "codebook", "--clusters=8", "--standardize")
    found = []
    for device in ("cuda:0", "cpu"):
        hubert("label", tones["valid"], tmp_path / "codebook", tmp_path / device, f"--device={device}")
        found.append(np.concatenate([each.units for each in LabelSet(tmp_path / device).read(range(11))]))
    assert np.mean(found[0] == found[1]) > 0.99


def test_training_goes_on_after_a_recording_fails(monkeypatch):
    """It comes last, since it may leave CUDA unusable."""
    record = graphs.Recorder.record
    monkeypatch.setattr(graphs.Recorder, "record", lambda self, work: record(self, lambda: work().sum().item()))
    assert gradient(replayed())[0].isfinite().all() and checks.faults.pop(("CUDA graphs", GPU))
