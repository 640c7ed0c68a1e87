"""Show that a run's score is a code length: compress validation text with it, and have another process decode it."""

import argparse
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import train_gpt as tg
from golf.proving.coded import MAGIC, Coded, arithmetic, encode
from golf.proving.subject import FLOAT32_TOLERANCE, LEAST_ACTION, Subject, add_run_arguments, positive
from golf.running.launch import with_this_golf
from golf.tables import Verdict, verdict_table

SPARE_BITS_A_TOKEN, SPARE_BITS = 0.02, 64  # for the coder's rounded tables, and for closing its last words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--tokens", metavar="N", type=positive, default=2000, help="code the first N targets (2000)")
    parser.add_argument("--scorer", metavar="NAME", help="default: the run's headline")
    parser.add_argument("--out", metavar="FILE", type=Path, help="the coded file (default: RUN/proof.bin)")


def decoded_apart(subject: Subject, coded_file: Path, tokens: np.ndarray) -> Verdict:
    """By a new process, in a folder that holds nothing but the counted files, the tokenizer and the coded file."""
    with tempfile.TemporaryDirectory() as folder:
        given = {name: subject.run.path(name) for name in ("model.golf", "train_gpt.packed.py")}
        given |= {"tokenizer.model": Path(subject.tokenizer_path)} if subject.tokenizer_path else {}
        for name, path in (given | {"proof.bin": coded_file}).items():
            shutil.copyfile(path, Path(folder, name))
        command = [sys.executable, "-m", "golf", "decode", "proof.bin", "--out", "tokens"]
        environ = os.environ | with_this_golf()
        if status := subprocess.run(command, cwd=folder, env=environ, stdout=subprocess.DEVNULL).returncode:
            return Verdict("decoded", False, f"the decoder ended with status {status}")
        same = np.array_equal(np.fromfile(Path(folder, "tokens"), "<u2"), tokens)
    return Verdict("decoded", same, f"another process got {'the same' if same else 'other'} tokens")


def check_output(path: Path) -> None:
    if not path.parent.is_dir():
        raise tg.UserError(f"{path.parent} is not a folder. Choose another --out.")
    if path.exists() and not path.read_bytes().startswith(MAGIC):
        raise tg.UserError(f"{path} exists, and is not a coded file. Choose another --out.")


def run(args: argparse.Namespace) -> int:
    subject = Subject.open(args)
    result = subject.run.result
    split = subject.scored.head(0, args.tokens)
    count = len(split.target_bytes)
    scorer = args.scorer or result["scorer"]
    out = args.out or subject.run.folder / "proof.bin"
    check_output(out)
    entry = subject.entry(only=scorer)
    payload, losses, tables_sha256 = encode(entry, scorer, split.tokens)
    needs = {"model": result["artifact_sha256"], "script": result["code_sha256"]}
    needs["tokenizer"] = subject.dataset.tokenizer_sha256 if subject.tokenizer_path else None
    coded = Coded(count, scorer, subject.variables(only=scorer), needs, arithmetic(entry), tables_sha256, payload)
    tg.write_whole(out, coded.to_bytes())
    decoded = decoded_apart(subject, out, split.tokens)  # before the batches take a GPU's memory

    coder, batched = float(losses[scorer].sum()), float(entry.evaluate(split.tokens)[scorer].sum())
    bits, claimed, apart = 8 * len(payload), batched / math.log(2), abs(coder - batched) / batched
    allowed = claimed + SPARE_BITS_A_TOKEN * count + SPARE_BITS
    verdicts = [
        decoded,
        Verdict("length", bits <= allowed, f"{bits:,} bits; claimed {claimed:,.1f}, allowed {allowed:,.1f}"),
        Verdict("batched", apart <= FLOAT32_TOLERANCE, f"{coder:,.3f} nats against {batched:,.3f}: {apart:.1e} apart"),
    ]
    documents, apart, agrees = subject.against_record(scorer, losses[scorer])
    if documents:
        verdicts.append(Verdict("recorded", agrees, f"{apart:.1e} from the run's total of {documents} whole documents"))

    acted = int((np.abs(losses[scorer] - losses["control"]) > LEAST_ACTION).sum())
    size, passed = int(split.target_bytes.sum(dtype=np.int64)), all(verdict.passed for verdict in verdicts)
    print(f"{out}: {count:,} tokens of {len(split.starts):,} documents, {size:,} bytes of text in {len(payload):,}")
    print(f"{scorer} differed from control at {acted:,} positions.\n\n{verdict_table(verdicts)}\n")
    print("The proof passed." if passed else "The proof FAILED.")
    return 0 if passed else 1
