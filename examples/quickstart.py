"""Train small networks on the digits 0 to 5, wrap them, and show them the digits 6 to 9. Nothing is downloaded."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

from pe_wrap import ProbabilisticEnsemble, evaluate

torch.manual_seed(0)
images, labels = load_digits(return_X_y=True)
order = torch.randperm(len(images))
x, y = torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]
known, unseen = y < 6, x[y >= 6]
train, val, test = zip(x[known].tensor_split([500, 800]), y[known].tensor_split([500, 800]), strict=True)


def trained(x: Tensor, y: Tensor) -> nn.Module:
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 6))
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(200):
        optimiser.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimiser.step()
    return model


models = [trained(*train) for _ in range(5)]

pe = ProbabilisticEnsemble.from_models(models, train, val)
print(pe, end="\n\n")

for name, inputs in (("digits 0 to 5", test[0]), ("digits 6 to 9", unseen)):
    out = pe.predict(inputs)
    flagged = (out.novelty > 0.95).float().mean()
    print(f"{name}: epistemic {out.epistemic.mean():.3f}, aleatoric {out.aleatoric.mean():.3f}, flagged {flagged:.0%}")

report = evaluate(pe, test, ood={"digits 6 to 9": unseen})
print(f"\n{report}")
