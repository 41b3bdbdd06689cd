"""The static evaluator: it agrees with bash, runs nothing, and refuses what it cannot read."""

import random
import subprocess
from pathlib import Path

import pytest

import trainnb
from trainnb.importer.bash.interpreter import evaluate
from trainnb.importer.bash.state import Record, State
from trainnb.importer.bash.text import Mark, literal, numbered

ARGUMENTS = ["first", "two words", ""]


def commands(script):
    state = State(Record(Path()), arguments=[literal(word, Mark(0)) for word in ["script", *ARGUMENTS]])
    return [[str(word) for word in command.words] for command in evaluate(numbered(script), state)]


class Scripts:
    """Random scripts of assignments and control flow. Their only command is `show`, which prints its arguments."""

    START = "A=one B='b  c' C= N=3 M=-7 L=(x 'y z' '' 4); unset U; declare -A K=([p]=1 [q]='2 3')\n"

    def __init__(self, seed):
        self.pick = (rng := random.Random(seed)).choice
        self.some = lambda make, most, separator="": separator.join(make() for _ in range(rng.randint(1, most)))

    def number(self, depth=2):
        if not depth:
            return self.pick(["N", "$N", "${M}", "M", "2", "17", "010", "0x1f", "10#09", "${#L[@]}", "${U:-5}", "$#"])
        a, b = self.number(depth - 1), self.number(self.pick(range(depth)))
        sign = self.pick(["+", "-", "*", "<", ">=", "==", "!=", "&&", "||", "&", "|", "^"])
        division = f"{a} {self.pick('/%')} {self.pick(['3', '-4'])}"
        return self.pick([f"{a} {sign} {b}", f"({a} {sign} {b})", division, f"({a} ? {b} : 1)", f"-({a})", f"({a})**2"])

    def expansion(self):
        name, new = self.pick("ABCU12"), self.pick(["", "_", "$N"])
        pattern = self.pick(["*/", ".*", "?", "[a-c]", "o*", "' '", "b"])
        return self.pick(
            [
                *[
                    f"${name}",
                    f"${{{name}}}",
                    f"${{#{name}}}",
                    f"${{{name}^^}}",
                    f"${{{name}:1:2}}",
                    f"${{{name}: -2}}",
                ],
                f"${{{name}{self.pick([':-', '-', ':+', '+'])}{self.pick(['d', 'd e', '$A', '$B', '${C:-f}', ''])}}}",
                f"${{{name}{self.pick(['#', '##', '%', '%%'])}{pattern}}}",
                f"${{{name}{self.pick(['/', '//', '/#', '/%'])}{pattern.replace('/', '')}/{new}}}",
                *["${L[@]}", "${L[*]}", "${L[1]}", "${L[-1]}", "${L[N*N%3]}", "${L[@]:1:2}", "${#L[@]}", "${!L[@]}"],
                *["$@", "$*", "${@:2}", "${K[q]}", f"$(({self.number()}))", f"$(( {self.number()} ))"],
            ]
        )

    def word(self):
        def quoted():
            return self.pick([", b", "'", r"\"", r"\$A", r"\n", "\\\n", "\n", "#", "字", *[self.expansion()] * 6])

        def part():
            plain = ["-x", "/a.b", "=", "-1", r"\ ", r"\$", "'s  $A'", "''", r"$'\t'", "-{e:02d}", "-é"]
            plain += ["-{u,v}", "-{1..3}"]
            return self.pick([self.pick(plain), self.expansion(), f'"{self.some(quoted, 3)}"'])

        return self.some(part, 3)

    def condition(self):
        name = self.pick("ABCU")
        simple = [f'[ -z "${name}" ]', f'[ "${name}" = one ]', f"[[ ${name} == o* ]]", f"[[ -n ${name} && $N -gt 2 ]]"]
        return self.pick([*simple, f"(( {self.number()} ))", '[ "$N" -le 3 -o -n "$C" ]', f'! test "${name}"'])

    def statement(self, depth=2):
        name, gap = self.pick("ABC"), self.pick([" ", " \\\n  "])
        show = f"show {self.some(self.word, 3, gap)}"
        value = self.word().replace("${!L[@]}", "$A")
        simple = [
            *[show, show, f"{show} # it's a comment", f"{name}={value}", f"{name}+={value}", f"export {name}='e f'"],
            *[f"N=$((({self.number()}) % 9))", "((N++))", "let M-=2", f"L+=({self.word()} k)", "L[1]=$A"],
            *[f"L=(k # first\n {self.word()}\n m n)", f"K[p]=${name}; show ${{K[p]}}", f': "${{{name}:=z}}"'],
            *[f"{self.condition()} && {show} || show no", f"A=1 B=2\n{show}", "eval 'show \"$A\"' $N"],
            'shift; set -- "$@" z',
            f"IFS= read -r -d '' {name} <<END\n \"$A\" '${{B:-x}}' \\$C \\\n$(({self.number()}))\nEND\n:",
        ]
        if not depth:
            return self.pick(simple)
        body, other = (self.some(lambda: self.statement(depth - 1), 2, "\n") for _ in range(2))
        compound = [
            f"if {self.condition()}; then\n{body}\nelif {self.condition()}\nthen {show}\nelse\n{other}\nfi",
            f'for item in $A {{1,2}}; do\nshow "$item"\n{show}\n{self.condition()} && continue\nshow end\ndone',
            f"for ((i{depth} = 0; i{depth} < 2; i{depth}++)); do\n{body}\ndone",
            f'case "${name}" in\none|"") {show} ;;\n*c*)\n{body}\n;;\n*) show other ;;\nesac',
            f'f{depth}() {{\nlocal {name}="$1"\n{body}\n}}\nf{depth} {self.word()} p q',
            f"(\n{body}\n)",
        ]
        return self.pick(self.pick([simple, compound]))

    def script(self):
        return self.START + self.some(self.statement, 5, "\n") + '\nshow "$A" "$B" "$C" $N $M "${L[@]}"\n'


@pytest.mark.slow
def test_generated_scripts_give_the_same_arguments_as_in_bash(tmp_path):
    scripts = [Scripts(seed).script() for seed in range(400)]
    driver = "set -f\nshow() { local word; for word; do printf '%s\\037' \"$word\"; done; printf '\\036'; }\n"
    (tmp_path / "all.sh").write_text(driver + "".join(f"(\n{one})\nprintf '\\035'\n" for one in scripts), "utf-8")
    bash = subprocess.run(
        ["/bin/bash", "all.sh", *ARGUMENTS], cwd=tmp_path, env={"PATH": "", "LC_ALL": "C.UTF-8"}, capture_output=True
    )
    assert bash.stderr == b""
    outputs = bash.stdout.decode().split("\x1d")[:-1]
    for seed, (script, output) in enumerate(zip(scripts, outputs, strict=True)):
        expected = [["show", *line.split("\x1f")[:-1]] for line in output.split("\x1e")[:-1]]
        assert commands(script) == expected, f"seed {seed}:\n{script}"


def test_nothing_in_a_script_has_an_effect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FROM_OUTSIDE", "7")
    Path("settings.sh").write_text("touch sourced\nLR=3e-4\n")
    Path("train.sh").write_text(
        """#!/bin/bash
A=$(touch x)
B=`touch y`
source ./settings.sh
. ./absent.sh
eval "touch evaluated"
echo text > written; cat <(touch substituted) | tee piped
bash -c 'touch inner'
C=$((L[$(touch index)] + 1))
rm settings.sh
python run_glue.py --learning_rate $LR --max_steps $FROM_OUTSIDE --output_dir "$A$B$C"
"""
    )
    imported = trainnb.import_script("train.sh")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["settings.sh", "train.sh"]
    assert (imported.plan["learning_rate"], imported.plan["total_steps"], imported.job.run_dir) == (3e-4, None, None)
    unread = {(item.line, item.text) for item in imported.unread}
    assert {(2, "$(touch ...)"), (3, "$(touch ...)"), (5, ". ./absent.sh"), (11, "$FROM_OUTSIDE")} <= unread
    assert "touch" not in str(imported.profile)


@pytest.mark.parametrize(
    "script, last",
    [
        ("if [ -f x ]; then N=1; else N=2; fi; run $N", ["run", "${N}"]),
        ("N=1; [ -d x ] || { N=2; exit 1; }; run $N", ["run", "1"]),
        ("L=(a); if grep -q x y; then L+=(b); fi; run ${L[@]}", ["run", "a", "${L}"]),
        ("N=$(nproc); run $((N * 2)) ${N:-4}", ["run", "$((N * 2))", "$(nproc)"]),
        ("while true; do run && break; sleep 5; done", ["run"]),
        ("i=0; while :; do i=$((i + 1)); if ping x; then break; fi; done; run", ["run"]),
        ("cd /work && N=4; run $N $PWD", ["run", "4", "/work"]),
        (
            'while [ $# -gt 0 ]; do case $1 in first) N="$2"; shift 2;; *) shift;; esac; done; run "$N"',
            ["run", "two words"],
        ),
        ("IFS=, read -ra L <<< '0,1,2'; run ${#L[@]}", ["run", "3"]),
        ("run > log 2>&1 --after", ["run", "--after"]),
        ("printf -v TAG 'b%d' 8; run $TAG", ["run", "b8"]),
    ],
)
def test_what_is_known_after(script, last):
    assert commands(script)[-1] == last


@pytest.mark.parametrize(
    "content, message",
    [
        ('#!/bin/bash\nA=1\nB="open\npython a.py\n', "line 3: syntax error"),
        ("#!/bin/bash\nA=1\nif [ -f x ]; then\n  python a.py\n", "line 3: syntax error"),
        ("#!/bin/bash\nfor i in 1 2; do\n  python a.py\n", "line 2: syntax error"),
        ("#!/bin/bash\npython a.py\nfi\n", "line 3: syntax error"),
        ("#!/bin/bash\nA=(1 2\npython a.py\n", "line 2: syntax error"),
        ("#!/bin/bash\nA=1\npython a.py )\n", "line 3: syntax error"),
        ("#!/bin/bash\nA=1\npython a.py | | tee x\n", "line 3: syntax error"),
        ("#!/bin/bash\nA=1\npython a.py (b)\n", "line 3: syntax error"),
        ("#!/bin/bash\ncat <<END > a\n{}\n  END\n", "line 2: syntax error"),
        ("#!/usr/bin/env python3\nprint(1)\n", "line 1: this is a script for python3"),
        ("# Train.\nimport torch\nlr=1\n", "line 2: this is not a shell script"),
        ('{\n "train_batch_size": 8\n}\n', "line 1: this is not a shell script"),
        ("epochs: 3\nmodel: bert\n", "line 1: this is not a shell script"),
        ("Dear colleague,\nplease train this.\n", "line 1: this is not a shell script"),
        ("", "line 1: the file is empty"),
        ("A=1\n\0\0\0\x01\x02 binary", "line 2"),
        ("A=xx\n" + "A=$A$A\n" * 60, "limit of 2,000,000 characters"),
        ("A=(x)\n" + 'A=("${A[@]}" "${A[@]}")\n' * 60, "limit of 2,000,000 characters"),
        ("echo {1..999999999999}", "limit of 2,000,000 characters"),
        ("echo " + "{a,b}" * 40, "limit of 2,000,000 characters"),
        ("i=0; while true; do i=$((i+1)); done", "passes the limit"),
        ('A=\'eval "$A"\'; eval "$A"', "limit of 30"),
        ('export A=\'bash -c "$A"\'; bash -c "$A"', "limit of 30"),
        ("A=1\nsource train.sh", "limit of 30"),
        ("A=B; B=A; echo $((A))", "nest too deeply"),
        ("A=1\n" + "#" * (1 << 20), "limit of 1 MiB"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_what_cannot_be_read_is_named(tmp_path, content, message):
    (tmp_path / "train.sh").write_text(content)
    with pytest.raises(trainnb.TrainnbError, match="train.sh") as error:
        trainnb.import_script(tmp_path / "train.sh")
    assert message in str(error.value)
