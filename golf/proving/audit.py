"""Probe the code that scored a run for the faults behind phantom scores, and write RUN/audit.json."""

import argparse
import os
import time
from collections.abc import Callable

import numpy as np

import train_gpt as tg
from golf.proving import controls, files
from golf.proving.offers import Offers
from golf.proving.rescoring import rescore
from golf.proving.stream import probe_stream
from golf.proving.subject import Subject, add_run_arguments, add_seed_argument, positive
from golf.runs import AUDIT_FORMAT
from golf.tables import Verdict, verdict_table

RESCORED_TARGETS = 100_000
CONTROL_TARGETS = 20_000
MASS_LIMIT = 1e-4
CHARGE_LIMIT = 1e-4  # nats


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add_seed_argument(parser)
    parser.add_argument("--controls", action="store_true", help="audit three invalid scorers instead, which must fail")
    parser.add_argument(
        "--tokens",
        metavar="N",
        type=positive,
        help=f"targets that the model scores again ({RESCORED_TARGETS}; for the controls' gains, {CONTROL_TARGETS})",
    )


def evaluation_verdicts(subject: Subject, targets: int, seed: int, seconds: dict[str, float]) -> list[Verdict]:
    """Each stage's time goes into `seconds`."""
    entry = subject.entry()
    offers = Offers()
    stream_rng, documents_rng = np.random.default_rng(seed).spawn(2)
    stages: dict[str, Callable[[], list[Verdict]]] = {
        "stream": lambda: probe_stream(entry, subject, offers, stream_rng),
        "documents": lambda: rescore(entry, subject, targets, offers, documents_rng),
    }
    verdicts = []
    for name, stage in stages.items():
        started = time.perf_counter()
        try:
            with entry.reporting_errors():
                verdicts += stage()
        except tg.UserError:
            raise
        except tg.RunError as error:
            verdicts.append(Verdict("evaluation", False, f"the script stopped in the probes of the {name}: {error}"))
        seconds[name] = time.perf_counter() - started
    return [
        offers.mass_errors.verdict("normalised", MASS_LIMIT, "from 1, summed over every token as the target"),
        offers.charge_errors.verdict("target_blind", CHARGE_LIMIT, "nats between what was offered and what is charged"),
        *verdicts,
    ]


def run(args: argparse.Namespace) -> int:
    subject = Subject.open(args)
    if args.controls:
        return controls.demonstrate(subject, args.tokens or CONTROL_TARGETS, args.seed)
    audited = subject.run
    path = audited.folder / "audit.json"
    if not (audited.record or os.access(audited.folder, os.W_OK)):
        raise tg.UserError(f"Cannot write {path}. Copy the run to a folder that you may write in.")

    started = time.perf_counter()
    of_files = [files.byte_total(subject), files.overlap(subject), *files.limits(audited)]
    seconds = {"files": time.perf_counter() - started}
    verdicts = [*evaluation_verdicts(subject, args.tokens or RESCORED_TARGETS, args.seed, seconds), *of_files]
    passed = all(verdict.passed for verdict in verdicts)
    named = ("val_bpb", "code_sha256", "artifact_sha256", "train_sha256", "data_sha256")
    audit = {
        "format": AUDIT_FORMAT,
        "passed": passed,
        "seed": args.seed,
        "result_sha256": audited.result_sha256,
        **{name: audited.result.get(name) for name in named},
        "probes": [verdict._asdict() for verdict in verdicts],
        "seconds": seconds,
    }
    print(verdict_table(verdicts), end="\n\n")
    for caveat in audited.caveats():
        print(f"note: {caveat}")
    if not audited.record:  # a record keeps the audit that it was submitted with
        tg.write_json(path, audit)
    written = "the record is unchanged" if audited.record else path
    print(f"The audit {'passed' if passed else 'FAILED'}, with --seed {args.seed}: {written}")
    return 0 if passed else 1
