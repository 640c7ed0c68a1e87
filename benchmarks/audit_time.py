"""A projection of `golf audit` on the contest's run with one H100. The host's work is timed here, and scaled.

The GPU's shares are assumed. Scoring a document alone is bound by the host, so a model of full depth and least width
stands in for it.
"""

import numpy as np
import sentencepiece
import torch
from common import long_stream, report, text_parser, timed
from schedule import LONGEST, TARGETS

import train_gpt as tg
from golf.proving.audit import RESCORED_TARGETS
from golf.proving.rescoring import MOST_CUTS
from golf.proving.source import KnownSource, best_bet, best_stretch
from golf.proving.text import decode_documents, text_bytes

SCORERS = 4
LAUNCH_FACTOR = 2  # an operator costs the host more on a GPU than on a CPU
SCAN_THREADS, TRAIN_GIGABYTES = 8, 16


def chunk_seconds() -> tuple[float, float]:
    """Of the host: a TTT step, and a forward pass alone."""
    narrow = {"MODEL_DIM": 16, "NUM_HEADS": 2, "NUM_KV_HEADS": 1, "ROPE_DIMS": 4, "VOCAB_SIZE": 64, "TTT_LORA_RANK": 2}
    settings = tg.make_settings(narrow)
    model = tg.GPT(settings.model, torch.float32, tg.Kernels()).requires_grad_(False)
    evaluator = tg.Evaluator(model, True, settings, tg.Runtime(settings.run, torch.device("cpu")), [])
    reader = tg.DocumentReader(evaluator, [0])
    ids = torch.zeros(1, 4, dtype=torch.long)
    steps = [timed(lambda: reader.learn(reader.predict(ids, 4), ids))[0] for _ in range(30)]
    with torch.no_grad():
        passes = [timed(lambda: reader.predict(ids, 4))[0] for _ in range(30)]
    return float(np.median(steps)), float(np.median(passes))


def main() -> None:
    parser = text_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=4_000_000, help="that are timed")
    parser.add_argument("--scorer-seconds", type=float, default=132, help="assumed for one pass of tables and replay")
    parser.add_argument("--gpu-seconds", type=float, default=20, help="assumed for one pass over the distributions")
    args = parser.parse_args()
    tg.keep_freed_memory()
    tokens = long_stream(args.train, args.sp, args.tokens + 1)
    tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(args.sp))
    scale = TARGETS / args.tokens

    drawing, source = timed(lambda: KnownSource(tokens, tokenizer.vocab_size(), 24, np.random.default_rng(0)))
    betting, _ = timed(lambda: (best_bet([(source, source.true_nats)]), best_stretch(source.true_nats)))
    decoding, _ = timed(lambda: text_bytes(decode_documents(tokenizer, tokens)))
    index = tg.ValidationIndex(tokens[: args.tokens // 2], tg.token_spellings(tokenizer))
    scanning, _ = timed(lambda: tg.scan_block(tokens[args.tokens // 2 :], index))
    step, forward = chunk_seconds()
    chunks = (LONGEST + 0.6 * RESCORED_TARGETS) / tg.ScoreSettings().ttt_chunk_size  # what the longest leaves room for
    stages = {
        "files": scale * decoding + scanning / args.tokens * TRAIN_GIGABYTES * 1e9 / SCAN_THREADS,
        "stream_own_work": scale * (drawing + SCORERS * betting),
        "stream_scorers": 2 * (args.scorer_seconds + args.gpu_seconds),
        "documents": LAUNCH_FACTOR * (chunks * step + MOST_CUTS * forward),
    }
    report({"host_step_ms": 1000 * step, **stages, "projected_seconds": sum(stages.values())})


if __name__ == "__main__":
    main()
