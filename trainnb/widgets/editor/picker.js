// A dialog over the form, for choosing a file or a folder of the kernel's.

class Picker {
  constructor(kernel) {
    this.kernel = kernel;
    this.title = h("b");
    this.path = h("input", { "aria-label": "Path", spellcheck: "false", oninput: () => this.list(this.path.value) });
    this.entries = h("div.entries");
    this.more = h("span.more");
    const up = iconButton("up", "Parent folder", () => this.enter(`${this.at.folder}/..`));
    this.dialog = h(
      "div.dialog",
      { role: "dialog", onkeydown: (event) => this.key(event) },
      this.title,
      h("div.line", {}, up, this.path),
      this.entries,
      h(
        "div.line",
        {},
        this.more,
        button("button", "Cancel", null, () => this.close()),
        button("button.primary", "Choose this folder", null, () => this.close(this.at.value)),
      ),
    );
    this.node = h("div.picker", { hidden: "", onclick: (event) => event.target === this.node && this.close() }, this.dialog);
  }

  /** Start from the path in `input`, and give what is chosen to `chosen`. */
  open(title, input, chosen) {
    Object.assign(this, { input, chosen, at: {} });
    this.title.textContent = this.dialog.ariaLabel = `Choose: ${title}`;
    this.entries.replaceChildren();
    this.node.hidden = false;
    this.enter(input.value);
  }

  close(value) {
    this.node.hidden = true;
    this.input.focus();
    // The dot tells a folder here from a name on the hub.
    if (value) this.chosen(value.startsWith("/") || value === "." ? value : `./${value}`);
  }

  async enter(folder) {
    this.path.focus();
    if (await this.list(folder, false)) this.path.value = this.at.folder.replace(/\/?$/, "/");
  }

  async list(typed, narrow = true) {
    const asked = (this.asked = this.kernel.call("browse", typed, narrow));
    const found = await asked;
    if (asked !== this.asked) return false;
    this.at = found;
    const entry = ({ name, file, value }) => {
      const node = button("entry", icon(file ? "file" : "folder"), null, () => (file ? this.close(value) : this.enter(value)));
      node.append(name);
      return node;
    };
    const nothing = h("p.empty", {}, found.problem ?? "Nothing here.");
    this.entries.replaceChildren(...(found.entries.length ? found.entries.map(entry) : [nothing]));
    this.entries.scrollTop = 0;
    this.more.textContent = found.more ? `${found.more.toLocaleString()} more: type part of a name.` : "";
    return true;
  }

  key(event) {
    const stops = [...this.dialog.querySelectorAll("input, button")];
    const step = { ArrowDown: 1, ArrowUp: -1, Tab: event.shiftKey ? -1 : 1 }[event.key];
    if (event.key === "Escape") this.close();
    else if (event.key === "Enter" && event.target === this.path) this.asked.then(() => this.accept());
    else if (step) stops.at((stops.indexOf(event.target) + step) % stops.length).focus();
    else return;
    event.preventDefault();
  }

  /** Enter in the path: the entry of that name or the first that matches, or the folder that it names. */
  accept() {
    const name = this.path.value.split("/").at(-1);
    const entry = this.at.entries.find((one) => one.name === name) ?? this.at.entries[0];
    if (this.at.whole) this.close(this.at.value);
    else if (entry) entry.file ? this.close(entry.value) : this.enter(entry.value);
  }
}
