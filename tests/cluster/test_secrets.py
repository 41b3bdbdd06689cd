"""No secret reaches a file or a message. Every value is made up as the test runs."""

import json
import os
import random
import string
import subprocess
import sys
from pathlib import Path

import pytest
from sandbox import write_profile, write_recipe

import trainnb
from trainnb.analysis.logs.read import read_log
from trainnb.cluster.launch.containers import inside
from trainnb.cluster.launch.ssh import remote_script, run_on_hosts
from trainnb.cluster.site.files import example_files, load_profile, save_profile
from trainnb.cluster.site.schema import Container, Profile
from trainnb.cluster.site.setup import after_setup
from trainnb.cluster.slurm.batch_script import render_script, resources
from trainnb.config.plan import Layout
from trainnb.rundir.files import RunDir


def made_up(alphabet, size):
    return "".join(random.Random(size).choices(alphabet, k=size))


WORD, MIXED = made_up(string.ascii_lowercase, 9), made_up(string.ascii_letters + string.digits, 36)
HEX, DIGITS = made_up("0123456789ABCDEF", 40), made_up(string.digits, 8)
SECRETS = [WORD, MIXED[:12], MIXED[-12:], HEX[:12], HEX[:12].lower(), DIGITS]
TOKENS = [prefix + MIXED for prefix in ("hf_", "ghp_", "github_pat_", "glpat-", "xoxb-1-", "sk-", "Bearer ", "")]
VARIABLES = [
    *((name, WORD) for name in "HF_TOKEN_READ DB_PWD db_pw MY_PAT AUTH X HF_READ WANDB_API NCCL_SECRET_SALT".split()),
    *(("PLAIN", value) for value in (*TOKENS, HEX, HEX.lower(), DIGITS, f"Basic {WORD}", f"/{MIXED}/a+b")),
    *(("NCCL_NOTE", value) for value in (TOKENS[2], HEX, f"password={WORD}")),
    ("CLIENT_ID", HEX),
    ("API_KEY_PATH", WORD),
    ("https_proxy", f"http://me:{WORD}@proxy:3128"),
    ("http_proxy", f"me:{WORD}@proxy:3128"),
    ("HF_ENDPOINT", f"https://{WORD}@hub.example"),
    ("MLFLOW_TRACKING_URI", f"https://example.org/a?sig={WORD}"),
    ("STORE", f"redis://:{WORD}@store"),
    ("NOTIFY", f"https://chat.example/hooks/{WORD}"),
    ("OPTIONS", f'{{"a": "{WORD}"}}'),
]
LINES = [
    *(f"export {name}='{value}'" for name, value in VARIABLES),
    f"source login.sh {WORD}",
    f". /opt/login.sh --user me {MIXED}",
    f"source activate {MIXED}",
    f"setenv HF_TOKEN {WORD}",
    f"echo {WORD} > token.txt",
    f"echo {WORD} | docker login --password-stdin",
    f"curl -u me:{WORD} -H 'Authorization: Bearer {WORD}' host",
    f"git clone https://{WORD}@example.org/a.git",
    f"sshpass -p {WORD} ssh host",
    f"mysql -p{WORD}",
    f"$LOGIN {WORD}",
    f"X={WORD}",
    f"X={WORD}; X={DIGITS}",
    f"X={WORD}; export Y=$X",
    f"export X=${{X:-{WORD}}}",
    f"export X=$USER:{WORD}",
    f"declare -x X={WORD}",
    f"export X=$(echo {WORD})",
    f"read X <<< {WORD}; export X",
    f"module load a --password {WORD}",
    f"module load a # the password is {WORD}",
    f"# the password is {WORD}",
    f"export HF_TOKEN= {TOKENS[0]}",
    f"export HF_TOKEN=<{MIXED}>",
    f"cat > .netrc <<END\npassword {WORD}\nEND",
]
TRAIN = "python run_glue.py --per_device_train_batch_size 4 --num_train_epochs 1"
SCRIPTS = [
    *(f"{line}\n{TRAIN}" for line in LINES),
    *(f"#SBATCH {option}\n{TRAIN}" for option in (f"--comment={WORD}", f"--export=ALL,X={WORD}", f"-N 1 {WORD}")),
    f"#SBATCH --comment={WORD}\n#SBATCH --comment=$A{DIGITS}\n{TRAIN}",
    f"srun --export=ALL,DB_PWD={WORD} {TRAIN}",
    f"apptainer exec --env X={WORD} --docker-password {WORD} docker://me:{WORD}@host/image {TRAIN}",
    f"apptainer exec --env A=1,X={WORD} image.sif {TRAIN}",
    f"./bind.sh --login {WORD} -- {TRAIN}",
    f"env X={WORD} {TRAIN}",
    f"python run_glue.py {WORD} --max_steps 1",
    f"{TRAIN} --bf16 {WORD}",
    f"{TRAIN} --pin {DIGITS} --pin 1",
    f"{TRAIN} --run_name {HEX} --seed {MIXED}",
    f"{TRAIN} --dataset_name 'https://host/a?sig={WORD}'",
    f"P={WORD}; {TRAIN} --model_name_or_path https://me:$P@host/model",
    f"DB_PWD={WORD}; {TRAIN} --run_name $DB_PWD",
    f"""{TRAIN} --deepspeed '{{"zero_optimization": {{}}, "wandb": {{"login": "{WORD}"}}, "a": ["{WORD}"]}}'""",
    f"""{TRAIN} --deepspeed '{{"optimizer": {{"type": "Adam", "params": {{"login": "{WORD}"}}}}}}'""",
    f"srun ./absent.sh '{TRAIN} --login {WORD}'",
]


def leaked(*texts):
    return [secret for secret in SECRETS if any(secret in str(text) for text in texts)]


def numbers(cases):
    return [str(number) for number in range(len(cases))]


@pytest.mark.parametrize("script", SCRIPTS, ids=numbers(SCRIPTS))
def test_nothing_leaves_an_imported_script(tmp_path, script):
    assert leaked(script)
    (tmp_path / "train.sh").write_text(f"#!/bin/bash\n{script}\n")
    try:
        imported = trainnb.import_script(tmp_path / "train.sh")
    except trainnb.TrainnbError as error:
        assert "<" in script and not leaked(error)
        return
    files = [path.read_text() for path in imported.save(tmp_path / "job.yaml").values()]
    page = imported.job._repr_html_() if imported.job else ""
    assert not leaked(*files, json.dumps(imported.as_dict()), repr(imported), repr(imported.profile), page)


def test_the_importer_copies_what_is_harmless_and_lists_the_rest(tmp_path):
    exports = "NCCL_SOCKET_IFNAME=^lo WANDB_PROJECT=speech SCRATCH=/scratch/me RETRIES=3 PATH=/opt/bin:$PATH MODE=fast"
    (tmp_path / "train.sh").write_text(f"module load cuda/12.4\nconda activate mine\nexport {exports}\n{TRAIN}")
    imported = trainnb.import_script(tmp_path / "train.sh")
    assert list(imported.profile.env) == ["NCCL_SOCKET_IFNAME", "WANDB_PROJECT", "SCRATCH", "RETRIES"]
    assert imported.profile.setup == (
        "module load cuda/12.4",
        "conda activate mine",
        'export PATH=/opt/bin:"${PATH:-}"',
    )
    assert [(item.line, item.text) for item in imported.unread] == [(3, "export MODE")]


PROFILES = [
    *({"env": {name: value}} for name, value in VARIABLES),
    *({"setup": line} for line in LINES),
    {"sbatch_options": {"export": f"ALL,X={WORD}"}},
    {"sbatch_options": {"comment": f"DB_PWD={WORD}"}},
    {"sbatch_options": {"comment": TOKENS[3]}},
    {"srun_options": {"export": f"ALL,A=1,HF_TOKEN_READ={WORD}"}},
    {"container": {"image": "a.sif", "options": ["--env", f"X={WORD}"]}},
    {"container": {"image": "a.sif", "options": [f"--env=A=1,X={WORD}"]}},
    {"container": f"docker://me:{WORD}@host/image"},
    {"hostfile": "hosts", "ssh_options": ["-o", f"SetEnv=HF_TOKEN={WORD}"]},
]
BROKEN = [
    f"env: [X={WORD}]",
    f"env: X={WORD}",
    f"env: {{X={WORD}}}",
    f"env: {{X:{WORD}}}",
    f"env: {{X: [{WORD}]}}",
    f"env:\n  X: *{WORD}",
    f"env:\n  X: !{WORD} a",
    f"env:\n  X: !!binary [{WORD}]",
    f"env:\n  X: {WORD}\n  X: {DIGITS}",
    f"env:\n  X: {WORD}: a",
    f"X={WORD}: 1",
    f"HF_TOKEN: {WORD}",
    f"setup:\n  - curl -H Authorization: {WORD}",
    f"sbatch_options: {{export=X={WORD}: 1}}",
    f"ssh_options: {{password: {WORD}}}",
    f"container: {{options: [--env, X={WORD}]}}",
    f"cpus_per_node: {TOKENS[0]}",
]


@pytest.mark.parametrize("values", PROFILES, ids=numbers(PROFILES))
def test_nothing_leaves_a_profile(tmp_path, values):
    assert leaked(values)
    try:
        site = load_profile(write_profile(tmp_path, **values))
    except trainnb.TrainnbError as error:
        assert "env" not in values and "secret" in str(error) and not leaked(error)
        return
    save_profile(site, tmp_path / "copy.yaml")
    script = render_script(RunDir(tmp_path), site, resources(site, Layout(1, 1)), tmp_path)
    commands = after_setup(site, ["true"]), inside(Container(image="a"), tmp_path, site.variables(secret=False))
    assert not leaked(script, (tmp_path / "copy.yaml").read_text(), *commands)
    assert "#" in str(values) or leaked(site.variables(secret=True))


@pytest.mark.parametrize("text", BROKEN, ids=numbers(BROKEN))
def test_a_broken_profile_is_refused_without_its_values(tmp_path, text):
    (tmp_path / "site.yaml").write_text(text)
    with pytest.raises(trainnb.TrainnbError, match="site.yaml") as caught:
        load_profile(tmp_path / "site.yaml")
    assert not leaked(caught.value)


def test_the_example_profiles_are_written_whole():
    assert not any(load_profile(path).unwritten for path in example_files().values() if path.suffix == ".yaml")


SITE = {
    "env": {"MODE": f"it's {WORD}", "CUDA_VERSION": "12.10"},
    "setup": ["export MODE=1", "if true; then", f"export OTHER={DIGITS}", "fi"],
}
SHOW, SHOWN = ["printenv", "MODE", "OTHER"], f"it's {WORD}\n{DIGITS}\n"


def test_a_withheld_variable_wins_over_the_set_up_and_the_image(tmp_path):
    site = Profile(**SITE)
    env = os.environ | site.variables(secret=True)
    assert subprocess.check_output(after_setup(site, SHOW), env=env, text=True) == SHOWN
    assert run_on_hosts(["localhost"], Profile(), remote_script(site, {}, SHOW)) == SHOWN
    argv = inside(Container(image="a", python="printenv"), tmp_path, site.variables(secret=False))
    assert subprocess.check_output([*argv, "MODE"], env=env | {"MODE": "the image's"}, text=True) == f"it's {WORD}\n"


def test_a_set_up_that_traces_itself_prints_nothing_that_is_withheld():
    site = Profile(env=SITE["env"], setup=["set -x", *SITE["setup"], "set -x"])
    env = os.environ | site.variables(secret=True)
    done = subprocess.run(after_setup(site, SHOW), env=env, text=True, capture_output=True)
    assert done.stdout == SHOWN and "export MODE=1" in done.stderr and not leaked(done.stderr)


def test_a_site_that_exports_nothing_still_gets_what_is_withheld():
    site = Profile(sbatch_options={"export": "NONE"}, env={"MODE": "fast"})
    assert resources(site, Layout(1, 1))["export"].split(",") == [*site.variables(secret=True)]
    assert resources(Profile(sbatch_options={"export": "NONE"}, env={"A": "1"}), Layout(1, 1))["export"] == "NONE"


def test_a_runs_copy_of_the_profile_finds_its_values_or_says_so(tmp_path, monkeypatch):
    original = write_profile(tmp_path, scheduler="none", **SITE)
    whole = load_profile(original)
    save_profile(whole, copy := tmp_path / "copy.yaml")
    assert load_profile(copy) == whole
    original.unlink()
    with pytest.raises(trainnb.TrainnbError, match="lacks MODE, part of setup"):
        render_script(RunDir(tmp_path), load_profile(copy), None, tmp_path)
    for name, value in whole.variables(secret=True).items():
        monkeypatch.setenv(name, value)
    assert load_profile(copy) == whole


@pytest.mark.slow
def test_a_submitted_run_gets_the_values_and_holds_none(tiny_job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\ncase "$*" in *training.worker*) {" ".join(SHOW)} >seen;; esac\nexec {sys.executable} "$@"'
    )
    python.chmod(0o755)
    site = write_profile(tmp_path, scheduler="none", python=str(python), **SITE)
    trainnb.save_job(tiny_job(tmp_path / "run", cluster=site, max_steps=1), "job.yaml")
    write_recipe(Path("recipe.ipynb"))
    run = trainnb.submit("recipe.ipynb", config="job.yaml")
    site.unlink()
    assert run.wait(600)["state"] == "finished" and Path("seen").read_text() == SHOWN
    files = [path for path in run.path.rglob("*") if path.is_file() and "code" not in path.parts]
    assert not leaked(*(path.read_bytes() for path in files))
    assert "export CUDA_VERSION=12.10" in (run.path / "logs" / "job.sh").read_text()


def test_a_list_keeps_its_items_when_its_neighbour_moves_to_env(tmp_path):
    container = {"image": "a.sif", "options": ["--env", f"CUDA_VISIBLE_DEVICES=0,1,X={WORD}"]}
    site = load_profile(write_profile(tmp_path, container=container))
    assert (site.container.options, site.env["X"]) == (("--env=CUDA_VISIBLE_DEVICES=0,1",), WORD)


def test_vendors_lines_site_options_and_a_folder_of_tokens_are_no_secrets(tmp_path):
    setup = ("source /opt/intel/setvars.sh intel64 --force", "source /opt/atb/set_env.sh --cxx_abi=0")
    lines = ["#SBATCH --wckey=speech", *setup, f"source /opt/login.sh --user={WORD}", "TOKEN_DIR=tokenized/wiki"]
    (tmp_path / "train.sh").write_text("\n".join([*lines, f"{TRAIN} --train_file $TOKEN_DIR/train.csv"]))
    imported = trainnb.import_script(tmp_path / "train.sh")
    assert (imported.profile.setup, imported.profile.sbatch_options) == (setup, {"wckey": "speech"})
    assert imported.job.data == "tokenized/wiki"


def test_a_reused_anchor_does_not_print_its_lines(tmp_path, recwarn):
    (tmp_path / "site.yaml").write_text(f"env:\n  A: &a {WORD}\n  B: &a {DIGITS}\n  C: *a\n")
    assert load_profile(tmp_path / "site.yaml").env["C"] == DIGITS
    assert not leaked(*(warning.message for warning in recwarn))


@pytest.mark.parametrize(
    "words", [f"['--password', '{WORD}']", f"--hub_token {WORD}", f"--env=DB_PWD={WORD}", f"{{'api_key': '{WORD}'}}"]
)
def test_a_logs_failure_is_quoted_without_a_named_secret(tmp_path, words):
    (tmp_path / "a.log").write_text(f"Traceback (most recent call last):\n  x\nValueError: {words} --seed 7 failed\n")
    text = read_log(tmp_path / "a.log").failure.text
    assert not leaked(text) and text.endswith("--seed 7 failed")
