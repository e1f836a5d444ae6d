"""Whatever any release stored opens and predicts as it did. The files in formats/ are never rewritten."""

import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from pe_wrap import Monitor, ProbabilisticEnsemble, abstention, evaluate
from pe_wrap.sklearn import EnsembleClassifier

from .oracle import assert_close
from .problems import OUTPUTS, mlp, problem, rows

FORMATS = Path(__file__).parent / "formats"
# scikit-learn warns about a pickle from any other version of its own.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def recorded(task):
    tensors = load_file(FORMATS / f"1-{task}-expected.safetensors")
    models = torch.nn.ModuleList(mlp(OUTPUTS[task], hidden) for hidden in (6, 9))
    models.load_state_dict({name[7:]: t for name, t in tensors.items() if name.startswith("models.")})
    return models, tensors.pop("x"), {name: t for name, t in tensors.items() if not name.startswith("models.")}


def assert_predicts(pe, x, expected):
    out = pe.predict(x)
    assert "epistemic" in expected
    for name, value in expected.items():
        assert_close(getattr(out, name), value, 1e-4)


def unpickled(name):
    return pickle.loads((FORMATS / name).read_bytes())


@pytest.mark.parametrize(
    ("task", "structure"), [("classification", "kron"), ("regression", "full"), ("binary", "diag")]
)
def test_files_of_format_1(task, structure, tmp_path):
    models, x, expected = recorded(task)
    pe = ProbabilisticEnsemble.load(FORMATS / f"1-{task}.safetensors", models)
    assert f"structure='{structure}', calibrated" in repr(pe)
    assert_predicts(pe, x, expected)
    pe.save(tmp_path / "again")
    assert_predicts(ProbabilisticEnsemble.load(tmp_path / "again", models), x, expected)


def test_a_state_dict_of_format_1():
    models, x, expected = recorded("classification")
    pe = ProbabilisticEnsemble.from_models(models)
    pe.load_state_dict(torch.load(FORMATS / "1-state-dict.pt"))
    assert_predicts(pe, x, expected)


def test_pickled_ensembles_of_format_1():
    stored = unpickled("1-ensembles.pickle")
    for name, pe in stored["ensembles"].items():
        assert_predicts(pe, stored["x"], stored["expected"][name])
        assert_predicts(pickle.loads(pickle.dumps(pe)), stored["x"], stored["expected"][name])


@pytest.mark.parametrize("name", ["tokens", "backbone", "forecast", "table"])
def test_files_state_dicts_and_pickles_of_format_2(name):
    pe, x, expected, state_dict = unpickled("2-ensembles.pickle")[name]
    models, backbone = list(dict.fromkeys(member.model for member in pe.members)), pe._parts[0].backbone
    blank = ProbabilisticEnsemble.from_models(models, backbone=backbone)
    blank.load_state_dict(state_dict)
    x = pd.DataFrame(x) if name == "table" else x
    for twin in (pe, blank, ProbabilisticEnsemble.load(FORMATS / f"2-{name}.safetensors", models, backbone=backbone)):
        torch.testing.assert_close(twin.predict(x).to_dict(), expected, rtol=1e-3, atol=1e-3, equal_nan=True)


def test_pickled_results_of_format_2():
    stored, (pe, x, expected, _) = unpickled("2-results.pickle"), unpickled("2-ensembles.pickle")["backbone"]
    assert_close(pe.predict(stored["features"]).probs, expected["probs"], 1e-3)
    assert (
        stored["rule"](stored["prediction"]).tolist()
        == (expected["probs"].amax(1) >= stored["rule"].threshold).tolist()
    )
    assert stored["report"].to_dict()["summary"][0][:20] in repr(stored["report"])
    with pytest.warns(UserWarning, match="earlier release.*call calibrate"):
        restarted = Monitor(pe)
    restarted.load_state_dict(json.loads((FORMATS / "1-monitor.json").read_text()))
    for monitor in (stored["monitor"], restarted):
        assert monitor.update(x)[:4] == stored["status"]._replace(rows=stored["status"].rows + len(x))[:4]


@pytest.mark.parametrize("name", ["pooled", "adapted"])
def test_files_state_dicts_and_pickles_of_format_3(name):
    stored = unpickled("3-ensembles.pickle")[name]
    models = [member.model for member in stored["pe"].members]
    blank = ProbabilisticEnsemble.from_models(models)
    blank.load_state_dict(stored["state_dict"])
    for pe in (stored["pe"], blank, ProbabilisticEnsemble.load(FORMATS / f"3-{name}.safetensors", models)):
        for given in (stored["x"], stored["features"]):
            torch.testing.assert_close(pe.predict(given).to_dict(), stored["expected"], rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(pe.explain(stored["x"]), stored["explained"], rtol=1e-2, atol=1e-2)
        assert Monitor(pe).update(stored["prediction"]).rows == len(stored["x"])


@pytest.mark.parametrize(
    ("version", "name"), [(4, "vocabulary"), (4, "early-exit"), (5, "sections"), (5, "regression")]
)
def test_files_state_dicts_and_pickles_of_formats_4_and_5(version, name):
    stored = unpickled(f"{version}-ensembles.pickle")[name]
    models = [member.model for member in stored["pe"].members]
    blank = ProbabilisticEnsemble.from_models(models)
    blank.load_state_dict(stored["state_dict"])
    for pe in (stored["pe"], blank, ProbabilisticEnsemble.load(FORMATS / f"{version}-{name}.safetensors", models)):
        assert repr(pe) == stored["repr"]
        out = pe.predict(stored["x"])
        found = {field: getattr(out, field) for field in stored["expected"]}
        torch.testing.assert_close(found, stored["expected"], rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(out.log_prob(stored["y"]), stored["log_prob"], rtol=1e-3, atol=1e-3)


def test_pickled_results_of_format_4():
    stored = unpickled("4-ensembles.pickle")["early-exit"]
    out = stored["prediction"]
    assert_close(out.log_prob(stored["y"]), stored["log_prob"])
    assert stored["per_class"](out).tolist() == stored["answered"]
    assert stored["certified"]([0.0, 1.0]).tolist() == [False, True]


def test_pickled_results_of_format_5_and_a_monitor_of_format_3():
    sections, regression = map(unpickled("5-ensembles.pickle").get, ("sections", "regression"))
    for out in (sections["prediction"], sections["pe"].predict(sections["features"])):
        assert sections["rule"](out).tolist() == sections["answered"]
    assert_close(regression["prediction"].log_prob(regression["y"]), regression["log_prob"])
    monitor = Monitor(regression["pe"], watch=["novelty"])
    monitor.load_state_dict(json.loads((FORMATS / "3-monitor.json").read_text()))
    assert monitor.update(20 * regression["x"].repeat(4, 1)) == regression["status"]


def test_an_earlier_files_traces_serve_in_memory_and_are_not_saved_again():
    stored = unpickled("4-ensembles.pickle")["early-exit"]
    assert stored["pe"]._parts.state.fit.rows_used.keys() == {"train", "calibrate"}
    assert b"bits" not in bytes(stored["pe"].state_dict()["description"].tolist())


def test_a_monitor_of_format_2_goes_on_with_its_bets():
    stored = unpickled("3-ensembles.pickle")["pooled"]
    restarted = Monitor(stored["pe"])
    restarted.load_state_dict(json.loads((FORMATS / "2-monitor.json").read_text()))
    for monitor in (stored["monitor"], restarted):
        assert (monitor.update(stored["rest"]), monitor.causes) == (stored["status"], stored["causes"])


def test_an_earlier_file_is_watched_for_novelty_until_it_is_calibrated():
    models, _, _ = recorded("classification")
    pe, (x, y) = (
        ProbabilisticEnsemble.load(FORMATS / "1-classification.safetensors", models),
        rows("classification", 3000, 9),
    )
    monitor = Monitor(pe, watch=["novelty"])
    assert Monitor(pe, watch=["novelty"]).update(20 * x[:100]).alarm
    assert not monitor.update(x).alarm
    for call in (lambda: Monitor(pe, watch=["columns"]), lambda: pe.explain(x), lambda: monitor.update_labels(None, y)):
        with pytest.raises((ValueError, RuntimeError), match=r"earlier release.*calibrate\(val_data\)"):
            call()
    assert "columns" in repr(Monitor(pe.calibrate((x, y))))


def test_an_ensemble_of_format_1_can_be_changed():
    ensembles = unpickled("1-ensembles.pickle")["ensembles"]
    assert ensembles["diag"].fit(rows("binary", 50, 3)).members[1].prior_precision == 3
    train, val, (x, _) = (rows("classification", count, seed) for seed, count in enumerate((120, 500, 2000)))
    for change in (
        lambda pe: pe.calibrate(val),
        lambda pe: pe.refine_weights(val),
        lambda pe: pe.add(mlp(), train, val),
    ):
        assert change(ensembles["kron"]).predict(x).novelty.mean() == pytest.approx(0.5, abs=0.05)


def test_a_pickled_classifier_of_format_1():
    stored = unpickled("1-classifier.pickle")
    classifier, x = stored["classifier"], np.array(stored["x"])
    assert_close(classifier.predict_proba(x), stored["probs"], 1e-4)
    assert classifier.predict(x).tolist() == stored["labels"]
    assert "unfitted" in repr(classifier.ensemble)


def test_pickled_results_of_format_1():
    stored, (models, x, expected) = unpickled("1-results.pickle"), recorded("classification")
    assert_predicts(
        ProbabilisticEnsemble.load(FORMATS / "1-classification.safetensors", models), stored["features"], expected
    )
    assert_close(torch.stack(stored["prediction"].interval(0.8)), torch.stack(stored["interval"]))
    assert stored["report"].to_dict()["test"] == stored["figures"]["test"]
    assert "novelty_score" in repr(stored["report"])
    assert stored["member"].to_laplace().n_params == 30
    assert torch.equal(stored["weighted"][2][0], x[2])


def test_an_old_pickle_opens_in_a_process_that_has_imported_nothing():
    code = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))['member'].model"
    subprocess.run([sys.executable, "-c", code, FORMATS / "1-results.pickle"], check=True)


def test_a_new_pickle_names_only_public_classes_and_holds_no_hashes_of_rows():
    case, named, tensors = problem(), set(), []

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    class Collecting(pickle.Pickler):
        def persistent_id(self, value):
            tensors.extend([value] if torch.is_tensor(value) else [])

    pe, x, file = case.wrap(calibrated=True), case.test[0][:3], io.BytesIO()
    Collecting(file).dump([EnsembleClassifier(pe), pe.members[0], pe.features(x)])
    classifier, _, features = Watching(io.BytesIO(file.getvalue())).load()
    monitor, rule = Monitor(pe), abstention(pe, case.test, max_error=0.3)
    results = [pe.predict(x), rule, monitor, monitor.update(x), evaluate(pe, case.test)]
    out, *_ = Watching(io.BytesIO(pickle.dumps(results))).load()
    assert torch.equal(classifier.ensemble.predict(features).probs, out.probs)
    assert {module for module, _ in named if module.startswith("pe_wrap")} == {"pe_wrap", "pe_wrap.sklearn"}
    assert not any(tensor.dtype == torch.long for tensor in tensors)


@pytest.mark.parametrize("change", [lambda m: m[0].weight.data.add_(1), lambda m: m.__setitem__(1, torch.nn.Tanh())])
def test_a_pickle_of_changed_models_opens_and_says_so(change):
    case = problem()
    pe = case.wrap()
    change(case.models[1])
    twin = pickle.loads(pickle.dumps(pe))
    with pytest.raises(RuntimeError, match="Member 1 .*has changed"):
        twin.predict(case.test[0])
    assert torch.equal(twin.fit(case.train)(case.test[0]), pe.fit(case.train)(case.test[0]))
