// What the editor's parts are built from. page.py joins these files into one module.

/** An element. Children that are strings become text, so nothing that a user wrote is ever read as HTML. */
function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.classList.add(...classes.map((one) => `te-${one}`));
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (value != null) node.setAttribute(key, value);
  }
  node.append(...children.filter(Boolean));
  return node;
}

const unique = () => `te-${Math.random().toString(36).slice(2)}`;

/** A sentence in which `this` is code. */
const prose = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));

/** The second click of a double click is ignored: by then another button may be under the pointer. */
function button(kind, text, title, action) {
  return h(`button.${kind}`, { type: "button", title, onclick: (event) => event.detail < 2 && action(event) }, text);
}

const ICONS = {
  folder: "M2 4h4l1.5 1.5H14V13H2z",
  file: "M4 2h5l3 3v9H4zM9 2v3h3",
  up: "M8 13V3M3.5 7.5 8 3l4.5 4.5",
  reset: "M3 3v3.5h3.5M3.2 6.5A5 5 0 1 1 3.5 10.5",
  close: "M4 4l8 8M12 4l-8 8",
  recheck: "M13 3v3.5H9.5M12.8 6.5A5 5 0 1 0 12.5 10.5",
};

function icon(name) {
  const node = h("span.glyph", { "aria-hidden": "true" });
  node.innerHTML = `<svg viewBox="0 0 16 16"><path d="${ICONS[name]}"/></svg>`;
  return node;
}

function iconButton(name, title, action) {
  const node = button("icon", icon(name), title, action);
  node.setAttribute("aria-label", title);
  return node;
}

/** Copies the text of `source`. A page that is not served securely has no clipboard, and gets the text selected. */
function copyButton(what, source, text = () => source.textContent) {
  const node = button("button.small.copy", "Copy", `Copy ${what}`, async () => {
    try {
      await navigator.clipboard.writeText(text());
      node.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(source);
      node.textContent = "Selected";
    }
    setTimeout(() => (node.textContent = "Copy"), 1500);
  });
  node.setAttribute("aria-label", `Copy ${what}`);
  return node;
}

/** A list of tabs that is one stop for the Tab key, and is walked with the arrows, Home and End. */
class Tabs {
  constructor(kind, title, panel, picked) {
    Object.assign(this, { picked, panel, tabs: new Map() });
    this.node = h(`div.${kind}`, { role: "tablist", "aria-label": title, onkeydown: (event) => this.walk(event) });
    Object.assign(panel, { id: unique(), role: "tabpanel" });
  }

  fill(names) {
    const tab = (name) =>
      h("button", { type: "button", role: "tab", "aria-controls": this.panel.id, onclick: () => this.pick(name) }, name);
    this.tabs = new Map(names.map((name) => [name, tab(name)]));
    this.node.replaceChildren(...this.tabs.values());
    this.pick(this.tabs.has(this.current) ? this.current : names[0]);
  }

  pick(name) {
    this.current = name;
    for (const [other, tab] of this.tabs) {
      tab.setAttribute("aria-selected", other === name);
      tab.tabIndex = other === name ? 0 : -1;
    }
    this.panel.setAttribute("aria-label", name);
    this.picked(name);
  }

  walk(event) {
    const names = [...this.tabs.keys()];
    const at = names.indexOf(this.current);
    const to = { ArrowRight: at + 1, ArrowDown: at + 1, ArrowLeft: at - 1, ArrowUp: at - 1, Home: 0, End: -1 }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    this.pick(names.at(to % names.length));
    this.tabs.get(this.current).focus();
  }
}

const LEVELS = ["error", "warning", "note"];
