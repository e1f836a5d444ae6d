"""The names that pickles of earlier releases hold, and what `pickle` finds under each of them now."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any


class Fields(tuple[Any, ...]):
    """Stands for a named tuple, which `pickle` builds from its fields."""

    def __new__(cls, *fields: Any) -> "Fields":
        return super().__new__(cls, fields)


NAMES: dict[str, dict[str, type | str]] = {
    "capture": {},
    "capture.backbone": {"Backbone": SimpleNamespace},
    "capture.features": {"Features": "pe_wrap", "HeadFeatures": SimpleNamespace, "Layout": Fields},
    "capture.fingerprint": {"Sentinel": SimpleNamespace},
    "capture.head": {"Head": SimpleNamespace},
    "capture.survey": {"Layer": Fields},
    "data.calls": {"Signature": SimpleNamespace},
    "data.conversion": {"Feeding": Fields},
    "data.indexed": dict.fromkeys(("_Columns", "_Weighted", "_split_item"), "pe_wrap.training.indexed"),
    "decisions": {},
    "decisions.abstention": {"Rule": "pe_wrap.selective.abstention"},
    "decisions.monitor": {"Status": "pe_wrap.monitor.monitor"},
    "engine": {"Engine": SimpleNamespace},
    "fitting": {},
    "fitting.collective": {"Collective": SimpleNamespace},
    "fitting.overlap": {"RowSketch": SimpleNamespace},
    "posterior": {},
    "posterior.diag": {"Diag": SimpleNamespace},
    "posterior.full": {"Full": SimpleNamespace},
    "posterior.kron": {"Kron": SimpleNamespace},
    "predictive": {},
    "predictive.clusters": {"Clusters": SimpleNamespace},
    "predictive.novelty": {"Novelty": SimpleNamespace},
    "predictive.prediction": {"Prediction": "pe_wrap"},
    "state": dict.fromkeys(("Calibration", "Fit", "FittedMember", "MemberOptions", "Options"), SimpleNamespace),
}
"""By module: a stand-in that only holds the attributes for a migration to read, or the module that has the name now."""


class _FormerModules(MetaPathFinder, Loader):
    """Makes a module that no longer exists, once a pickle asks for it."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, module = fullname.partition(".")
        return ModuleSpec(fullname, self, is_package=True) if package == "pe_wrap" and module in NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        for name, found in NAMES[module.__name__.removeprefix("pe_wrap.")].items():
            vars(module).setdefault(name, getattr(sys.modules[found], name) if isinstance(found, str) else found)


def register() -> None:
    """Let `pickle` find the `NAMES`. The package's own modules must have been imported."""
    sys.meta_path.append(finder := _FormerModules())
    for name in NAMES:
        if module := sys.modules.get(f"pe_wrap.{name}"):
            finder.exec_module(module)
