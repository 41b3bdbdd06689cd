// The browser's half of nbs/widgets/view.ipynb. Outside JupyterLab there is no `kernel` here, and it does nothing.

const GONE = ["restarting", "autorestarting", "starting", "dead"];

/** Write a new static form over the old one, wherever the notebook has that. */
function keepStatic(notebook, mark, data) {
  const isOurs = (bundle) => String(bundle["text/html"]).includes(`<div class="${mark}">`);
  if (!isOurs(data)) return;
  for (const { outputs } of notebook.cells) {
    for (let index = 0; index < (outputs?.length ?? 0); index++) {
      const old = outputs.get(index).data;
      if (isOurs(old) && old["text/html"] !== data["text/html"]) {
        outputs.set(index, { output_type: "display_data", data, metadata: {} });
      }
    }
  }
}

export default () => {
  const places = new Set();
  let lost = false;
  const show = () => places.forEach((place) => place.closest(".trainnb")?.classList.toggle("trainnb-lost", lost));

  function initialize({ model }) {
    const { kernel, context } = model.widget_manager;
    if (!kernel) return;
    let gone = false;
    const check = () => {
      gone ||= kernel.isDisposed || GONE.includes(kernel.status);
      lost = gone || kernel.connectionStatus !== "connected";
      show();
    };
    const listen = (_, { header, content }) => {
      if (header.msg_type === "update_display_data" && context) keepStatic(context.model, model.get("mark"), content.data);
    };
    const signals = [kernel.statusChanged, kernel.connectionStatusChanged, kernel.disposed];
    signals.forEach((signal) => signal.connect(check));
    kernel.iopubMessage.connect(listen);
    ask(model, "resend");
    return () => {
      signals.forEach((signal) => signal.disconnect(check));
      kernel.iopubMessage.disconnect(listen);
    };
  }

  function render({ el }) {
    places.add(el);
    setTimeout(show);
    return () => places.delete(el);
  }

  return { initialize, render };
};
