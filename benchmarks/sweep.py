"""The layer that `hubert sweep` picks from transcripts alone, judged by every layer's PNMI against phone times.

python benchmarks/sweep.py MODEL SOURCE PHONES
"""

from jsonargparse import auto_cli
from timing import hubert_json, timed


def main(model: str, source: str, phones: str, standardize: bool = False, judge: bool = True) -> None:
    """Without `judge`, only the sweep with no phone times is run and timed."""
    command = ["sweep", model, source, "--standardize" if standardize else "--no-standardize"]
    rows, seconds = timed(hubert_json, *command)
    picked = next(row["layer"] for row in rows if row["best"])
    print(f"Without phone times: layer {picked}, in {seconds:.0f} s", flush=True)
    if not judge:
        return
    pnmi = {row["layer"]: row["pnmi"] for row in hubert_json(*command, "--phones", phones)}
    for row in rows:
        layer, nmi, loss = row["layer"], row["symbol_nmi"], row["probe_loss"]
        print(f"{layer:3}  PNMI {pnmi[layer]:.3f}  symbol NMI {nmi:.3f}  probe loss {loss:.2f}")
    best, least_loss = max(pnmi, key=pnmi.get), min(rows, key=lambda row: row["probe_loss"])["layer"]
    print(
        f"It has {pnmi[picked] / pnmi[best]:.1%} of the PNMI of the best, layer {best}. "
        f"Layer {least_loss}, whose probe has the least loss, has {pnmi[least_loss] / pnmi[best]:.1%}."
    )


if __name__ == "__main__":
    auto_cli(main)
