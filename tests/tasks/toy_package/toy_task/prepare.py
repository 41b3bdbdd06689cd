from trainnb.data.summary import DataSummary

ROWS = {"train": 45, "validation": 7}


def inspect(job):
    return DataSummary(rows=ROWS, fingerprints={split: f"{rows} points" for split, rows in ROWS.items()})


def prepare(job):
    """The points are computed as they are needed, so there is nothing to cache."""


def preview(job):
    return ROWS
