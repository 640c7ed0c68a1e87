"""golf sweep --ladder: which runs it makes, and the gains that it reports."""

import os
import re

import numpy as np
import pytest
from proof_support import golf
from scipy import stats
from support import CPU, prepare, story_documents, write_jsonl

import train_gpt as tg
from golf.running import ladder, sweep
from golf.runs import find_runs


@pytest.fixture(autouse=True)
def clean_shell(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in tg.DECLARED:
        monkeypatch.delenv(name, raising=False)


def test_at_full_size_each_rung_takes_one_lever_back_to_the_published_value():
    def values(variables):
        return tg.make_settings(tg.requested_variables(variables)).stored()

    rungs = {label: values(variables) for label, variables in ladder.rungs(None).items()}
    record, published = rungs.pop("record"), values({"PRESET": "pr2050"})
    assert record == tg.Settings().stored() and rungs.pop("pr2135") == values({"PRESET": "pr2135"})
    assert rungs.pop(ladder.WIDER) == record | {"MLP_MULT": 6}
    assert len(rungs) == 7
    for rung in rungs.values():
        changed = {name: value for name, value in rung.items() if value != record[name]}
        assert changed and changed == {name: published[name] for name in changed}


def test_the_preset_proxy_is_a_size_and_no_other_entry(monkeypatch):
    monkeypatch.setenv("PRESET", "proxy")
    assert ladder.rungs(None)["record"] == {"PRESET": "record,proxy"}


def test_a_ladder_shares_trainings_and_reports_paired_gains(monkeypatch, tmp_path, capsys):
    docs = write_jsonl(tmp_path / "docs.jsonl", story_documents(200))
    data = prepare(tmp_path / "apart", "--docs", docs, "--val-docs", 6, "--vocab-size", 400, "--case-marker", "apart")
    new = prepare(tmp_path / "new", "--reencode", data, "--vocab-size", 400)
    small = {"PRESET": "smoke", "DATA_PATH": data, "NUM_LAYERS": 1, "NUM_LOOPS": 0, "ITERATIONS": 2, "VAL_TOKENS": 0}
    for name, value in (small | {"PHASED_TTT_PREFIX_DOCS": 1, "MIXER_ENABLED": 0, "ASYM_LOGIT_RESCALE": 0}).items():
        monkeypatch.setenv(name, str(value))
    trainings = []

    def launch(arguments, variables, processes):
        trainings.append("EVAL_ARTIFACT" not in variables)
        tg.execute_run(tg.plan_run(os.environ | variables, CPU))
        return 0, None

    monkeypatch.setattr(sweep, "launch", launch)
    table = golf(capsys, "sweep", "--ladder", new, "--seeds", "1,2").rpartition("lever ")[2]
    assert (len(trainings), sum(trainings)) == (20, 16)  # the phase and the chunks need no training of their own
    assert "softcap" not in table  # it was off already

    def scores(pattern):
        (folder,) = (tmp_path / "runs/sweep").glob(pattern)
        return np.array([run.result["val_bpb"] for run in find_runs([str(folder)])])

    record = scores("record-????????")
    for lever, without, with_it in (
        ("fusion", scores("record-less-fusion-*"), record),
        ("the MLP's gate", scores("record-less-the-MLP-s-gate-*"), record),
        ("a still wider MLP", record, scores("record-with-*")),
        ("the new tokenizer", record, scores("record-on-*")),
        ("over pr2135", scores("pr2135-*"), record),
    ):
        printed = re.search(rf"{lever} +2 +(\S+) +(\S+) to (\S+)", table).groups()
        expected = [(without - with_it).mean(), *stats.ttest_rel(without, with_it).confidence_interval()]
        assert list(map(float, printed)) == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def climb(monkeypatch, capsys):
    """Runs a ladder of one seed on the smallest model, and returns the line of each lever, and all that follows."""

    def launch(arguments, variables, processes):
        tg.execute_run(tg.plan_run(os.environ | variables, CPU))
        return 0, None

    def call(*words, **variables):
        small = {"PRESET": "smoke", "NUM_LAYERS": 1, "NUM_LOOPS": 0, "ITERATIONS": 2, "VAL_TOKENS": 0, "VAL_DOCS": 2}
        for name, value in (small | {"MIXER_ENABLED": 0, "QUANTIZER": "int6"} | variables).items():
            monkeypatch.setenv(name, str(value))
        return golf(capsys, "sweep", "--ladder", *words, "--seeds", 1).rpartition("\nlever ")[2]

    monkeypatch.setattr(sweep, "launch", launch)
    return call


def test_a_tokenizer_that_normalises_the_text_is_given_no_gain(climb, tmp_path):
    docs = write_jsonl(tmp_path / "docs.jsonl", [text.replace(". ", ".\n        ") for text in story_documents(200)])
    options = ("--docs", docs, "--val-docs", 2, "--vocab-size", 400)
    data, new = prepare(tmp_path / "old", *options), prepare(tmp_path / "new", *options, "--contest-normalisation")
    assert re.search(r"the new tokenizer +1 +- +none.* is lossy", climb(new, DATA_PATH=data, TTT_ENABLED=0))


@pytest.mark.parametrize(
    ("prefix", "phases", "cells"), [(2, 1, "- +none. The phase never ran"), (3, 3, r"[-+]0\.\d+ +needs two seeds")]
)
def test_a_lever_that_never_acted_is_named_and_so_is_what_the_baseline_lacks(climb, data, prefix, phases, cells):
    table = climb(DATA_PATH=data, PHASED_TTT_PREFIX_DOCS=prefix, PHASED_TTT_NUM_PHASES=phases)
    assert re.search(f"the phase +1 +{cells}", table)
    assert bool(re.search("softcap .* The phase never ran", table)) == (phases == 1)
    assert re.search("fusion +1 +- +none. It never acted: the tokenizer", table)
    assert "lacks the entry's AWQ_LITE_ENABLED" in " ".join(table.split())


def test_a_ladder_does_not_start_from_a_file(monkeypatch, smoke_run, capsys):
    monkeypatch.setenv("EVAL_ARTIFACT", str(smoke_run.folder / "model.golf"))
    monkeypatch.setattr(sweep, "launch", lambda *arguments: (1, None))
    assert "Unset EVAL_ARTIFACT" in golf(capsys, "sweep", "--ladder", status=2)


@pytest.mark.parametrize(
    ("preset", "words", "cause"),
    [
        ("pr2050", [], "Remove pr2050"),
        ("demo", ["nowhere"], "no shards"),
        ("smoke", ["nowhere"], "VAL_TOKENS=0"),
        ("demo", ["--seeds", "1", "MLP_MULT=2,3"], "takes no grid"),
    ],
)
def test_mistakes_are_refused_before_any_run(monkeypatch, tmp_path, capsys, preset, words, cause):
    monkeypatch.setenv("PRESET", preset)
    assert cause in golf(capsys, "sweep", "--ladder", *words, status=2)
    assert not (tmp_path / "runs").exists()
