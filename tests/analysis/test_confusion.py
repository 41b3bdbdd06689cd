"""The confusion matrix draws any class names, and any number of classes."""

import warnings

import numpy as np
import pytest
from matplotlib import font_manager

from trainnb.analysis.figures.confusion import MAX_CLASSES, font_for, plot_confusion

CHINESE = {"labels": ["103", "104"], "names": ["体育", "财经"], "matrix": [[8, 2], [0, 30]]}


@pytest.fixture(autouse=True)
def search_fonts_afresh():
    font_for.cache_clear()
    yield
    font_for.cache_clear()


def ticks(figure):
    return [tick.get_text() for tick in figure.axes[0].get_yticklabels()]


def test_chinese_names_are_drawn_without_missing_glyphs():
    if not any("CJK" in path for path in font_manager.findSystemFonts()):
        pytest.skip("no CJK font is installed")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        figure = plot_confusion(CHINESE)
        figure._repr_png_()
    assert ticks(figure) == CHINESE["names"]


def test_without_a_font_there_are_ids_and_one_warning(monkeypatch):
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    with pytest.warns(UserWarning) as caught:
        figures = [plot_confusion(CHINESE) for _ in range(2)]
        figures[0]._repr_png_()
    assert (ticks(figures[1]), len(caught)) == (CHINESE["labels"], 1)


def test_of_many_classes_the_confused_ones_are_shown():
    matrix, names = 5 * np.eye(100, dtype=int), [f"c{index}" for index in range(100)]
    matrix[98, 99] = 3
    shown = ticks(plot_confusion({"labels": names, "names": names, "matrix": matrix.tolist()}))
    assert len(shown) == MAX_CLASSES and shown[-2:] == ["c98", "c99"]
