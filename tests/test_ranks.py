"""Real torchrun jobs on gloo: the number of ranks changes nothing, and no rank is left waiting (S1, E4, R1, R3, R6)."""

import shutil

import pytest
import torch
from support import finished_run, launch, patched_script

import train_gpt as tg


def hessians(run):
    return tg.Checkpoint.from_bytes((run.folder / "checkpoint.pt").read_bytes(), "checkpoint").hessians


@pytest.mark.parametrize("ranks", [2, 3])
def test_any_number_of_ranks_trains_and_calibrates_alike(smoke_run, data, tmp_path, ranks):
    run = finished_run(tmp_path, ranks=ranks, DATA_PATH=data)
    assert run.result["hardware"].startswith(f"{ranks} x")
    assert run.losses == pytest.approx(smoke_run.losses, abs=1e-4)
    assert run.result["prequant_bpb"] == pytest.approx(smoke_run.result["prequant_bpb"], abs=1e-4)
    pooled = hessians(run)
    for name, expected in hessians(smoke_run).items():
        assert torch.dist(pooled[name], expected) < 0.01 * expected.norm(), name


@pytest.mark.parametrize(("ranks", "batch_size"), [(2, 1), (3, 3)])
def test_one_artifact_scores_alike_from_validation_files_alone(smoke_run, data, tmp_path, ranks, batch_size):
    for path in data.glob("fineweb_val_*"):
        shutil.copy(path, tmp_path)
    options = {"DATA_PATH": tmp_path, "EVAL_ARTIFACT": smoke_run.folder / "model.golf", "TTT_BATCH_SIZE": batch_size}
    result = finished_run(tmp_path / "run", ranks=ranks, **options).result
    for name in ("scored_tokens", "scored_bytes", "quantized_bpb"):
        assert result[name] == pytest.approx(smoke_run.result[name], abs=1e-6)
    for name, scorer in smoke_run.result["scorers"].items():
        assert result["scorers"][name]["bpb"] == pytest.approx(scorer["bpb"], abs=1e-6)


def test_r1_a_skewed_clock_idle_ranks_and_a_slow_export_all_finish(data, tmp_path):
    patch = """
ticks, quantize = iter(range(10**9)), tg.quantize
tg.Clock.read = lambda clock: clock.spent + (next(ticks) - clock.started) * (1 + 9 * rank)
start = tg.Clock.start
tg.Clock.start = lambda clock: (setattr(start(clock), "started", next(ticks)), clock)[1]
tg.quantize = lambda *arguments: (time.sleep(3), quantize(*arguments))[1]
"""
    options = {"MAX_WALLCLOCK_SECONDS": 300, "ITERATIONS": 1000, "MICRO_BATCHES": 2, "VAL_DOCS": 1}
    run = finished_run(tmp_path / "run", script=patched_script(tmp_path, patch), ranks=3, DATA_PATH=data, **options)
    assert "stopping_early: wallclock_cap" in run.log and "idle_ranks:1" in run.log
    assert 1 < run.result["steps"] < 300 / 19  # the fastest clock, rank 2's, decides


def test_r6_a_non_finite_loss_on_one_rank_stops_all(data, tmp_path):
    patch = """
loss = tg.GPT.summed_loss
tg.GPT.summed_loss = lambda *arguments: loss(*arguments) * (float("nan") if rank else 1)
"""
    done = launch(patched_script(tmp_path, patch), ranks=2, DATA_PATH=data, ARTIFACT_DIR=tmp_path / "run")
    assert done.returncode != 0 and done.stderr.count("error: The training loss is nan at step 1") == 1
    assert not (tmp_path / "run" / "checkpoint.pt").exists()


def test_a_mistake_that_only_one_rank_sees_is_reported_once(data, tmp_path):
    script = patched_script(tmp_path, "if rank: os.environ['DATA_PATH'] = 'elsewhere'")
    done = launch(script, ranks=2, DATA_PATH=data, ARTIFACT_DIR=tmp_path / "run")
    assert done.returncode != 0 and done.stderr.count("error: There are no shards in DATA_PATH=elsewhere") == 1
