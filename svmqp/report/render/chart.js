// The interactive chart of a report. `build_interactive_chart` in curves.py writes its data.
// Names come from users, so they reach the page only as text nodes and as Bokeh's plain text.
"use strict";

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function setOptions(select, labels) {
  const previous = select.selectedOptions[0]?.text;
  select.replaceChildren(...labels.map((label) => new Option(label, label, false, label === previous)));
}

function addCurve(plot, backend, [x, y, lineX, low, high]) {
  const source = new Bokeh.ColumnDataSource({ data: { x, y, backend: x.map(() => backend.name) } });
  const size = x.length > 40 ? 3 : 6;
  const line_dash = backend.dashes.map((length) => Math.round(2 * length));
  const markers = plot.scatter({ x: { field: "x" }, y: { field: "y" }, source, color: backend.colour, size });
  const line = plot.step({ x: lineX, y, mode: "after", line_color: backend.colour, line_width: 2, line_dash });
  const renderers = [markers, line];
  if (low) {
    const band = { x, y1: low, y2: high, step_mode: "after", fill_color: backend.colour, fill_alpha: 0.2 };
    renderers.push(plot.varea_step(band));
  }
  return renderers;
}

function createPlot(chart) {
  const plot = Bokeh.Plotting.figure({
    sizing_mode: "stretch_width",
    height: 400,
    x_axis_type: "log",
    y_axis_type: chart.isYGap ? "log" : "linear",
    x_axis_label: new Bokeh.PlainText({ text: chart.x }),
    y_axis_label: new Bokeh.PlainText({ text: chart.y }),
    x_range: new Bokeh.DataRange1d({ flipped: chart.isXGap, only_visible: true }),
    y_range: new Bokeh.DataRange1d({ only_visible: true }),
    tools: "box_zoom,pan,wheel_zoom,reset",
    toolbar_location: "above",
  });
  plot.toolbar.logo = null;
  plot.toolbar.active_drag = plot.toolbar.tools[0];
  if (chart.tolerance) {
    const style = { line_color: "#777777", line_dash: "dotted", line_width: 1.5 };
    plot.add_layout(new Bokeh.Span({ location: chart.tolerance, dimension: "width", ...style }));
  }
  return plot;
}

function initializeChart(container) {
  const { backends, problems, columns } = JSON.parse(container.querySelector("script").textContent);
  const [problemSelect, ySelect, xSelect] = ["problem", "y", "x"].map((name) => createElement("select", { name }));
  const checkboxes = backends.map(() => createElement("input", { type: "checkbox", checked: true }));
  const canvas = createElement("div", { className: "plot" });
  let renderers = new Map();
  let view = null;

  function updateVisibility() {
    for (const [index, group] of renderers) {
      group.forEach((renderer) => (renderer.visible = checkboxes[index].checked));
    }
  }

  function drawChart() {
    const { charts } = problems[problemSelect.selectedIndex];
    setOptions(ySelect, [...new Set(charts.map((chart) => chart.y))]);
    const candidates = charts.filter((chart) => chart.y === ySelect.value);
    setOptions(xSelect, candidates.map((chart) => chart.x));
    const chart = candidates[xSelect.selectedIndex];

    const plot = createPlot(chart);
    renderers = new Map();
    for (const [index, ...columnIndices] of chart.curves) {
      renderers.set(index, addCurve(plot, backends[index], columnIndices.map((column) => columns[column])));
    }
    plot.add_tools(
      new Bokeh.HoverTool({
        renderers: [...renderers.values()].map(([markers]) => markers),
        tooltips: [["backend", "@backend"], [chart.x, "@x{%.3g}"], [chart.y, "@y{%.3g}"]],
        formatters: { "@x": "printf", "@y": "printf" },
      }),
    );
    checkboxes.forEach((checkbox, index) => (checkbox.disabled = !renderers.has(index)));
    updateVisibility();
    view = Promise.resolve(view).then((previous) => {
      previous?.remove();
      return Bokeh.Plotting.show(plot, canvas);
    });
    container.view = view; // for browser tests
  }

  const legend = backends.map((backend, index) => {
    const sample = createElement("span", { className: "line-sample" });
    sample.style.borderTop = `3px ${backend.dashes.length ? "dashed" : "solid"} ${backend.colour}`;
    return createElement("label", {}, checkboxes[index], sample, backend.name);
  });
  const selects = [["Problem ", problemSelect], ["Show ", ySelect], ["against ", xSelect]];
  const labels = selects.map(([text, select]) => createElement("label", {}, text, select));
  const hint = "Point at a marker to read it. Drag to zoom. Clear a box to hide a backend.";
  container.append(
    createElement("div", { className: "controls", onchange: drawChart }, ...labels),
    canvas,
    createElement("div", { className: "controls", onchange: updateVisibility }, ...legend),
    createElement("p", { className: "hint" }, hint),
  );
  setOptions(problemSelect, problems.map((problem) => problem.name));
  drawChart();
}

document.querySelectorAll(".chart").forEach(initializeChart);
