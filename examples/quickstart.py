"""Five networks read handwritten digits, until the scanner slips by one pixel. Flag that, notice it, and adapt to it.

The digits come with scikit-learn, and the fault is simulated. An argument, if there is one, is the seed.
"""

import sys

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

from pe_wrap import Monitor, ProbabilisticEnsemble

torch.manual_seed(int(sys.argv[1]) if sys.argv[1:] else 0)
images, labels = load_digits(return_X_y=True)
order, ends = torch.randperm(len(images)), [600, 1000, 1200]
x, y = torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]
train, val, (new_x, new_y), (test_x, test_y) = zip(x.tensor_split(ends), y.tensor_split(ends), strict=True)


def trained(x: Tensor, y: Tensor) -> nn.Module:
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(200):
        optimiser.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimiser.step()
    return model


def slipped(x: Tensor) -> Tensor:
    return x.view(-1, 8, 8).roll(1, dims=2).flatten(1)


models = [trained(*train) for _ in range(5)]

# Wrap, and predict.
pe = ProbabilisticEnsemble.from_models(models, train, val)
before, after = pe.predict(test_x), pe.predict(slipped(test_x))

# Watch. The monitor sees no labels.
monitor = Monitor(pe)
alarms = monitor.update(before).alarm, monitor.update(slipped(new_x[:50])).alarm

# Adapt, to 200 labelled rows that are not among the test rows.
adapted = pe.adapt((slipped(new_x), new_y)).predict(slipped(test_x))


def plain_scores(x: Tensor) -> Tensor:
    """Return what one would flag by without pe_wrap: low confidence, and the models' mutual information."""
    probs = torch.stack([model(x).softmax(1) for model in models])
    disagreement = torch.special.entr(probs.mean(0)).sum(1) - torch.special.entr(probs).sum(2).mean(0)
    return torch.stack([-probs.mean(0).amax(1), disagreement])


# Like pe_wrap's flag, these are set to flag 5% of the held-out rows.
thresholds = plain_scores(val[0]).quantile(0.95, dim=1, keepdim=True)
stages = {
    "ordinary digits": (test_x, before, plain_scores(test_x) > thresholds),
    "slipped digits": (slipped(test_x), after, plain_scores(slipped(test_x)) > thresholds),
    "after adapt": (slipped(test_x), adapted, []),
}
print(f"{'':15}{'error':>7}{'flagged by pe_wrap':>20}{'by low confidence':>20}{'by disagreement':>20}")
figure, rows = plt.subplots(3, 12, figsize=(10, 3.9), layout="constrained")
for axes, (name, (inputs, out, plain_flags)) in zip(rows, stages.items(), strict=True):
    wrong, flagged = out.labels != test_y, out.novelty > 0.95
    rates = "".join(f"{flags.float().mean():20.0%}" for flags in (flagged, *plain_flags))
    print(f"{name:15}{wrong.float().mean():7.0%}{rates}")
    for row, ax in enumerate(axes):  # The first twelve test rows, as they come.
        ax.imshow(inputs[row].view(8, 8), cmap="Oranges" if flagged[row] else "Greys")
        ax.set(xticks=[], yticks=[], xlabel="flagged" if flagged[row] else " ", ylabel="" if row else name)
        ax.set_title(f"{out.labels[row]}{' (wrong)' if wrong[row] else ''}", fontsize="medium")
figure.savefig("digits.png", dpi=90)
print(f"Alarm after {len(test_x)} ordinary digits: {alarms[0]}. After 50 slipped ones: {alarms[1]}.")
