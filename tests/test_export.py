"""Models that normalise, and what is shipped: ONNX, sentence-transformers, int8 and bits."""

import json
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import gpupca
from gpupca import PCA, cli
from tests.compression.test_search import recall
from tests.support import ROOT
from tests.support.reference import assert_same_fit, correlated


def unit(X):
    return X / np.linalg.norm(X, axis=1, keepdims=True)


def nearest(rows):
    return np.argsort(-(1.0 * rows[:100]) @ rows.T)[:, 1:11]


def run(line, status=0):
    assert cli.run(line.split()) == status


@pytest.fixture
def X(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X = correlated(rng, 900, 64, np.float32, offset=1) * np.float32(rng.uniform(1, 9, (900, 1)))
    np.save("rows.npy", X)
    return X


def test_normalize_is_part_of_the_model(backend, X):
    X = X[:, :8].astype(np.float64)
    pca, expected = PCA(3, normalize=True).fit(backend.put(X)), PCA(3).fit(unit(X))
    assert_same_fit(pca, expected, 1e-10)
    assert_same_fit(PCA(3, normalize=True).partial_fit(X[:9]).partial_fit(X[9:]), expected, 1e-10)
    pca.save("model")
    scores = gpupca.load("model").transform(backend.put(np.r_[X, 0 * X[:1]]))
    np.testing.assert_allclose(
        backend.get(scores), expected.transform(np.r_[unit(X), 0 * X[:1]]), atol=1e-9
    )
    assert pca.score(X) == pytest.approx(expected.score(unit(X)))


def test_normalizing_sparse_rows():
    S = scipy.sparse.random(300, 200, 0.05, "csr", random_state=0)
    pca = PCA(3, normalize=True).fit(S)
    np.testing.assert_allclose(pca.transform(S), pca.transform(S.toarray()), atol=1e-12)


def test_what_cannot_prepare_its_rows_is_refused(X):
    with pytest.raises(ValueError, match=r"normalizes .*to_faiss\(index\)"):
        PCA(3, normalize=True).fit(X).to_faiss()
    with pytest.raises(ValueError, match="cannot fill missing values"):
        PCA(3, missing="mean").fit(X).to_sentence_transformers()
    run("fit rows.npy -o plain")
    run("fit rows.npy --normalize -o unit")
    PCA().fit(unit(X)).save("earlier")
    run("merge unit earlier -o both")
    run("merge unit plain -o both", 1)


@pytest.mark.parametrize("fit", ["", "--normalize --whiten", "--standardize --missing mean"])
@pytest.mark.parametrize("scaling", ["", "--normalize"])
def test_onnx_equals_transform(X, fit, scaling):
    X += 1000 * (not fit)
    X[3, 5] = np.nan if "missing" in fit else X[3, 5]
    np.save("rows.npy", X)
    run(f"fit rows.npy -k 5 {fit} -o model")
    run(f"transform model rows.npy {scaling} -o scores.npy")
    run(f"export model {scaling} -o model.onnx")
    [found] = (
        pytest.importorskip("onnxruntime")
        .InferenceSession("model.onnx")
        .run(["scores"], {"rows": X})
    )
    np.testing.assert_allclose(found, np.load("scores.npy"), atol=1e-5 * np.abs(found).max())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_sentence_transformers(X, rng, monkeypatch, capsys):
    import tokenizers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{j}": j for j in range(900)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    SentenceTransformer(modules=[StaticEmbedding(words, X)]).save("full", create_model_card=False)
    sentences = [" ".join(f"w{j}" for j in rng.integers(900, size=5)) for _ in range(300)]
    full = SentenceTransformer("full").encode(sentences)
    for normalize in (False, True):
        pca, model = PCA(6, whiten=True, normalize=normalize).fit(full), SentenceTransformer("full")
        model.append(pca.to_sentence_transformers())
        model.save(f"small{normalize}", create_model_card=False)
        np.save(f"small{normalize}.npy", pca.transform(full))
    program = (
        "import sys, numpy; sys.modules['gpupca'] = None; import sentence_transformers as st\n"
        "for name in ('smallFalse', 'smallTrue'):\n"
        "    found = st.SentenceTransformer(name).encode_query(sys.argv[1:])\n"
        "    numpy.testing.assert_allclose(found, numpy.load(name + '.npy'), atol=1e-4)"
    )
    subprocess.run([sys.executable, "-c", program, *sentences], check=True)
    with open("corpus.txt", "w") as file:
        file.write("\n".join(sentences))
    monkeypatch.setattr(sys, "argv", ["", "full", "corpus.txt", "smaller"])
    runpy.run_path(str(ROOT / "examples/smaller_sentence_model.py"))
    assert "16 of 64 dimensions keep" in capsys.readouterr().out


def test_int8_and_bits_keep_the_neighbours_and_match_later_rows(X):
    run("fit rows.npy -k 44 --normalize -o model")
    pca = gpupca.load("model")
    truth, found = nearest(unit(pca.transform(X))), {}
    for dtype in ("int8", "bits"):
        run(f"transform model rows.npy --dtype {dtype} --normalize -o out.npy --force")
        found[dtype] = np.load("out.npy")
        later = pca.quantize(X[700:] * 2, dtype, normalize=True)
        assert (later != found[dtype][700:]).mean() < 1e-3
    assert (found["int8"].dtype, found["bits"].shape) == (np.int8, (900, 6))
    assert recall(nearest(found["int8"]), truth) > 0.9
    unrotated = recall(nearest(np.sign(pca.transform(X))), truth)
    assert recall(nearest(2.0 * np.unpackbits(found["bits"], 1, 44) - 1), truth) > unrotated + 0.05
    assert 15 < pca.quantize(X).std() < 27


def test_stored_model_of_format_2_and_its_quantised_scores():
    folder = ROOT / "tests/fixtures/v2"
    pca = gpupca.load(folder / "model.safetensors")
    with np.load(folder / "model_expected.npz") as expected:
        np.testing.assert_allclose(pca.transform(expected["rows"]), expected["scores"], atol=1e-12)
        for dtype in ("int8", "bits"):
            np.testing.assert_array_equal(pca.quantize(expected["rows"], dtype), expected[dtype])
    assert (pca.normalize, pca.missing, pca.n_filled_) == (True, "mean", 1)


def test_evaluate_measures_narrow_dtypes_and_aims_after_reranking(X, capsys):
    def report(options):
        run(f"evaluate rows.npy --json {options}")
        return json.loads(capsys.readouterr().out)

    found = report("--dims 32 --dtype float16,int8,bits")
    [plain], narrow = found["dims"], {name: own for name, [own] in found["dtypes"].items()}
    assert [own["bytes_per_vector"] for own in narrow.values()] == [64, 32, 4]
    assert narrow["float16"]["recall"] == pytest.approx(plain["recall"], abs=0.01)
    assert narrow["bits"]["recall"] < narrow["int8"]["recall"] > plain["recall"] - 0.05
    assert (
        report("--recall 0.9 --reranked")["fewest_bytes"] < report("--recall 0.9")["fewest_bytes"]
    )
    run("evaluate rows.npy --bytes 4,8 --dtype int8,bits --plot sheet.png")
    assert "bits, 64 dims" in capsys.readouterr().out


def test_int8_refuses_a_row_that_it_would_clip_and_names_the_reach_that_holds_it(X, capsys):
    X[700] *= 40
    pca = PCA(8).fit(X)
    with pytest.raises(ValueError, match=r"clip row 700\b.* reach=(\d+)") as refusal:
        pca.quantize(X)
    reach = int(re.search(r"reach=(\d+)", str(refusal.value))[1])
    stored, scores = pca.quantize(X, reach=reach).astype(float), pca.transform(X)
    found, expected = (np.linalg.norm(own[700]) / np.linalg.norm(own) for own in (stored, scores))
    assert found == pytest.approx(expected, rel=0.01)
    pca.save("model")
    np.save("rows.npy", X)
    run("transform model rows.npy --dtype int8 -o out.npy", 1)
    assert "row 700" in capsys.readouterr().err
    run(f"transform model rows.npy --dtype int8 --reach {reach} -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), stored)


def test_a_linear_export_refuses_a_mean_that_would_cancel_its_scores(rng):
    faiss = pytest.importorskip("faiss")
    X = correlated(rng, 200, 8, np.float32)
    found = (pca := PCA(3).fit(X + 1e3)).to_faiss().apply(X + 1e3)
    np.testing.assert_allclose(found, pca.transform(X + 1e3), atol=0.01)
    with pytest.raises(ValueError, match=r"mean is too large.*to_onnx"):
        (pca := PCA(3).fit(X + 1e6)).to_faiss()
    (index := pca.to_faiss(faiss.IndexFlatL2(3))).add(X + 1e6)
    found = faiss.downcast_index(index.index).reconstruct_n()
    np.testing.assert_allclose(found, pca.transform(X + 1e6), atol=1e-4)


def test_faiss_restores_rows_as_the_model_does_or_refuses(rng):
    faiss = pytest.importorskip("faiss")
    pca = PCA(3).fit(X := correlated(rng, 200, 8, np.float32))
    (index := pca.to_faiss(faiss.IndexFlatL2(3))).add(X)
    index = faiss.deserialize_index(faiss.serialize_index(index))
    restored = pca.inverse_transform(scores := pca.transform(X))
    np.testing.assert_allclose(index.reconstruct_n(), restored, atol=1e-4)
    with pytest.raises(RuntimeError, match="orthonormal"):
        pca.to_faiss().reverse_transform(scores)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_sentence_module_takes_embeddings_of_16_bits(X, dtype):
    torch, _ = map(pytest.importorskip, ["torch", "sentence_transformers"])
    pca, rows = PCA(3).fit(X), torch.from_numpy(X).to(getattr(torch, dtype))
    found = pca.to_sentence_transformers()({"sentence_embedding": rows})["sentence_embedding"]
    np.testing.assert_allclose(found.detach(), pca.transform(rows.float()), atol=1e-3)
