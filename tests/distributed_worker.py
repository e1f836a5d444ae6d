"""One rank of test_distributed.py. It saves each scenario's result, or its error, for the test to read."""

import copy
import datetime

import torch
import torch.distributed as dist

from pe_wrap import ProbabilisticEnsemble
from pe_wrap.calibration import sample

from .problems import problem

SETTINGS = [("classification", "kron"), ("binary", "diag"), ("multilabel", "kron"), ("regression", "full")]


def summary(pe, case):
    out = pe.predict(case.test[0][:50])
    return {
        "output": pe(case.test[0][:50]),
        "epistemic": out.epistemic,
        "novelty": out.novelty,
        "weights": pe.mixture_weights,
    }


def shard(data, cuts, rank):
    return tuple(column[cuts[rank] : cuts[rank + 1]] for column in data)


def new_rows(case):
    return case.test[0][-100:, [1, 0, 2, 3]], case.test[1][-100:]


def main(rank, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=3, rank=rank)
    wrap, group, results = ProbabilisticEnsemble.from_models, dist.group.WORLD, {}

    def attempt(name, work):
        try:
            results[name] = work()
        except Exception as error:
            results[name] = str(error)

    for task, structure in SETTINGS:
        case = problem(task, double=True)
        train, val = shard(case.train, (0, 0, 100, 120), rank), shard(case.val, (0, 993, 993, 1000), rank)
        pe = wrap(case.models, train, val, structure=structure, process_group=group)
        results[task] = summary(pe, case)
        results[f"{task}, refined"] = summary(copy.deepcopy(pe).refine_weights(val), case)

    case = problem(double=True)
    train, val = shard(case.train, (0, 40, 80, 120), rank), shard(case.val, (0, 300, 600, 1000), rank)
    pe = wrap(case.models, train, val, process_group=group)

    results["no training rows"] = summary(wrap(case.models, val_data=val, process_group=group), case)

    results["early exit"] = summary(
        copy.deepcopy(pe).calibrate(shard(case.val, (0, 0, 600, 1000), rank), early_exit=True), case
    )

    new = shard(new_rows(case), (0, 0, 97, 100), rank)
    results["adapted"] = summary(copy.deepcopy(pe).adapt(new), case)
    results["shares"] = summary(copy.deepcopy(pe).adapt_shares(shard(case.test, (0, 5, 5, 200), rank)), case)

    def spoilt(data):
        return (data[0] * torch.nan, data[1]) if rank == 1 else data

    attempt("fit", lambda: pe.fit(spoilt(train)))
    attempt("calibrate", lambda: pe.calibrate(spoilt(val)))
    attempt("refine_weights", lambda: pe.refine_weights(spoilt(val)))
    attempt("adapt", lambda: pe.adapt(spoilt(val)))
    attempt("adapt_shares", lambda: pe.adapt_shares(spoilt(val)))
    attempt("few rows", lambda: pe.adapt(shard(case.test, (0, 5, 10, 15), rank)))
    attempt("no data", lambda: pe.fit([]))
    attempt("order", lambda: wrap(case.models[:: -1 if rank else 1], train, process_group=group))
    attempt("widths", lambda: wrap(case.models[rank], train, process_group=group))
    results["after failures"] = summary(pe, case)
    wrapped = [torch.nn.parallel.DistributedDataParallel(model) for model in case.models]
    if rank == 0:  # Any collective call would be out of step with the other ranks.
        results["alone"] = summary(wrap(wrapped, case.train, case.val), case)
    sample.MAX_ROWS = 200
    results["capped"] = summary(pe.calibrate(val), case)
    torch.save(results, f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
