"""The model card: a README.md with the Hub's front matter. It says only what the model's own files prove."""

import re
from importlib.metadata import version
from typing import Any

import yaml

from hubert_lightning.checkpoint.format import OurModel
from hubert_lightning.publish.card_training import features_name, scores_section, training_section
from hubert_lightning.publish.card_usage import Contents, usage_section
from hubert_lightning.publish.history import Training
from hubert_lightning.publish.markdown import quoted, section
from hubert_lightning.settings.classes import name_of

CARD_FILE = "README.md"
LANGUAGE_TAG = re.compile(r"([a-z]{2,3})([-_][A-Za-z0-9]+)*")  # the Hub takes only the ISO 639 code of en-GB


def model_card(contents: Contents, training: Training | None) -> str:
    lineage = training.lineage() if training else []
    parts = [
        f"---\n{yaml.safe_dump(_front_matter(contents, lineage), sort_keys=False)}---",
        f"# {quoted(contents.name) if contents.name else _kind(contents).capitalize()}",
        _summary(contents),
        *usage_section(contents),
        *training_section(lineage),
        *scores_section(lineage),
        *section("Units", _about_units(contents)),
        f"hubert-lightning {version('hubert-lightning')} wrote this card from the model's files. "
        "They do not record a licence, or where the training audio came from.",
    ]
    return "\n\n".join(parts) + "\n"


def _front_matter(contents: Contents, lineage: list[Training]) -> dict[str, Any]:
    # A recogniser writes the languages of its fine-tuning, whatever it has heard before.
    spoken = [name for each in (lineage[-1:] if contents.recognises else lineage) for name in each.hours or ()]
    tags = filter(None, map(LANGUAGE_TAG.fullmatch, spoken))
    fields = {
        "library_name": "transformers" if contents.architecture else "hubert-lightning",
        "pipeline_tag": "automatic-speech-recognition" if contents.recognises else "feature-extraction",
        "language": sorted({tag[1] for tag in tags}),
        "base_model": list(dict.fromkeys(each.base_model for each in lineage if each.base_model)),
        "tags": ["speech", "hubert-lightning", *(["lip-reading"] if contents.input_spec.sees else [])],
    }
    return {name: value for name, value in fields.items() if value}


def _kind(contents: Contents) -> str:
    if contents.source.is_autoencoder:
        return "bottleneck autoencoder for speech"
    spec = contents.input_spec
    streams = "audio-visual " if spec.hears and spec.sees else "visual " if spec.sees else ""
    return f"{streams}speech {'recogniser' if contents.recognises else 'encoder'}"


def _summary(contents: Contents) -> str:
    source, spec = contents.source, contents.input_spec
    if bottleneck := source.bottleneck():
        return (
            f"This {_kind(contents)} reads gammatone frames of 16 kHz audio, and its bottleneck has "
            f"{bottleneck.config.bottleneck} values."
        )
    config, size = source.config, sum(each.numel() for each in source.encoder().parameters())
    reads = " and ".join(name for name, is_read in (("16 kHz audio", spec.hears), ("lips", spec.sees)) if is_read)
    text = (
        f"This {_kind(contents)} reads {reads}, and makes {spec.frame_rate} frames a second. Its encoder has the "
        f"{quoted(name_of(config.frontend))} front end, {config.layers} {quoted(name_of(config.mixing))} layers of "
        f"width {config.width}, and {size:,} parameters."
    )
    if isinstance(source, OurModel) and source.has_decoder:
        layers = source.description["decoder"]["decoder"]["layers"]
        text += f" A {layers}-layer attention decoder writes the text in SentencePiece pieces."
    elif head := source.ctc_head():
        text += f" A CTC head writes {head.vocabulary.kind}, and has {len(head.vocabulary.symbols)} outputs."
    if contents.architecture:
        text += f" In transformers it is a `{contents.architecture}`."
    return text


def _about_units(contents: Contents) -> list[str]:
    if not (codebook := contents.codebook):
        return []
    features = codebook.header["settings"]["features"]
    model = "this model" if contents.shares_encoder else "another encoder"
    text = f"The codebook has {len(codebook.centroids)} units of {features_name(features, model)}"
    text += ", standardised in each utterance." if features["standardize"] else "."
    if codebook.features.weights and not contents.shares_encoder:
        text += " It holds that encoder, and its centroids do not fit the features of this model."
    return [text]
