"""A run in miniature: its own script, settings and ranks with a narrow model, from a twin's data to a result."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

import train_gpt as tg
from golf import contest
from golf.preparing.dataset import write_manifest
from golf.preparing.tokenizer import Tokenizer
from golf.proving import rig
from golf.proving.entry import NARROW
from golf.proving.subject import most_ranks
from golf.proving.twins import Twin, make_twins
from golf.runs import Run

ON_ANY_CPU = {"DTYPE": "float32", "ATTENTION_KERNEL": "auto", "MEMORY_GB": 0}
FROM_SCRATCH = {"EXPORT_CHECKPOINT": "", "EVAL_ARTIFACT": "", "SUBMISSION_SIZE_CAP": contest.SIZE_CAP}
LEAST_STEPS = 64  # under a budget, so that the last one begins as near the clock's end as the run's did
FEW_STEPS = 8
SPARE_STEPS = 3  # that the script leaves of its budget, for the step under way and for calibration
SHORT_ROW, LONG_ROW = 16, 256  # tokens of a micro-batch
LEAST_VALIDATION_ROW = 1024  # tokens; a slip that cuts the validation text into rows must get some
UNBANDED_SEQ_LEN = 1024  # compiled with short segments, a CPU needs an optional file that the run may not have counted
# The folders that a miniature leaves, and what each stands for.
FINISHED = {"whole": "over the run's schedule", "resumed": "in a resumed run", "exported": "from a checkpoint"}


@dataclass(frozen=True)
class Miniature:
    run: Run
    tokenizer_path: str
    has_manifest: bool

    @property
    def ranks(self) -> int:
        return min(contest.CONTEST_RANKS, most_ranks(self.run.training_hardware))

    def twins(self) -> tuple[Twin, Twin]:
        settings = self.run.settings
        row = max(settings["TRAIN_SEQ_LEN"], LEAST_VALIDATION_ROW)
        return make_twins(settings["VOCAB_SIZE"], self.run.fusion, validation_tokens=2 * row)

    def prepare(self, twin: Twin, folder: Path) -> None:
        (folder / "data").mkdir(parents=True)
        twin.write(folder / "data")
        if self.has_manifest:  # which a script may take its list of shards from
            write_manifest(folder / "data", Tokenizer(Path(self.tokenizer_path).read_bytes()), {})
        (folder / "train_gpt.py").write_bytes(self.run.code())


class Player:
    """One rank's part in a miniature's starts, in a folder that has been prepared."""

    def __init__(self, miniature: Miniature, twin: Twin, folder: Path, rank: int) -> None:
        self.result = miniature.run.result
        self.ranks = miniature.ranks
        self.twin = twin
        self.folder = folder
        self.rank = rank
        self.script = rig.fresh_script(folder / "train_gpt.py")
        self.settings = miniature.run.settings
        self.paths = {"DATA_PATH": folder / "data", "TOKENIZER_PATH": miniature.tokenizer_path}
        self.starts = 0

    def play(self) -> None:
        self.whole_schedule()
        self.broken_run()

    def whole_schedule(self) -> None:
        """Every step number, micro-batch and reading of the clock that the run had, and then its way of scoring."""
        settings = self.settings
        steps = min(settings["ITERATIONS"], max(self.result["steps"], LEAST_STEPS))
        changes = {
            "TRAIN_BATCH_TOKENS": SHORT_ROW * settings["MICRO_BATCHES"],
            "PHASED_TTT_PREFIX_DOCS": min(settings["PHASED_TTT_PREFIX_DOCS"], 1),
            "ARTIFACT_DIR": self.folder / "whole",
        }
        self.start(changes, rig.Rig(self.twin, self.pass_seconds(steps, settings["MICRO_BATCHES"]), one_layer=True))

    def broken_run(self) -> None:
        """What the run may have done besides: compiling, validating, resuming, and exporting its checkpoint again."""
        resumed = self.folder / "resumed"
        pace = self.pass_seconds(FEW_STEPS, self.ranks)
        changes = {
            "ITERATIONS": FEW_STEPS,
            "MICRO_BATCHES": self.ranks,
            "TRAIN_BATCH_TOKENS": LONG_ROW * self.ranks,
            "GPTQ_CALIBRATION_BATCHES": 1,
            "COMPILE": "on",
            "TRAIN_SEQ_LEN": max(self.settings["TRAIN_SEQ_LEN"], UNBANDED_SEQ_LEN),
            "WARMUP_STEPS": 1,
            "VAL_LOSS_EVERY": 2,
            "SAVE_EVERY_SECONDS": 2.5 * pace,
            "VAL_DOCS": 2,
            "TTT_ENABLED": False,
            "ARTIFACT_DIR": resumed,
        }
        self.start(changes, rig.Rig(self.twin, pace, killed_once_written=resumed / "progress.bin"))
        self.start(changes, rig.Rig(self.twin, pace))

        changes |= {"EXPORT_CHECKPOINT": resumed / "checkpoint.pt", "ARTIFACT_DIR": self.folder / "exported"}
        if self.filled_its_cap():  # then the quantiser must search here too
            sizes = json.loads((resumed / "result.json").read_bytes())
            changes["SUBMISSION_SIZE_CAP"] = sizes["artifact_bytes"] - sizes["model_bytes"] // 20
        self.start(changes, rig.Rig(self.twin, pace))

    def filled_its_cap(self) -> bool:
        is_full = self.result["artifact_bytes"] > 0.99 * self.settings["SUBMISSION_SIZE_CAP"]
        return is_full and self.settings["QUANTIZER"] == "trellis"

    def pass_seconds(self, steps: int, micro_batches: int) -> float:
        """The pace at which so many steps just fit the run's budget, or else outlast its training."""
        budget = self.settings["MAX_WALLCLOCK_SECONDS"]
        seconds = budget - self.settings["GPTQ_RESERVE_SECONDS"] if budget else 2 * self.result["train_seconds"]
        return seconds / (steps + SPARE_STEPS) / math.ceil(micro_batches / self.ranks)

    def start(self, changes: dict[str, Any], with_rig: rig.Rig) -> None:
        variables = self.settings | NARROW | ON_ANY_CPU | FROM_SCRATCH | self.paths | changes
        self.starts += 1
        if self.ranks > 1:  # the script ends the group, so each start needs a new one
            store = self.folder / f"store{self.starts}"
            dist.init_process_group("gloo", init_method=store.as_uri(), rank=self.rank, world_size=self.ranks)
        try:
            rig.start(self.script, variables, with_rig)
        except tg.RunError:
            last_file = "train_gpt.packed.py" if "EXPORT_CHECKPOINT" in changes else "result.json"
            if not (changes["ARTIFACT_DIR"] / last_file).exists():  # one that is over its cap has made its files
                raise
        if self.ranks > 1 and dist.is_initialized():  # it was killed
            dist.destroy_process_group()
