// The browser's half of nbs/widgets/logs.ipynb.

function render({ model, el }) {
  const list = element("select", { ariaLabel: "Log", onchange: () => ask(model, "choose", { name: list.value }) });
  const text = element("pre");
  const choose = () => (list.value = model.get("name"));
  follow(model, "names", (names) => {
    list.replaceChildren(...names.map((name) => new Option(name, name)));
    list.hidden = !names.length;
    choose();
  });
  follow(model, "name", choose);
  follow(model, "text", (value) => (text.textContent = value));
  keepKeys(el);
  el.classList.add("trainnb-part");
  el.append(
    element("header", {}, element("b", {}, "Log"), list),
    element("div", { className: "trainnb-log-text", tabIndex: 0 }, text),
  );
}

export default { render };
