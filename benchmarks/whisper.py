"""Fine-tune Whisper with transformers' Seq2SeqTrainer and with trainnb, in the full window and shortened.

    python benchmarks/whisper.py speed DATA [--updates 50] [--batch-size 8]
    python benchmarks/whisper.py errors DATA [--updates 50] [--clips 60]

All get the same clips in the same order, with the same optimizer and schedule, and each computes its features as it
goes. `speed` times them in turn. `errors` trains each once, and scores it on the test split, or else on the validation
split; it needs no quiet machine.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import in_turn, isolated, machine, side_by_side, table, with_trainnb
from matmuls import share_of_matmuls

import trainnb

CONTENDERS = {"full": "trainnb", "trainer": "Seq2SeqTrainer", "shortened": "trainnb, shortened"}


def make_job(args: argparse.Namespace, contender: str) -> trainnb.Job:
    return trainnb.preset(
        "whisper-tiny",
        data=str(args.data),
        model=args.model,
        run_dir=str(args.out / contender),
        max_steps=args.updates,
        global_batch_size=args.batch_size,
        eval_every=0,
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

        on_train_begin = on_step_end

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
    return len(order) / (stamps[-1] - stamps[0])


def speed(args: argparse.Namespace) -> None:
    corpus_splits(make_job(args, "full"))  # So that no contender pays for the scan.
    sides = {
        CONTENDERS[name]: partial(with_trainer if name == "trainer" else with_trainnb, make_job(args, name))
        for name in args.contenders
    }
    results, first = in_turn(sides, args.rounds), args.contenders[0]
    print(table(side_by_side(results, share_of_matmuls(make_job(args, first), results[CONTENDERS[first]], "samples"))))


def in_pipeline(model: str | Path, waves: list[np.ndarray]) -> list[str]:
    from transformers import pipeline

    recognise = pipeline("automatic-speech-recognition", str(model), device="cpu")
    options = {"num_beams": 1, "language": "english", "task": "transcribe"}
    return [result["text"] for result in recognise(waves, batch_size=4, generate_kwargs=options)]


def errors(args: argparse.Namespace) -> None:
    from transformers import WhisperTokenizer

    from trainnb.tasks.whisper.data.scores import whisper_scores

    for name in args.contenders:
        isolated(with_trainer if name == "trainer" else trainnb.train, make_job(args, name))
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
    parser.add_argument("what", choices=["speed", "errors"])
    parser.add_argument("data", type=Path, help="a corpus of English speech")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--updates", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clips", type=int, default=60, help="how many to score, spread evenly over the split")
    parser.add_argument("--validation-fraction", type=float, default=0.1)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="trainnb first")
    parser.add_argument("--untuned", action="store_true", help="also score the model as it came")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        args.out = Path(folder)
        {"speed": speed, "errors": errors}[args.what](args)


if __name__ == "__main__":
    main()
