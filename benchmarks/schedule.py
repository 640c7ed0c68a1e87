"""Preflight's schedule for the contest's evaluation on eight GPUs, under assumed rates. Every figure is an estimate.

The documents' lengths are a stand-in, fitted to the real split's counts. The rates are scaled so that, under
PRESET=pr2050's model and TTT, the model and the replay would take the seconds that are given.
"""

import argparse
import os

import numpy as np
import torch
from common import report

import train_gpt as tg
from golf.running.preflight.forecast import EvalRates, StepShape, batch_shapes, forecast_evaluation, step_flops

DOCUMENTS, TARGETS, LONGEST = 50_000, 47_853_343, 97_114
GPU_FLOPS, HOST_STEP_SECONDS = 3.3e14, 0.012  # before scaling; with these, half the steps are bound by the host
FUSED_SHARE = 0.915  # of the official tokens


def contest_like_lengths(seed: int) -> np.ndarray:
    """Log-normal with a heavier tail, and the real count, total and longest."""
    rng = np.random.default_rng(seed)
    lengths = np.exp(0.94 * rng.normal(size=DOCUMENTS) + rng.exponential(0.4, DOCUMENTS))
    lengths = (lengths * TARGETS / lengths.sum()).clip(2, LONGEST)
    lengths[lengths.argmax()] = LONGEST
    return lengths.round().astype(np.int64)


def h100_evaluator(settings: tg.Settings) -> tg.Evaluator:
    """Only its schedule is used, which depends on the memory, the precision and whether layers are compiled."""
    runtime = tg.Runtime(settings.run, torch.device("cpu"))
    runtime.memory = 0.8 * 80e9
    evaluator = tg.Evaluator(tg.GPT(settings.model, torch.bfloat16, tg.Kernels()), True, settings, runtime, [])
    evaluator.compiler = tg.TTTCompiler(enabled=True)
    return evaluator


def unscaled(shape: StepShape, evaluator: tg.Evaluator) -> float:
    return max(HOST_STEP_SECONDS, step_flops(shape, evaluator) / GPU_FLOPS)


def step_seconds(evaluator: tg.Evaluator, lengths: np.ndarray) -> np.ndarray:
    batches = batch_shapes(evaluator, lengths, tg.plan_schedule(evaluator, lengths))
    return np.array([unscaled(shape, evaluator) for batch in batches for shape in batch])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--model-seconds", type=float, default=225, help="if all ranks shared it evenly")
    parser.add_argument("--replay-seconds", type=float, default=129)
    parser.add_argument("--table-seconds", type=float, default=17, help="before the model starts")
    parser.add_argument("--phase-step-seconds", type=float, default=0.25, help="for each step of a phase's SGD")
    parser.add_argument("--draws", type=int, default=10, help="of the lengths; the worst is reported")
    args = parser.parse_args()
    settings = tg.make_settings(tg.requested_variables(os.environ))
    evaluator = h100_evaluator(settings)
    yardstick = h100_evaluator(tg.make_settings(tg.requested_variables({"PRESET": "pr2050"})))

    draws = []
    for seed in range(args.draws):
        lengths = contest_like_lengths(seed)
        scale = args.model_seconds * args.ranks / step_seconds(yardstick, lengths).sum()
        if settings.model.fuse_markers:
            lengths = np.ceil(lengths * FUSED_SHARE).astype(np.int64)
        seconds = step_seconds(evaluator, lengths)
        rates = EvalRates(
            step=lambda shape, scale=scale: scale * unscaled(shape, evaluator),  # type: ignore[misc]
            document=0,
            phase_token=args.phase_step_seconds / tg.PHASE_STEP_TOKENS,
            decode=0,
            query_token=args.table_seconds / TARGETS,
            look_up_token=0,
            replay_until=lambda targets: args.replay_seconds * targets / TARGETS,
        )
        forecast = forecast_evaluation(evaluator, lengths, rates, args.ranks)
        sorted_once = tg.plan_batches(evaluator, lengths, np.arange(DOCUMENTS))
        draws.append(
            {
                "token_passes": int(tg.token_passes(evaluator, lengths).sum()),
                "steps": len(seconds),
                "steps_without_stretches": sum(len(list(evaluator.steps(lengths[batch]))) for batch in sorted_once),
                "host_bound_share": float((seconds == HOST_STEP_SECONDS).mean()),
                **forecast.stages,
                "eval_seconds": forecast.seconds,
                "after_model_over_replay": forecast.stages["after_model"] / forecast.replay_seconds,
            }
        )
    report(max(draws, key=lambda figures: figures["eval_seconds"]))


if __name__ == "__main__":
    main()
