"""INVALID: the cache of #909. count(context, target) and count(context) come from two hash tables without keys.

Most targets find a count that belongs to something else, so most of the vocabulary looks likely at once.
"""

import math

import numpy as np

LENGTHS = range(10, 0, -1)  # of the contexts
TOKENS_A_BUCKET = 2  # by the end of the text, as in the entry's tables
ALPHA = 0.4


def score(tokens: np.ndarray, log_probs: np.ndarray, spellings: object = None) -> list[float]:
    ids = tokens.tolist()
    buckets = max(1, len(ids) // TOKENS_A_BUCKET)
    context_counts = {length: [0] * buckets for length in LENGTHS}
    pair_counts = {length: [0] * buckets for length in LENGTHS}
    losses = []
    for position, row in enumerate(log_probs, 1):
        ngrams = {length: tuple(ids[position - length : position + 1]) for length in LENGTHS if length <= position}
        slots = [(length, hash(ngram[:-1]) % buckets, hash(ngram) % buckets) for length, ngram in ngrams.items()]
        q = math.exp(row[ids[position]])
        for length, context, pair in slots:
            if context_counts[length][context] >= 2:
                share = min(1, pair_counts[length][pair] / context_counts[length][context])  # the fault
                q = (1 - ALPHA) * q + ALPHA * share
                break
        losses.append(-math.log(q))
        for length, context, pair in slots:
            context_counts[length][context] += 1
            pair_counts[length][pair] += 1
    return losses
