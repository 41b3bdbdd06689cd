"""Train a Llama on each kind of mesh: a worker's peak memory beside its forecast, and the speed beside torch's recipes.

    python benchmarks/mesh.py [--layers 24] [--width 1024] [--rows 4] [--tokens 128] [--only CASE...]

The weights are random and the text is the embedded sample's. Memory is a worker's peak resident size, less that of a
worker with a minute model. The peers are transformers' stock model under `fully_shard`, and under `parallelize_module`
with its own plan, on as many processes, with the same tokens in each update, fused AdamW and clipping.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from common import isolated, machine, rate, table, updates

import trainnb

WORKERS, UPDATES, WARM_UP = 2, 5, 2
CASES = {
    "alone": {"processes": 1},
    "fsdp": {"parallel.fsdp": True},
    "tensor": {"parallel.tensor": WORKERS},
    "pipeline": {"parallel.pipeline": WORKERS, "micro_batch_size": 1},
    "context": {"parallel.context": WORKERS, "parallel.fsdp": True},
}


def llama(layers: int, width: int) -> dict[str, Any]:
    heads = {"num_attention_heads": max(4, width // 64), "num_key_value_heads": max(2, width // 256)}
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width}
    return {"model_type": "llama", "vocab_size": 8 * width + 2048, "tie_word_embeddings": False, **sizes, **heads}


def with_trainnb(args: argparse.Namespace, architecture: dict[str, Any], changes: dict[str, Any]) -> dict[str, float]:
    fixed = {"max_steps": UPDATES, "eval_every": 0, "final_evaluation": False, "device": "cpu", "processes": WORKERS}
    sizes = {"architecture": architecture, "global_batch_size": args.rows, "task.max_length": args.tokens}
    with tempfile.TemporaryDirectory() as folder:
        job = trainnb.preset(
            "gpt-tiny", overrides=fixed | sizes | changes, run_dir=Path(folder, "run"), learning_rate=1e-4
        )
        check, run = trainnb.check(job), trainnb.train(job)
        return {
            "rate": rate(updates(run.path, warmup=WARM_UP), "tokens"),
            "peak": run.summary["timing"]["peak_host_bytes"],
            "forecast": check.memory.need.host.total,
            "parameters": check.plan.parameters,
        }


def _stock_worker(rank: int, args: argparse.Namespace, kind: str, folder: str) -> None:
    import torch
    import transformers as hf
    from torch.distributed import fsdp, init_process_group
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // WORKERS))
    init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORKERS)
    hf.set_seed(0)
    mesh = init_device_mesh("cpu", (WORKERS,))
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**llama(args.layers, args.width)))
    if kind == "fsdp":
        for module in (*model.model.layers, model):
            fsdp.fully_shard(module, mesh=mesh)
    else:
        styles = {"colwise": parallel.ColwiseParallel, "rowwise": parallel.RowwiseParallel}
        plan = {name: styles[style]() for name, style in model.config.base_model_tp_plan.items() if style in styles}
        parallel.parallelize_module(model.model, mesh, plan)
    groups: dict[type, list[Any]] = {}  # Neither AdamW nor clipping takes a mix of split and whole tensors.
    for weight in model.parameters():
        groups.setdefault(type(weight), []).append(weight)
    optimizer, ends = torch.optim.AdamW([{"params": group} for group in groups.values()], 1e-4, fused=True), []
    for _ in range(UPDATES):
        ids = torch.randint(2048, (args.rows // WORKERS if kind == "fsdp" else args.rows, args.tokens))
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        for group in groups.values():
            torch.nn.utils.clip_grad_norm_(group, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    if rank == 0:
        Path(folder, "rate").write_text(
            str(args.rows * args.tokens * (UPDATES - WARM_UP) / (ends[-1] - ends[WARM_UP - 1]))
        )


def with_torch(args: argparse.Namespace, kind: str) -> float:
    import torch

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_stock_worker, (args, kind, folder), nprocs=WORKERS)
        return float(Path(folder, "rate").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"--layers": 24, "--width": 1024, "--rows": 4, "--tokens": 128}.items():
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    args, rows = parser.parse_args(), []
    least = with_trainnb(args, llama(2, 16), {})["peak"]
    for name in args.only:
        ours = with_trainnb(args, llama(args.layers, args.width), CASES[name])
        theirs = isolated(with_torch, args, name).value if name in ("fsdp", "tensor") else None
        row = {"Layout": name, "Peak MiB": (ours["peak"] - least) / 2**20, "Forecast": ours["forecast"] / 2**20}
        row |= {"Error": f"{row['Forecast'] / row['Peak MiB'] - 1:+.0%}", "Tokens/s": ours["rate"]}
        rows.append(row | {"torch's recipe": theirs or "", "Ratio": ours["rate"] / theirs if theirs else ""})
        print(rows[-1], flush=True)
    print(f"{machine()}; {ours['parameters'] / 1e6:.0f}M parameters", table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
