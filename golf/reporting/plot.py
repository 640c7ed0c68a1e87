"""Draw loss curves and the BPB by stage, with one colour for each arm, and where the first run's bytes go.
An arm is the runs that differ only in their seeds. A run that is still going is drawn as far as it has got."""

import argparse
import math
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

import train_gpt as tg
from golf.reporting.arms import Arm, Curve, label, read_arms, read_the_same_batches, scored_the_same_text
from golf.reporting.byte_shares import byte_shares
from golf.runs import Run

FORMATS = (".png", ".svg", ".pdf")
MOST_POINTS = 50  # of a curve; each is the mean of its steps, which takes out the noise of single batches
WIDTHS = {"losses": 3, "stages": 2.2, "bytes": 1.6}
STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "figure.constrained_layout.w_pad": 0.1,
    "figure.constrained_layout.h_pad": 0.08,
    "grid.color": "0.9",
    "text.parse_math": False,  # a folder's name may hold a $
}
Key = TypeVar("Key", int, str)  # a step or a stage
ByArm = Sequence[Sequence[Mapping[Key, float]]]  # and then by run


def note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)


def colour(arm: int) -> Any:
    """The ten usual colours, and then their lighter forms."""
    return matplotlib.colormaps["tab20"]((2 * arm + arm // 10) % 20)


def means(runs: Sequence[Mapping[Key, float]]) -> dict[Key, float]:
    keys = dict.fromkeys(key for run in runs for key in run)
    return {key: statistics.fmean(run[key] for run in runs if key in run) for key in keys}


def gaps(
    arms: Sequence[Arm], figures: Callable[[Curve], Mapping[Key, float]], compare: Callable[[Curve, Curve], bool]
) -> ByArm[Key]:
    """Each later run's figures less those of the first arm's run of the same seed, or else less that arm's mean."""
    first = [curve for curve in arms[0] if figures(curve)]
    by_seed = {curve.seed: figures(curve) for curve in first}
    mean = means(list(by_seed.values()))

    def gap(curve: Curve) -> dict[Key, float]:
        if not (first and figures(curve) and compare(first[0], curve)):
            return {}
        baseline = by_seed.get(curve.seed, mean)
        return {key: value - baseline[key] for key, value in figures(curve).items() if key in baseline}

    return [[gap(curve) for curve in arm if arm is not arms[0]] for arm in arms]


def smoothed(losses: Mapping[int, float], width: int) -> np.ndarray:
    """Rows of a step and a loss: the means over every `width` steps."""
    points = np.array(list(losses.items()))
    _, starts = np.unique((points[:, 0] - 1) // width, return_index=True)
    *groups, _ = np.split(points, starts[1:])
    last = points[points[:, 0] > points[-1, 0] - width]  # as wide as the others, or the end would be the noisiest
    return np.array([group.mean(0) for group in (*groups, last)])


def draw_losses(axes: Axes, arms: ByArm[int], title: str, in_view: Sequence[float] = ()) -> None:
    """Scaled to all but the first tenth of each curve, since the first steps would dwarf the rest."""
    last_step = max(max(losses, default=0) for arm in arms for losses in arm)
    is_dense = any(len(losses) > MOST_POINTS for arm in arms for losses in arm)  # a log has only some steps
    width = math.ceil(last_step / MOST_POINTS) if is_dense else 1
    late = list(in_view)
    for number, arm in enumerate(arms):
        for steps, losses in (smoothed(losses, width).T for losses in arm if losses):
            axes.plot(steps, losses, "o-", color=colour(number), linewidth=1, markersize=4, markevery=[-1], alpha=0.85)
            late += losses[(steps >= steps[-1] / 10) & np.isfinite(losses)].tolist()
    if late and (margin := 0.2 * np.ptp(late)):
        axes.set_ylim(min(late) - margin / 2, max(late) + margin)
    axes.set(title=title, xlabel="step", ylabel="nats a token" + f", in means of {width} steps" * (width > 1))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    axes.grid()


def draw_stages(axes: Axes, arms: ByArm[str], stages: Sequence[str], title: str, form: str) -> None:
    """Dots and not bars, since the differences are far smaller than the scores. Each arm has a lane in each row."""
    drawn = [number for number, arm in enumerate(arms) if any(arm)]
    for lane, number in enumerate(drawn):
        for stage, mean in means(arms[number]).items():
            height = stages.index(stage) + 0.8 * ((lane + 0.5) / len(drawn) - 0.5)
            bpbs = [run[stage] for run in arms[number] if stage in run]
            axes.plot(bpbs, [height] * len(bpbs), "o", color=colour(number), markersize=4.5, alpha=0.8)
            beside = axes.get_yaxis_transform()
            axes.text(1.02, height, format(mean, form), va="center", color=colour(number), size=9, transform=beside)
    axes.set(title=title, xlabel="bits a byte; each arm's mean is on the right")
    axes.set_yticks(range(len(stages)), stages)
    axes.set_ylim(len(stages) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.grid(axis="x")
    for row in range(1, len(stages)):
        axes.axhline(row - 0.5, color="0.9", linewidth=0.8)


def draw_bytes(axes: Axes, run: Run, arm: int) -> None:
    try:
        shares = byte_shares(run.artifact())
    except tg.UserError as error:  # a record may lack the file, and an idea's script may be needed to read it
        note(f"The model is drawn as one bar. {error}")
        shares = {"model": run.result["model_bytes"]}
    shares["code"] = run.result["code_bytes"]
    total = run.result["artifact_bytes"]
    bars = axes.barh(list(shares), [size / 1000 for size in shares.values()], color=colour(arm))
    axes.bar_label(bars, [f"{size / total:.1%}" for size in shares.values()], padding=3)
    axes.set(title=f"Where {total:,} bytes go", xlabel=f"kB, with seed {run.seed}")
    axes.invert_yaxis()
    axes.margins(x=0.3)


def stages_in_order(curves: Sequence[Curve]) -> list[str]:
    longest_first = sorted((curve.stages for curve in curves), key=len, reverse=True)
    found = dict.fromkeys(stage for stages in longest_first for stage in stages)
    return sorted(found, key=lambda stage: stage == "final")


def cautions(curves: Sequence[Curve]) -> list[str]:
    """What a reader of the picture alone would get wrong."""
    trained = [curve for curve in curves if curve.losses]
    scored = [curve for curve in curves if curve.stages]
    ours = [curve for curve in trained if curve.run]
    rules = {
        "A contest log's losses are of its own tokens and batches, so they need not compare with ours.": (
            0 < len(ours) < len(trained)
        ),
        "The arms' losses are not of the same tokens, so they do not compare step by step.": (
            not all(read_the_same_batches(ours[0], curve) for curve in ours)
        ),
        "The arms scored different text, so their BPB does not compare.": (
            not all(scored_the_same_text(scored[0], curve) for curve in scored)
        ),
        "Runs that end at different steps have different rates at one step, so judge them by their BPB.": (
            len({max(curve.losses) for curve in ours if not curve.is_unfinished}) > 1
        ),
    }
    return [caution for caution, applies in rules.items() if applies]


def draw(arms: Sequence[Arm]) -> Figure:
    curves = [curve for arm in arms for curve in arm]
    stages = stages_in_order(curves)
    loss_gaps = gaps(arms, lambda curve: curve.losses, read_the_same_batches)
    stage_gaps = gaps(arms, lambda curve: curve.stages, scored_the_same_text)
    runs = [(curve.run, number) for number, arm in enumerate(arms) for curve in arm if curve.run]
    exported = [(run, number) for run, number in runs if run.result.get("artifact_bytes")]
    exported.sort(key=lambda pair: not pair[0].find("model.golf"))  # a record's baseline has none
    columns = {
        "losses": any(curve.losses for curve in curves),
        "stages": stages,
        "bytes": exported,
    }
    has_gaps = {"losses": any(map(any, loss_gaps)), "stages": any(map(any, stage_gaps))}
    top = [name for name, has_figures in columns.items() if has_figures]
    rows = [top]
    if any(has_gaps.values()):
        rows.append([f"{name} less" if has_gaps.get(name) else "." for name in top])

    remarks = cautions(curves)
    row_height = max(3.4, 1 + 0.17 * len(arms) * len(stages))
    size = (max(9, 4.6 * len(top)), len(rows) * row_height + 0.23 * (len(arms) + len(remarks)))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplot_mosaic(rows, width_ratios=[WIDTHS[name] for name in top])  # type: ignore[arg-type]
    if "losses" in panels:
        draw_losses(panels["losses"], [[curve.losses for curve in arm] for arm in arms], "Training loss")
    if "losses less" in panels:
        draw_losses(panels["losses less"], loss_gaps, "Loss less the first arm's, seed by seed", in_view=[0])
        panels["losses less"].axhline(0, color=colour(0), linewidth=1, zorder=1)
        panels["losses less"].set_xlim(panels["losses"].get_xlim())
    if "stages" in panels:
        subset = ", on a subset" * any(run.result.get("full_validation") is False for run, _ in runs)
        scores = [[curve.stages for curve in arm] for arm in arms]
        draw_stages(panels["stages"], scores, stages, f"BPB by stage{subset}", ".4f")
    if "stages less" in panels:
        draw_stages(panels["stages less"], stage_gaps, stages, "BPB less the first arm's, seed by seed", "+.4f")
        panels["stages less"].axvline(0, color=colour(0), linewidth=1, zorder=1)
    if "bytes" in panels:
        draw_bytes(panels["bytes"], *exported[0])

    keys = [Line2D([], [], color=colour(number), marker="o") for number in range(len(arms))]
    keys += [Line2D([], [], linestyle="none") for _ in remarks]
    figure.legend(keys, [*(label(arm, arms) for arm in arms), *remarks], loc="outside lower left", frameon=False)
    return figure


def run(args: argparse.Namespace) -> int:
    if args.out.suffix.lower() not in FORMATS:
        raise tg.UserError(f"--out {args.out} names no picture format. End it with one of: {', '.join(FORMATS)}.")
    arms = read_arms(args.runs)
    for curve in (curve for arm in arms for curve in arm if not curve.losses):
        has_log = not curve.run or curve.run.find("train.log")
        note(f"{curve.path} has no {'training losses' if has_log else 'train.log'}.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(STYLE):
        draw(arms).savefig(args.out, dpi=120, bbox_inches="tight")  # a long label widens the picture
    print(f"Wrote {args.out}")
    return 0
