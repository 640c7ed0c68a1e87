"""Probe the code that trained and scored a run for the faults behind phantom scores, and write RUN/audit.json.
Given a record, check its submission.json too, and probe each seed that has its model."""

import argparse
import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

import train_gpt as tg
from golf.options import CONTROL_TARGETS, RESCORED_TARGETS
from golf.proving import controls, files
from golf.proving.claims import claim_verdicts
from golf.proving.entry import describe, refuse_other_releases
from golf.proving.held_out import HeldOut
from golf.proving.offers import MASS_LIMIT, Offers
from golf.proving.rescoring import rescore
from golf.proving.stream import probe_stream
from golf.proving.subject import LossyFusion, Subject
from golf.runs import AUDIT_FORMAT, Run, find_runs, is_record
from golf.stored import json_bytes
from golf.tables import Verdict, verdict_table

CHARGE_LIMIT = 1e-4  # nats


def guarded(name: str, probe: Callable[[], Iterable[Verdict]]) -> list[Verdict]:
    """A probe that could not finish has cleared nothing, whoever is at fault. It gives a failed row of this name."""
    try:
        return list(probe())
    except (Exception, SystemExit) as error:
        return [Verdict(name, False, f"not checked, since the probe was stopped by {describe(error)}")]


@contextlib.contextmanager
def timed(stage: str, seconds: dict[str, float]) -> Iterator[None]:
    started = time.perf_counter()
    yield
    seconds[stage] = time.perf_counter() - started


def evaluation_verdicts(subject: Subject, targets: int, seed: int, seconds: dict[str, float]) -> list[Verdict]:
    """Each stage's time goes into `seconds`."""
    entry = subject.entry()
    offers = Offers()
    stream_rng, documents_rng = np.random.default_rng(seed).spawn(2)
    with timed("stream", seconds):
        verdicts = guarded("evaluation", lambda: probe_stream(entry, subject, offers, stream_rng))
    with timed("documents", seconds):
        verdicts += guarded("evaluation", lambda: rescore(entry, subject, targets, offers, documents_rng))
    return [
        offers.mass_errors.verdict("normalised", MASS_LIMIT, "from 1, summed over every token as the target"),
        offers.charge_errors.verdict("target_blind", CHARGE_LIMIT, "nats between what was offered and what is charged"),
        *dict.fromkeys(verdicts),  # one cause may have stopped both stages
    ]


def all_verdicts(subject: Subject, targets: int, seed: int, seconds: dict[str, float]) -> list[Verdict]:
    with contextlib.closing(HeldOut(subject)) as held_out:
        unstarted = guarded("held_out", held_out.begin)
        with timed("files", seconds):
            of_files = guarded("bytes", lambda: [files.byte_total(subject)])
            of_files += guarded("overlap", lambda: [files.overlap(subject)])
            of_files += guarded("size", lambda: files.limits(subject.run))
        of_evaluation = evaluation_verdicts(subject, targets, seed, seconds)
        with timed("training", seconds):
            of_training = unstarted or guarded("held_out", lambda: [held_out.verdict()])
    return [*of_evaluation, *of_training, *of_files]


def check_files(audited: Run) -> None:
    """A missing or damaged file is the user's mistake, and no failure of the run."""
    audited.artifact()
    audited.read_documents("control")
    if not (audited.record or os.access(audited.folder, os.W_OK)):
        raise tg.UserError(
            f"Cannot write {audited.folder / 'audit.json'}. Copy the run to a folder that you may write in."
        )


def audit_run(args: argparse.Namespace) -> bool:
    audited = Run.open(args.run)
    refuse_other_releases(audited)
    seconds: dict[str, float] = {}
    try:
        subject = Subject.open(args)
    except LossyFusion as fault:
        verdicts = [Verdict("fusion", False, f"{fault} Nothing else was checked.")]
    else:
        check_files(audited)
        verdicts = all_verdicts(subject, args.tokens or RESCORED_TARGETS, args.seed, seconds)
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
    path = audited.folder / "audit.json"
    if not audited.record:  # a record keeps the audit that it was submitted with
        tg.write_whole(path, json_bytes(audit))
    written = "the record is unchanged" if audited.record else path
    print(f"The audit {'passed' if passed else 'FAILED'}, with --seed {args.seed}: {written}")
    return passed


def audit_record(args: argparse.Namespace) -> bool:
    runs = find_runs([args.run])
    probed = [each for each in runs if each.find("model.golf")]
    if not probed:
        raise tg.UserError(f"{args.run} holds no model to probe. Record it with --weights, or audit the runs.")
    verdicts = guarded("submission", lambda: claim_verdicts(Path(args.run), runs))
    print(verdict_table(verdicts))
    passed = all(verdict.passed for verdict in verdicts)
    for each in runs:
        if each in probed:
            print(f"\n{each.folder}:")
            passed &= audit_run(argparse.Namespace(**vars(args) | {"run": each.folder}))
        else:
            print(f"\nnote: {each.folder} has no model.golf, so only its figures were checked.")
    print(f"\nThe record {'passed' if passed else 'FAILED'}. Seeds probed: {len(probed)} of {len(runs)}.")
    return passed


def run(args: argparse.Namespace) -> int:
    if args.controls:
        return controls.demonstrate(Subject.open(args), args.tokens or CONTROL_TARGETS, args.seed)
    audit = audit_record if is_record(Path(args.run)) else audit_run
    return 0 if audit(args) else 1
