"""The Arm kernels against what x86's gave and against NumPy. `.ci/check-arm` runs this."""

import os
from pathlib import Path

import numpy as np
import scipy.sparse

import gpupca
from gpupca.native import kernels

FIXTURES = Path(__file__).parents[1] / "fixtures"


def answers(kernel, codecs, X, S):
    os.environ["GPUPCA_KERNEL"] = kernel
    found = [codec.search(X[:20] + 0.3, codes, 7) for codec, codes in codecs]
    pca = gpupca.PCA(3).fit(S)
    return [rows for _, rows in found], [*(s for s, _ in found), pca.transform(S)]


def main():
    assert kernels.available() == ["neon", "plain", "numpy"], kernels.available()
    for metric in ("cosine", "ip", "l2"):
        with np.load(FIXTURES / "ec0109f/expected.npz") as expected:
            index = gpupca.load(FIXTURES / "ec0109f" / metric / "codec.safetensors")
            found = index.search(expected["rows"][:9], index.encode(expected["rows"]), 5)[1]
            np.testing.assert_array_equal(found, expected[f"{metric}_hits"])
    rng = np.random.default_rng(0)
    X = np.float32(rng.standard_normal((1203, 40)) * np.linspace(3, 0.3, 40) + 1)
    S = scipy.sparse.random(3000, 120, 0.05, "csr", np.float32, 0)
    codecs = [
        (codec := gpupca.Codec.fit(X, size, metric, clusters=clusters), codec.encode(X))
        for metric in ("cosine", "ip", "l2")
        for size, clusters in [(8, None), (13, 16), (27, None), (40, 37)]
    ]
    rows, values = answers("numpy", codecs, X, S)
    for kernel in ("neon", "plain"):
        own_rows, own_values = answers(kernel, codecs, X, S)
        np.testing.assert_array_equal(own_rows, rows)
        for own, expected in zip(own_values, values, strict=True):
            np.testing.assert_allclose(own, expected, 1e-4, 1e-5)
        print(kernel, "agrees")


if __name__ == "__main__":
    main()
