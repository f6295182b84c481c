"""A trained model of any kind, independent of its training data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from svmqp.certificate.result import Certificate
from svmqp.data.dataset import Layout, Task
from svmqp.kernels.evaluator import PANEL_WIDTH
from svmqp.kernels.functions import RBF, Kernel, describe_kernel
from svmqp.kernels.gram import Gram
from svmqp.models import screening
from svmqp.models.calibration import Calibration, CalibrationMethod, compute_probabilities
from svmqp.models.decision_bounds import DecisionBounds
from svmqp.models.multiclass import Scheme, compute_class_scores, select_classes
from svmqp.models.prediction import (
    OutputFunction,
    build_kernel_output,
    build_linear_output,
    build_precomputed_output,
)
from svmqp.models.screening import LabelScreen
from svmqp.problems import validation
from svmqp.utils.arrays import Floats, Indices, Mask, Matrix, as_readonly, compute_mean_row_nnz, select_columns
from svmqp.utils.errors import InputError
from svmqp.utils.parallel import threads

ARRAY_FIELDS = ("support_vectors", "coef", "beta", "b", "w", "counts", "support", "row_weights", "class_weights")
_VALUES_PER_CHUNK = 2**18  # fits the CPU cache
_MIN_CHUNK_ROWS = 32
_MAX_SHORT_ROW_NNZ = 96
"""Longer support vectors are slow to read, so a chunk must have more rows than its values alone would allow."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """A trained SVM, as `load_model` and `Solution.model` return it.

    It has one decision function for each subproblem: f(x) = w·x + b if there is a `w`, and otherwise
    f(x) = Σ coef_s k(x_s, x) + b. It takes data in the original units, and encodes and scales it as in training.
    Its arrays are read-only. The attributes from `kind` on describe the training, so that `audit` can certify the
    model again; other tools record only some of them.

    Attributes
    ----------
    kernel : Kernel
        The kernel, with a numeric γ.
    support_vectors : ndarray or CSR array of shape (n_support, n_features)
        Grouped by class. It has no rows if prediction needs none.
    coef : CSR array of shape (n_subproblems, n_support)
        The coefficients of the support vectors.
    b : ndarray of shape (n_subproblems,)
        The intercepts.
    w : ndarray or CSR array of shape (n_subproblems, n_features), or None
        The weights of a linear model.
    layout : Layout
        The task, and the names, encoding and scaling of the columns.
    scheme : Scheme
        How the subproblems combine into one prediction.
    classes : ndarray of shape (n_classes,) or None
        The labels. With two classes, f is positive for the second.
    counts : ndarray of shape (n_classes,) or None
        The number of support vectors in each class.
    zero_is_positive : bool
        Whether f = 0 predicts the positive class. Tools differ, and a model predicts as its source did.
    break_ties : bool
        Whether decision values break a tied vote. Otherwise the first class wins.
    kind : str
        The name of the kind of SVM.
    parameters : mapping
        The kind's parameters, such as epsilon or nu.
    C : float or None
        The penalty, if the kind has one and it is known.
    intercept : bool
        Whether the problem had an unpenalized intercept.
    intercept_scaling : float or None
        LIBLINEAR's penalized intercept: the problem had a further feature with this constant value.
    training_rows : int or None
        The number of training rows.
    support : ndarray of shape (n_support,) or None
        The row index of each support vector in the training data.
    beta : CSR array of shape (n_subproblems, n_support), or None
        The multipliers that prove the lower bounds. Without them, an audit uses `coef`.
    row_weights : ndarray of shape (training_rows,) or None
        Sample weight times class weight, if they are known and `class_weights` cannot express them.
    class_weights : ndarray of shape (n_classes,) or None
        The weight of each class.
    balances_classes : bool
        Whether the class weights are known only to be "balanced".
    calibration : mapping of str to ndarray
        The parameters of `predict_proba`, if there are any.
    certificate : Certificate or None
        The proof of how close the model is to the optimum.

    Examples
    --------
    >>> import svmqp
    >>> model = svmqp.solve(svmqp.Problem([[-1], [1]], ["no", "yes"])).model
    >>> model.predict([[-2], [3]]).tolist()
    ['no', 'yes']
    """

    kernel: Kernel
    support_vectors: Matrix
    coef: Matrix
    b: Floats
    w: Matrix | None = None
    layout: Layout
    scheme: Scheme = Scheme.SINGLE
    classes: np.ndarray | None = None
    counts: Indices | None = None
    zero_is_positive: bool = False
    break_ties: bool = False

    kind: str = "svc"
    parameters: Mapping[str, Any] = field(default_factory=dict)
    C: float | None = None
    intercept: bool = True
    intercept_scaling: float | None = None
    training_rows: int | None = None
    support: Indices | None = None
    beta: Matrix | None = None
    row_weights: Floats | None = None
    class_weights: Floats | None = None
    balances_classes: bool = False
    calibration: Calibration = field(default_factory=dict)
    certificate: Certificate | None = None

    def __post_init__(self) -> None:
        # An in-place edit would invalidate `certificate`.
        shares_coef = self.beta is self.coef
        for name in ARRAY_FIELDS:
            array = getattr(self, name)
            if name == "beta" and shares_coef:
                object.__setattr__(self, name, self.coef)
            elif array is not None:
                object.__setattr__(self, name, _freeze_array(array))

    @property
    def task(self) -> Task:
        """One of "classification", "regression" and "novelty"."""
        return self.layout.task

    @property
    def features(self) -> int:
        """The number of features, after one-hot encoding."""
        return int(self.support_vectors.shape[1])

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The name of each feature, if the training data had names."""
        return self.layout.feature_names

    @property
    def class_count(self) -> int:
        """The number of classes, which is 0 unless the model is a classifier."""
        return 0 if self.classes is None else len(self.classes)

    @property
    def support_codes(self) -> Indices:
        """Each support vector's index in `classes`."""
        assert self.counts is not None
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @property
    def predicts_most_probable(self) -> bool:
        """Whether `predict` returns the most probable class, as `CalibratedClassifierCV` does, and not the SVM's."""
        method = CalibrationMethod.from_calibration(self.calibration) if self.calibration else None
        return method is not None and method.is_from_sklearn

    def predict(self, X: Any) -> np.ndarray:
        """Predict a label or a target for each row.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows. The columns of a data frame are matched by name.

        Returns
        -------
        ndarray of shape (n_rows,)
            The labels, the targets, or for novelty detection +1 for an inlier and −1 for an outlier.
        """
        return self.predict_prepared(self.prepare_features(X))

    def decision_function(self, X: Any) -> Floats:
        """Compute the decision values.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows, as for `predict`.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_classes)
            f(x), or with more than two classes a score for each class, as in scikit-learn.
        """
        return self.compute_scores(self.prepare_features(X))

    def predict_proba(self, X: Any) -> Floats:
        """Estimate class probabilities. They are statistical estimates, and no certificate covers them.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows, as for `predict`.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The columns follow `classes`. For a one-class model from LIBSVM, they are outlier and inlier.

        Raises
        ------
        InputError
            If the model was not calibrated.

        Examples
        --------
        >>> import svmqp
        >>> from sklearn.calibration import CalibratedClassifierCV
        >>> X, y = svmqp.load("iris")
        >>> svmqp.save_model(CalibratedClassifierCV(svmqp.SVC(), ensemble=False).fit(X, y), "iris.model")
        >>> svmqp.load_model("iris.model").predict_proba(X[:1]).round(1).tolist()
        [[1.0, 0.0, 0.0]]
        """
        return self.compute_probabilities(self.prepare_features(X))

    def compute_decision_bounds(self, X: Any, diagonal: Any = None) -> tuple[Floats, Floats]:
        """Bound the exact optimum's decision values, from the model's certificate.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows, as for `predict`.
        diagonal : array-like of shape (n_rows,), optional
            k(x, x) for each row. A precomputed kernel requires it.

        Returns
        -------
        lower, upper : ndarray
            Bounds with the shape of `decision_function`. They cover the optimum's b and all rounding.

        Examples
        --------
        >>> import svmqp
        >>> model = svmqp.solve(svmqp.Problem([[-1], [1]], [0, 1])).model
        >>> lower, upper = model.compute_decision_bounds([[3]])
        >>> bool(lower[0] <= 3 <= upper[0])
        True
        """
        return DecisionBounds(self, self.prepare_features(X), diagonal).bound_scores()

    def find_certified_labels(self, X: Any, diagonal: Any = None) -> Mask:
        """Return whether each predicted label is proved to be the exact optimum's.

        The parameters are those of `compute_decision_bounds`.
        """
        return DecisionBounds(self, self.prepare_features(X), diagonal).find_certified_labels()

    def prepare_features(self, X: Any) -> Matrix:
        """Return X validated, reordered, encoded and scaled. The methods below take such prepared rows."""
        X = validation.validate_features(select_columns(self.layout.encode(X), self.feature_names))
        actual = X.shape[1]
        expected = self.layout.features
        # An svmlight file has no fixed width, and a LIBSVM model knows only the features of its support vectors.
        is_svmlight = self.layout.index_base is not None and sp.issparse(X)
        if actual != expected and not (is_svmlight or (self.layout.open_ended and actual > expected)):
            raise self._build_width_error(actual)
        if actual < expected:
            X = _pad_columns(X, expected)
        return X if self.layout.scaling is None else self.layout.scaling.apply(X)

    def compute_decision_values(self, X: Matrix) -> Floats:
        """Return f(x) for prepared rows, as rows × subproblems."""
        return self._map_values(X, np.transpose)

    def compute_scores(self, X: Matrix) -> Floats:
        """Return `decision_function` for prepared rows."""
        if self.scheme == Scheme.ONE_VS_ONE:
            return self._map_values(X, lambda values: compute_class_scores(values, self.class_count).T)
        values = self.compute_decision_values(X)
        return values[:, 0] if self.scheme == Scheme.SINGLE else values

    def compute_probabilities(self, X: Matrix) -> Floats:
        """Return `predict_proba` for prepared rows."""
        if self.task == "regression":
            raise InputError("A regression model has no class probabilities.")
        if CalibrationMethod.from_calibration(self.calibration) is None:
            raise InputError(
                "The model has no probabilities, because it was not calibrated; train a classifier with "
                "--probability, svm-train -b 1, or CalibratedClassifierCV(..., ensemble=False)."
            )
        return self._map_values(
            X, lambda values: compute_probabilities(self.calibration, values, self.scheme, self.class_count).T
        )

    def predict_prepared(self, X: Matrix, break_ties: bool | None = None) -> np.ndarray:
        """Return `predict` for prepared rows. `break_ties` overrides the attribute."""
        encoded = self.predict_encoded(X, break_ties)
        if self.task == "regression":
            return encoded
        return 2 * encoded - 1 if self.classes is None else self.classes[encoded]

    def predict_encoded(self, X: Matrix, break_ties: bool | None = None) -> np.ndarray:
        """Return `predict_prepared`, with class indices in place of labels."""
        if self.task == "regression":
            return self.compute_scores(X)
        if self.predicts_most_probable:
            return self.compute_probabilities(X).argmax(axis=1)
        uses_scores = self.break_ties if break_ties is None else break_ties

        def select(values: Floats) -> Indices:
            return select_classes(values, self.scheme, self.class_count, self.zero_is_positive, uses_scores)

        model = self.with_feature_count(X.shape[1])
        if (screen := model._create_label_screen(X)) is None:
            return model._map_values(X, select)
        labels = screen.decide_labels(X)
        undecided = np.flatnonzero(labels == screening.UNDECIDED)
        if undecided.size:
            labels[undecided] = model._map_values(X[undecided], select)
        return labels

    def compute_linear_weights(self) -> Matrix:
        """Return w for each subproblem of a linear kernel: the stored one, or else Σ coef x."""
        return self.coef @ self.support_vectors if self.w is None else self.w

    def with_feature_count(self, feature_count: int) -> Model:
        """Return the same model for wider rows. The further features are zero in its own vectors."""
        if feature_count == self.features:
            return self
        if feature_count < self.features or (self.kernel.is_precomputed and not self.layout.open_ended):
            raise self._build_width_error(feature_count)
        w = None if self.w is None else _pad_columns(self.w, feature_count)
        return replace(self, support_vectors=_pad_columns(self.support_vectors, feature_count), w=w)

    def strip_row_data(self) -> Model:
        """Return the model as it is stored: one that has w and no support vectors keeps nothing for each row."""
        if self.w is None or self.support_vectors.shape[0] or not self.coef.shape[1]:
            return self
        counts = None if self.counts is None else np.zeros_like(self.counts)
        coef = sp.csr_array((len(self.b), 0))
        return replace(self, coef=coef, counts=counts, beta=None, support=None, row_weights=None)

    def __getstate__(self) -> dict[str, Any]:
        model = self.strip_row_data()
        return {each.name: getattr(model, each.name) for each in fields(model)}  # without cached properties

    def __setstate__(self, state: dict[str, Any]) -> None:
        Model.__init__(self, **state)

    def __str__(self) -> str:
        parts = [] if self.kind == "svc" else [self.kind]
        if self.classes is not None:
            parts.append(f"{self.class_count:,} classes")
        parts.append(f"{self.features:,} {'scaled features' if self.layout.scaling else 'features'}")
        parts.append(f"{describe_kernel(self.kernel)} kernel")
        if self.C is not None:
            parts.append(f"C = {self.C:g}")
        parts += [f"{name} = {value}" for name, value in self.parameters.items()]
        if self.coef.shape[1] or self.w is None:
            parts.append(f"{self.coef.shape[1]:,} support vectors")
        return ", ".join(parts)

    def __repr__(self) -> str:
        return f"<Model: {self}>"

    @cached_property
    def _compute_outputs(self) -> OutputFunction:
        if self.w is not None:
            return build_linear_output(self.w)
        if self.coef.shape[1] == 0:
            return lambda X: np.zeros((len(self.b), X.shape[0]))
        if self.kernel.is_precomputed:
            return build_precomputed_output(np.asarray(self.support), self.coef, self.features)
        return build_kernel_output(self._gram, self.coef)

    @cached_property
    def _gram(self) -> Gram:
        return Gram(self.kernel, self.support_vectors)

    def _create_label_screen(self, X: Matrix) -> LabelScreen | None:
        """Return the screen that decides labels in float32, if this model has one and it saves time on X."""
        is_large = X.shape[0] >= screening.MIN_ROW_COUNT and self.coef.shape[1] >= screening.MIN_VECTOR_COUNT
        if not (is_large and isinstance(self.kernel, RBF)) or self.scheme == Scheme.ONE_VS_REST:
            return None
        screen = LabelScreen(self._gram, self.coef, self.b, self.counts)
        return screen if screen.is_worthwhile(X) else None

    def _map_values(self, X: Matrix, reduce_values: Callable[[Floats], np.ndarray]) -> np.ndarray:
        """Apply `reduce_values` to f(x), subproblems × rows, in chunks of rows whose values fit the CPU cache."""
        compute_outputs = self.with_feature_count(X.shape[1])._compute_outputs

        def process_rows(rows: Matrix) -> np.ndarray:
            values = np.ascontiguousarray(compute_outputs(rows))
            values += self.b[:, None]
            return reduce_values(values)

        values_per_row = len(self.b) + (self.coef.shape[1] if self.w is None else 0)
        chunk_size = _MIN_CHUNK_ROWS * max(1, _VALUES_PER_CHUNK // (_MIN_CHUNK_ROWS * values_per_row))
        if self.w is None and compute_mean_row_nnz(self.support_vectors) > _MAX_SHORT_ROW_NNZ:
            chunk_size = max(chunk_size, PANEL_WIDTH)  # each chunk reads every support vector from memory
        if len(self.b) == 1 or X.shape[0] <= chunk_size:
            return process_rows(X)
        starts = range(0, X.shape[0], chunk_size)
        max_threads = 1 if self.kernel.is_user_defined else None  # a user's function may not be thread-safe
        with threads.limit_threads(max_threads):
            chunks = threads.parallel_map(lambda start: process_rows(X[start : start + chunk_size]), starts)
        return np.concatenate(chunks)

    def _build_width_error(self, column_count: int) -> InputError:
        prefix = f"X has {column_count:,} columns"
        if self.kernel.is_precomputed:
            return InputError(f"{prefix}, but needs {self.features:,}: one for each training row.")
        return InputError(f"{prefix}, but the model was trained on {self.features:,}.")


def _freeze_array(array: Matrix) -> Matrix:
    """Return a read-only view. SciPy sorts CSR indices in place when it needs to, so they are sorted first."""
    if isinstance(array, np.ndarray):
        return as_readonly(array) if array.flags.writeable else array
    if not array.has_canonical_format:
        array = array.copy()
        array.sum_duplicates()
    return as_readonly(array) if array.data.flags.writeable else array


def _pad_columns(X: Matrix, column_count: int) -> Matrix:
    X = sp.csr_array(X)
    return sp.csr_array((X.data, X.indices, X.indptr), (X.shape[0], column_count))
