// What the scripts of all `Responsive` widgets begin with. nbs/widgets/channel.ipynb says why.

/** Have the kernel call one of the widget's actions, also while a cell runs. */
function ask(model, action, args = {}) {
  const kernel = model.widget_manager?.kernel;
  const content = { key: model.get("key"), action, arguments: args };
  if (!kernel?.sendControlMessage) return model.send(content);
  const header = {
    msg_id: crypto.getRandomValues(new Uint32Array(4)).join("-"),
    msg_type: "input_reply",
    session: kernel.clientId,
    username: kernel.username,
    date: new Date().toISOString(),
    version: "5.3",
  };
  kernel.sendControlMessage({ channel: "control", header, parent_header: {}, metadata: {}, content, buffers: [] }, false);
}

/** A new element. Strings among the children become text, never markup. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Keys pressed inside `node` are its own, and not the notebook's shortcuts. */
function keepKeys(node) {
  node.dataset.lmSuppressShortcuts = "true";
}

/** Call `act` when a value is entered. In a number box, Enter alone raises no change. */
function onEntry(box, act) {
  box.onchange = act;
  box.onkeydown = (event) => {
    if (event.key === "Enter") act();
  };
}

/** Call `show` with a trait's value, now and whenever it changes. */
function follow(model, name, show) {
  model.on(`change:${name}`, () => show(model.get(name)));
  show(model.get(name));
}
