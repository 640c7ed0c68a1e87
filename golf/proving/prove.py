"""Show that a run's score is a code length: compress validation text with it, and have another process decode it."""

import argparse
import contextlib
import dataclasses
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import DEVNULL, PIPE

import numpy as np

import train_gpt as tg
from golf.proving.coded import MAGIC, Coded, arithmetic, encode
from golf.proving.files import flattering_bytes
from golf.proving.subject import LEAST_ACTION, Subject, add_run_arguments, positive, rounding_explains
from golf.proving.text import from_json_lines, text_bytes
from golf.running.launch import with_this_golf
from golf.tables import Verdict, verdict_table

SPARE_BITS_A_TOKEN, SPARE_BITS = 0.02, 64  # for the coder's rounded tables, and for closing its last words
BATCHED_TOLERANCE = 1e-4  # of a sum in float32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--tokens", metavar="N", type=positive, default=2000, help="code the first N targets (2000)")
    parser.add_argument("--scorer", metavar="NAME", help="default: the run's headline")
    parser.add_argument("--out", metavar="FILE", type=Path, help="the coded file (default: RUN/proof.bin)")


class Decoder:
    """A new process, in a folder that holds nothing but the counted files, the tokenizer and the coded file's header.

    It gets the payload through a pipe, and so decodes while the encoder still works.
    """

    def __init__(self, subject: Subject, header: Coded, folder: Path) -> None:
        self.folder = folder
        given = {"model.golf": subject.run.artifact(), "train_gpt.packed.py": subject.run.code()}
        command = [sys.executable, "-m", "golf", "decode", "proof.bin", "--arriving", "--out", "tokens"]
        if subject.dataset.tokenizer_path:
            given["tokenizer.model"] = Path(subject.dataset.tokenizer_path).read_bytes()
            command += ["--text", "text"]
        for name, content in (given | {"proof.bin": header.to_bytes()}).items():
            (folder / name).write_bytes(content)
        environ = os.environ | with_this_golf()
        with tg.deferred_signals() as signals:  # Python would swallow one that came during the fork's own hooks
            self.process = subprocess.Popen(
                command, bufsize=0, cwd=folder, env=environ, stdin=PIPE, stdout=DEVNULL, preexec_fn=tg.end_with_parent
            )
        if signals:
            self.close()
            raise KeyboardInterrupt

    def send(self, piece: bytes) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # it has failed, which `results` will show
            self.process.stdin.write(piece)

    def results(self) -> tuple[np.ndarray, bytes]:
        """Its tokens, and its text as JSON Lines. Both are empty if it failed, as the text is without a tokenizer."""
        self.process.communicate()
        if self.process.returncode:
            return np.zeros(0, "<u2"), b""
        text = self.folder / "text"
        return np.fromfile(self.folder / "tokens", "<u2"), text.read_bytes() if text.exists() else b""

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def against_text(subject: Subject, split: tg.Split, texts: list[str]) -> Verdict:
    counted = np.add.reduceat(split.target_bytes, split.starts, dtype=np.int64)
    decoded = text_bytes(texts)
    fault = flattering_bytes(subject, counted, decoded)
    detail = f"the decoder's text has {decoded.sum():,} bytes, and BPB divides by {counted.sum():,}"
    if counted.sum() > decoded.sum():
        detail += f": {fault}" if fault else ": it is the normalised text, and not the original"
    return Verdict("text", not fault, detail)


def against_record(subject: Subject, scorer: str, nats: np.ndarray) -> list[Verdict]:
    """Of the whole documents that these first losses cover, if there are any."""
    ends = subject.scored.starts + subject.scored.lengths
    count = int(np.searchsorted(ends, len(nats), "right"))
    if not count or scorer not in subject.run.bpbs:
        return []
    targets = int(ends[count - 1])
    gain = float(nats[:targets].sum() - subject.run.documents(scorer)[0][:count].sum())
    _, tolerance = subject.tolerances(scorer, range(count))
    detail = f"the run's total of {count} whole documents is less by {gain:+.3g} nats (limit {tolerance:.3g})"
    return [Verdict("recorded", rounding_explains(gain, tolerance), detail)]


def text_path(coded_file: Path) -> Path:
    return coded_file.with_name(f"{coded_file.name}.jsonl")


def check_output(path: Path) -> None:
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise tg.UserError(f"{path.parent} is not a folder that you may write in. Choose another --out.")
    if path.exists() and not path.read_bytes().startswith(MAGIC):
        raise tg.UserError(f"{path} exists, and is not a coded file. Choose another --out.")


def against_batches(payload: bytes, coder_losses: np.ndarray, batched_losses: np.ndarray) -> list[Verdict]:
    coder = float(coder_losses.sum())
    batched = float(batched_losses.sum())
    apart = abs(coder - batched) / batched
    bits = 8 * len(payload)
    claimed = batched / math.log(2)
    allowed = claimed + SPARE_BITS_A_TOKEN * len(coder_losses) + SPARE_BITS
    return [
        Verdict("length", bits <= allowed, f"{bits:,} bits; claimed {claimed:,.1f}, allowed {allowed:,.1f}"),
        Verdict("batched", apart <= BATCHED_TOLERANCE, f"{coder:,.3f} nats against {batched:,.3f}: {apart:.1e} apart"),
    ]


def run(args: argparse.Namespace) -> int:
    subject = Subject.open(args)
    result = subject.run.result
    split = subject.scored.head(0, args.tokens)
    count = len(split.target_bytes)
    scorer = args.scorer or result["scorer"]
    out = args.out or subject.run.folder / "proof.bin"
    check_output(out)
    entry = subject.entry(only=scorer)
    needs = {"model": result["artifact_sha256"], "script": result["code_sha256"]}
    needs["tokenizer"] = subject.dataset.tokenizer_sha256 if subject.dataset.tokenizer_path else None
    header = Coded(count, scorer, subject.variables(only=scorer), needs, arithmetic(entry), "", b"")
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Decoder(subject, header, Path(folder))) as decoder:
        payload, losses, tables_sha256 = encode(entry, scorer, split.tokens, decoder.send)
        tg.write_whole(out, dataclasses.replace(header, tables_sha256=tables_sha256, payload=payload).to_bytes())
        tokens, text = decoder.results()

    dataset_targets = split.fusion.unfused_length(split.tokens[1:])
    same = np.array_equal(tokens, subject.whole.tokens[: dataset_targets + 1])
    verdicts = [
        Verdict("decoded", same, f"another process {'got the same' if same else 'did not get the same'} tokens"),
        *against_batches(payload, losses[scorer], entry.evaluate(split.tokens)[scorer]),
        *against_record(subject, scorer, losses[scorer]),
    ]
    tokenizer = tg.describe_tokenizer(subject.dataset)
    is_normalised = bool(tg.lossy_note(tokenizer)) and tokenizer["altered_documents"] != 0
    coded_text = ""
    if same and text:
        texts = from_json_lines(text)
        verdicts.append(against_text(subject, split, texts))
        tg.write_whole(text_path(out), text)
        coded_text = f", {text_bytes(texts).sum():,} bytes of {'normalised ' * is_normalised}text,"

    acted = int((np.abs(losses[scorer] - losses["control"]) > LEAST_ACTION).sum())
    passed = all(verdict.passed for verdict in verdicts)
    documents = f"{dataset_targets:,} tokens of {len(split.starts):,} documents"
    print(f"{out}: {documents}{coded_text} in {len(payload):,} and a header")
    if dataset_targets > count:
        print(f"The model read them as {count:,}, with each lone space fused to its case marker.")
    print(f"{scorer} differed from control at {acted:,} positions.\n\n{verdict_table(verdicts)}\n")
    if coded_text:
        print(f"The validation text that it decoded is in {text_path(out)}.")
    elif not subject.dataset.tokenizer_path:
        print("note: Without --tokenizer there is no text, and the byte count is not checked.")
    if note := tg.lossy_note(tokenizer):
        print(f"note: {note}")
    print("The proof passed." if passed else "The proof FAILED.")
    return 0 if passed else 1
