"""The validated training data of one model: it is split into subproblems, whose solutions build the model."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from svmqp.certificate.result import Certificate
from svmqp.kernels.functions import Kernel
from svmqp.kernels.inputs import SharedProducts
from svmqp.kernels.psd_check import Definiteness, check_kernel
from svmqp.models.builder import CSRArrays, build_model
from svmqp.models.model import Model
from svmqp.models.multiclass import Scheme
from svmqp.problems.kinds import KINDS, SVC, Kind
from svmqp.problems.problem import (
    Problem,
    check_training_shape,
    select_training_rows,
    select_weighted_rows,
    validate_C,
    validate_kind,
)
from svmqp.problems.standard_form import StandardForm
from svmqp.solving.subproblems import (
    PreparedRows,
    Subproblems,
    build_single_subproblem,
    get_pair_labels,
    list_class_pairs,
    split_one_vs_one,
    split_one_vs_rest,
)
from svmqp.utils.arrays import Floats, Indices, Matrix, compute_mean_row_nnz, to_dense
from svmqp.utils.errors import InputError
from svmqp.utils.matrix_ops import compute_squared_row_norms
from svmqp.utils.parallel import threads

_MIN_PARALLEL_WORK = 1e5
"""In matrix entries. A smaller subproblem is solved mostly in Python, where threads would contend for the GIL."""
_ROW_OVERHEAD = 20
"""The fixed cost of a row, in matrix entries."""
_MIN_SCORE = -1e100
"""The score of a class of weight zero. It is finite, so that it can be saved."""
_MAX_KERNEL_FORM_ROWS = 512
"""Up to this size, a linear subproblem is solved as fast in its kernel form as by any other method."""


@dataclass
class _KernelCache:
    """The values that depend on the kernel but not on the kind or C. They are computed on demand."""

    prepared_rows: PreparedRows | None = None
    definiteness: Definiteness | None = None
    omits_w: bool | None = None


@dataclass(eq=False, kw_only=True)
class TrainingSet:
    """Validated rows, and the SVM to train on them. It shares X with its creator, and is not modified once built."""

    X: Matrix
    y: np.ndarray
    """Each row's index in `classes`. Without classes it is the target, or 1."""
    classes: np.ndarray | None = None
    weights: Floats
    """Sample weight times class weight."""
    kernel: Kernel
    """Its γ is a number, because all subproblems must use the same one."""
    kind: Kind = SVC()  # noqa: RUF009  # immutable
    C: float | None = None
    """None for a kind that has no C, or for the default of 1."""
    intercept: bool = True
    own_class_weights: Floats | None = None
    """If given, more than two classes are trained one-vs-rest instead of one-vs-one.

    Each applies only to the subproblem in which its class is positive, and `weights` excludes them.
    """
    intercept_scaling: float | None = None
    """The value of the constant column that implements LIBLINEAR's penalized intercept."""
    keeps_empty_columns: bool = False
    """A solve can drop them, but an audited w may be nonzero there."""
    products: SharedProducts | None = None
    """The rows' inner products for a batch, if several kernels are tried on the same rows."""

    # These are only passed on to the model.
    feature_names: tuple[str, ...] | None = None
    label_name: str | None = None
    zero_is_positive: bool = False
    keeps_vectors: bool = True

    subproblems: Subproblems = field(init=False)
    effective_C: float = field(init=False)
    """C as a number, which is 1 for a kind that has none."""
    is_balanced: bool = field(init=False)
    """Whether Σ β = 0 in each subproblem."""
    has_ridge: bool = field(init=False)
    _cache: _KernelCache = field(init=False, default_factory=_KernelCache)

    def __post_init__(self) -> None:
        check_training_shape(self.kernel, self.X, self.weights)
        if self.classes is not None and np.ptp(self.y[self.row_weights > 0]) == 0:
            raise InputError("An SVM needs two classes, but only one class has a row whose weight is not zero.")
        self.subproblems = self._split()
        self.effective_C = validate_C(self.kind, self.C, self.row_weights)
        form = self._validate_kind(self._find_most_imbalanced())
        self.is_balanced = form.is_balanced
        self.has_ridge = bool(form.ridge.any())

    @classmethod
    def from_problem(cls, problem: Problem) -> TrainingSet:
        """Return the training set whose only subproblem is `problem`."""
        return cls(
            X=problem.X,
            y=problem.y if problem.classes is None else (problem.y > 0).astype(int),
            classes=problem.classes,
            weights=problem.weights,
            kernel=problem.kernel,
            kind=problem.kind,
            C=problem.C if problem.kind.has_C else None,
            intercept=problem.intercept,
            feature_names=problem.feature_names,
        )

    def to_problem(self) -> Problem:
        """Return a training set of at most two classes as one problem, on all its rows and with the user's labels."""
        return self._create_problem(self.X, self._signed_y, self.row_weights, self.classes, self.feature_names)

    @property
    def scheme(self) -> Scheme:
        if self.classes is None or len(self.classes) == 2:
            return Scheme.SINGLE
        return Scheme.ONE_VS_ONE if self.own_class_weights is None else Scheme.ONE_VS_REST

    @property
    def row_weights(self) -> Floats:
        """Each row's weight in a subproblem of its own class."""
        return self.weights if self.own_class_weights is None else self.weights * self.own_class_weights[self.y]

    @cached_property
    def pair_labels(self) -> np.ndarray:
        """The user's labels for each subproblem's −1 and +1. None stands for all other classes, or for no class."""
        return get_pair_labels(self.classes, self.subproblems.class_pairs[self.subproblems.pair_indices])

    @property
    def prepared_rows(self) -> PreparedRows:
        if self._cache.prepared_rows is None:
            is_compacted = self.kernel.is_linear and not self.keeps_empty_columns
            self._cache.prepared_rows = PreparedRows.from_features(self.X, is_compacted, self.intercept_scaling)
        return self._cache.prepared_rows

    @property
    def definiteness(self) -> Definiteness:
        """The result of testing the kernel, once for all rows of positive weight."""
        if self._cache.definiteness is None:
            X = select_weighted_rows(self.kernel, self.prepared_rows.X, self.weights)
            self._cache.definiteness = check_kernel(self.kernel, X, self.is_balanced)
        return self._cache.definiteness

    @property
    def omits_w(self) -> bool:
        """Whether a linear model keeps only coefficients, because a w for each pair would be much larger than X."""
        if self._cache.omits_w is None:
            self._cache.omits_w = self.scheme == Scheme.ONE_VS_ONE and self.kernel.is_linear and self._prefers_coef()
        return self._cache.omits_w

    def with_kernel(self, kernel: Kernel, products: SharedProducts | None = None) -> TrainingSet:
        """Return a copy with another kernel, whose γ must be a number. The rows and the subproblems are shared."""
        other = copy.copy(self)
        other.kernel = kernel
        other.products = products
        other._cache = _KernelCache()
        return other

    def with_variant(self, kind: Kind, C: float) -> TrainingSet:
        """Return a copy with another C or other kind parameters, or raise InputError if they are invalid."""
        other = copy.copy(self)
        other.kind = kind
        other.C = C if kind.has_C else None
        other.effective_C = validate_C(kind, other.C, self.row_weights)
        if type(kind).check is not Kind.check:
            other._validate_kind(self._find_most_imbalanced())
        return other

    def build_subproblem(self, index: int) -> tuple[Problem, Indices]:
        """Return a subproblem and its row indices. If it has all rows in their order, they are not copied."""
        if type(self.kind) not in KINDS.values():  # a built-in kind is valid if it is on the most imbalanced one
            self._validate_kind(index)
        entries = self.subproblems.get_slice(index)
        rows = self.subproblems.rows[entries]
        X = self.prepared_rows.X
        if len(rows) < len(self.y) or self.scheme == Scheme.ONE_VS_ONE:
            X = select_training_rows(self.kernel, X, rows)
        classes = None if self.classes is None else np.array([-1, 1])
        problem = self._create_problem(X, self.subproblems.targets[entries], self.subproblems.weights[entries], classes)
        return problem, rows

    @property
    def row_cost(self) -> float:
        """The cost of processing an average row once, in matrix entries."""
        return compute_mean_row_nnz(self.X) + _ROW_OVERHEAD

    def map_subproblems[Result](
        self, function: Callable[[int], Result], is_thread_safe: bool = True, indices: Sequence[int] | None = None
    ) -> list[Result]:
        """Apply `function` to each subproblem index, in parallel if there is a large one for every core."""
        selected = np.arange(len(self.subproblems)) if indices is None else np.array(indices)
        if is_thread_safe and not self.kernel.is_user_defined and len(selected) >= threads.get_thread_count():
            sizes = self.subproblems.sizes[selected]
            if sizes.mean() * self.row_cost >= _MIN_PARALLEL_WORK:
                largest_first = np.argsort(-sizes, kind="stable")
                results = threads.parallel_map(function, selected[largest_first].tolist())
                return [results[index] for index in np.argsort(largest_first)]
        return [function(index) for index in selected.tolist()]

    def build_model(
        self, coef: Floats, beta: Floats, b: Floats, w: Matrix | None, certificate: Certificate | None
    ) -> Model:
        """Build the model. `coef` and `beta` follow `subproblems.rows`; `b` and `w` have one entry per subproblem."""
        subproblems = self.subproblems
        coef_table = self._build_table(coef, subproblems.rows, subproblems.indptr)
        beta_table = coef_table
        if beta is not coef:
            beta_table = self._build_table(beta, subproblems.rows, subproblems.indptr)
        if w is not None and self.intercept_scaling is not None:
            b = self.intercept_scaling * to_dense(w[:, -1:])[:, 0]
            w = w[:, :-1]
        if len(subproblems) < len(subproblems.class_pairs):
            intercepts = self._get_default_intercepts()
            intercepts[subproblems.pair_indices] = b
            b = intercepts
            if w is not None:
                w = sp.csr_array(w)
                w = sp.csr_array(self._build_table(w.data, w.indices, w.indptr), (len(b), w.shape[1]))
        return build_model(
            self.X,
            self.kernel,
            coef_table,
            beta_table,
            np.array(b),
            w,
            classes=self.classes,
            codes=self.y,
            feature_names=self.feature_names,
            scheme=self.scheme,
            task=self.kind.task,
            label_name=self.label_name,
            zero_is_positive=self.zero_is_positive,
            keeps_vectors=self.keeps_vectors or w is None,
            kind=self.kind.name,
            parameters=self.kind.parameters,
            C=self.effective_C if self.kind.has_C else None,
            intercept=self.intercept,
            intercept_scaling=self.intercept_scaling,
            row_weights=self.weights,
            class_weights=self.own_class_weights,
            certificate=certificate,
        )

    @property
    def _signed_y(self) -> Floats:
        """y as a single problem takes it."""
        return self.y if self.classes is None else 2.0 * self.y - 1

    def _split(self) -> Subproblems:
        class_pairs = list_class_pairs(self.scheme, self.classes)
        if self.scheme == Scheme.SINGLE:
            return build_single_subproblem(class_pairs, self._signed_y, self.row_weights)
        if self.own_class_weights is None:
            return split_one_vs_one(class_pairs, self.y, self.weights)
        return split_one_vs_rest(class_pairs, self.y, self.weights, self.own_class_weights)

    def _find_most_imbalanced(self) -> int:
        """Return the index of the subproblem with the most unequal class weights, which limits ν for all of them."""
        subproblems = self.subproblems
        if len(subproblems) == 1:
            return 0
        starts = subproblems.indptr[:-1]
        positive_weights = np.add.reduceat(subproblems.weights * (subproblems.targets > 0), starts)
        positive_fractions = positive_weights / np.add.reduceat(subproblems.weights, starts)
        return int(np.abs(positive_fractions - 0.5).argmax())

    def _validate_kind(self, index: int) -> StandardForm:
        entries = self.subproblems.get_slice(index)
        targets = self.subproblems.targets[entries]
        return validate_kind(self.kind, targets, self.subproblems.weights[entries], self.effective_C, self.intercept)

    def _create_problem(
        self,
        X: Matrix,
        y: Floats,
        weights: Floats,
        classes: np.ndarray | None,
        feature_names: tuple[str, ...] | None = None,
    ) -> Problem:
        return Problem.from_validated(
            X=X,
            y=y,
            classes=classes,
            weights=weights,
            kind=self.kind,
            C=self.effective_C,
            intercept=self.intercept,
            kernel=self.kernel,
            definiteness=self.definiteness,
            feature_names=feature_names,
        )

    def _prefers_coef(self) -> bool:
        subproblems = self.subproblems
        row_nnz = compute_mean_row_nnz(self.X)
        mean_size = len(subproblems.rows) / len(subproblems)
        w_entry_count = len(subproblems) * min(self.X.shape[1], mean_size * row_nnz)
        coef_entry_count = len(self.y) * row_nnz + len(subproblems.rows)
        if mean_size > _MAX_KERNEL_FORM_ROWS or w_entry_count <= 2 * coef_entry_count:
            return False
        # If the rows are far from the origin, their kernel values cancel, and only an explicit w is accurate enough.
        X = self.prepared_rows.X  # without empty columns, which may be millions
        mean = X.mean(axis=0)
        return bool(mean @ mean < 0.9999 * compute_squared_row_norms(X).mean())

    def _build_table(self, data: Floats, indices: Indices, indptr: Indices) -> CSRArrays:
        """From CSR arrays with a row for each subproblem, build those with a row for each decision function."""
        row_count = len(self.subproblems.class_pairs)
        if len(self.subproblems) < row_count:
            sizes = np.zeros(row_count + 1, indptr.dtype)
            sizes[self.subproblems.pair_indices + 1] = np.diff(indptr)
            indptr = np.cumsum(sizes, dtype=sizes.dtype)
        return CSRArrays(data, indices, indptr)

    def _get_default_intercepts(self) -> Floats:
        """Return b for the decision functions that have no subproblem, such that a class of weight zero never wins."""
        class_pairs = self.subproblems.class_pairs
        if self.scheme != Scheme.ONE_VS_ONE:
            return np.full(len(class_pairs), _MIN_SCORE)
        return np.where(np.isin(class_pairs[:, 1], self.y[self.weights > 0]), 1.0, -1.0)


def encode_labels(classes: np.ndarray, labels: np.ndarray) -> Indices:
    """Return each label's index in `classes`, or −1 if it is not among them."""
    index_by_label = {label: index for index, label in enumerate(classes.tolist())}
    return np.array([index_by_label.get(label, -1) for label in labels.tolist()], dtype=int)
