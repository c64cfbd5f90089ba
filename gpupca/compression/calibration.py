"""Held-out rows as queries: how far a search must probe, and whether clusters find more."""

from dataclasses import replace

import numpy as np

from gpupca.backends.cpu.backend import CPU
from gpupca.base.dtypes import Floats, HostArray
from gpupca.base.ranges import slices
from gpupca.compression import rerank
from gpupca.compression.layouts import Clustered, Layout
from gpupca.compression.maps import Encoding, squared_errors
from gpupca.compression.search import CALIBRATED_HITS, EVERY_CLUSTER, Allowed, Corpus, search
from gpupca.inputs import Columns, Matrix, Rows

CANDIDATES = 30  # whatever is probed, the hits that matter are among so many of the best
BLENDED = 4  # rows to a blend
MOST_LOSSES = 0.007, 0.016  # of recall, with two standard errors added: for rows, and for blends
LEAST_PROBES = 8  # a query among near copies finds ten at once, and there may be nearer ones


def calibrated(
    layout: Clustered, rival: Layout | None, sample: HostArray, labels: HostArray, device: str
) -> Layout:
    """With the least margin that loses little; or the rival, unless this clearly finds more.

    The `labels` are of the sample's last rows, and the others were held out. Real queries often
    lie between the rows' clusters, so blends of the held-out rows are tried too.
    The true neighbours are taken to be the nearest of all that either layout finds.
    """
    queries, rows = np.split(sample, [len(sample) - len(labels)])
    own, k = queries.astype(np.float64), min(CALIBRATED_HITS, len(rows))
    blends = sum(np.roll(own - layout.origin, shift, 0) for shift in range(BLENDED))
    points = np.r_[own, (layout.origin + blends / BLENDED**0.5)[::2]]
    points = points[points.any(axis=1) | (layout.metric != "cosine")]
    points, n = rerank.as_encoded(points, layout.metric), len(own)
    scores, hits = _search(layout, points, _encoded(layout, rows, labels), device)
    if rival:
        codes = Encoding(rival, Columns(rows.shape[1]), device)(rows)
        pool = np.c_[hits[:n], _search(rival, own, codes, device)[1]]
        ours, theirs = np.hsplit(_are_neighbours(layout, own, rows, pool, k), 2)
        gains = ours[:, :k].mean(axis=1) - theirs[:, :k].mean(axis=1)
        if gains.mean() <= gains.std() / np.sqrt(n):
            return rival
    is_right = _are_neighbours(layout, points, rows, hits, k)
    needed = _margins(layout, points, labels[hits], scores[:, k - 1, None])
    for margin in np.quantile(needed, 1 - np.append(np.geomspace(0.3, 1e-4, 150), 0)).tolist():
        is_hit = (needed <= margin) & (np.cumsum(needed <= margin, axis=1) <= k)
        losses = (is_right[:, :k].sum(axis=1) - (is_hit & is_right).sum(axis=1)) / k
        kinds = zip(np.split(losses, [n]), MOST_LOSSES, strict=True)
        if all(x.mean() + 2 * x.std() / len(x) ** 0.5 <= most for x, most in kinds if len(x)):
            break
    energy = layout.energy(own).sum()
    loss = float(squared_errors(layout, own).sum() / energy) if energy else 0.0
    return replace(layout, probes=LEAST_PROBES, margin=margin, loss=loss)


def _search(
    layout: Layout, points: Floats, codes: HostArray, device: str
) -> tuple[Floats, HostArray]:
    corpus, allowed = Corpus(layout, Matrix(codes), device), Allowed(None, len(codes))
    return search(corpus, Matrix(points), CANDIDATES, allowed, EVERY_CLUSTER)


@np.errstate(all="ignore")
def _encoded(layout: Clustered, rows: HostArray, labels: HostArray) -> HostArray:
    """By k-means' own labels, since finding them is most of the work."""
    codes, dtype = (
        np.empty((len(rows), layout.size), np.uint8),
        layout.packing.grid.safe_dtype(rows.dtype),
    )
    for span in slices(len(rows), rerank.PAIR_VALUES // rows.shape[1]):
        layout.encoder(CPU, dtype, labels[span])(rows[span], codes[span])
    return codes


def _are_neighbours(
    layout: Layout, points: Floats, rows: HostArray, pool: HostArray, k: int
) -> HostArray:
    """Which are as near as the kth nearest of their query's pool, where a row may be twice."""
    picked = Rows.of(Matrix(rows)).picked(np.unique(pool))
    costs = rerank.exact_scores(picked, layout.metric, points, pool)
    costs *= 1 if layout.metric == "l2" else -1
    distinct = (c[np.unique(own, return_index=True)[1]] for c, own in zip(costs, pool, strict=True))
    bar = np.array([[np.sort(own)[k - 1]] for own in distinct])
    return np.asarray(costs <= bar + 1e-12 * np.abs(bar))


@np.errstate(all="ignore")
def _margins(layout: Clustered, points: Floats, labels: HostArray, bar: Floats) -> Floats:
    """At which each of these clusters is probed, given the kth score. c/probes.h has the rule."""
    steps, scales, stretches, _ = layout.centroids
    centroids, moved = steps * scales[:, None], points - layout.origin
    if layout.metric == "l2":
        gaps = (point - centroids[own] for point, own in zip(moved, labels, strict=True))
        needed = np.array([np.vecdot(gap, gap) for gap in gaps]) / bar
    else:
        ranks = -points @ ((centroids + layout.origin) * stretches[:, None]).T
        units = np.linalg.norm(moved if layout.metric == "cosine" else points, axis=1)
        needed = (np.take_along_axis(ranks, labels, axis=1) + bar) / units[:, None]
    return np.asarray(np.nan_to_num(needed).clip(0, 1e300))
