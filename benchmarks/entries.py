"""What the published entries' scorers are worth in valid form, all on one model and the same documents.

Each change is against `control` from the same pass, in BPB, so that negative is better.
"""

import math

from common import report
from proxy import Proxy, proxy_parser

import train_gpt as tg

TTT: dict[str, object] = {"TTT_ENABLED": 1, "NGRAM_TILT_ENABLED": 1}
SLIDING: dict[str, object] = {"EVAL_STRIDE": 64, "NGRAM_CACHE": 1, "NGRAM_LEARNT_WEIGHT": 0}
PPM: dict[str, object] = {"PPM_ENABLED": 1, "PPM_LEARNT_WEIGHT": 0}
PHASED: dict[str, object] = {"TTT_ENABLED": 1, "PHASED_TTT_PREFIX_DOCS": 30, "TTT_WARM_START_A": 1}
CASES: dict[str, dict[str, object]] = {
    "2050_token_hints": TTT,
    "2050_all_hints": TTT | {"WITHIN_BOOST": 0.75, "WORD_BOOST": 0.75},
    "1854": PHASED | PPM,
    "909": SLIDING | {"HEDGE_ENABLED": 1},
    "1916": PPM | {"PPM_LAMBDA_LO": 0.1, "PPM_LAMBDA_HI": 0.95},
    "fixed_weights": PPM | {"NGRAM_CACHE": 1, "NGRAM_LEARNT_WEIGHT": 0},
    "learnt_weights": {"PPM_ENABLED": 1, "NGRAM_CACHE": 1},
}


def main() -> None:
    proxy, figures = Proxy(proxy_parser(__doc__).parse_args(), tg.Runtime.connect()), {}
    nothing: dict[str, object] = {switch.upper(): 0 for switch in ("ttt_enabled", *tg.SCORER_SWITCHES.values())}
    for case, variables in CASES.items():
        nats = proxy.evaluator(nothing | variables).evaluate(proxy.split)
        control = nats.pop("control")
        figures[f"{case}_control"] = f"{proxy.bpb(control):.4f}"
        for name, losses in nats.items():
            interval = proxy.ratio_interval((losses - control) / math.log(2), proxy.split.target_bytes)
            figures[f"{case}_{name}"] = f"{proxy.bpb(losses - control):+.4f} {interval}"
    report(figures)


if __name__ == "__main__":
    main()
