"""One rank of test_distributed.py. Each case checks itself, against all the rows."""

import copy
import pickle
import sys
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from gpupca import PCA, Moments
from gpupca.torch import PCALayer, collect
from tests.support.reference import correlated, covariance, error


def new_layer(**options):
    return PCALayer(8, 3, precision="double", **options).to(X.device)


def of_rank(source, value):
    dist.broadcast_object_list(box := [value], source)
    return box[0]


def check(layer, rows, weights=None):
    pca = PCA(3).fit(rows.cpu(), sample_weight=weights)
    moments = layer.solve().to_pca().moments_
    assert (moments.count, moments.weight) == (len(rows), pytest.approx(pca.moments_.weight))
    np.testing.assert_allclose(layer.eval()(rows).cpu(), pca.transform(rows.cpu()), atol=1e-10)
    if layer.process_group is None:
        assert torch.equal(layer.statistics, of_rank(0, layer.statistics))


def uneven_ranks_and_bad_rows():
    layer = new_layer()
    if rank < 2:
        layer.update(X[490:500] if rank else X[:490])
    check(layer, X[:500])
    layer.forget(0.5)
    layer.update(X[500:][rank::world])
    if rank == world - 1:
        layer.update(X * torch.nan)
    with pytest.warns(RuntimeWarning, match="1 batch"):
        check(layer, X, np.repeat([0.5, 1], [500, 460]))


def any_ranks_checkpoint_at_any_step():
    def new_model():
        layer = new_layer(solve_every=3, momentum=0.2)
        return nn.parallel.DistributedDataParallel(nn.Sequential(layer, nn.Linear(3, 1).to(X)))

    model, straight = new_model(), new_model()
    for step, batch in enumerate(X.split(120)):
        for own in (model, straight):
            own(batch[rank::world]).sum().backward()
        state, model = of_rank(step % world, model.state_dict()), new_model()
        if step % 2 or not rank:  # DistributedDataParallel lets the first rank load alone
            model.load_state_dict(state)
        torch.testing.assert_close(
            state["module.0.weight"], straight.module[0].weight, check_device=False
        )
    check(model.module[0], X, np.repeat(0.8 ** np.arange(7, -1, -1), 120))


def checkpoints_between_update_and_sync():
    (layer := new_layer()).fit(X[:300][rank::world]).update(X[300:][rank::world])
    own, first = layer.state_dict(), of_rank(0, layer.state_dict())
    (resumed := new_layer()).load_state_dict(own)
    check(copy.deepcopy(resumed), X)
    for state in (first, None if rank else first):
        resumed = new_layer()
        if state:
            resumed.load_state_dict(state)
        with pytest.raises(RuntimeError, match="lacks other ranks' rows"):
            resumed.solve()
        check(resumed.fit(X[rank::world]), X)


def ranks_that_disagree():
    layer = new_layer().fit(X[rank::world])
    layer.forget(0.5 if rank else 1)
    with pytest.raises(RuntimeError, match=r"did not forget\(\) alike"):
        layer.sync()
    with pytest.raises(ValueError, match="different numbers of columns"):
        Moments().update(X[:, : 2 + rank]).across_ranks()


def groups():
    """The first rank is a pipeline stage of its own."""
    first, others = dist.new_group([0]), dist.new_group(list(range(1, world)))
    layer = new_layer(solve_every=2, process_group=others if rank else first)
    for batch in X.split(240) if rank else [X[:99]]:
        layer(batch[rank - 1 :: world - 1] if rank else batch)
        layer = pickle.loads(pickle.dumps(layer))
    check(layer, X if rank else X[:99])
    with pytest.raises(ValueError, match="not in this process_group"):
        new_layer(process_group=first if rank else others).solve()


def moments_of_activations():
    model, x = nn.ModuleDict({name: nn.Identity() for name in "abcde"}), X[rank::world] + 1e6
    with collect(model, nn.Identity) as found:
        model["a"](x), model["b"](x), model["c"](x if rank else x[:9])
        if rank == 1:
            model["d"](x)
    joined, rows = found.across_ranks(), (X + 1e6).cpu().numpy()
    assert list(joined) == list("abcd")
    assert joined["c"].count == len(X) - len(X[::world]) + 9
    for moments in (joined["a"], joined["b"], Moments().update(x).across_ranks()):
        matrix = moments.covariance(as_tensor=True)
        assert (matrix.device, torch.equal(matrix, matrix.T)) == (X.device, True)
        assert error(matrix.cpu().numpy(), covariance(rows)) <= 1e-12
    assert error(joined["d"].covariance(), covariance(rows[1::world])) <= 1e-12
    assert (found["a"].count, Moments().across_ranks().count) == (len(x), 0)


def faint_variances():
    rng = np.random.default_rng(0)
    plain, axes = rng.standard_normal((600, 8)), np.linalg.qr(rng.standard_normal((8, 8)))[0]
    for rows in (plain * np.geomspace(1, 1e-9, 8)) @ axes, plain + 1e8 * (np.c_[:600] % world):
        moments = Moments().update(torch.from_numpy(rows[rank::world]).to(X.device)).across_ranks()
        expected = np.linalg.svd(rows - rows.mean(axis=0), compute_uv=False) ** 2 / 599
        np.testing.assert_allclose(PCA().fit_moments(moments).explained_variance_, expected, 1e-3)


def fill_values_beside_a_total():
    rows = np.random.default_rng(0).standard_normal((600, 7))
    rows[100, :2] = 1e9
    rows = np.c_[rows, rows[:, 5] + rows[:, 6]].astype(np.float32)
    moments = Moments().update(torch.from_numpy(rows[rank::world]).to(X.device)).across_ranks()
    scores = PCA(whiten=True).fit_moments(moments).transform(rows)
    np.testing.assert_allclose(scores.var(axis=0), [1] * 7 + [0], atol=0.01)


def small_float32_variances():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((1800, 16)) * np.append(np.ones(15), 1e-4)
    rows = torch.from_numpy(rows @ np.linalg.qr(rng.standard_normal((16, 16)))[0]).to(X).float()
    layer = PCALayer(16, whiten=True, solve_every=10).to(X.device)
    for batch in rows.split(60):
        layer(batch[rank::world])
    np.testing.assert_allclose(layer.eval()(rows).T.cov().cpu(), np.eye(16), atol=0.01)


if __name__ == "__main__":
    meeting, rank, world, backend = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    X = torch.from_numpy(correlated(np.random.default_rng(0), 960, 8))
    if backend == "nccl":
        torch.cuda.set_device(rank)
        X = X.cuda()
    dist.init_process_group(backend, meeting, timedelta(seconds=60), world, rank)
    uneven_ranks_and_bad_rows()
    any_ranks_checkpoint_at_any_step()
    checkpoints_between_update_and_sync()
    ranks_that_disagree()
    groups()
    moments_of_activations()
    faint_variances()
    fill_values_beside_a_total()
    small_float32_variances()
    dist.destroy_process_group()
