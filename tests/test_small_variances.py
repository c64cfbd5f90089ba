"""Every kept variance is right, however small; and whitening zeroes only noise."""

import copy
import pickle
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import gpupca
from gpupca import PCA, Moments
from gpupca.gather import pool
from gpupca.gather.doubts import Doubts
from gpupca.gather.moments import accumulator_of
from gpupca.model.estimator import fitted_of
from tests.support import reference


def rotated(rng, n, deviations):
    rotation = np.linalg.qr(rng.normal(size=(len(deviations),) * 2))[0]
    return (rng.normal(size=(n, len(deviations))) * deviations) @ rotation


def true_variances(X, weights=None, standardize=False):
    X = X.astype(np.float64) - np.average(X.astype(np.float64), axis=0, weights=weights)
    weights = np.ones(len(X)) if weights is None else weights
    X *= np.sqrt(weights / (weights.sum() - 1))[:, None]
    X /= np.linalg.norm(X, axis=0) if standardize else 1
    return np.linalg.svd(X, compute_uv=False) ** 2


def hard_rows(rng, kind, n=3000, d=32):
    few = np.r_[np.linspace(1, 0.3, d - 3), 1e-3, 1e-5, 1e-6]
    if kind == "few":
        X = rotated(rng, n, few) + 0.1
    elif kind == "many":
        X = rotated(rng, n, np.geomspace(1, 1e-6, d))
    elif kind == "late":  # nothing is in doubt until some long rows come
        X = rotated(rng, n, np.linspace(1, 0.3, d))
        X[-700::300] *= 1e5
    else:  # what is in doubt changes
        X = np.r_[rotated(rng, n // 2, few) * 1e-4, rotated(rng, n - n // 2, few)]
    return X.astype(np.float32)


def streamed(model, batches):
    for batch in batches:
        model.partial_fit(batch)
    return model


KINDS = ["few", "many", "late", "changing"]
WAYS = {
    "fit": lambda X, put: PCA().fit(put(X)),
    "list": lambda X, put: PCA().fit([put(part) for part in np.split(X, 10)]),
    "stream": lambda X, put: streamed(PCA(), map(put, np.split(X, 10))),
    "some": lambda X, put: streamed(PCA(X.shape[1] - 2), map(put, np.split(X, 4))),
    "merged": lambda X, put: PCA().fit_moments(
        sum((Moments().update(put(part)) for part in np.split(X, 3)), Moments())
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_on_every_backend(backend, rng, kind, way):
    pca = WAYS[way](X := hard_rows(rng, kind), backend.put)
    expected = true_variances(X)[: pca.n_components_]
    np.testing.assert_allclose(pca.explained_variance_, expected, rtol=2e-3)
    assert reference.error(pca.moments_.covariance(), reference.covariance(X)) < 5e-5


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [500, 40_000, 160_000])
def test_where_the_kernel_rounds_to_integers(rng, kind, batch):
    X = hard_rows(rng, kind, 160_000)
    pca = streamed(PCA(), np.split(X, len(X) // batch))
    np.testing.assert_allclose(pca.explained_variance_, true_variances(X), rtol=2e-3)
    assert reference.error(pca.moments_.covariance(), reference.covariance(X)) < 5e-5


@pytest.mark.parametrize("kind", KINDS)
def test_with_options(rng, kind):
    import dask.array

    X, weights = hard_rows(rng, kind), rng.uniform(0.5, 2, 3000)
    X[:, 0] *= 1000
    pca = PCA(standardize=True).fit(X, sample_weight=weights)
    np.testing.assert_allclose(pca.explained_variance_, true_variances(X, weights, True), rtol=2e-3)
    for rows in dask.array.from_array(X, (700, 32)), scipy.sparse.csr_matrix(X):
        found = PCA(standardize=True).fit(rows).explained_variance_
        np.testing.assert_allclose(found, true_variances(X, None, True), rtol=2e-3)


def test_few_doubts_cost_no_second_pass_and_none_cost_nothing(rng, monkeypatch):
    taken, sums = [], Doubts.sums

    def counted(doubts, backend, rows, *more):
        taken.append((rows.shape[0], "double" if doubts.needs_double else doubts.are_none))
        return sums(doubts, backend, rows, *more)

    monkeypatch.setattr(Doubts, "sums", counted)
    PCA(8).fit(X := hard_rows(rng, "few"))
    assert taken == [(3000, True)]
    PCA().fit(X)
    assert taken[1:] == [(96, True), (96, "double"), (3000, False)]


def test_forgetting_follows_rows_that_collapse(rng):
    moments, rows = Moments(), np.r_[rotated(rng, 1000, np.ones(32)), hard_rows(rng, "few", 6000)]
    for batch in np.split(rows := rows.astype(np.float32), 35):
        moments.forget(0.25).update(batch)
    weights = 0.25 ** np.arange(34, -1, -1).repeat(200)
    found = PCA().fit_moments(moments).explained_variance_
    np.testing.assert_allclose(found, true_variances(rows, weights), rtol=2e-3)


def test_moments_gathered_for_few_components_refuse_to_give_small_ones(rng):
    few = PCA(4).fit(X := hard_rows(rng, "few"))
    with pytest.raises(ValueError, match=r"component 30 .* keep at most 29"):
        PCA().fit_moments(few.moments_)
    with pytest.raises(ValueError, match="keep at most 29"):
        copy.copy(few).set_params(n_components=31).partial_fit(X[:9]).components_  # noqa: B018
    found = PCA(29).fit_moments(few.moments_).explained_variance_
    np.testing.assert_allclose(found, true_variances(X)[:29], rtol=1e-4)
    assert PCA(precision="fast").fit_moments(few.moments_).n_components_ == 32


def test_a_codec_and_a_covariance_have_no_doubts(rng, monkeypatch):
    monkeypatch.setattr(Doubts, "of", None)
    X = hard_rows(rng, "few", 300)
    gpupca.Codec.fit(X, 8)
    assert reference.error(gpupca.covariance(X), reference.covariance(X)) < 5e-5


@pytest.mark.parametrize("place", [900, 5000, 7990])
def test_a_long_row_in_a_pool_that_is_multiplied_later(rng, monkeypatch, place):
    monkeypatch.setattr(pool, "KERNEL_VALUES", 256 * 32)
    X = rotated(rng, 8000, np.linspace(1, 0.3, 32)).astype(np.float32)
    X[place] *= 1e6
    pca = streamed(PCA(5), np.split(X, 80))
    assert pca.n_samples_ == 8000
    np.testing.assert_allclose(pca.explained_variance_, true_variances(X)[:5], rtol=2e-3)


def test_reading_changes_no_later_bits(rng):
    read, unread = Moments(), Moments()
    for batch in np.split(hard_rows(rng, "changing", 120_000), 60):
        read.update(batch).covariance()
        unread.update(batch)
    assert accumulator_of(unread).doubts.limits is not None
    np.testing.assert_array_equal(read.covariance(), unread.covariance())


@pytest.mark.parametrize("k", [None, 5])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_columns_of_very_different_scales(backend, rng, dtype, k):
    """Such as a time in seconds beside a concentration."""
    X = (rotated(rng, 400, np.linspace(1, 0.5, 7)) * [1e-3, 1e7, 1, 1e-3, 1e3, 1e-2, 1e-3]).astype(
        dtype
    )
    pca = PCA(k, whiten=True).fit(backend.put(X))
    np.testing.assert_allclose(pca.explained_variance_, true_variances(X)[:k], rtol=1e-3)
    np.testing.assert_allclose(np.cov(pca.transform(X).T), np.eye(k or 7), atol=1e-3)
    np.testing.assert_allclose(pca.components_ @ pca.components_.T, np.eye(k or 7), atol=1e-9)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("mean", [0, 130, 250])
def test_whitening_keeps_what_is_above_the_rounding_of_the_rows(rng, dtype, mean):
    X = rotated(rng, 4000, np.r_[np.full(6, 9.0), 0, 0]) + mean
    noise = np.mean((X.astype(dtype).astype(np.float64) - X) ** 2)
    # Under float32, what is taken for the noise of computing the rows is the larger.
    deviation = max(np.sqrt(5 * noise), 2e-5)
    X += np.outer(rng.normal(size=4000), np.linalg.svd(X - mean, False)[2][-1]) * deviation
    pca = PCA(whiten=True).fit(X := X.astype(dtype))
    variances = pca.transform(X.astype(np.float64)).var(axis=0, ddof=1)
    np.testing.assert_allclose(variances, [1] * 7 + [0], atol=0.01)


def test_parts_whose_means_are_far_apart_lose_no_kept_direction(rng, tmp_path):
    import dask.array

    X = rng.normal(size=(2000, 24)).astype(np.float32)
    X[1000:, 1:] += 3000
    PCA(5, whiten=True).fit(X[:1000]).save(tmp_path / "model")
    halves = (pickle.loads(pickle.dumps(PCA(5).fit(half).moments_)) for half in np.split(X, 2))
    for pca in (
        PCA(5, whiten=True).fit(dask.array.from_array(X, (500, 24))),
        gpupca.load(tmp_path / "model").partial_fit(X[1000:].astype(np.float64)),
        PCA(5, whiten=True).fit_moments(sum(halves, Moments())),
    ):
        np.testing.assert_allclose(pca.explained_variance_, true_variances(X)[:5], rtol=1e-4)
        np.testing.assert_allclose(pca.transform(X).var(axis=0), 1, atol=0.01)


@pytest.mark.parametrize(
    ("n", "d", "rank", "dtype", "normalize"),
    [(1500, 192, 128, "f4", False), (150, 256, 8, "f2", False), (900, 32, 8, "f2", True)],
)
def test_whitening_zeroes_the_noise_of_computing_rows(rng, n, d, rank, dtype, normalize):
    X = (rng.normal(size=(n, rank)).astype("f4") @ rng.normal(size=(rank, d)).astype("f4")).astype(
        dtype
    )
    for pca in (
        PCA(whiten=True, normalize=normalize).fit(X),
        streamed(PCA(whiten=True, normalize=normalize), np.split(X, 3)),
    ):
        assert np.count_nonzero(pca.transform(X).any(axis=0)) == rank


def test_scales_of_many_decades_and_a_far_mean_without_centring(rng):
    X = rotated(rng, 500, np.linspace(1, 0.5, 5)) * [1e16, 5, 0.1, 1e8, 1e-2]
    scores = PCA(whiten=True).fit_transform(X)
    np.testing.assert_allclose(np.cov(scores.T), np.eye(5), atol=1e-3)
    X = rotated(rng, 500, np.geomspace(1, 0.01, 12)) + 1e5
    expected = np.linalg.svd(X, compute_uv=False) ** 2 / 499
    np.testing.assert_allclose(PCA(center=False).fit(X).explained_variance_, expected, rtol=1e-4)


@pytest.mark.parametrize("shape", [(40, 4200), (300, 1600)])
def test_wide_rows_with_a_column_that_dwarfs_the_rest(rng, shape):
    X = rng.normal(size=shape)
    X[:, 0] *= 1e9
    X[:, 1:3] *= 30
    pca = PCA(3, whiten=True).fit(X)
    np.testing.assert_allclose(pca.explained_variance_, true_variances(X)[:3], rtol=1e-4)
    np.testing.assert_allclose(np.cov(pca.transform(X).T), np.eye(3), atol=1e-3)


def faint_rows(rng, kind, n=1200, d=16):
    """With variances that a float64 covariance cannot hold."""
    if kind == "decades":
        return rotated(rng, n, np.geomspace(1, 1e-10, d)) + 0.5
    X = rotated(rng, n, np.linspace(1, 0.3, d))
    if kind == "one row":  # whose total is a little off
        X[:, 0] = X[:, 1] + X[:, 2]
        X[-70, 0] += 1e-7
    elif kind == "far half":
        X[n // 2 :] += 1e8
    else:
        X[0 if kind == "long first" else -1] *= 1e9
    return X.astype(np.float32 if kind.startswith("long") else np.float64)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["decades", "one row", "far half", "long first", "long last"])
def test_faint_variances_on_every_backend(backend, rng, kind, way):
    pca = WAYS[way](X := faint_rows(rng, kind), backend.put)
    expected = true_variances(X)[: pca.n_components_]
    np.testing.assert_allclose(pca.explained_variance_, expected, rtol=2e-3)


@pytest.mark.parametrize("shape", [(20, 16), (12, 16), (30, 4200), (400, 600)])
def test_faint_directions_are_whitened_whatever_the_shape(rng, shape):
    n, d, rank = *shape, min(shape[0] - 1, 16)
    axes = np.linalg.qr(rng.normal(size=(d, rank)))[0].T
    X = (rng.normal(size=(n, rank)) * np.geomspace(1, 1e-9, rank)) @ axes
    pca = PCA(k := min(rank + 2, n, d), whiten=True).fit(X)
    np.testing.assert_allclose(pca.explained_variance_[:rank], true_variances(X)[:rank], rtol=2e-3)
    expected = np.diag(np.arange(k) < rank)
    np.testing.assert_allclose(np.cov(pca.transform(X).T), expected, atol=2e-3)


def test_faint_variances_with_options_and_after_storing(rng, tmp_path):
    import dask.array
    import torch

    from gpupca.torch import PCALayer

    X, weights = faint_rows(rng, "decades"), rng.uniform(0.5, 2, 1200)
    found = PCA(standardize=True).fit(X, sample_weight=weights).explained_variance_
    np.testing.assert_allclose(found, true_variances(X, weights, True), rtol=2e-3)
    found = PCA().fit_moments(Moments().update(X[:900]).forget(0.25).update(X[900:]))
    expected = true_variances(X, np.repeat([0.25, 1], [900, 300]))
    np.testing.assert_allclose(found.explained_variance_, expected, rtol=2e-3)

    (half := PCA().fit(X[:600])).save(tmp_path / "model")
    layer, restored = PCALayer(16, 16).double(), PCALayer(16, 16).double()
    layer.update(torch.from_numpy(X))
    restored.load_state_dict(layer.state_dict())
    for pca in (
        gpupca.load(tmp_path / "model").partial_fit(X[600:]),
        pickle.loads(pickle.dumps(half)).partial_fit(X[600:]),
        PCA().fit(dask.array.from_array(X, (250, 16))),
        PCA().fit(scipy.sparse.csr_matrix(X)),
        restored.to_pca(),
    ):
        np.testing.assert_allclose(pca.explained_variance_, true_variances(X), rtol=2e-3)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8"])
@pytest.mark.parametrize("n", [20, 2000])
def test_null_directions_take_no_root(rng, dtype, n):
    X = rng.integers(-9, 9, (n, 12)) @ rng.integers(-9, 9, (12, 40)) + 50
    X = (X if dtype == "i8" else X / 7).astype(dtype)
    parts = [Moments().update(part, np.ones(len(part))) for part in np.split(X, 2)]
    for moments in Moments().update(X), parts[0] + parts[1], parts[0].update(X):
        assert accumulator_of(moments).total().root is None


def test_a_redundant_large_column_does_not_outrank_small_ones(rng):
    X = rng.normal(size=(500, 5)) * [1e9, 1e9, 1, 1e-2, 1e-3]
    X = np.c_[X, 0.3 * X[:, 0] + 0.7 * X[:, 1]]
    found = PCA(5).fit(X).explained_variance_
    np.testing.assert_allclose(found, true_variances(X)[:5], rtol=2e-3)


def test_faint_variances_are_refused_where_they_were_not_gathered(rng):
    few = PCA(2).fit(faint_rows(rng, "decades"))
    with pytest.raises(ValueError, match="keep at most"):
        PCA().fit_moments(few.moments_)
    X = (rng.normal(size=(8300, 3)) * [1, 1e-3, 1e-8]) @ rng.normal(size=(3, 4100))
    rows = scipy.sparse.csr_matrix(X * (np.arange(4100) < 9))
    with pytest.raises(RuntimeError, match="keep fewer"):
        PCA(3, moments=False).fit(rows)


@pytest.mark.parametrize(("shape", "k"), [((40, 4200), 3), ((300, 1600), 3), ((900, 600), 2)])
def test_wide_rows_with_one_that_dwarfs_the_rest(rng, shape, k):
    X = rng.normal(size=shape).astype(np.float32)
    X[7] *= 1e9
    np.testing.assert_allclose(PCA(k).fit(X).explained_variance_, true_variances(X)[:k], rtol=2e-3)


@pytest.mark.parametrize("length", [30, 1e5])
def test_a_layer_that_could_not_look_refuses_what_it_lost(card, rng, length):
    import torch

    from gpupca.torch import PCALayer

    X = rotated(rng, 600, np.linspace(1, 0.3, 16)).astype(np.float32)
    X[400] *= length
    layer, (first, second) = PCALayer(16, 4), map(card.put_tensor, torch.from_numpy(X).split(300))
    layer.fit([first]).update(second)
    if length == 30:
        found = layer.solve().to_pca().explained_variance_
        np.testing.assert_allclose(found, true_variances(X)[:4], rtol=2e-3)
        return
    for _ in range(2):
        with pytest.raises(ValueError, match="too small for these moments"):
            layer.solve()


@pytest.mark.parametrize(
    ("shape", "k"), [((400, 6), 1), ((400, 6), 3), ((400, 6), 6), ((300, 1600), 1), ((30, 4200), 1)]
)
def test_a_huge_column_hides_neither_the_noise_variance_nor_the_likelihood(rng, tmp_path, shape, k):
    X = rng.normal(size=shape) * np.r_[1e9, np.linspace(1, 0.1, shape[1] - 1)]
    variances, axes = true_variances(X), np.linalg.svd(X - X.mean(axis=0), False)[2][:k]
    noise = variances[k:].sum() / max(len(variances) - k, 1)
    scores = (X - X.mean(axis=0)) @ axes.T
    rest = ((X - X.mean(axis=0) - scores @ axes) ** 2).sum(axis=1)
    twice = (scores**2 / variances[:k]).sum(axis=1) + np.log(variances[:k]).sum()
    twice += rest / noise + (shape[1] - k) * np.log(noise) if noise else 0
    PCA(k).fit(X).save(tmp_path / "model", moments=False)
    for pca in gpupca.load(tmp_path / "model"), PCA(max(k, 4)).fit(X).truncate(k):
        assert pca.noise_variance_ == pytest.approx(noise, 1e-4)
        expected = -(twice + shape[1] * np.log(2 * np.pi)) / 2
        np.testing.assert_allclose(pca.score_samples(X), expected, rtol=1e-4)


def test_a_share_leaves_the_right_noise_variance(rng):
    X = (rng.normal(size=(2000, 1)) * 1e3 + 0.01 * rng.normal(size=(2000, 8))).astype("f4")
    assert PCA(0.95).fit(X).noise_variance_ == pytest.approx(true_variances(X)[1:].mean(), 2e-3)


@pytest.mark.parametrize("span", [3e7, 3e10, 3e16])
def test_beside_a_time_in_any_unit(rng, span):
    rest = rng.normal(size=(2000, 3)) @ rng.normal(size=(3, 10)) + 0.1 * rng.normal(size=(2000, 10))
    X = np.c_[rng.uniform(60, 61, 2000) * span, 1e-6 * rest]
    assert PCA("mle").fit(X).n_components_ == 4
    np.testing.assert_allclose(PCA(whiten=True).fit_transform(X).var(axis=0), 1, atol=0.01)
    if span < 1e8:
        pca = PCA(4).fit(X := X * np.r_[1, np.full(10, 1e6)])
        expected = np.linalg.inv(pca.get_covariance())[0, 0]
        assert pca.get_precision()[0, 0] / expected == pytest.approx(1, 1e-3)


@pytest.mark.parametrize("weight", [0, 1])
def test_one_narrow_row_does_not_blunt_the_others(rng, weight):
    X = np.c_[(t := 1.7e9 + rng.uniform(0, 3e7, 2000)), t + rng.exponential(20, 2000)]
    pca = PCA(whiten=True).partial_fit(X).partial_fit(X[:1].astype("f4"), sample_weight=[weight])
    np.testing.assert_allclose(pca.transform(X).var(axis=0), 1, atol=0.05)


def test_digits_that_float64_drops_from_integers_are_refused(rng):
    X = np.c_[(t := 17 * 10**17 + np.arange(2000) * 1000), t + rng.integers(0, 200, 2000)]
    with pytest.raises(ValueError, match=r"component 2 .* subtract an offset"):
        PCA().fit(X)
    expected = true_variances(X - X[0])
    np.testing.assert_allclose(PCA(1).fit(X).explained_variance_, expected[:1], rtol=1e-4)
    np.testing.assert_allclose(PCA().fit(X - X[0]).explained_variance_, expected, rtol=1e-4)


def test_a_layer_whitens_only_what_it_can_compute_and_collect_keeps_all(rng):
    import torch

    from gpupca.torch import PCALayer, collect

    x = torch.from_numpy(X := np.r_[rng.normal(size=(2000, 4)), [[1e9] * 4]])
    with pytest.raises(ValueError, match="float32 cannot whiten"):
        PCALayer(4, whiten=True).fit([x])
    layer = PCALayer(4, whiten=True, precision="double").fit([x])
    np.testing.assert_allclose(layer(x).var(0), 1, atol=0.01)
    with collect(model := torch.nn.Sequential(torch.nn.Identity()), "0") as found:
        model(x)
    pca = PCA(whiten=True).fit_moments(found["0"])
    np.testing.assert_allclose(pca.explained_variance_, true_variances(X), rtol=2e-3)


@pytest.mark.parametrize("seed", range(20))
def test_columns_over_forty_decades_one_of_them_twice(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(50, 9)) * np.geomspace(1e10, 1e-10, 9)[rng.permutation(9)]
    pca = PCA(whiten=True).fit(np.c_[X, X[:, 0]])
    np.testing.assert_allclose(pca.components_ @ pca.components_.T, np.eye(10), atol=1e-12)
    X[:, 0] *= 2**0.5
    steps = np.linalg.qr((X - X.mean(axis=0))[:, np.argsort(-X.std(axis=0))], "r").diagonal()
    rounding = 1e-28 * X[:, 0].var()  # of the two copies, which is all that their difference holds
    np.testing.assert_allclose(pca.explained_variance_, [*steps**2 / 49, 0], 0.01, rounding)


@pytest.mark.parametrize("span", [3e10, 3e16])
def test_few_wide_rows_beside_a_time(backend, rng, span):
    X = np.c_[rng.uniform(0, span, 30), 0.01 * rng.normal(size=(30, 4200))]
    time, rest = np.hsplit(X - X.mean(axis=0), [1])
    expected = true_variances(rest - time @ np.linalg.lstsq(time, rest)[0])[:3]
    found = PCA(4).fit(backend.put(X)).explained_variance_
    np.testing.assert_allclose(found[1:], expected, rtol=2e-3)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("least", [1e-3, 1e-5])
def test_float64_rows_reach_nearly_to_their_rounding(rng, way, least):
    X = rotated(rng, 1200, np.r_[np.geomspace(1, least, 13), 3e-12, 0, 0])
    found = WAYS[way](X, np.asarray).explained_variance_
    np.testing.assert_allclose(found[:14], true_variances(X)[:14], rtol=0.01)
    assert not found[14:].any()


@pytest.mark.parametrize("kind", ["time", "twins", "spectra"])
def test_few_wide_rows_of_low_rank_are_given_no_more_variance(backend, rng, kind):
    X = (rng.normal(size=(60, 10)) * np.geomspace(1, 0.01, 10)) @ rng.normal(size=(10, 4200)) + 5
    X[:, 0] = 1.7e9 + 86400 * np.arange(60)
    if kind == "twins":
        X += 0.01 * rng.normal(size=X.shape)
        X[-2:] = X[:2]
    elif kind == "spectra":
        X = np.exp(-(((np.linspace(0, 1, 4200) - rng.uniform(0.3, 0.7, (60, 1))) / 0.1) ** 2))
    expected, pca = true_variances(X), PCA(whiten=True).fit(backend.put(X))
    np.testing.assert_allclose(pca.explained_variance_, expected, 0.01, 1e-24 * expected[0])
    scores = pca.transform(X).var(axis=0, ddof=1)
    np.testing.assert_allclose(scores, pca.explained_variance_ > 0, atol=0.01)
    assert PCA(5).fit(X).noise_variance_ == pytest.approx(expected[5:].mean(), 1e-3)


def test_an_export_is_judged_by_each_score_s_own_size(rng):
    X = rng.normal(size=(2000, 1)) * 100 + 1e5 + [0, 0.05] * rng.normal(size=(2000, 2))
    PCA(1).fit(X).to_faiss()
    with pytest.raises(ValueError, match="mean is too large"):
        PCA().fit(X).to_faiss()


@pytest.mark.parametrize(("dtype", "last"), [("f4", 1e-4), ("f8", 1e-7)])
def test_passes_over_the_rows_leave_the_right_noise_variance(rng, dtype, last):
    X = (rng.normal(size=(12, 6)) * [1, 0.8, 0.5, last, last, last]) @ rng.normal(size=(6, 1600))
    expected = true_variances(X := X.astype(dtype))[3:].mean()
    assert PCA(3).fit(X).noise_variance_ == pytest.approx(expected, 1e-3, 0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [12, 18])
def test_a_float32_total_leaves_far_smaller_columns_their_variances(backend, rng, way, size):
    parts, small = (
        rng.lognormal(size, 1, (6000, 2)),
        rng.normal(size=(6000, 3)) * [3e-3, 1e-3, 1e-4],
    )
    X = np.c_[parts, parts.sum(axis=1), small].astype("f4")
    pca = WAYS[way](X, backend.put)
    expected = true_variances(X)[: pca.n_components_]
    np.testing.assert_allclose(pca.explained_variance_, expected, 0.01)
    assert fitted_of(pca).basis.is_noise.sum() <= 1  # the total's rounding
    assert pca.truncate(2).noise_variance_ == pytest.approx(true_variances(X)[2:].mean(), 0.01)


def test_a_scatter_alone_leaves_those_columns_their_variances(rng):
    """As a layer on a GPU has no more."""
    parts, small = rng.lognormal(18, 1, (6000, 2)), rng.normal(size=(6000, 2)) * [3e-3, 1e-3]
    moments = Moments().update(np.c_[parts, parts.sum(axis=1), small].astype("f4"))
    gathered = accumulator_of(moments)
    gathered.adopt(replace(gathered.total(), root=None), None)
    found = PCA().fit_moments(moments).explained_variance_
    np.testing.assert_allclose(found[2:4], true_variances(small), 0.01)


def test_wide_rows_are_whitened_beside_one_float32_total(rng):
    X = rng.normal(size=(60, 1800)) * 0.9 ** np.arange(1800).clip(0, 60)
    X[:, :2] = rng.uniform(0, 1e9, (60, 2))
    X[:, 2] = X[:, 0] + X[:, 1]
    scores = PCA(30, whiten=True).fit_transform(X.astype("f4"))
    assert np.isclose(scores.var(axis=0, ddof=1), 1, 0.02).sum() >= 29  # one is its rounding


@pytest.mark.parametrize("sizes", [[1e-8, 1e-32, 3e-33], [1e-12, 1e-50, 1e-120]])
def test_all_but_dead_columns_as_an_embedding_model_has(backend, rng, sizes):
    X = rng.normal(size=(2000, 20)) @ (np.eye(20) + 0.1 * rng.normal(size=(20, 20)))
    X[:, [3, 11, 7]] *= sizes
    scores = PCA(whiten=True).fit(backend.put(X)).transform(X)
    np.testing.assert_allclose(np.cov(scores.T), np.eye(20), atol=1e-3)
