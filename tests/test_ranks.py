"""Real torchrun jobs on gloo: the number of ranks changes nothing, and no rank is left waiting."""

import shutil
import socket

import pytest
import torch
from support import Run, ended, finished_run, launch, patched_script, run_here, start

import train_gpt as tg


def hessians(run):
    return tg.decode_checkpoint((run.folder / "checkpoint.pt").read_bytes(), "checkpoint").hessians


def test_three_ranks_train_and_calibrate_as_one_does(smoke_run, data, tmp_path):
    run = finished_run(tmp_path, ranks=3, DATA_PATH=data)
    assert run.result["hardware"].startswith("3 x")
    assert run.losses == pytest.approx(smoke_run.losses, abs=1e-4)
    assert run.result["prequant_bpb"] == pytest.approx(smoke_run.result["prequant_bpb"], abs=1e-4)
    pooled = hessians(run)
    for name, expected in hessians(smoke_run).items():
        assert torch.dist(pooled[name], expected) < 0.01 * expected.norm(), name


def test_one_artifact_scores_alike_from_validation_files_alone(smoke_run, data, tmp_path):
    for path in data.glob("fineweb_val_*"):
        shutil.copy(path, tmp_path)
    options = {"DATA_PATH": tmp_path, "EVAL_ARTIFACT": smoke_run.folder / "model.golf", "TTT_BATCH_SIZE": 3}
    result = finished_run(tmp_path / "run", ranks=2, **options).result
    for name in ("scored_tokens", "scored_bytes", "quantized_bpb"):
        assert result[name] == pytest.approx(smoke_run.result[name], abs=1e-6)
    for name, scorer in smoke_run.result["scorers"].items():
        assert result["scorers"][name]["bpb"] == pytest.approx(scorer["bpb"], abs=1e-6)


def test_all_scorers_and_phased_ttt_give_the_same_totals_on_one_and_three_ranks(smoke_run, data, tmp_path):
    options = {"DATA_PATH": data, "EVAL_ARTIFACT": smoke_run.folder / "model.golf", "VAL_DOCS": 6, "TTT_BATCH_SIZE": 1}
    options |= {"NGRAM_CACHE": 1, "PPM_ENABLED": 1, "WITHIN_BOOST": 0.75, "WORD_BOOST": 0.75, "TTT_EVAL_SEQ_LEN": 64}
    options |= {"PHASED_TTT_PREFIX_DOCS": 4, "PHASED_TTT_NUM_PHASES": 2, "TTT_WARM_START_A": 1}
    one, three = run_here(tmp_path / "1", **options).result, finished_run(tmp_path / "3", ranks=3, **options).result
    assert list(one["scorers"]) == ["control", *tg.SCORER_SWITCHES]
    for name, total in one["scorers"].items():
        assert three["scorers"][name] == pytest.approx(total, rel=1e-6)


def test_two_nodes_with_their_own_folders_give_the_one_node_result(smoke_run, data, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={free.getsockname()[1]}"]
    for node in "01":
        shutil.copytree(data, tmp_path / node / "data")
    nodes = [start(cwd=tmp_path / node, nodes=[*meeting, f"--node_rank={node}"], RUN_ID="run") for node in "01"]
    for done in [ended(node) for node in nodes]:
        assert done.returncode == 0, done.stderr
    run = Run(tmp_path / "0" / "runs" / "run")
    assert run.result["hardware"].startswith("2 x") and not (tmp_path / "1" / "runs").exists()
    assert run.losses == pytest.approx(smoke_run.losses, abs=1e-4)
    assert run.result["prequant_bpb"] == pytest.approx(smoke_run.result["prequant_bpb"], abs=1e-4)
    assert run.result["val_bpb"] == pytest.approx(smoke_run.result["val_bpb"], abs=5e-3)  # GPTQ may round otherwise


def test_a_skewed_clock_idle_ranks_and_a_slow_export_all_finish(data, tmp_path):
    patch = """
ticks, export = iter(range(10**9)), tg.export_artifact
tg.Clock.read = lambda clock: clock.spent + (next(ticks) - clock.started) * (1 + 9 * rank)
start = tg.Clock.start
tg.Clock.start = lambda clock: (setattr(start(clock), "started", next(ticks)), clock)[1]
tg.dist.distributed_c10d.default_pg_timeout = tg.datetime.timedelta(seconds=2)  # the export outlasts torch's own limit
tg.export_artifact = lambda *arguments: (time.sleep(3), export(*arguments))[1]
"""
    options = {"MAX_WALLCLOCK_SECONDS": 300, "ITERATIONS": 1000, "MICRO_BATCHES": 2, "VAL_DOCS": 1}
    run = finished_run(tmp_path / "run", script=patched_script(tmp_path, patch), ranks=3, DATA_PATH=data, **options)
    assert "stopping_early: wallclock_cap" in run.log and "idle_ranks:1" in run.log
    assert 1 < run.result["steps"] < 300 / 19  # the fastest clock, rank 2's, decides


def test_a_non_finite_loss_on_one_rank_stops_all(data, tmp_path):
    patch = """
loss = tg.GPT.summed_loss
tg.GPT.summed_loss = lambda *arguments: loss(*arguments) * (float("nan") if rank else 1)
"""
    done = launch(patched_script(tmp_path, patch), ranks=2, DATA_PATH=data, ARTIFACT_DIR=tmp_path / "run")
    assert done.returncode != 0 and done.stderr.count("error: The training loss is nan at step 1") == 1
    assert not (tmp_path / "run" / "checkpoint.pt").exists()


def test_no_thread_of_the_process_group_is_left_to_abort_the_exit(data, tmp_path):
    patch = """
import atexit, subprocess
threads = lambda: subprocess.getoutput(f"cat /proc/{os.getpid()}/task/*/comm")  # cat goes on if a thread has just ended
atexit.register(lambda: os.write(1, f"threads:{threads()!r}".encode()))
"""
    done = launch(patched_script(tmp_path, patch), ranks=2, DATA_PATH=data, ARTIFACT_DIR=tmp_path / "run", ITERATIONS=1)
    assert done.returncode == 0 and done.stdout.count("threads:") == 2
    threads = done.stdout.partition("threads:")[2]
    assert "python" in threads and "gloo" not in threads


def test_a_mistake_that_only_one_rank_sees_is_reported_once(data, tmp_path):
    script = patched_script(tmp_path, "if rank: os.environ['DATA_PATH'] = 'elsewhere'")
    done = launch(script, ranks=2, DATA_PATH=data, ARTIFACT_DIR=tmp_path / "run")
    assert done.returncode != 0 and done.stderr.count("error: There are no shards in DATA_PATH=elsewhere") == 1
