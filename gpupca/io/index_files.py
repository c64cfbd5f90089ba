"""The names of an index's files, by which they are never read as rows nor overwritten."""

import re

MANIFEST = "gpupca-index.safetensors"
STORED = re.compile(r"[0-9a-f]{16}\.((codec|codes|residuals)\.safetensors|columns\.parquet)")


def is_index_file(name: str) -> bool:
    return name == MANIFEST or STORED.fullmatch(name) is not None
