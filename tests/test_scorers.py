"""Each scorer against its brute-force reference, on made-up model distributions."""

import math

import numpy as np
import pytest
import reference_scorers as reference
import torch
from support import CPU, SPELLINGS, settings_for

import train_gpt as tg

VOCAB = len(SPELLINGS)
ALL_ON = {"NGRAM_CACHE": 1, "PPM_ENABLED": 1, "WITHIN_BOOST": 0.75, "WORD_BOOST": 0.8, "TTT_CHUNK_SIZE": 4}
FIXED_GATES = {"NGRAM_LEARNT_WEIGHT": 0, "PPM_LEARNT_WEIGHT": 0}


def make_scorers(capacity, spellings=SPELLINGS, **variables):
    return tg.Scorers(tg.ScorerSetup(settings_for(**ALL_ON | variables).score, spellings, capacity, CPU))


def score_block(scorers, span, p):
    lookups = scorers.look_up(span)
    targets, *queries = (
        torch.from_numpy(ids.astype(np.int64)) for ids in (span.targets, *(f["queries"] for f in lookups))
    )
    return scorers.replay(span, lookups, scorers.observe(torch.from_numpy(p).log().float(), targets, queries))


def batched(tokens, p, scorers=None, **variables):
    """As evaluation does it: each scorer's loss on each true target."""
    tokens = np.array(tokens, np.uint16)
    nats = score_block(scorers or make_scorers(len(p), **variables), tg.Span(tokens[:-1], tokens[1:, None]), p)
    return {name: losses[:, 0] for name, losses in nats.items()}


def stepwise(tokens, p, **variables):
    """As a proof does it: each scorer's whole distribution, before the target exists."""
    tokens, scorers, rows = np.array(tokens, np.uint16), make_scorers(len(p), **variables), []
    for i in range(len(p)):
        prefix, every_token = tokens[: i + 1].copy(), np.arange(VOCAB, dtype=np.uint16)[None]
        rows.append(score_block(scorers, tg.Span(prefix, every_token, advance=False), p[i : i + 1]))
        score_block(scorers, tg.Span(prefix, tokens[i + 1 : i + 2, None]), p[i : i + 1])
    return {name: np.exp(-np.concatenate([row[name] for row in rows])) for name in rows[0]}


def repetitive_text(rng, size):
    phrases = [rng.integers(0, VOCAB, rng.integers(1, 9)) for _ in range(6)]
    tokens = [1, *np.concatenate([phrases[i] for i in rng.integers(0, 6, size)])[:size].tolist()]
    return tokens, rng.dirichlet(np.full(VOCAB, rng.choice([0.3, 3])), size).clip(1e-20)


def random_settings(rng):
    choices = {
        "TOKEN_ORDER": [2, 3, 5],
        "TOKEN_THRESHOLD": [0, 0.5, 0.8, 1],
        "WORD_ORDER": [2, 3, 4],
        "NGRAM_MIN_ORDER": [2, 3],
        "NGRAM_ORDER": [3, 11],
        "NGRAM_ENTROPY": [0, 1],
        "HEDGE_ENABLED": [0, 1],
        "PPM_ORDER": [0, 2, 5],
        "PPM_CONF_THRESHOLD": [0.601, 0.901],
    }
    return {name: rng.choice(values) for name, values in choices.items()}


@pytest.mark.parametrize("seed", range(8))
def test_every_distribution_matches_its_reference(seed):
    rng = np.random.default_rng(seed)
    (tokens, p), variables = repetitive_text(rng, 150), random_settings(rng) | FIXED_GATES
    score = settings_for(**ALL_ON | variables).score
    expected = dict(zip(("tilt", "hedge"), reference.tilt_and_hedge(p, tokens, SPELLINGS, score), strict=True))
    expected |= {"cache": reference.cache(p, tokens, score), "ppm": reference.ppm(p, tokens, SPELLINGS, score)}
    found, nats = stepwise(tokens, p, **variables), batched(tokens, p, **variables)
    for name, distributions in expected.items():
        assert np.abs(distributions - p).max() > 0.02, name
        np.testing.assert_allclose(found[name], distributions, rtol=2e-5, err_msg=name)
        np.testing.assert_allclose(nats[name], -np.log(distributions[range(150), tokens[1:]]), atol=2e-5, err_msg=name)


@pytest.mark.parametrize("seed", range(6))
def test_distributions_sum_to_one_and_are_what_evaluation_charges(seed, monkeypatch):
    """The stepwise pass never holds a target or a later token, so equal losses show that evaluation uses neither."""
    rng = np.random.default_rng(seed)
    (tokens, p), variables = repetitive_text(rng, 150), random_settings(rng) | (FIXED_GATES if seed < 2 else {})
    monkeypatch.setattr(tg, "REPLAY_SPAN", 37)
    nats = batched(tokens, p, **variables)
    for name, distributions in stepwise(tokens, p, **variables).items():
        np.testing.assert_allclose(distributions.sum(1), 1, atol=1e-5, err_msg=name)
        np.testing.assert_allclose(-np.log(distributions[range(150), tokens[1:]]), nats[name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize("seed", range(20))
def test_counts_match_a_dictionary(seed):
    rng = np.random.default_rng(seed)
    length = int(rng.choice([1, 2, 4, 15]))
    alphabet = rng.choice([0, 1, 2, 3, 256, 65535], rng.integers(2, 6), replace=False)
    phrases = [rng.choice(alphabet, rng.integers(1, 40)) for _ in range(5)]
    tokens = np.concatenate([phrases[i] for i in rng.integers(0, 5, rng.choice([2, 300]))]).astype(np.uint16)
    span, history = tg.Span(tokens[:-1], tokens[1:, None]), {}
    known, counts = tg.CountTable(len(tokens) - 1).walk(tg.ngram_keys(span.tokens, 0, length), span)
    assert not known["total"][: length - 1].any()
    for i in range(length - 1, len(tokens) - 1):
        earlier = history.setdefault(tokens[i + 1 - length : i + 1].tobytes(), [])
        assert (known["total"][i], counts[i, 0]) == (len(earlier), earlier.count(tokens[i + 1]))
        if earlier:
            assert known["top_count"][i] == earlier.count(known["top"][i]) == max(map(earlier.count, set(earlier)))
            assert (known["latest"][i], known["distinct"][i]) == (earlier[-1], len(set(earlier)))
        earlier.append(int(tokens[i + 1]))


def test_contexts_that_fool_a_polynomial_hash_stay_apart():
    word = np.array([bin(i).count("1") % 2 for i in range(2048)], np.uint16)  # Thue-Morse
    keys = tg.ngram_keys(np.concatenate([word, 1 - word, word]), 0, 2048)
    assert keys[2047] == keys[6143] != keys[4095]


def test_with_the_models_weight_at_1_the_trie_gives_the_token_score():
    tokens, p = repetitive_text(np.random.default_rng(0), 40)
    p[::3, 4:9] = 1e-26  # masses that a difference of cumulative sums would lose
    p, variables = reference.normalised(p), FIXED_GATES | {"PPM_LAMBDA_LO": 1, "PPM_LAMBDA_HI": 1}
    along_paths = reference.ppm(p, tokens, SPELLINGS, settings_for(**variables).score)
    for distributions in (along_paths, stepwise(tokens, p, **variables)["ppm"]):
        np.testing.assert_allclose(np.log(distributions), np.log(p), atol=1e-6, rtol=1e-7)


@pytest.mark.parametrize("order", [0, 1, 3, 5])
def test_ppm_alone_is_method_d_with_exclusion(order):
    text = b"abracadabra, aaaaaaaa abracadabra \xff\x00 the rain in Spain stays mainly in the plain; " * 3
    spellings, p = [b"", b""] + [bytes([byte]) for byte in range(256)], np.full((len(text), 258), 1 / 258)
    scorers = make_scorers(len(text), spellings, PPM_ORDER=order, PPM_LAMBDA_LO=0, PPM_LAMBDA_HI=0, **FIXED_GATES)
    nats = batched([1, *(2 + byte for byte in text)], p, scorers)["ppm"]
    expected = np.array([-math.log(reference.method_d(text[:i], text[:i], order)[text[i]]) for i in range(len(text))])
    np.testing.assert_allclose(nats, expected - math.log(256 / 258), atol=1e-5)  # the model says that a token has bytes
    assert scorers.by_name["ppm"].alone_nats == pytest.approx(expected.sum())


@pytest.mark.parametrize("gates", [{}, FIXED_GATES, FIXED_GATES | {"HEDGE_ENABLED": 1}])
def test_random_tokens_cost_their_entropy(gates):
    tokens = [1, *np.random.default_rng(0).integers(0, VOCAB, 30_000)]
    nats = batched(tokens, np.full((30_000, VOCAB), 1 / VOCAB), TOKEN_ORDER=3, TOKEN_THRESHOLD=0, **gates)
    excess = {name: (losses.sum() - 30_000 * math.log(VOCAB)) / math.log(2) for name, losses in nats.items()}
    assert min(excess.values()) > -20
    if gates:
        assert excess["ppm"] > 30 and (excess["cache"] > 1000 or "HEDGE_ENABLED" in gates)
    else:  # a learnt weight falls to zero
        assert excess["cache"] < 1.01 and excess["ppm"] < 3.01


def test_a_learnt_weight_rises_where_the_tables_help():
    tokens, _ = repetitive_text(np.random.default_rng(0), 2000)
    nats = batched(tokens, np.full((2000, VOCAB), 1 / VOCAB))
    assert max(nats["cache"].sum(), nats["ppm"].sum()) < 0.9 * nats["control"].sum()
