from typing import Literal

from trainnb.config.fields import setting
from trainnb.config.sections import TaskSettings


class Settings(TaskSettings):
    """Fitting a line."""

    recipe = "fit_line"
    scores = {"loss": "min"}

    kind: Literal["line"] = setting("line", "The task.")
    slope: float = setting(3.0, "Of the line that the points lie on.")
