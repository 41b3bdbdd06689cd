// Above the form: the preset and the file. Below it: the run directory, Run and Submit.

/** What a button has to say, and the button for what it offers. */
class Notice {
  constructor(kernel) {
    this.kernel = kernel;
    this.node = h("div.notice", { role: "status" });
  }

  draw(notice) {
    if (notice?.id === this.id) return;
    this.id = notice?.id;
    this.node.dataset.level = notice?.level ?? "";
    if (!notice) return this.node.replaceChildren();
    const offer = notice.offer && button("button.small", notice.offer, null, () => this.kernel.ask("accept", notice.id));
    const dismiss = iconButton("close", "Dismiss", () => this.kernel.ask("dismiss"));
    this.node.replaceChildren(...[h("span", {}, notice.text), offer, dismiss].filter(Boolean));
  }
}

class Header {
  constructor(kernel, picker) {
    this.kernel = kernel;
    const [presetId, fileId] = [unique(), unique()];
    const onchange = () => (this.waiting = kernel.ask("pick", this.preset.value));
    this.preset = h("select", { id: presetId, onchange });
    this.file = h("input", { id: fileId, spellcheck: "false", placeholder: "a job's YAML, a launch script or a run" });
    this.about = h("div.about");
    this.notice = new Notice(kernel);
    const browse = () => picker.open("File", this.file, (value) => (this.file.value = value.replace(/^\.\//, "")));
    const line = h(
      "div.line",
      {},
      h("label", { for: presetId }, "Preset"),
      this.preset,
      button("button", "Reset", "Give every field the preset's value", () => kernel.ask("reset_all")),
      h("label.apart", { for: fileId }, "File"),
      h("div.box", {}, this.file, iconButton("folder", "Browse for File", browse)),
      button("button", "Load", "Read a job's YAML, a run or a launch script", () => kernel.ask("load", this.file.value)),
      button("button", "Save", "Write the job to the file", () => kernel.ask("save", this.file.value)),
    );
    this.node = h("div.header", {}, line, h("div.under", {}, this.about, this.notice.node));
  }

  build(presets) {
    this.presets = presets;
    this.named = null;
    const option = ({ name, about }) => h("option", { value: name, title: about.replaceAll("`", "") }, name);
    const group = (task) => h("optgroup", { label: task }, ...presets.filter((one) => one.task === task).map(option));
    this.preset.replaceChildren(...[...new Set(presets.map((one) => one.task))].map(group));
  }

  draw(bar) {
    if (!this.kernel.pending.has(this.waiting)) this.preset.value = bar.preset;
    if (bar.file !== this.named) this.file.value = this.named = bar.file;
    const about = this.presets.find((one) => one.name === bar.preset)?.about ?? "";
    if (about !== this.about.title) this.about.replaceChildren(...prose((this.about.title = about)));
    this.notice.draw(bar.notice);
  }
}

class Footer {
  constructor(kernel, fields) {
    this.path = h("code.path");
    this.state = h("span.pill");
    this.about = h("span.about");
    this.copy = copyButton("the run directory", this.path, () => this.place.path);
    this.watch = button("button.small", "Watch", "Open this run's monitor", () => kernel.ask("watch", this.place.path));
    this.problems = button("link.problems", "", "Go to the first", () => fields.reveal(this.first));
    this.starts = [
      button("button.primary", "Run", "Train here, for as long as this kernel lives", () => kernel.ask("run")),
      button("button.primary", "Submit", "Queue it, or without Slurm detach it from the kernel", () => kernel.ask("submit")),
    ];
    this.outcome = new Notice(kernel);
    this.watched = h("span.about");
    const close = button("button.small", "Close monitor", "The run goes on", () => kernel.ask("watch", null));
    this.monitor = h("div.line.watched", {}, this.watched, close);
    const title = button("title", "Run directory", "Go to its field", () => fields.reveal("run_dir"));
    const place = h("div.place", {}, title, this.path, this.state, this.copy, this.watch, this.about);
    const line = h("div.line", {}, place, this.problems, ...this.starts);
    this.node = h("div.footer", {}, line, this.outcome.node, this.monitor);
  }

  draw(bar, place, findings) {
    this.place = place;
    [this.path.textContent, this.path.title] = [place.short ?? "", place.path ?? ""];
    this.state.textContent = this.state.dataset.state = place.state ?? "";
    this.about.textContent = this.about.title = place.about ?? "";
    this.copy.hidden = !place.path;
    this.watch.hidden = !place.path || ["new", "taken"].includes(place.state) || bar.watched === place.short;
    const level = LEVELS.slice(0, 2).find((one) => findings.some((finding) => finding.level === one));
    const worst = findings.filter((finding) => finding.level === level);
    this.first = worst.find((finding) => finding.field)?.field;
    this.problems.textContent = level ? `${worst.length} ${level}${worst.length > 1 ? "s" : ""}` : "";
    Object.assign(this.problems, { hidden: !level }).dataset.level = level;
    for (const start of this.starts) start.disabled = bar.busy;
    this.outcome.draw(bar.outcome);
    this.monitor.hidden = !bar.watched;
    this.watched.textContent = `Below: ${bar.watched}${bar.watched === place.short ? "" : ", which is not the job above"}.`;
  }
}
