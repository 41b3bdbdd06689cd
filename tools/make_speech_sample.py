"""Synthesise the embedded speech sample with espeak-ng: python tools/make_speech_sample.py FOLDER"""

import csv
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile

from trainnb.data.audio.decode import SAMPLE_RATE, read_audio

DIGITS = "zero one two three four five six seven eight nine".split()
VOICES = ("en-us", "en-us+f3")
SPLITS = {"train": 160, "validation": 20, "test": 20}


def speak(text: str, chance: random.Random) -> np.ndarray:
    voice = ["-v", chance.choice(VOICES), "-s", str(chance.randint(160, 200)), "-p", str(chance.randint(35, 65))]
    wave = read_audio(
        subprocess.run(["espeak-ng", *voice, "-z", "--stdout", text], capture_output=True, check=True).stdout
    )
    return np.pad(np.trim_zeros(wave), SAMPLE_RATE // 20)


def main(folder: Path) -> None:
    chance, rows = random.Random(0), [["path", "text", "split"]]
    (folder / "clips").mkdir(parents=True, exist_ok=True)
    for split, size in SPLITS.items():
        for number in range(size):
            path, text = f"clips/{split}-{number:03d}.mp3", " ".join(chance.choices(DIGITS, k=chance.randint(1, 3)))
            soundfile.write(
                folder / path, speak(text, chance), SAMPLE_RATE, compression_level=0.9, bitrate_mode="CONSTANT"
            )
            rows.append([path, text, split])
    with open(folder / "manifest.csv", "w", newline="", encoding="utf-8") as manifest:
        csv.writer(manifest, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
