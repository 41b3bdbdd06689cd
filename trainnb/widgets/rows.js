// The browser's half of nbs/widgets/rows.ipynb.

function render({ model, el }) {
  const pick = (step) => ask(model, "pick", { step });
  const box = element("input", { type: "number", min: 1, ariaLabel: "Rows of update" });
  const close = element("button", { onclick: () => pick(null) }, "Hide");
  const message = element("span", { role: "status" });
  const rows = element("div", { className: "trainnb-rows", tabIndex: 0 });
  onEntry(box, () => {
    if (box.valueAsNumber !== model.get("shown").step) pick(box.value ? box.valueAsNumber : null);
  });
  const line = (tag) => (cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  follow(model, "shown", ({ step, table, failed, message: text }) => {
    box.value = step ?? "";
    message.textContent = text ?? "Click the loss curve, or enter an update.";
    message.classList.toggle("trainnb-failed", !!failed);
    close.hidden = step === undefined;
    rows.hidden = !table;
    rows.replaceChildren(table ? element("table", {}, line("th")(table[0]), ...table.slice(1).map(line("td"))) : "");
    if (text && el.offsetParent) el.scrollIntoView({ block: "nearest", behavior: "smooth" });
  });
  keepKeys(el);
  el.classList.add("trainnb-part");
  el.append(element("header", {}, element("b", {}, "Rows of update"), box, message, close), rows);
}

export default { render };
