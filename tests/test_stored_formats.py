"""Files of each released format keep opening and scoring the same. Never regenerate them; add a folder."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from proof_support import golf
from support import ROOT, Run, planned_run, run_here

from golf import runs
from golf.preparing.dataset import read_values
from golf.proving.coded import Coded

STORED = ROOT / "tests" / "format1"
RELEASE_0_3 = ROOT / "tests" / "format3"  # a run on the data of format1
RELEASE_0_4 = ROOT / "tests" / "format4"  # likewise, with a checkpoint of format 2
# The stored proofs were coded with these, which keep the libraries to instructions that every x86-64 processor has.
PLAIN_ARITHMETIC = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "NUMBA_CPU_NAME": "generic"}


@pytest.mark.parametrize(
    ("variable", "name", "tolerance"),
    [("EVAL_ARTIFACT", "model.golf", 1e-4), ("EXPORT_CHECKPOINT", "checkpoint.pt", 0.01)],  # GPTQ may round otherwise
)
@pytest.mark.parametrize("folder", [STORED, RELEASE_0_4], ids=["format 1", "0.4.0"])
def test_a_stored_model_scores_as_it_did(tmp_path, folder, variable, name, tolerance):
    then, now = Run(folder).result, run_here(tmp_path, PRESET="", DATA_PATH=STORED, **{variable: folder / name}).result
    assert not now["settings"]["MLP_GATE_ENABLED"]
    assert now["scored_bytes"] == then["scored_bytes"] and now["data_sha256"] == then["data_sha256"]
    for scorer, figures in then["scorers"].items():
        assert now["scorers"][scorer]["bpb"] == pytest.approx(figures["bpb"], abs=tolerance)


def test_a_format_1_data_set_passes_the_checks_for_training(tmp_path):
    assert planned_run(tmp_path, DATA_PATH=STORED).training_data.leaked_documents == 0


def test_a_result_and_an_audit_of_release_0_2_open_and_say_what_they_lack():
    run = runs.Run.open(ROOT / "tests" / "format2")
    assert run.audit()["passed"] and not run.contradictions()
    assert "The result does not name its training data." in run.caveats()


@pytest.mark.parametrize(("folder", "model"), [("format2", STORED), ("format3", RELEASE_0_3)], ids=["0.2.0", "0.3.0"])
def test_a_stored_proof_decodes(tmp_path, folder, model):
    """Each was coded by its own release, with TTT, a phase and the mixer."""
    proof = ROOT / "tests" / folder / "proof.bin"
    coded_with = Coded.from_bytes(proof.read_bytes(), "").arithmetic["torch"]
    files = ["--model", model / "model.golf", "--tokenizer", STORED / "tokenizer.model", "--out", tmp_path / "tokens"]
    environ = os.environ | PLAIN_ARITHMETIC | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "golf", "decode", proof, *files]
    done = subprocess.run(command, env=environ, cwd=ROOT, capture_output=True, text=True, check=False)
    if "not the encoder's" in done.stderr and (torch.__version__, platform.machine()) != (coded_with, "x86_64"):
        pytest.skip(f"this machine rounds otherwise than torch {coded_with} on x86-64")
    assert done.returncode == 0, done.stderr
    assert np.array_equal(np.fromfile(tmp_path / "tokens", "<u2"), read_values(STORED, "val")[:401])


def test_a_run_of_release_0_3_is_read_by_the_installed_script_which_does_not_vouch_for_it(tmp_path, capsys):
    data = ["--data", STORED]
    for command in ("prove", "audit"):
        assert "EVAL_ARTIFACT=" in golf(capsys, command, RELEASE_0_3, *data, status=2)
    assert golf(capsys, "sample", RELEASE_0_3, *data, "--prompt", "The", "--tokens", 5).startswith("The")
    assert "Another release" in golf(capsys, "inspect", RELEASE_0_3, *data, "--out", tmp_path / "page.html")
    then = Run(RELEASE_0_3).result
    again = run_here(tmp_path / "run", PRESET="", DATA_PATH=STORED, EVAL_ARTIFACT=RELEASE_0_3 / "model.golf")
    assert again.result["val_bpb"] == pytest.approx(then["val_bpb"], abs=1e-3)
