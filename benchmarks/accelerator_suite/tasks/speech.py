"""Clips of noise with made-up transcripts, for the two tasks that listen."""

from pathlib import Path
from string import ascii_lowercase

import numpy as np
import soundfile

from ..workload import HELD_OUT, write_splits

RATE = 16_000


def write_clips(folder: Path, count: int, seconds: tuple[float, float], words_a_second: float) -> list[dict[str, str]]:
    """Write the clips and their manifests, and give the `count` training rows."""
    folder.mkdir()
    random, rows = np.random.default_rng(0), []
    words = ["".join(random.choice(list(ascii_lowercase), size)) for size in random.integers(2, 8, 5000)]
    for number, length in enumerate(random.uniform(*seconds, count + HELD_OUT)):
        soundfile.write(folder / f"{number}.wav", random.integers(-3000, 3000, int(length * RATE), np.int16), RATE)
        chosen = random.integers(len(words), size=max(1, round(length * words_a_second)))
        rows.append({"audio": f"{number}.wav", "text": " ".join(words[index] for index in chosen)})
    write_splits(folder, rows)
    return rows[:count]
