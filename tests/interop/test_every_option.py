"""Each option of the commands that apply or convert a model takes effect, or is refused."""

import inspect
import pkgutil
import shutil

import joblib
import numpy as np
import pytest
import torch
from corpus_helpers import chirp, write_audio
from inference_helpers import ctc_arguments, save_recognizer
from interop_helpers import LETTERS, fairseq_settings, fairseq_tensors, save_fairseq, torchaudio_model
from praatio import textgrid
from sklearn.cluster import KMeans
from support import TINY_LIPS, hubert, refusal, write_corpus
from video_helpers import write_numbered

from hubert_lightning.cli import COMMANDS
from hubert_lightning.corpus.labels import LabelSet

GREEDY = "transcribe model.ckpt a.wav b.wav --precision=fp32"
SEARCH = f"{GREEDY} --lm=lm.arpa"
DECODER = "transcribe decoder a.wav --precision=fp32 --beam=8 --length-limit=0.2 --ctc-weight=0"
UNITS = "units layer.book a.wav --precision=fp32"
FEATURES = "features model.ckpt a.wav --out=out/x.npz --layer=1"
EVALUATE = "evaluate labels --phones=phones.ctm"
SWEEP = "sweep model.ckpt corpus --phones=phones.ctm --clusters=8 --precision=fp32"
PROBED = "sweep model.ckpt spelt"
ABX = "abx model.ckpt corpus --phones=mixed.ctm"
NGRAM = "ngram texts out/lm.arpa"
EXPORT = "export model.ckpt out/exported"
EXPORT_LABELS = "export-labels corpus labels out"
TORCHAUDIO = "import asr.pth out/x --heads=4 --norm-first=no --standardize-audio=no --dictionary=letters"
FAIRSEQ = "import pretrained.pt out/x"
KMEANS = "import km.bin out/x --features=model.ckpt --layer=1"
TRANSFORMERS = "import exported out/x"

# A command, and options that must each change what it prints, writes or computes.
TAKE_EFFECT = {
    GREEDY: "--lm=lm.arpa --batch-seconds=1 --precision=bf16 --json",
    SEARCH: "--lexicon=words --beam=1 --lm-weight=0 --word-score=20",
    DECODER: "--beam=1 --length-penalty=0 --length-limit=0.02 --ctc-weight=0.1 --whole-seconds=1",
    "transcribe lips.ckpt video.mp4": "--streams=audio --streams=lips",
    UNITS: "--collapse --precision=bf16 --json",
    FEATURES: "--out=out/y.npz --layer=2 --precision=bf16 --json",
    EVALUATE: "--phones=fewer.ctm --mapping-share=0.5 --json",
    SWEEP: "--phones=fewer.ctm --clusters=4 --minutes=0.1 --standardize --seed=1 --precision=bf16 --json",
    **dict.fromkeys(
        (f"{each} --phones=grids" for each in (EVALUATE, SWEEP, f"{ABX} --context=any")), "--phone-tier=drawn"
    ),
    NGRAM: "--order=2 --unit=characters --json",
    "ngram typed.txt out/lm.arpa": "--fold-case --drop-punctuation",
    PROBED: "--symbols=phones --no-transcripts",
    "sweep model.ckpt corpus": "--standardize --minutes=0.05",
    ABX: "--phones=fewer.ctm --layer=1 --context=any --span=phone --no-subsample --standardize --seed=1"
    " --precision=bf16 --json",
    EXPORT: "--format=native --codebook=layer.book --name=a-lab/a-model --json",
    EXPORT_LABELS: "--split=valid --json",
    TORCHAUDIO: "--heads=2 --norm-first=yes --standardize-audio=yes --dictionary=reversed --json",
    FAIRSEQ: "--heads=2 --norm-first=yes --standardize-audio=yes --codebook=layer.book",
    KMEANS: "--features=pretrained.pt --layer=2",
}
DEVICES = "--device=cuda:99 --device=cpu,cpu"
# A command, and options that could not take effect there.
REFUSED = {
    GREEDY: f"--lexicon=words --beam=100 --lm-weight=2 --word-score=0 --streams=both --streams=lips {DEVICES}"
    " --batch-seconds=0 --batch-seconds=nan --lm= --length-penalty=1 --length-limit=1 --ctc-weight=0 --whole-seconds=9",
    SEARCH: "--beam=0 --lm-weight=nan",
    "transcribe lips.ckpt a.wav": "--streams=both --streams=lips",
    UNITS: DEVICES,
    "units mfcc.book a.wav": "--precision=bf16",
    FEATURES: f"--layer=3 {DEVICES}",
    EVALUATE: "--mapping-share=1",
    SWEEP: f"--clusters=0 --minutes=0 --clusters=9999 --seed=-1 --symbols=phones --no-transcripts {DEVICES}",
    "sweep model.ckpt corpus": "--clusters=8 --symbols=characters",
    ABX: f"--layer=3 --seed=-1 {DEVICES}",
    f"{ABX} --no-subsample --layer=1": "--seed=1",
    f"{ABX} --context=any": "--span=triphone",
    "abx mfcc.book corpus --phones=phones.ctm": "--layer=1 --standardize --precision=bf16",
    "abx mfcc corpus --phones=phones.ctm": "--layer=1 --precision=bf16",
    NGRAM: "--order=1",
    EXPORT: '--codebook=auto --codebook=model.ckpt --codebook=exported --name=tiny --name=a/b"c',
    "export lips.ckpt out/exported": "--format=transformers",
    EXPORT_LABELS: "--split=a/b",
    TORCHAUDIO: "--layer=1 --features=mfcc --features= --codebook=layer.book",
    FAIRSEQ: "--dictionary=letters --codebook=mfcc.book",
    KMEANS: "--heads=4 --norm-first=no --standardize-audio=no --dictionary=letters --codebook=layer.book",
    TRANSFORMERS: "--heads=4 --norm-first=no --standardize-audio=no --dictionary=letters",
}
NAMES = ["transcribe", "units", "features", "evaluate", "sweep", "ngram", "export", "export-labels", "import"]
NAMES += ["abx"]


def write_grids(folder, tiers):
    """From each tier's CTM, for the first utterance."""
    grid = textgrid.Textgrid()
    for name, ctm in tiers.items():
        rows = [line.split() for line in ctm.splitlines() if line.startswith("u0 ")]
        entries = [(frame / 50, (frame + 1) / 50, row[-1]) for frame, row in enumerate(rows)]
        grid.addTier(textgrid.IntervalTier(name, entries))
    folder.mkdir()
    grid.save(str(folder / "u0.TextGrid"), "long_textgrid", includeBlankSpaces=True)


@pytest.fixture(scope="module")
def folder(tones, tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        shutil.copytree(tones["valid"], "corpus")
        labels = LabelSet(shutil.copytree(tones["valid_labels"], "labels"))
        lines = [
            f"{each.id} 1 {frame / 50} 0.02 p{unit}\n"
            for each in labels.read(range(len(labels)))
            for frame, unit in enumerate(each.units)
        ]
        texts = {"phones.ctm": "".join(lines), "fewer.ctm": "".join(lines[:300]), "words": "ab\n"}
        drawn = np.random.default_rng(0).integers(2, size=len(lines))  # so that ABX has errors
        texts["mixed.ctm"] = "".join(f"{line[:-2]}{phone}\n" for line, phone in zip(lines, drawn, strict=True))
        for name, text in (texts | {"letters": "\n".join(LETTERS), "reversed": "\n".join(LETTERS[::-1])}).items():
            (folder / name).write_text(text)
        write_grids(folder / "grids", {"phones": texts["phones.ctm"], "drawn": texts["mixed.ctm"]})
        (folder / "typed.txt").write_text("A, b.")
        save_recognizer("model.ckpt")
        save_recognizer("lips.ckpt", TINY_LIPS)
        write_audio(folder / "a.wav", chirp(2))
        write_audio(folder / "b.wav", chirp(2, pitch=900))
        write_numbered(folder / "video.mp4")
        write_corpus(folder / "texts", [[np.zeros(400)] * 2], ["a b ab ba", "aba a bab"])
        write_corpus(folder / "spelt", [[chirp(1.2), chirp(1.2, pitch=900)]], ["a b ab", "ba a"])
        torch.save(torchaudio_model(outputs=5).state_dict(), "asr.pth")
        head = torch.nn.Linear(32, 8).state_dict(prefix="final_proj.") | {"label_embs_concat": torch.randn(7, 8)}
        save_fairseq("pretrained.pt", model=fairseq_tensors(torchaudio_model()) | head, cfg=fairseq_settings())
        joblib.dump(KMeans(3, random_state=0).fit(np.random.default_rng(0).normal(size=(20, 32))), "km.bin")
        hubert("import", "km.bin", "layer.book", "--features=model.ckpt", "--layer=1")
        hubert("cluster", "corpus", "mfcc.book", "--features=mfcc", "--clusters=4")
        decoder = {"decoder": {"layers": 1, "width": 16, "heads": 2, "ffn_width": 16}, "ctc_weight": 0.1}
        hubert(*ctc_arguments("spelt", "decoder", {"task": "decoder", "model": decoder, "trainer": {"max_steps": 1}}))
        hubert("ngram", "texts", "lm.arpa")
        hubert("export", "model.ckpt", "exported")
    return folder


def outcome(folder, *arguments):
    """What a command prints and writes, and the shape and type of all that its modules compute."""
    computed = []

    def note(_module, _inputs, output):
        computed.append((output.shape, output.dtype) if torch.is_tensor(output) else None)

    with torch.nn.modules.module.register_module_forward_hook(note):
        printed = hubert(*arguments).out
    written = {path: path.read_bytes() for path in (folder / "out").rglob("*") if path.is_file()}
    shutil.rmtree(folder / "out", ignore_errors=True)
    return printed, written, computed


@pytest.mark.parametrize("name", NAMES)
def test_no_option_is_missing_from_the_tables(name):
    target, positionals, _ = COMMANDS[name]
    parameters = list(inspect.signature(pkgutil.resolve_name(f"hubert_lightning.{target}")).parameters)

    def tried(table):
        options = [option for command in table if command.split()[0] == name for option in table[command].split()]
        return {option[2:].partition("=")[0].removeprefix("no-").replace("-", "_") for option in options}

    # With no GPU, no other device can be chosen.
    assert tried(TAKE_EFFECT) | (tried(REFUSED) & {"device"}) == {*parameters[positionals:], "json"}


@pytest.mark.parametrize("command", TAKE_EFFECT)
def test_options_take_effect(folder, monkeypatch, command):
    monkeypatch.chdir(folder)
    plain = outcome(folder, *command.split())
    assert outcome(folder, *command.split()) == plain  # or any option would seem to
    idle = [each for each in TAKE_EFFECT[command].split() if outcome(folder, *command.split(), each) == plain]
    assert not idle


@pytest.mark.parametrize("command", REFUSED)
def test_options_that_cannot_take_effect_are_refused(folder, monkeypatch, command):
    monkeypatch.chdir(folder)
    outcome(folder, *command.split())
    for option in REFUSED[command].split():
        refusal(*command.split(), option)
        assert not (folder / "out").exists(), option


def test_a_corpus_that_would_add_nothing_to_a_language_model_is_refused(folder):
    assert "corpus has no transcripts" in refusal("ngram", folder / "texts", folder / "corpus", folder / "other.arpa")
