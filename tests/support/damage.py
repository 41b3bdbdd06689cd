"""Damage to stored files, at places that a seeded generator picks."""

import os
from pathlib import Path


def truncate(path, rng):
    os.truncate(path, rng.randrange(path.stat().st_size))


def flip(path, rng):
    content = bytearray(path.read_bytes())
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    path.write_bytes(content)


def delete(path, rng):
    path.unlink()


WAYS = (truncate, flip, delete)


def files_in(*places):
    """The files among and under `places` that have something to lose."""
    paths = [path for place in map(Path, places) for path in (place, *sorted(place.rglob("*")))]
    return [path for path in paths if path.is_file() and path.stat().st_size]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in files_in(folder)}


def results(run):
    """The bytes of a run's model and predictions."""
    return contents(Path(run, "model")) | {path.name: path.read_bytes() for path in Path(run).glob("predictions*")}
