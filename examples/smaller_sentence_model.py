"""From a corpus to a sentence-transformers model with a quarter of the dimensions.

python examples/smaller_sentence_model.py sentence-transformers/all-MiniLM-L6-v2 corpus.txt smaller
"""

import sys
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

import gpupca

name, corpus, output = sys.argv[1:]
model, sentences = SentenceTransformer(name), Path(corpus).read_text("utf-8").splitlines()
full = model.encode(sentences, normalize_embeddings=True)

# Centring would change cosines.
pca = gpupca.PCA(full.shape[1] // 4, center=False, normalize=True).fit(full)
model.append(pca.to_sentence_transformers(normalize=True))
model.save(output, create_model_card=False)

small = SentenceTransformer(output).encode(sentences)  # which needs no gpupca
before, after = (np.argsort(-rows[:200] @ rows.T)[:, 1:11] for rows in (full, small))
kept = (before[:, :, None] == after[:, None]).any(axis=2).mean()
print(f"{small.shape[1]} of {full.shape[1]} dimensions keep {kept:.0%} of the ten nearest")
