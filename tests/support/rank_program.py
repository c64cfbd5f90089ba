"""One rank of test_distributed.py."""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from gpupca.torch import PCALayer


def main(folder, stage, rank, world, backend):
    device = f"cuda:{rank}" if backend == "nccl" else "cpu"
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, f"file://{folder}/{stage}", rank=rank, world_size=world)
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
    else:
        layer.load_state_dict(torch.load(folder / "checkpoint0", weights_only=True))
        layer.update(X[800:][rank::world])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer.solve().solve()
    skipped = [str(warning.message) for warning in caught if "skipped" in str(warning.message)]
    torch.save((layer.cpu().state_dict(), skipped), folder / f"{stage}{rank}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), sys.argv[5])
