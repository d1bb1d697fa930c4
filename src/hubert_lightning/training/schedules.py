"""Learning-rate schedules, as a share of the peak at a step counted from 0."""


def rise_and_fall(step: int, total: int, warmup_share: float) -> float:
    """Linearly up from 0, then linearly down to 0 at the end."""
    warmup = round(warmup_share * total)
    return (step + 1) / warmup if step < warmup else (total - step) / max(1, total - warmup)


def three_stages(step: int, total: int, warmup_share: float, hold_share: float) -> float:
    """Linearly up from a hundredth, level, then exponentially down to a twentieth."""
    warmup, decay_start = round(warmup_share * total), round((warmup_share + hold_share) * total)
    if step < warmup:
        return 0.01 + 0.99 * step / warmup
    return 0.05 ** (max(0, step - decay_start) / max(1, total - decay_start))
