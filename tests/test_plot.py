"""golf plot draws by arm, and draws what there is so far."""

import json

import pytest
from matplotlib.colors import to_rgb
from support import ROOT, run_here
from watched import golf as golf
from watched import metrics_of, write_metrics
from watched import variant as variant

import train_gpt as tg
from golf.reporting import plot
from golf.reporting.arms import read_arms
from golf.reporting.byte_shares import byte_shares

CONTEST_LOG = """seed:{seed}
step:1/20000 train_loss:6.9357 train_time:20ms step_avg:20.00ms
step:5/20000 train_loss:5.5000 train_time:200ms step_avg:40.00ms
final_int8_zlib_roundtrip_exact val_loss:2.07269931 val_bpb:1.22436570
"""


class Picture:
    def __init__(self, *paths):
        figure = plot.draw(read_arms(paths))
        self.panels = {axes.get_label(): axes for axes in figure.axes}
        self.legend = [text.get_text() for text in figure.legends[0].texts]

    def curves(self, arm, panel="losses"):
        lines = [line for line in self.panels[panel].lines if line.get_marker() == "o"]
        return [list(line.get_ydata()) for line in lines if to_rgb(line.get_color()) == to_rgb(plot.colour(arm))]

    def means(self, arm, panel="stages"):
        return [text.get_text() for text in self.panels[panel].texts if text.get_color() == plot.colour(arm)]


def test_each_arm_has_its_colour_its_label_and_its_own_mean(variant, smoke_run, tmp_path):
    for seed, luck in ((1, 0.0), (2, 0.5)):
        variant(f"sweep/a/seed{seed}", luck, SEED=seed, MATRIX_LR=0.02)
        variant(f"sweep/b/seed{seed}", luck + 0.01, SEED=seed, MATRIX_LR=0.03)
    picture = Picture(tmp_path / "sweep")
    assert picture.legend == [
        "MATRIX_LR=0.02   (sweep/a: 2 seeds, 8 steps)",
        "MATRIX_LR=0.03   (sweep/b: 2 seeds, 8 steps)",
    ]
    assert picture.curves(0)[0] == pytest.approx(smoke_run.losses, abs=1e-5) and len(picture.curves(1)) == 2
    prequant = smoke_run.result["prequant_bpb"]
    assert [picture.means(arm)[0] for arm in (0, 1)] == [f"{prequant + 0.25:.4f}", f"{prequant + 0.26:.4f}"]
    # Seed by seed, a difference shows although the seeds differ by fifty times as much.
    assert picture.curves(1, "losses less") == [pytest.approx([0.01] * 8)] * 2
    assert picture.means(1, "stages less")[:2] == ["+0.0100", "+0.0000"]


def test_a_run_that_is_still_going_joins_its_own_arm(variant, tmp_path):
    variant("base/seed1", SEED=1)
    variant("idea/seed1", SEED=1, changes={"code_sha256": "edited"})
    variant("idea/seed2", SEED=2, steps=3, changes={"code_sha256": "edited"})
    variant("other/seed1", SEED=1, steps=5, MATRIX_LR=0.5)
    (tmp_path / "other/seed2").mkdir()
    (tmp_path / "other/seed2/sweep.json").write_text("{}")  # launched, and has written nothing yet
    picture = Picture(tmp_path)
    assert [list(map(len, picture.curves(arm))) for arm in range(3)] == [[8], [8, 3], [5]]
    assert "other code" in picture.legend[1] and "2 seeds, 1 unfinished" in picture.legend[1]
    assert picture.legend[2].startswith("MATRIX_LR=0.5   (") and len(picture.legend) == 3
    assert list(Picture(tmp_path / "other").panels) == ["losses"]


def test_long_runs_are_smoothed_and_an_early_gap_does_not_hide_a_late_one(variant):
    a, b = variant("a"), variant("b", MATRIX_LR=0.5)
    noisy = {step: 3 + (-1) ** step for step in range(1, 1001)}
    write_metrics(a, [{"step": step, "loss": loss} for step, loss in noisy.items()])
    write_metrics(b, [{"step": step, "loss": loss + 0.01 + (step < 50)} for step, loss in noisy.items()])
    picture = Picture(a, b)
    assert picture.curves(0) == [[3] * 50] and 0.01 < picture.panels["losses less"].get_ylim()[1] < 0.02


def test_contest_logs_lie_beside_ours_with_a_caution(variant, smoke_run, tmp_path):
    (tmp_path / "theirs").mkdir()
    for seed in (1, 2):
        (tmp_path / f"theirs/train_seed{seed}.log").write_text(CONTEST_LOG.format(seed=seed))
    picture = Picture(variant("ours"), tmp_path / "theirs")
    assert picture.curves(1) == [[6.9357, 5.5]] * 2 and set(picture.means(1)) == {"1.2244"}
    assert picture.legend[1].startswith("contest log") and list(picture.panels) == ["losses", "stages", "bytes"]
    assert "its own tokens" in picture.legend[2] and "different text" in picture.legend[3]
    contests_split = {"scored_documents": 50_000, "scored_bytes": 151_080_000}
    on_one_split = Picture(tmp_path / "theirs/train_seed1.log", variant("b", changes=contests_split))
    assert on_one_split.means(1, "stages less")[-1] == f"{smoke_run.result['val_bpb'] - 1.2243657:+.4f}"


def test_losses_of_other_tokens_are_not_subtracted(variant):
    picture = Picture(variant("a"), variant("b", TRAIN_BATCH_TOKENS=2048))
    assert "losses less" not in picture.panels and "not of the same tokens" in picture.legend[2]


def test_the_bytes_add_up_and_a_name_stays_text(golf, variant, smoke_run, tmp_path):
    folder = variant("_$a^$")
    widths = [1000 * bar.get_width() for bar in Picture(folder).panels["bytes"].patches]
    assert sum(widths) == pytest.approx(smoke_run.result["artifact_bytes"]) and min(widths) > 0 and len(widths) > 4
    golf("plot", folder / "result.json", "--out", "new/plot.svg")
    assert "_$a^$" in (tmp_path / "new/plot.svg").read_text()


def test_a_run_that_stopped_before_quantising_is_drawn_and_tracked(golf, data, tmp_path):
    early = run_here(tmp_path / "early", DATA_PATH=data, PREQUANT_ONLY=1, ITERATIONS=2, NUM_LOOPS=0, NUM_LAYERS=2)
    picture = Picture(early.folder)
    assert list(picture.panels) == ["losses", "stages"] and picture.means(0) == [f"{early.result['val_bpb']:.4f}"]
    assert "early has finished" in golf("track", "early")
    later = run_here(tmp_path / "later", DATA_PATH=data, EXPORT_CHECKPOINT=early.folder / "checkpoint.pt")
    ((curve,),) = read_arms([early.folder, later.folder])
    assert curve.path == later.folder and list(curve.losses.values()) == [line["loss"] for line in early.metrics]


def test_a_model_that_only_its_own_script_can_read_is_one_bar(variant, monkeypatch):
    folder = variant("idea")
    monkeypatch.delitem(tg.DECLARED, "MATRIX_LR")  # as if the idea had added it
    assert len(Picture(folder).panels["bytes"].patches) == 2


@pytest.mark.parametrize("folder", ["format1", "format2"])
def test_each_kind_of_matrix_is_charged_its_bytes_under_either_quantiser(folder):
    artifact = (ROOT / "tests" / folder / "model.golf").read_bytes()
    shares = byte_shares(artifact)
    assert set(shares) >= {"embedding", "mlp_up", "query"} and "stream" not in shares
    assert sum(shares.values()) == len(artifact) and min(shares.values()) > 0 and shares["mlp_up"] > shares["key"]


def test_runs_of_earlier_releases_are_drawn(golf):
    assert "has no train.log" in golf("plot", *(ROOT / "tests" / f"format{number}" for number in (1, 2, 3)))
    picture = Picture(*ROOT.glob("records/*/*Demo*"))  # whose losses are in the record's logs
    assert len(picture.curves(0)) == len(picture.curves(1)) == 3 and "baseline: 3 seeds" in picture.legend[0]
    assert len(picture.panels["bytes"].patches) > 4  # from the one seed that has its model


def test_metrics_saved_on_windows_read_the_same(variant):
    folder = variant("run")
    expected = Picture(folder).curves(0)
    lines = "\r\n\r\n".join(map(json.dumps, metrics_of(folder)))
    (folder / "metrics.jsonl").write_bytes(lines.encode("utf-8-sig"))
    assert Picture(folder).curves(0) == expected


def test_mistakes_are_named(golf, variant, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("no log")
    write_metrics(variant("damaged"), [{"step": 1, "loss": 2.0}, {"step": 2}])
    variant("begun", steps=0)
    mistakes = {
        "nowhere": "does not exist",
        "empty": "holds no run",
        "notes.txt": "has no line with a train_loss",
        "damaged": "Line 2 of damaged/metrics.jsonl",
        "begun": "has taken a step yet",
    }
    for path, message in mistakes.items():
        assert message in golf("plot", path, status=2)
    assert "names no picture format" in golf("plot", "begun", "--out", "plot.gif", status=2)
