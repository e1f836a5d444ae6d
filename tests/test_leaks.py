"""What is stored holds no row, no exact cell and no trace of which rows were used. These tests read the bytes."""

import base64
import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from pe_wrap import Monitor, ProbabilisticEnsemble

wrap = ProbabilisticEnsemble.from_models


def rare_classes():
    """Return a nearest-centre classifier, and three sets of rows. Two classes have one row in each."""
    centres, model = 3 * torch.randn(6, 10), nn.Linear(10, 6).requires_grad_(False)
    model.load_state_dict({"weight": centres, "bias": -centres.square().sum(1) / 2})
    y = torch.cat([torch.arange(198) % 4, torch.tensor([4, 5])])
    return model, [(centres[y] + torch.randn(200, 10), y) for _ in range(3)]


def cells_in(content, x):
    """Count the cells that occur in float64, and the rows that begin to in float32. Four bytes could be chance."""
    cells = [np.float64(cell).tobytes() for cell in x.flatten().tolist()]
    return sum(own in content for own in [*cells, *(row[:2].numpy().tobytes() for row in x)])


def stored_forms(pe, x, folder):
    pe.save(folder / "file")
    pe.export(folder / "graph.pt2", torch.zeros(2, x.shape[1]))
    torch.save(pe.state_dict(), state := io.BytesIO())
    with zipfile.ZipFile(folder / "graph.pt2") as archive:
        graph = b"".join(map(archive.read, archive.namelist()))
    return [(folder / "file").read_bytes(), state.getvalue(), pickle.dumps(pe), graph]


@pytest.mark.parametrize("route", ["train", "val_data alone", "adapt"])
def test_nothing_that_is_stored_holds_a_row_or_a_cell(route, tmp_path):
    model, (train, val, new) = rare_classes()
    pe = wrap(model, None if route == "val_data alone" else train, val)
    pe = pe.adapt(new) if route == "adapt" else pe
    x = torch.cat([train[0], val[0], new[0]])
    assert cells_in(x.double().numpy().tobytes(), x) == x.numel()
    assert [cells_in(content, x) for content in stored_forms(pe, x, tmp_path)] == [0] * 4
    # Nor is any row there up to rounding.
    tensors = [own for own in pe.state_dict().values() if own.is_floating_point() and own.shape[-1:] == (10,)]
    assert torch.cdist(torch.cat([own.reshape(-1, 10) for own in tensors]), x.double()).min() > 0.5


def test_what_is_stored_does_not_tell_which_rows_were_used():
    model, (train, val, _) = rare_classes()
    description = bytes(wrap(model, train, val).state_dict()["description"].tolist())
    assert json.loads(description)["state"]["fit"]["rows_used"] == {}


def test_a_pickled_prediction_holds_no_inputs_and_a_slice_none_of_other_rows():
    model, (train, val, (x, _)) = rare_classes()
    pe = wrap(model, train, val)
    out = pe.predict(x)
    assert cells_in(x.numpy().tobytes(), x) == len(x)
    assert cells_in(pickle.dumps(out), x) == cells_in(pickle.dumps(out[3:4]), x) == 0
    assert out.probs[5].numpy().tobytes() not in pickle.dumps(out[3:4])
    assert out[3:4]._fields.columns.untyped_storage().nbytes() == x[3].nbytes
    with pytest.raises(ValueError, match="pickled, which drops the inputs"):
        Monitor(pe).update(pickle.loads(pickle.dumps(out)))


def test_a_monitors_state_holds_no_row():
    model, (train, val, (x, _)) = rare_classes()
    monitor = Monitor(wrap(model, train, val))
    monitor.update(x)
    assert cells_in(b"".join(map(base64.b64decode, monitor.state_dict()["arrays"].values())), x) == 0


def test_a_row_that_a_sampler_repeats_and_a_lone_cell_are_not_stored():
    model, y = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 3)).requires_grad_(False), torch.arange(300) % 2
    model[0].weight.copy_(torch.eye(5)), model[1].weight.copy_(5 * torch.eye(3, 5))
    y[::3] = 2
    x = 4 * torch.eye(3, 5)[y] + 0.5 * torch.randn(300, 5)
    x[::3] = x[0].clone()
    held_out = 4 * torch.eye(3, 5)[y] + 0.5 * torch.randn(300, 5)
    held_out[:, 4] = 0
    held_out[7, 4] = 1.2345678
    stored = ProbabilisticEnsemble.from_models(model, (x, y), (held_out, y)).state_dict()
    centres = stored["members.0.learnt.component.density.views.early.centres"]
    assert torch.cdist(centres.float(), x[:1]).min() > 0.5
    values = torch.cat([own.flatten().double() for own in stored.values()])
    assert min((factor * values - 1.2345678).abs().min() for factor in (1, 2, 300)) > 1e-5
