"""The mixer against hedge on one of our own models with TTT, unprimed, with an interval paired by document."""

import math

from common import report
from proxy import Proxy, proxy_parser

import train_gpt as tg


def main() -> None:
    proxy = Proxy(proxy_parser(__doc__).parse_args(), tg.Runtime.connect())
    nats = proxy.evaluator({"TTT_ENABLED": 1, "NGRAM_TILT_ENABLED": 1, "MIXER_ENABLED": 1}).evaluate(proxy.split)
    saved = nats["hedge"] - nats["mixer"]
    report(
        {
            "documents": len(proxy.split.starts),
            **{f"{name}_bpb": proxy.bpb(nats[name]) for name in ("control", "hedge", "mixer")},
            "mixer_gain_over_hedge": proxy.bpb(saved),
            "interval": proxy.ratio_interval(saved / math.log(2), proxy.split.target_bytes),
        }
    )


if __name__ == "__main__":
    main()
