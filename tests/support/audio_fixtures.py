"""Recordings in the formats that people have, and manifests of them."""

import csv
import io

import av
import numpy as np
import soundfile

FORMS = {
    "mp3": ("mp3", "libmp3lame", {}),
    "bare.mp3": ("mp3", "libmp3lame", {"write_xing": "0", "id3v2_version": "0"}),
    "m4a": ("ipod", "aac", {}),
    "opus": ("ogg", "libopus", {}),
    "webm": ("webm", "libopus", {}),
}


def melody(pitches, seconds=1.0, rate=16_000):
    """Each pitch for `seconds`, over a little noise."""
    time = np.arange(round(seconds * rate)) / rate
    wave = np.concatenate([np.sin(2 * np.pi * hertz * time) / 2 for hertz in pitches])
    return (wave + np.random.default_rng(pitches).normal(0, 0.01, len(wave))).astype(np.float32)


def pitch(wave):
    """Of a 16 kHz wave, to the nearest 50 Hz."""
    return 50 * round(np.abs(np.fft.rfft(wave)).argmax() * 16_000 / len(wave) / 50)


def encode(form, wave, rate=16_000):
    """The bytes of a file whose name would end in `form`."""
    file = io.BytesIO()
    if form not in FORMS:
        soundfile.write(file, wave, rate, format=form.upper())
        return file.getvalue()
    format, codec, options = FORMS[form]
    with av.open(file, "w", format, options) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(wave[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def write_rows(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path
