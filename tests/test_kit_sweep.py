"""golf sweep: real launches, and what it refuses before any."""

import os
import shutil
import signal

import pytest
from support import Run

import train_gpt as tg
from golf import cli, sweep


@pytest.fixture(autouse=True)
def clean_shell(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in tg.DECLARED:
        monkeypatch.delenv(name, raising=False)
    for name, text in {"PRESET": "smoke", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}.items():
        monkeypatch.setenv(name, text)


@pytest.fixture
def launched(monkeypatch, smoke_run):
    """The variables of each launch, which finishes at once."""
    calls = []

    def launch(arguments, variables, processes):
        calls.append(variables)
        shutil.copytree(smoke_run.folder, variables["ARTIFACT_DIR"])
        return 0, None

    monkeypatch.setattr(sweep, "launch", launch)
    return calls


def test_a_sweep_survives_a_failed_run_and_launches_only_that_again(data, tmp_path, capfd, request):
    quick = ["ITERATIONS=2", "NUM_LAYERS=2", "NUM_LOOPS=0", "TTT_ENABLED=0", "NGRAM_TILT_ENABLED=0"]
    command = ["sweep", "--seeds", "7", f"DATA_PATH=missing,{data}", "--nproc", "1", *quick]
    assert cli.main(command) == 1
    (done,) = (Run(path.parent) for path in tmp_path.glob("runs/sweep/*/seed7/result.json"))
    assert done.result["settings"]["SEED"] == 7 and done.result["steps"] == 2
    said = capfd.readouterr().out
    assert f"1/1   {done.result['val_bpb']:.5f}" in said and "seed 7 unfinished" in said

    launched = request.getfixturevalue("launched")
    assert cli.main(command) == 0
    assert [variables["DATA_PATH"] for variables in launched] == ["missing"]


def test_a_signal_reaches_the_run_and_ends_the_sweep(tmp_path, monkeypatch, capfd):
    script = tmp_path / "stops_the_sweep.py"
    script.write_text(
        "import os, pathlib, signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(pathlib.Path('stopped' + os.environ['SEED']).touch()))\n"
        f"os.kill({os.getpid()}, signal.SIGTERM)\n"
        "time.sleep(60)\n"
    )
    monkeypatch.setattr(tg, "__file__", str(script))
    assert cli.main(["sweep", "--seeds", "1,2", "--nproc", "1"]) == 128 + signal.SIGTERM
    assert [path.name for path in tmp_path.glob("stopped*")] == ["stopped1"]
    assert "2 of 2 runs are unfinished" in capfd.readouterr().out


def test_runs_are_reused_exactly_when_their_settings_are_the_same(launched, monkeypatch, capsys):
    assert cli.main(["sweep", "--seeds", "1,2", "MIN_LR=0.2"]) == 0
    assert cli.main(["sweep", "--seeds", "1,2", "MIN_LR=0.20,0.3"]) == 0
    assert [(call["MIN_LR"], call["SEED"]) for call in launched[2:]] == [("0.3", "1"), ("0.3", "2")]
    assert " +- 0.00000" in capsys.readouterr().out
    monkeypatch.setenv("BETA1", "0.8")
    assert cli.main(["sweep", "--seeds", "1", "MIN_LR=0.2", r"PRESET=demo\,smoke"]) == 0
    assert len(launched) == 5 and launched[-1]["PRESET"] == "demo,smoke"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["MATRIX_RL=1,2"], "Did you mean MATRIX_LR"),
        (["COLOUR=1,2"], "COLOUR is not a setting"),
        (["MIN_LR=0.1,high"], "MIN_LR=high is not valid"),
        (["NUM_HEADS=4,3"], "Settings disagree"),
        (["MIN_LR=0.1,"], "lacks a value"),
        (["MIN_LR=0.1,0.10"], "the same run"),
        (["SEED=1,2"], "--seeds"),
        (["--seeds", "1,1"], "twice"),
    ],
)
def test_a_mistake_anywhere_in_the_grid_stops_the_sweep_before_it_starts(launched, capsys, words, message):
    assert cli.main(["sweep", *words]) == 2
    assert message in capsys.readouterr().err and not launched
