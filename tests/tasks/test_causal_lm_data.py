"""Chats and texts on their way to tokens: forms, targets, mixtures, and what `check` finds."""

import csv
import json
from collections import Counter

import numpy as np
import pytest
from causal_fixtures import CHATML, causal_job, make_chats, make_texts, make_tiny_lm, write_chats, write_rows
from transformers import AutoTokenizer

import trainnb
from trainnb.tasks.causal_lm.prepare import load

TURNS = "{% for m in messages %}"
TEMPLATES = {
    "chatml": CHATML,
    "trims, and starts with a token": "{{ bos_token }}" + TURNS + "<|im_start|>{{ m.role }}\n\n{{ m.content | trim }}"
    "<|endoftext|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n\n{% endif %}",
    "brackets": TURNS + "{% if m.role == 'assistant' %}{{ m.content + eos_token }}{% else %}"
    "[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
    "has generation markers": TURNS + "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}",
    "renders the last turn differently": TURNS
    + "<|im_start|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}<think></think>\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}",
}


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_lm(tmp_path_factory.mktemp("lm"))


@pytest.fixture
def job(model, tmp_path):
    """A job on these training rows, with a validation split that is in order."""

    def job(rows, overrides=None, model=model, **parameters):
        folder = tmp_path / f"data-{len(list(tmp_path.iterdir()))}"
        write_rows(folder / "train.jsonl", rows)
        write_rows(
            folder / "dev.jsonl", [{"text": "reef"} if "text" in rows[0] else {"messages": chat("reef", "keel")}]
        )
        return causal_job(model, folder, overrides, **parameters)

    return job


def documents(job):
    rows = load(job).splits["train"]
    return [(ids.tolist(), targets.tolist()) for row in range(len(rows)) for ids, targets in rows.documents(row)]


def target_texts(tokenizer, ids, targets):
    starts = np.flatnonzero(np.diff([False, *targets, False]))
    return [tokenizer.decode(ids[start:stop]) for start, stop in starts.reshape(-1, 2)]


def messages(job, level):
    return "\n".join(finding.message for finding in trainnb.check(job).findings if finding.level == level)


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_answers_and_their_ends_are_targets(name, job, model):
    chats, tokenizer = (
        [*make_chats(6), chat("gull", "gull", "assistant\ngull", "gull")],
        AutoTokenizer.from_pretrained(model),
    )
    end = "<|im_end|>" if "<|im_end|>" in TEMPLATES[name] else "<|endoftext|>"
    found = documents(job([{"messages": one} for one in chats], {"task.chat_template": TEMPLATES[name]}))
    for one, (ids, targets) in zip(chats, found, strict=True):
        assert ids == tokenizer.apply_chat_template(one, chat_template=TEMPLATES[name], return_dict=False)
        assert target_texts(tokenizer, ids, targets) == [m["content"] + end for m in one if m["role"] == "assistant"]


@pytest.mark.slow
def test_targets_with_a_real_tokenizer(job):
    name, talk = "HuggingFaceTB/SmolLM2-135M-Instruct", chat("Hi", "Héllo 👋", "2+2?", "4\n\nOK.")
    ((ids, targets),), tokenizer = documents(job([{"messages": talk}], model=name)), AutoTokenizer.from_pretrained(name)
    assert ids == tokenizer.apply_chat_template(talk, return_dict=False)
    assert target_texts(tokenizer, ids, targets) == ["Héllo 👋<|im_end|>", "4\n\nOK.<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "overrides"),
    [
        ({"conversations": [{"from": "human", "value": "tide\nboat"}, {"from": "gpt", "value": "gull"}]}, {}),
        ({"instruction": "tide", "input": "boat", "output": "gull"}, {}),
        ({"instruction": "tide\r\nboat", "input": "", "output": "gull"}, {}),
        ({"prompt": "tide\nboat", "completion": "gull"}, {}),
        ({"prompt": chat("tide\nboat"), "completion": chat("", "gull")[1:]}, {}),
        ({"messages": json.dumps(chat("tide\nboat", "gull"))}, {}),
        ({"messages": chat([{"type": "text", "text": "tide\nboat"}], "gull")}, {}),
        ({"talk": chat("tide\nboat", "gull")}, {"task.messages_column": "talk"}),
        ({"q": "tide\nboat", "a": "gull"}, {"task.prompt_column": "q", "task.completion_column": "a"}),
    ],
)
def test_every_form_gives_the_same_tokens(row, overrides, job, model, tmp_path):
    for name in ("train", "dev"):
        write_rows(tmp_path / f"form/{name}.jsonl", [row])
    expected = documents(job([{"messages": chat("tide\nboat", "gull")}]))
    assert documents(causal_job(model, tmp_path / "form", overrides)) == expected


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8-sig", ";"), ("utf-16", "\t")])
def test_a_spreadsheets_file_gives_the_same_tokens(encoding, delimiter, job, model, tmp_path):
    pairs = [("tide, é\nboat", "007"), ("NA", "1.50")]
    for name in ("train", "dev"):
        with open(tmp_path / f"{name}.csv", "w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([("Prompt", "Completion"), *pairs])
    found = documents(causal_job(model, tmp_path))
    assert found == documents(job([{"messages": chat(*pair)} for pair in pairs]))


def test_without_a_template_a_completion_follows_its_prompt(model, tmp_path):
    for name in ("train", "dev"):
        write_rows(tmp_path / f"{name}.jsonl", [{"prompt": "tide boat", "completion": " gull"}])
    ((ids, targets),) = documents(causal_job(model, tmp_path, {"task.chat_template": "none"}))
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert tokenizer.decode(ids) == "tide boat gull<|endoftext|>"
    assert target_texts(tokenizer, ids, targets) == [" gull<|endoftext|>"]


def test_blocks_of_text_train_on_every_token_once_and_keep_documents_apart(job, model):
    texts, tokenizer = make_texts(9), AutoTokenizer.from_pretrained(model)
    blocks = job([{"text": text} for text in texts], {"task.max_length": 16})
    trained = [token for ids, targets in documents(blocks) for token in np.array(ids)[targets]]
    assert tokenizer.decode(trained) == "".join(f"{text}<|endoftext|>" for text in texts)
    assert all(tokenizer.eos_token_id not in ids[1:-1] for ids, _ in documents(blocks))
    rows = load(blocks).splits["train"]
    assert set(rows.lengths(np.arange(len(rows) - 1))) == {16}


def test_prompts_end_as_they_did_in_training(job):
    template = (
        TEMPLATES["renders the last turn differently"] + "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )
    data = load(job([{"messages": chat("tide", "gull")}], {"task.chat_template": template}))
    ((ids, targets),) = data.splits["train"].documents(0)
    assert data.splits["train"].question(0).ids == ids[: targets.argmax()].tolist()
    assert data.tokenizer.decode(ids[: targets.argmax()]).endswith("</think>\n")


@pytest.mark.parametrize(("train", "held_out"), [("train", "validation"), ("corpus", "later")])
def test_text_files_that_are_named_are_the_splits(train, held_out, model, tmp_path):
    for name, word in {train: "tide ", held_out: "boat ", "notes": "gull "}.items():
        (tmp_path / f"{name}.txt").write_text(word * 20)
    data = load(causal_job(model, tmp_path, {"splits.train": train, "splits.validation": held_out}))
    words = {
        name: set(data.tokenizer.decode(ids, special=False).split())
        for name, rows in data.splits.items()
        for row in range(len(rows))
        for ids, _ in rows.documents(row)
    }
    assert words == {"train": {"tide"}, "validation": {"boat"}} and len(data.splits["train"].documents(0)) == 1


def test_a_mixture_keeps_its_shares_and_is_a_function_of_the_position(model, tmp_path):
    small, large = write_chats(tmp_path / "small", train=10), write_chats(tmp_path / "large", train=90)
    sources = [{"data": str(small), "weight": 3}, {"data": str(large), "weight": 1}]
    job = causal_job(model, None, {"task.sources": sources})
    rows = load(job).splits["train"]
    order = rows.order(np.arange(100), seed=0, epoch=0)
    assert [(part < 10).sum() for part in order.reshape(-1, 4)] == [3] * 25
    assert set(Counter(order[order < 10]).values()) == {7, 8}
    assert rows.order(np.array([57, 3]), seed=0, epoch=0).tolist() == order[[57, 3]].tolist()
    later = rows.order(np.arange(100), seed=0, epoch=1)
    assert not set(order[order >= 10]) & set(later[later >= 10]), "a large source goes on where it was"
    assert "75.0% from" in messages(job, "note")
    other = causal_job(model, None, {"task.sources": [source | {"weight": 1} for source in sources]})
    assert trainnb.check(other).run_dir.path != trainnb.check(job).run_dir.path


def test_the_preview_marks_targets_and_keeps_text_as_text(job):
    shown = trainnb.preview(job([{"messages": chat("<b>tide</b>", "<i>gull")}]))
    assert "assistant\n⟦<i>gull<|im_end|>⟧" in repr(shown)
    assert ">&lt;i&gt;gull&lt;|im_end|&gt;</mark>" in shown._repr_html_() and "<b>tide" not in shown._repr_html_()


GOOD, LONG = {"messages": chat("tide", "gull")}, " ".join(["boat"] * 40)


def test_clean_chats_get_no_warning(job):
    check = trainnb.check(job([{"messages": one} for one in make_chats(24)]))
    assert [finding for finding in check.findings if finding.level != "note"] == []


@pytest.mark.parametrize(
    ("row", "overrides", "fault", "dropped"),
    [
        (chat("tide", "gull", "net", "pier")[1:], {}, "roles out of order", {}),
        (chat("tide<|im_end|>", "gull"), {}, "special token inside their text", {}),
        (chat("", "gull"), {}, "an empty message from the user", {}),
        ([*chat("tide"), {"role": "assistant", "content": "gull", "reasoning_content": "net"}], {}, "leaves out", {}),
        (
            [*chat("tide"), {"role": "assistant", "content": "gull", "train": False}],
            {},
            "no target",
            {"without a target": 1},
        ),
        (chat("tide"), {}, "have no target", {"without a target": 1}),
        (chat("tide", " "), {}, "have no target", {"without a target": 1}),
        (chat(LONG, "gull"), {}, "cut before their answer", {"too long": 1}),
        (chat("tide", LONG), {}, "would be cut inside their answer", {"too long": 1}),
        (chat("tide", LONG), {"task.too_long": "cut"}, "are cut inside their answer", {}),
        ([{"role": "robot", "content": "tide"}], {"task.malformed": "drop"}, "are malformed", {"malformed": 1}),
    ],
)
def test_a_faulty_row_is_named_and_counted(row, overrides, fault, dropped, job):
    faulty = job([GOOD, GOOD, {"messages": row}], {"task.max_length": 32} | overrides)
    (line,) = (line for line in messages(faulty, "warning").splitlines() if fault in line)
    assert "1 of 3 rows" in line and "train.jsonl, line 3" in line
    assert trainnb.check(faulty).data[0].dropped == dropped


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        (TURNS + "{{ m.role }}: {{ m.content }}\n{% endfor %}", "no end-of-turn token among their targets"),
        ("<s>{{ bos_token }}" + CHATML, "a doubled start token"),
    ],
)
def test_a_faulty_template_is_found(template, fault, job):
    assert fault in messages(job([GOOD], {"task.chat_template": template}), "warning")


@pytest.mark.parametrize(
    ("row", "overrides", "cause"),
    [
        ({"messages": [{"role": "user"}]}, {}, "line 2: the content of message 1 is missing"),
        ({"messages": "[{"}, {}, "line 2: the chat is not valid JSON"),
        ({"messages": chat([{"type": "image"}], "gull")}, {}, "only text can be trained on"),
        ({"messages": chat("tide", LONG)}, {"task.max_length": 32, "task.too_long": "error"}, "line 2 needs"),
        (GOOD, {"task.chat_template": "none"}, "need a chat template"),
        (GOOD, {"task.chat_template": "{% if %}"}, "not valid Jinja"),
        (GOOD, {"task.max_length": 129}, "only 128 positions"),
        (GOOD, {"task.text_column": "body"}, "body"),
        (GOOD, {"lora.rank": 2, "lora.targets": ["q_proj", "embed_tokens"]}, "'embed_tokens' matches none"),
        (GOOD, {"lora.rank": 2, "lora.targets": ["lm_head"]}, "'lm_head' matches none"),
        (GOOD, {"architecture": {"model_type": "gpt2", "n_embd": 30, "n_head": 4}}, "not a valid gpt2"),
        (GOOD, {"checkpoints.monitor": "chrf"}, "Set task.generate_examples"),
    ],
)
def test_bad_data_and_settings_are_refused_with_their_cause(row, overrides, cause, job):
    assert cause in messages(job([GOOD, row], overrides), "error")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "is quantised (gptq)"),
        ({"model_type": "harbour", "auto_map": {"AutoConfig": "own.Config"}}, "needs remote code"),
        ({"model_type": "bert"}, "not a causal language model"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_before_the_queue(changes, cause, job, tmp_path):
    config = make_tiny_lm(tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    assert cause in messages(job([GOOD], model=config.parent), "error")


def test_a_given_vocabulary_size_is_kept():
    job = trainnb.preset("gpt-tiny", overrides={"architecture.vocab_size": 50_000})
    data = load(job)
    assert data.tokenizer.size < data.config["vocab_size"] == 50_000
