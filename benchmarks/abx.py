"""ABX with no subsampling, beside fastabx, which needs Python 3.12 and so an environment of its own.

python benchmarks/abx.py SOURCE PHONES FASTABX_PYTHON

Each side is timed from an item file and a folder of features to the errors within and across speakers.
"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from jsonargparse import auto_cli
from timing import run

from hubert_lightning.evaluation.abx import FRAME_BITS, tokens_of
from hubert_lightning.evaluation.abx_items import COLUMNS, TICKS, Item, aligned_items, read_items
from hubert_lightning.evaluation.alignments import read_alignments
from hubert_lightning.evaluation.triplets import Triplets
from hubert_lightning.inference.utterances import Utterances
from hubert_lightning.units.codebook import nearest
from hubert_lightning.units.features import open_features
from hubert_lightning.units.kmeans import KMeans

CPU = torch.device("cpu")
ANY_CONTEXT_ITEMS = 1500  # every item is compared with every other


def write_items(path: Path, items: list[Item]) -> None:
    lines = [" ".join(COLUMNS)]
    for utterance, onset, offset, phone, (before, after), speaker in items:
        lines.append(f"{utterance} {onset / TICKS} {offset / TICKS} {phone} {before or '-'} {after or '-'} {speaker}")
    path.write_text("\n".join(lines) + "\n")


def ours(item_file: Path, folder: Path, context: str, rate: int) -> tuple[list[float], float, float]:
    start, cpu_start = time.perf_counter(), time.process_time()
    items = list(read_items(item_file))
    ids = list(dict.fromkeys(item.utterance for item in items))
    parts = [torch.load(folder / f"{id_}.pt") for id_ in ids]
    features = torch.cat(parts)
    features = torch.nn.functional.normalize(features) if features.is_floating_point() else features[:, 0]
    tokens = tokens_of(items, ids, rate, context)
    utterance, frame = np.divmod(tokens.start, 1 << FRAME_BITS)
    tokens = tokens._replace(start=np.cumsum([0, *map(len, parts)])[utterance] + frame)
    (rates,) = Triplets(tokens, None, np.random.default_rng(0)).error_rates(features[None])
    return [100 * each for each in rates], time.perf_counter() - start, time.process_time() - cpu_start


def main(
    source: str,
    phones: Path,
    fastabx_python: str,
    model: str = "facebook/wav2vec2-base-960h",
    layer: int = 5,
    keep: Path | None = None,
) -> None:
    """With `keep`, the features and the item files stay in that folder, and later runs use them."""
    alignments, features = read_alignments(phones), open_features(model, layer, standardized=False)
    utterances = [each for each in Utterances(source) if each.id in alignments.spans]
    rate = features.input_spec.frame_rate
    with tempfile.TemporaryDirectory() as temporary:
        folder = keep or Path(temporary)
        if not (folder / "identical").exists():
            packs = features.extractor(CPU, "auto")(each.clip(features.input_spec) for each in utterances)
            vectors = [own.clone() for pack in packs for own in pack.split()]
            centroids = KMeans(100, iterations=5).fit(torch.cat(vectors), CPU)
            for distance, parts in (
                ("angular", vectors),
                ("identical", [nearest(x, centroids)[:, None] for x in vectors]),
            ):
                (folder / distance).mkdir(parents=True)
                for utterance, part in zip(utterances, parts, strict=True):
                    torch.save(part, folder / distance / f"{utterance.id}.pt")
        lengths = {each.id: len(torch.load(folder / "identical" / f"{each.id}.pt")) for each in utterances}
        speakers = {each.id: each.speaker for each in utterances}
        for span, context in (("triphone", "within"), ("phone", "any")):
            # fastabx refuses an item that has no frame, or that runs past the last one.
            items = [
                item
                for item in aligned_items(alignments, speakers, span)
                if item.frames(rate) and item.frames(rate).stop <= lengths[item.utterance]
            ]
            items = items[:: max(1, len(items) // ANY_CONTEXT_ITEMS)] if context == "any" else items
            write_items(item_file := folder / f"{span}.item", items)
            for distance in ("angular", "identical"):
                found, seconds, cpu_seconds = ours(item_file, folder / distance, context, rate)
                peer = (Path(__file__).with_name("abx_peer.py"), item_file, folder / distance, context, distance, rate)
                expected, their_seconds, their_cpu_seconds = json.loads(run(fastabx_python, *peer)[0])
                print(
                    f"{len(items)} {span}s, {context} context, {distance} distance: "
                    f"ours {found[0]:.4f} and {found[1]:.4f} in {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), "
                    f"fastabx {expected[0]:.4f} and {expected[1]:.4f} in {their_seconds:.1f} s "
                    f"({their_cpu_seconds:.1f} s of CPU); {their_seconds / seconds:.1f}x",
                    flush=True,
                )


if __name__ == "__main__":
    auto_cli(main)
