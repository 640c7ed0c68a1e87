"""golf audit on a whole record: what submission.json claims must follow from the results beside it."""

import json
import shutil
from pathlib import Path

import pytest
from test_kit_runs import WHO
from test_kit_runs import copy_run as copy_run
from test_paired import BASE, IDEA
from test_paired import arm as arm
from watched import golf as golf

from golf.proving import audit


@pytest.fixture
def probed(monkeypatch):
    """These seeds are edited copies of one run, which the probes would rightly fail."""
    folders = []
    monkeypatch.setattr(audit, "audit_run", lambda args: folders.append(args.run.name) or True)
    return folders


@pytest.fixture
def record(golf, arm, probed):
    arm("idea", IDEA)
    seeds = ["idea/3", "idea/1", "idea/2"]  # not in the order of their folders
    golf("record", *seeds, *WHO, "--weights", "--baseline", arm("base", BASE), "--out", "out")
    return Path("out")


def edit(path, keys, value):
    content = inner = json.loads(path.read_text())
    *outer, last = keys.split(".")
    for key in outer:
        inner = inner[key]
    inner[last] = value
    path.write_text(json.dumps(content))


def test_one_command_checks_the_figures_the_gain_and_each_model(golf, record, probed):
    (record / "seed2" / "model.golf").unlink()
    said = golf("audit", record)
    assert "gain of +0.00520 BPB" in said and "seed2 has no model.golf" in said
    assert said.endswith("The record passed. Seeds probed: 2 of 3.\n") and probed == ["seed1", "seed3"]


@pytest.mark.parametrize(
    ("file", "keys", "value", "cause"),
    [
        ("submission.json", "val_bpb", 1.0, "another val_bpb"),
        ("submission.json", "seed_results.2.eval_seconds", 1.0, "another seed_results"),
        ("submission.json", "seeds", [1, 2], "the record holds [1, 2, 3]"),
        ("submission.json", "baseline.p_value", 1e-9, "another p_value"),
        ("submission.json", "baseline.rule_met", False, "another rule_met"),
        ("seed2/result.json", "val_bpb", 1.0, "does not follow from the nats"),
        ("baseline/seed2/result.json", "val_bpb", 2.0, "does not follow from the nats"),
    ],
)
def test_an_edited_figure_fails(golf, record, file, keys, value, cause):
    edit(record / file, keys, value)
    said = golf("audit", record, status=1)
    assert cause in said and "The record FAILED" in said


@pytest.mark.parametrize("folder", ["seed1", "baseline/seed1", "baseline"])
def test_a_missing_run_fails(golf, record, folder):
    shutil.rmtree(record / folder)
    assert "The record FAILED" in golf("audit", record, status=1)


def test_a_seed_that_fails_its_probes_fails_the_record(golf, record, monkeypatch):
    monkeypatch.setattr(audit, "audit_run", lambda args: args.run.name != "seed2")
    assert "The record FAILED" in golf("audit", record, status=1)


def test_a_gain_over_published_figures_is_not_called_checked(golf, arm, probed):
    golf("record", arm("idea", IDEA), *WHO, "--weights", "--baseline", "1.08,1.081,1.082", "--out", "out")
    said = golf("audit", "out")
    assert "runs are not in the record" in said and "the gain of" not in said


def test_a_record_without_models_is_refused(golf, arm):
    golf("record", arm("idea", IDEA), *WHO, "--out", "out")
    assert "--weights" in golf("audit", "out", status=2)
