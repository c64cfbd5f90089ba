"""How many components to keep."""

import math

import numpy as np

from gpupca.base.dtypes import Floats


def components_for_share(variances: Floats, total: float, share: float) -> int:
    """The fewest components that hold more than `share` of the variance."""
    if not total:
        return 1
    # A share that was added up from the ratios equals one of these but for rounding.
    within = np.searchsorted(np.cumsum(variances / total), share + 1e-14, side="right")
    return min(int(within) + 1, len(variances))


def most_likely_rank(variances: Floats, n: float, tiny: float) -> int:
    """The rank with the best Laplace approximation of the evidence, in O(d²).

    From Minka, "Automatic choice of dimensionality for PCA" (2000). `variances` is the whole
    spectrum, in which less than `tiny` of the first is 0.
    """
    d = len(variances)
    if not variances[0]:
        return 1
    spectrum = variances / variances[0]  # scaling adds the same to every rank's evidence
    best, best_evidence = 1, -np.inf
    prior = kept_logs = gaps = inverse_gaps = 0.0
    for k in range(1, d):
        newest, kept, rest = spectrum[k - 1], spectrum[:k], spectrum[k:]
        if newest < tiny or newest == rest[0]:  # a tie leaves the approximation undefined
            break
        noise = max(rest.mean(), tiny / 2)
        prior += math.lgamma((d - k + 1) / 2) - (d - k + 1) / 2 * np.log(np.pi) - np.log(2)
        kept_logs += np.log(newest)
        gaps += np.log(newest - rest).sum()
        with np.errstate(divide="ignore"):
            inverse_gaps += np.log(1 / newest - 1 / kept[:-1]).sum()
            to_noise = (d - k) * np.log(np.abs(1 / noise - 1 / kept)).sum()
        pairs = d * k - k * (k + 1) / 2
        curvature = gaps + inverse_gaps + to_noise + pairs * np.log(n)
        fit = -n / 2 * (kept_logs + (d - k) * np.log(noise))
        evidence = prior + fit + ((pairs + k) * np.log(2 * np.pi) - curvature - k * np.log(n)) / 2
        if np.isfinite(evidence) and evidence > best_evidence:
            best, best_evidence = k, evidence
    return best
