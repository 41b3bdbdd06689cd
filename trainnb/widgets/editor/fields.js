// The groups, the search and the boxes. A row is as high with a finding as without, so typing moves nothing.

class Row {
  constructor(box, kernel, picker) {
    Object.assign(this, { box, kernel, waiting: null, dirty: false });
    const [id, noteId] = [unique(), unique()];
    const shared = { id, name: box.path, "aria-describedby": noteId, spellcheck: "false", autocomplete: "off" };
    if (box.choices) {
      const options = box.choices.map((value) => h("option", { value }, value || "not set"));
      this.input = h("select", shared, ...options);
    } else {
      this.input = box.block ? h("textarea", { ...shared, rows: 5, placeholder: "YAML" }) : h("input", shared);
    }
    // Half of a path is another folder, which would be read. So a path counts on Enter, or on leaving the box.
    this.input.addEventListener("input", () => (box.location ? (this.dirty = true) : this.commit()));
    for (const event of ["keydown", "blur"]) {
      this.input.addEventListener(event, ({ key }) => this.dirty && [undefined, "Enter"].includes(key) && this.commit());
    }
    const browse = () =>
      picker.open(box.label, this.input, (value) => {
        this.input.value = value;
        this.commit();
      });
    this.reset = iconButton("reset", `Reset ${box.label}`, () => {
      kernel.ask("reset", box.path);
      this.input.focus();
    });
    this.note = h("div.note", { id: noteId });
    new ResizeObserver(() => (this.note.dataset.open = this.note.offsetHeight > 24)).observe(this.note);
    this.node = h(
      "div.row",
      { "data-path": box.path },
      h("label", { for: id, title: box.path }, box.label),
      h("div.box", {}, this.input, box.location && iconButton("folder", `Browse for ${box.label}`, browse)),
      this.reset,
      h("div.below", {}, this.note),
    );
  }

  commit() {
    this.dirty = false;
    this.waiting = this.kernel.ask("type", this.box.path, this.input.value);
  }

  matches(words) {
    const { label, path, group, help } = this.box;
    return words.every((word) => `${label} ${path} ${group} ${help}`.toLowerCase().includes(word));
  }

  draw(rows, findings, source) {
    const { path, help } = this.box;
    const text = rows.text[path] ?? "";
    if (!this.dirty && !this.kernel.pending.has(this.waiting) && this.input.value !== text) this.input.value = text;
    const own = rows.error[path]
      ? [{ level: "error", message: rows.error[path] }]
      : findings.filter((one) => one.field === path);
    const was = rows.was[path];
    [this.level, this.changed] = [own[0]?.level, was !== undefined];
    const shown = JSON.stringify([own, was, source]);
    if (shown === this.shown) return;
    this.shown = shown;
    Object.assign(this.node.dataset, { level: this.level ?? "", changed: this.changed });
    this.input.setAttribute("aria-invalid", this.level === "error");
    this.reset.disabled = !this.changed && !rows.error[path];
    const lines = own.map(({ level, message }) =>
      h("div", { "data-level": level, role: level === "error" ? "alert" : null }, message),
    );
    const about = h("div.help", {}, this.changed && h("b", {}, `${source}: ${was}. `), ...prose(help));
    this.note.replaceChildren(...lines, about);
  }
}

class Fields {
  constructor(kernel, picker) {
    Object.assign(this, { kernel, picker, rows: [], headings: new Map() });
    this.list = h("div.fields");
    this.empty = h("p.empty");
    this.search = h("input.search", {
      type: "search",
      placeholder: "Search fields",
      "aria-label": "Search fields",
      oninput: () => this.filter(),
      onkeydown: ({ key }) => key === "Enter" && this.rows.find((row) => !row.node.hidden)?.input.focus(),
    });
    this.groups = new Tabs("groups", "Groups of fields", this.list, () => {
      this.search.value = "";
      this.filter();
    });
    this.nav = h("div.nav", {}, this.search, this.groups.node);
  }

  build(boxes) {
    const names = [...new Set(["Common", "Training", "Running", ...boxes.map((box) => box.group)])];
    this.rows = names.flatMap((name) =>
      boxes.filter((box) => box.group === name).map((box) => new Row(box, this.kernel, this.picker)),
    );
    this.headings = new Map(names.map((name) => [name, h("div.heading", {}, name)]));
    const within = (name) => this.rows.filter((row) => row.box.group === name).map((row) => row.node);
    this.list.replaceChildren(...names.flatMap((name) => [this.headings.get(name), ...within(name)]), this.empty);
    this.groups.fill([...names, "Changed"]);
  }

  /** Not called on an edit, so a row stays among the changed ones while one types in it. */
  filter() {
    const words = this.search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const group = words.length ? null : this.groups.current;
    const wanted = (row) => (group === "Changed" ? row.changed || row.level === "error" : row.box.group === group);
    const shown = this.rows.filter((row) => (group ? wanted(row) : row.matches(words)));
    for (const row of this.rows) row.node.hidden = !shown.includes(row);
    for (const [name, node] of this.headings) node.hidden = name === group || !shown.some((row) => row.box.group === name);
    this.empty.textContent = shown.length ? "" : group ? "No field has been changed." : "No field matches.";
    this.nav.dataset.searching = !group;
    this.list.scrollTop = 0;
  }

  reveal(path) {
    const row = this.rows.find((one) => one.box.path === path);
    if (row?.node.hidden) this.groups.pick(row.box.group);
    row?.input.focus();
  }

  draw(rows, findings, source) {
    for (const row of this.rows) row.draw(rows, findings, source);
    for (const [name, tab] of this.groups.tabs) {
      const own = this.rows.filter((row) => row.box.group === name);
      const count = (test) => own.filter(test).length;
      const counts = {
        error: count((row) => row.level === "error"),
        warning: count((row) => row.level === "warning"),
        changed: count((row) => row.changed),
      };
      const marks = Object.keys(counts).filter((mark) => counts[mark]);
      tab.dataset.mark = marks[0] ?? "";
      tab.title = marks.map((mark) => `${counts[mark]} ${mark === "changed" ? mark : `with ${mark}s`}`).join(", ");
    }
  }
}
