"""Files of each released format keep opening and scoring the same. Never regenerate them; add a folder."""

import pytest
from support import ROOT, Run, planned_run, run_here

from golf import runs

STORED = ROOT / "tests" / "format1"


@pytest.mark.parametrize(
    ("variable", "name", "tolerance"),
    [("EVAL_ARTIFACT", "model.golf", 1e-4), ("EXPORT_CHECKPOINT", "checkpoint.pt", 0.01)],  # GPTQ may round otherwise
)
def test_format_1_scores_as_it_did(tmp_path, variable, name, tolerance):
    then, now = Run(STORED).result, run_here(tmp_path, PRESET="", DATA_PATH=STORED, **{variable: STORED / name}).result
    assert now["scored_bytes"] == then["scored_bytes"] and now["data_sha256"] == then["data_sha256"]
    for scorer, figures in then["scorers"].items():
        assert now["scorers"][scorer]["bpb"] == pytest.approx(figures["bpb"], abs=tolerance)


def test_a_format_1_data_set_passes_the_checks_for_training(tmp_path):
    assert planned_run(tmp_path, DATA_PATH=STORED).training_data.leaked_documents == 0


def test_a_result_and_an_audit_of_release_0_2_open_and_say_what_they_lack():
    run = runs.Run.open(ROOT / "tests" / "format2")
    assert run.audit()["passed"] and not run.contradictions()
    assert "The result does not name its training data." in run.caveats()
