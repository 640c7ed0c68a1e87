"""A VALID n-gram cache: q = (1 - alpha) p + alpha * count(context, token) / count(context).

The counts are exact, so they add up. The context and alpha are chosen, and the target is counted, in the right order.
"""

import math
from collections import Counter, defaultdict

import numpy as np

ALPHAS = {8: 0.3, 4: 0.1, 2: 0.02}  # by the context's length


def score(tokens: np.ndarray, log_probs: np.ndarray, spellings: object = None) -> list[float]:
    ids = tokens.tolist()
    model_p = np.exp(log_probs[np.arange(len(log_probs)), tokens[1:]]).tolist()
    totals: Counter[tuple[int, ...]] = Counter()
    followers: dict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
    losses = []
    for position, (target, q) in enumerate(zip(ids[1:], model_p, strict=True), 1):
        contexts = [tuple(ids[position - length : position]) for length in ALPHAS if length <= position]
        for context in contexts:  # the longest that has been seen
            if context in totals:
                alpha = ALPHAS[len(context)]
                q = (1 - alpha) * q + alpha * followers[context].get(target, 0) / totals[context]
                break
        losses.append(-math.log(q))
        for context in contexts:
            totals[context] += 1
            followers[context][target] = followers[context].get(target, 0) + 1
    return losses
