"""What each rank of a preflight runs: the trial, and then timings of the evaluation. Rank 0 writes what it found."""

import copy
import dataclasses
import itertools
import json
import math
import os
import sys
from pathlib import Path

import numpy as np
import torch.distributed as dist

import train_gpt as tg
from golf.contest import CONTEST_RANKS
from golf.running.preflight import memory, timings
from golf.running.preflight.forecast import EvalRates, batch_shapes, forecast_evaluation, share_on_eight
from golf.running.preflight.report import Report, empty_forecast
from golf.running.preflight.trial import logged, run_trial

EVAL_SHARE = 0.9  # of the clock's limit; the rest is for the forecast's error
TEXT_TOKENS = 1 << 24  # more than the scorers get through in their timing
LARGER_CHUNKS = (64, 96, 128, 192, 256, 384, 512)


def rehearsal_text(plan: tg.RunPlan) -> np.ndarray:
    """Training tokens, or random ones where a run from a file has none at hand."""
    size = min(TEXT_TOKENS, max(len(plan.split.tokens), 256))
    if any(plan.dataset.folder.glob("fineweb_train_*.bin")):
        text = plan.settings.model.fusion.fuse(np.array(max(plan.dataset.shards("train"), key=len)[:size]))
    else:
        text = np.random.default_rng(0).integers(plan.settings.model.vocab_size, size=size, dtype=np.uint16)
    text[0] = tg.BOS
    return text


def measure_rates(plan: tg.RunPlan, evaluator: tg.Evaluator) -> EvalRates:
    lengths = plan.split.lengths
    text = rehearsal_text(plan)
    schedule = tg.plan_schedule(evaluator, lengths)
    shapes = list(itertools.chain.from_iterable(batch_shapes(evaluator, lengths, schedule)))
    step_seconds, document_seconds = timings.time_model(evaluator, shapes, text)
    phase_tokens = int(lengths[: schedule.phases[-1].documents.start].sum())
    targets = int(lengths.sum())
    scorers = tg.on_rank_zero(lambda: timings.time_scorers(evaluator, text[: targets + 1], targets))
    return EvalRates(
        step=step_seconds,
        document=document_seconds,
        phase_token=timings.time_phase(evaluator, text, phase_tokens),
        decode=logged("eval_stage:decode done_at", plan.read_log()),
        look_up_token=scorers.look_up[-1] / scorers.targets[-1],
        replay_until=scorers.replay_until,
    )


def evaluation_advice(evaluator: tg.Evaluator, lengths: np.ndarray, rates: EvalRates, limit: float) -> str:
    """The first change that would bring the evaluation within its limit."""
    score = evaluator.score
    ranks = evaluator.runtime.world
    field = "ttt_chunk_size" if score.ttt_enabled else "eval_stride"
    for size in (size for size in LARGER_CHUNKS if 0 < getattr(score, field) < size <= evaluator.window):
        changed = copy.copy(evaluator)
        changed.score = dataclasses.replace(score, **{field: size})  # type: ignore[arg-type]
        if (seconds := forecast_evaluation(changed, lengths, rates, ranks).seconds) <= limit:
            return f"Set {field.upper()}={size}, which should take {seconds:.0f} s."
    no_scorers = dataclasses.replace(rates, look_up_token=0, replay_until=lambda targets: 0.0)
    if (seconds := forecast_evaluation(evaluator, lengths, no_scorers, ranks).seconds) <= limit:
        switches = ", ".join(memory.switches_off(score))
        return f"Switch scorers off ({switches}); the model alone should take {seconds:.0f} s."
    switch = "TTT_ENABLED=0" if score.ttt_enabled else "EVAL_STRIDE=0" if score.eval_stride else ""
    return f"Use more GPUs, {f'set {switch}, ' * bool(switch)}or score a subset with VAL_DOCS."


def evaluation_on_eight(evaluator: tg.Evaluator, lengths: np.ndarray, rates: EvalRates) -> float:
    """The ranks share the batches and the rows of a phase. The tables and the replay stay with rank 0."""
    rows = math.ceil(timings.PHASE_TOKENS / tg.plan_phase_rows(evaluator).tokens)
    phase_token = rates.phase_token * share_on_eight(rows, evaluator.runtime.world)
    shared = dataclasses.replace(rates, phase_token=phase_token)
    return forecast_evaluation(evaluator, lengths, shared, CONTEST_RANKS).seconds


def rehearse_evaluation(plan: tg.RunPlan, evaluator: tg.Evaluator, report: Report) -> None:
    runtime = plan.runtime
    lengths = plan.split.lengths
    report.kernels["ttt"] = (
        "off" if not evaluator.adapters else "compiled" if evaluator.compiler.enabled else "uncompiled"
    )
    before_tables = tg.gather(memory.resident_bytes())
    tables = memory.scorers_host_bytes(plan.settings.score, len(plan.split.target_bytes))
    scoring = 0 if runtime.on_gpu else memory.scoring_bytes(evaluator, lengths)  # on each rank
    if math.isfinite(sum(before_tables)):
        report.rank0_host_gb = (before_tables[0] + scoring + tables) / 1e9
        report.host_gb = (sum(before_tables) + runtime.world * scoring + tables) / 1e9

    runtime.log("preflight: timing the evaluation")
    rates = measure_rates(plan, evaluator)
    expected = forecast_evaluation(evaluator, lengths, rates, runtime.world)
    report.eval_seconds = expected.seconds
    report.eval_stages = expected.stages
    report.replay_seconds = expected.replay_seconds
    report.gpu_gb = max(tg.gather(logged("peak_gpu_memory", runtime.costs(0)))) * 2**20 / 1e9 or None
    limit = EVAL_SHARE * plan.clock_limit
    if expected.seconds > limit:
        report.problems.append(
            f"The evaluation would take {expected.seconds:.0f} s, and should stay under {limit:.0f} s to be sure "
            f"of {plan.clock_limit:g}. {evaluation_advice(evaluator, lengths, rates, limit)}"
        )
    if report.forecast_for_eight:
        report.forecast_for_eight["eval_seconds"] = evaluation_on_eight(evaluator, lengths, rates)


def rehearse(plan: tg.RunPlan) -> Report:
    """`plan` is the run's own, except that its folder is a scratch one."""
    report = Report(hardware=plan.hardware, clock_limit=plan.clock_limit)
    if plan.runtime.world < CONTEST_RANKS:
        report.forecast_for_eight = empty_forecast()
    if not plan.settings.run.prequant_only:  # which has no evaluation to find room for
        report.problems += memory.host_memory_problems(plan)
        if too_large := list(memory.scoring_memory_problems(plan)):  # even the trial would run out of memory
            report.problems += too_large
            return report

    plan.runtime.log("preflight: a trial run, with fewer steps and made-up validation text")
    evaluator = run_trial(plan, report)
    if evaluator:
        rehearse_evaluation(plan, evaluator, report)
    return report


def main(scratch: str) -> None:
    device = tg.Runtime.connect()
    try:
        plan = tg.plan_run({**os.environ, "ARTIFACT_DIR": str(Path(scratch, "trial"))}, device)
        found: dict[str, object] = {"report": dataclasses.asdict(rehearse(plan))}
    except tg.RunError as error:  # raised on every rank alike
        found = {"cause": str(error), "is_mistake": isinstance(error, tg.UserError)}
    tg.on_rank_zero(lambda: Path(scratch, "found.json").write_text(json.dumps(found)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
