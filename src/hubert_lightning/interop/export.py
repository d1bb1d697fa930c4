"""Writing a model as transformers' HubertModel, WavLMModel or their ForCTC forms, without transformers."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch

from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.interop.hugging_face import FIXED, SETTINGS, STANDARDIZE_EPS, TOKENIZERS, WAVLM_OPTIONS
from hubert_lightning.interop.key_names import to_transformers
from hubert_lightning.interop.loading import open_model
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.frontends.waveform import KERNELS
from hubert_lightning.models.vocabulary import BLANK, WORD_END, Vocabulary
from hubert_lightning.settings.classes import name_of, options_of
from hubert_lightning.system.files import atomic_write, write_json

log = logging.getLogger(__name__)

# By our kind of layer: the model_type, and how the classes' names start.
FAMILIES = {"attention": ("hubert", "Hubert"), "wavlm": ("wavlm", "WavLM")}


def export(model: str, folder: Path) -> dict[str, Any]:
    """Write a model for transformers: HubertModel or WavLMModel, or ForCTC with its processor if it recognises speech.

    Args:
        model: A checkpoint, a run folder, a Hugging Face name or folder, or a fairseq or torchaudio file.
        folder: A new or empty folder.
    """
    folder = Path(folder).resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Choose a new or empty folder.")
    source = open_model(model)
    config, head = source.config, source.ctc_head()
    _check_expressible(model, config, head.vocabulary if head else None)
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

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{folder.name}.", folder.parent) as scratch:
        partial = Path(scratch, folder.name)  # the scratch folder itself is private to its owner
        for name, settings in files.items():
            write_json(partial / name, settings)
        with atomic_write(partial / "model.safetensors") as file:
            packed = {name: tensor.float().contiguous() for name, tensor in tensors.items()}
            file.write(safetensors.torch.save(packed, {"format": "pt"}))
        partial.replace(folder)
    return {"architecture": files["config.json"]["architectures"][0], "folder": str(folder)}


def _check_expressible(model: str, config: EncoderConfig, vocabulary: Vocabulary | None) -> None:
    if name_of(config.mixing) not in FAMILIES:
        layers = "convolutions" if config.mixing == "convolution" else name_of(config.mixing)
        raise UserError(
            f"{model} has {layers} where transformers' HuBERT has attention. Use it through hubert_lightning.load."
        )
    if config.position_layers > 1:
        raise UserError(
            f"{model} has stacked positional convolutions, and transformers' HuBERT has one. "
            "Use it through hubert_lightning.load."
        )
    if name_of(config.mixing) == "wavlm" and not config.projection_norm:
        raise UserError(
            f"{model} has no norm before its projection, and transformers' WavLM always has one. "
            "Use it through hubert_lightning.load."
        )
    if config.frontend != "waveform":
        raise UserError(
            f"{model} has the {name_of(config.frontend)} front end, and transformers' HuBERT has only the waveform "
            "convolutions. Use it through hubert_lightning.load, or train with encoder.frontend=waveform."
        )
    if vocabulary and vocabulary.kind == "characters" and "|" in vocabulary.symbols:
        raise UserError(
            f"{model} writes the character |, which transformers' tokenizer reads as the end of a word. "
            "Fine-tune on transcripts without it."
        )
    if config.standardize_audio and config.standardize_eps != STANDARDIZE_EPS:
        log.warning(
            "%s adds %g to the audio's variance, and transformers' feature extractor adds %g. Outputs differ a little, "
            "most on quiet audio, unless you standardise it yourself and pass do_normalize=False to from_pretrained.",
            *(model, config.standardize_eps, STANDARDIZE_EPS),
        )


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
