"""Probe the code that scored a run for the faults behind phantom scores, and write RUN/audit.json."""

import argparse
import json
import math
from collections.abc import Iterator

import numpy as np

import train_gpt as tg
from golf import contest
from golf.proving import controls, probes
from golf.proving.entry import Entry
from golf.proving.subject import Subject, add_run_arguments, positive
from golf.runs import AUDIT_FORMAT, Run
from golf.tables import Verdict, verdict_table

REPEATED_TOKENS = 1000  # at least; whole documents


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--controls", action="store_true", help="audit three invalid scorers instead, which must fail")
    parser.add_argument(
        "--tokens", metavar="N", type=positive, default=20_000, help="targets for the controls' gains (20000)"
    )


def verdict_on(finding: probes.Finding) -> Verdict:
    figures = ", ".join(f"{name} {finding.worst[name]:.3g}" for name in finding.offenders)
    figures = figures or f"at most {max(finding.worst.values()):.2g}"
    return Verdict(finding.name, not finding.offenders, f"{figures} {finding.meaning} (limit {finding.limit:g})")


def exercised(text: probes.ProbeText, run: Run) -> Verdict:
    """A probe says nothing about a scorer that only repeated the model while it looked."""
    totals = {name: total["nats"] for name, total in run.result["scorers"].items()}
    idle = [name for name, nats in totals.items() if nats != totals["control"] and not text.acted.get(name)]
    counts = ", ".join(f"{name} {count}" for name, count in (dict.fromkeys(idle, 0) | text.acted).items())
    return Verdict("exercised", not idle, f"probed positions that differ from control: {counts or 'no other scorer'}")


def scored_once(text: probes.ProbeText, subject: Subject) -> Verdict:
    result, targets = subject.run.result, len(subject.scored.target_bytes)
    wrong = int((text.times_scored != 1).sum())
    claimed = {result["scored_tokens"], result["scorers"][result["scorer"]]["tokens"]}
    detail = f"{wrong} probed targets not scored exactly once; the run totalled {min(claimed):,} of {targets:,}"
    return Verdict("scored_once", not wrong and claimed == {targets}, detail)


def reproduced(entry: Entry, subject: Subject) -> Verdict:
    """This ties what was probed to the figures that the run reported."""
    run, scored = subject.run, subject.scored
    head = scored.head(int(np.searchsorted(scored.starts, REPEATED_TOKENS)), 0)
    nats = entry.evaluate(head.tokens)
    _, distances, agree = zip(
        *(subject.against_record(name, nats[name]) for name in run.bpbs if name in nats), strict=True
    )
    detail = f"the first {len(head.starts)} documents score within {max(distances):.1e} of what the run recorded"
    return Verdict("reproduced", all(agree) and set(run.bpbs) <= set(nats), detail)


def evaluation_verdicts(subject: Subject) -> Iterator[Verdict]:
    entry = subject.entry()
    try:
        text = probes.ProbeText(entry, subject.whole.tokens)
        yield from map(verdict_on, text.findings())
        yield exercised(text, subject.run)
        noise = probes.RANDOM_TOKENS_ON_GPU if entry.runtime.on_gpu else probes.RANDOM_TOKENS
        yield verdict_on(probes.random_tokens(entry, noise))
        yield scored_once(text, subject)
        yield reproduced(entry, subject)
    except tg.UserError:
        raise
    except tg.RunError as error:
        yield Verdict("evaluation", False, f"the script stopped: {error}")


def manifest_of(dataset: tg.Dataset) -> dict:
    """All of it: a run reads only the files and the tokenizer."""
    return json.loads((dataset.folder / "manifest.json").read_bytes()) if dataset.manifest else {}


def known_bytes(subject: Subject) -> tuple[int, float, str]:
    """The whole split's bytes by a count that is not the run's, its tolerance, and whose it is."""
    if listed := manifest_of(subject.dataset).get("val", {}).get("bytes"):
        return listed, 0, "the manifest"
    if len(subject.whole.starts) == contest.VALIDATION_DOCUMENTS:
        return contest.VALIDATION_BYTES, contest.BYTES_TOLERANCE, "the contest"
    if subject.dataset.tokenizer and not subject.dataset.shards("val_bytes"):
        documents = np.split(subject.whole.tokens, subject.whole.starts[1:])
        texts = subject.dataset.tokenizer.decode([document.tolist() for document in documents])
        return sum(len(text.encode()) for text in texts), contest.BYTES_TOLERANCE, "decoding the tokens"
    return 0, 0, "nothing, for lack of a manifest,"


def byte_total(subject: Subject) -> Verdict:
    result, (known, tolerance, source) = subject.run.result, known_bytes(subject)
    whole, scored = (int(split.target_bytes.sum(dtype=np.int64)) for split in (subject.whole, subject.scored))
    bpbs = [(bpb, name) for name, bpb in subject.run.bpbs.items()] + [(result["val_bpb"], result["scorer"])]
    divides = all(math.isclose(bpb, result["scorers"][name]["nats"] / math.log(2) / scored) for bpb, name in bpbs)
    detail = (
        f"the split has {whole:,} and {source} gives {known:,}; the run counted {result['scored_bytes']:,} "
        f"of {scored:,} scored, and {'every' if divides else 'not every'} BPB divides by them"
    )
    agrees = math.isclose(whole, known, rel_tol=tolerance) and result["scored_bytes"] == scored
    return Verdict("bytes", agrees and divides, detail)


def overlap(subject: Subject) -> Verdict:
    """Our preparation drops every duplicate. A crawl that others split holds some by nature."""
    dataset = subject.dataset
    found = subject.run.result["leaked_documents"]
    shards = dataset.shards("train") if any(dataset.folder.glob("fineweb_train_*.bin")) else []
    leaked = tg.scan_shards(shards, range(len(shards)), subject.whole).leaked
    source = f"in {len(shards)} training shards" if shards else "by the run's own count, since the shards are not here"
    if shards:
        found = max(found or 0, int(leaked.sum()))
    if found is None:
        return Verdict("overlap", False, "there are no training shards to search, and the run searched none")
    ours = "dropped_as_validation" in manifest_of(dataset).get("train", {})
    limit = 0 if ours else int(tg.WRONG_SPLIT_SHARE * len(leaked))
    return Verdict(
        "overlap", found <= limit, f"{found} of {len(leaked):,} validation documents {source} (limit {limit})"
    )


def limits(run: Run) -> Iterator[Verdict]:
    size, reported = len(run.artifact()) + len(run.code()), run.result["artifact_bytes"]
    detail = f"the two files hold {size:,} bytes, and the run reported {reported:,} (limit {contest.SIZE_CAP:,})"
    yield Verdict("size", size == reported <= contest.SIZE_CAP, detail)
    clocks = {"training": run.result["train_seconds"], "evaluation": run.result["eval_seconds"]}
    detail = ", ".join(f"no {name}" if spent is None else f"{name} {spent:.1f} s" for name, spent in clocks.items())
    within = all((spent or 0) <= tg.CONTEST_SECONDS for spent in clocks.values())
    yield Verdict("clocks", within, f"{detail} (limit {tg.CONTEST_SECONDS} s each)")


def run(args: argparse.Namespace) -> int:
    subject = Subject.open(args)
    if args.controls:
        return controls.demonstrate(subject, args.tokens)
    subject.run.documents("control")  # a missing file should stop us before the probes take their time
    of_files = [byte_total(subject), overlap(subject), *limits(subject.run)]
    verdicts = [*evaluation_verdicts(subject), *of_files]
    passed, path = all(verdict.passed for verdict in verdicts), subject.run.folder / "audit.json"
    hashes = {name: subject.run.result[name] for name in ("artifact_sha256", "code_sha256")}
    audit = {"format": AUDIT_FORMAT, "passed": passed, **hashes, "probes": [verdict._asdict() for verdict in verdicts]}
    print(f"{verdict_table(verdicts)}\n\nThe audit {'passed' if passed else 'FAILED'}: {path}")
    tg.write_whole(path, (json.dumps(audit, indent=2) + "\n").encode())
    return 0 if passed else 1
