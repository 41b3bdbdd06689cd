"""The table of runs in JupyterLab, on a folder of 200."""

import itertools
import re

import pytest
from playwright.sync_api import expect
from run_fixtures import MARKUP, fake_run, log_updates

import trainnb
from trainnb.rundir.lock import exclusive

pytestmark = pytest.mark.system(reason="it needs JupyterLab in a browser")

ENDS = {
    1: dict(state="failed", steps=120, reason="error", error=f"The loss is not finite at update 120. {MARKUP}"),
    3: dict(state="stopped", steps=260, reason="cancelled"),
    5: dict(error="The run finished, but then its notebook failed. KeyError: 'text'"),
}


def write_runs(folder):
    """The best is the last."""
    points = itertools.product(range(10), (16, 32, 64, 128), (3e-6, 1e-5, 3e-5, 1e-4, 3e-4))
    start = trainnb.preset("tnews")
    for index, (seed, batch, rate) in enumerate(points):
        job = trainnb.change(start, seed=seed, global_batch_size=batch, learning_rate=rate)
        accuracy = 0.7 if index == 199 else 0.3 + index * 37 % 200 / 600
        ending = dict(state="finished", steps=400, total_steps=400) | ENDS.get(index, {})
        fake_run(
            folder / f"tnews-{index:03}",
            job,
            accuracy=accuracy,
            kept=accuracy + 0.01 if index % 4 == 2 else None,
            **ending,
        )


def test_sort_filter_tick_and_follow(notebook, lab, tmp_path):
    write_runs(tmp_path / "runs")
    work = notebook("import trainnb\n\ntrainnb.runs()", "import time\n\ntime.sleep(600)")
    page, view = work.page, (cell := work.run(0)).locator(".trainnb")
    rows, count, search = (
        view.locator("tbody"),
        view.locator(".trainnb-runs [role=status]"),
        view.get_by_label("Filter"),
    )
    legend = view.get_by_role("region", name="Loss", exact=True).locator(".legendtext")
    expect(count).to_have_text("200 runs, 4 ticked")
    expect(legend).to_have_count(4)
    expect(rows.nth(2)).to_contain_text(f"The loss is not finite at update 120. {MARKUP}")
    expect(view.locator("table img")).to_have_count(0)
    expect(rows.filter(has=page.locator("mark.best:visible"))).to_contain_text(["tnews-199"])

    # All that follows happens while the kernel is busy with another cell.
    work.run(1, wait=False)
    live = fake_run(tmp_path / "runs/live", trainnb.preset("tnews", learning_rate=5e-5), 150, total_steps=400)
    with exclusive(live):
        live.update_status(state="running")
        expect(rows.first).to_contain_text(re.compile("live.*running.*150 of 400"))
        expect(legend).to_have_count(5)
        colour = rows.first.locator("i").evaluate("dot => dot.style.background")
        work.photograph(view, "runs")
        log_updates(live, range(151, 171))
        live.update_status(step=170)
        expect(rows.first).to_contain_text("170 of 400")
    expect(rows.nth(1)).to_contain_text(re.compile("live.*failed.*processes are gone"))

    for words, found in [("not finite", 1), ("learning_rate >= 1e-4 seed=9", 8), ("accuracy>0.69", 1), ("zzz", 0)]:
        search.fill(words)
        expect(rows).to_have_count(found)
    search.fill("")
    view.get_by_label("Show", exact=True).select_option("ticked")
    expect(count).to_have_text("5 of 201 runs, 5 ticked")
    view.get_by_label("Show", exact=True).select_option("")
    search.focus()

    # By keyboard alone: choose a state, untick all, sort, and tick two rows.
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    press("Tab", "s")
    expect(rows).to_contain_text(["stopped (cancelled)"])
    expect(count).to_contain_text("1 of 201 runs")
    press("Home", "Tab", "Tab", "Enter")
    expect(count).to_have_text("201 runs, 0 ticked")
    expect(legend).to_have_count(0)
    view.get_by_role("button", name="Sort by step").focus()
    press("Tab", "Enter")
    expect(rows.first).to_contain_text("tnews-199")
    view.get_by_role("button", name="Sort by samples/s").focus()
    press("Tab", "Space", "ArrowDown", "Space")
    expect(rows.nth(1).get_by_role("checkbox")).to_be_focused()
    expect(count).to_have_text("201 runs, 2 ticked")
    expect(legend).to_have_text(["global_batch_size=64, seed=2", "global_batch_size=128, seed=9"])
    assert rows.filter(has_text="live").locator("i").evaluate("dot => dot.style.background") == colour
    view.get_by_role("button", name="Tick the top 8").click()
    expect(legend).to_have_count(8)
    work.photograph(view, "runs-sorted")

    static = cell.locator(".jp-RenderedHTML").filter(has_text="30 of 201 runs")
    expect(static.locator("span", has_text="seed=")).to_have_count(8)
    work.save()
    assert work.path.stat().st_size < 100_000
    work.restart()
    expect(view.get_by_text("Disconnected.")).to_be_visible()
    expect(search).to_be_hidden()
    lab.reload()
    expect((cell := work.show().cell(0)).get_by_text("30 of 201 runs")).to_be_visible()
    expect(cell.get_by_role("img", name="Loss, to update 400", exact=True)).to_be_visible()
    work.photograph(cell, "runs-static")
