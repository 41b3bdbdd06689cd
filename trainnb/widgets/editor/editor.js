// The editor's parts, joined to the kernel. page.py describes the traits.

/** Requests to the kernel. `pending` has the ids of those that it has yet to handle, oldest first. */
class Kernel {
  constructor(model, waits) {
    Object.assign(this, { model, waits, pending: new Set(), answers: new Map() });
  }

  ask(action, ...args) {
    const id = unique();
    if (!this.pending.size) this.timer = setTimeout(() => this.waits(true), 1500);
    this.pending.add(id);
    ask(this.model, "receive", { id, request: [action, ...args] });
    return id;
  }

  call(action, ...args) {
    return new Promise((resolve) => this.answers.set(this.ask(action, ...args), resolve));
  }

  answered({ id, result }) {
    this.answers.get(id)?.(result);
    this.answers.delete(id);
  }

  seen(id) {
    if (!this.pending.has(id)) return;
    for (const older of this.pending) if (this.pending.delete(older) && older === id) break;
    if (this.pending.size) return;
    clearTimeout(this.timer);
    this.waits(false);
  }
}

function render({ model, el }) {
  const waiting = h("div.waiting", { role: "status", hidden: "" }, "Waiting for the kernel...");
  const kernel = new Kernel(model, (waits) => (waiting.hidden = !waits));
  const picker = new Picker(kernel);
  const fields = new Fields(kernel, picker);
  const [header, panel, footer] = [new Header(kernel, picker), new Panel(kernel, fields), new Footer(kernel, fields)];
  const body = h("div.body", {}, fields.nav, fields.list, panel.node, waiting);
  keepKeys(el);
  el.classList.add("te-root");
  el.append(h("div.editor", {}, header.node, body, footer.node, picker.node));

  function draw() {
    const [rows, bar, preview] = [model.get("rows"), model.get("bar"), model.get("preview") ?? {}];
    const invalid = Object.keys(rows.error).map((field) => ({ level: "error", field }));
    const findings = preview.findings ?? [];
    fields.draw(rows, findings, bar.preset === "(none)" ? "Default" : "Preset");
    header.draw(bar);
    panel.draw(preview, model.get("script"), model.get("layouts"), invalid.length);
    footer.draw(bar, preview.place ?? {}, [...invalid, ...findings.filter((one) => !rows.error[one.field])]);
  }

  function build() {
    const { presets, boxes, remarks } = model.get("outline");
    header.build(presets);
    fields.build(boxes);
    panel.build(remarks);
    draw();
    fields.filter();
  }

  build();
  model.on("change:outline", build);
  for (const trait of ["rows", "bar", "preview", "script", "layouts"]) model.on(`change:${trait}`, draw);
  model.on("change:seen", () => {
    kernel.seen(model.get("seen"));
    draw();
  });
  model.on("msg:custom", (message) => kernel.answered(message));
  const view = unique();
  kernel.ask("appear", view, true);
  return () => kernel.ask("appear", view, false);
}

export default { render };
