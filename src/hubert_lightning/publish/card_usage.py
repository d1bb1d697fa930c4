"""The card's code for loading the model."""

from dataclasses import dataclass

from hubert_lightning.checkpoint.source import Source
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.publish.markdown import code, quoted, section
from hubert_lightning.settings.classes import name_of
from hubert_lightning.units.codebook import Codebook

READ_AUDIO = 'audio, rate = soundfile.read("speech.wav", dtype="float32")  # mono, at 16 kHz'


@dataclass(frozen=True)
class Contents:
    """What an exported folder holds."""

    source: Source
    name: str | None
    """On the Hub."""
    architecture: str | None
    """Its class in transformers, if it is written for that."""
    codebook: Codebook | None
    shares_encoder: bool
    """Whether the codebook's features are this model's."""

    @property
    def recognises(self) -> bool:
        return self.source.has_decoder or self.source.ctc_head() is not None

    @property
    def input_spec(self) -> InputSpec:
        return InputSpec() if self.source.is_autoencoder else self.source.config.input_spec


def usage_section(contents: Contents) -> list[str]:
    parts = [] if contents.name else ["Run these in the model's folder, or put its path or Hub name in place of `.`."]
    classes = _own_classes(contents)
    if classes:
        parts.append(
            f"It needs {', '.join(map(quoted, classes))}, which is not part of hubert-lightning and is not in this "
            "folder. Get that code from the model's author, and read it first, as importing it runs it."
        )
    homes = dict.fromkeys(path.rpartition(".")[0] for path in classes)
    modules = [each for each in homes if each != "__main__" and all(map(str.isidentifier, each.split(".")))]
    if contents.architecture:
        parts += ["With transformers:", code("python", _with_transformers(contents))]
    else:
        parts += ["With hubert-lightning, from Python:", code("python", _with_python(contents, modules))]
    imports = "".join(f" --import {module}" for module in modules)
    parts += ["With hubert-lightning's commands:", code("bash", [line + imports for line in _commands(contents)])]
    return section("How to load it", parts)


def _own_classes(contents: Contents) -> list[str]:
    source = contents.source
    choices = [] if source.is_autoencoder else [source.config.frontend, source.config.mixing]
    if contents.codebook:
        features = contents.codebook.header["settings"]["features"]
        choices += [features["kind"], *(features.get("encoder", {}).get(key, "") for key in ("frontend", "mixing"))]
    return [name for name in dict.fromkeys(map(name_of, choices)) if "." in name]


def _with_transformers(contents: Contents) -> list[str]:
    model = contents.name or "."
    if contents.recognises:
        return [
            "import soundfile",
            "from transformers import pipeline",
            "",
            READ_AUDIO,
            f'recognise = pipeline("automatic-speech-recognition", "{model}")',
            'text = recognise(audio)["text"]',
        ]
    return [
        "import soundfile",
        "from transformers import AutoFeatureExtractor, AutoModel",
        "",
        READ_AUDIO,
        f'extractor, model = AutoFeatureExtractor.from_pretrained("{model}"), AutoModel.from_pretrained("{model}")',
        'inputs = extractor(audio, sampling_rate=rate, return_tensors="pt")',
        "features = model(**inputs).last_hidden_state[0]  # (frames, width)",
    ]


def _with_python(contents: Contents, modules: list[str]) -> list[str]:
    if contents.input_spec.hears:
        library, reading, arguments = "soundfile", READ_AUDIO, "[torch.from_numpy(audio)]"
    else:
        reading = 'mouths = numpy.load("mouths.npy")  # (frames, 96, 96) uint8, at 25 frames a second'
        library, arguments = "numpy", "None, videos=[torch.from_numpy(mouths)]"
    return [
        *(f"import {module}" for module in (*modules, "hubert_lightning", library, "torch")),
        "",
        reading,
        f'encoder = hubert_lightning.load("{contents.name or "."}")',
        f"(features,) = encoder.features({arguments})  # (frames, width)",
    ]


def _commands(contents: Contents) -> list[str]:
    model, recording = contents.name or ".", _recording(contents.input_spec)
    if contents.source.is_autoencoder:
        lines = [f"hubert cluster corpus units.safetensors --features {model} --clusters 50"]
    else:
        lines = [f"hubert features {model} {recording} --layer {contents.source.config.layers} --out features.npz"]
    if contents.recognises:
        lines.insert(0, f"hubert transcribe {model} {recording}")
    if contents.codebook:
        lines.append(f"hubert units {model} {_recording(contents.codebook.features.input_spec)}")
    return lines


def _recording(input_spec: InputSpec) -> str:
    return "video.mp4" if input_spec.sees else "speech.wav"
