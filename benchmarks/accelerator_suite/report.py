"""The results as a table, and what failed."""

from collections.abc import Mapping
from typing import Any

from common import table

from .runner import Figures

COLUMNS = {
    "Gradient error, fp32": ("gradients.fp32.gradient", "{:.0e}".format),
    "bf16": ("gradients.bf16.gradient", "{:.0e}".format),
    "Loss change on resume": ("trainnb.repeated_loss_change", "{:.0e}".format),
    "Samples/s": ("trainnb.samples_per_second", float),
    "Trainer's": ("trainer.samples_per_second", float),
    "Ratio": ("trainer.trainnb_ratio", float),
    "Compiled": ("compiled.samples_per_second", float),
    "Its ratio": ("compiled.trainnb_ratio", float),
    "Utilisation": ("trainnb.utilisation", "{:.0%}".format),
    "Peak GiB": ("trainnb.peak_bytes", lambda size: size / 2**30),
    "Trainer's GiB": ("trainer.peak_bytes", lambda size: size / 2**30),
    "Forecast's error": ("trainnb.forecast_error", "{:+.0%}".format),
}
"""Each column's path among a case's stages, and how it is shown."""


def _row(name: str, result: Figures) -> dict[str, Any]:
    row = {"Case": name, "State": result["state"]}
    for title, (path, show) in COLUMNS.items():
        value = result["stages"]
        for key in path.split("."):
            value = (value or {}).get(key)
        row[title] = "" if value is None else show(value)
    return row


def summary(results: Mapping[str, Figures]) -> str:
    failures = [
        f"{name} failed at {stage}: {figures.get('error', 'the comparison did not hold').strip().splitlines()[-1]}"
        for name, result in results.items()
        for stage, figures in result["stages"].items()
        if not figures.get("passed", True)
    ]
    return "\n\n".join([table([_row(name, result) for name, result in results.items()]), *failures])
