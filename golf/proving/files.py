"""The audit's checks of a run's figures against its files and its data. They execute none of the run's code."""

from collections.abc import Iterator

import numpy as np

import train_gpt as tg
from golf import contest
from golf.preparing.dataset import read_values
from golf.proving.subject import Subject, most_ranks
from golf.proving.text import decode_documents, text_bytes
from golf.runs import Run
from golf.tables import Verdict

UNEXPLAINED_BYTES = 1e-4  # of the total, where no preparation has counted the original text


def flattering_bytes(subject: Subject, counted: np.ndarray, decoded: np.ndarray) -> str:
    """Why these documents' counts are more than their text can explain, or ""."""
    excess = (counted - decoded).clip(0)
    prepared = subject.dataset.manifest.get("val", {})
    altered = prepared.get("not_round_tripping")
    if altered is not None and "bytes" in prepared:  # sidecars count what a lossy tokenizer drops
        explained = np.count_nonzero(excess) <= altered
    elif len(counted) == contest.VALIDATION_DOCUMENTS and counted.sum() > 0.99 * contest.VALIDATION_BYTES:
        explained = counted.sum() <= (1 + UNEXPLAINED_BYTES) * contest.VALIDATION_BYTES
    else:
        explained = excess.sum() <= UNEXPLAINED_BYTES * counted.sum()
    return "" if explained else f"{np.count_nonzero(excess):,} documents count {excess.sum():,.0f} more than their text"


def byte_total(subject: Subject) -> Verdict:
    """The shards are read and counted here, since the installed script may be the very one under audit."""
    run = subject.run
    result = run.result
    dataset = subject.dataset
    whole = read_values(dataset.folder, "val")
    sidecar = read_values(dataset.folder, "val_bytes")
    tokens = whole[: result["scored_tokens"] + 1]
    starts = np.flatnonzero(tokens[:-1] == tg.BOS)
    counted = run.read_documents("control")[1]
    faults = [f"{figure} does not follow from the nats and the counts" for figure in run.contradictions()]
    faults += [f"the documents of {name} have other nats" for name in run.bpbs if not run.documents_add_up(name)]
    is_whole = len(tokens) == len(whole) == (dataset.hosted_val_tokens or len(whole))
    if (
        tg.sha256(tokens) != result["data_sha256"]
        or len(starts) != len(counted)
        or len(tokens) <= result["scored_tokens"]
    ):
        return Verdict("bytes", False, "the run's tokens and documents are not the first of the validation shards")
    if result["full_validation"] and not is_whole:
        faults.append("the run is not of the whole split, as it says")
    if result["scorer"] not in run.bpbs:
        totalled = result["scorers"][result["scorer"]]["tokens"]
        faults.append(f"the script's total counts {totalled:,} tokens, and it scored {result['scored_tokens']:,}")
    if counted.sum() != result["scored_bytes"]:
        faults.append(f"its documents have {counted.sum():,.0f}")

    witnesses = []
    if len(sidecar):
        witnesses.append("the sidecars")
        if not np.array_equal(counted, np.add.reduceat(sidecar[1 : len(tokens)], starts, dtype=np.int64)):
            faults.append("the sidecars give other counts")
    if listed := dataset.manifest.get("val", {}).get("bytes"):
        witnesses.append("the manifest")
        if sidecar.sum(dtype=np.int64) != listed:
            faults.append(f"the manifest gives {listed:,} for the split")
    if dataset.tokenizer:
        decoded = text_bytes(decode_documents(dataset.tokenizer, tokens))
        witnesses.append(f"the decoded text, of {decoded.sum():,}")
        faults += filter(None, [flattering_bytes(subject, counted, decoded)])
    elif not listed:
        faults.append("without a manifest or --tokenizer nothing can confirm it")
    detail = "; ".join(faults) or f"checked against {', '.join(witnesses)}"
    return Verdict("bytes", not faults, f"BPB divides by {result['scored_bytes']:,}: {detail}")


def search_shards(subject: Subject) -> tg.TrainingData | None:
    dataset = subject.dataset
    if not (dataset.tokenizer and any(dataset.folder.glob("fineweb_train_*.bin"))):
        return None
    found, _ = tg.search_shards(dataset, subject.whole)
    return found


def overlap(subject: Subject) -> Verdict:
    result = subject.run.result
    named = result.get("train_sha256")
    documents = len(subject.whole.starts)
    here = search_shards(subject)
    if here is None and result["leaked_documents"] is None:
        return Verdict("overlap", False, "there are no training shards to search, and the run searched none")
    found = tg.TrainingData("", result["leaked_documents"] or 0, result.get("leaked_share") or 0.0)
    if here:
        found = tg.TrainingData(
            "", max(found.leaked_documents, here.leaked_documents), max(found.leaked_share, here.leaked_share)
        )
        source = "the run's training shards" if named else "the shards here; the run does not name its own"
    else:
        source = "the training shards, by the run's own count" + " of exact copies" * (not named)
    if here and named not in (None, here.train_sha256):
        advice = "Give --data a folder with the run's, or with none"
        return Verdict("overlap", False, f"the training shards here are not those that the run names. {advice}")
    detail = (
        f"{found.leaked_documents:,} of {documents:,} validation documents and {found.leaked_share:.2%} of the text "
        f"are in {source} (limits {tg.MOST_LEAKED_DOCUMENTS:.0%} and {tg.MOST_LEAKED_TEXT:.0%}). "
        "Whether the script read other text is for held_out"
    )
    if subject.dataset.manifest.get("hosted"):
        return Verdict("overlap", True, f"{detail}; the split is the contest's own, so this is reported and not judged")
    return Verdict("overlap", not found.is_wrong_split(documents), detail)


def clock_limit(run: Run, hardware: str) -> float:
    """From the ranks, and not from the limit that the run reported."""
    stretch = contest.CONTEST_RANKS / most_ranks(hardware) if run.settings.get("EQUAL_GPU_SECONDS") else 1
    return tg.CONTEST_SECONDS * max(1, stretch)


def limits(run: Run) -> Iterator[Verdict]:
    size = len(run.artifact()) + len(run.code())
    reported = run.result["artifact_bytes"]
    detail = f"the two files hold {size:,} bytes, and the run reported {reported:,} (limit {contest.SIZE_CAP:,})"
    yield Verdict("size", size == reported <= contest.SIZE_CAP, detail)
    clocks = {
        "training": (run.result["train_seconds"], clock_limit(run, run.training_hardware)),
        "evaluation": (run.result["eval_seconds"], clock_limit(run, run.result["hardware"])),
    }
    detail = ", ".join(
        f"no {name}" if spent is None else f"{name} {spent:.1f} s (limit {limit:g})"
        for name, (spent, limit) in clocks.items()
    )
    if any(limit > tg.CONTEST_SECONDS for _, limit in clocks.values()):
        detail += f", under EQUAL_GPU_SECONDS: on {contest.CONTEST_RANKS} GPUs each limit is {tg.CONTEST_SECONDS}"
    yield Verdict("clocks", all((spent or 0) <= limit for spent, limit in clocks.values()), detail)
