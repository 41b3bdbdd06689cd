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

/** Keep plain keys inside `node`. On a button or a list JupyterLab takes them as commands: "d d" deletes the cell. */
function keepKeys(node) {
  node.onkeydown = (event) => {
    if (!event.ctrlKey && !event.metaKey && !(event.key === "Enter" && event.shiftKey)) event.stopPropagation();
  };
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
