import math
from dataclasses import replace

import pytest
from matplotlib.figure import Figure

import svmqp
from svmqp.testing import make_overlapping_classes

X, y = make_overlapping_classes(features=2)


@pytest.fixture(scope="module", params=["linear", "rbf"])
def default_comparison(request):
    return svmqp.compare(svmqp.Problem(X, y, kernel=request.param))


def test_default_backends_agree(default_comparison):
    assert list(default_comparison.solutions) == ["primal", "dual", "smo"]
    assert default_comparison.agree
    assert [pair.differing_predictions for pair in default_comparison.pairs] == [0, 0, 0]


def test_model_outside_gap_radius_does_not_agree(default_comparison):
    original = default_comparison.solutions["smo"]
    scaled = {"w": 1.1 * original.w} if original.problem.is_linear else {"coef": 1.1 * original.coef}
    comparison = svmqp.Comparison(original.problem, {"original": original, "scaled": replace(original, **scaled)})
    assert comparison.pairs[0].distance == pytest.approx(0.1 / original.margin)
    assert not comparison.agree
    assert "differ by more than their gaps allow" in comparison.verdict


def test_bounds_that_do_not_overlap_do_not_agree(default_comparison):
    original = default_comparison.solutions["smo"]
    certificate = original.certificate
    shifted = replace(
        original, certificate=replace(certificate, primal=certificate.primal + 1, dual=certificate.dual + 1)
    )
    assert not svmqp.Comparison(original.problem, {"original": original, "shifted": shifted}).agree


def test_failed_backend_does_not_affect_the_others():
    comparison = svmqp.compare(svmqp.Problem(X, y, kernel="rbf"), ["interior", "smo", "DUAL"])
    assert [each.status for each in comparison.solutions.values()] == ["failed", "optimal", "optimal"]
    assert [pair.agree for pair in comparison.pairs] == [True]
    assert not comparison.agree


def test_backends_agree_if_all_are_infeasible():
    assert svmqp.compare(svmqp.Problem(X, y, math.inf)).agree


def test_comparison_prints_converts_and_plots(default_comparison):
    assert str(default_comparison).endswith("their solutions agree.")
    assert (
        default_comparison.to_frame().set_index("backend").loc["smo", "gap"]
        == default_comparison.solutions["smo"].certificate.gap
    )
    for plottable in (default_comparison, default_comparison.problem, default_comparison.solutions["smo"]):
        ax = Figure().subplots()
        assert plottable.plot(ax) is ax
        assert ax.has_data()


def test_labels_are_escaped_in_html_and_terminal_output():
    comparison = svmqp.compare(svmqp.Problem(X, y), {"<b>[red]\x1b[2J": "smo"})
    assert "&lt;b&gt;" in comparison._repr_html_()
    assert "<b>[red]\\x1b[2J" in str(comparison)


def test_joiners_and_wide_spaces_are_not_escaped():
    label = "a\u200cb\u3000c"
    assert label in str(svmqp.compare(svmqp.Problem(X, y), {label: "smo"}))
