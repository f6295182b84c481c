"""The random problems of sweep.py."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn import datasets, preprocessing

GENERATED = ("clusters", "many classes", "friedman", "words")
SCALINGS = ("standard", "standard", "range", "raw", "outliers")


@dataclass(frozen=True)
class Draw:
    number: int
    seed: int
    source: str | Path
    size: int
    scaling: str
    estimator: str
    parameters: dict[str, Any]

    def load_data(self) -> tuple[Any, np.ndarray]:
        X, y = _sample_rows(self.source, self.size, self.seed)
        if self.estimator.endswith("SVR"):
            y = (y - y.mean()) / y.std()
        elif self.estimator == "NuSVC":  # two equal classes, for which every ν is feasible
            order = np.argsort(y, kind="stable")
            y = np.argsort(order) >= len(y) // 2 if _is_continuous(y) else y >= np.unique(y)[len(np.unique(y)) // 2]
            kept = np.concatenate([np.flatnonzero(y == side)[: np.bincount(y).min()] for side in (0, 1)])
            X = X[kept]
            y = y[kept]
        if sp.issparse(X) or self.scaling == "raw":
            return X, y
        X = preprocessing.minmax_scale(X, (-1, 1)) if self.scaling == "range" else preprocessing.scale(X)
        if self.scaling == "outliers":
            X.flat[np.random.default_rng(self.seed).integers(X.size, size=3)] = 999
        return X, y

    def __str__(self) -> str:
        name = self.source if isinstance(self.source, str) else self.source.name.partition(".")[0]
        parameters = " ".join(
            f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
            for key, value in self.parameters.items()
        )
        return f"{name}, {self.size} rows, {self.scaling}: {self.estimator} {parameters}"


def generate_draws(seed: int, count: int, min_rows: int, max_rows: int, data_dir: Path | None) -> Iterator[Draw]:
    rng = np.random.default_rng(seed)
    paths = sorted(data_dir.glob("*.svm.gz") if data_dir else ())
    sources = [*GENERATED, *(path for path in paths if len(_read_svmlight(path)[1]) >= min_rows)]
    for number in range(1, count + 1):
        source = sources[rng.integers(len(sources))]
        draw_seed = int(rng.integers(2**31))
        row_count = int(_sample_log_uniform(rng, min_rows, max_rows * 2).clip(max=max_rows))
        X, y = _sample_rows(source, row_count, draw_seed)
        choices = ["SVR", "SVR", "NuSVR"] if _is_continuous(y) else ["SVC"] * 5 + ["NuSVC", "LinearSVC"]
        estimator = "OneClassSVM" if rng.random() < 0.08 else str(rng.choice(choices))
        scaling = "sparse" if sp.issparse(X) else str(rng.choice(SCALINGS))
        draw = Draw(number, draw_seed, source, len(y), scaling, estimator, {})
        yield replace(draw, parameters=_sample_parameters(rng, estimator, draw.load_data()[0]))


def _sample_parameters(rng: np.random.Generator, estimator: str, X: Any) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    if estimator not in ("NuSVC", "OneClassSVM"):
        parameters["C"] = float(_sample_log_uniform(rng, 0.03, 1000))
    if estimator == "LinearSVC":
        return parameters | {"loss": str(rng.choice(["squared_hinge", "hinge"]))}
    if estimator.startswith(("Nu", "One")):
        parameters["nu"] = float(rng.uniform(0.05, 0.8))
    elif estimator == "SVR":
        parameters["epsilon"] = float(_sample_log_uniform(rng, 0.01, 0.5))
    parameters["kernel"] = str(rng.choice(["rbf", "linear", "poly"], p=[0.7, 0.2, 0.1]))
    if parameters["kernel"] == "rbf":  # around the usual "scale"
        variance = X.multiply(X).mean() if sp.issparse(X) else X.var()
        parameters["gamma"] = float(_sample_log_uniform(rng, 1 / 30, 30) / (X.shape[1] * variance))
    elif parameters["kernel"] == "poly":
        parameters |= {"degree": int(rng.integers(2, 4)), "coef0": float(rng.integers(2))}
    return parameters


def _sample_rows(source: str | Path, size: int, seed: int) -> tuple[Any, np.ndarray]:
    rng = np.random.default_rng(seed)
    if isinstance(source, Path):
        X, y = _read_svmlight(source)
        kept = rng.permutation(len(y))[:size]
        return X[kept], y[kept]
    features = int(_sample_log_uniform(rng, 5, 300))
    if source == "clusters":
        informative = min(features, 15)
        noise = rng.uniform(0, 0.15)
        return datasets.make_classification(
            size, features, n_informative=informative, n_redundant=0, flip_y=noise, random_state=seed
        )
    if source == "many classes":
        classes = int(_sample_log_uniform(rng, 3, min(size / 8, 150)))
        return datasets.make_blobs(size, features, centers=classes, cluster_std=rng.uniform(2, 12), random_state=seed)
    if source == "friedman":
        return datasets.make_friedman1(size, min(features, 40), noise=rng.uniform(0, 2), random_state=seed)
    y = rng.integers(rng.integers(2, 8), size=size)
    words = np.c_[50_000 + 40 * y[:, None] + rng.integers(60, size=(size, 4)), rng.zipf(1.2, (size, 40)) % 50_000]
    X = sp.csr_matrix((np.ones(words.size), (np.arange(size).repeat(words.shape[1]), words.ravel())), (size, 2**16))
    return preprocessing.normalize(X), y


@cache
def _read_svmlight(path: Path) -> tuple[Any, np.ndarray]:
    X, y = datasets.load_svmlight_file(str(path))
    X.indices = X.indices.astype(np.int32)
    X.indptr = X.indptr.astype(np.int32)
    return X if X.nnz < 0.05 * X.shape[0] * X.shape[1] else X.toarray(), y


def _is_continuous(y: np.ndarray) -> bool:
    return bool((y % 1).any() or (len(np.unique(y)) > 40 and np.ptp(np.unique(y, return_counts=True)[1]) > 1))


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> np.float64:
    return np.exp(rng.uniform(np.log(low), np.log(high)))
