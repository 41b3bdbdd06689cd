"""Training jobs as notebooks. The names in `__all__` are public; everything else is internal."""

__version__ = "0.2.0"

from importlib import import_module
from typing import Any

# Each name is imported at its first use, so that `import trainnb` costs nothing in a kernel, a command or a worker.
_HOMES = {
    "Job": "config.job",
    "preset": "config.presets",
    "from_parameters": "config.presets",
    "change": "config.changes",
    "load_job": "config.files",
    "save_job": "config.files",
    "check": "api.jobs",
    "preview": "api.jobs",
    "prepare": "api.jobs",
    "train": "api.training",
    "replay": "api.replay",
    "find_learning_rate": "api.range_test",
    "submit": "api.submission",
    "batch_script": "api.submission",
    "sweep": "api.sweeps",
    "search": "api.search.driver",
    "Run": "api.run",
    "load_model": "api.loading",
    "predict": "api.predicting",
    "throughput": "analysis.throughput",
    "import_script": "importer.script",
    "CustomTask": "tasks.custom.base",
    "Hooks": "hooks.base",
    "edit": "widgets.editor.editor",
    "runs": "widgets.runs",
    "TrainnbError": "common.errors",
    "RunFailed": "common.errors",
    "RunStopped": "common.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainnb' has no attribute {name!r}")
    return getattr(import_module(f"trainnb.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
