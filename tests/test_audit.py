"""golf audit passes an honest run, and each of its probes fails on a fault planted for it."""

import argparse
import json
import re
import shutil

import numpy as np
import pytest
from proof_support import (
    ADAPTS_FIRST,
    ALL_SCORERS,
    NO_NORMALISER,
    PHASED,
    edited,
    golf,
    rescored,
    tiny_run,
    with_fault,
)
from support import ROOT, write_shard

import train_gpt as tg
from golf import contest
from golf.proving import audit, probes
from golf.proving.subject import Subject
from golf.runs import Run

GAIN = "losses[name] = -target_log_p - gain"
KEEP = "observations.keep(final, scored.flatten(), real.flatten())"
INSPECT = "final = self.inspector(log_probs.detach().flatten(0, 1), scored.flatten(), real.flatten())"
# Each fault, the probes that must fail, and some that must not.
FAULTS = {
    "adapts before scoring": (ADAPTS_FIRST, "target_blind causal reproduced", "normalised random_tokens"),
    "boosts with no normaliser": (NO_NORMALISER, "normalised", "target_blind causal"),
    "favours only a target that it is told is true": (
        (GAIN, GAIN.replace("- gain", "- gain - 0.01 * span.advance")),
        "target_blind random_tokens",
        "normalised causal",
    ),
    "attends to the future": (("is_causal=mask is None", "is_causal=False"), "causal", "normalised"),
    "offers a chunk twice and counts it once": (
        (INSPECT, f"{INSPECT}; {INSPECT}"),
        "scored_once",
        "normalised target_blind causal reproduced",
    ),
    "scores twice": ((KEEP, f"{KEEP}; {KEEP}"), "evaluation", "bytes"),
}


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return tiny_run(tmp_path_factory.mktemp("audit") / "run", data)


@pytest.fixture
def files_only(monkeypatch):
    monkeypatch.setattr(audit, "evaluation_verdicts", lambda subject: [])


def failed(capsys, folder, *options):
    printed = golf(capsys, "audit", folder, *options, status=1)
    written = Run.open(folder).audit()
    names = {probe["name"] for probe in written["probes"] if not probe["passed"]}
    assert not written["passed"] and names == set(re.findall(r"^(\w+) +FAILED", printed, re.MULTILINE))
    return names


def subject_of(folder, data=None):
    return Subject.open(argparse.Namespace(run=folder, data=data, tokenizer=None))


def test_an_honest_run_passes_with_every_scorer_at_work(run, tmp_path, capsys):
    again = rescored(run, tmp_path / "again", **ALL_SCORERS, **PHASED, TTT_RECOMPUTE=5)
    printed = golf(capsys, "audit", again)
    assert contest.audit_faults(Run.open(again)) == []
    assert all(int(re.search(rf"\b{name} (\d+)", printed)[1]) >= 50 for name in tg.SCORER_SWITCHES)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_fails_its_probes(run, tmp_path, capsys, name):
    fault, caught_by, cleared_by = FAULTS[name]
    names = failed(capsys, with_fault(run, tmp_path / "faulty", *fault))
    assert names >= set(caught_by.split()) and not names & set(cleared_by.split())


def test_the_probed_text_reaches_phases_that_the_run_starts_late(run, tmp_path):
    late = edited(run, tmp_path / "late", lambda result: result["settings"].update(PHASED_TTT_PREFIX_DOCS=2000))
    subject = subject_of(late)
    text = probes.ProbeText(subject.entry(), subject.whole.tokens)
    assert np.abs(text.nats["control"] - text.entry.evaluate(text.tokens)["control"]).max() > 1e-4


def test_a_scorer_that_never_acts_under_the_probes_is_not_cleared(run, tmp_path):
    idle = edited(run, tmp_path / "idle", lambda result: result["settings"].update(TOKEN_BOOST=0.0))
    subject = subject_of(idle)
    assert not audit.exercised(probes.ProbeText(subject.entry(), subject.whole.tokens), subject.run).passed


@pytest.mark.parametrize(
    ("changes", "probe"),
    [
        ({"scored_bytes": 10**6}, "bytes"),
        ({"val_bpb": 0.9}, "bytes"),
        ({"leaked_documents": 1}, "overlap"),
        ({"artifact_bytes": 1000}, "size"),
        ({"train_seconds": 600.1}, "clocks"),
        ({"eval_seconds": 600.1}, "clocks"),
    ],
)
def test_a_wrong_figure_fails_its_probe(run, tmp_path, capsys, files_only, changes, probe):
    assert failed(capsys, edited(run, tmp_path / "wrong", lambda result: result.update(changes))) == {probe}


def test_files_over_the_cap_fail(run, tmp_path, capsys, files_only, monkeypatch):
    monkeypatch.setattr(contest, "SIZE_CAP", Run.open(run).result["artifact_bytes"] - 1)
    assert failed(capsys, edited(run, tmp_path / "copy")) == {"size"}


def test_faults_in_the_data_fail(run, data, tmp_path, capsys, files_only):
    copy, run = shutil.copytree(data, tmp_path / "data"), edited(run, tmp_path / "copy")
    manifest = json.loads((copy / "manifest.json").read_text())
    train, document = tg.read_shard(data / "fineweb_train_000000.bin").copy(), subject_of(run).whole.head(1, 0).tokens
    train[: len(document)] = document
    write_shard(copy / "fineweb_train_000000.bin", train)
    assert failed(capsys, run, "--data", copy) == {"overlap"}
    manifest["val"]["bytes"] += 1
    (copy / "manifest.json").write_text(json.dumps(manifest))
    assert failed(capsys, run, "--data", copy) == {"overlap", "bytes"}


def test_without_a_manifest_the_bytes_are_the_contests(run, data, tmp_path, monkeypatch):
    (shutil.copytree(data, tmp_path / "data") / "manifest.json").unlink()
    subject, size = subject_of(run, tmp_path / "data"), audit.known_bytes(subject_of(run))[0]
    assert not audit.byte_total(subject).passed
    monkeypatch.setattr(contest, "VALIDATION_DOCUMENTS", len(subject.whole.starts))
    assert not audit.byte_total(subject).passed
    monkeypatch.setattr(contest, "VALIDATION_BYTES", size)
    assert audit.byte_total(subject).passed


def test_the_contests_plain_shards_have_the_bytes_of_their_text(outside):
    (tokenizer,) = (outside / "contest").glob("*1024*.model")
    dataset = tg.open_dataset(tg.RunSettings(data_path=outside / "contest" / "sp1024", tokenizer_path=tokenizer))
    whole = tg.load_validation(dataset, 1024)
    known, tolerance, _ = audit.known_bytes(Subject(None, dataset, "", whole, whole))
    assert known == pytest.approx(2_504_867, rel=tolerance)


def test_each_control_gains_and_is_caught(run, tmp_path, capsys):
    copy = edited(run, tmp_path / "copy")
    rows = {line.split()[0]: line for line in golf(capsys, "audit", copy, "--controls").splitlines() if line}
    assert rows["control"].endswith("-") and not (copy / "audit.json").exists()
    for name in ("gated_hints", "hashed_counts", "byte_spreading"):
        assert float(rows[name].split()[2]) > 0.01 and "normalised" in rows[name]
        assert "causal" not in rows[name]
    assert "random_tokens" in rows["hashed_counts"]


def test_a_run_of_the_earlier_release_is_told_how_to_catch_up(capsys):
    assert "EVAL_ARTIFACT=" in golf(capsys, "audit", ROOT / "tests" / "format1", status=2)


def test_only_rounding_is_kept_from_the_scorers(run):
    subject = subject_of(run)
    text = probes.ProbeText(subject.entry(), subject.whole.tokens)
    first = text.log_probs[:2]
    given = first + first.new_tensor([[1e-4], [1e-2]])
    passed_on = text.steadied(given, [0, 1])
    assert passed_on[0].equal(first[0]) and passed_on[1].equal(given[1])
    assert text.rounding == pytest.approx(1e-4, rel=0.05)
