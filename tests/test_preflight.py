"""golf preflight: its forecasts follow the run's own schedules, and it touches neither validation text nor runs."""

import json
import os

import numpy as np
import pytest
from support import as_environ, cpu_runtime, planned_run, random_model, run_here, settings_for

import train_gpt as tg
from golf import cli
from golf.running import preflight
from golf.running.preflight import forecast, memory, rehearsal, trial

SMALL = {"NUM_LAYERS": 2, "LOOP_START": 0, "LOOP_END": 0, "NUM_LOOPS": 1, "ITERATIONS": 3, "MICRO_BATCHES": 2}
NO_SCORERS = {"MIXER_ENABLED": 0, "NGRAM_TILT_ENABLED": 0}


@pytest.fixture
def shell(monkeypatch, tmp_path, data):
    def export(**variables):
        for name in tg.DECLARED:
            monkeypatch.delenv(name, raising=False)
        for name, text in as_environ({"DATA_PATH": data, "CUDA_VISIBLE_DEVICES": "", **SMALL, **variables}).items():
            monkeypatch.setenv(name, text)

    monkeypatch.chdir(tmp_path)
    return export


@pytest.fixture
def rehearsed(data, tmp_path):
    """The report of a preflight's one rank, in this process."""
    return lambda **variables: rehearsal.rehearse(planned_run(tmp_path / "trial", DATA_PATH=data, **SMALL | variables))


@pytest.fixture
def simulated_clock(monkeypatch):
    """Only the model takes time: in training a second for each visit, in scoring one for 1,000 token passes."""
    now, forward = [0.0], tg.GPT.forward

    def timed_forward(model, ids, layout, visits, *others, **named):
        now[0] += len(visits) if layout.cu_seqlens is not None else ids.numel() / 1000
        return forward(model, ids, layout, visits, *others, **named)

    monkeypatch.setattr(tg.GPT, "forward", timed_forward)
    monkeypatch.setattr(tg.time, "perf_counter", lambda: now[0])


def test_two_ranks_report_a_run_that_fits_and_write_nothing(shell, tmp_path, capfd):
    shell(PHASED_TTT_PREFIX_DOCS=2, TTT_RECOMPUTE=8)
    assert cli.main(["preflight", "--nproc", "2"]) == 0
    printed = capfd.readouterr().out
    found = json.loads(printed.splitlines()[-1])
    assert found["fits"] and found["steps"] == 3 and found["hardware"].startswith("2 x") and "The run fits" in printed
    assert found["eval_seconds"] == pytest.approx(sum(found["eval_stages"].values())) and found["replay_seconds"] > 0
    assert not os.listdir(tmp_path)
    eight = found["forecast_for_eight"]
    assert eight["steps"] == 3 and eight["eval_seconds"] > 0 and "communication" in eight["caveat"]
    assert "Forecast for eight" in printed and f"\n{eight['caveat']}\n" in printed


def test_a_misfit_has_status_1_and_a_mistake_status_2(shell, capfd):
    shell(SUBMISSION_SIZE_CAP=1000, **NO_SCORERS)
    assert cli.main(["preflight"]) == 1
    found = json.loads(capfd.readouterr().out.splitlines()[-1])
    (problem,) = found["problems"]
    assert found["fits"] is False and problem.startswith("SUBMISSION_SIZE_CAP")
    shell(DATA_PATH="nowhere")
    assert cli.main(["preflight"]) == 2 and "no shards" in capfd.readouterr().err


def test_a_preflight_that_crashes_gives_no_verdict_on_the_run(shell, monkeypatch, capsys):
    shell()
    monkeypatch.setattr(preflight, "launch", lambda *arguments: (1, None))
    assert cli.main(["preflight"]) == 1
    printed, error = capsys.readouterr()
    assert json.loads(printed)["fits"] is None and "no verdict" in error and "does not fit" not in printed + error


def test_a_budget_too_short_for_one_step_is_a_problem(rehearsed, simulated_clock):
    (problem,) = rehearsed(MAX_WALLCLOCK_SECONDS=2, **NO_SCORERS).problems
    assert problem.startswith("MAX_WALLCLOCK_SECONDS=2")


@pytest.mark.parametrize(
    ("seconds", "iterations", "steps"),
    [(100, 999, range(10, 40)), (500, 999, range(80, 100)), (0, 90, [90]), (500, 91, range(80, 91))],
    ids=["the trial is the whole training", "by the clock", "by the steps", "by each in turn"],
)
def test_the_forecast_is_the_run_on_a_simulated_clock(
    rehearsed, data, tmp_path, simulated_clock, seconds, iterations, steps
):
    options = NO_SCORERS | {"ITERATIONS": iterations, "MAX_WALLCLOCK_SECONDS": seconds, "TRAIN_BATCH_TOKENS": 128}
    options |= {"TRAIN_SEQ_SCHEDULE": "32@0.2", "VAL_DOCS": 0, "TTT_BATCH_SIZE": 2}
    report = rehearsed(**options)
    result = run_here(tmp_path / "run", DATA_PATH=data, **SMALL | options).result
    assert report.steps == pytest.approx(result["steps"], abs=1) and report.steps in steps
    assert report.step_ms == {"context 32": 4000, "context 128": 4000, "context 128, looped": 6000}
    assert report.train_seconds == pytest.approx(result["train_seconds"], abs=6)
    assert report.eval_seconds == pytest.approx(result["eval_seconds"], rel=0.05)


def test_a_training_that_would_overrun_the_contests_clock_is_a_problem(rehearsed, simulated_clock):
    (problem,) = rehearsed(ITERATIONS=200, TRAIN_BATCH_TOKENS=128, **NO_SCORERS).problems
    assert problem.endswith("Set MAX_WALLCLOCK_SECONDS=600.")


def test_one_rank_with_the_seconds_of_eight_fits_and_forecasts_their_run(rehearsed, data, tmp_path, simulated_clock):
    options = NO_SCORERS | {"ITERATIONS": 999, "TRAIN_SEQ_SCHEDULE": "32@0.2", "TTT_BATCH_SIZE": 1}
    eight_parts = {"MICRO_BATCHES": 8, "TRAIN_BATCH_TOKENS": 128}
    report = rehearsed(PRESET="smoke,one_gpu", **options, **eight_parts)
    assert report.fits and report.clock_limit == 4800 and report.train_seconds > 4600
    # On this clock each of eight ranks takes as long as one rank whose step is a single part.
    one_part = {"MICRO_BATCHES": 1, "TRAIN_BATCH_TOKENS": 16, "MAX_WALLCLOCK_SECONDS": 600}
    result = run_here(tmp_path / "run", DATA_PATH=data, PREQUANT_ONLY=1, **SMALL | options | one_part).result
    eight = report.forecast_for_eight
    assert eight["steps"] == pytest.approx(result["steps"], abs=2)
    assert eight["train_seconds"] == pytest.approx(result["train_seconds"], abs=6)
    assert report.eval_seconds / 4 <= eight["eval_seconds"] < report.eval_seconds / 2  # four documents, side by side


@pytest.mark.parametrize(("parts", "ranks", "share"), [(8, 1, 1 / 8), (8, 3, 1 / 3), (4, 1, 1 / 4), (12, 4, 2 / 3)])
def test_eight_ranks_wait_for_the_one_with_the_most_parts(parts, ranks, share):
    assert forecast.share_on_eight(parts, ranks) == share


def test_a_run_that_stops_before_quantising_needs_no_room_for_an_evaluation(rehearsed, monkeypatch):
    monkeypatch.setattr(memory, "free_host_memory", lambda: 1000)
    report = rehearsed(PREQUANT_ONLY=1)
    assert report.fits and report.steps == report.forecast_for_eight["steps"] == 3
    assert report.eval_seconds is None and "Evaluation clock" not in report.text()


def test_the_size_is_the_real_exports(rehearsed, data, tmp_path):
    options = SMALL | NO_SCORERS | {"QUANTIZER": "int6"}
    size = run_here(tmp_path / "run", DATA_PATH=data, **options).result["artifact_bytes"]
    report = rehearsed(**options, SUBMISSION_SIZE_CAP=size - 10)
    assert report.artifact_bytes == size and report.eval_seconds > 0
    assert [problem.partition(".")[0] for problem in report.problems] == [
        "Code plus model would be 10 bytes over the cap"
    ]


def test_the_trial_of_a_long_run_on_a_cpu_is_compiled_as_the_run_would_be(data, tmp_path, monkeypatch):
    monkeypatch.setattr(tg, "compiler_failure", lambda device: "")
    for iterations, compiles in ((999, False), (1000, True)):
        plan = planned_run(tmp_path / str(iterations), DATA_PATH=data, ITERATIONS=iterations)
        short = trial.cut_short(plan)
        assert short.settings.train.iterations == 40 and short.settings.optional_files == plan.settings.optional_files
        assert short.runtime.compiles(short.settings.train.is_long) == compiles


@pytest.mark.parametrize(("name", "file"), [("EXPORT_CHECKPOINT", "checkpoint.pt"), ("EVAL_ARTIFACT", "model.golf")])
def test_a_run_from_a_file_is_forecast_from_there_on(rehearsed, smoke_run, name, file):
    report = rehearsed(**{name: smoke_run.folder / file}, **NO_SCORERS)
    assert report.fits and report.steps == smoke_run.result["steps"] and report.eval_seconds > 0
    assert report.train_seconds is None and not report.step_ms
    assert (report.export_seconds is None) == (name == "EVAL_ARTIFACT")


def test_the_setting_that_it_names_makes_the_run_fit(rehearsed, data, tmp_path, simulated_clock, monkeypatch):
    options = NO_SCORERS | {"VAL_DOCS": 0, "TTT_CHUNK_SIZE": 16, "TTT_FIRST_CHUNK": 0}
    slow = run_here(tmp_path / "slow", DATA_PATH=data, **SMALL | options).result["eval_seconds"]
    monkeypatch.setattr(rehearsal, "EVAL_SHARE", slow / 2 / tg.CONTEST_SECONDS)
    (problem,) = rehearsed(**options).problems
    name, size = problem.partition("Set ")[2].partition(",")[0].split("=")
    changed = run_here(tmp_path / "changed", DATA_PATH=data, **SMALL | options | {name: size})
    assert name == "TTT_CHUNK_SIZE" and changed.result["eval_seconds"] <= slow / 2


def test_no_validation_token_reaches_the_model_or_the_scorers(rehearsed, monkeypatch):
    def marked(dataset, vocab_size):
        split = load(dataset, vocab_size)
        return tg.Split(np.where(split.tokens == tg.BOS, tg.BOS, unused).astype(np.uint16), split.target_bytes)

    load, unused, seen = tg.load_validation, 2, set()
    embed, look_up = tg.GPT.embed, tg.Scorers.look_up
    monkeypatch.setattr(tg, "load_validation", marked)
    monkeypatch.setattr(tg, "synthetic_tokens", lambda count, *_, **__: np.resize(np.uint16([1, 9, 9]), count))
    monkeypatch.setattr(tg.GPT, "embed", lambda model, ids: (seen.update(ids.unique().tolist()), embed(model, ids))[1])
    monkeypatch.setattr(tg.Scorers, "look_up", lambda s, b: (seen.update(b.tokens.tolist()), look_up(s, b))[1])
    assert rehearsed().fits and len(seen) > 50 and unused not in seen


@pytest.mark.parametrize("status", ["VmRSS: 5 kB\n", None])
def test_it_does_without_the_systems_count_of_its_memory(rehearsed, tmp_path, monkeypatch, status):
    if status:
        (tmp_path / "status").write_text(status)
    monkeypatch.setattr(memory, "STATUS", tmp_path / "status")
    report = rehearsed(**NO_SCORERS)
    assert report.fits and report.host_gb is None and report.eval_seconds > 0


@pytest.mark.parametrize("ranks", [2, 8])
def test_little_of_the_replay_is_left_after_the_last_forward_pass(ranks):
    settings = settings_for(TTT_EVAL_SEQ_LEN=2560, MEMORY_GB=60)
    evaluator = tg.Evaluator(random_model(settings), True, settings, cpu_runtime(settings), [])
    lengths = np.append(np.random.default_rng(0).lognormal(6.3, 1.05, 49_999).astype(int) + 1, 97_114)
    model_seconds = tg.token_passes(evaluator, lengths).sum() / ranks
    rates = forecast.EvalRates(
        step=lambda shape: shape.live * shape.read,
        **dict.fromkeys(("document", "phase_token", "decode", "look_up_token"), 0),
        replay_until=lambda targets: 0.65 * model_seconds * targets / lengths.sum(),
    )
    found = forecast.forecast_evaluation(evaluator, lengths, rates, ranks)
    assert 0 < found.stages["after_model"] < 0.1 * found.replay_seconds
    assert 1 <= found.seconds / (model_seconds + found.replay_seconds / ranks) < 1.1
