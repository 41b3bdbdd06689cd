"""Tune a chat model with LoRA, by TRL's SFTTrainer and by trainnb. TRL is no dependency: `pip install trl`.

    python benchmarks/causal_lm.py shared/data/e2e OUT --columns mr ref [--updates 40] [--brief-updates 6]
    python benchmarks/causal_lm.py shared/data/gsm8k OUT --columns question answer --updates 5 --score

All train the same adapters on the same rows, in fp32, without activation checkpointing. One that is to be scored
makes `--updates` updates; the others are only timed, on an epoch of `--brief-updates`. Speed is in real tokens: prompts
count, padding does not. Each is timed over a whole epoch, since part of one that is grouped by length is not typical,
after a warm-up update. The stock model then scores the adapters, on each answer's text and the token that ends it.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import pandas as pd
from common import isolated, machine, rate, table, updates

import trainnb

BATCH, RANK, ALPHA, RATE = 8, 16, 32, 1e-3
TRL = {
    "padded": {},
    "grouped": {"train_sampling_strategy": "group_by_length"},
    "padding-free": {"padding_free": True, "max_length": None},
}
"""Packing is `padding-free` with several rows' worth of tokens in each row, and so another batch size."""
CONTENDERS = [*TRL, "trainnb"]


def read_pairs(args: argparse.Namespace, *names: str) -> pd.DataFrame:
    file = next(file for name in names for file in sorted(args.data.glob(f"{name}.*")))
    rows = pd.read_csv(file) if ".csv" in file.suffixes else pd.read_json(file, lines=True)
    return rows[args.columns].set_axis(["prompt", "completion"], axis=1)


def training_rows(args: argparse.Namespace, count: int) -> pd.DataFrame:
    return read_pairs(args, "train").sample(frac=1, random_state=0).head(count * BATCH)


def with_trainnb(args: argparse.Namespace, count: int) -> float:
    data = args.out / "data"
    data.mkdir()
    training_rows(args, count).to_json(data / "train.jsonl", orient="records", lines=True)
    read_pairs(args, "dev", "test").head(2).to_json(data / "dev.jsonl", orient="records", lines=True)
    settings = {"lora.rank": RANK, "lora.alpha": ALPHA, "final_evaluation": False, "log_every": 1}
    job = trainnb.preset(
        "chat-lora",
        overrides=settings | {"task.generate_examples": 0, "task.too_long": "error"},
        data=data,
        model=args.model,
        run_dir=args.out / "trainnb",
        device="cpu",
        processes=1,
        global_batch_size=BATCH,
        learning_rate=RATE,
        max_steps=count,
    )
    return rate(updates(trainnb.train(job).path, warmup=1), "tokens")


def with_trl(args: argparse.Namespace, name: str, count: int) -> float:
    import datasets
    import peft
    import torch
    import transformers as hf
    import trl

    chats = [
        {"prompt": [{"role": "user", "content": prompt}], "completion": [{"role": "assistant", "content": answer}]}
        for prompt, answer in training_rows(args, count).to_numpy()
    ]
    steps: list[dict[str, float]] = []

    class Clock(hf.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            steps[-1]["step_seconds"] = time.perf_counter() - steps[-1]["start"]

    class Counting(trl.SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
            if not steps:  # The warm-up is a pass that is thrown away, so that the longest batch is timed too.
                few = {
                    key: value[:1, :32] if getattr(value, "ndim", 0) == 2 else value for key, value in inputs.items()
                }
                model(input_ids=few["input_ids"], use_cache=False).logits.sum().backward()
                model.zero_grad()
            mask = inputs.get("attention_mask")
            tokens = inputs["input_ids"].numel() if mask is None else int(mask.sum())
            steps.append({"tokens": tokens, "start": time.perf_counter()})
            return super().training_step(model, inputs, *rest, **options)

    arguments = trl.SFTConfig(
        str(args.out / name),
        per_device_train_batch_size=BATCH,
        learning_rate=RATE,
        max_steps=count,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **TRL[name],
    )
    hf.set_seed(arguments.seed)
    trainer = Counting(
        hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        arguments,
        train_dataset=datasets.Dataset.from_list(chats),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    )
    trainer.train()
    trainer.model.save_pretrained(args.out / name / "adapter")
    return rate(steps, "tokens")


def stock_losses(args: argparse.Namespace, names: list[str]) -> dict[str, float]:
    """The mean loss with each contender's adapter, by transformers and peft alone."""
    import peft
    import torch
    import transformers as hf

    tokenizer, rows, losses = hf.AutoTokenizer.from_pretrained(args.model), [], {}
    for prompt, answer in read_pairs(args, "dev", "test").head(args.rows).to_numpy():
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False))
        ids = tokenizer.apply_chat_template(chat, return_dict=False)
        rows.append((torch.tensor(ids[: ids.index(tokenizer.eos_token_id, start) + 1]), start))
    for name in names:
        model, total = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), 0.0
        if name != "untuned":
            model = peft.PeftModel.from_pretrained(model, args.out / name / "adapter").merge_and_unload()
        with torch.no_grad():
            for ids, start in rows:
                logits = model(ids[None, :-1], use_cache=False, logits_to_keep=len(ids) - start).logits[0]
                total += torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum").item()
        losses[name] = total / sum(len(ids) - start for ids, start in rows)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with train, and dev or test, as CSV or JSON Lines")
    parser.add_argument("out", type=Path, help="a new folder for the adapters")
    parser.add_argument("--columns", nargs=2, required=True, metavar=("PROMPT", "ANSWER"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--score", nargs="*", choices=[*CONTENDERS, "untuned"], default=["grouped", "trainnb"])
    parser.add_argument(
        "--updates", type=int, default=40, help=f"of {BATCH} rows, for trainnb and those that are scored"
    )
    parser.add_argument("--brief-updates", type=int, help="for the others (default: 6, or --updates if that is less)")
    parser.add_argument("--rows", type=int, default=100, help="how many of the first dev rows to score")
    parser.add_argument("--stage", choices=("train", "score"), help="only training needs a quiet machine")
    args = parser.parse_args()
    if args.updates < 2:
        parser.error("--updates must be at least 2")
    print(machine(), flush=True)
    if args.stage != "score":
        args.out.mkdir(parents=True)
        rows = []
        for name in args.contenders:
            count = args.updates if name in (*args.score, "trainnb") else args.brief_updates or min(6, args.updates)
            found = isolated(with_trl, args, name, count) if name in TRL else isolated(with_trainnb, args, count)
            label = f"TRL, {name}" if name in TRL else name
            rows.append({"trained by": label, "updates": count, "tokens/s": found.value, "peak MB": found.peak_mb})
            print(json.dumps(rows[-1]), flush=True)
        fastest = max((row["tokens/s"] for row in rows if row["trained by"] != "trainnb"), default=rows[0]["tokens/s"])
        print(table([row | {"to TRL's fastest": row["tokens/s"] / fastest} for row in rows]), flush=True)
    if args.stage != "train" and (names := [name for name in args.score if name in (*args.contenders, "untuned")]):
        losses = stock_losses(args, names)
        print(table([{"adapter": name, "dev rows": args.rows, "loss": f"{loss:.3f}"} for name, loss in losses.items()]))


if __name__ == "__main__":
    main()
