"""How long the views take in a real JupyterLab, by the browser's clock. It needs chromium and the `dev` extra.

python benchmarks/widgets.py [--data TNEWS_FOLDER] [--steps 1000000] [--rounds 3]

An edit is timed from its keystroke until the page has the full check's plan. A long run is timed from running its
cell until its loss curve is drawn, each time in a new kernel that has only imported trainnb, on a page just loaded.
A zoom is timed from entering a range until the curve has that range's single updates.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from common import machine, spread, table

import trainnb
from trainnb.rundir.files import RunDir

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from lab import Lab, Notebook, jupyterlab  # noqa: E402

PRESETS = ("tnews", "bert-large-two-phase", "ebranchformer-tiny", "gpt-tiny", "qwen3-8b-sft")
EDITS = 7


def seconds(book: Notebook, action: str, condition: str) -> float:
    """From the JavaScript `action` to the frame after `condition` holds. Both can use `panel.node`."""
    return book.evaluate(f"""
        const find = selector => panel.node.querySelector(selector), start = performance.now();
        const enter = (box, value, event) => {{
            box.value = value;
            box.dispatchEvent(new Event(event, {{bubbles: true}}));
        }};
        {action};
        do {{
            await new Promise(resolve => setTimeout(resolve, 5));
            if (performance.now() - start > 120_000) throw Error("It did not happen in two minutes.");
        }} while (!({condition}));
        await new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)));
        return (performance.now() - start) / 1000;
    """)


def planned(batch: int) -> str:
    """The condition that the editor shows the whole check of this batch size."""
    shows = rf"/(^|[^\d,]){batch:,} \w+ an update/.test(text) && !text.includes('Reading the data')"
    return f"(text => {shows})(find('.te-panel')?.innerText ?? '')"


def time_edits(lab: Lab, preset: str, **parameters: str) -> list[float]:
    book = lab.create(
        lab.root / "edit.ipynb", f"import trainnb\ntrainnb.edit(trainnb.preset({preset!r}, **{parameters}))"
    )
    first, *sizes = (trainnb.preset(preset).global_batch_size + 32 * more for more in range(EDITS + 1))
    book.run(0)
    seconds(book, "", planned(first))
    times = []
    for size in sizes:
        book.page.wait_for_timeout(700)
        times.append(seconds(book, f"enter(find('[name=global_batch_size]'), {size}, 'input')", planned(size)))
    lab.close_all()
    return times


def write_long_run(files: RunDir, steps: int) -> None:
    """Lines as a worker writes them, with a validation every thousand."""
    noise = random.Random(0).random
    files.path.mkdir()
    with files.metrics.open("w") as file:
        for step in range(1, steps + 1):
            file.write(
                f'{{"step": {step}, "loss": {3 / step**0.1 + noise() / 5}, "grad_norm": {1 + noise()}, '
                f'"learning_rate": {5e-5 * (1 - step / steps)}, "samples": 64, "tokens": 8192, '
                f'"step_seconds": {0.6 + noise() / 10}}}\n'
            )
            if step % 1000 == 0:
                scores = {"loss": 3 / step**0.1 + 0.15, "accuracy": 1 - 1 / step**0.1}
                file.write(json.dumps({"step": step, "eval": scores}) + "\n")
    files.update_status(state="stopped", step=steps, total_steps=steps)


def time_long_run(lab: Lab, steps: int) -> tuple[float, float]:
    """The times to open it and to zoom."""
    lab.reload()
    book = lab.create(lab.root / "watch.ipynb", "import trainnb", "trainnb.Run('long').watch()")
    book.run(0)
    loss = "find('[aria-label=Loss] .js-plotly-plot')"
    run = "panel.content.activeCellIndex = 1; jupyterapp.commands.execute('notebook:run-cell')"
    opening = seconds(book, run, f"find('[aria-label=Loss] path.js-line') && {loss}._fullData[0].x.includes({steps})")
    book.cell(1).get_by_alt_text("Loss, to update").wait_for(state="attached")
    book.page.wait_for_timeout(1000)
    first, last = steps // 2, steps // 2 + 20
    zoom = f"find('[aria-label^=From]').value = {first}; enter(find('[aria-label^=To]'), {last}, 'change')"
    zooming = seconds(book, zoom, f"String({loss}._fullData[0].x) == String({list(range(first - 1, last + 2))})")
    lab.close_all()
    return opening, zooming


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the TNEWS folder, to time edits of a job with real data too")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3, help="how often the long run is opened")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as home:
        write_long_run(files := RunDir(Path(root, "long")), arguments.steps)
        with jupyterlab(Path(root), Path(home)) as lab:
            times = {f"An edit of {name}": time_edits(lab, name) for name in PRESETS}
            if arguments.data:
                times["An edit of tnews, with its data"] = time_edits(lab, "tnews", data=str(arguments.data.absolute()))
            rounds = [time_long_run(lab, arguments.steps) for _ in range(arguments.rounds)]
        size = f"{arguments.steps:,} updates ({files.metrics.stat().st_size / 1e6:.0f} MB)"
    times[f"Opening {size}"], times["Zooming to single updates"] = map(list, zip(*rounds, strict=True))
    print(machine())
    print(table([{"What": name, "ms": spread((1000 * one for one in each), ",.0f")} for name, each in times.items()]))


if __name__ == "__main__":
    main()
