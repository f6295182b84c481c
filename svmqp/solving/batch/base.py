"""The Python side of a batch: packing small subproblems for a compiled driver, and reading its results."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, pairwise

import numpy as np

from svmqp.certificate.result import CertificateSet
from svmqp.problems.kinds import Kind
from svmqp.problems.standard_form import StandardForm
from svmqp.solving.batch import layout
from svmqp.solving.batch.certificates import LazyCertificates, get_group_intercepts
from svmqp.solving.batch.layout import BatchProblems, OutputTransform
from svmqp.solving.fit_result import FitResult, SubproblemSolution, Variant, collect_failures
from svmqp.solving.options import SolverOptions
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import Floats, Indices, Matrix, as_readonly, stack_rows
from svmqp.utils.matrix_ops import select_columns
from svmqp.utils.parallel import threads
from svmqp.utils.parallel.deadline import Deadline
from svmqp.utils.summation import compute_binned_sums

_MAX_WORK_PER_CALL = 5e6
"""In estimated nanoseconds, as all work is. The deadline and Ctrl-C are checked between calls of a compiled driver."""
_SUBPROBLEM_OVERHEAD = 2e4
_MAX_SERIAL_WORK = 3e5
"""Preparing a second chunk in Python takes as long."""


class Batch(ABC):
    """Every subproblem of a training set in every variant. The caller finishes those whose gap exceeds `tol`.

    A subclass supplies the compiled driver, and defines the `weights` by which it represents a model.
    """

    def __init__(self, training_set: TrainingSet, variants: Sequence[Variant], options: SolverOptions) -> None:
        self._training_set = training_set
        self._subproblems = subproblems = training_set.subproblems
        self._variants = variants
        self._tol = float(options.tol)
        has_offset = training_set.kind.task == "regression" and training_set.intercept
        self._transform = OutputTransform(
            target_offset=float(np.median(subproblems.targets)) if has_offset else 0.0,
            is_divided=type(training_set.kind).read is not Kind.read,
            is_expanded=training_set.kernel.is_linear,
        )
        self.beta = np.zeros((len(variants), len(subproblems.rows)))
        """Each variant's multipliers, one for each entry of `Subproblems.rows`."""
        self.results = np.full((len(variants), len(subproblems), layout.RESULT_SIZE), np.nan)
        """The result vector of each variant and subproblem. It is NaN if the subproblem was not reached."""

    def solve(self, deadline: Deadline) -> None:
        """Solve chunks of subproblems in parallel, until all are done or the deadline expires."""
        sizes = self._subproblems.sizes
        cumulative_work = np.cumsum(self._estimate_work(sizes) + _SUBPROBLEM_OVERHEAD) * len(self._variants)
        total_work = cumulative_work[-1]
        chunk_count = threads.count_chunks(total_work - _MAX_SERIAL_WORK)
        if chunk_count == 1:
            self._solve_chunk(0, len(sizes), deadline)
            return
        edges = np.unique(np.searchsorted(np.append(0, cumulative_work), np.linspace(0, total_work, chunk_count + 1)))
        threads.parallel_map(lambda chunk: self._solve_chunk(*chunk, deadline), list(pairwise(edges.tolist())))

    @cached_property
    def gaps(self) -> Floats:
        """The gaps after `solve`, as variants × subproblems. A missing or invalid result has an infinite gap."""
        primal = self.results[..., layout.PRIMAL]
        dual = self.results[..., layout.DUAL]
        with np.errstate(all="ignore"):
            gaps = (primal - dual) / np.abs(primal)
        if self._training_set.kind.task == "regression":  # for the other tasks, an optimum of 0 means no margin
            gaps[(primal == 0) & (dual == 0)] = 0
        return np.where((gaps >= 0) & (self.results[..., layout.SQUARED_W_NORM] >= 0), gaps, np.inf)

    @abstractmethod
    def compute_model(self, variant: int) -> tuple[Floats, Floats]:
        """Return a variant's `weights` and `b` as the user gets them."""

    @abstractmethod
    def compute_outputs(self, X: Matrix, weights: Floats) -> Floats:
        """Return w·φ(x) for new rows and for the stacked `weights` of some models, as models × rows × subproblems."""

    def build_fit_result(self, variant: int, replacements: Mapping[int, SubproblemSolution]) -> FitResult:
        """Return a variant's result, with `replacements` for the subproblems that the Python driver finished."""
        training_set = self._training_set
        subproblems = self._subproblems
        results = self.results[variant]
        coef = self._compute_coef(variant)
        b = self._compute_b(variant)
        beta = coef if np.array_equal(coef, self.beta[variant]) else self.beta[variant]
        gaps = self.gaps[variant].copy()
        iterations = np.fmax(results[:, layout.CANDIDATE_COUNT], 0).astype(int)  # NaN becomes 0
        w = None
        if training_set.kernel.is_linear and (replacements or not training_set.omits_w):
            w = self._compute_w(variant, coef)
        if replacements:
            coef = coef.copy()
            beta = beta.copy()
            for index, solution in replacements.items():
                coef[subproblems.get_slice(index)] = solution.coef
                beta[subproblems.get_slice(index)] = solution.beta
                b[index] = solution.b
                gaps[index] = solution.certificate.gap
                iterations[index] += solution.candidate_count
            if w is not None:
                w = stack_rows([replacements[i].w if i in replacements else w[[i]] for i in range(len(subproblems))])
        assumptions = training_set.definiteness.assumptions
        certificates = LazyCertificates(
            self._variants[variant][0],
            training_set.intercept,
            assumptions,
            results,
            {index: solution.certificate for index, solution in replacements.items()},
        )
        certificate_set = CertificateSet(certificates, gaps, certificates.compute_max_residuals(), assumptions)
        return FitResult(coef, beta, b, w, certificate_set, iterations, *collect_failures(replacements))

    @abstractmethod
    def _compute_w(self, variant: int, coef: Floats) -> Matrix:
        """Return `FitResult.w` for the linear kernel."""

    @abstractmethod
    def _estimate_work(self, sizes: Indices) -> Floats:
        """Return the work of one solve for each of these row counts."""

    @abstractmethod
    def _solve_variants(
        self, problems: BatchProblems, subproblems: slice, ranges: Iterator[range], beta: Floats, results: Floats
    ) -> None:
        """Call the compiled driver for each range of variants, to fill `beta` and `results` for these subproblems."""

    def _compute_coef(self, variant: int) -> Floats:
        """Return a variant's `coef` as the user gets it. It may be a view of `beta`."""
        coef = self.beta[variant]
        scales = self.results[variant, :, layout.SCALE]
        if (scales != 1).any():
            coef = coef * np.repeat(np.nan_to_num(scales, nan=1.0), self._subproblems.sizes)
        if self._transform.is_divided:
            coef = coef / np.repeat(self._divisors[variant], self._subproblems.sizes)
        return coef

    def _compute_b(self, variant: int) -> Floats:
        """Return a variant's `b` as the user gets it."""
        return self.results[variant, :, layout.B] / self._divisors[variant]

    @cached_property
    def _divisors(self) -> Floats:
        """The numbers by which the kind divides the models after `solve`, as variants × subproblems."""
        divisors = np.ones(self.results.shape[:2])
        if self._transform.is_divided:
            for variant, (kind, _) in enumerate(self._variants):
                intercepts = get_group_intercepts(kind, self.results[variant])
                divisors[variant] = [kind.read(each).divisor for each in intercepts]
        return divisors

    def _append_constant(self, X: Matrix) -> Matrix:
        """Append the column that implements a penalized intercept, if there is one."""
        constant = self._training_set.intercept_scaling
        return X if constant is None else select_columns(X, np.arange(X.shape[1]), constant)

    def _solve_chunk(self, first: int, stop: int, deadline: Deadline) -> None:
        """Solve every variant of the subproblems first … stop − 1."""
        entries = slice(self._subproblems.indptr[first], self._subproblems.indptr[stop])
        sizes = self._subproblems.sizes[first:stop]
        indptr = self._subproblems.indptr[first : stop + 1] - entries.start
        forms = self._build_forms(entries, sizes)
        variant_count = len(self._variants)
        group_count = len(forms.totals) // (variant_count * len(sizes))
        problems = BatchProblems(indptr, np.array(self._subproblems.rows[entries]), forms, group_count, self._transform)
        # A driver's workspace holds one subproblem, so only a chunk of one can be continued in a later call.
        step = variant_count if len(sizes) > 1 else max(1, int(_MAX_WORK_PER_CALL / self._estimate_work(sizes)[0]))
        ranges = (
            range(start, min(start + step, variant_count))
            for start in range(0, variant_count, step)
            if deadline.remaining > 0
        )
        beta = np.zeros((variant_count, indptr[-1]))
        results = np.full((variant_count, len(sizes), layout.RESULT_SIZE), np.nan)
        try:
            self._solve_variants(problems, slice(first, stop), ranges, beta, results)
        finally:  # finished variants are kept even if the rest is cancelled
            self.beta[:, entries] = beta
            self.results[:, first:stop] = results

    def _build_forms(self, entries: slice, sizes: np.ndarray) -> StandardForm:
        """Concatenate the standard forms of all variants of the subproblems that have these entries and sizes.

        A kind defines each row's variables separately, so one call covers many subproblems and values of C.
        """
        targets = self._subproblems.targets[entries] - self._transform.target_offset
        weights = self._subproblems.weights[entries]
        weight_sums = compute_binned_sums(weights, np.repeat(np.arange(len(sizes)), sizes), len(sizes))
        forms = []
        totals = []
        for kind, same_kind in groupby(self._variants, lambda variant: variant[0]):
            Cs = np.array([[C] for _, C in same_kind])
            forms.append(kind.build_standard_form(np.tile(targets, len(Cs)), (Cs * weights).ravel()))
            group_totals = kind.totals(Cs * weight_sums) if self._training_set.intercept else []
            table = np.empty((len(Cs), len(sizes), len(group_totals)))
            for group, total in enumerate(group_totals):
                table[..., group] = total
            totals.append(table.ravel())
        joined = forms[0]._replace(totals=as_readonly(np.concatenate(totals)))
        if len(forms) == 1:
            return joined
        names = ("targets", "lo", "hi", "ridge", "groups")
        arrays = {name: as_readonly(np.concatenate([getattr(form, name) for form in forms])) for name in names}
        return joined._replace(**arrays)
