"""Weight a pool of scikit-learn models by agnostic Bayes, beside picking the best one and beside a uniform vote.

The pool is a coarser copy of the one in the supplement of Lacoste et al. (2014). Nothing is downloaded.
"""

import argparse
import warnings

import numpy as np
from sklearn import datasets
from sklearn.base import BaseEstimator
from sklearn.ensemble import ExtraTreesClassifier, GradientBoostingClassifier, RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from pe_wrap import agnostic_bayes

METHODS = ("bootstrap", "bayesian_bootstrap", "student_t")


def pool() -> list[BaseEstimator]:
    svms = [SVC(C=c, gamma=1 / width) for c in np.logspace(-1, 3, 5) for width in np.logspace(-1, 3, 5)]
    networks = [
        MLPClassifier((units, round(units**0.5)), "logistic", solver="lbfgs", alpha=alpha, max_iter=60, random_state=0)
        for units in (10, 50)
        for alpha in np.logspace(-2, 2, 3)
    ]
    forests = [
        kind(25, criterion=criterion, max_features=share, random_state=0)
        for kind in (RandomForestClassifier, ExtraTreesClassifier)
        for criterion in ("gini", "entropy")
        for share in np.logspace(-2, 0, 3)
    ]
    boosted = [
        GradientBoostingClassifier(n_estimators=15, learning_rate=rate, max_depth=depth, random_state=0)
        for rate in np.logspace(-2, 0, 3)
        for depth in (1, 3)
    ]
    return [*svms, *networks, *forests, *boosted]


def errors_on_test_rows(x: np.ndarray, y: np.ndarray, seed: int) -> list[float]:
    x_train, x_rest, y_train, y_rest = train_test_split(x, y, train_size=0.4, stratify=y, random_state=seed)
    x_val, x_test, y_val, y_test = train_test_split(x_rest, y_rest, train_size=0.4, stratify=y_rest, random_state=seed)
    scale = StandardScaler().fit(x_train).transform
    models = [model.fit(scale(x_train), y_train) for model in pool()]

    losses = np.stack([model.predict(scale(x_val)) != y_val for model in models], axis=1)
    best, uniform = np.eye(len(models))[losses.mean(0).argmin()], np.ones(len(models))
    weightings = [best, uniform, *(agnostic_bayes(losses, method=method).numpy() for method in METHODS)]

    votes = np.eye(y.max() + 1)[np.stack([model.predict(scale(x_test)) for model in models])]
    return [np.mean(np.tensordot(weights, votes, 1).argmax(1) != y_test) for weights in weightings]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=5, help="how many random splits to average over")
    splits = parser.parse_args().splits
    warnings.simplefilter("ignore", ConvergenceWarning)
    print(f"{'test error, %':14}", *(f"{name:>18}" for name in ("best on held-out", "uniform vote", *METHODS)))
    for name in ("iris", "wine", "breast_cancer", "digits"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        errors = np.mean([errors_on_test_rows(x, y, seed) for seed in range(splits)], axis=0)
        print(f"{name:14}", *(f"{100 * error:18.2f}" for error in errors))
