"""One of two ranks that train by the usual libraries. test_distributed.py runs this."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.data import DataLoader

from gpupca.torch import PCALayer
from tests.support.reference import correlated, covariance, error

X = torch.from_numpy(correlated(np.random.default_rng(0), 160, 12, np.float32, offset=30))


class Config(transformers.PretrainedConfig):
    every = None


class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.head = nn.Linear(4, 2)
        self.pca = PCALayer(12, 4, whiten=True, solve_every=config.every)
        self.post_init()

    def forward(self, x):
        return {"loss": self.head(self.pca(x)).square().mean()}


def plain_model(every=1):
    return nn.Sequential(PCALayer(12, 4, whiten=True, solve_every=every), nn.Linear(4, 2))


def check(layer, passes):
    moments = layer.solve().to_pca().moments_
    assert moments.count == passes * len(X), moments.count
    assert error(moments.covariance(), covariance(X)) < 1e-6


def by_trainer(folder):
    for epochs in (1, 2):
        model = Model(Config(every=3))
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=epochs,
            per_device_train_batch_size=20,
            save_strategy="epoch",
            use_cpu=True,
            ddp_backend="gloo",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=[{"x": x} for x in X])
        trainer.train(resume_from_checkpoint=epochs > 1)
        dist.barrier()
    check(model.pca, 2)


def by_accelerate(folder):
    import accelerate

    for is_resumed in (False, True):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, loader = accelerator.prepare(plain_model(), DataLoader(X, 20))
        optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.01))
        model.module[0].solve_at(optimizer)
        if is_resumed:
            accelerator.load_state(folder)
        for x in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(x).sum())
                optimizer.step()
        assert model.module[0]._steps == 2 + 2 * is_resumed
        accelerator.save_state(folder)
        dist.barrier()
    check(model.module[0], 2)


def by_lightning(folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = plain_model()

        def training_step(self, x, _):
            return self.model(x).square().mean()

        def validation_step(self, x, _):
            assert self.model(x).isfinite().all()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    for epochs in (1, 2):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=epochs, **quiet
        )
        module, last = Module(), folder / "last" if epochs > 1 else None
        trainer.fit(module, DataLoader(X, 20), DataLoader(X, 20), ckpt_path=last)
        trainer.save_checkpoint(folder / "last")
    check(module.model[0], 2)


def by_distributed_checkpoint(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states

    model, own = plain_model(None), X[dist.get_rank() :: 2]
    model[0].update(own)
    for name in ("unsynced", "synced"):
        dcp.save(states.get_model_state_dict(model), checkpoint_id=folder / name)
        state = states.get_model_state_dict(again := plain_model(None))
        dcp.load(state, checkpoint_id=folder / name)
        states.set_model_state_dict(again, state)
        with pytest.raises(RuntimeError, match="lacks") if name == "unsynced" else nullcontext():
            again[0].sync()
        model[0].sync()
    check(again[0], 1)


def by_fsdp(folder):
    from torch.distributed import fsdp
    from torch.distributed.checkpoint import state_dict as states

    narrow = fsdp.MixedPrecision(buffer_dtype=torch.bfloat16)
    first = fsdp.FullyShardedDataParallel(
        plain_model(), mixed_precision=narrow, device_id=torch.device("cpu")
    )
    mesh = dist.init_device_mesh("cpu", (2,))
    for model in (first, fsdp.fully_shard(plain_model(), mesh=mesh)):
        for x in X[dist.get_rank() :: 2].split(20):
            model(x).sum().backward()
        whole = states.get_model_state_dict(
            model, options=states.StateDictOptions(full_state_dict=True)
        )
        (again := plain_model()).load_state_dict(whole)
        assert (again.eval()[0](X).T.cov() - torch.eye(4)).abs().max() < 1e-3
        check(again[0], 1)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for job in (by_distributed_checkpoint, by_fsdp, by_accelerate, by_trainer, by_lightning):
        job(Path(sys.argv[1], job.__name__))
        os.write(1, f" {job.__name__} passed\n".encode())  # at once, or the ranks would mix
