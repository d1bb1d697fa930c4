"""How far an error rate, or the difference between two, may be owed to the choice of utterances."""

import numpy as np

CONFIDENCE = 0.95
RESAMPLES, RESAMPLES_AT_ONCE = 5000, 500
SIGN_FLIPS, SIGN_FLIPS_AT_ONCE = 100_000, 10_000


def bootstrap_interval(errors: np.ndarray, lengths: np.ndarray) -> list[float] | None:
    """For sum(errors) / sum(lengths), by resampling utterances. None where they are too few to tell.

    It is the studentised bootstrap. Errors gather in a few utterances, which makes plain percentiles too narrow.
    """
    if np.count_nonzero(lengths) < 2:
        return None
    # Utterances with equal counts are drawn together, so time hardly grows with their number, and order is no matter.
    pairs, copies = np.unique(np.column_stack([errors, lengths]), axis=0, return_counts=True)
    wrong, length = pairs.T.astype(float)
    terms = np.column_stack([wrong, length, wrong * wrong, wrong * length, length * length])  # (pairs, 5)
    rng, sums = np.random.default_rng(0), []
    for _ in range(RESAMPLES // RESAMPLES_AT_ONCE):
        sums.append(rng.multinomial(len(errors), copies / len(errors), RESAMPLES_AT_ONCE) @ terms)
    resampled = np.concatenate(sums)

    (rate,), (standard_error,) = _rates_and_standard_errors((copies @ terms)[None])
    rates, standard_errors = _rates_and_standard_errors(resampled[resampled[:, 1] > 0])
    tails = np.array([1 - CONFIDENCE, 1 + CONFIDENCE]) / 2
    with np.errstate(divide="ignore", invalid="ignore"):
        pivots = np.where(rates == rate, 0, (rates - rate) / standard_errors)
        bounds = rate - standard_error * np.quantile(pivots, tails[::-1], method="nearest")
    # With only a handful of errors, many resamples have none, and so no spread to divide by.
    bounds = np.where(np.isfinite(bounds), bounds, np.quantile(rates, tails))
    each = wrong / length.clip(1)
    return bounds.clip(min(rate, each.min()), max(rate, each.max())).tolist()


def _rates_and_standard_errors(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From (samples, 5) sums over utterances. No division comes before the subtraction, so no spread is exactly 0."""
    wrong, length, wrong_squared, product, length_squared = sums.T
    spread = wrong_squared * length**2 - 2 * product * wrong * length + length_squared * wrong**2
    return wrong / length, np.sqrt(spread.clip(0)) / length**2


def paired_p_value(differences: np.ndarray) -> float:
    """Two-sided, for each utterance's errors by one system less those by another.

    If neither is better, each difference could as well have had the other sign. This is the share of such worlds in
    which the total is as far from 0 as it is here.
    """
    sizes, copies = np.unique(np.abs(differences), return_counts=True)
    rng, as_far = np.random.default_rng(0), 0
    for _ in range(SIGN_FLIPS // SIGN_FLIPS_AT_ONCE):
        positive = rng.binomial(copies, 0.5, (SIGN_FLIPS_AT_ONCE, len(copies)))
        as_far += int(np.count_nonzero(np.abs((2 * positive - copies) @ sizes) >= abs(differences.sum())))
    return (as_far + 1) / (SIGN_FLIPS + 1)
