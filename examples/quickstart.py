"""Train small networks on the digits 0 to 5, wrap them, and show them the digits 6 to 9. Nothing is downloaded."""

import matplotlib.pyplot as plt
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

# The picture has the first twelve rows of each set, as they come.
figure, rows = plt.subplots(2, 12, figsize=(10, 2.5), layout="constrained")
for axes, name, inputs in zip(rows, ("known digits", "unseen digits"), (test[0], unseen), strict=True):
    out = pe.predict(inputs)
    confidence, flagged = out.probs.amax(1), ~(out.novelty <= 0.95)
    print(f"{name:>13}: confidence {confidence.mean():.0%}, epistemic {out.epistemic.mean():.3f}", end=", ")
    print(f"flagged {flagged.float().mean():.0%}")
    for row, ax in enumerate(axes):
        ax.imshow(inputs[row].view(8, 8), cmap="Reds" if flagged[row] else "Greys")
        ax.set(xticks=[], yticks=[], xlabel="flagged" if flagged[row] else "", ylabel="" if row else name)
        ax.set_title(f"{out.labels[row]}: {confidence[row]:.0%}", fontsize="medium")
figure.savefig("digits.png", dpi=90)

figures = evaluate(pe, test, ood={"unseen": unseen}).to_dict()
for method, score in (("pe_wrap", "novelty_score"), ("temperature-scaled", "total")):
    nll, auroc = figures["test"][method]["nll"], figures["ood"]["unseen"][method][score]["auroc"]
    print(f"{method:>18}: test NLL {nll:.3f}, AUROC of {score} {auroc:.3f}")
