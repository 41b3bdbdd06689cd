"""What the audit does for every task: learning rates, findings in a preview, and the fields that choose rows."""

import pytest

import trainnb
from trainnb.checks.report import check_job
from trainnb.config.registry import preset_files
from trainnb.tasks.custom.base import CustomTask


class Squares(CustomTask):
    name, version = "squares", 1
    model = collate = loss = None

    def data(self):
        return {"train": [(x, x * x) for x in range(100)]}


def of_field(job, field):
    return [finding for finding in check_job(job, read_data=False).findings if finding.field == field]


@pytest.mark.parametrize("name", sorted(preset_files()))
def test_rates_and_stratifying(name):
    job = trainnb.preset(name)
    assert of_field(job, "learning_rate") == []
    for rate in (5e5, 0):
        assert {item.level for item in of_field(trainnb.change(job, learning_rate=rate), "learning_rate")} == {
            "warning"
        }
    assert bool(of_field(trainnb.change(job, learning_rate=0.01), "learning_rate")) == bool(job.model)
    refusals = of_field(trainnb.change(job, {"splits.stratify": True}), "splits.stratify")
    assert [finding.level for finding in refusals] == ["error"] * (job.task.kind != "classify")


def test_the_rate_of_bert_tiny_with_pretrained_weights(tiny_bert):
    job = trainnb.preset("bert-tiny", model=tiny_bert)
    assert "learning_rate=0.01" in of_field(job, "learning_rate")[0].message
    assert of_field(trainnb.change(job, {"task.new_weights": True}), "learning_rate") == []
    assert of_field(trainnb.change(job, max_steps=0), "learning_rate") == []


@pytest.mark.parametrize("field", ["schedule.start_rate", "schedule.end_rate"])
def test_a_schedule_that_passes_its_peak(field):
    job = trainnb.preset("bert-tiny", learning_rate=1e-3)

    def warnings(rate):
        return [one.message for one in of_field(trainnb.change(job, {field: rate}), field) if one.level == "warning"]

    assert warnings(1e-3) == []
    assert warnings(2e-3) == [f"{field}=0.002 is above the peak, learning_rate=0.001. Lower it."]


def test_previews_show_findings_and_stay_what_they_were():
    custom = trainnb.preview(Squares.attach(trainnb.preset("custom", learning_rate=5e5)))
    assert "Did you mean 5e-5?" in repr(custom) and custom == {"train": 90, "validation": 10} == dict(custom)
    speech = trainnb.preview(trainnb.preset("ebranchformer-tiny", learning_rate=0))._repr_html_()
    assert "<audio" in speech and "learning_rate=0 " in speech


def test_a_seeded_subset_of_clips_and_of_a_custom_task():
    for job in (trainnb.preset("ebranchformer-tiny"), Squares.attach(trainnb.preset("custom"))):
        first = trainnb.change(job, max_train_examples=9)
        checks = [trainnb.check(one) for one in (first, trainnb.change(first, {"splits.subset": "random"}))]
        assert [check.data[0].rows["train"] for check in checks] == [9, 9]
        assert checks[0].fingerprints["train"] != checks[1].fingerprints["train"]
