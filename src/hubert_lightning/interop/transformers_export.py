"""Writing a model as transformers' HubertModel, WavLMModel or their ForCTC forms, without transformers."""

import logging
from pathlib import Path
from typing import Any

from hubert_lightning.checkpoint.exported import write_weights
from hubert_lightning.checkpoint.source import Source
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.interop.hugging_face import FIXED, SETTINGS, STANDARDIZE_EPS, TOKENIZERS, WAVLM_OPTIONS
from hubert_lightning.interop.key_names import to_transformers
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.frontends.waveform import KERNELS
from hubert_lightning.models.vocabulary import BLANK, WORD_END, Vocabulary
from hubert_lightning.settings.classes import name_of, options_of
from hubert_lightning.system.files import write_json

log = logging.getLogger(__name__)

# By our kind of layer: the model_type, and how the classes' names start.
FAMILIES = {"attention": ("hubert", "Hubert"), "wavlm": ("wavlm", "WavLM")}


def write_for_transformers(source: Source, folder: Path) -> str:
    """Returns the name of its class."""
    config, head = source.config, source.ctc_head()
    if config.standardize_audio and config.standardize_eps != STANDARDIZE_EPS:
        log.warning(
            "%s adds %g to the audio's variance, and transformers' feature extractor adds %g. Outputs differ a little, "
            "most on quiet audio, unless you standardise it yourself and pass do_normalize=False to from_pretrained.",
            *(source.place, config.standardize_eps, STANDARDIZE_EPS),
        )
    tensors = to_transformers(config, source.encoder().state_dict())
    files = {"config.json": _model_settings(config), "preprocessor_config.json": _audio_settings(config)}
    if head:
        model_type, family = FAMILIES[name_of(config.mixing)]
        tensors = {f"{model_type}.{name}": tensor for name, tensor in tensors.items()}
        tensors |= {"lm_head.weight": head.weight, "lm_head.bias": head.bias}
        files["config.json"] |= {
            "architectures": [f"{family}ForCTC"],
            "vocab_size": len(head.bias),
            "pad_token_id": BLANK,
        }
        files |= _tokenizer_files(head.vocabulary)
    for name, settings in files.items():
        write_json(folder / name, settings)
    write_weights(folder, {name: tensor.float() for name, tensor in tensors.items()})
    return files["config.json"]["architectures"][0]


def why_inexpressible(source: Source) -> str | None:
    """What the model has that transformers lacks, if anything, as the rest of a sentence."""
    if source.is_autoencoder:
        return "is a bottleneck autoencoder, which transformers does not have"
    if source.has_decoder:
        return "has an attention decoder, and transformers' HuBERT has only a CTC head"
    config, head = source.config, source.ctc_head()
    if name_of(config.mixing) not in FAMILIES:
        layers = "convolutions" if config.mixing == "convolution" else name_of(config.mixing)
        return f"has {layers} where transformers' HuBERT has attention"
    if config.position_layers > 1:
        return "has stacked positional convolutions, and transformers' HuBERT has one"
    if name_of(config.mixing) == "wavlm" and not config.projection_norm:
        return "has no norm before its projection, and transformers' WavLM always has one"
    if config.frontend != "waveform":
        return (
            f"has the {name_of(config.frontend)} front end, and transformers' HuBERT has only the waveform convolutions"
        )
    if head and head.vocabulary.kind == "characters" and "|" in head.vocabulary.symbols:
        return "writes the character |, which transformers' tokenizer reads as the end of a word"
    return None


def _model_settings(config: EncoderConfig) -> dict[str, Any]:
    model_type, family = FAMILIES[name_of(config.mixing)]
    return {
        "model_type": model_type,
        "architectures": [f"{family}Model"],
        **{WAVLM_OPTIONS[name]: value for name, value in options_of(config.mixing).items()},
        "conv_dim": [config.frontend_width] * len(KERNELS),
        "final_dropout": 0.0,
        **FIXED,
        **{theirs: getattr(config, ours) for ours, theirs in SETTINGS.items()},
    }


def _audio_settings(config: EncoderConfig) -> dict[str, Any]:
    return {
        "feature_extractor_type": "Wav2Vec2FeatureExtractor",
        "feature_size": 1,
        "sampling_rate": SAMPLE_RATE,
        "padding_value": 0.0,
        "do_normalize": config.standardize_audio,
        "return_attention_mask": config.conv_norm == "layer",  # transformers' rule
    }


def _tokenizer_files(vocabulary: Vocabulary) -> dict[str, dict[str, Any]]:
    blank = "<blank>" if "<pad>" in vocabulary.symbols else "<pad>"  # fairseq's <pad> is an output beside the blank
    tokens = [{"": blank, WORD_END: "|"}.get(symbol, symbol) for symbol in vocabulary.symbols]
    settings: dict[str, Any] = {
        "tokenizer_class": TOKENIZERS[vocabulary.kind],
        "processor_class": "Wav2Vec2Processor",
        "pad_token": blank,
        "word_delimiter_token": "|",
        "bos_token": None,
        "eos_token": None,
        "clean_up_tokenization_spaces": False,
    }
    if vocabulary.kind == "phones":
        settings |= {"word_delimiter_token": None, "do_phonemize": False}
    return {"vocab.json": {token: number for number, token in enumerate(tokens)}, "tokenizer_config.json": settings}
