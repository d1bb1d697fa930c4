"""The heading and the format of each score, for the report and for comparisons."""

RESULT_COLUMNS = {  # the main figures first, where a phone shows them
    "units": ("Name", ""),
    "clusters": ("Units", "d"),
    "pnmi": ("PNMI", ".3f"),
    "frame_accuracy": ("Frame accuracy", ".1%"),
    "scored_share": ("Audio scored", ".0%"),
    "wer": ("WER", ".1%"),
    "cer": ("CER", ".1%"),
    "per": ("PER", ".1%"),
    "accuracy": ("Speaker accuracy", ".1%"),
    "abx_within": ("ABX within", ".2f"),
    "abx_across": ("ABX across", ".2f"),
    "abx_any": ("ABX", ".2f"),
    "layer_pnmi": ("Layer's PNMI", ".3f"),
    "symbol_nmi": ("Symbol NMI", ".3f"),
    "effective_rank": ("Effective rank", ".1f"),
    "aligned": ("Aligned", ",d"),
    "doubtful": ("Doubtful", ",d"),
    "features": ("Features", ""),
    "layer": ("Layer", "d"),
    "learning_rate": ("Learning rate", "g"),
    "context": ("Context", "d"),
    "lattice": ("Lattice", ""),
    "used_units": ("In use", "d"),
    "entropy_bits": ("Entropy, bits", ".2f"),
    "phone_purity": ("Phone purity", ".3f"),
    "cluster_purity": ("Cluster purity", ".3f"),
}


def interval(bounds: list[float] | None) -> str | None:
    """Of an error rate."""
    return f"{bounds[0]:.2%} to {bounds[1]:.2%}" if bounds else None
