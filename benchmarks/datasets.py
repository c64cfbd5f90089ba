"""Real embeddings for the benchmarks, built by name and kept in a cache folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupca.bench.rows import repeated

CACHE = Path(__file__).parent / ".cache"
WORDNET = Path("/usr/share/wordnet")  # Debian's wordnet-base; WordNet is Princeton University's
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TOKEN_TABLES = {
    "distilbert/distilgpt2": "transformer.wte.weight",
    "openai-community/gpt2": "wte.weight",
    MINILM: "embeddings.word_embeddings.weight",
}


def token_table(model: str) -> Path:
    """The .npy file of a model's input embeddings."""

    def download() -> NDArray[np.float32]:
        from huggingface_hub import hf_hub_download
        from safetensors import safe_open

        with safe_open(hf_hub_download(model, "model.safetensors"), "numpy") as weights:
            return weights.get_tensor(TOKEN_TABLES[model])

    return _cached(model.split("/")[1], download)


def glosses() -> Path:
    """The .npy file of WordNet's glosses, embedded by all-MiniLM-L6-v2."""

    def embed() -> NDArray[np.float32]:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(MINILM, device="cpu").encode(_gloss_texts(), batch_size=128)

    return _cached("all-glosses", embed)


def tf_idf(words: int) -> Any:
    """Every WordNet gloss, by its `words` commonest words."""
    import scipy.sparse
    from sklearn.feature_extraction.text import TfidfVectorizer

    return scipy.sparse.csr_array(TfidfVectorizer(max_features=words).fit_transform(_gloss_texts()))


def _gloss_texts() -> list[str]:
    if not WORDNET.exists():
        raise SystemExit("the glosses come from WordNet: apt-get install wordnet-base")
    return [
        line.partition("|")[2].strip()
        for part in ("noun", "verb", "adj", "adv")
        for line in (WORDNET / f"data.{part}").read_text("utf-8").splitlines()
        if not line.startswith(" ")  # the licence header is indented
    ]


def _cached(name: str, build: Callable[[], NDArray[np.float32]]) -> Path:
    path = CACHE / f"{name}.npy"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        np.save(path, build())
    return path


def real(name: str, n: int | None = None) -> NDArray[np.float32]:
    """The "glosses" or distilgpt2's "tokens", repeated to `n` rows."""
    rows = np.load(glosses() if name == "glosses" else token_table("distilbert/distilgpt2"))
    return repeated(rows, n or len(rows))
