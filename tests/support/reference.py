"""Right answers, worked out apart from gpupca, and the comparisons that the contracts name."""

import functools

import numpy as np

LIMITS = {"double": 1e-12, "auto": 5e-5, "fast": 2e-2}


def covariance(X, weights=None):
    X = np.asarray(X).astype(np.float64)
    X -= X[0 if weights is None else np.argmax(weights)].copy()
    # Fortran order makes NumPy sum each column pairwise.
    X -= np.average(np.asfortranarray(X), axis=0, weights=weights)
    if weights is not None:
        X *= np.sqrt(weights)[:, None]
    scatter = sum(X[i : i + 4096].T @ X[i : i + 4096] for i in range(0, len(X), 4096))
    return scatter / (len(X) if weights is None else weights.sum())


def error(found, expected):
    """max |ΔCᵢⱼ| / (σᵢσⱼ). Any variance at all in a constant column is an infinite error."""
    spread = np.sqrt(expected.diagonal())
    difference = np.abs(found - expected)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(difference == 0, 0, difference / spread / spread[:, None]).max()


def limit(dtype, precision="auto"):
    dtype = np.dtype(dtype)
    is_wide = dtype.itemsize > (2 if dtype.kind in "iu" else 4)
    return LIMITS["double" if is_wide else precision]


def correlated(rng, n, d, dtype=np.float64, offset=3.0):
    """Rows with well separated variances along random directions."""
    rotation = np.linalg.qr(rng.standard_normal((d, d)))[0]
    rows = (rng.standard_normal((n, d)) * np.geomspace(4, 0.5, d)) @ rotation
    return (rows + offset * rng.standard_normal(d)).astype(dtype)


def assert_same_fit(found, expected, tolerance):
    """Equal variances, and equal components up to sign; close variances share a subspace."""
    variances = expected.explained_variance_
    np.testing.assert_allclose(found.explained_variance_, variances, atol=tolerance * variances[0])
    np.testing.assert_allclose(found.mean_, expected.mean_, atol=tolerance * np.sqrt(variances[0]))
    close = 1e-2
    breaks = np.flatnonzero(-np.diff(variances) > close * variances[0]) + 1
    for group in np.split(np.arange(len(variances)), breaks):
        ours, theirs = found.components_[group], expected.components_[group]
        assert np.abs(ours.T @ ours - theirs.T @ theirs).max() <= tolerance / close, group


def hard_sets(rng, n=3000, d=12):
    """Data that is hard on some way of taking a covariance, in float32."""

    def normal():
        return rng.standard_normal((n, d))

    outlier, first_outlier, constant = normal(), normal(), normal()
    outlier[n // 2] *= 3000
    first_outlier[0] *= 1e6
    constant[:, ::3] = 0.1
    sets = {
        "gaussian": normal(),
        "offset 1,000": normal() + 1000,
        "offset 1e7": normal() + 1e7,
        "ten distinct rows": normal()[rng.integers(0, 10, n)],
        "two values, sorted": np.sort(np.sign(normal()), axis=0) * 1.1 + 0.2,
        "one row 3,000 times the rest": outlier,
        "an outlier first": first_outlier,
        "very sparse": normal() * (rng.random((n, d)) < 3 / n),
        "drifting": normal() + np.linspace(0, 100, n)[:, None],
        "constant columns": constant,
        "mixed scales": normal() * np.geomspace(1e-15, 1e15, d),
        "huge": normal() * 5e37,
        "tiny": normal() * 1e-33,
        "subnormal": normal() * 1e-40,
        "a handful of rows": normal()[:3],
    }
    return {name: rows.astype(np.float32) for name, rows in sets.items()}


@functools.lru_cache(maxsize=1)
def long_hard_sets(n, d):
    return hard_sets(np.random.default_rng(2), n, d)


def clumped(rng, n, d, clumps=30):
    """float32 rows around a few centres, as embeddings are."""
    centres = rng.standard_normal((clumps, d))
    return np.float32(centres[rng.integers(clumps, size=n)] + 0.4 * rng.standard_normal((n, d)))
