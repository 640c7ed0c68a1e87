"""The score is causal, normalised and counted once, through the real evaluation loop."""

import collections
import itertools
import math
import types
import weakref

import numpy as np
import pytest
import torch
from support import SPELLINGS, cpu_runtime, packed_row, random_model, settings_for, split_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import train_gpt as tg

VOCAB = len(SPELLINGS)
TOY = {"VOCAB_SIZE": VOCAB, "NUM_LAYERS": 3, "LOOP_START": 0, "LOOP_END": 1, "NUM_LOOPS": 1, "PARALLEL_START_LAYER": 2}
TOY |= {"TTT_CHUNK_SIZE": 4, "TTT_CHUNK_GROWTH": 0, "TTT_EVAL_SEQ_LEN": 10, "EVAL_SEQ_LEN": 10, "TTT_LORA_LR": 0.02}
TOY |= {"TOKEN_ORDER": 3, "WITHIN_BOOST": 0.75, "WORD_BOOST": 0.75, "NGRAM_CACHE": 1, "PPM_ENABLED": 1}
MODES = {
    "plain": {"TTT_ENABLED": 0},
    "sliding": {"TTT_ENABLED": 0, "EVAL_STRIDE": 3},
    "ttt": {"TTT_Q_LORA": 1, "TTT_V_LORA": 1},
    "growing": {"TTT_CHUNK_SIZE": 2, "TTT_CHUNK_GROWTH": 1},
    "cached": {"TTT_RECOMPUTE": 1},
    "phased": {"PHASED_TTT_PREFIX_DOCS": 4, "PHASED_TTT_NUM_PHASES": 2, "TTT_WARM_START_A": 1},
}
PHRASE = [2, 3, 4, 5, 6, 7]
TOKENS = np.array([1, *PHRASE, 8, 9, 1, 1, 10, 1, *PHRASE * 3, 11, 1, 9, *PHRASE, 1])  # lengths 9, 1, 2, 20, 8


def evaluator(**variables):
    settings = settings_for(**TOY | variables)
    return tg.Evaluator(random_model(settings), True, settings, cpu_runtime(settings), SPELLINGS)


def score(tokens, **variables):
    """Each scorer's loss on each target."""
    return evaluator(**variables).evaluate(split_of(tokens))


@pytest.mark.parametrize("mode", MODES)
def test_every_target_is_scored_once_at_any_batch_size(mode):
    alone, *batched = (score(TOKENS, TTT_BATCH_SIZE=size, **MODES[mode]) for size in (1, 2, 32))
    assert len(alone["control"]) == len(TOKENS) - 1 and alone["control"].min() > 0
    for nats, name in itertools.product(batched, alone):
        np.testing.assert_allclose(nats[name], alone[name], atol=2e-4)


@pytest.mark.parametrize("repeat", [0, 2])
def test_a_dropped_or_repeated_chunk_stops_the_run(monkeypatch, repeat):
    scorer = evaluator(TTT_BATCH_SIZE=2)
    steps = scorer.steps
    monkeypatch.setattr(scorer, "steps", lambda lengths: [*steps(lengths)][:1] * repeat + [*steps(lengths)][1:])
    with pytest.raises(tg.RunError, match="exactly once"):
        scorer.evaluate(split_of(TOKENS))


@pytest.mark.parametrize(
    ("stride", "window_starts"), [(0, [0] * 10 + [10] * 10), (4, [0] * 10 + [4] * 4 + [8] * 4 + [12] * 2)]
)
def test_without_ttt_a_target_sees_its_own_documents_window(stride, window_starts):
    scorer, split = evaluator(TTT_ENABLED=0, EVAL_STRIDE=stride), split_of(TOKENS)
    nats = scorer.evaluate(split)["control"]
    for start, length in zip(split.starts, split.lengths, strict=True):
        for position in range(length):
            window = torch.from_numpy(TOKENS[start + window_starts[position] : start + position + 1])
            state = scorer.model(window[None], tg.AttentionLayout(torch.arange(len(window))[None]), scorer.visits)
            expected = -scorer.model.logits(state)[0, -1].log_softmax(0)[TOKENS[start + position + 1]]
            assert nats[start + position] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize(("mode", "target"), [*itertools.product(MODES, [21, 36]), ("ttt", 4), ("ttt", 28)])
def test_the_probabilities_of_all_targets_sum_to_one(mode, target):
    totals = collections.Counter()
    for token in range(VOCAB):  # BOS too, which ends the document early
        tokens = TOKENS.copy()
        tokens[target + 1] = token
        nats = score(tokens, **MODES[mode])
        totals.update({name: math.exp(-losses[target]) for name, losses in nats.items()})
    assert totals == pytest.approx(dict.fromkeys(evaluator().score.scorers, 1), abs=1e-4)
    assert target == 4 or all(nats[name][target] != nats["control"][target] for name in ("hedge", "cache", "ppm"))


@pytest.mark.parametrize("mode", MODES)
def test_changing_a_token_changes_no_earlier_loss(mode):
    before = score(TOKENS, **MODES[mode])
    for position in range(13, 31):
        tokens = TOKENS.copy()
        tokens[position] = 1 if position % 2 else 10
        for name, nats in score(tokens, **MODES[mode]).items():
            np.testing.assert_allclose(nats[: position - 1], before[name][: position - 1], atol=2e-4)
            assert abs(nats[position - 1] - before[name][position - 1]) > 1e-3


def test_no_scorer_feeds_the_ttt_gradient():
    alone = score(TOKENS, **dict.fromkeys(map(str.upper, tg.SCORER_SWITCHES.values()), 0))
    assert list(alone) == ["control"] and alone["control"].tolist() == score(TOKENS)["control"].tolist()


def test_ttt_learns_from_the_second_chunk_on_and_within_a_document():
    adapted, frozen = score(TOKENS)["control"], score(TOKENS, TTT_LORA_LR=0)["control"]
    in_first_chunk = np.concatenate([np.arange(length) < 4 for length in split_of(TOKENS).lengths])
    assert (adapted == frozen)[in_first_chunk].all() and (adapted != frozen)[~in_first_chunk].all()
    assert not np.allclose(score(TOKENS, SEED=7)["control"], adapted, atol=1e-3)


def test_chunks_start_small_by_default_and_reach_their_size():
    def sizes(**variables):
        chunks = evaluator(TTT_CHUNK_SIZE=48, TTT_EVAL_SEQ_LEN=200, **variables).chunks()
        return [chunk.end - chunk.begin for chunk in itertools.islice(chunks, 12)]

    assert sizes() == [16] * 6 + [24, 24, 32, 40, 48, 48]
    assert sizes(TTT_FIRST_CHUNK=0) == sizes(TTT_FIRST_CHUNK=99) == [48] * 12


def test_only_a_phase_learns_the_two_softcaps_and_each_bends_its_own_side(monkeypatch):
    monkeypatch.setattr(tg, "PHASE_LR", 0.5)
    phased = {"PHASED_TTT_PREFIX_DOCS": 3, "LOGIT_SOFTCAP": 1}
    learnt, fixed = evaluator(**phased), evaluator(**phased, ASYM_LOGIT_RESCALE=0)
    with_two, with_one = (scorer.evaluate(split_of(TOKENS))["control"] for scorer in (learnt, fixed))
    assert with_two[:12].tolist() == with_one[:12].tolist() and (with_two[12:] != with_one[12:]).all()
    above, below = learnt.model.softcaps.tolist()
    assert fixed.model.softcaps is None and len({above, below, 1.0}) == 3
    state = torch.randn(1, 5, learnt.model.config.model_dim)
    raw = state @ learnt.model.embedding.T
    expected = torch.where(raw > 0, above * (raw / above).tanh(), below * (raw / below).tanh())
    torch.testing.assert_close(learnt.model.logits(state), expected)


def test_chunks_grow_with_the_position_and_the_work_is_counted():
    scorer = evaluator(TTT_CHUNK_SIZE=16, TTT_CHUNK_GROWTH=0.5, TTT_MAX_CHUNK=64, TTT_EVAL_SEQ_LEN=200)
    chunks = list(itertools.islice(scorer.chunks(), 9))
    assert [chunk.end for chunk in chunks] == [16, 32, 48, 72, 104, 152, 216, 280, 344]
    assert [chunk.first for chunk in chunks[5:]] == [0, 16, 80, 144]
    assert tg.token_passes(scorer, np.array([1, 16, 17, 220])).tolist() == [1, 16, 16 + 17, 424 + 200 + 140]


@pytest.mark.parametrize("recompute", [0, 3])
def test_cached_keys_differ_from_fresh_ones_only_by_what_was_learnt_since(recompute):
    def both(**variables):
        variables |= {"TTT_EVAL_SEQ_LEN": 30, "VE_DIM": 4, "VE_LAYERS": 1}
        return [score(TOKENS, TTT_RECOMPUTE=size, **variables)["control"] for size in (recompute, 30)]

    np.testing.assert_allclose(*both(TTT_LORA_LR=0), atol=1e-5)
    assert not np.allclose(*both(), atol=1e-2)
    assert tg.token_passes(evaluator(TTT_RECOMPUTE=recompute), np.array([12])).tolist() == [12 + 2 * recompute]


def test_a_cache_follows_the_window_as_it_slides():
    one_layer = {"NUM_LAYERS": 1, "NUM_LOOPS": 0, "SMEAR_GATE_ENABLED": 0, "TTT_LORA_LR": 0}  # keys see no context
    cached, fresh = (score(TOKENS, TTT_RECOMPUTE=size, **one_layer)["control"] for size in (2, 30))
    np.testing.assert_allclose(cached, fresh, atol=1e-5)


def test_a_phase_is_an_epoch_of_sgd_on_the_documents_scored_so_far(monkeypatch):
    monkeypatch.setattr(tg, "PHASE_STEP_TOKENS", 6)
    monkeypatch.setattr(tg, "PHASE_LR", 0.1)
    phased = score(TOKENS, PHASED_TTT_PREFIX_DOCS=3, TTT_WARM_START_A=0, ASYM_LOGIT_RESCALE=0)["control"]
    assert phased[:12] == pytest.approx(score(TOKENS)["control"][:12], abs=1e-4)

    by_hand = evaluator()
    model, weights = by_hand.model.requires_grad_(), list(by_hand.model.parameters())
    momenta = [0] * len(weights)
    for start, rate in ((0, 0.1), (6, 0.05)):
        row = packed_row(TOKENS[start : start + 7], 10)
        loss = model.summed_loss(model(row.ids, row.layout, by_hand.visits), row.targets) / 6
        grads = torch.autograd.grad(loss, weights, materialize_grads=True)
        clip = min(1, 1 / torch.cat([grad.flatten() for grad in grads]).norm())
        momenta = [0.9 * momentum + clip * grad for momentum, grad in zip(momenta, grads, strict=True)]
        for weight, momentum in zip(weights, momenta, strict=True):
            weight.data -= rate * momentum
    model.requires_grad_(False)
    assert phased[12:] == pytest.approx(by_hand.evaluate(split_of(TOKENS))["control"][12:], abs=1e-3)
    assert phased[12:] != pytest.approx(score(TOKENS)["control"][12:], abs=0.05)


def test_a_warm_start_is_the_a_that_the_phases_last_document_ended_with(monkeypatch):
    warm, cold = evaluator(**MODES["phased"] | {"PHASED_TTT_NUM_PHASES": 1}), evaluator(TTT_BATCH_SIZE=1)
    nats = warm.evaluate(split_of(TOKENS))["control"]
    in_order = lambda evaluator, lengths, documents: [np.array([index]) for index in sorted(documents)]  # noqa: E731
    monkeypatch.setattr(tg, "plan_batches", in_order)
    cold.evaluate(split_of(TOKENS[:33]))  # document 3 comes last
    ended_with = cold.adapters.weights[0, : cold.adapters.a_numel]
    torch.testing.assert_close(warm.adapters.initial_a(4), ended_with, atol=1e-4, rtol=0)
    assert not torch.allclose(ended_with, cold.adapters.initial_a(3), atol=1e-3)
    assert nats[36:] != pytest.approx(score(TOKENS, PHASED_TTT_PREFIX_DOCS=4, TTT_WARM_START_A=0)["control"][36:])


@pytest.mark.parametrize("mode", ["ttt", "phased"])
def test_scoring_and_adapting_leave_the_model_as_it_was(mode):
    settings = settings_for(**TOY | MODES[mode])
    model, runtime = random_model(settings), cpu_runtime(settings)
    with torch.inference_mode():
        tg.plain_score(model, True, split_of(TOKENS[:7]), settings, runtime)
    first, second = (
        tg.Evaluator(model, True, settings, runtime, SPELLINGS).evaluate(split_of(TOKENS)) for _ in range(2)
    )
    assert first["hedge"].tolist() == second["hedge"].tolist()
    torch.testing.assert_close(model.state_dict(), random_model(settings).state_dict(), atol=0, rtol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made under it hold at one time."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize(
    ("length", "variables"),
    [
        (120, {"TTT_CHUNK_SIZE": 50}),
        (4, {"TTT_CHUNK_SIZE": 2, "TTT_LORA_RANK": 64}),
        (400, {"TTT_CHUNK_SIZE": 8, "TTT_RECOMPUTE": 0, "NUM_KV_HEADS": 4}),
    ],
    ids=["activations", "adapters", "cache"],
)
def test_a_batch_stays_within_the_memory_that_it_is_given(length, variables):
    scorer = evaluator(TTT_EVAL_SEQ_LEN=1000, MEMORY_GB=0.05, TTT_BATCH_SIZE=1000, **variables)
    split = split_of(tg.synthetic_tokens(1000 * length + 1, VOCAB, length))
    batch = tg.plan_batches(scorer, split.lengths, np.arange(1000))[0]
    tokens = torch.from_numpy(split.tokens.astype(np.int64))
    no_scorers = types.SimpleNamespace(tokens=tokens, open_batch=lambda *_: None, keep=lambda *_: None)
    with PeakMemory() as memory:
        scorer.score_batch(split, batch, no_scorers)
    assert 1 < len(batch) < 1000 and 0.1 * 5e7 < memory.peak <= 5e7


def test_bpb_is_total_nats_over_ln_2_over_total_bytes():
    split = tg.Split(np.array([1, 5, 6, 1]), np.array([60000, 60000, 0], np.uint16))
    total = tg.Score.total(np.full(3, 40000 * math.log(2)), split)
    assert (total.bpb, total.tokens, total.bytes) == (pytest.approx(1), 3, 120000)
