"""One set of tests, over every registered backend and every kind of engine."""

from importlib.util import find_spec
from typing import NamedTuple

import pytest

import svmqp
from svmqp.backends import get_backend_paths
from svmqp.testing import BackendTests, RandomCase

LIBSVM_KINDS = {"svc", "nu-svc", "svr", "nu-svr", "one-class"}


class Support(NamedTuple):
    kinds: set = LIBSVM_KINDS | {"squared-svc", "squared-svr", "quantile", "huber"}
    kernels: bool = True
    intercepts: tuple = (True, False)


# What the docs promise. It is written here, and not asked of the backends, so that a wrong refusal fails.
SUPPORT = {
    "auto": Support(),
    "primal": Support(),
    "dual": Support(),
    "smo": Support(),
    "interior": Support(kernels=False),
    "coordinate": Support(kernels=False),
    "newton": Support(kernels=False),
    "platt": Support({"svc"}, intercepts=(True,)),
    "libsvm": Support(LIBSVM_KINDS, intercepts=(True,)),
    "intelex": Support(LIBSVM_KINDS - {"one-class"}, intercepts=(True,)),
    "liblinear": Support({"svc", "squared-svc"}, kernels=False, intercepts=(False,)),
}
WITH_ENGINES = [f"{form}:{engine}" for form in ("primal", "dual") for engine in ("osqp", "clarabel", "scs", "highs")]


def test_support_table_lists_every_backend():
    assert set(SUPPORT) == set(get_backend_paths())


class TestEveryBackend(BackendTests):
    @pytest.fixture(params=[*SUPPORT, *WITH_ENGINES, "dual:cvxpy-osqp"])
    def backend(self, request):
        if request.param == "intelex" and find_spec("sklearnex") is None:
            pytest.skip("scikit-learn-intelex is not installed")
        return request.param

    def supports(self, backend, problem):
        kinds, kernels, intercepts = SUPPORT[backend.partition(":")[0]]
        return problem.kind.name in kinds and (kernels or problem.is_linear) and problem.intercept in intercepts


def test_incorrect_refusal_fails_conformance_suite():
    class Refuses(svmqp.Backend):
        def refusal(self, problem):
            return "not today"

        def candidates(self, task):
            yield svmqp.Candidate()

    class Expects(BackendTests):
        def supports(self, backend, problem):
            return True

    with pytest.raises(AssertionError, match="not today"):
        Expects().test_solve_is_deterministic(Refuses())


@pytest.mark.parametrize("backend", ["auto", "smo", "primal", "dual"])
def test_main_backends_certify_every_random_problem(backend):
    for seed in range(24):
        case = RandomCase.from_seed(seed)
        for each in (case, *case.build_equivalent_cases().values()):
            assert svmqp.solve(each.problem, backend).status == "optimal", seed
