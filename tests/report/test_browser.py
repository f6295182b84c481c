import shutil

import pytest

import svmqp
from svmqp.report.sections import report_convergence
from svmqp.solving.solution import TracePoint

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
A4_TEXT_WIDTH = 672
COUNTER = "$$<b>steps</b>$$"


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)


@pytest.fixture
def open_page(browser, tmp_path):
    """Open a copy of a page offline, away from its other files. Fail on any request, dialog or error."""
    problems = []

    def open_page(path, width=1000, media="screen"):
        url = shutil.copyfile(path, tmp_path / "copy.html").as_uri()
        page = browser.new_page(viewport={"width": width, "height": 900}, offline=True)
        page.on("request", lambda request: request.url.startswith(("data:", url)) or problems.append(request.url))
        page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.emulate_media(media=media)
        page.goto(url)
        return page

    yield open_page
    assert problems == []


@pytest.fixture(scope="module")
def chart_report(make_results, markup, tmp_path_factory):
    def make_run(factor):
        points = [(1, 0.9, 10), (10, 0.999, 20), (100, 0.99999, 30)]
        return {"trace": tuple(TracePoint(factor * time, 1.0, dual, {COUNTER: count}) for time, dual, count in points)}

    results = make_results({markup: make_run(1), "b": make_run(3)}, {markup: make_run(5), "b": make_run(7)})
    return svmqp.write_report(results, tmp_path_factory.mktemp("chart"), [report_convergence])


def query_plot(page, expression):
    """Evaluate JavaScript on the Bokeh `view` of the chart and its `plot`, once it is drawn."""
    return page.evaluate(f"""async () => {{
        const view = await document.querySelector(".chart").view, plot = view.model;
        await view.ready;
        await new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)));
        return {expression};
    }}""")


def get_visible_x(page):
    lines = "plot.renderers.filter((each) => each.visible && each.glyph.type === 'Step')"
    return query_plot(page, f"{lines}.map((line) => [...line.data_source.data.x])")


def locate_point(page, x, y):
    page.locator(".plot").scroll_into_view_if_needed()
    origin = "view.el.getBoundingClientRect()"
    return query_plot(
        page, f"[{origin}.x + view.frame.x_scale.compute({x}), {origin}.y + view.frame.y_scale.compute({y})]"
    )


@pytest.mark.parametrize(("width", "media"), [(1280, "screen"), (360, "screen"), (A4_TEXT_WIDTH, "print")])
def test_page_is_self_contained_and_fits_viewport(open_page, markup_report, markup, width, media):
    page = open_page(markup_report / "report.html", width, media)
    assert page.inner_text("h1") == markup
    assert set(page.evaluate("[...document.images].map((image) => image.naturalWidth > 0)")) == {True}
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_chart_switches_problem_and_axis_and_hides_backend(open_page, chart_report, markup):
    page = open_page(chart_report)
    assert get_visible_x(page) == [[1, 10, 100], [3, 30, 300]]
    page.get_by_label(markup).uncheck()
    assert get_visible_x(page) == [[3, 30, 300]]
    page.select_option("select[name=problem]", "set1")
    assert get_visible_x(page) == [[7, 70, 700]]
    page.select_option("select[name=x]", COUNTER)
    assert get_visible_x(page) == [[10, 20, 30]]
    assert query_plot(page, "plot.below[0].axis_label.text") == COUNTER


def test_chart_shows_point_under_cursor_as_text(open_page, chart_report, markup):
    page = open_page(chart_report)
    page.mouse.move(*locate_point(page, 10, 1e-3), steps=3)
    tooltip = page.locator(".bk-tooltip-content")
    for text in (markup, "solver seconds: 10 ", "gap: 0.001"):
        sync_api.expect(tooltip).to_contain_text(text)


def test_chart_zooms_to_dragged_box(open_page, chart_report):
    page = open_page(chart_report)
    page.mouse.move(*locate_point(page, 5, 1e-2))
    page.mouse.down()
    page.mouse.move(*locate_point(page, 50, 1e-4), steps=5)
    page.mouse.up()
    assert query_plot(page, "[plot.x_range.start, plot.x_range.end]") == pytest.approx([5, 50], rel=0.05)


def test_worked_example_has_typeset_fractions(open_page, tmp_path):
    problem = svmqp.Problem([[0], [3]], ["no", "yes"])
    page = open_page(svmqp.explain(problem).write_report(tmp_path / "example"), width=360)
    numerator, denominator = (part.bounding_box() for part in page.locator("mfrac").first.locator("> *").all())
    assert numerator["y"] + numerator["height"] <= denominator["y"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
