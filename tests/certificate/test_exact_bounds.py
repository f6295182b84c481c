"""Both bounds of every kind against exact arithmetic, with no tolerance, on inputs with large rounding errors."""

import numpy as np
import pytest
from referee import Referee

import svmqp
from svmqp.problems.kinds import KINDS, as_kind
from svmqp.solving.batch.linear import CoordinateBatch, NewtonBatch
from svmqp.solving.batch.smo import SMOBatch
from svmqp.solving.multiclass import build_training_set
from svmqp.solving.options import SolverOptions
from svmqp.testing import PROBLEM_VARIANTS, RandomCase, make_overlapping_classes
from svmqp.utils.parallel.deadline import Deadline

parametrize_variants = pytest.mark.parametrize(("kind", "intercept"), PROBLEM_VARIANTS)


@parametrize_variants
@pytest.mark.parametrize("seed", range(8))
def test_bounds_hold_for_any_answer_at_any_scale_and_offset(kind, intercept, seed):
    rng = np.random.default_rng(seed)
    unit = 10.0 ** rng.integers(-8, 9)
    offset = [0, 1e3, 1e9, 0][seed // 2]
    X = (rng.normal(size=(8, 2)) + offset) * unit
    y = np.resize([1.0, -1.0], 8)
    alpha = np.repeat([0.125, 0.875, 0.25, 0.75], 2)
    kernel = svmqp.Linear() if seed % 2 else svmqp.RBF(unit**-2)
    beta = alpha if kind == "one-class" else y * alpha
    model = rng.normal(size=2 if seed % 2 else 8)
    level = offset * (KINDS[kind].task == "regression")
    y = {"classification": y, "regression": rng.normal(size=8) + level, "novelty": None}[KINDS[kind].task]
    problem = svmqp.Problem(X, y, kernel=kernel, kind=kind, intercept=intercept)
    given = {"w": model / unit} if problem.is_linear else {"coef": model}
    b = (level - problem.is_linear * offset * model.sum() + 0.1) * intercept
    Referee(problem).check(svmqp.certify(problem, beta=beta, b=b, **given), beta, b, **given)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kernel", [svmqp.Linear(), svmqp.RBF(0.5)], ids=["linear", "rbf"])
def test_bounds_hold_for_the_postsolved_model_of_many_equal_rows(kind, kernel):
    rng = np.random.default_rng(0)
    rows = 100_000 if kind == "svc" and kernel.name == "rbf" else 12_000
    task = KINDS[kind].task
    X = 1.0 + rng.integers(2, size=(rows, 3))
    y = 1.0 * (rng.random(rows) < 0.3 * X.sum(axis=1) - 0.85) + (task == "regression") * X[:, 0]
    parameters = {"C": 1e3} if KINDS[kind].has_C else {"nu": 0.9}
    weights = (
        {"class_weight": "balanced"} if task == "classification" else {"sample_weight": rng.choice([0.1, 0.7], rows)}
    )
    problem = svmqp.Problem(X, None if task == "novelty" else y, kernel=kernel, kind=kind, **parameters, **weights)
    solution = svmqp.solve(problem)
    assert solution.status == "optimal"
    Referee(problem).check_solution(solution)


@pytest.mark.parametrize("backend", ["smo", "primal", "dual"])
@pytest.mark.parametrize(
    ("offset", "kernel", "must_be_optimal"),
    [
        (1e4, svmqp.Linear(), True),
        (1e7, svmqp.Linear(), True),
        (1e11, svmqp.Linear(), False),
        (0, svmqp.RBF(1e-6), True),
        (0, svmqp.RBF(1e-12), False),
    ],
)
def test_upper_bound_covers_the_division_by_rho(backend, offset, kernel, must_be_optimal):
    X, y = make_overlapping_classes(20, apart=1.5)
    problem = svmqp.Problem(X * np.pi + offset, y, kernel=kernel, kind="nu-svc", nu=0.43)
    solution = svmqp.solve(problem, backend)
    assert solution.status == "optimal" or not must_be_optimal
    Referee(problem).check_solution(solution)


@pytest.mark.parametrize("seed", range(10))
def test_upper_bound_covers_the_uncentring_of_b(seed):
    """The row at the centre has an output of exactly 0 there, lies on its margin, and is costly."""
    X = np.array([[1000.0], [1000.0], [1001.0]])
    problem = svmqp.Problem(X, [1, -1, -1], sample_weight=[1, 1e6, 1])
    w = -1e-10 * np.random.default_rng(seed).random()

    class FixedBackend(svmqp.Backend):
        def candidates(self, task):
            yield svmqp.Candidate(alpha=[1, 1, 0], w=[w], verbatim=True)

    Referee(problem).check_solution(svmqp.solve(problem, FixedBackend()))


def solve_in_batch(X, y, variants, batch_class=SMOBatch, **arguments):
    """Run a compiled batch driver without its fallback to `Driver`."""
    kind, C = variants[0]
    training = build_training_set(X, y, kind=kind, C=C if kind.has_C else None, **arguments)
    batch = batch_class(training, variants, SolverOptions())
    batch.solve(Deadline())
    return training, batch


def check_batch(training, batch, variants, y):
    for index, (kind, C) in enumerate(variants):
        fits = batch.build_fit_result(index, {})
        assert len(fits.certificates.members) == len(fits.b) > 0
        for part, certificate in enumerate(fits.certificates.members):
            span = training.subproblems.get_slice(part)
            rows = training.subproblems.rows[span]
            targets = None if y is None else training.subproblems.targets[span]
            arguments = training.X[rows], targets, C if kind.has_C else None, training.kernel, training.weights[rows]
            referee = Referee(svmqp.Problem(*arguments, kind=kind, intercept=training.intercept))
            gap = referee.check(
                certificate, fits.beta[span], fits.b[part], None if fits.w is None else fits.w[part], fits.coef[span]
            )
            assert gap <= 1e-6 or certificate.gap > 1e-6


@parametrize_variants
@pytest.mark.parametrize(
    ("batch_class", "seed"), [*((SMOBatch, seed) for seed in range(4)), *((NewtonBatch, seed) for seed in (1, 3, 5))]
)
def test_batch_bounds_hold_along_a_path(kind, intercept, batch_class, seed):
    case = RandomCase.from_seed(seed, kind, intercept)
    if "nu" in case.kind.parameters:
        variants = [(as_kind(kind, nu=fraction * case.kind.nu), 1.0) for fraction in (0.8, 0.9, 1)]
    else:
        variants = [(case.kind, C / np.ptp(case.X) ** (seed % 2)) for C in (0.03, 0.3, 3.0)]
    y = None if kind == "one-class" else case.y
    training, batch = solve_in_batch(
        case.X, y, variants, batch_class, kernel=case.kernel, sample_weight=case.weights, intercept=intercept
    )
    assert batch.gaps.max() <= 1e-6
    check_batch(training, batch, variants, y)


@parametrize_variants
def test_coordinate_batch_bounds_hold_along_a_path(kind, intercept):
    random = np.random.default_rng(0)
    X = random.random((16, 30)) * (random.random((16, 30)) < 0.3)
    y = {"classification": np.arange(16) % 2, "regression": random.normal(size=16)}.get(as_kind(kind).task)
    if "nu" in as_kind(kind).parameters:
        variants = [(as_kind(kind, nu=nu), 1.0) for nu in (0.3, 0.5)]
    else:
        variants = [(as_kind(kind), C) for C in (0.1, 3.0)]
    weights = random.uniform(0.5, 2, 16)
    training, batch = solve_in_batch(
        X, y, variants, CoordinateBatch, kernel=svmqp.Linear(), sample_weight=weights, intercept=intercept
    )
    assert batch.gaps.max() <= 1e-6
    check_batch(training, batch, variants, y)


@pytest.mark.parametrize("kind", ["svc", "squared-svc", "nu-svc"])
@pytest.mark.parametrize("gamma", [1e-11, 1e-5, 0.5, 1e4])
def test_batch_bounds_hold_for_each_pair_of_classes(kind, gamma):
    y = np.arange(32) % 4
    X = np.random.default_rng(0).normal(size=(32, 3)) + y[:, None] + 1e5
    X[-3:] = X[:3]
    variants = [(as_kind(kind), C) for C in ([1.0] if kind == "nu-svc" else [1.0, 1e4])]
    check_batch(*solve_in_batch(X, y, variants, kernel=svmqp.RBF(gamma)), variants, y)


@pytest.mark.parametrize("kind", ["svc", "squared-svc", "nu-svc"])
@pytest.mark.parametrize("offset", [0, 10, 1e3])
def test_newton_batch_bounds_hold_for_unscaled_columns(kind, offset):
    y = np.arange(36) % 3
    X = (np.random.default_rng(0).normal(size=(36, 3)) + y[:, None] + offset) * [1e-3, 1, 1e4]
    variants = [(as_kind(kind, nu=0.95), 1.0)] if kind == "nu-svc" else [(as_kind(kind), C) for C in (1e-2, 1e2)]
    training, batch = solve_in_batch(X, y, variants, NewtonBatch)
    assert offset or batch.gaps.max() <= 1e-6
    check_batch(training, batch, variants, y)


@pytest.mark.parametrize(("batch_class", "kernel"), [(SMOBatch, svmqp.RBF(0.5)), (NewtonBatch, svmqp.Linear())])
def test_batch_bounds_cover_the_rounding_of_b_with_huge_targets(batch_class, kernel):
    X, _ = make_overlapping_classes(20)
    y = 1e8 + np.sin(X[:, 0]) / 3
    variants = [(as_kind("svr", epsilon=0.01), 1.0), (as_kind("svr", epsilon=0.01), 1e3)]
    check_batch(*solve_in_batch(X, y, variants, batch_class, kernel=kernel), variants, y)
