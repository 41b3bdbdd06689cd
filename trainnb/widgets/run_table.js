// The browser's half of nbs/widgets/run_table.ipynb. Sorting and filtering need no kernel.

const REFRESH_MS = 2000;
const TOP = 8;
const COMPARISONS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };
const collator = new Intl.Collator("en", { numeric: true });

/** A test of a row for one word of the filter: `lr>1e-4` compares a column, and any other word is looked for. */
function parseTerm(word, columns) {
  const [, name, operator, wanted] = word.match(/^([\w./]+)(<=|>=|!=|[<>=])(.+)$/) ?? [];
  const column = [(key) => key === name, (key) => key.endsWith(`.${name}`), (key) => key.includes(name)]
    .map((matches) => name && columns.find(({ key }) => matches(key.toLowerCase())))
    .find(Boolean);
  if (!column) {
    const texts = (row) => [row.cause ?? "", ...Object.values(row.cells).flatMap((cell) => [cell.text, cell.value])];
    return (row) => texts(row).some((text) => String(text).toLowerCase().includes(word));
  }
  return (row) => {
    const { value, text } = row.cells[column.key] ?? {};
    if (operator in COMPARISONS) return typeof value === "number" && COMPARISONS[operator](value, Number(wanted));
    const same = value === Number(wanted) || [value, text].some((one) => String(one).toLowerCase() === wanted);
    return same === (operator === "=");
  };
}

/** Rows without a value come last, whichever way the others go. */
function sorted(rows, { key, descending }) {
  return rows.toSorted((...pair) => {
    const [a, b] = pair.map((row) => row.cells[key]?.value ?? null);
    if (a === null || b === null) return (a === null) - (b === null);
    const order = typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b);
    return descending ? -order : order;
  });
}

/** A heading that may wrap after each underscore. */
function breakable(text) {
  return text.split(/(?<=_)/).flatMap((part) => [part, element("wbr")]);
}

/** One run. Its tick box outlives every redrawing, and so keeps the focus. */
class Row {
  constructor(name, onTick) {
    this.box = element("input", { type: "checkbox", ariaLabel: name, onchange: () => onTick(this.box.checked) });
    this.dot = element("i");
    this.badge = element("mark", { className: "best" }, "★ best");
    const label = element("label", {}, this.box, this.dot, element("span", { title: name }, name), this.badge);
    this.line = element("tr", {}, element("th", { scope: "row" }, label));
    this.node = element("tbody", {}, this.line);
  }

  draw(row, columns) {
    const text = JSON.stringify([row, columns]);
    if (text === this.drawn) return;
    this.drawn = text;
    this.dot.style.background = row.colour;
    Object.assign(this.badge, { hidden: !row.best, title: `The best ${row.best} of the finished runs on this data` });
    for (const old of this.node.querySelectorAll("td, .cause")) old.remove();
    for (const { key, kind } of columns.slice(1)) {
      const { text = "", title = "", look = "", done = null } = row.cells[key] ?? {};
      const content = kind === "state" ? [element("mark", { className: look }, text)] : [text];
      if (done !== null) content.push(element("progress", { value: done, ariaHidden: "true" }));
      this.line.append(element("td", { className: kind === "state" ? kind : `${kind} ${look}`, title }, ...content));
    }
    const cause = element("td", { colSpan: columns.length }, element("div", {}, row.cause));
    if (row.cause) this.node.append(element("tr", { className: "cause" }, cause));
  }
}

function render({ model, el }) {
  const rows = new Map();
  let order = { key: null, descending: false };
  let shown = [], ticked, current, headed;
  let unanswered = false; // Until the kernel has the last tick, what it says of earlier ones would undo it.

  const filter = element("input", { type: "search", ariaLabel: "Filter", placeholder: "Filter: any text, or seed=1 loss<0.5" });
  const state = element("select", { ariaLabel: "Show" });
  const count = element("span", { role: "status" });
  const top = element("button", { onclick: () => tick(shown.slice(0, TOP).map((row) => row.name)) }, `Tick the top ${TOP}`);
  const none = element("button", { onclick: () => tick([]) }, "Untick all");
  const head = element("tr");
  const table = element("table", { ariaLabel: "Runs" }, element("thead", {}, head));
  const bar = element("div", { className: "trainnb-runs-bar" }, filter, state, count, top, none);
  const frame = element("div", { className: "trainnb-runs-frame" }, table);
  const notes = element("div", { className: "trainnb-runs-notes" });

  function tick(names) {
    [ticked, unanswered] = [new Set(names), true];
    ask(model, "tick", { names });
    draw();
  }

  function drawHead(columns) {
    const heading = ({ key, title, over, kind, descending }) => {
      const onclick = () => {
        order = { key, descending: order.key === key ? !order.descending : descending };
        frame.scrollTop = 0;
        draw();
      };
      const button = element("button", { onclick, ariaLabel: `Sort by ${key}` }, element("small", {}, over), ...breakable(title));
      return element("th", { scope: "col", className: kind }, button);
    };
    if (headed !== (headed = JSON.stringify(columns))) head.replaceChildren(...columns.map(heading));
    const way = order.descending ? "descending" : "ascending";
    columns.forEach(({ key }, index) => (head.children[index].ariaSort = key === order.key ? way : null));
  }

  function drawStates(all) {
    const names = [...new Set(["", "ticked", ...[...all.map((row) => row.cells.state.value), state.value].sort()])];
    if (String(names) === String([...state.options].map((option) => option.value))) return;
    state.replaceChildren(...names.map((name) => new Option(name || "All runs", name, false, name === state.value)));
  }

  function draw() {
    const { columns, rows: all, notes: lines } = model.get("content");
    const tests = filter.value.toLowerCase().replace(/\s*(<=|>=|!=|[<>=])\s*/g, "$1").split(/\s+/).map((word) => parseTerm(word, columns));
    if (state.value) tests.push((row) => (state.value === "ticked" ? ticked.has(row.name) : row.cells.state.value === state.value));
    shown = sorted(all.filter((row) => tests.every((test) => test(row))), order);
    ticked = new Set(all.map((row) => row.name).filter((name) => ticked.has(name)));
    drawHead(columns);
    drawStates(all);

    const names = new Set(shown.map((row) => row.name));
    const focused = table.contains(document.activeElement) && document.activeElement;
    for (const [name, row] of rows) if (!names.has(name)) row.node.remove();
    shown.forEach((data, index) => {
      const { name } = data;
      const onTick = (on) => tick(on ? [...ticked, name] : [...ticked].filter((other) => other !== name));
      if (!rows.has(name)) rows.set(name, new Row(name, onTick));
      const row = rows.get(name);
      row.draw(data, columns);
      row.box.checked = ticked.has(name);
      row.box.tabIndex = (names.has(current) ? name === current : !index) ? 0 : -1;
      if (table.children[index + 1] !== row.node) table.insertBefore(row.node, table.children[index + 1]);
    });
    if (focused && focused !== document.activeElement) focused.focus({ preventScroll: true });

    const total = `${all.length} run${all.length === 1 ? "" : "s"}`;
    const said = `${shown.length < all.length ? `${shown.length} of ` : ""}${total}, ${ticked.size} ticked`;
    if (count.textContent !== said) count.textContent = said;
    [top.disabled, none.disabled] = [!shown.length, !ticked.size];
    bar.style.display = frame.style.display = all.length ? "" : "none";
    if (notes.textContent !== lines.join("")) notes.replaceChildren(...lines.map((line) => element("div", {}, line)));
  }

  // The rows are one stop for Tab, and the arrows move among them.
  table.onkeydown = (event) => {
    const at = shown.findIndex((row) => rows.get(row.name).box === event.target);
    const to = { ArrowDown: at + 1, ArrowUp: at - 1, PageDown: at + 10, PageUp: at - 10, Home: 0, End: Infinity }[event.key];
    if (at < 0 || to === undefined) return;
    event.preventDefault();
    current = shown[Math.max(0, Math.min(to, shown.length - 1))].name;
    draw();
    rows.get(current).box.focus();
  };
  filter.oninput = state.onchange = draw;

  el.classList.add("trainnb-runs");
  el.dataset.lmSuppressShortcuts = "true"; // Or JupyterLab would take the arrows, to go to another cell.
  el.append(bar, frame, notes);
  model.on("change:content", draw);
  follow(model, "ticked", (names) => {
    unanswered &&= names.length !== ticked.size || !names.every((name) => ticked.has(name));
    if (!unanswered) ticked = new Set(names);
    draw();
  });

  // The folder is read only while the notebook is on show, so a forgotten table costs the file system nothing.
  const timer = setInterval(() => !document.hidden && el.checkVisibility() && ask(model, "refresh"), REFRESH_MS);
  return () => clearInterval(timer);
}

export default { render };
