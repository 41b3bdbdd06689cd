// The tabs beside the form.

const CODES = { DeepSpeed: "deepspeed", "Batch script": "script", YAML: "yaml", papermill: "papermill" };
const IMPORTED = "Import";

class Panel {
  constructor(kernel, fields) {
    Object.assign(this, { fields, shown: {}, remarks: [] });
    this.page = h("div.page", { tabindex: 0 });
    this.tabs = new Tabs("tabs", "What the job would do", this.page, () => this.open());
    [this.plan, this.layouts] = [h("div"), h("div")];
    this.findings = h("div.findings");
    this.remark = h("p.remark");
    this.code = h("pre");
    this.copy = copyButton("this text", this.code);
    this.state = h("div.state", { role: "status" });
    const again = iconButton("recheck", "Check again", () => kernel.ask("recheck"));
    const top = h("div.tabbar", {}, this.tabs.node, again);
    this.node = h("div.panel", {}, top, this.page, this.copy, this.state);
  }

  build(remarks) {
    this.remarks = remarks;
    if (remarks.length) this.tabs.current = IMPORTED;
    this.tabs.fill(["Plan", ...Object.keys(CODES), ...(remarks.length ? [IMPORTED] : [])]);
  }

  open() {
    const name = this.tabs.current;
    const remarks = () => this.remarks.map((one) => this.finding({ ...one, field: null }));
    const plan = [this.plan, this.findings, this.layouts];
    const parts = name === "Plan" ? plan : name in CODES ? [this.remark, this.code] : remarks();
    this.page.replaceChildren(...parts);
    this.page.scrollTop = 0;
    this.drawCode();
  }

  finding({ level, field, message }) {
    const mark = field ? button("link", level, "Go to its field", () => this.fields.reveal(field)) : h("b", {}, level);
    return h("div.finding", { "data-level": level }, mark, message);
  }

  drawCode() {
    const { text = "", remark = "" } = this.shown[CODES[this.tabs.current]] ?? {};
    if (this.code.textContent !== text) this.code.textContent = text;
    this.remark.textContent = remark;
    this.copy.hidden = !text;
  }

  draw(preview, script, layouts, invalid) {
    // The kernel has escaped all that a user wrote in the plan.
    if (preview.plan !== this.shown.plan) this.plan.innerHTML = preview.plan ?? "";
    if (layouts !== this.shown.layouts) this.layouts.innerHTML = layouts ?? "";
    if (preview.findings !== this.shown.findings) {
      this.findings.replaceChildren(...(preview.findings ?? []).map((one) => this.finding(one)));
    }
    this.shown = { ...preview, script, layouts };
    this.drawCode();
    this.state.textContent = invalid ? "This leaves out what is invalid." : preview.whole ? "" : "Reading the data...";
  }
}
