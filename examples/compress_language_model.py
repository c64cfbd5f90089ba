"""Replace distilgpt2's linear layers by products of two thin ones, in two ways.

A plain SVD keeps the weights close. With the second moment H = LLᵀ of a layer's inputs, the SVD of
LᵀW keeps its outputs close instead, as SVD-LLM does.

python examples/compress_language_model.py TEXT_FILE [--keep 0.5] [--blocks 6] [--tokens 8192]
"""

import argparse
import copy
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer: y = x W + b

import gpupca.torch

MODEL, LENGTH = "distilbert/distilgpt2", 128


def factored(layer, keep, second_moment=None):
    """The best such product with `keep` of the weights. It is x W V Vᵀ, so nothing is inverted."""
    weight = layer.weight.double()  # (inputs, outputs)
    rank = int(keep * weight.numel() / sum(weight.shape))
    weighed = weight if second_moment is None else second_moment @ weight
    if len(weight) >= weight.shape[1]:
        vectors = torch.linalg.eigh(weight.T @ weighed).eigenvectors[:, -rank:]
    else:  # the outputs lie in a smaller space, so solve within that
        basis = torch.linalg.qr(weight.T).Q
        inner = (weight @ basis).T @ (weighed @ basis)
        vectors = basis @ torch.linalg.eigh(inner).eigenvectors[:, -rank:]
    down, up = nn.Linear(len(weight), rank, bias=False), nn.Linear(rank, len(vectors))
    down.weight.data, up.weight.data = (weight @ vectors).T.float(), vectors.float()
    up.bias = layer.bias
    return nn.Sequential(down, up)


def perplexity(model, batches):
    losses = [model(batch, labels=batch).loss for batch in batches]
    return torch.stack(losses).mean().exp()


@torch.no_grad()
def main(text_file, keep, blocks, tokens):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
    text = Path(text_file).read_text("utf-8")[: 20 * tokens]
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids
    if ids.numel() < (wanted := (tokens + tokens // 4) // LENGTH * LENGTH):
        raise SystemExit(f"the text has {ids.numel():,} tokens, and {wanted:,} are needed")
    sequences = ids[0, :wanted].view(-1, LENGTH).to(device)
    calibration, held_out = sequences[: tokens // LENGTH], sequences[tokens // LENGTH :].split(1)

    def is_chosen(name, module):
        return isinstance(module, Conv1D) and int(name.split(".")[2]) < blocks

    with gpupca.torch.collect(model, is_chosen) as found:
        for batch in calibration.split(8):
            model.transformer(batch)

    print(f"perplexity, with {keep:.0%} of the weights of {len(found)} layers")
    print(f"unchanged   {perplexity(model, held_out):10.1f}")
    for label in ("plain SVD", "by collect"):
        smaller = copy.deepcopy(model)
        for name in found:
            moment = found[name].second_moment(as_tensor=True) if label == "by collect" else None
            smaller.set_submodule(name, factored(model.get_submodule(name), keep, moment))
        print(f"{label:<12}{perplexity(smaller, held_out):10.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file", help="the first tokens calibrate, and the next are scored")
    parser.add_argument("--keep", type=float, default=0.5, help="the share of each layer's weights")
    parser.add_argument("--blocks", type=int, default=6, help="how many to compress")
    parser.add_argument("--tokens", type=int, default=8192, help="to calibrate on")
    main(**vars(parser.parse_args()))
