"""Speed of the run's check for validation documents in the training shards, on one core, with a leak in the last."""

import tempfile
import time
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from common import long_stream, report, text_parser

import train_gpt as tg
from golf.preparing.dataset import ShardWriter


def main() -> None:
    parser = text_parser(__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    args = parser.parse_args()
    tg.keep_freed_memory()  # as a run does
    size, val_size = int(args.gigabytes * 5e8), int(args.gigabytes * 48e6)
    stream = long_stream(args.train, args.sp, size + val_size)
    val = stream[size + np.argmax(stream[size:] == tg.BOS) :]
    tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(args.sp))
    stream[size - val_size // 8 : size] = val[: val_size // 8]
    runtime, split = tg.Runtime(tg.RunSettings(), torch.device("cpu")), tg.Split(val, np.ones(len(val) - 1, np.uint16))
    with tempfile.TemporaryDirectory() as scratch:
        writer = ShardWriter(Path(scratch), "train", size // 5)
        writer.write(stream[:size])
        dataset, seconds = tg.Dataset(Path(scratch), {}, tokenizer, None), []
        for _ in range(2):  # the first pays for compiling
            started, verdict = time.perf_counter(), "no leak found"
            try:
                tg.check_training_shards(dataset, split, tg.ModelSettings(vocab_size=65536), runtime)
            except tg.UserError as refusal:
                verdict = str(refusal).partition(" of /")[0]
            seconds.append(time.perf_counter() - started)
        index = tg.ValidationIndex(val, dataset.spellings())
        shards = dataset.shards("train")
        started = time.perf_counter()
        for start in tg.block_starts(shards):
            tg.scan_block(tg.read_block(shards, start), index)
        scan_seconds = time.perf_counter() - started
    speeds = {"first_gb_per_second": args.gigabytes / seconds[0], "gb_per_second": args.gigabytes / seconds[1]}
    report(
        {"gigabytes": args.gigabytes, **speeds, "scan_gb_per_second": args.gigabytes / scan_seconds, "verdict": verdict}
    )


if __name__ == "__main__":
    main()
