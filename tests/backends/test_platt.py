import math

import numpy as np
import pytest

import svmqp


def build_problem(data="moons", rows=60, seed=0, **parameters):
    return svmqp.Problem(*svmqp.load(data, rows=rows, seed=seed), **parameters)


def solve_with_platt(problem, **options):
    return svmqp.solve(problem, "platt", options=options)


@pytest.mark.parametrize(
    ("data", "parameters"),
    [
        ("separable", {"C": math.inf}),
        ("overlap", {"C": 1}),
        ("moons", {"kernel": "rbf"}),
        ("circles", {"kernel": "rbf", "C": math.inf}),
        ("circles", {"kernel": svmqp.Polynomial(2, 1.0, 1.0), "C": 10}),
    ],
)
def test_platt_agrees_with_the_dual_qp(data, parameters):
    comparison = svmqp.compare(build_problem(data, **parameters), ["platt", "dual"])
    assert comparison.solutions["platt"].status == "optimal"
    assert comparison.agree


def test_two_rows_take_one_exact_step():
    solution = solve_with_platt(svmqp.Problem([[0.0], [2.0]], [-1, 1], C=10), intercept="last_pair")
    assert solution.counters["steps"] == 1
    assert [*solution.alpha, *solution.w, solution.b] == pytest.approx([0.5, 0.5, 1, -1])


@pytest.mark.parametrize("second", ["random", "largest", "second_order"])
@pytest.mark.parametrize("errors", ["cached", "recomputed", "stale_choice"])
def test_every_correct_heuristic_closes_the_gap(second, errors):
    assert solve_with_platt(build_problem(rows=24, kernel="rbf"), second=second, errors=errors).status == "optimal"


def test_slow_convergence_is_not_a_stall():
    solution = solve_with_platt(build_problem("separable", rows=40, seed=4, C=10))
    assert solution.status == "optimal"
    assert solution.counters["passes"] > 300


def test_a_better_second_index_takes_fewer_steps():
    problem = build_problem(kernel="rbf")
    steps = [
        solve_with_platt(problem, second=second).counters["steps"] for second in ("second_order", "largest", "random")
    ]
    assert steps[0] < steps[1] < steps[2]


@pytest.mark.parametrize("errors", ["cached", "recomputed"])
def test_kernel_evaluation_counter_matches_the_operand(errors, monkeypatch):
    from svmqp.kernels.operands import CompiledOperand

    value_counts = []

    def wrap_with_counter(evaluate):
        return lambda rows, sources, *rest: (
            value_counts.append(len(rows) * len(sources)),
            evaluate(rows, sources, *rest),
        )

    for method in ("fill_tile", "accumulate_tile"):
        monkeypatch.setattr(CompiledOperand, method, wrap_with_counter(getattr(CompiledOperand, method)))
    # The certificate of a linear problem evaluates no kernel values.
    solution = solve_with_platt(build_problem("overlap", rows=20), errors=errors)
    assert solution.counters["kernel_evaluations"] == sum(value_counts) > 0


def test_the_cache_saves_kernel_evaluations_and_changes_no_step():
    cached, uncached = (
        solve_with_platt(build_problem(kernel="rbf"), errors=errors) for errors in ("cached", "recomputed")
    )
    assert uncached.alpha == pytest.approx(cached.alpha, abs=1e-3)
    assert uncached.counters["kernel_evaluations"] > 5 * cached.counters["kernel_evaluations"]


@pytest.mark.parametrize("errors", ["stale_step", "zeroed"])
def test_stale_error_in_the_step_decreases_the_dual_and_is_not_certified(errors):
    solution = solve_with_platt(build_problem(kernel="rbf"), second="largest", errors=errors, max_passes=40)
    assert solution.status == "inaccurate"
    assert np.diff([point.dual for point in solution.trace]).min() < -1e-3


def test_passes_without_change_claim_optimality_at_a_large_gap():
    solution = solve_with_platt(build_problem("separable", rows=40, C=10), second="random", passes=3)
    assert (solution.status, solution.claims_optimal) == ("inaccurate", True)
    assert solution.certificate.gap > 0.01


def test_last_pair_intercept_can_be_suboptimal_with_optimal_alpha():
    problem = build_problem("separable", rows=20, seed=1, C=0.02)
    wrong, right = (
        solve_with_platt(problem, second="largest", intercept=intercept) for intercept in ("last_pair", "best")
    )
    low, high = right.certificate.b_interval
    assert (wrong.status, right.status) == ("inaccurate", "optimal")
    assert wrong.certificate.dual == pytest.approx(right.certificate.dual)
    assert not low <= wrong.b <= high


def test_seed_determines_random_choices():
    first, again, other = (
        solve_with_platt(build_problem(), second="random", passes=1, seed=seed).alpha for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_time_limit_stops_platt_within_a_pass():
    solution = svmqp.solve(build_problem(rows=500, kernel="rbf"), "platt", time_limit=1e-9)
    assert solution.status == "time_limit"
    assert solution.counters["steps"] <= 1


@pytest.mark.parametrize(
    ("options", "words"),
    [({"second": "larjest"}, "did you mean 'largest'"), ({"passes": 0}, "1 or more"), ({"seed": 0.5}, "whole number")],
)
def test_invalid_option_is_named_in_the_error(options, words):
    with pytest.raises(svmqp.InputError, match=words):
        solve_with_platt(build_problem(), **options)
