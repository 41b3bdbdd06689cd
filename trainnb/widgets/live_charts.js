// The browser's half of nbs/widgets/live_charts.ipynb.

const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false, showAxisRangeEntryBoxes: false, typesetMath: false };
const DOUBLE_CLICK_MS = 300;

/** plotly.js, which the kernel sends once to a page. */
function loadPlotly(model) {
  const evaluate = async (source) => {
    const url = URL.createObjectURL(new Blob([source], { type: "text/javascript" }));
    await import(url);
    URL.revokeObjectURL(url);
    return globalThis.Plotly;
  };
  return (
    globalThis.trainnbPlotly ??
    new Promise((resolve) => {
      model.on("msg:custom", (message, [source]) => message.plotly && resolve((globalThis.trainnbPlotly ??= evaluate(source))));
      ask(model, "load");
    })
  );
}

/** One chart, under its title. `onPick` is null unless a click is to choose an update. */
class Panel {
  constructor(Plotly, title, { onZoom, onPick }) {
    Object.assign(this, { Plotly, onZoom, onPick });
    this.plot = element("div", { className: "trainnb-plot" });
    this.log = element("button", { ariaPressed: "false", ariaLabel: `Log scale of ${title}` }, "log");
    this.log.onclick = () => {
      this.log.ariaPressed = String(this.log.ariaPressed !== "true");
      this.draw(this.figure);
    };
    const hint = element("small", {}, `Drag to zoom${onPick ? " · click for an update's rows" : ""}`);
    const header = element("header", {}, element("b", { title }, title), hint, this.log);
    this.node = element("section", { ariaLabel: title }, header, this.plot);
    this.watcher = new ResizeObserver(() => this.drawn && this.plot.offsetWidth && this.draw(this.figure));
    this.watcher.observe(this.plot);
  }

  async draw(figure) {
    this.figure = figure;
    const size = { width: this.plot.offsetWidth || 300, height: this.plot.offsetHeight || 170 };
    const text = JSON.stringify([figure, size, this.log.ariaPressed]);
    if (text === this.drawn) return;
    const first = !this.drawn;
    this.drawn = text;
    const [{ data, layout }] = JSON.parse(text); // A copy, since plotly writes into what it is given.
    Object.assign(layout, size, { title: undefined, margin: { ...layout.margin, t: 6 } });
    if (this.log.ariaPressed === "true") Object.assign(layout.yaxis, { type: "log", minorloglabels: "complete" });
    await this.Plotly.react(this.plot, data, layout, CONFIG);
    if (first) this.listen();
  }

  listen() {
    let pending;
    let doubled = -Infinity; // plotly reports a double click's second half as a click too.
    this.plot.on("plotly_relayout", (change) => {
      if (Object.keys(change).some((key) => key.startsWith("xaxis.range"))) this.onZoom([...this.plot.layout.xaxis.range]);
    });
    this.plot.on("plotly_doubleclick", () => {
      clearTimeout(pending);
      doubled = performance.now();
      this.onZoom(null);
    });
    this.plot.on("plotly_click", ({ points: [point] }) => {
      clearTimeout(pending);
      if (!this.onPick || performance.now() - doubled < DOUBLE_CLICK_MS) return;
      pending = setTimeout(() => this.onPick(Math.max(1, Math.round(point.x))), DOUBLE_CLICK_MS);
    });
  }

  remove() {
    this.watcher.disconnect();
    this.Plotly.purge(this.plot);
    this.node.remove();
  }
}

/** The controls that all charts share. `adjust` gets each change. */
function makeToolbar(adjust) {
  const smoothing = element("input", { type: "range", min: 0, max: 0.99, step: 0.01, value: 0 });
  const weight = element("span", { className: "trainnb-weight" }, "0");
  const from = element("input", { type: "number", ariaLabel: "From update", placeholder: "first" });
  const to = element("input", { type: "number", ariaLabel: "To update", placeholder: "last" });
  let whole = [0, 1];
  const reset = element("button", { onclick: () => adjust({ span: null }) }, "Reset zoom");
  const more = element("input", { type: "checkbox", onchange: () => adjust({ more: more.checked }) });
  smoothing.oninput = () => adjust({ smoothing: smoothing.valueAsNumber });
  const enterSpan = () => {
    const [first, last] = [from, to].map((box, index) => Number(box.value || whole[index]));
    if (first <= last) adjust({ span: from.value || to.value ? [first - 0.5, last + 0.5] : null });
  };
  [from, to].forEach((box) => onEntry(box, enterSpan));
  const node = element(
    "div",
    { className: "trainnb-toolbar" },
    element("label", {}, "Smoothing", smoothing, weight),
    element("span", {}, "Updates", from, "to", to, reset),
    element("label", {}, more, "More charts"),
  );
  const show = (settings, range) => {
    weight.textContent = smoothing.value = settings.smoothing;
    more.checked = settings.more;
    reset.disabled = !settings.span;
    [Math.max(0, Math.ceil(range[0])), Math.floor(range[1])].forEach((step, index) => {
      const box = [from, to][index];
      if (!settings.span) whole[index] = step;
      if (![from, to].includes(document.activeElement)) box.value = settings.span ? step : "";
    });
  };
  return { node, show };
}

function render({ model, el }) {
  const panels = new Map();
  const grid = element("div", { className: "trainnb-grid" });
  const plotly = loadPlotly(model);
  const leaving = new AbortController();
  let wanted = {}; // Changes that the kernel has not answered yet.
  let timer, drawing, stale, dragging;

  const adjust = (change) => {
    Object.assign(wanted, change);
    clearTimeout(timer);
    timer = setTimeout(() => {
      ask(model, "adjust", wanted);
      redraw();
    }, 30);
  };
  const toolbar = makeToolbar(adjust);

  async function drawAll() {
    const Plotly = await plotly;
    const { settings, figures = [] } = model.get("drawing");
    if (Object.keys(wanted).some((key) => String(wanted[key]) !== String(settings[key]))) return;
    wanted = {};
    toolbar.node.hidden = !figures.length;
    if (figures.length) toolbar.show(settings, figures[0][1].layout.xaxis.range);
    for (const [title, panel] of panels) {
      if (!figures.some(([other]) => other === title)) panels.delete(title) && panel.remove();
    }
    figures.forEach(([title], index) => {
      const onPick = title === "Loss" && model.get("pickable") ? (step) => ask(model, "pick", { step }) : null;
      if (!panels.has(title)) panels.set(title, new Panel(Plotly, title, { onZoom: (span) => adjust({ span }), onPick }));
      if (grid.children[index] !== panels.get(title).node) grid.insertBefore(panels.get(title).node, grid.children[index]);
    });
    for (const [title, figure] of figures) {
      if (dragging || leaving.signal.aborted) return;
      await panels.get(title).draw(figure);
      await new Promise((resolve) => setTimeout(resolve)); // The page stays responsive between charts.
    }
  }

  async function redraw() {
    stale = true;
    if (drawing) return;
    drawing = true;
    try {
      while (stale && !leaving.signal.aborted) {
        stale = false;
        await drawAll();
      }
    } finally {
      drawing = false;
    }
  }

  // Drawing would take the selection from under the pointer.
  grid.addEventListener("pointerdown", () => (dragging = true));
  const release = () => {
    if (dragging) setTimeout(redraw, 60);
    dragging = false;
  };
  for (const name of ["pointerup", "pointercancel"]) document.addEventListener(name, release, { signal: leaving.signal });

  toolbar.node.hidden = true;
  keepKeys(el);
  el.classList.add("trainnb-charts");
  el.append(toolbar.node, grid);
  follow(model, "drawing", redraw);
  return () => {
    leaving.abort();
    panels.forEach((panel) => panel.remove());
  };
}

export default { render };
