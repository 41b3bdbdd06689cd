"""Time `trainnb throughput` on a large Megatron log, beside a grep and awk pipeline on the same file.

python benchmarks/read_log.py SCRATCH_FOLDER [--megabytes 1000]
"""

import argparse
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ITERATION = (
    " [2026-01-15 10:00:00] iteration {step:8d}/ 9000000 | consumed samples: {samples:12d} | "
    "elapsed time per iteration (ms): {milliseconds:.1f} | learning rate: 5.000000E-06 | global batch size:    64 | "
    "lm loss: {loss:.6E} | loss scale: 1.0 | grad norm: 3.214 | number of skipped iterations:   0 | "
    "number of nan iterations:   0 |\n"
)
OTHER_LINES = """\
[Rank 7] memory (MB) | allocated: 21633.08 | max allocated: 24432.00 | reserved: 29316.0 | max reserved: 29316.0
time (ms) | forward-compute: 247.63 | backward-compute: 393.41 | optimizer: 135.84 | batch-generator: 3.09
node03:4127:4310 [2] NCCL INFO Channel 01/0 : 2[2] -> 3[3] via P2P/CUMEM
[2026-01-15 10:00:00,120] [INFO] [loader.py:88:next_shard] opened shard 00412 of 04096
UserWarning: a parameter of the model has no gradient in this step
 > waiting for the other ranks ...
node03:4127:4310 [2] NCCL INFO Connected all rings
[2026-01-15 10:00:00,410] [INFO] [monitor.py:31:poll] power 612 W, temperature 64 C
done.
"""
AWK = (
    "grep 'elapsed time per iteration' {} | awk -F ':' '{{print $5}}' | awk -F '|' '{{print $1}}' "
    "| awk '{{sum += $1}} END {{printf \"%.9f\", sum / NR / 1000}}'"
)


def write_log(path: Path, megabytes: int) -> int:
    """Write one iteration line in ten, and return their number."""
    generator, step, size = random.Random(0), 0, 0
    with path.open("w") as file:
        while size < megabytes * 10**6:
            step += 1
            values = {"milliseconds": generator.gauss(685, 5), "loss": generator.uniform(1, 2)}
            size += file.write(ITERATION.format(step=step, samples=64 * step, **values) + OTHER_LINES)
    return step


def timed(command: list[str]) -> tuple[str, float, float, float]:
    """A command's output, its wall and CPU seconds, and its peak memory in MB."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return output, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 10**6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--megabytes", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        path = Path(folder, "train.log")
        steps = write_log(path, arguments.megabytes)
        megabytes = path.stat().st_size / 10**6
        trainnb = str(Path(sys.executable).with_name("trainnb"))
        report, seconds, busy, memory = timed([trainnb, "throughput", str(path), "--steps", f"1:{steps}", "--json"])
        mean, awk_seconds, *_ = timed(["sh", "-c", AWK.format(shlex.quote(str(path)))])
    figures = json.loads(report)
    if figures["steps"] != steps or abs(figures["step_seconds"] - float(mean)) > 1e-8:
        sys.exit(f"trainnb found {figures['steps']} steps of {figures['step_seconds']} s; awk {steps} of {mean} s")
    print(f"{megabytes:.0f} MB, {steps:,} iteration lines")
    print(f"trainnb throughput: {megabytes / seconds:.0f} MB/s, peak memory {memory:.0f} MB, start-up included")
    print(f"it had a processor for {busy / seconds:.0%} of that time")
    print(f"grep and awk, the mean step time only: {megabytes / awk_seconds:.0f} MB/s")
    print(f"time ratio, trainnb to awk: {seconds / awk_seconds:.1f}")


if __name__ == "__main__":
    main()
