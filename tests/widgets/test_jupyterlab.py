"""The monitor, its charts, and what all views share, in a real JupyterLab."""

import json
import os
import re
import shutil
import threading
import time
import urllib.error
import urllib.request

import pytest
import sandbox
from helpers import last_step, wait_for
from playwright.sync_api import expect
from sandbox import held_in_mid_run, write_profile, write_recipe

import trainnb
from trainnb.rundir.files import RunDir

pytestmark = pytest.mark.system(reason="JupyterLab in a browser takes minutes")

WATCH = "import trainnb\n\nrun = trainnb.Run('run')\nrun.watch()"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def training(tiny_job, tmp_path):
    """A run that goes on until it is stopped, and leaves the CPU to the browser."""

    class Slowly(trainnb.Hooks):
        name, version = "slowly", 1

        def on_update(self, event):
            event.log(doubled=2 * event.loss)
            time.sleep(0.1)

    job = Slowly.attach(tiny_job(tmp_path / "run", {"schedule.warmup_steps": 50}, max_steps=10**6, eval_every=20))
    thread = threading.Thread(target=pytest.raises, args=(trainnb.RunStopped, trainnb.train, job))
    thread.start()
    wait_for(lambda: last_step(job.run_dir) or not thread.is_alive())
    yield (run := trainnb.Run(job.run_dir))
    run.cancel()
    thread.join()


def chart(view, title):
    return view.get_by_role("region", name=title, exact=True).locator(".js-plotly-plot")


def until_drawn(plot, condition):
    """Wait for a JavaScript `condition` on the plot's `traces` and `layout`."""
    script = f"plot => {{ const {{_fullData: traces, _fullLayout: layout}} = plot; return traces && ({condition}) }}"
    plot.page.wait_for_function(script, arg=plot.element_handle())


def place(plot, step, value):
    """Where a point of the plot is on the page."""
    plot.scroll_into_view_if_needed()
    script = """(plot, [step, value]) => {
        const {xaxis, yaxis} = plot._fullLayout, {left, top} = plot.getBoundingClientRect();
        return [left + xaxis._offset + xaxis.d2p(step), top + yaxis._offset + yaxis.d2p(value)];
    }"""
    return plot.evaluate(script, [step, value])


def saved_outputs(book):
    book.save()
    return json.dumps(json.loads(book.path.read_text())["cells"][0]["outputs"])


def test_the_server_wants_its_token(lab):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{lab.address}/api/contents")


@pytest.mark.parametrize("busy", ["run.wait()", "import time; time.sleep(3600)"])
def test_stop_the_logs_and_the_charts_work_while_a_cell_runs(notebook, training, busy):
    RunDir(training).rank_log(1).write_text(f"another log {MARKUP}")
    book = notebook(WATCH, f"print('busy', 1 + 1, flush=True)\n{busy}")
    monitor = book.run(0).locator(".trainnb")
    expect(book.run(1, wait=False)).to_contain_text("busy 2")
    expect(monitor).to_contain_text(re.compile(r"running.*time left about [\d:]+"))
    until_drawn(chart(monitor, "Loss"), f"layout.xaxis.range[1] > {last_step(training) * 1.02 + 1}")
    monitor.get_by_label("Log", exact=True).select_option("rank-1.log")
    expect(monitor).to_contain_text(f"another log {MARKUP}")
    expect(chart(monitor, "doubled")).to_be_visible()
    monitor.get_by_label("More charts").check()
    expect(chart(monitor, "Tokens/s")).to_be_visible()
    assert book.evaluate("return panel.sessionContext.session.kernel.status") == "busy"
    monitor.get_by_role("button", name="Stop").click()
    expect(monitor).to_contain_text("stopped (cancelled)")
    expect(monitor.get_by_role("button", name="Stop")).to_be_disabled()
    assert training.status["state"] == "stopped" and training.checkpoints


@pytest.mark.parametrize("end", ["restartKernel", "shutdown"])
def test_views_that_lose_their_kernel_say_so(notebook, training, end):
    book = notebook(WATCH, "trainnb.edit(run.job)", "trainnb.runs('.')")
    cells = [book.run(index) for index in range(3)]
    controls = [cell.locator(".trainnb :is(input, button, select)").filter(visible=True) for cell in cells]
    for cell, control in zip(cells, controls, strict=True):
        expect(control.first).to_be_visible()
        expect(cell.get_by_text(re.compile("Disconnected|Snapshot of")).filter(visible=True)).to_have_count(0)
    expect(cells[0].get_by_alt_text("Loss, to update")).to_be_attached()
    book.evaluate(f"await panel.sessionContext.{end}()")
    for cell, control in zip(cells, controls, strict=True):
        expect(cell.get_by_text("Disconnected.")).to_be_visible()
        expect(cell.get_by_text("Snapshot of")).to_be_visible()
        expect(control).to_have_count(0)
    expect(cells[0].get_by_text("last seen running")).to_be_visible()
    book.photograph(cells[0], "disconnected")


def test_the_snapshot_is_small_and_dated_and_follows_after_a_reload(lab, notebook, training):
    book = notebook(WATCH)
    expect(book.run(0).get_by_alt_text("Loss, to update")).to_be_attached()
    assert "last seen running" in saved_outputs(book)
    lab.reload()
    cell = book.show().cell(0)
    expect(chart(cell, "Loss")).to_be_visible()
    cell.get_by_role("button", name="Stop").click()
    expect(cell.get_by_text("stopped (cancelled)")).to_have_count(2)
    saved = saved_outputs(book)
    assert "stopped (cancelled)" in saved and re.search(r"Snapshot of \d{4}-\d\d-\d\d \d\d:\d\d", saved)
    assert book.path.stat().st_size < 60_000

    # A copy has no kernel that knows the widget, while the original's is on the same page.
    copy = lab.open(shutil.copy(book.path, book.path.with_name("copy.ipynb")))
    expect(copy.cell(0).get_by_alt_text("Loss, to update")).to_be_visible()
    expect(copy.cell(0).get_by_text(re.compile("Error displaying|Loading widget")).filter(visible=True)).to_have_count(
        0
    )
    copy.photograph(copy.cell(0), "snapshot")
    expect(book.show().cell(0).get_by_text("stopped (cancelled)").filter(visible=True)).to_have_count(1)


def test_a_restart_the_kept_weights_and_a_late_failure_are_told(notebook, tiny_job, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer((tmp_path / "go").touch)
    ending = (
        "import os, time\nwhile not os.path.exists('go'): time.sleep(0.1)\nraise ValueError('a slip in the report')"
    )
    recipe = write_recipe(tmp_path / "recipe.ipynb", last=f"trainnb.train(job)\n{ending}")
    trainnb.save_job(tiny_job(tmp_path / "run", max_steps=600, eval_every=50, checkpoint_every=350), "job.yaml")
    book = notebook(WATCH)
    run = trainnb.submit(recipe, config="job.yaml", cluster=write_profile(tmp_path, scheduler="none"))
    book.run(0, wait=False)
    sandbox.until(run, lambda: last_step(run) > 400)
    with held_in_mid_run(run, attempt=1) as worker:
        reached = run.status["step"]
        worker.kill()
    monitor = book.cell(0).locator(".trainnb")
    expect(monitor).to_contain_text(re.compile("Restarting: .*SIGKILL"))
    expect(monitor).to_contain_text(f"Resumed from update 350. It had reached update {reached}.")
    expect(monitor).to_contain_text("finished (its notebook is still running)")
    (tmp_path / "go").touch()
    expect(monitor).to_contain_text(re.compile("finished, but its notebook failed.*a slip in the report", re.DOTALL))

    kept, accuracy = run.summary["model_step"], run.summary["eval"]["accuracy"]
    expect(monitor).to_contain_text(re.compile(f"Kept weights, of update {kept}: .*accuracy {accuracy:.4f}"))
    expect(monitor).to_contain_text("Last validation at update 600")
    marks = {"restart": 350, "kept weights": kept, "checkpoint": 600}
    for name, step in marks.items():
        until_drawn(chart(monitor, "Loss"), f"traces.some(trace => trace.name == '{name}' && trace.x.includes({step}))")
    book.photograph(monitor, "restarted")


def test_a_diverged_run_shows_where_and_gives_that_updates_rows(notebook, tiny_job, tmp_path):
    job = tiny_job(tmp_path / "run", learning_rate=1e30, eval_every=0)
    with pytest.raises(trainnb.RunFailed):
        trainnb.train(job)
    book = notebook(WATCH)
    monitor = book.run(0).locator(".trainnb")
    expect(monitor).to_contain_text("not finite at update 2. There is no checkpoint")
    expect(monitor).to_contain_text("update 2 of 10")
    expect(monitor.locator(".widget-html", has_text="not finite")).not_to_contain_text("branch_from")

    until_drawn(loss := chart(monitor, "Loss"), "traces.length")
    book.page.mouse.click(*place(loss, 1, trainnb.Run(job.run_dir).metrics.loss[0]))
    expect(monitor).to_contain_text("Update 1 has 12 rows")
    rows = trainnb.replay(job, 1).rows
    expect(monitor.locator(".trainnb-rows td")).to_have_text([str(cell) for row in rows.itertuples() for cell in row])
    book.photograph(monitor, "diverged")
    monitor.get_by_label("Rows of update").clear()
    monitor.get_by_label("Rows of update").press_sequentially("11\n")
    expect(monitor).to_contain_text("updates are numbered from 1 to 10")


def test_a_long_curve_keeps_its_spike_and_zooms_to_single_updates(notebook, tmp_path):
    files, steps, spike = RunDir(tmp_path / "run"), 100_000, 77_777
    files.path.mkdir()
    files.update_status(state="stopped", step=steps, total_steps=steps)
    others = f'"learning_rate": 1e-4, "grad_norm": 2, "{MARKUP}": 3'
    lines = (f'{{"step": {k}, "loss": {9.5 if k == spike else 1 + k % 2}, {others}}}\n' for k in range(1, steps + 1))
    files.metrics.write_text("".join(lines))
    book = notebook(WATCH)
    monitor, mouse = book.run(0).locator(".trainnb"), book.page.mouse
    expect(monitor.locator("section header b")).to_have_text(["Loss", "Learning rate", "Gradient norm", MARKUP])
    until_drawn(chart(monitor, MARKUP), "traces.length")
    until_drawn(loss := chart(monitor, "Loss"), "traces[0].x.length < 1000")
    mouse.move(*place(loss, spike, 9.4))
    expect(loss.locator(".hovertext")).to_have_text("update 77,7779.5")

    mouse.move(*place(loss, 70_000, 5))
    mouse.down()
    mouse.move(*place(loss, 80_000, 5), steps=3)
    mouse.up()
    until_drawn(chart(monitor, "Gradient norm"), "traces[0].x.every(step => step > 69000 && step < 81000)")
    for name, step in {"From update": spike - 2, "To update": spike + 2}.items():
        monitor.get_by_label(name).fill(str(step))
    book.page.keyboard.press("Enter")
    until_drawn(loss, "traces.length == 1 && String(traces[0].y) == '1,2,1,9.5,1,2,1'")
    monitor.get_by_label("Smoothing").fill("0.9")
    until_drawn(loss, "traces.length == 2 && Math.max(...traces[1].y) < 5")
    monitor.get_by_role("button", name="Log scale of Loss").click()
    until_drawn(loss, "layout.yaxis.type == 'log'")
    book.photograph(monitor, "zoomed")
    mouse.dblclick(*place(loss, spike, 5), delay=20)
    until_drawn(loss, f"traces[0].x.includes({steps}) && layout.yaxis.type == 'log'")
    expect(monitor.get_by_label("Rows of update")).to_be_empty()


def test_submit_wait_requeue_and_stop_on_a_cluster(notebook, tiny_job, tmp_path):
    job = tiny_job(tmp_path / "run", {"schedule.warmup_steps": 50}, max_steps=10**6, eval_every=100, processes=None)
    trainnb.save_job(job, tmp_path / "job.yaml")
    with sandbox.cluster() as cluster:
        slurm = {name: os.environ[name] for name in ("PATH", "SLURM_CONF")}
        book = notebook(f"import os\nimport trainnb\n\nos.environ.update({slurm})", "trainnb.edit('job.yaml')")
        other = cluster.slurm("sbatch", "--parsable", "-N2", "--exclusive", "-o", os.devnull, "--wrap", "sleep 3600")
        book.run(0)
        editor = book.run(1).locator(".trainnb").first
        editor.get_by_role("button", name="Submit", exact=True).click()
        monitor = editor.locator(".trainnb")
        expect(monitor).to_contain_text("queued (Resources)")
        run = trainnb.Run(job.run_dir)
        expect(monitor).to_contain_text(f"Slurm job {run.job_id}")
        book.photograph(monitor, "pending")

        cluster.slurm("scancel", other)
        expect(chart(monitor, "Loss")).to_be_visible()
        cluster.slurm("scancel", "--batch", "--signal=USR1", run.job_id)
        expect(monitor).to_contain_text("Restarting: the time limit is near")
        expect(monitor).to_contain_text(re.compile(r"running \(training\).*Resumed from update", re.DOTALL))
        assert cluster.job(run.job_id, "RestartCnt") == "1"
        book.photograph(monitor, "requeued")

        monitor.get_by_role("button", name="Stop").click()
        expect(monitor).to_contain_text("stopped (cancelled)")
        assert run.wait(300)["step"] == int(run.checkpoints[0].name[5:13])
        assert cluster.job(run.job_id) == "CANCELLED"
