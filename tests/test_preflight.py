"""golf preflight: its forecasts follow the run's own schedules, and it touches neither validation text nor runs."""

import json
import os

import numpy as np
import pytest
from support import CPU, as_environ, cpu_runtime, random_model, run_here, settings_for

import train_gpt as tg
from golf import cli
from golf.running.preflight import forecast, rehearsal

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


def test_a_misfit_has_status_1_and_a_mistake_status_2(shell, capfd):
    shell(MAX_WALLCLOCK_SECONDS=0.05, GPTQ_RESERVE_SECONDS=0, SUBMISSION_SIZE_CAP=1000, **NO_SCORERS)
    assert cli.main(["preflight"]) == 1
    found = json.loads(capfd.readouterr().out.splitlines()[-1])
    assert not found["fits"] and found["steps"] == 0 and found["eval_seconds"] > 0
    assert [problem.split()[0] for problem in found["problems"]] == [
        "SUBMISSION_SIZE_CAP",
        "MAX_WALLCLOCK_SECONDS=0.05",
    ]
    shell(DATA_PATH="nowhere")
    assert cli.main(["preflight"]) == 2 and "no shards" in capfd.readouterr().err


def test_the_forecast_is_the_run_on_a_simulated_clock(shell, data, tmp_path, simulated_clock):
    options = NO_SCORERS | {"ITERATIONS": 1000, "MAX_WALLCLOCK_SECONDS": 200, "VAL_DOCS": 0, "TTT_BATCH_SIZE": 2}
    shell(**options)
    report, result = rehearsal.rehearse(CPU), run_here(tmp_path / "run", DATA_PATH=data, **SMALL | options).result
    assert report.steps == pytest.approx(result["steps"], abs=1) and 30 < report.steps < 50
    assert report.eval_seconds == pytest.approx(result["eval_seconds"], rel=0.05)


def test_the_setting_that_it_names_makes_the_run_fit(shell, data, tmp_path, simulated_clock, monkeypatch):
    options = NO_SCORERS | {"VAL_DOCS": 0, "TTT_CHUNK_SIZE": 16, "TTT_FIRST_CHUNK": 0}
    slow = run_here(tmp_path / "slow", DATA_PATH=data, **SMALL | options).result["eval_seconds"]
    monkeypatch.setattr(rehearsal, "EVAL_LIMIT", slow / 2)
    shell(**options)
    (problem,) = rehearsal.rehearse(CPU).problems
    name, size = problem.partition("Set ")[2].partition(",")[0].split("=")
    changed = run_here(tmp_path / "changed", DATA_PATH=data, **SMALL | options | {name: size})
    assert name == "TTT_CHUNK_SIZE" and changed.result["eval_seconds"] <= slow / 2


def test_no_validation_token_reaches_the_model_or_the_scorers(shell, monkeypatch):
    def marked(dataset, vocab_size):
        split = load(dataset, vocab_size)
        return tg.Split(np.where(split.tokens == tg.BOS, tg.BOS, unused).astype(np.uint16), split.target_bytes)

    load, unused, seen = tg.load_validation, 2, set()
    embed, look_up = tg.GPT.embed, tg.Scorers.look_up_queries
    monkeypatch.setattr(tg, "load_validation", marked)
    monkeypatch.setattr(tg, "synthetic_tokens", lambda count, *_, **__: np.resize(np.uint16([1, 9, 9]), count))
    monkeypatch.setattr(tg.GPT, "embed", lambda model, ids: (seen.update(ids.unique().tolist()), embed(model, ids))[1])
    monkeypatch.setattr(tg.Scorers, "look_up_queries", lambda s, b: (seen.update(b.tokens.tolist()), look_up(s, b))[1])
    shell()
    assert rehearsal.rehearse(CPU).fits and len(seen) > 50 and unused not in seen


@pytest.mark.parametrize("ranks", [2, 8])
def test_little_of_the_replay_is_left_after_the_last_forward_pass(ranks):
    settings = settings_for(TTT_EVAL_SEQ_LEN=2560, MEMORY_GB=60)
    evaluator = tg.Evaluator(random_model(settings), True, settings, cpu_runtime(settings), [])
    lengths = np.append(np.random.default_rng(0).lognormal(6.3, 1.05, 49_999).astype(int) + 1, 97_114)
    model_seconds = tg.token_passes(evaluator, lengths).sum() / ranks
    rates = forecast.EvalRates(
        step=lambda shape: shape.live * shape.read,
        **dict.fromkeys(("document", "phase_token", "decode", "query_token", "look_up_token"), 0),
        replay_until=lambda targets: 0.65 * model_seconds * targets / lengths.sum(),
    )
    found = forecast.forecast_evaluation(evaluator, lengths, rates, ranks)
    assert 0 < found.stages["after_model"] < 0.1 * found.replay_seconds
    assert 1 <= found.seconds / (model_seconds + found.replay_seconds / ranks) < 1.1
