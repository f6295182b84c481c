from dataclasses import replace

import pandas as pd
import pytest

import svmqp
from svmqp.experiment import Case, Results
from svmqp.solving.solution import Status

MARKUP = "=<script>alert(1)</script> | *a* _b_ [c](d) `e` $\\frac{$ &amp; www.example.com 数据"


@pytest.fixture(scope="session")
def markup():
    """A name that has markup of every output format."""
    return MARKUP


@pytest.fixture(scope="session")
def comparison():
    return svmqp.compare(svmqp.Problem(*svmqp.load("overlap", rows=40)), ["dual", "smo"], trace=True)


@pytest.fixture(scope="session")
def markup_report(tmp_path_factory):
    """The directory of a report in which every name that a user can choose is markup."""
    X, y = svmqp.load("moons", rows=30)
    frame = pd.DataFrame(X, columns=["$x_{$", "<b>y</b>"])
    problem = svmqp.Problem(frame, ["$\\bad{$" if label > 0 else "_low" for label in y], kernel="rbf")
    (case,) = Results.from_comparison(svmqp.compare(problem, {MARKUP: "smo", "_dual": "dual"}, trace=True)).cases
    case = replace(case, problem=replace(case.problem, data=MARKUP, name=MARKUP))
    directory = tmp_path_factory.mktemp("markup")
    svmqp.write_report(Results(MARKUP, f"{MARKUP}\n\n1. one\n\n# two\n\n- three", (case,)), directory)
    return directory


@pytest.fixture(scope="session")
def make_results(comparison):
    """Build results with chosen times. Each problem maps backends to solver seconds, or to the fields of a run.

    The extra field `gap` makes a run inaccurate. By default, `timings` equal `solver_timings`.
    """
    (template,) = Results.from_comparison(comparison).cases

    def make_run(backend, fields):
        fields = dict(fields) if isinstance(fields, dict) else {"solver_timings": (fields,)}
        defaults = {"backend": backend, "trace": (), "claims_optimal": None, "counters": {}, "time_limit": 100.0}
        defaults["timings"] = fields.setdefault("solver_timings", (1.0,))
        if "gap" in fields:
            certificate = template.runs[0].certificate
            defaults["certificate"] = replace(certificate, dual=certificate.primal * (1 - fields.pop("gap")))
            defaults["status"] = Status.INACCURATE
        return replace(template.runs[0], **defaults | fields)

    def make_results(*problems, parameters=None):
        cases = []
        for index, runs in enumerate(problems):
            fields = parameters[index] if parameters else {"data": f"set{index}"}
            summary = replace(template.problem, name=fields.get("data", "data"), **fields)
            cases.append(Case(summary, tuple(make_run(*item) for item in runs.items()), template.pairs))
        return Results("Test", "", tuple(cases))

    return make_results
