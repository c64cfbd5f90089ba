"""A clustered codec of format 3, which probed the same number of clusters for every query."""

from typing import Any

import numpy as np

# Its rows are not at hand to calibrate a margin on. Queries unlike the rows need this many times
# the clusters that it was calibrated for.
MORE_PROBES = 3


def upgraded(
    version: int, settings: dict[str, Any], tensors: dict[str, Any]
) -> tuple[int, dict[str, Any], dict[str, Any]]:
    """What is malformed is passed on as it is, for the reader to name."""
    if version != 3:
        return version, settings, tensors
    try:
        old, scales = settings["calibration"], tensors["centroid_scales"]
        probes = min(MORE_PROBES * old["probes"], len(scales))
        new = {"probes": probes, "margin": 0.0, "loss": old["loss"], "unit_step": 0}
        stretches = np.ones(len(scales))
        if settings["design"]["metric"] == "cosine":
            centroids = tensors["origin"] + tensors["centroid_steps"] * scales[:, None]
            stretches /= np.linalg.norm(centroids, axis=1).clip(1e-15)
    except (LookupError, TypeError, ValueError):
        return 4, settings, tensors
    return 4, settings | {"calibration": new}, tensors | {"centroid_stretches": stretches}
