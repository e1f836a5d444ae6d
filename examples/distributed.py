"""Fit and calibrate with each process reading its own shard: torchrun --nproc-per-node 2 examples/distributed.py"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pe_wrap import ProbabilisticEnsemble

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

images, labels = load_digits(return_X_y=True)
x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
train, val = TensorDataset(x[:1200], y[:1200]), TensorDataset(x[1200:], y[1200:])

# Every rank needs the same weights. Usually each loads the same checkpoints; here rank 0 trains and broadcasts.
models = [nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)) for _ in range(3)]
for model in models:
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(200 if rank == 0 else 0):
        optimiser.zero_grad()
        F.cross_entropy(model(x[:1200]), y[:1200]).backward()
        optimiser.step()
    for tensor in model.state_dict().values():
        dist.broadcast(tensor, src=0)


def shard(data: TensorDataset) -> DataLoader:
    # Unlike DistributedSampler, a stride repeats no row to make the shards equal.
    return DataLoader(data, batch_size=128, sampler=range(rank, len(data), ranks))


pe = ProbabilisticEnsemble.from_models(models, shard(train), shard(val), process_group=dist.group.WORLD)
print(f"rank {rank}: spread {pe.spread:.4f}, temperature {pe.temperature:.4f}\n", end="")
dist.destroy_process_group()
