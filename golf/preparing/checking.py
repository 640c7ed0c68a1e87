"""A reviewer's check that a re-encoded validation split is its source's. It needs no training shard and no model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

import train_gpt as tg
from golf.preparing.dataset import read_values
from golf.preparing.source import Source, open_dataset, whole_manifest
from golf.preparing.tokenizer import BOS, Tokenizer
from golf.preparing.transcoding import split_documents, transcode_with_sizes
from golf.tables import Verdict, verdict_table


def for_all_documents(name: str, holds: Sequence[bool], claim: str) -> Verdict:
    failing = [number for number, ok in enumerate(holds) if not ok]
    if failing:
        return Verdict(name, False, f"{len(failing):,} of {len(holds):,} documents differ, first number {failing[0]}")
    return Verdict(name, True, claim)


def manifest_verdict(source: Source, dataset: tg.Dataset) -> Verdict:
    try:
        dataset.shards("val")
        dataset.shards("val_bytes")
    except tg.UserError as error:
        return Verdict("manifest", False, str(error))
    manifest = whole_manifest(dataset)
    origin = manifest.get("reencoded_from")
    if not isinstance(origin, dict):
        return Verdict("manifest", False, "it names no source")
    wrong = [name for name, value in source.identity().items() if origin.get(name) != value]
    inherited = source.inherited_facts()
    facts = dataset.manifest["val"]
    wrong += [name for name in ("not_round_tripping", "normalised") if facts.get(name) != inherited.get(name)]
    detail = f"not the source's: {', '.join(wrong)}" if wrong else "it lists these shards, and names this source"
    return Verdict("manifest", not wrong, detail)


def shape_fault(source: Source, target: Tokenizer, tokens: np.ndarray, sizes: np.ndarray) -> str:
    """Why the documents of the two cannot be paired, or ""."""
    if not len(tokens) or tokens[0] != BOS or tokens.max() >= target.vocab_size:
        return "the tokens do not start with BOS, or are not all in the vocabulary"
    if len(sizes) != len(tokens):
        return f"the sidecars have {len(sizes):,} entries for {len(tokens):,} tokens"
    found = np.count_nonzero(tokens == BOS)
    expected = np.count_nonzero(source.tokens == BOS)
    return f"there are {found:,}, and the source has {expected:,}" if found != expected else ""


def document_verdicts(source: Source, target: Tokenizer, tokens: np.ndarray, sizes: np.ndarray) -> list[Verdict]:
    """Only `encoding` runs the code that made the set. The others decode, encode with the source's model, and add."""
    if fault := shape_fault(source, target, tokens, sizes):
        return [Verdict("documents", False, fault)]
    original = source.tokenizer
    same_text, same_spelling, same_ids, same_bytes, as_made = [], [], [], [], []
    theirs = zip(split_documents(source.tokens), split_documents(source.tokens, source.sizes), strict=True)
    ours = zip(split_documents(tokens), split_documents(tokens, sizes), strict=True)
    for (old, old_sizes), (new, new_sizes) in zip(theirs, ours, strict=True):
        marked = target.decode_marked(new)
        same_text.append(target.decode(new) == original.decode(old))
        same_spelling.append(marked == original.decode_marked(old))
        same_ids.append(np.array_equal(original.encode_marked(marked), old))
        same_bytes.append(new_sizes[0] == old_sizes[0] and new_sizes.sum() == old_sizes.sum())
        made = transcode_with_sizes(old, old_sizes, original, target)
        as_made.append(np.array_equal(made.tokens, new) and np.array_equal(np.asarray(made.sizes), new_sizes))
    count = len(same_text)
    # A normaliser may change its own output again, so a few documents cannot be encoded back from what they spell.
    ids = f"each spells what the source's tokens spell; {sum(same_ids):,} of {count:,} encode back to them id for id"
    return [
        Verdict("documents", True, f"{count:,}, in {len(tokens):,} tokens for the source's {len(source.tokens):,}"),
        for_all_documents("text", same_text, "each decodes to the text of the source's document in its place"),
        for_all_documents("tokens", same_spelling, ids),
        for_all_documents("bytes", same_bytes, f"each has the total of the source's sidecar; {sizes.sum():,} in all"),
        for_all_documents("encoding", as_made, "each token and its bytes are what re-encoding gives"),
    ]


def check(source: Source, path: Path, model: Path | None) -> int:
    """Print the verdicts, and return the exit status."""
    dataset, target = open_dataset(path, model, "--sp")
    tokens = read_values(dataset.folder, "val")  # unchecked, so that a fault is a verdict and names its document
    sizes = read_values(dataset.folder, "val_bytes")
    verdicts = [manifest_verdict(source, dataset), *document_verdicts(source, target, tokens, sizes)]
    print(verdict_table(verdicts))
    print(f"The source's validation tokens have the SHA-256 {source.identity()['validation_sha256']}.")
    if differences := source.contest_differences():
        print(f"note: The source is not the contest's validation split. It differs in {', '.join(differences)}.")
    else:
        print("The source has the tokenizer and the counts of the contest's validation split.")
    return 0 if all(verdict.passed for verdict in verdicts) else 1
