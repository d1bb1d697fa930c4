"""Learning-rate schedules, as a share of the peak at a step counted from 0."""


def rise_and_fall(step: int, total: int, warmup_share: float) -> float:
    """Linearly up from 0, then linearly down to 0 at the end."""
    warmup = round(warmup_share * total)
    return (step + 1) / warmup if step < warmup else (total - step) / max(1, total - warmup)
