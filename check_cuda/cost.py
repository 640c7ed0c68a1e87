"""An estimate of a training step's time on one of eight H100s, from the counts. It leaves out communication."""

import dataclasses
from collections.abc import Mapping

import train_gpt as tg

PRODUCT_FLOPS = 650e12  # a second: four fifths of the 798e12 that an H100 reaches on one large square product
ATTENTION_FLOPS = 270e12  # assumed, for 3.5 times the forward pass's work. It is about FlashAttention-3's
MEMORY_BYTES = 3e12  # a second
LAUNCH_SECONDS = 2e-6  # between two kernels on the card; the host runs ahead
# The mean number of keys that a query of FineWeb sees, by where documents are cut: the mean of position % cut + 1 over
# the first 901 validation documents, in the official CaseOps tokens.
KEYS_SEEN = {1024: 407, 2048: 649, 3072: 804}
# By whether the layers are looped, the default model's counts. They hardly depend on the MLP's width or the context.
DEFAULT_COUNTS = {False: {"pointwise_mib": 50364, "launches": 518}, True: {"pointwise_mib": 75900, "launches": 701}}


def keys_seen(seq_len: int) -> float:
    nearest = min(KEYS_SEEN, key=lambda known: abs(known - seq_len))
    return min(seq_len / 2, KEYS_SEEN[nearest] * (seq_len / nearest) ** 0.6)


def step_flops(settings: tg.Settings, looped: bool) -> int:
    """Of the products with weights, forward and backward."""
    config = settings.model
    a_visit = 2 * (config.model_dim + config.kv_dim + config.mlp_dim) * config.model_dim
    weights = config.vocab_size * config.model_dim + a_visit * len(config.visits(looped))
    return 6 * weights * settings.train.train_batch_tokens


def estimate_ms(settings: tg.Settings, looped: bool, row_tokens: int, counts: Mapping[str, int]) -> dict[str, float]:
    """By part, for one row at TRAIN_SEQ_LEN. `counts` are the figures of its two passes and of the optimizer."""
    config = settings.model
    visits = len(config.visits(looped))
    products = step_flops(settings, looped) * row_tokens / settings.train.train_batch_tokens
    attention = 3.5 * 4 * config.model_dim * keys_seen(settings.train.train_seq_len) * row_tokens * visits
    loss_bytes = 2 * 2 * config.vocab_size * row_tokens  # bfloat16 logits in, and their gradient out
    seconds = {
        "products": products / PRODUCT_FLOPS,
        "attention": attention / ATTENTION_FLOPS,
        "memory": (counts["pointwise_mib"] * 2**20 + loss_bytes) / MEMORY_BYTES,
        "launches": counts["launches"] * LAUNCH_SECONDS,
    }
    seconds["total"] = sum(seconds.values())
    return {part: round(1000 * spent, 1) for part, spent in seconds.items()}


def mean_step_ms(settings: tg.Settings) -> float:
    """Over the stages of a training that ITERATIONS ends, for a model as wide and as deep as the default."""
    stages = settings.stages
    ends = [*(stage.start for stage in stages[1:]), 1]
    mean = 0.0
    for stage, end in zip(stages, ends, strict=True):
        now = dataclasses.replace(settings, train=dataclasses.replace(settings.train, train_seq_len=stage.seq_len))
        step = estimate_ms(now, stage.looped, settings.train.micro_batch_tokens, DEFAULT_COUNTS[stage.looped])
        mean += (end - stage.start) * step["total"]
    return mean
