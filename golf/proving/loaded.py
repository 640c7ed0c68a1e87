"""The code that a run counted, loaded as a module, with its model and the text that it scored."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

import train_gpt as tg
from golf.runs import Run

Nats = dict[str, np.ndarray]  # by scorer
# Sums in float32 agree to this whatever their batches. bfloat16 and the fast kernels round far more coarsely.
FLOAT32_TOLERANCE, BFLOAT16_TOLERANCE = 1e-4, 5e-3
LEAST_ACTION = 1e-6  # nats: a scorer acts where it is further than this from control


@functools.cache
def load_script(code: bytes) -> Any:
    """Execute a script as a module, which stops short of its main."""
    script = ModuleType(f"train_gpt_{tg.sha256(code)[:16]}")
    sys.modules[script.__name__] = script  # dataclasses and numba look a module up by its name
    exec(compile(code, "train_gpt.packed.py", "exec", dont_inherit=True), vars(script))
    vars(script).update(RunError=tg.RunError, UserError=tg.UserError)  # so that golf reports its errors as its own
    return script


class Entry:
    """A script with its artifact. It scores in float32 with the plain kernels, so that rounding cannot hide a fault."""

    def __init__(self, code: bytes, artifact: bytes, variables: Mapping[str, Any], spellings: Sequence[bytes]) -> None:
        script = self.script = load_script(code)
        self.card, arrays = script.unpack_artifact(artifact)
        self.variables = {**self.card.settings, **variables, "DTYPE": "float32", "COMPILE": "off"}
        self.settings, self.spellings = script.make_settings(self.variables), spellings
        if self.settings.score.reads_spellings and not spellings:
            raise tg.UserError("This scorer needs the tokenizer. Name its .model file with --tokenizer.")
        self.runtime = script.Runtime(self.settings.run, script.Runtime.connect())
        self.model = script.load_model(self.card, script.dequantize(arrays), self.runtime)
        self.guests: dict[str, Callable[[Any], Any]] = {}  # scorers from outside the script, each made from a setup

    def evaluator(self, **changes: Any) -> Any:
        """A new one for each pass, since a pass leaves adapted weights behind."""
        settings = self.script.make_settings(self.variables | changes)
        evaluator = self.script.Evaluator(self.model, self.card.looped, settings, self.runtime, self.spellings)
        own_scorers = evaluator.make_scorers

        def with_guests(capacity: int) -> Any:
            scorers = own_scorers(capacity)
            setup = self.script.ScorerSetup(settings.score, self.spellings, capacity, self.runtime.device)
            scorers.by_name |= {name: make(setup) for name, make in self.guests.items()}
            return scorers

        evaluator.make_scorers = with_guests
        return evaluator

    def split(self, tokens: np.ndarray) -> Any:
        return self.script.Split(tokens.astype(np.uint16), np.ones(len(tokens) - 1, np.uint16))

    def nats(self, tokens: np.ndarray, **changes: Any) -> Nats:
        """The ordinary batched evaluation."""
        return self.evaluator(**changes).nats(self.split(tokens))


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder; its train_gpt.packed.py is executed")
    parser.add_argument("--data", metavar="DIR", help="the run's data, if it has moved (default: its DATA_PATH)")
    parser.add_argument("--tokenizer", metavar="FILE", help="likewise (default: its TOKENIZER_PATH, or the data's own)")


def positive(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)


@dataclass(frozen=True)
class Subject:
    """A run under examination. Its data is read by the installed code, so the run's own has no say in the text."""

    run: Run
    dataset: tg.Dataset
    tokenizer_path: str  # empty if there is none at hand
    whole: tg.Split
    scored: tg.Split

    @staticmethod
    def open(args: argparse.Namespace) -> Subject:
        run = Run.open(args.run)
        if "source_sha256" not in run.result:  # it came with the interface that proof and audit drive
            raise tg.UserError(
                f"{run.folder} was made by an earlier release, whose script cannot be driven token by token. Score it "
                f"again with `EVAL_ARTIFACT={run.folder / 'model.golf'} DATA_PATH=... ARTIFACT_DIR=NEW python "
                "train_gpt.py`, and name NEW."
            )
        paths = {"data_path": args.data or run.settings["DATA_PATH"]}
        paths["tokenizer_path"] = args.tokenizer or run.settings["TOKENIZER_PATH"]
        try:
            dataset = tg.open_dataset(dataclasses.replace(tg.RunSettings(), **paths))
        except (tg.UserError, OSError) as error:
            raise tg.UserError(f"{error} Here, --data and --tokenizer say where the run's data is now.") from None
        whole = tg.load_validation(dataset, run.settings["VOCAB_SIZE"])
        scored = whole.head(run.settings["VAL_DOCS"], run.settings["VAL_TOKENS"])
        tokenizers = {dataset.tokenizer_sha256, run.result["tokenizer_sha256"]} - {None}
        if tg.sha256(scored.tokens) != run.result["data_sha256"] or len(tokenizers) > 1:
            raise tg.UserError(f"{dataset.folder} is not the data that {run.folder} scored. Name that with --data.")
        listed = dataset.tokenizer and dataset.manifest and dataset.folder / dataset.manifest["tokenizer"]["file"]
        return Subject(run, dataset, paths["tokenizer_path"] or str(listed or ""), whole, scored)

    def variables(self, only: str = "") -> dict[str, Any]:
        """What the run scored with, which may not be what its artifact says; if asked, with only one scorer on."""
        script = load_script(self.run.code())
        variables = {"SEED": self.run.seed, **script.make_settings(self.run.settings).variables("score")}
        if not only:
            return variables
        switches = script.SCORER_SWITCHES
        if only not in (names := ("control", *switches)):
            raise tg.UserError(f"There is no scorer {only}. Use one of: {', '.join(names)}.")
        return variables | {s.upper(): s == switches.get(only) for s in switches.values()} | {"SCORER": "auto"}

    def entry(self, only: str = "") -> Entry:
        return Entry(self.run.code(), self.run.artifact(), self.variables(only), self.dataset.spellings())

    def against_record(self, scorer: str, nats: np.ndarray) -> tuple[int, float, bool]:
        """How many whole documents these first losses cover, their total's relative distance from the one that the
        run recorded, and whether rounding explains it.
        """
        ends = self.scored.starts + self.scored.lengths
        count = int(np.searchsorted(ends, len(nats), "right"))
        if not count or scorer not in self.run.result["scorers"]:
            return 0, 0.0, True
        found, recorded = float(nats[: ends[count - 1]].sum()), float(self.run.documents(scorer)[0][:count].sum())
        dtype = self.run.settings["DTYPE"]
        exact = dtype == "float32" or (dtype == "auto" and " CPU" in self.run.result["hardware"])
        tolerance = {"rel_tol": FLOAT32_TOLERANCE} if exact else {"rel_tol": BFLOAT16_TOLERANCE, "abs_tol": 1.0}
        return count, abs(found - recorded) / found, math.isclose(found, recorded, **tolerance)
