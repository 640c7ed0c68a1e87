"""The score is causal, normalised and counted once (the S faults), through the real evaluation loop."""

import collections
import math

import numpy as np
import pytest
import torch
from support import cpu_runtime, random_model, settings_for, split_of

import train_gpt as tg

VOCAB = 12
TOY = {"VOCAB_SIZE": VOCAB, "NUM_LAYERS": 3, "LOOP_START": 0, "LOOP_END": 1, "NUM_LOOPS": 1, "PARALLEL_START_LAYER": 2}
TOY |= {"TTT_CHUNK_SIZE": 4, "TTT_EVAL_SEQ_LEN": 10, "EVAL_SEQ_LEN": 10, "TTT_LORA_LR": 0.02, "TOKEN_ORDER": 3}
PHRASE = [2, 3, 4, 5, 6, 7]
TOKENS = np.array([1, *PHRASE, 8, 9, 1, 1, 10, 1, *PHRASE * 3, 11, 1, 9, *PHRASE, 1])  # lengths 9, 1, 2, 20, 8


def evaluator(**variables):
    settings = settings_for(**TOY | variables)
    return tg.Evaluator(random_model(settings), True, settings, cpu_runtime(settings), settings.score.ttt_enabled)


def score(tokens, scorer=None, **variables):
    """Each scorer's loss on each target."""
    scorer, split = scorer or evaluator(**variables), split_of(tokens)
    hints = tg.token_hints(split.tokens, scorer.settings.score)
    return tg.scorer_nats(scorer.log_probs(split, hints), hints, split, scorer.settings.score)


def reference_hints(tokens, order, threshold):
    followers, leaders, hints = collections.defaultdict(collections.Counter), {}, []
    for position in range(1, len(tokens)):
        if position < order - 1:
            hints.append(tg.NO_HINT)
            continue
        context, target = tuple(tokens[position - order + 1 : position]), tokens[position]
        counts = followers[context]
        hints.append(
            leaders[context] if counts and counts[leaders[context]] / counts.total() >= threshold else tg.NO_HINT
        )
        counts[target] += 1
        if counts[target] > counts[leaders.setdefault(context, target)]:
            leaders[context] = target
    return hints


@pytest.mark.parametrize("seed", range(30))
def test_hints_match_a_dictionary(seed):
    rng = np.random.default_rng(seed)
    order, threshold = int(rng.choice([2, 3, 5, 16])), float(rng.choice([0, 0.5, 0.8, 1]))
    alphabet = rng.choice([0, 1, 2, 3, 256, 65535], rng.integers(2, 6), replace=False)
    phrases = [rng.choice(alphabet, rng.integers(1, 40)) for _ in range(5)]
    tokens = np.concatenate([phrases[i] for i in rng.integers(0, 5, rng.choice([2, 100]))]).astype(np.uint16)
    hints = tg.token_hints(tokens, tg.ScoreSettings(token_order=order, token_threshold=threshold))
    assert hints.tolist() == reference_hints(tokens.tolist(), order, threshold)


def test_contexts_with_the_same_hash_stay_apart():
    # The Thue-Morse word and its complement collide under every polynomial hash modulo 2^64.
    word = np.array([bin(i).count("1") % 2 for i in range(2048)], np.uint16)
    first = tg.first_occurrences(np.concatenate([word, 1 - word, word]), 2048, np.zeros(1 << 14, np.uint64))
    assert first[[2047, 4095, 6143]].tolist() == [2047, 4095, 2047]


def test_tilt_and_hedge_match_their_definitions():
    rng, split, settings = np.random.default_rng(0), split_of(TOKENS), settings_for(**TOY).score
    p = rng.dirichlet(np.ones(VOCAB), len(TOKENS) - 1)
    hints, every = tg.token_hints(split.tokens, settings), np.arange(len(p))
    nats = tg.scorer_nats(np.log(np.stack([p[every, TOKENS[1:]], p[every, hints]], 1)), hints, split, settings)
    assert {True, False} == {hint == target for hint, target in zip(hints, TOKENS[1:], strict=True) if hint >= 0}
    for start, length in zip(split.starts, split.lengths, strict=True):
        summed_loss = np.zeros(5)
        for i in range(start, start + length):
            if (i - start) % 4 == 0:
                weights = np.exp(-0.35 * summed_loss) / np.exp(-0.35 * summed_loss).sum()
            experts = p[i] * np.exp(2.625 * np.outer([0.5, 0.75, 1, 1.25, 1.5], np.arange(VOCAB) == hints[i]))
            chances = experts[:, TOKENS[i + 1]] / experts.sum(1)
            assert [nats["tilt"][i], nats["hedge"][i]] == pytest.approx(-np.log([chances[2], weights @ chances]))
            summed_loss -= np.log(chances)


@pytest.mark.parametrize("ttt", [0, 1])
def test_s1_every_target_is_scored_once_at_any_batch_size(ttt):
    alone, *batched = (score(TOKENS, TTT_ENABLED=ttt, TTT_BATCH_SIZE=size) for size in (1, 2, 32))
    assert len(alone["control"]) == len(TOKENS) - 1 and alone["control"].min() > 0
    for nats in batched:
        for name in ("control", "tilt", "hedge"):
            np.testing.assert_allclose(nats[name], alone[name], atol=2e-4)


@pytest.mark.parametrize("repeat", [0, 2])
def test_s1_a_dropped_or_repeated_batch_stops_the_run(monkeypatch, repeat):
    scorer = evaluator(TTT_BATCH_SIZE=2)
    monkeypatch.setattr(scorer.runtime, "queue", lambda jobs: [0] * repeat + list(range(1, jobs)))
    with pytest.raises(tg.RunError, match="exactly once"):
        score(TOKENS, scorer)


def test_plain_scoring_reads_each_document_alone():
    scorer = evaluator(TTT_ENABLED=0)
    nats, split = score(TOKENS, scorer)["control"], split_of(TOKENS)
    for start, length in zip(split.starts, split.lengths, strict=True):
        for begin in range(start, start + length, 10):
            window = torch.from_numpy(TOKENS[begin : min(begin + 10, start + length) + 1])
            state = scorer.model(window[None, :-1], tg.Layout(torch.arange(len(window) - 1)[None]), scorer.visits)
            expected = torch.nn.functional.cross_entropy(scorer.model.logits(state)[0], window[1:], reduction="none")
            np.testing.assert_allclose(nats[begin : begin + len(expected)], expected, atol=1e-5)


@pytest.mark.parametrize("target", [4, 15, 21, 28, 29, 36])
def test_s3_the_probabilities_of_all_targets_sum_to_one(target):
    scorer, totals = evaluator(), collections.Counter()
    for token in range(VOCAB):  # BOS too, which ends the document early
        tokens = TOKENS.copy()
        tokens[target + 1] = token
        totals.update({name: math.exp(-nats[target]) for name, nats in score(tokens, scorer).items()})
    assert totals == pytest.approx({"control": 1, "tilt": 1, "hedge": 1}, abs=1e-4)
    assert target == 4 or tg.token_hints(split_of(TOKENS).tokens, scorer.settings.score)[target] != tg.NO_HINT


@pytest.mark.parametrize("order", [2, 3, 16])
def test_s4_random_tokens_cost_their_entropy(order):
    split = split_of(np.append(1, np.random.default_rng(order).integers(0, 50, 50_000)))
    settings = tg.ScoreSettings(token_order=order, token_threshold=0)
    hints = tg.token_hints(split.tokens, settings)
    for nats in tg.scorer_nats(np.full((50_000, 2), -math.log(50)), hints, split, settings).values():
        assert nats.sum() >= 50_000 * math.log(50) - 20


@pytest.mark.parametrize("replacement", [1, 10])
def test_s5_changing_a_token_changes_no_earlier_loss(replacement):
    scorer = evaluator(TTT_Q_LORA=1, TTT_V_LORA=1)
    before = score(TOKENS, scorer)
    for position in range(13, 31):
        tokens = TOKENS.copy()
        tokens[position] = replacement
        for name, nats in score(tokens, scorer).items():
            np.testing.assert_allclose(nats[: position - 1], before[name][: position - 1], atol=2e-4)
            assert abs(nats[position - 1] - before[name][position - 1]) > 1e-3


def test_ttt_learns_from_the_second_chunk_on_and_within_a_document():
    adapted, frozen = score(TOKENS)["control"], score(TOKENS, TTT_LORA_LR=0)["control"]
    in_first_chunk = np.concatenate([np.arange(length) < 4 for length in split_of(TOKENS).lengths])
    assert (adapted == frozen)[in_first_chunk].all() and (adapted != frozen)[~in_first_chunk].all()
    assert not np.allclose(score(TOKENS, SEED=7)["control"], adapted, atol=1e-3)


def test_s7_scoring_and_adapting_leave_nothing_behind():
    scorer = evaluator()
    weights = {name: weight.clone() for name, weight in scorer.model.state_dict().items()}
    with torch.inference_mode():
        tg.plain_score(scorer.model, True, split_of(TOKENS[:7]), scorer.settings, scorer.runtime)
    first, second = score(TOKENS, scorer), score(TOKENS, scorer)
    assert first["hedge"].tolist() == second["hedge"].tolist() == score(TOKENS)["hedge"].tolist()
    torch.testing.assert_close(scorer.model.state_dict(), weights, atol=0, rtol=0)
    assert all(parameter.grad is None for parameter in scorer.model.parameters())


def test_r4_long_documents_get_smaller_batches():
    scorer = evaluator(TTT_EVAL_SEQ_LEN=1000, MEMORY_GB=0.1)
    split = split_of(np.concatenate([[1] + [2] * size for size in [9] * 40 + [5000] * 5 + [200] * 10]))
    batches = scorer.batches(split, scorer.make_adapters(split))
    assert sorted(np.concatenate(batches)) == list(range(55))
    assert len(batches[0]) < 5 and max(map(len, batches)) == 32
    token_bytes = tg.activation_bytes(scorer.model.shape, torch.float32, compiled=False)
    assert max(len(batch) * min(1000, split.lengths[batch].max()) * token_bytes for batch in batches) <= 1e8


def test_bpb_is_total_nats_over_ln_2_over_total_bytes():
    split = tg.Split(np.array([1, 5, 6, 1]), np.array([60000, 60000, 0], np.uint16))
    total = tg.Score.total(np.full(3, 40000 * math.log(2)), split)
    assert (total.bpb, total.tokens, total.bytes) == (pytest.approx(1), 3, 120000)
