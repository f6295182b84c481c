"""A user-defined kind takes its parameters from a TOML file and from the command line."""

import sys

import pytest

import svmqp
from svmqp import Experiment, InputError
from svmqp.experiment.grid import expand_grid

SOURCE = """
from dataclasses import dataclass

import svmqp


@dataclass(frozen=True)
class Quantile(svmqp.Kind):
    tau: float
    name = "quantile"
    task = "regression"

    def __post_init__(self):
        if not 0 < self.tau < 1:
            raise svmqp.InputError(f"tau must lie between 0 and 1, not {self.tau}.")

    def variables(self, y, costs):
        return [svmqp.Variable(target=y, lo=(self.tau - 1) * costs, hi=self.tau * costs)]
"""
PROBLEM = "[[problems]]\ndata = 'constant.csv'\nkind = 'pinball:Quantile'\n"


@pytest.fixture(autouse=True)
def _write_kind_and_data(study, monkeypatch):
    """The only feature is constant, so the optimal model is the τ-quantile of the targets 1, …, 9."""
    (study.directory / "pinball.py").write_text(SOURCE)
    (study.directory / "constant.csv").write_text("x,y\n" + "".join(f"0,{target}\n" for target in range(1, 10)))
    monkeypatch.chdir(study.directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("pinball", None)


def test_a_parameter_in_toml_is_an_axis(study):
    path = study.write(f"backends = 'dual'\n{PROBLEM}tau = [0.25, 0.75]")
    frame = svmqp.run(path, study.out, report=False, progress=False).to_frame()
    assert frame["tau"].tolist() == [0.25, 0.75]
    assert frame["b"].tolist() == pytest.approx([3, 7], abs=1e-4)


def test_a_parameter_applies_only_to_the_kinds_that_have_it():
    table = {"data": "sinc", "kind": ["svr", "pinball:Quantile"], "epsilon": 0.2, "parameters": {"tau": [0.1, 0.9]}}
    problems, _ = expand_grid(Experiment(problems=table))
    assert [problem.kind.parameters for problem in problems] == [{"epsilon": 0.2}, {"tau": 0.1}, {"tau": 0.9}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tua = 0.5", "did you mean 'tau'"),
        ("tau = 0.5\nkernal = 'rbf'", "did you mean 'kernel'"),
        ("tau = 2", "between 0 and 1"),
        ("tau = 'high'", "cannot be created with the parameters"),
        ("", "missing 1 required .* 'tau'"),
    ],
)
def test_a_bad_parameter_is_rejected(study, text, message):
    with pytest.raises(InputError, match=message):
        expand_grid(Experiment.read(study.write(PROBLEM + text)))


def test_the_command_line_sets_a_parameter(run):
    assert run("solve constant.csv --kind pinball:Quantile --parameter tau=0.75 --save m.model").status == 0
    assert svmqp.load_model("m.model").predict([[0]]) == pytest.approx([7], abs=1e-4)
    assert "NAME=VALUE" in run("solve constant.csv --kind pinball:Quantile --parameter tau").err
