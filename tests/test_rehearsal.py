"""What would fail after the training is met before it, a phase keeps to its memory, and the log accounts for time."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from proof_support import subject_of
from support import cpu_runtime, planned_run, random_model, run_here, settings_for, split_of

import train_gpt as tg
from golf.proving import files

TINY = {"NUM_LAYERS": 2, "NUM_LOOPS": 0, "ITERATIONS": 4, "PHASED_TTT_PREFIX_DOCS": 2}


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (tg, "save_progress"),
        (tg, "load_progress"),
        (tg, "encode_checkpoint"),
        (tg.Trainer, "calibrate"),
        (tg.TrellisMatrix, "quantize"),
        (tg, "dequantize"),
        (tg.Adapters, "learn"),
        (tg.Evaluator, "end_phase"),
        (tg.Replay, "advance"),
        (tg.WhitenedLinear, "end_batch"),
    ],
)
def test_a_fault_in_a_later_stage_costs_no_training(data, tmp_path, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *arguments, **options: 1 / 0)
    with pytest.raises((ZeroDivisionError, tg.UserError), match="division by zero"):
        run_here(tmp_path, DATA_PATH=data, **TINY)
    assert "train_loss" not in (tmp_path / "train.log").read_text()


@pytest.mark.parametrize(("room", "message"), [(0.5, "under QUANTIZER=int6"), (0.999, "bytes over the cap")])
def test_an_export_that_cannot_fit_is_refused_before_the_evaluation(data, smoke_run, tmp_path, room, message):
    options = {"DATA_PATH": data, "EXPORT_CHECKPOINT": smoke_run.folder / "checkpoint.pt", "MLP_CLIP_SIGMAS": 12}
    sizes = run_here(tmp_path / "roomy", **options, TTT_ENABLED=0).result
    cap = sizes["code_bytes"] + int(room * sizes["model_bytes"])
    with pytest.raises(tg.DoesNotFit, match=message):
        run_here(tmp_path / "tight", **options, TTT_ENABLED=0, SUBMISSION_SIZE_CAP=cap)
    assert "eval_seconds" not in (tmp_path / "tight" / "train.log").read_text()


def test_the_rehearsal_leaves_nothing_behind(data, tmp_path, monkeypatch):
    rehearsed = run_here(tmp_path / "with", DATA_PATH=data, **TINY)
    monkeypatch.setattr(tg, "rehearse", lambda plan: None)
    plain = run_here(tmp_path / "without", DATA_PATH=data, **TINY)
    assert all(rehearsed.result[name] == plain.result[name] for name in ("artifact_sha256", "scorers"))
    assert {path.name for path in rehearsed.folder.iterdir()} == {path.name for path in plain.folder.iterdir()}


def test_the_check_of_compiled_ttt_meets_other_sizes_than_its_first(monkeypatch):
    settings = settings_for(VOCAB_SIZE=50, **TINY)
    evaluator = tg.Evaluator(random_model(settings), True, settings, cpu_runtime(settings), [])
    shapes = []
    evaluator.compiler.enabled = True
    evaluator.compiler.layer = lambda layer, x, *others: shapes.append(x.shape) or layer(x, *others)
    assert not evaluator.compiler.warm_up(evaluator)
    assert shapes[0][0] != shapes[-1][0] and shapes[0][1] != shapes[-1][1]


@pytest.mark.parametrize("window", [64, 61])
def test_the_warm_up_compiles_for_lengths_of_both_alignments(window):
    """Inductor guards on that in torch 2.11, where a run on a GPU would otherwise be refused."""
    settings = settings_for(VOCAB_SIZE=50, **TINY | {"TTT_EVAL_SEQ_LEN": window})
    evaluator = tg.Evaluator(random_model(settings), True, settings, cpu_runtime(settings), [])
    compiled_for = set()

    def layer_that_notes(layer, x, *others):
        if not torch._dynamo.config.error_on_recompile:
            compiled_for.add(x.size(1) % 8 == 0)
        return layer(x, *others)

    evaluator.compiler.enabled, evaluator.compiler.layer = True, layer_that_notes
    assert not evaluator.compiler.warm_up(evaluator)
    assert compiled_for == {True, False}


def short_documents(count):
    return split_of(tg.synthetic_tokens(5 * count + 1, 50, document_length=5))


def test_a_phases_rows_follow_the_memory_and_leave_the_score_alone(monkeypatch):
    forward, rows, scores = tg.GPT.forward, [], []

    def watched(model, ids, layout, *others):
        if layout.cu_seqlens is not None:
            rows[-1].append(ids.size(1))
        return forward(model, ids, layout, *others)

    monkeypatch.setattr(tg.GPT, "forward", watched)
    for memory_gb in (2, 0.002):
        settings = settings_for(VOCAB_SIZE=50, **TINY | {"PHASED_TTT_PREFIX_DOCS": 200, "MEMORY_GB": memory_gb})
        evaluator = tg.Evaluator(random_model(settings), True, settings, cpu_runtime(settings), [])
        rows.append([])
        scores.append(evaluator.evaluate(short_documents(204))["control"])
    assert rows[0] == [1000] and sum(rows[1]) == 1000
    assert max(rows[1]) * tg.activation_bytes(settings.model, torch.float32, compiled=False) <= 0.002e9
    assert max(rows[1]) / 5 * 2 * tg.SEGMENT_BYTES <= 0.002e9  # five tokens a document, and two visits
    np.testing.assert_allclose(*scores, atol=1e-4)


def test_every_second_is_on_a_clock_or_in_the_log(data, tmp_path, monkeypatch):
    now = [0.0]

    def taking_a_minute(owner, name):
        work = getattr(owner, name)

        def slow(*arguments, **options):
            now[0] += 60
            return work(*arguments, **options)

        monkeypatch.setattr(owner, name, slow)

    for name in "checked_validation check_training_shards choose_kernels check_model save_progress resume".split():
        taking_a_minute(tg, name)
    for name in "save_checkpoint plain_score export_artifact save_submission warm_up_evaluator load_model".split():
        taking_a_minute(tg, name)
    for owner, name in ((tg.Dataset, "training_text"), (tg.Trainer, "accumulate"), (tg.GPT, "randomize")):
        taking_a_minute(owner, name)
    monkeypatch.setattr(tg.time, "perf_counter", lambda: now[0])
    run = run_here(tmp_path, DATA_PATH=data, VAL_LOSS_EVERY=2, SAVE_EVERY_SECONDS=1, **TINY)
    logged = re.findall(r"\b(?:warmup_|export_)?time:([\d.]+)s", run.log)
    assert "off_clock:opening_shards time:120.0s" in run.log
    assert sum(map(float, logged)) + run.result["train_seconds"] + run.result["eval_seconds"] == now[0]


def test_copies_in_the_contests_own_split_are_reported_and_not_refused(data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    shutil.copy(folder / "fineweb_val_000000.bin", folder / "fineweb_train_000001.bin")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"]["fineweb_train_000001.bin"] = manifest["files"]["fineweb_val_000000.bin"]
    (folder / "manifest.json").write_text(json.dumps(manifest | {"split": "hosted"}))
    with pytest.raises(tg.UserError, match="phantom"):
        planned_run(tmp_path / "run", DATA_PATH=folder)
    (folder / "manifest.json").write_text(json.dumps(manifest | {"contest_validation": True}))  # as --download writes
    assert run_here(tmp_path / "run", DATA_PATH=folder, **TINY).result["leaked_documents"] == 6
    verdict = files.overlap(subject_of(tmp_path / "run"))
    assert verdict.passed and verdict.detail.startswith("6 of 6") and "not judged" in verdict.detail
