"""The one reader of a run's folder. A counted file is handed out only if it has the hash that result.json names."""

from __future__ import annotations

import json
import math
import re
import shlex
import sys
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

import train_gpt as tg
from golf.stored import fields, optional, read_json

RESULT_FORMAT, AUDIT_FORMAT = 1, 2  # the newest that can be read
Figure: Any = Annotated[float, msgspec.Meta(gt=-1e300, lt=1e300)]  # which NaN is not
Count = Annotated[int, msgspec.Meta(gt=0)]
TOTAL: Any = fields(bpb=Figure, nats=Figure)
RESULT = fields(
    **dict.fromkeys(("val_bpb", "val_loss"), Figure),
    **dict.fromkeys(("prequant_bpb", "train_seconds", "leaked_documents"), Figure | None),
    **dict.fromkeys(("code_bytes", "steps", "scored_documents"), int),
    **dict.fromkeys(("scored_tokens", "scored_bytes"), Count),
    **dict.fromkeys(("scorer", "hardware", "code_sha256", "data_sha256", "doc_order_hash"), str),
    **dict.fromkeys(("full_validation", "within_limits"), bool),
    tokenizer_sha256=str | None,
    scorers=dict[str, TOTAL],
    settings=fields(SEED=int),
    software=fields(python=str, torch=str, attention=str),
    # Results of earlier releases lack these.
    clock_limit_seconds=optional(Figure),
    train_sha256=optional(str),
    text_sha256=optional(str),
    leaked_share=optional(Figure),
    tokenizer_lossy=optional(bool),
    altered_documents=optional(int),
    origin=optional(
        fields(
            training=optional(fields(core_sha256=str, seed=int, hardware=str)),
            export=optional(fields(core_sha256=str)),
        )
    ),
)
# A run under PREQUANT_ONLY has null for these.
EXPORTED = fields(quantized_bpb=Figure, eval_seconds=Figure, model_bytes=int, artifact_bytes=int, artifact_sha256=str)
STAGES = {"prequant": "before quantisation", "quantized": "after quantisation"}  # both without TTT or a scorer
PROBE: Any = fields(name=str, passed=bool)
AUDIT = fields(passed=bool, probes=Annotated[list[PROBE], msgspec.Meta(min_length=1)])
# These say where a run read and wrote, and whose it is. With the seed, they may differ between repeats of one run.
LOCAL_SETTINGS = (
    "SEED DATA_PATH TOKENIZER_PATH RUN_ID ARTIFACT_DIR EXPORT_CHECKPOINT EVAL_ARTIFACT "
    "SUBMISSION_AUTHOR SUBMISSION_GITHUB_ID"
).split()


def lossy_note(data: Mapping[str, Any]) -> str:
    """From a result, or from a description of a tokenizer. Empty unless the tokenizer is known to be lossy."""
    altered = data.get("altered_documents")
    if not (data.get("tokenizer_lossy") or altered):
        return ""
    if altered == 0:
        return "The tokenizer is lossy, but this validation text comes back unchanged from its tokens."
    extent = f" It altered {altered:,} validation documents." if altered else ""
    return f"The tokenizer is lossy: the score is for the normalised text, and not for the original.{extent}"


def parse_settings(values: Mapping[str, Any]) -> tg.Settings:
    """As a launch with these variables would."""
    return tg.make_settings(tg.requested_variables({name: str(value) for name, value in values.items()}))


def stored_fusion(settings: Mapping[str, Any]) -> tg.MarkerFusion:
    """The installed code's, from the settings of a result or an artifact. A run's own script has no say in it."""
    names = ("VOCAB_SIZE", "FUSED_IDS") if settings.get("FUSED_IDS") else ()
    return parse_settings({name: settings[name] for name in names}).model.fusion


def is_record(folder: Path) -> bool:
    return (folder / "package_size.json").exists()


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    result: dict[str, Any]

    @staticmethod
    def open(path: str | Path) -> Run:
        """From its folder, or from its result.json."""
        file = Path(path) if Path(path).is_file() else Path(path, "result.json")
        if not file.exists() or file.suffix != ".json":
            trouble = "is not a result.json, and holds none" if Path(path).exists() else "does not exist"
            raise tg.UserError(f"{path} {trouble}. Name the folder of a finished run.")
        advice = "Use the result.json that the run wrote"
        result = read_json(file, RESULT, advice, RESULT_FORMAT)
        if result["scorer"] != "prequant":
            read_json(file, EXPORTED, advice)
        if result["scorer"] not in result["scorers"]:
            raise tg.UserError(f"{file} has no valid scorer, since it is none of its scorers. {advice}.")
        return Run(file.parent, result)

    @property
    def settings(self) -> dict[str, Any]:
        return self.result["settings"]

    @property
    def seed(self) -> int:
        return self.settings["SEED"]

    @property
    def started_from_file(self) -> bool:
        return bool(self.settings.get("EVAL_ARTIFACT") or self.settings.get("EXPORT_CHECKPOINT"))

    @property
    def prequant_only(self) -> bool:
        return self.result["scorer"] == "prequant"

    @property
    def training_hardware(self) -> str:
        return self.origin("training").get("hardware", self.result["hardware"])

    @property
    def training_seed(self) -> int | None:
        """That of the training behind its model. None if it started from a file of unknown origin."""
        return self.origin("training").get("seed") if self.started_from_file else self.seed

    @property
    def recipe(self) -> dict[str, Any]:
        """The settings that repeats of one run share."""
        return {name: value for name, value in self.settings.items() if name not in LOCAL_SETTINGS}

    @property
    def installed_script(self) -> Any:
        """What this release would count for a run with these settings."""
        return tg.counted_script(parse_settings(self.settings).optional_files)

    @property
    def made_by_installed_code(self) -> bool:
        try:
            return self.result["code_sha256"] == tg.sha256(self.installed_script.packed)
        except tg.UserError:  # this release would refuse its settings
            return False

    @property
    def bpbs(self) -> dict[str, float]:
        """By scorer, leaving out one that stopped before the others, as under PPM_SUBSET_TOKENS."""
        tokens, totals = self.result["scored_tokens"], self.result["scorers"]
        return {name: total["bpb"] for name, total in totals.items() if total.get("tokens", tokens) == tokens}

    @property
    def stage_bpbs(self) -> dict[str, float]:
        """By those of STAGES that it scored."""
        return {stage: bpb for stage in STAGES if (bpb := self.result.get(f"{stage}_bpb")) is not None}

    @property
    def result_sha256(self) -> str:
        """Of its content, however the file is laid out."""
        return tg.sha256(json.dumps(self.result, sort_keys=True).encode())

    def contradictions(self) -> list[str]:
        """The figures that do not follow from the nats and the counts beside them."""
        result = self.result
        nats = {name: total["nats"] for name, total in result["scorers"].items()}
        per_nat = 1 / math.log(2) / result["scored_bytes"]
        pairs = {
            "val_bpb": (result["val_bpb"], nats[result["scorer"]] * per_nat),
            "val_loss": (result["val_loss"], nats[result["scorer"]] / result["scored_tokens"]),
            **{f"the bpb of {name}": (bpb, nats[name] * per_nat) for name, bpb in self.bpbs.items()},
        }
        return [name for name, pair in pairs.items() if not math.isclose(*pair)]

    def caveats(self) -> list[str]:
        """Sentences for whoever reads its score. An earlier release, or a file of unknown origin, recorded less."""
        lacks = {
            "train_sha256": "The result does not name its training data.",
            "tokenizer_lossy": "The result does not say whether its tokenizer is lossy.",
        }
        notes = [lossy_note(self.result), *(note for name, note in lacks.items() if self.result.get(name) is None)]
        return list(filter(None, notes))

    def origin(self, stage: str) -> dict[str, Any]:
        """How the "training" or the "export" was done, by this run or by one it started from. Empty if unknown."""
        return (self.result.get("origin") or {}).get(stage) or {}

    def bpb(self, scorer: str) -> float:
        """By a scorer, or at one of STAGES."""
        known = self.stage_bpbs | self.bpbs
        if scorer not in known:
            raise tg.UserError(f"{self.folder} has no whole score by {scorer}. Use one of: {', '.join(known)}.")
        return known[scorer]

    def stages(self) -> dict[str, float]:
        """The BPB after each stage that ran. The scorer control is named for what it adds to the quantised model."""
        adds = "TTT" if self.settings.get("TTT_ENABLED") else "sliding" if self.settings.get("EVAL_STRIDE") else ""
        stages = {STAGES[stage]: bpb for stage, bpb in self.stage_bpbs.items()}
        if self.prequant_only:
            return stages
        for name, bpb in sorted(self.bpbs.items(), key=lambda scorer: scorer[0] != "control"):
            stages[(adds or name) if name == "control" else f"{adds} + {name}".lstrip()] = bpb
        return stages

    @property
    def record(self) -> Path | None:
        """The record that it is a seed of."""
        parent = self.folder.resolve().parent
        return parent if is_record(parent) else None

    def find(self, name: str) -> Path | None:
        """A file of the run. A record keeps some beside its seeds' folders."""
        in_record = {"train_gpt.packed.py": "train_gpt.py", "train.log": f"train_seed{self.seed}.log"}
        places = [self.folder / name]
        if self.record:
            places.append(self.record / in_record.get(name, name))
        return next(filter(Path.exists, places), None)

    def path(self, name: str, advice: str = "Copy the run's whole folder.") -> Path:
        if not (path := self.find(name)):
            raise tg.UserError(f"{self.folder} has no {name}. {advice}")
        return path

    def tokenizer_path(self, named: str | None = None) -> str:
        """The one that the user names, or the run's copy, or its record's, or its setting, which is usually empty."""
        return named or str(self.find("tokenizer.model") or self.settings["TOKENIZER_PATH"])

    def tokenizer_model(self, data: str | None = None, named: str | None = None) -> bytes:
        """The data is opened only if the run has no copy, since other text may have been prepared in its place."""
        path = self.tokenizer_path(named) or self.dataset(data).tokenizer_path
        model = Path(path).read_bytes() if path and Path(path).is_file() else b""
        if tg.sha256(model) != self.result["tokenizer_sha256"]:
            raise tg.UserError(f"The tokenizer of {self.folder} is not at hand. Name its .model file with --tokenizer.")
        return model

    def dataset(self, data: str | None = None, tokenizer: str | None = None) -> tg.Dataset:
        """Where the user says that it is, or in its record, or where the run read it."""
        data_path = data or str(self.find("validation") or self.settings["DATA_PATH"])
        try:
            dataset = tg.open_dataset(
                tg.RunSettings(data_path=data_path, tokenizer_path=self.tokenizer_path(tokenizer))
            )
        except (tg.UserError, OSError) as error:
            raise tg.UserError(
                f"The data that {self.folder} scored is not at {data_path}. "
                f"Say with --data and --tokenizer where it is now. ({error})"
            ) from None
        if len({dataset.tokenizer_sha256, self.result["tokenizer_sha256"]} - {None}) > 1:
            raise self.other_data(dataset)
        return dataset

    def splits(self, dataset: tg.Dataset) -> tuple[tg.Split, tg.Split]:
        """The whole validation split in the data set's tokens, and what the run scored of it in the model's."""
        whole = tg.load_validation(dataset, self.settings["VOCAB_SIZE"])
        scored = whole.head(self.settings["VAL_DOCS"], self.settings.get("VAL_TOKENS", 0))
        if tg.sha256(scored.tokens) != self.result["data_sha256"]:
            raise self.other_data(dataset)
        tg.check_ids_are_free(scored.tokens, self.fusion, dataset.folder)
        return whole, scored.fused(self.fusion)

    @property
    def fusion(self) -> tg.MarkerFusion:
        return stored_fusion(self.settings)

    def other_data(self, dataset: tg.Dataset) -> tg.UserError:
        return tg.UserError(f"{dataset.folder} is not the data that {self.folder} scored. Name that with --data.")

    def other_file(self, name: str) -> tg.UserError:
        return tg.UserError(f"{self.folder / name} is not the file that result.json describes. Copy it again.")

    def checked(self, name: str, hash_field: str) -> bytes:
        content = self.path(name, "Copy the run's whole folder, or record it with --weights.").read_bytes()
        if tg.sha256(content) != self.result[hash_field]:
            raise self.other_file(name)
        return content

    def require_model(self) -> None:
        if self.prequant_only:
            checkpoint = self.settings.get("EXPORT_CHECKPOINT") or self.folder / "checkpoint.pt"
            # The checkpoint holds the other settings. A preset would override those that the user had changed.
            defaults = tg.Settings().variables("run")
            changed = {name for name, usual in defaults.items() if self.settings.get(name, usual) != usual}
            kept = sorted(changed - {"PRESET", "RUN_ID", "ARTIFACT_DIR", "PREQUANT_ONLY"})
            variables = {"EXPORT_CHECKPOINT": checkpoint} | {name: self.settings[name] for name in kept}
            prefix = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in variables.items())
            raise tg.UserError(
                f"{self.folder} stopped before quantisation (PREQUANT_ONLY), so it has no model.golf. "
                f"This makes a run that has one: {prefix} python train_gpt.py"
            )

    def artifact(self) -> bytes:
        self.require_model()
        return self.checked("model.golf", "artifact_sha256")

    def code(self) -> bytes:
        """The counted, self-extracting script."""
        return self.checked("train_gpt.packed.py", "code_sha256")

    def source(self) -> bytes:
        """The readable script that ran: the run's own copy, or else the installed one if it packs to the same bytes."""
        if "source_sha256" in self.result and self.find("train_gpt.readable.py"):
            return self.checked("train_gpt.readable.py", "source_sha256")
        if self.made_by_installed_code:
            return self.installed_script.readable
        raise tg.UserError(
            f"{self.folder} has no train_gpt.readable.py, and other code than {tg.__file__} made it. "
            "Repeat the run, or score its model.golf again with EVAL_ARTIFACT."
        )

    def log(self) -> str:
        return self.path("train.log").read_text(encoding="utf-8-sig", errors="replace")

    def losses(self) -> dict[int, float]:
        """The logged training loss by step. Of a step that a resumed run took twice, the later."""
        found = re.findall(r"^step:(\d+)/\d+ train_loss:(\d+\.\d+) ", self.log(), re.MULTILINE)
        return dict(sorted({int(step): float(loss) for step, loss in found}.items()))

    def read_documents(self, scorer: str) -> tuple[np.ndarray, np.ndarray]:
        """Each document's nats under the scorer, and its bytes, whether or not they add up to the result's."""
        path = self.path("documents.npz", "To get one, score its model.golf again with EVAL_ARTIFACT.")
        try:
            with np.load(path) as stored:
                if scorer in STAGES and scorer not in stored:  # an earlier release's, or another run did the export
                    raise tg.UserError(f"{path} has no column {scorer}.")
                nats, sizes = stored[scorer], stored["bytes"]
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
            raise self.other_file(path.name) from None
        if not nats.shape == sizes.shape == (self.result["scored_documents"],):
            raise self.other_file(path.name)
        return nats, sizes

    def documents_add_up(self, scorer: str) -> bool:
        if scorer in STAGES:
            nats = self.bpb(scorer) * math.log(2) * self.result["scored_bytes"]
        else:
            nats = self.result["scorers"][scorer]["nats"]
        return math.isclose(self.read_documents(scorer)[0].sum(), nats)

    def documents(self, scorer: str) -> tuple[np.ndarray, np.ndarray]:
        if scorer != "prequant":
            self.require_model()
        if not self.documents_add_up(scorer):
            raise self.other_file("documents.npz")
        return self.read_documents(scorer)

    def audit(self) -> dict[str, Any] | None:
        """What `golf audit` found, or None if it has not seen this result. Format 1 names only the two files."""
        path = self.folder / "audit.json"
        if not path.exists():
            return None
        audit = read_json(path, AUDIT, "Run `golf audit` again", AUDIT_FORMAT)
        same_files = all(audit.get(name) == self.result[name] for name in ("artifact_sha256", "code_sha256"))
        same_result = audit["format"] == 1 or audit.get("result_sha256") == self.result_sha256
        return audit if same_files and same_result else None


def find_runs(paths: Sequence[str | Path]) -> list[Run]:
    """Each path is a run, or a folder of runs such as a record or one combination of a sweep."""
    runs = []
    for path in map(Path, paths):
        inside = [] if (path / "result.json").exists() else sorted(path.glob("*/result.json"))
        if not inside and not (path / "result.json").exists() and (deeper := sorted(path.glob("*/*/result.json"))):
            raise tg.UserError(f"{path} holds folders of runs. Name one, such as {deeper[0].parent.parent}.")
        runs += [Run.open(found) for found in inside or [path]]
        for log in sorted(path.glob("*/train.log")) if inside else []:
            if not log.with_name("result.json").exists():  # a seed left out in silence would flatter the mean
                print(f"note: {log.parent} is unfinished, and is left out.", file=sys.stderr)
    return runs
