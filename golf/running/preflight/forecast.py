"""From the times of single steps to that of an evaluation, by following its own schedule without doing its work."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import train_gpt as tg
from golf.contest import CONTEST_RANKS


def share_on_eight(parts: int, ranks: int) -> float:
    """Of the time that `ranks` take for equal parts that are dealt out in turn, the share that eight would take."""
    return math.ceil(parts / CONTEST_RANKS) / math.ceil(parts / ranks)


class StepShape(NamedTuple):
    """What the time of an evaluation step depends on."""

    live: int  # documents
    learners: int
    read: int  # tokens of each
    scored: int


def step_flops(shape: StepShape, evaluator: tg.Evaluator) -> float:
    """Of the products. The backward pass costs about one forward pass more, since the weights get no gradient."""
    model = evaluator.model.config
    run = min(shape.read, evaluator.recompute + shape.scored)  # the others are cached
    a_visit = 2 * (model.model_dim + model.kv_dim + model.mlp_dim) + shape.read  # the last term is attention's
    rows = run * len(evaluator.visits) * a_visit + shape.scored * model.vocab_size
    return 2.0 * model.model_dim * shape.live * rows * (2 if shape.learners else 1)


def batch_shapes(evaluator: tg.Evaluator, lengths: np.ndarray, schedule: Any) -> list[list[StepShape]]:
    return [
        [StepShape(live, learners, end - first, end - begin) for (first, begin, end), live, learners in steps]
        for steps in (evaluator.steps(lengths[batch]) for batch in schedule.batches)
    ]


@dataclass(frozen=True)
class EvalRates:
    """All in seconds."""

    step: Callable[[StepShape], float]
    document: float  # to set up and hand in, in a batch
    phase_token: float  # of the SGD between two phases
    decode: float  # the artifact, and reading the split
    look_up_token: float  # of the tables, which the model waits for
    replay_until: Callable[[int], float]  # of the first so many targets; the mixer speeds up as its batches grow


class EvalForecast(NamedTuple):
    stages: dict[str, float]  # seconds, one after the other
    replay_seconds: float  # mostly during the model's stage

    @property
    def seconds(self) -> float:
        return sum(self.stages.values())


def simulate_queue(
    schedule: Any, jobs: Sequence[float], replays: Sequence[float], sgd: Sequence[float], ranks: int
) -> tuple[float, float]:
    """When the last forward pass and the replay end, if the ranks do as in a run.

    `jobs`, `replays` and `sgd` are the seconds of each batch, of each stretch, and of what follows each phase.
    """
    free_at = [0.0] * ranks
    done_at = np.full(len(jobs), math.inf)
    remaining = list(zip(schedule.stretches, replays, strict=True))
    for phase, sgd_seconds in zip(schedule.phases, sgd, strict=True):
        for job in phase.jobs:
            # Rank 0 takes no job while a stretch is ready.
            while np.argmin(free_at) == 0 and done_at[remaining[0][0].jobs].max() <= free_at[0]:
                free_at[0] += remaining.pop(0)[1]
            rank = int(np.argmin(free_at))
            done_at[job] = free_at[rank] = free_at[rank] + jobs[job]
        if phase is not schedule.phases[-1]:
            free_at = [max(free_at) + sgd_seconds] * ranks
    end = free_at[0]
    for stretch, seconds in remaining:
        end = max(end, done_at[stretch.jobs].max()) + seconds
    return float(done_at.max()), float(end)


def forecast_evaluation(evaluator: tg.Evaluator, lengths: np.ndarray, rates: EvalRates, ranks: int) -> EvalForecast:
    schedule = tg.plan_schedule(evaluator, lengths)
    targets_before = np.cumsum([0, *lengths]).tolist()  # by document
    jobs = [
        sum(map(rates.step, shapes)) + len(batch) * rates.document
        for batch, shapes in zip(schedule.batches, batch_shapes(evaluator, lengths, schedule), strict=True)
    ]
    replayed_at = [rates.replay_until(targets_before[stretch.documents.stop]) for stretch in schedule.stretches]
    replays = np.diff(replayed_at, prepend=0).tolist()
    sgd = [rates.phase_token * targets_before[phase.documents.stop] for phase in schedule.phases]
    last_forward, end = simulate_queue(schedule, jobs, replays, sgd, ranks)
    stages = {
        "decode": rates.decode,
        "hint_tables": rates.look_up_token * targets_before[-1],
        "model": last_forward,
        "after_model": end - last_forward,
    }
    return EvalForecast(stages, replayed_at[-1])
