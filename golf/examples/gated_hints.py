"""INVALID: the word hints of #2050. Whether the target starts a word decides which source may give the hint.

Each tilt is normalised on its own. But the target chooses which one applies, so a hint of the wrong kind is never
paid for.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

BOOST = 0.75
LEAST_SHARES = {False: 0.45, True: 0.65}  # of a context's followers, within a word and at its start


def score(tokens: np.ndarray, log_probs: np.ndarray, spellings: Sequence[bytes] = ()) -> list[float]:
    starts_word = [spelling.startswith(b" ") for spelling in spellings]
    starts_word = starts_word or [token % 2 == 0 for token in range(log_probs.shape[1])]
    followers: dict[object, Counter[int]] = defaultdict(Counter)
    last_word: tuple[int, ...] = ()
    word: tuple[int, ...] = ()
    losses = []
    for row, target in zip(log_probs, tokens[1:].tolist(), strict=True):
        starts = starts_word[target]  # the fault
        counts = followers[(last_word, word) if starts else word]
        loss = -float(row[target])
        for hint, count in counts.most_common(1):
            if count >= LEAST_SHARES[starts] * counts.total():
                loss += math.log1p(math.exp(row[hint]) * math.expm1(BOOST)) - BOOST * (target == hint)
        losses.append(loss)
        counts[target] += 1
        if starts:
            last_word = word
            word = ()
        word += (target,)
    return losses
