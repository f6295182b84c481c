import math
import re

import numpy as np
import pytest
import scipy.sparse as sp
from matplotlib.figure import Figure
from matplotlib.path import Path

import svmqp
from svmqp.report.figures import Palette
from svmqp.report.plots import plot_convergence, plot_problem, plot_solution


@pytest.fixture
def ax():
    return Figure().subplots()


def find_artist(ax, label):
    return next(artist for artist in (*ax.lines, *ax.collections, *ax.patches) if artist.get_label() == label)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_contours_markers_and_slacks_match_solution(ax, kernel):
    problem = svmqp.Problem(*svmqp.load("moons", rows=60), kernel=kernel)
    solution = svmqp.solve(problem, "dual")
    assert plot_solution(solution, ax) is ax

    curves = [each for each in ax.collections if hasattr(each, "levels") and not each.filled]
    assert sorted(curve.levels[0] for curve in curves) == [-1, 0, 1]
    for curve in curves:
        assert solution.decision_function(np.concatenate(curve.allsegs[0])) == pytest.approx(curve.levels[0], abs=0.01)
    assert np.array_equal(find_artist(ax, "SV, α < C").get_xydata(), problem.X[solution.free])
    assert np.array_equal(find_artist(ax, "SV, α = C").get_xydata(), problem.X[solution.bounded])

    starts, ends = np.transpose(find_artist(ax, "slack").get_segments(), (1, 0, 2))
    slacks = np.abs(solution.decision_function(ends) - solution.decision_function(starts))
    assert np.sort(slacks) == pytest.approx(np.sort(solution.slacks[solution.slacks > 1e-3]), abs=0.01)


def test_small_problem_has_row_labels_and_normal_vector(ax):
    problem = svmqp.Problem([[0, 0], [2, 1], [4, 3], [-1, -2]], ["no", "yes", "yes", "no"])
    plot_solution(svmqp.solve(problem, tol=1e-12), ax)
    texts = {each.get_text(): each for each in ax.texts}
    assert sorted(sorted(text.split("\n")) for text in texts) == [
        [""],
        ["1", "α = 0.4"],
        ["2", "α = 0.4"],
        ["3"],
        ["4"],
        ["w"],
    ]
    dx, dy = np.subtract(texts[""].xy, texts[""].xyann)
    assert (dx > 0, dx / dy) == (True, pytest.approx(2))
    no = find_artist(ax, "class no")
    yes = find_artist(ax, "class yes")
    assert (no.get_color() != yes.get_color(), no.get_marker() != yes.get_marker()) == (True, True)


@pytest.mark.parametrize("kind", [{"kind": "svr", "epsilon": 0.3}, {"kind": "nu-svr"}])
@pytest.mark.parametrize("features", [1, 2, 3])
def test_free_support_vectors_lie_on_tube(ax, kind, features):
    X = np.random.default_rng(0).normal(size=(40, features))
    solution = svmqp.solve(svmqp.Problem(X, np.sin(2 * X).sum(axis=1), **kind), tol=1e-10)
    plot_solution(solution, ax)
    fit = find_artist(ax, "f(x)").get_xydata()
    edge = find_artist(ax, "tube, f ± ε").get_xydata()
    x, y = find_artist(ax, "SV, α < C").get_xydata().T
    assert np.abs(y - np.interp(x, *fit.T)) == pytest.approx(fit[0, 1] - edge[0, 1], abs=1e-4)


def test_one_class_region_excludes_outliers(ax):
    X, _ = svmqp.load("moons", rows=60)
    solution = svmqp.solve(svmqp.Problem(X, kind="one-class", nu=0.3, kernel="rbf"))
    plot_solution(solution, ax)
    region = next(each for each in ax.collections if getattr(each, "filled", False))
    outlines = [Path(polygon) for polygon in region.get_paths()[0].to_polygons()]
    is_inside = sum(outline.contains_points(X) for outline in outlines) % 2 == 1
    is_clear = np.abs(solution.outputs) > 0.02
    assert np.array_equal(is_inside[is_clear], solution.outputs[is_clear] > 0)
    assert 0 < is_inside[is_clear].sum() < is_clear.sum()


def test_agreeing_backends_share_one_figure(run, tmp_path):
    run("compare moons --rows 40 --backends primal,dual,smo --report", tmp_path)
    assert [path.name for path in tmp_path.glob("figures/boundary*.svg")] == ["boundary.svg"]


def test_witness_plot_marks_common_mean(ax):
    problem = svmqp.Problem([[0, 0], [2, 2], [0, 2], [2, 0]], [0, 0, 1, 1], C=math.inf)
    plot_solution(svmqp.solve(problem, "dual"), ax)
    assert find_artist(ax, "both means").get_xydata()[0] == pytest.approx([1, 1])


def test_model_without_boundary_is_drawn(ax):
    plot_solution(svmqp.solve(svmqp.Problem([[1, 1]] * 3, [0, 1, 1]), "dual"), ax)
    assert len(find_artist(ax, "class 1").get_xydata()) == 2


def test_many_features_give_histogram_per_class(ax):
    problem = svmqp.Problem(*svmqp.load("wine", classes=0, standardize=True))
    plot_solution(svmqp.solve(problem, "dual"), ax)
    assert [patch.get_data().values.sum() for patch in ax.patches] == [119, 59]


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("features", [1, 2, 3, 10])
def test_every_row_of_a_problem_is_drawn(ax, convert, features):
    X, y = svmqp.load("gaussians", rows=30, features=features)
    assert plot_problem(svmqp.Problem(convert(X), y), ax) is ax
    assert [len(line.get_xydata()) for line in ax.lines] == [15, 15]


def test_convergence_ends_at_the_gap_between_the_best_bounds(ax, comparison):
    assert plot_convergence(comparison.solutions, ax) is ax
    assert ax.get_yscale() == "log"
    for name, solution in comparison.solutions.items():
        _, primal, dual = np.transpose(solution.trace)
        assert find_artist(ax, name).get_ydata()[-1] == pytest.approx(
            1 - dual.max() / primal.min(), rel=1e-6, abs=1e-15
        )


def test_solution_without_model_is_rejected(ax):
    solution = svmqp.solve(svmqp.Problem(*svmqp.load("moons"), kernel="rbf"), "interior")
    with pytest.raises(svmqp.InputError, match="status is failed"):
        plot_solution(solution, ax)


def test_palette_styles_are_distinct_and_stable():
    names = [f"backend {index}" for index in range(30)]
    palette = Palette([*names, "smo"])
    assert (
        len(
            {
                (palette.get_line_style(name)["color"], palette.get_line_style(name)["marker"])
                for name in [*names, "smo"]
            }
        )
        == 31
    )
    assert len({palette.get_line_style(name)["marker"] for name in names[:15]}) == 15  # so that they differ in grey too
    assert palette.get_colour("smo") == Palette(["smo"]).get_colour("smo")


@pytest.mark.parametrize("seed", range(4))
def test_each_row_number_is_nearest_to_its_own_point(ax, seed):
    X, y = svmqp.load("overlap", rows=16, seed=seed)
    plot_solution(svmqp.solve(svmqp.Problem(X, y, C=100), "dual"), ax)
    ax.figure.draw_without_rendering()
    points = ax.transData.transform(X)
    labels = {int(number[0]): text for text in ax.texts if (number := re.search(r"(?m)^\d+$", text.get_text()))}
    assert sorted(labels) == list(range(1, 17))
    for number, text in labels.items():
        box = text.get_window_extent()
        distances = np.linalg.norm(points - np.clip(points, box.min, box.max), axis=1)
        assert distances[number - 1] < 15  # pixels
        if "α" not in text.get_text():
            assert np.linalg.norm(points - (box.min + box.max) / 2, axis=1).argmin() == number - 1
