"""Counts the held-out rows for a `Reference`."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..base.memory import joined
from ..base.rows import Layout
from ..novelty.ranks import Novelty, Ranker
from ..tasks import Task
from ..tasks.base import Fields
from .reference import OF_THE_MIXTURE, Reference, Tally, losses, outputs, surprises
from .sample import Sample
from .table import Table


def counted(
    samples: Sequence[Sample],
    weights: Tensor,
    novelty: Novelty,
    fields: Mapping[str, Tensor],
    shaped: tuple[str, ...],
    earlier: Reference | None,
) -> Reference:
    """`fields` has the rows' novelty and any labels, and the examples' "peaks" and "lengths".

    Without targets, an `earlier` tally of the loss stays.
    """
    task, classes = samples[0].gaussians.task, samples[0].gaussians.outputs
    gists = torch.cat([sample.moments.gist(task, weights).cpu() for sample in samples])
    # Of several fits only the first serves, so only the rows that were held out from it speak for its signals.
    serving = samples if "signals" in shaped else samples[:1]
    signals = torch.stack([fields[f"_signals.{signal.name}"] for signal in novelty.signals], dim=1)
    tallies = {
        "novelty": Tally.of(surprises(fields["novelty"][:, None])),
        "signals": Tally.of(surprises(signals[: sum(len(sample.table) for sample in serving)])),
        "outputs": Tally.of(outputs(task, gists)),
    }
    if novelty.examples:
        peaks = fields["peaks"]
        whole = Ranker(novelty, peaks).of_examples(peaks, fields["lengths"])
        tallies["novelty"] = Tally.of(surprises(whole[:, None]))
        tallies["peaks"] = Tally.of(peaks[: sum(len(sample.lengths) for sample in serving)])
    if samples[0].targets is not None:
        targets = torch.cat([sample.targets for sample in samples]).cpu()  # type: ignore[misc]
        tallies["loss"] = _loss(task, gists, fields.get("labels"), targets)
    elif earlier and "loss" in earlier.tallies:
        tallies["loss"] = earlier.tallies["loss"]
        shaped = (*shaped, "loss") if "loss" in earlier.shaped else shaped
    table = None
    if len(widths := {sample.table.shape[1] for sample in samples}) == 1 and widths != {0}:
        rows = torch.cat([sample.table for sample in samples])
        tallies["columns"], table = Tally.of(rows, exact=True), Table.of(rows)
    watched = task.coupled and not task.has_vocabulary
    counts = gists[:, 0].long().bincount(minlength=classes).double() if watched else None
    return Reference(tallies, shaped, counts, table)


def recounted(task: Task, reference: Reference, batches: Sequence[tuple[Fields, Layout, Tensor, Tensor]]) -> Reference:
    """Count again from the predictions of batches, each with its layout, the rows that count, and its targets."""

    def watched(fields: Fields, layout: Layout, rows: Tensor, targets: Tensor) -> Fields:
        signals = torch.stack([value.flatten() for name, value in fields.items() if name.startswith("_signals.")], 1)
        found = {"signals": signals, "gists": fields["_gist"].flatten(0, -2), "targets": targets}
        if (labels := fields.get("labels")) is not None:
            found["labels"] = labels.flatten() if labels.numel() == len(targets) else layout.rows(labels, outputs_each)
        whole = {"novelty": fields.get("example_novelty", fields["novelty"])[:, None]}
        whole |= {"peaks": fields["_peaks"]} if "_peaks" in fields else {}
        return {name: value.cpu()[rows] for name, value in found.items()} | whole

    outputs_each = batches[0][3].shape[1]
    found = joined(watched(*batch) for batch in batches)
    tallies = {kind: Tally.of(surprises(found[kind])) for kind in ("novelty", "signals")}
    tallies["outputs"] = Tally.of(outputs(task, found["gists"]))
    tallies["loss"] = _loss(task, found["gists"], found.get("labels"), found["targets"])
    tallies |= {"peaks": Tally.of(found["peaks"])} if "peaks" in found else {}
    counts = found["gists"][:, 0].long().bincount(minlength=outputs_each).double() if task.coupled else None
    return Reference({**reference.tallies, **tallies}, OF_THE_MIXTURE, counts, reference.table)


def _loss(task: Task, gists: Tensor, labels: Tensor | None, targets: Tensor) -> Tally:
    found = losses(task, gists, labels, targets)
    single = task.coupled or task.groups(targets.shape[1]) > 1  # Such a row is right or wrong.
    return Tally.at(found.new_full((2, 1), 0.5), found) if single else Tally.of(found)
