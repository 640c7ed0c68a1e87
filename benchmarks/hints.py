"""Time and memory of the hint tables for a split as long as the contest's."""

import resource
import time

import numpy as np
from common import long_stream, peak_gigabytes, report, text_parser

import train_gpt as tg


def main() -> None:
    parser = text_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=48_000_000)
    args = parser.parse_args()
    stream, score, seconds = long_stream(args.train, args.sp, args.tokens), tg.ScoreSettings(), []
    for size in (100, args.tokens // 10, args.tokens):  # the first only compiles
        started = time.perf_counter()
        hints = tg.token_hints(stream[:size], score)
        seconds.append(time.perf_counter() - started)
    hinted = hints != tg.NO_HINT
    report(
        {
            "tokens": args.tokens,
            "seconds": seconds[2],
            "time_over_that_of_a_tenth": seconds[2] / seconds[1],
            "peak_gb": peak_gigabytes(resource.getrusage(resource.RUSAGE_SELF)),
            "hinted_share": float(hinted.mean()),
            "right_share_of_hints": float(np.mean(hints[hinted] == stream[1:][hinted])),
        }
    )


if __name__ == "__main__":
    main()
