import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from gpupca import PCA, plot
from tests.support.reference import correlated

NAMES = [r"cost $\frac{ in $", "[b]old"]


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture
def frame(rng):
    return pd.DataFrame(correlated(rng, 12_000, 2), columns=NAMES)


def test_spectrum(ax, frame):
    pca = PCA().fit(frame)
    assert plot.spectrum(pca, ax=ax) is ax
    np.testing.assert_allclose(
        [bar.get_height() for bar in ax.patches], 100 * pca.explained_variance_ratio_
    )
    assert ax.figure.axes[1].lines[0].get_ydata()[-1] == pytest.approx(100)


def test_the_marked_angle_is_the_first_component(ax, frame):
    pca = PCA(ddof=0).fit(frame)
    curve, mark = plot.variance_by_angle(pca, NAMES, ax=ax).lines
    [[degrees, variance]] = mark.get_xydata()
    assert np.tan(np.radians(degrees)) == pytest.approx(
        pca.components_[0, 1] / pca.components_[0, 0]
    )
    assert variance == pytest.approx(pca.explained_variance_[0])
    assert abs(curve.get_xdata()[curve.get_ydata().argmax()] - degrees) <= 0.5


def test_scatter_samples_evenly_and_draws_the_axes(ax, frame):
    pca = PCA(ddof=0).fit(frame)
    plot.scatter(pca.moments_, np.array_split(frame.to_numpy(), 7), ax=ax)
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), frame[::4])
    ends = np.abs(pca.transform(np.concatenate([line.get_xydata() for line in ax.lines])))
    np.testing.assert_allclose(
        ends, 2 * np.diag(np.sqrt(pca.explained_variance_)).repeat(2, 0), atol=1e-9
    )


def test_scores_and_correlation(ax, frame):
    pca = PCA().fit(frame)
    points = plot.scores(pca, frame[:50], (1, 0), ax=ax).collections[0].get_offsets()
    np.testing.assert_allclose(points, pca.transform(frame[:50])[:, ::-1])
    np.testing.assert_allclose(plot.correlation(pca, ax=ax).images[0].get_array(), frame.corr())
    with pytest.raises(ValueError, match="two of the 2 columns"):
        plot.scores(pca, frame, (0, 2), ax=ax)


def test_recall(ax):
    plain, reranked = plot.recall([64, 32], [0.8, 0.5], [1, 0.9], ax=ax).lines
    assert (plain.get_xydata().tolist(), reranked.get_ydata().tolist()) == (
        [[32, 50], [64, 80]],
        [90, 100],
    )


@pytest.mark.parametrize("name", ["variance_by_angle", "scatter", "correlation"])
def test_feature_names_stay_text(ax, frame, name):
    getattr(plot, name)(PCA().fit(frame), *[frame] * (name == "scatter"), ax=ax)
    svg = io.StringIO()
    ax.figure.savefig(svg, format="svg")  # parsed as mathematics, the name would raise
    assert NAMES[0] in svg.getvalue()


def test_spectrum_marks_k_and_the_usual_shares(rng):
    X = np.linalg.qr(rng.standard_normal((50, 5)))[0] * np.sqrt([80, 10, 6, 3.5, 0.5])
    ax = plot.spectrum(PCA(center=False).fit(X), ax=Figure().add_subplot(), k=3)
    labels = [text.get_text() for text in ax.figure.axes[1].get_legend().get_texts()]
    assert labels == ["90% at 2", "95% at 3", "99% at 4", "k = 3"]
