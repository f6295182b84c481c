"""A backend is credited with what it did, and with nothing else."""

import copy
import math
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from helpers import get_model_fields
from referee import Referee

import svmqp
from svmqp.backends.qp.engines import get_engine
from svmqp.solving.driver import Driver
from svmqp.solving.options import SolverOptions
from svmqp.testing import PROBLEM_VARIANTS, RandomCase, make_overlapping_classes

X, y = make_overlapping_classes(40)
parametrize_variants = pytest.mark.parametrize(("kind", "intercept"), PROBLEM_VARIANTS)
parametrize_kernels = pytest.mark.parametrize("kernel", ["linear", "rbf"])


class ReplayBackend(svmqp.Backend):
    """Yields one candidate for each mapping of fields, and counts them."""

    kinds = None
    needs_intercept = False

    def __init__(self, *candidate_fields):
        self.candidate_fields = candidate_fields
        self.yield_count = 0

    def candidates(self, task):
        for fields in self.candidate_fields:
            self.yield_count += 1
            yield svmqp.Candidate(**fields)


@cache
def solve_exactly(kernel, C=1.0):
    return svmqp.solve(svmqp.Problem(X, y, C, kernel), "dual", 1e-10)


@pytest.mark.parametrize("factor", [1, 0.9, 0])
@parametrize_variants
@pytest.mark.parametrize("seed", [0, 1], ids=["rbf", "linear"])
def test_primal_is_optimal_only_if_engine_x_is(factor, kind, intercept, seed):
    class ScaledEngine(svmqp.Engine):
        """Its multipliers are right, whatever its x is."""

        def solver(self, qp, options):
            solve = get_engine("piqp").solver(qp, options)
            return lambda tolerance: replace(result := solve(tolerance), x=factor * result.x)

    problem = RandomCase.from_seed(seed, kind, intercept).problem
    problem = problem.with_C(10 / np.ptp(problem.X) if problem.is_linear else 10) if problem.kind.has_C else problem
    assert (svmqp.solve(problem, "primal", options={"engine": ScaledEngine()}).status == "optimal") == (factor == 1)


@parametrize_kernels
def test_uncertified_candidate_is_returned_unchanged(kernel):
    alpha = 0.9995 * solve_exactly(kernel).alpha + 0.00025
    solution = svmqp.solve(solve_exactly(kernel).problem, ReplayBackend({"alpha": alpha}), 1e-9)
    assert solution.status == "inaccurate"
    assert solution.alpha.tolist() == alpha.tolist()
    assert solution.adjustments == ("derived the model from the multipliers", "derived b from w")
    assert solution.certificate.kkt["alpha_nonnegative"] == 0


@parametrize_kernels
def test_plugin_cannot_enable_polishing(kernel):
    class PolishedPlugin(ReplayBackend):
        polishes = True

    alpha = 0.9995 * solve_exactly(kernel).alpha + 0.00025
    assert svmqp.solve(solve_exactly(kernel).problem, PolishedPlugin({"alpha": alpha})).alpha.tolist() == alpha.tolist()


def test_sparsification_does_not_change_trace():
    best = solve_exactly("rbf")
    alpha = (1 - 1e-8) * solve_exactly("rbf").alpha + 0.5e-8
    sparse, verbatim = (
        svmqp.solve(best.problem, ReplayBackend({"alpha": alpha, "verbatim": each})) for each in (False, True)
    )
    assert (sparse.status, verbatim.status) == ("optimal", "optimal")
    assert (sparse.support.tolist(), len(verbatim.support)) == (best.support.tolist(), 40)
    assert "snapped multipliers to their bounds" in sparse.adjustments
    assert [point[1:] for point in sparse.trace] == [point[1:] for point in verbatim.trace]
    Referee(best.problem).check_solution(sparse)


@parametrize_kernels
def test_backend_intercept_is_certified_and_returned(kernel):
    best = solve_exactly(kernel)

    class ShiftedInterceptBackend(svmqp.Backend):
        def candidates(self, task):
            centre = task.problem.gram.centre @ best.w if best.problem.is_linear else 0
            yield svmqp.Candidate(alpha=best.alpha, b=best.b + centre + 0.3)

    solution = svmqp.solve(best.problem, ShiftedInterceptBackend())
    assert (solution.status, solution.b) == ("inaccurate", pytest.approx(best.b + 0.3))
    assert solution.certificate.primal == pytest.approx(
        float(Referee(best.problem).compute_primal(solution.b, **get_model_fields(best)))
    )


@parametrize_kernels
@pytest.mark.parametrize(
    ("corrupt", "residual"),
    [
        (lambda alpha: alpha - 0.2, "alpha_nonnegative"),
        (lambda alpha: 3 * alpha, "mu_nonnegative"),
        (lambda alpha: alpha * (y > 0), "stationary_b"),
    ],
)
def test_infeasible_multipliers_are_returned_unchanged_with_valid_bound(kernel, corrupt, residual):
    best = solve_exactly(kernel)
    solution = svmqp.solve(best.problem, ReplayBackend({"alpha": corrupt(best.alpha)}))
    assert solution.status == "inaccurate"
    assert solution.alpha.tolist() == corrupt(best.alpha).tolist()
    assert solution.certificate.kkt[residual] > 0.05
    assert solution.certificate.dual <= best.certificate.primal
    assert str(svmqp.certify(best.problem, corrupt(best.alpha))).startswith("The multipliers are not feasible")


@parametrize_kernels
def test_primal_only_backend_keeps_best_model_and_can_be_certified(kernel):
    best = solve_exactly(kernel)
    solution = svmqp.solve(
        best.problem, ReplayBackend(*(get_model_fields(best, factor) for factor in (0.2, 0.6, 0.99, 0.8)))
    )
    ((name, expected),) = get_model_fields(best, 0.99).items()
    assert getattr(solution, name).tolist() == expected.tolist()
    assert svmqp.solve(best.problem, ReplayBackend(get_model_fields(best))).status == "optimal"


@parametrize_kernels
def test_bounds_can_come_from_different_candidates(kernel):
    best = solve_exactly(kernel)
    good_model = {"alpha": best.alpha / 9, **get_model_fields(best)}
    good_alpha = {"alpha": best.alpha, **get_model_fields(best, 2)}
    solution = svmqp.solve(best.problem, ReplayBackend(good_model, good_alpha))
    assert solution.status == "optimal"
    assert min(point.gap for point in solution.trace) > 0.01
    Referee(best.problem).check_solution(solution)


@parametrize_variants
@pytest.mark.parametrize("seed", range(4))
def test_bounds_hold_for_random_candidates(kind, intercept, seed):
    """The rows repeat, so the certified model has been through postsolve."""
    problem = RandomCase.from_seed(seed, kind, intercept).problem
    random = np.random.default_rng(seed)
    referee = Referee(problem)
    best = svmqp.solve(problem)

    class RandomBackend(ReplayBackend):
        def candidates(self, task):
            sizes = {"beta": len(task.problem.form.lo), "w": problem.features, "coef": len(task.problem), "b": 1}
            for _ in range(3):
                yield svmqp.Candidate(**{name: random.normal(size=sizes[name]) for name in self.candidate_fields})

    for names in (["beta"], ["coef"], ["beta", "coef", "b"], ["w" if problem.is_linear else "coef", "b"]):
        solution = svmqp.solve(problem, RandomBackend(*names))
        assert solution.certificate.dual <= best.certificate.primal
        if kind != "nu-svc":  # which is returned at another scale
            assert solution.certificate.primal >= referee.compute_primal(solution.b, solution.w, solution.coef)
        assert solution.certificate.primal >= best.certificate.dual
        assert intercept or solution.b == 0


def test_time_to_tol_excludes_later_candidates():
    best = solve_exactly("linear", 100)
    backend = ReplayBackend(*[{"alpha": (1 - 3e-4) * best.alpha}] * 4)
    solution = svmqp.solve(best.problem, backend, 1e-2)
    assert (solution.status, backend.yield_count) == ("optimal", 4)  # solve continues until w converges
    assert solution.solver_seconds == solution.trace[0].seconds < solution.trace[1].seconds
    assert solution.solver_seconds < solution.seconds_to_tol < solution.seconds

    backend.yield_count = 0
    request = SolverOptions(backend, 1e-2, stop_at_tol=True)
    assert (Driver(best.problem, request, None).solve().status, backend.yield_count) == ("optimal", 1)


@parametrize_kernels
@pytest.mark.parametrize(("kind", "field"), [("svc", "alpha"), ("svc", "coef"), ("svr", "beta")])
def test_candidate_may_follow_original_rows_despite_presolve(kernel, kind, field):
    rows = np.append(np.arange(40), [3, 3, 7])
    weights = np.where(np.arange(43) == 5, 0, 1)
    problem = svmqp.Problem(X[rows], y[rows], kernel=kernel, sample_weight=weights, kind=kind)
    expected = svmqp.solve(problem, "dual", 1e-10)
    values = problem.form.split_coef(expected.beta) if field == "beta" else getattr(expected, field)
    solution = svmqp.solve(problem, ReplayBackend({field: values}))
    assert solution.status == "optimal"
    assert solution.beta == pytest.approx(expected.beta, abs=1e-6)


def overwrite_array(array, values):
    with suppress(ValueError):
        array.flags.writeable = True
    base = array if array.flags.writeable or array.base is None else array.base
    with suppress(ValueError):
        base.flags.writeable = True
        base[...] = np.reshape(values, base.shape)


@parametrize_kernels
@pytest.mark.parametrize(
    "mutate",
    [
        lambda task: setattr(task.problem, "costs", task.problem.costs / 100),
        lambda task: setattr(task.problem, "form", task.problem.original.with_C(0.01).form),
        lambda task: [overwrite_array(bound, bound / 100) for bound in (task.problem.form.lo, task.problem.form.hi)],
        lambda task: overwrite_array(task.problem.X, 0 * task.problem.X),
        lambda task: overwrite_array(task.problem.original.X, 0 * task.problem.original.X),
        lambda task: overwrite_array(task.problem.original.weights, task.problem.original.weights / 100),
        lambda task: task.images.evaluate_multipliers(y * solve_exactly("rbf", 0.01).alpha).outputs.fill(0),
        lambda task: vars(task).update(goal=1.0, gap=0.0),
    ],
)
def test_plugin_mutation_does_not_affect_certificate(kernel, mutate):
    problem = svmqp.Problem(X, y, kernel=kernel)
    fields = {"alpha": solve_exactly(kernel, 0.01).alpha}
    before = copy.deepcopy(problem)

    class MutatingBackend(ReplayBackend):
        def candidates(self, task):
            mutate(task)
            yield from super().candidates(task)

    mutated = svmqp.solve(problem, MutatingBackend(fields))
    unmutated = svmqp.solve(before, ReplayBackend(fields))
    assert (mutated.status, mutated.certificate) == ("inaccurate", unmutated.certificate)
    assert np.array_equal(problem.X, X)
    assert (problem.weights == 1).all()


@parametrize_kernels
def test_candidate_arrays_are_copied_before_backend_resumes(kernel):
    best = solve_exactly(kernel)

    class BufferReusingBackend(svmqp.Backend):
        def candidates(self, task):
            arrays = {"alpha": 0.9 * best.alpha, **get_model_fields(best, 0.9)}
            yield svmqp.Candidate(**arrays)
            for array in arrays.values():
                array.fill(math.nan)

    solution = svmqp.solve(best.problem, BufferReusingBackend())
    assert solution.alpha.tolist() == (0.9 * best.alpha).tolist()
    Referee(best.problem).check_solution(solution)


@pytest.mark.parametrize("problem", [{"C": math.inf}, {"kind": "nu-svc"}])
def test_witness_is_credited_to_search_and_not_to_failed_backend(problem):
    class Broken(ReplayBackend):
        def candidates(self, task):
            raise RuntimeError("broken")

    solution = svmqp.solve(svmqp.Problem([[0, 0], [1, 1], [0, 1], [1, 0]], [0, 0, 1, 1], **problem), Broken())
    assert (solution.status, solution.method) == ("infeasible", "witness search")


@pytest.mark.parametrize("change", [{"kind": "squared-svc"}, {"kind": "svr"}, {"intercept": False}])
def test_plugin_is_not_started_on_undeclared_problem(change):
    class DefaultBackend(svmqp.Backend):
        def candidates(self, task):
            pytest.fail("it was started")

    solution = svmqp.solve(svmqp.Problem(X, y, **change), DefaultBackend())
    assert (solution.status, "solves only" in solution.message) == ("failed", True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"alpha": [1.0]}, "shape"), ({"w": [0, 0, 0], "b": [1, 2]}, "2 values"), ({"w": [math.nan] * 3}, "no finite")],
)
def test_malformed_candidate_fails_with_its_cause(fields, cause):
    solution = svmqp.solve(svmqp.Problem(X, y), ReplayBackend(fields))
    assert (solution.status, cause in solution.message) == ("failed", True)
