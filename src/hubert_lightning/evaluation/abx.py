"""`hubert abx`: ZeroSpeech's test of how well features or units tell phones apart."""

import logging
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.corpus.piece_ids import PIECE_ID
from hubert_lightning.errors import UserError, require_seed
from hubert_lightning.evaluation.abx_features import Compared, open_compared
from hubert_lightning.evaluation.abx_items import Item, Span, aligned_items, is_item_file, read_items
from hubert_lightning.evaluation.alignments import MAX_OVERRUN_SECONDS, overrun_error
from hubert_lightning.evaluation.quality import alignments_for, unmatched_error
from hubert_lightning.evaluation.triplets import Tokens, Triplets, spread
from hubert_lightning.inference.options import one_device
from hubert_lightning.inference.utterances import Utterance, Utterances
from hubert_lightning.kernels.precision import Precision
from hubert_lightning.system.progress import Progress
from hubert_lightning.system.transfer import send
from hubert_lightning.units.codebook import DIVERGED

log = logging.getLogger(__name__)

MAX_TOKENS, MAX_OTHER_SPEAKERS = 10, 5  # ZeroSpeech's sample
MAX_ITEM_SECONDS = 10
FRAME_BITS = 32  # a frame's key is its utterance's number, followed by its own in so many bits

Context = Literal["within", "any"]


def abx(
    model: str,
    source: str,
    phones: Path,
    layer: list[int] | None = None,
    context: Context = "within",
    span: Span | None = None,
    subsample: bool = True,
    standardize: bool = False,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "fp32",
    phone_tier: str | None = None,
) -> list[dict[str, Any]]:
    """Give each layer's ABX error, in percent, within and across speakers. Chance is 50.

    Args:
        model: A checkpoint, a run folder, a Hugging Face name or folder, a codebook, or mfcc, gammatone or hog.
        source: A folder of audio, a manifest or a prepared corpus.
        phones: A CTM file, a folder of TextGrids or .phn files, or a ZeroSpeech item file.
        layer: The layers, counted from 1. By default, all.
        context: `within` compares only phones that have the same two neighbours, and `any` all phones.
        span: What is cut out for each of the phone times: `triphone`, which is the default within contexts, or `phone`.
        subsample: Take at most 10 tokens of a phone for each context and speaker, and X from at most 5 other
            speakers, as ZeroSpeech does. Without it, time grows with the square of the audio.
        standardize: Give each utterance's features zero mean and unit variance.
        seed: Decides the sample.
        device: auto, cpu, cuda or cuda:N.
        precision: `auto` is faster where the device has bf16.
        phone_tier: The TextGrids' tier of phones, if it is not `phones` or `MAU`.
    """
    require_options(Path(phones), phone_tier, context, span, subsample, seed)
    where = one_device(device)
    by_id = {utterance.id: utterance for utterance in Utterances(source, transcripts=False)}
    if is_item_file(Path(phones)):
        items = _listed_items(Path(phones), by_id)
    else:
        items = _items_of_phones(Path(phones), phone_tier, source, by_id, span, context)
    compared = open_compared(model, layer, standardize, where, precision)
    items = _with_frames(items, compared.input_spec.frame_rate)

    rng = np.random.default_rng(seed)
    tokens = tokens_of(items, list(by_id), compared.input_spec.frame_rate, context)
    if subsample:
        tokens = tokens.sample(MAX_TOKENS, rng)
    keys = np.unique(spread(tokens.start, tokens.length)[1])  # only these frames are kept, in this order
    tokens = tokens._replace(start=keys.searchsorted(tokens.start))
    triplets = Triplets(tokens, MAX_OTHER_SPEAKERS if subsample else None, rng)
    if triplets.is_empty:
        raise UserError(
            f"The {len(items)} items of {phones} make no triplet, which takes two tokens of a phone and one of "
            "another, in one context. Give more audio, or try --context any."
        )

    names = ("within_speaker", "across_speaker") if items[0].speaker else ("any_speaker",)
    rows = []
    for part in compared.passes(len(keys), where):
        rates = triplets.error_rates(_features(compared, part, list(by_id.values()), keys, where))
        for number, layer_rates in zip(compared.layers[part], rates, strict=True):
            percents = [None if rate is None else 100 * rate for rate in layer_rates]
            rows.append({"layer": number, **dict(zip(names, percents, strict=False)), "items": len(items)})
    return rows


def require_options(
    phones: Path, phone_tier: str | None, context: Context, span: Span | None, subsample: bool, seed: int
) -> None:
    require_seed(seed)
    if seed and not subsample:
        raise UserError("With --no-subsample nothing is drawn at random. Leave out --seed.")
    if (span or phone_tier) and is_item_file(phones):
        raise UserError(f"The items of {phones} have their own times. Leave out --span and --phone-tier.")
    if span == "triphone" and context == "any":
        raise UserError("Triphones with other neighbours differ in more than one phone. Leave out --span.")


def tokens_of(items: list[Item], ids: list[str], rate: int, context: Context) -> Tokens:
    """Each token's `start` is the key of its first frame."""
    numbers = {id_: number for number, id_ in enumerate(ids)}
    frames = [item.frames(rate) for item in items]
    utterances = np.array([numbers[item.utterance] for item in items])
    return Tokens(
        context=_numbered(item.neighbours if context == "within" else None for item in items),
        speaker=_numbered(item.speaker for item in items),
        phone=_numbered(item.phone for item in items),
        start=(utterances << FRAME_BITS) + np.array([each.start for each in frames]),
        length=np.array([len(each) for each in frames]),
    )


def _numbered(values: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])


def _listed_items(path: Path, by_id: dict[str, Utterance]) -> list[Item]:
    items = list(read_items(path))
    files = dict.fromkeys(item.utterance for item in items)
    missing = [file for file in files if file not in by_id]
    recordings = {piece[1] for piece in map(PIECE_ID.fullmatch, by_id) if piece}
    if cut := recordings.intersection(missing):
        raise UserError(f"The corpus has {min(cut)} only in pieces. Give the source that it was prepared from.")
    if missing and len(missing) == len(files):
        raise unmatched_error(next(iter(by_id)), missing[0])
    if missing:
        log.warning(
            "The source lacks %d of the %d files in %s, such as %s.", len(missing), len(files), path, missing[0]
        )
    return [item for item in items if item.utterance in by_id]


def _items_of_phones(
    path: Path, tier: str | None, source: str, by_id: dict[str, Utterance], span: Span | None, context: Context
) -> list[Item]:
    alignments = alignments_for(path, tier, source, by_id)
    speakers = {id_: utterance.speaker for id_, utterance in by_id.items() if id_ in alignments.spans}
    if not speakers:
        raise unmatched_error(next(iter(by_id)), next(iter(alignments.spans)))
    named: dict[str, str | None] = {id_: speaker for id_, speaker in speakers.items() if speaker}
    if not named:
        log.info("%s names no speakers. To score within and across them, give a manifest with that column.", source)
    elif len(named) < len(speakers):
        log.warning("Left out, because they name no speaker: %d utterances.", len(speakers) - len(named))
    return list(aligned_items(alignments, named or speakers, span or ("triphone" if context == "within" else "phone")))


def _with_frames(items: list[Item], rate: int) -> list[Item]:
    kept = [item for item in items if 0 < len(item.frames(rate)) <= MAX_ITEM_SECONDS * rate]
    if not kept:
        raise UserError(
            f"--phones gives no item that lasts from one frame to {MAX_ITEM_SECONDS} s. Give times in seconds. "
            "If no three phones are spoken without a pause, add --span phone."
        )
    if left_out := len(items) - len(kept):
        log.warning("Left out, because they hold no frame or last over %d s: %d items.", MAX_ITEM_SECONDS, left_out)
    return kept


def _features(
    compared: Compared, part: slice, utterances: list[Utterance], keys: np.ndarray, device: torch.device
) -> Tensor:
    """(layers, frames, width) vectors or (layers, frames) units, at the frames that have these sorted keys."""
    numbers, firsts, owner = np.unique(keys >> FRAME_BITS, return_index=True, return_inverse=True)
    places, bounds = keys % (1 << FRAME_BITS), np.append(firsts, len(keys))
    shape, rate = (len(compared.layers[part]), len(keys)), compared.input_spec.frame_rate
    if compared.width:
        features = torch.empty(*shape, compared.width, device=device)
    else:
        features = torch.empty(shape, dtype=torch.long, device=device)
    clips = (utterances[number].clip(compared.input_spec) for number in numbers)
    with Progress("features", len(numbers), "utterances") as progress:
        for values, sizes in compared.extract(clips, part):
            done, lengths = progress.done, np.array(sizes)
            wanted = slice(bounds[done], bounds[done + len(sizes)])
            ends = places[bounds[done + 1 : done + 1 + len(sizes)] - 1] + 1
            worst = (ends - lengths).argmax()
            if ends[worst] - lengths[worst] > MAX_OVERRUN_SECONDS * rate:
                raise overrun_error(utterances[numbers[done + worst]].id, ends[worst] / rate, lengths[worst] / rate)
            # A model has no frame for an utterance's last moment, so an item that reaches it repeats the last frame.
            own = owner[wanted] - done
            index = (lengths.cumsum() - lengths)[own] + np.minimum(places[wanted], lengths[own] - 1)
            features[:, wanted] = values.index_select(0, send(torch.from_numpy(index), device)).transpose(0, 1)
            progress.advance(len(sizes))
    if not (features.sum().isfinite() if compared.width else features.min() >= 0):
        raise UserError(DIVERGED)
    return features
