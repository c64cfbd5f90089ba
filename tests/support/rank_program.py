"""One rank of test_distributed.py."""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from gpupca.torch import PCALayer


def main(folder, stage, rank, world, backend):
    device = f"cuda:{rank}" if backend == "nccl" else "cpu"
    # A plain call names no backend, and leaves the choice to PyTorch.
    named = None if backend == "nccl" else backend
    dist.init_process_group(named, f"file://{folder}/{stage}", rank=rank, world_size=world)
    X = torch.load(folder / "rows").to(device)
    layer = PCALayer(8, 3, precision="double").to(device)
    if stage == "first":  # rows 0 to 500, of which rank 1 has a few, and rank 2 none
        layer.update(X[:490] if rank == 0 else X[490:500] if rank == 1 else X[:0])
        layer.solve()
        layer.update(X[500:800][rank::world])
        if rank == 1:
            layer.update(X * torch.nan)
        model = torch.nn.Sequential(layer, torch.nn.Linear(3, 1, dtype=X.dtype, device=device))
        torch.nn.parallel.DistributedDataParallel(model)(X).sum().backward()
        layer.sync()
        torch.save(layer.state_dict(), folder / f"checkpoint{rank}")
    elif stage == "drifting":  # all start from rows 0 to 300, which one process had not synced
        layer.load_state_dict(torch.load(folder / "alone", weights_only=True))
        for step, batch in enumerate(X[300:].split(350)):
            layer.forget(0.5)
            layer.update(batch[rank::world])
            if step == 0:
                layer.solve()
        if rank == 1:
            layer.update(X * torch.nan)
    elif stage == "own":  # each has a checkpoint of its own rows, or none; and one forgets alone
        if rank:
            layer.load_state_dict(torch.load(folder / f"part{rank}", weights_only=True))
        else:
            layer.update(X * torch.nan)
            layer.forget(0.5)
    else:
        layer.load_state_dict(torch.load(folder / "checkpoint0", weights_only=True))
        layer.update(X[800:][rank::world])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer.solve().solve()
    said = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    torch.save((layer.cpu().state_dict(), said), folder / f"{stage}{rank}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), sys.argv[5])
