"""Prove and measure trainnb on one GPU, in under 8 minutes.

    python benchmarks/accelerator.py --json FILE [--only CASE...] [--small]

For each task it compares loss and gradients with the stock model's, kills and resumes a run, and times trainnb beside
transformers' Trainer, with and without `compile`. Weights, data and tokenizers are made up, so it needs no network,
and trainnb need not be installed. FILE is rewritten after every stage. The exit code is 1 if a case failed or ran out
of time.

It needs a GPU with bf16 and about 24 GB, 12 GB in the temporary folder, and trainnb's requirements with soundfile and
soxr. --small takes tiny models and runs on a CPU; its speeds mean nothing. A case fails at a stage if:

    gradients   an error against the stock model, in fp32 or bf16, is over its limit; FILE has both
    trainnb     a loss that the resume repeats changes at all on a CPU, or by over 0.2% on a GPU. That margin for
                rounding could hide a lost optimizer state
    trainer     the Trainer raises an error
    compiled    the second epoch's mean loss is 5% off the plain run's
"""

import argparse
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

from accelerator_suite.cases import CASES
from accelerator_suite.report import summary
from accelerator_suite.runner import run_cases
from common import isolated, machine

CHECKOUT = str(Path(__file__).resolve().parents[1])


def gpu_name() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def set_environment(scratch: Path) -> None:
    """This checkout's trainnb, offline, and on the first GPU alone: the Trainer would spread over all of them."""
    sys.path.insert(1, CHECKOUT)
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [CHECKOUT, os.environ.get("PYTHONPATH")])),
        CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
        TRAINNB_CACHE=str(scratch / "cache"),
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, required=True, metavar="FILE", help="where to write the results")
    parser.add_argument("--only", nargs="+", action="extend", choices=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--small", action="store_true", help="tiny models on the CPU, to try the benchmark itself")
    parser.add_argument("--minutes", type=float, default=7.5, help="the time that the cases share (default: 7.5)")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    with tempfile.TemporaryDirectory() as scratch:
        set_environment(Path(scratch))
        device = "cpu" if args.small else isolated(gpu_name).value
        if device is None:
            parser.error("torch sees no GPU here. --small runs on a CPU.")
        header = {"device": device, "machine": machine(), "python": platform.python_version(), "small": args.small}
        cases = {name: CASES[name] for name in args.only or CASES}
        results = run_cases(cases, args.json, header, Path(scratch), small=args.small, deadline=deadline)
    print(f"{device}; {header['machine']}", summary(results), sep="\n\n")
    return int(any(result["state"] != "passed" for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
