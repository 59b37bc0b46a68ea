"""Fits a small network across all the tasks of a gang, each with its own share of the data.

muster run --workers 2 --framework pytorch -- python train.py
muster run --workers 2 --gpu 4 --framework pytorch -- torchrun train.py
"""

import hashlib
import json
import os

import torch
from torch import distributed, nn


def main() -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpu else torch.device("cpu")
    distributed.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    print(f"rank {rank} of {ranks} on {device}")

    # Ranks differ in their data and first weights, so they end up equal only by really working together.
    torch.manual_seed(rank)
    inputs = torch.randn(512, 8, device=device)
    targets = inputs.sum(dim=1, keepdim=True).sin()
    network = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    losses = []
    for step in range(1, int(os.environ.get("STEPS", 200)) + 1):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 20 == 0:
            print(f"step {step:4}  loss {losses[-1]:.4f}")

    weights = repr(nn.utils.parameters_to_vector(model.parameters()).tolist())
    digest = hashlib.sha256(weights.encode()).hexdigest()[:16]
    print(json.dumps({"rank": rank, "first_loss": losses[0], "last_loss": losses[-1], "weights": digest}))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
