// The browser's half of `StopButton` in nbs/widgets/monitor.ipynb.

function render({ model, el }) {
  const button = element("button", { className: "trainnb-stop" });
  // A second request has Slurm end the job at once, so a double click must count as one.
  button.onclick = (event) => event.detail < 2 && ask(model, "stop");
  follow(model, "stopping", (stopping) => {
    button.textContent = stopping ? "Stopping..." : "Stop";
    button.title = stopping ? "Under Slurm, pressing again does not wait for the save" : "Save and stop; it can be resumed";
  });
  follow(model, "disabled", (disabled) => (button.disabled = disabled));
  keepKeys(el);
  el.append(button);
}

export default { render };
