"""A run as one HTML page: what it holds, and what it must not."""

import json
import re
from html import unescape
from pathlib import Path

import pytest
from run_fixtures import fake_run

import trainnb
from trainnb.cli.main import main
from trainnb.rundir.files import RunDir

TOKEN = "hf_" + "aB3" * 12


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def words(path):
    """What a reader sees, without the charts."""
    html = re.sub(r"<(script|style).*?</\1>", "", Path(path).read_text(encoding="utf-8"), flags=re.DOTALL)
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", html)).split())


def page_command(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        main(["page", *arguments, "--json"])
    return end.value.code, json.loads(capsys.readouterr().out)


def test_the_command_replaces_only_a_page(capsys, tmp_path):
    files = fake_run("runs/first", trainnb.preset("tnews"), reason="cancelled")
    assert page_command(capsys, "runs/first") == (0, {"path": str(tmp_path / "first.html")})
    assert "stopped (cancelled)" in words("first.html") and "The end of" not in words("first.html")
    files.update_status(reason="SIGTERM")
    assert page_command(capsys, "runs/first")[0] == 0 and "stopped (SIGTERM)" in words("first.html")
    Path("mine.html").write_text("<p>mine</p>")
    for output, message in [
        ("mine.html", "not a run's page"),
        ("a.csv", "end in .html"),
        ("no/a.html", "Cannot write"),
    ]:
        code, answer = page_command(capsys, "runs/first", "-o", output)
        assert (code, answer["field"]) == (1, "output") and message in answer["error"]
    assert Path("mine.html").read_text() == "<p>mine</p>"
    assert "not a run directory" in page_command(capsys, "runs")[1]["error"]


def test_kept_and_last_scores_restarts_and_a_notebook_that_failed():
    error = "The run finished, but then its notebook failed. KeyError: 'text'"
    files = fake_run("run", trainnb.preset("tnews", seed=7), 10, "finished", accuracy=0.5, kept=0.75, error=error)
    attempt = {"step": 4, "time": "2020-01-02T03:04:05", "commit": "0a1b" * 10, "versions": {"torch": "2.9.1"}}
    files.environment.write_text(f'{{"step": 0}}\n{json.dumps(attempt)}\n')
    (files.logs / "batch.log").write_text("papermill's last line\n")
    page = words(trainnb.Run("run").save_page())
    assert re.search(r"Kept weights, of update 5 0.7500 .* Last validation at update 10 0.5000", page)
    for said in (error, "its notebook failed As of", "Resumed from update 4", "batch.log papermill's last line"):
        assert said in page
    assert "seed 7 preset: 42" in page and f"torch 2.9.1 commit {'0a1b' * 10}" in page


def test_a_run_with_nothing_but_a_status_has_a_page():
    (files := RunDir("run")).path.mkdir()
    files.update_status(state="failed", error="Slurm job 7 ended as NODE_FAIL.")
    page = words(trainnb.Run("run").save_page())
    assert "NODE_FAIL" in page and "No update has been logged" in page and "config.yaml" in page


def test_no_secret_reaches_the_page(monkeypatch, tmp_path):
    class Mine(trainnb.Hooks):
        name, version, word = "mine", 1, "in-the-pickle"

    monkeypatch.setenv("DB_PASSWORD", "from the shell")
    Path("site.yaml").write_text("env: {STORE_SECRET: from-the-profile}\n")
    changes = {"deepspeed.extra": {"wandb": {"api_key": "in-a-mapping"}}, "task.text_column": TOKEN}
    job = trainnb.preset("tnews", cluster=tmp_path / "site.yaml", zero_stage=1, overrides=changes)
    files = fake_run(
        "run", job := Mine.attach(job), state="failed", rank=1, error="401 for https://me:in-a-url@example.org"
    )
    files.rank_log(1).write_text(f"{TOKEN}\nfrom the shell, from-the-profile\n--password after-a-flag\nlast words\n")
    files.events.write_text(f"2020-01-02 03:04:05 Warning: {TOKEN} has expired\n")
    with open(files.metrics, "a") as file:
        file.write(json.dumps({"step": 4, "loss": 1.0, TOKEN: 1.0}) + "\n")
    html = (path := trainnb.Run("run").save_page()).read_text(encoding="utf-8")
    secrets = (
        TOKEN,
        "from the shell",
        "from-the-profile",
        "in-a-mapping",
        "in-a-url",
        "after-a-flag",
        "in-the-pickle",
        job.hooks.code,
    )
    assert [secret for secret in secrets if secret in html] == []
    for rest in ("401 for https://<secret>@example.org", "<secret> has expired", "last words", "hooks.code (left out)"):
        assert rest in words(path)
