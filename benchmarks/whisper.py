"""Fine-tune Whisper with transformers' Seq2SeqTrainer and with trainnb, in the full window and shortened.

    python benchmarks/whisper.py DATA OUT [--updates 12] [--clips 60]

All get the same clips in the same order, with the same optimizer and schedule, and each computes its features as it
goes. Training is timed and the models are kept in OUT; then they are scored on the test split, or else on the
validation split. Only training needs a quiet machine, so `--stage` runs either half alone.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from common import isolated, machine, rate, table, updates

import trainnb

WARM_UP = 2
CONTENDERS = {"trainer": "Seq2SeqTrainer", "full": "trainnb", "shortened": "trainnb, shortened"}


def make_job(args: argparse.Namespace, contender: str) -> trainnb.Job:
    return trainnb.preset(
        "whisper-tiny",
        data=str(args.data),
        model=args.model,
        run_dir=str(args.out / contender),
        max_steps=args.updates,
        overrides={
            "task.language": "english",
            "task.shorten_encoder": contender == "shortened",
            "splits.validation_fraction": args.validation_fraction,
            "final_evaluation": False,
        },
    )


def corpus_splits(job: trainnb.Job) -> dict[str, Any]:
    from trainnb.tasks.whisper.prepare import prepare

    return prepare(job).corpus.splits


def with_trainnb(job: trainnb.Job) -> float:
    return rate(updates(trainnb.train(job).path, warmup=WARM_UP))


def with_trainer(job: trainnb.Job) -> float:
    import torch
    import transformers as hf

    from trainnb.data.order import derive_seed, shuffled

    clips, stamps = corpus_splits(job)["train"], []
    epochs = [shuffled(np.arange(len(clips)), len(clips), derive_seed(job.seed, "order", e)) for e in range(100)]
    order = np.concatenate(epochs)[: job.max_steps * job.global_batch_size].tolist()
    processor = hf.WhisperProcessor.from_pretrained(job.model, language="english", task="transcribe")
    model = hf.WhisperForConditionalGeneration.from_pretrained(job.model, dtype=torch.float32)
    model.model.encoder.embed_positions.requires_grad_(False)
    model.generation_config.update(language="en", task="transcribe", forced_decoder_ids=None)

    def collate(rows: list[int]) -> dict[str, torch.Tensor]:
        audio = processor.feature_extractor([clips.audio(r) for r in rows], sampling_rate=16_000, return_tensors="pt")
        text = processor.tokenizer([" " + clips.texts[row] for row in rows], padding=True, return_tensors="pt")
        labels = text.input_ids.masked_fill(text.attention_mask == 0, -100)[:, 1:]
        return {"input_features": audio.input_features, "labels": labels}

    class Clock(hf.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            stamps.append(time.perf_counter())

    class InOrder(hf.Seq2SeqTrainer):
        def _get_train_sampler(self, *_: object) -> torch.utils.data.Sampler:
            return torch.utils.data.SequentialSampler(order)

    arguments = hf.Seq2SeqTrainingArguments(
        job.run_dir,
        per_device_train_batch_size=job.global_batch_size,
        learning_rate=job.learning_rate,
        warmup_steps=job.schedule.warmup_fraction,
        max_steps=job.max_steps,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    InOrder(model, arguments, data_collator=collate, train_dataset=order, callbacks=[Clock()]).train()
    model.save_pretrained(Path(job.run_dir) / "model")
    processor.save_pretrained(Path(job.run_dir) / "model")
    return job.global_batch_size * (len(stamps) - WARM_UP) / (stamps[-1] - stamps[WARM_UP - 1])


def train(args: argparse.Namespace) -> None:
    corpus_splits(make_job(args, "full"))  # So that no contender pays for the scan.
    rows = []
    for contender in args.contenders:
        if (args.out / contender).exists():
            raise SystemExit(f"{args.out / contender} exists. Give a new folder.")
        found = isolated(with_trainer if contender == "trainer" else with_trainnb, make_job(args, contender))
        first = rows[0]["samples/s"] if rows else found.value
        rows.append(
            {
                "trained by": CONTENDERS[contender],
                "samples/s": found.value,
                "ratio": found.value / first,
                "peak MB": found.peak_mb,
            }
        )
    print(table(rows))


def in_pipeline(model: str | Path, waves: list[np.ndarray]) -> list[str]:
    from transformers import pipeline

    recognise = pipeline("automatic-speech-recognition", str(model), device="cpu")
    options = {"num_beams": 1, "language": "english", "task": "transcribe"}
    return [result["text"] for result in recognise(waves, batch_size=4, generate_kwargs=options)]


def score(args: argparse.Namespace) -> None:
    from transformers import WhisperTokenizer

    from trainnb.tasks.whisper.data.scores import whisper_scores

    splits = corpus_splits(make_job(args, "full"))
    clips = splits["test" if "test" in splits else "validation"]
    clips = clips.take(np.unique(np.linspace(0, len(clips) - 1, args.clips).round().astype(int)))
    waves = [clips.audio(row) for row in range(len(clips))]
    spellings = WhisperTokenizer.from_pretrained(args.model).english_spelling_normalizer
    runners = {"pipeline": in_pipeline, "load_model": lambda model, waves: trainnb.load_model(model)(waves)}
    ways = {"trainer": ["pipeline"], "full": ["load_model"], "shortened": ["load_model", "pipeline"]}
    entries = [("untuned", args.model, "pipeline")] * args.untuned
    entries += [(CONTENDERS[name], args.out / name / "model", way) for name in args.contenders for way in ways[name]]
    rows = []
    for name, model, way in entries:
        scores = whisper_scores(clips.texts, runners[way](model, waves), [True] * len(clips), spellings)
        rates = {"WER %": 100 * scores["wer"], "raw WER %": 100 * scores["raw_wer"]}
        rows.append({"trained by": name, "run by": way, **rates, "clips": len(clips), "words": scores["words"]})
    print(table(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a corpus of English speech")
    parser.add_argument("out", type=Path, help="a new folder for the models")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--updates", type=int, default=12, help="of 8 clips; the first two are not timed")
    parser.add_argument("--clips", type=int, default=60, help="how many to score, spread evenly over the split")
    parser.add_argument("--validation-fraction", type=float, default=0.1)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--untuned", action="store_true", help="also score the model as it came")
    parser.add_argument("--stage", choices=("train", "score"))
    args = parser.parse_args()
    if args.updates <= WARM_UP:
        parser.error(f"--updates must be above {WARM_UP}")
    print(machine())
    for stage in (train, score):
        if args.stage in (None, stage.__name__):
            stage(args)


if __name__ == "__main__":
    main()
