import pickle

import numpy as np
import pytest
import scipy.stats
import torch

import gpupca
from gpupca import PCA, Codec
from gpupca.compression.layouts import levels
from tests.support.reference import correlated

METRICS = ["cosine", "ip", "l2"]


def unit(X):
    return X / np.linalg.norm(X, axis=1, keepdims=True)


def exact_scores(queries, rows, metric):
    queries, rows = queries.astype(np.float64), rows.astype(np.float64)
    if metric == "l2":
        return ((queries[:, None] - rows) ** 2).sum(axis=2)
    return unit(queries) @ unit(rows).T if metric == "cosine" else queries @ rows.T


def ranked(scores, metric):
    return np.argsort(scores if metric == "l2" else -scores, axis=1, kind="stable")


@pytest.fixture
def X(rng):
    return correlated(rng, 1500, 24, np.float32, offset=1)


def test_levels_match_the_published_table():
    """Max, "Quantizing for minimum distortion" (1960)."""
    np.testing.assert_allclose(levels.gaussian_levels(2)[0][2:], [0.4528, 1.510], rtol=1e-3)
    errors = [levels.gaussian_levels(bits)[1] for bits in range(5)]
    np.testing.assert_allclose(errors, [1, 0.3634, 0.1175, 0.03454, 0.009497], rtol=1e-3)


def test_finest_levels_are_the_means_of_their_cells():
    found = levels.gaussian_levels(8)[0]
    edges = np.r_[-np.inf, (found[1:] + found[:-1]) / 2, np.inf]
    np.testing.assert_allclose(found, scipy.stats.truncnorm.mean(edges[:-1], edges[1:]), atol=1e-8)


def test_a_bit_for_each_factor_of_four_in_variance():
    variances = 4.0 ** -np.array([0, 1, 2, 3, 12])
    assert levels.share_bits(variances, 22).tolist() == [7, 6, 5, 4, 0]
    assert levels.share_bits(variances, 99).tolist() == [8] * 5


@pytest.mark.parametrize("size", [1, 7, 13, 24])
def test_codes_are_the_nearest_levels_packed_from_the_low_bit(backend, X, size, monkeypatch):
    monkeypatch.setattr("gpupca.compression.layouts.MIN_GAIN_BYTES", 99)  # format 1, at any size
    codec = Codec.fit(X, size, "l2")
    design, codes = codec._layout, backend.get(codec.encode(backend.put(X)))
    assert (codes.shape, codes.dtype, design.bits.sum()) == ((1500, size), np.uint8, 8 * size)
    stream = np.unpackbits(codes, axis=1, bitorder="little")
    wanted = (X - design.origin) @ design.axes.T / design.spreads
    stored = np.empty_like(wanted)
    for j, field in enumerate(np.split(stream, np.cumsum(design.bits)[:-1], axis=1)):
        table = levels.gaussian_levels(field.shape[1])[0]
        stored[:, j] = table[field @ (1 << np.arange(field.shape[1]))]
        nearest = np.abs(wanted[:, [j]] - table).min(axis=1)
        assert (np.abs(wanted[:, j] - stored[:, j]) <= nearest + 0.003).all()  # one grid cell
    expected = design.origin + (stored * design.spreads) @ design.axes
    np.testing.assert_allclose(codec.decode(codes), expected, atol=1e-5)


@pytest.mark.parametrize("metric", METRICS)
def test_more_bytes_lose_less(backend, X, metric):
    target, losses = unit(X) if metric == "cosine" else X, []
    for size in (1, 4, 12, 24):
        codec = Codec.fit(X, size, metric)
        losses.append(
            ((codec.decode(codec.encode(X)) - target) ** 2).sum() / target.var(0).sum() / 1500
        )
    assert losses == sorted(losses, reverse=True)
    assert losses[2] < 0.01  # 4 bits a component leave 0.95% of a Gaussian, if not shared out
    assert losses[3] < 2e-4


@pytest.mark.parametrize("metric", METRICS)
def test_search_is_exact_over_the_decoded_rows(backend, X, metric, monkeypatch):
    monkeypatch.setattr("gpupca.compression.scan.block_rows", lambda *_: 97)
    monkeypatch.setattr("gpupca.compression.scan.QUERY_ROWS", 16)
    codec, queries = Codec.fit(X[40:], 9, metric), 1.5 * X[:40]
    codes = codec.encode(X[40:])
    scores, indices = map(backend.get, codec.search(backend.put(queries), backend.put(codes), k=7))
    everything = exact_scores(queries, codec.decode(codes), metric)
    best = np.take_along_axis(everything, ranked(everything, metric)[:, :7], 1)
    assert (scores.dtype, indices.dtype) == (np.float32, np.int64)
    np.testing.assert_allclose(scores, best, rtol=1e-5)
    np.testing.assert_allclose(np.take_along_axis(everything, indices, 1), best, rtol=1e-5)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("offset", [0, 30])
def test_finds_true_neighbours_whatever_the_mean(backend, rng, metric, offset):
    X = correlated(rng, 2100, 32, np.float32, offset=offset)
    codec = Codec.fit(X[100:], 16, metric)
    found = codec.search(X[:100], codec.encode(X[100:]))[1]
    truth = ranked(exact_scores(X[:100], X[100:], metric), metric)[:, :10]
    assert (found[:, :, None] == truth[:, None]).sum() / truth.size > 0.85


def test_cosine_search_keeps_its_order_at_a_huge_mean(backend, rng):
    X = correlated(rng, 1000, 16, np.float32, offset=3000)
    codec = Codec.fit(X, 12)
    narrow, wide = (codec.search(X[:50].astype(t), codec.encode(X))[1] for t in ("f4", "f8"))
    assert (narrow == wide).mean() > 0.99


def test_cosine_ignores_length_and_needs_a_model_of_unit_rows(backend, X, rng):
    codec = Codec.fit(X, 8)
    powers_of_two = np.float32(2) ** rng.integers(-20, 20, (1500, 1), np.int8)
    np.testing.assert_array_equal(codec.encode(X * powers_of_two), codec.encode(X))
    np.testing.assert_allclose(np.linalg.norm(codec.decode(codec.encode(X)), axis=1), 1, 1e-5)
    from_model = Codec(PCA(2, whiten=True, standardize=True).fit(unit(X)), 8)
    assert (from_model.encode(X) == codec.encode(X)).mean() > 0.98
    with pytest.raises(ValueError, match="unit rows"):
        Codec(PCA().fit(X), 8)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("d", [1, 5])
def test_rows_that_are_all_the_same(backend, metric, d):
    X = np.tile(np.arange(1.0, d + 1, dtype=np.float32), (20, 1))
    codec = Codec.fit(X, d, metric)
    codes = codec.encode(X)
    np.testing.assert_allclose(codec.decode(codes), unit(X) if metric == "cosine" else X, 1e-5)
    assert codec.search(X[:2], codes, k=50)[1].tolist() == [list(range(20))] * 2


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8])
def test_other_dtypes_give_the_codes_of_their_values(backend, X, metric, dtype):
    X = (5 * X).astype(dtype)
    codec = Codec.fit(X, 6, metric)
    assert (codec.encode(X) == codec.encode(X.astype(np.float32))).mean() > 0.995


@pytest.mark.parametrize("metric", ["ip", "l2"])
def test_search_at_a_tiny_scale(backend, X, metric):
    def neighbours(X):
        codec = Codec.fit(X, 12, metric)
        return codec.search(X[:20], codec.encode(X), k=3)[1]

    assert (neighbours(X * np.float32(2**-90)) == neighbours(X)).mean() > 0.9


def test_answers_in_kind(backend, X):
    codec = Codec.fit(backend.put_tensor(torch.from_numpy(X)), 6)
    tensor = backend.put_tensor(torch.from_numpy(X[:50]))
    codes = codec.encode(tensor)
    for result in (codes, codec.decode(codes), *codec.search(tensor, codes, k=1)):
        assert (isinstance(result, torch.Tensor), result.is_cuda) == (True, tensor.is_cuda)
    assert result.cpu().ravel().tolist() == list(range(50))
    assert codec.encode(X[:0]).shape == (0, 6)
    assert codec.search(X[:3], codec.encode(X[:0]))[0].shape == (3, 0)


@pytest.mark.parametrize("metric", METRICS)
def test_saved_and_pickled(backend, X, metric, tmp_path):
    codec = Codec.fit(np.array_split(X, 3), 5, metric)
    codec.save(tmp_path / "codec")
    codes = codec.encode(X)
    for twin in (gpupca.load(tmp_path / "codec"), pickle.loads(pickle.dumps(codec))):
        assert (twin.metric, twin.bytes_per_vector) == (metric, 5)
        np.testing.assert_array_equal(twin.encode(X), codes)
        np.testing.assert_array_equal(twin.decode(codes), codec.decode(codes))


@pytest.mark.parametrize(
    ("metric", "value", "message"),
    [
        *((metric, np.nan, "row 77 holds NaN") for metric in METRICS),
        ("l2", np.inf, "row 77 holds infinity"),
        ("cosine", 0, "row 77 is all zeros"),
        ("cosine", 1e30, "length of row 77"),
    ],
)
def test_bad_row_is_named(backend, X, metric, value, message):
    codec = Codec.fit(X, 4, metric)
    codes = codec.encode(X)
    X[77] = value
    for call in (
        codec.encode,
        lambda X: Codec.fit(np.split(X, 30), 4, metric),
        lambda X: codec.search(X, codes),
    ):
        with pytest.raises(ValueError, match=message):
            call(X)


def test_bad_arguments(X):
    codec = Codec.fit(X, 4)
    codes = codec.encode(X)
    for call, message in [
        (lambda: Codec.fit(X, 25), "at most 24 bytes"),
        (lambda: Codec.fit(X, 0), "positive whole"),
        (lambda: Codec.fit(X, 4, "dot"), "metric"),
        (lambda: Codec.fit(X[:0], 4), "no rows"),
        (lambda: codec.encode(X[:, :5]), "5 features"),
        (lambda: codec.decode(codes[:, :3]), "3 bytes a row"),
        (lambda: codec.decode([codes.astype(int)]), "uint8"),
        (lambda: codec.search(X, codes, k=0), "positive whole"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("options", [{}, {"whiten": True}, {"standardize": True}], ids=str)
def test_to_faiss(X, options):
    faiss = pytest.importorskip("faiss")
    pca = PCA(6, **options).fit(X)
    np.testing.assert_allclose(pca.to_faiss().apply(X), pca.transform(X), atol=1e-5)
    index = faiss.IndexPreTransform(pca.to_faiss(), faiss.IndexFlatL2(6))
    index.add(X)
    index = faiss.deserialize_index(faiss.serialize_index(index))
    scores = pca.transform(X)
    expected = ranked(exact_scores(scores[:9], scores, "l2"), "l2")[:, :3]
    np.testing.assert_array_equal(index.search(X[:9], 3)[1], expected)
