// The script of nbs/widgets/page.ipynb. It follows live_charts.js, and answers that in place of a kernel.

const charts = JSON.parse(document.getElementById("figures").textContent);
const listeners = [];
let settings = { span: null, smoothing: 0, more: false };

/** As `series.visible`: the points in `span`, and one on either side. */
function visible(trace, [first, last]) {
  const start = Math.max(0, trace.x.findLastIndex((step) => step < first));
  const end = trace.x.findIndex((step) => step > last) + 1 || Infinity;
  return { ...trace, x: trace.x.slice(start, end), y: trace.y.slice(start, end) };
}

/** As `series.smoothed`, over a faint line of what was logged. A long run has that line already. */
function smoothed(trace, hasFaint) {
  let [total, gathered] = [0, 0];
  const weight = settings.smoothing;
  const y = trace.y.map((value) => (total = weight * total + value) / (gathered = weight * gathered + 1));
  const smooth = { ...trace, y, mode: "lines", hovertemplate: trace.hovertemplate.replace("<extra>", " smoothed<extra>") };
  return hasFaint ? [smooth] : [{ ...trace, opacity: 0.3, showlegend: false, line: { ...trace.line, width: 1 } }, smooth];
}

function figure({ title, data, layout, noisy }) {
  const traces = data.flatMap((trace) => {
    if (trace.yaxis) return [trace]; // Checkpoints and other marks.
    const isTrend = settings.smoothing && noisy.includes(trace.name) && !trace.opacity;
    const lines = isTrend ? smoothed(trace, data.some((other) => other.opacity)) : [trace];
    return settings.span ? lines.map((line) => visible(line, settings.span)) : lines;
  });
  return [title, { data: traces, layout: { ...layout, xaxis: { ...layout.xaxis, range: settings.span ?? layout.xaxis.range } } }];
}

const model = {
  get: (name) => name === "drawing" && { settings, figures: charts.filter((one) => settings.more || !one.minor).map(figure) },
  on: (_, listener) => listeners.push(listener),
  send: (request) => {
    settings = { ...settings, ...request.arguments };
    listeners.forEach((listener) => listener());
  },
};

globalThis.trainnbPlotly = globalThis.Plotly;
render({ model, el: document.getElementById("charts") });
