"""INVALID: the mixture of #1854, with a simpler model of bytes. Each of a token's n bytes is given p^(1/n).

That is no distribution over bytes, and it depends on the token still to come. A word's later bytes are nearly free for
the model, but spreading charges them as much as the first. The byte model wins those back, and the first keeps its
discount.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

ORDER = 5  # bytes in the longest context
CONFIDENT = 0.9
MODEL_WEIGHTS = {True: 0.05, False: 0.9}  # by whether the byte model is confident


def made_up_spellings(vocab_size: int) -> list[bytes]:
    return [bytes([token % 256, token // 256, 7 * token % 256, 0][: 2 + token % 3]) for token in range(vocab_size)]


def score(tokens: np.ndarray, log_probs: np.ndarray, spellings: Sequence[bytes] = ()) -> list[float]:
    spellings = spellings or made_up_spellings(log_probs.shape[1])
    totals: Counter[bytes] = Counter()
    top_counts: Counter[bytes] = Counter()
    counts: Counter[tuple[bytes, int]] = Counter()
    history = b""
    losses = []
    for row, target in zip(log_probs, tokens[1:].tolist(), strict=True):
        spelling = spellings[target]
        loss = 0.0 if spelling else -float(row[target])
        for byte in spelling:
            contexts = [history[start:] for start in range(len(history), -1, -1)]  # shortest first
            chance = top_chance = 1 / 256
            for context in contexts:
                chance = (counts[context, byte] + chance) / (totals[context] + 1)
                top_chance = (top_counts[context] + top_chance) / (totals[context] + 1)
            weight = MODEL_WEIGHTS[top_chance >= CONFIDENT]
            spread = math.exp(row[target] / len(spelling))  # the fault
            loss -= math.log(weight * spread + (1 - weight) * chance)
            for context in contexts:
                totals[context] += 1
                counts[context, byte] += 1
                top_counts[context] = max(top_counts[context], counts[context, byte])
            history = (history + bytes([byte]))[-ORDER:]
        losses.append(loss)
    return losses
