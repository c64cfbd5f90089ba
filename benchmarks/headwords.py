"""Short queries for the glosses: words that WordNet defines, embedded by the same model."""

import numpy as np

from benchmarks.datasets import CACHE, MINILM, WORDNET

COUNT = 1000


def headwords():
    if not (path := CACHE / "headwords.npy").exists():
        from sentence_transformers import SentenceTransformer

        words = [
            line.split()[4].partition("(")[0].replace("_", " ")  # "(a)" marks an adjective's place
            for part in ("noun", "verb", "adj", "adv")
            for line in (WORDNET / f"data.{part}").read_text("utf-8").splitlines()
            if not line.startswith(" ")  # the licence header is indented
        ]
        chosen = np.random.default_rng(0).choice(sorted(set(words)), COUNT, replace=False)
        np.save(path, SentenceTransformer(MINILM, device="cpu").encode(chosen.tolist()))
    return np.load(path)
