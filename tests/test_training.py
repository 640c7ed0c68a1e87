"""Rows, gradients, the schedule, the weight average and calibration."""

import numpy as np
import pytest
import torch
from support import packed_row, prepare, random_model, run_here, settings_for, trainer_with, write_jsonl

import train_gpt as tg

VOCAB = 64


def random_stream(size, seed=0, bos_share=0.05):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(size) < bos_share, tg.BOS, rng.integers(2, VOCAB, size)).astype(np.uint16)


def make_trainer(**variables):
    settings = settings_for(**{"VOCAB_SIZE": VOCAB, "TRAIN_BATCH_TOKENS": 512, "MICRO_BATCHES": 2} | variables)
    return trainer_with(settings, random_model(settings).state_dict())


def step_gradient(trainer, stream):
    loss, _ = trainer.accumulate(
        next(trainer.batches([stream], 0, trainer.rows)), trainer.model.config.visits(looped=True)
    )
    return loss, torch.cat([bank.grads.flatten() for bank in trainer.optimizer.banks])


@pytest.mark.parametrize("seed", range(20))
def test_rows_hold_every_target_once_in_one_shape(seed):
    rng = np.random.default_rng(seed)
    tokens = random_stream(rng.integers(2, 400), seed, bos_share=rng.choice([0, 0.02, 0.3, 1]))
    size, longest = int(rng.integers(32, 200)), int(rng.integers(1, 33))
    shape = tg.RowShape(size, longest, segments=size // longest + 9, padded=True)
    rows = shape.pack(tokens)
    ids, targets, positions = (np.concatenate([row[part][0] for row in rows]) for part in range(3))
    real = targets != tg.NO_TARGET
    assert ids[real].tolist() == tokens[:-1].tolist() and targets[real].tolist() == tokens[1:].tolist()
    expected = [0]
    for token in tokens[1:-1]:
        expected.append(0 if token == tg.BOS else (expected[-1] + 1) % shape.max_seqlen)
    assert positions[real].tolist() == expected
    assert len({tuple(array.shape for array in row) for row in rows}) == 1
    for *_, cu_seqlens in rows:  # as the flash kernels need them: every token in a segment, none too long
        assert (cu_seqlens[0], cu_seqlens[-1]) == (0, shape.tokens)
        assert 0 <= np.diff(cu_seqlens).min() <= np.diff(cu_seqlens).max() <= shape.max_seqlen


def test_shards_are_read_in_order_and_wrap():
    shards = [np.arange(0, 3), np.arange(0), np.arange(3, 7)]
    for start in range(16):
        assert tg.read_wrapping(shards, start, 17).tolist() == [(start + i) % 7 for i in range(17)]


def test_editing_one_document_leaves_the_next_unchanged():
    model = random_model(settings_for(VOCAB_SIZE=VOCAB))
    rows = [packed_row([1, 5, 6, last, 1, 7, 8, 9, 1]) for last in (10, 11)]
    before, after = (model.logits(model(row.ids, row.layout, model.config.visits(True)))[0] for row in rows)
    assert not torch.equal(before[3], after[3])
    assert torch.equal(before[4:], after[4:]) and torch.equal(before[:3], after[:3])


def test_each_micro_batch_is_clipped_before_averaging():
    stream = random_stream(513)
    alone = {"TRAIN_BATCH_TOKENS": 256, "MICRO_BATCHES": 1, "GRAD_CLIP_NORM": 0}
    raw = [step_gradient(make_trainer(**alone), stream[start:])[1] for start in (0, 256)]
    assert min(grad.norm() for grad in raw) > 0.3
    expected = sum(0.3 * grad / grad.norm() for grad in raw) / 2
    torch.testing.assert_close(step_gradient(make_trainer(), stream)[1], expected, atol=1e-6, rtol=1e-4)


def test_less_memory_splits_a_micro_batch_without_changing_its_gradient():
    stream = random_stream(513, bos_share=0.3)
    roomy, tight = make_trainer(TRAIN_SEQ_LEN=32), make_trainer(TRAIN_SEQ_LEN=32, MEMORY_GB=1e-4)
    assert [len(next(trainer.batches([stream], 0, trainer.rows))[0]) > 3 for trainer in (roomy, tight)] == [False, True]
    torch.testing.assert_close(step_gradient(tight, stream), step_gradient(roomy, stream), atol=1e-6, rtol=1e-4)


def test_the_memory_estimate_covers_what_the_backward_pass_keeps():
    settings = settings_for(PRESET="record", MODEL_DIM=128, VOCAB_SIZE=2048)
    model, row, kept = random_model(settings).requires_grad_(), packed_row(random_stream(513)), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = model.summed_loss(model(row.ids, row.layout, model.config.visits(True)), row.targets)
    estimate = 512 * tg.activation_bytes(settings.model, torch.float32, compiled=False)
    assert loss.requires_grad and 0.5 * estimate < sum(kept.values()) < estimate


def test_the_schedule():
    train = tg.TrainSettings()
    assert [tg.lr_multiplier(f, train) for f in (0, 0.15, 0.575, 0.95, 1.1)] == pytest.approx([1, 1, 0.5, 0.1, 0.1])
    assert [tg.muon_momentum(step, train) for step in (0, 750, 1500, 9999)] == pytest.approx([0.92, 0.945, 0.97, 0.97])


def test_the_stages_are_those_of_the_context_and_of_the_loop():
    assert tg.Settings().stages == [(0, 1024, False), (0.1, 2048, False), (0.35, 2048, True), (0.7, 3072, True)]
    assert settings_for(NUM_LOOPS=0).stages == [(0, 128, False)]
    assert settings_for(ENABLE_LOOPING_AT=0, TRAIN_SEQ_SCHEDULE="8@0,16@0.5").stages == [
        (0, 16, True),
        (0.5, 128, True),
    ]


def test_a_weights_rule_decides_its_optimizer_and_its_quantiser(monkeypatch):
    rule = tg.WeightRule("muon", "matrix_lr", "muon_wd", quantized=False)
    monkeypatch.setattr(tg, "WEIGHT_RULES", {"mlp_up": rule._replace(lr="min_lr"), **tg.WEIGHT_RULES})
    trainer = make_trainer()
    (bank,) = (bank for bank in trainer.optimizer.banks if trainer.model.layers[0].mlp_up in bank.grad_of)
    assert (bank.rule.muon, bank.rule.lr) == (True, 0.1)
    assert [tg.is_quantized(name) for name in ("layers.0.mlp_up", "layers.0.key", "skip_gate")] == [False, True, False]


def test_a_long_run_averages_with_the_published_decay():
    trainer = make_trainer()
    trainer.optimizer.steps = 3000
    for bank in trainer.optimizer.banks:
        bank.shard_average.copy_(bank.shard)
    start = trainer.model.embedding.detach().clone()
    step_gradient(trainer, random_stream(513))
    trainer.optimizer.step(1.0, 0.95)
    expected = 0.9965 * start + 0.0035 * trainer.model.embedding.detach()
    trainer.optimizer.adopt_average()
    torch.testing.assert_close(trainer.model.embedding.detach(), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e-12])
def test_a_vanishing_gradient_stays_finite(size):
    trainer = make_trainer(DTYPE="bfloat16")
    for bank in trainer.optimizer.banks:
        bank.grads.fill_(size)
    trainer.optimizer.step(1.0, 0.95)
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


def test_a_short_run_exports_a_trained_model_that_ttt_adapts_to_a_documents_habit(data, tmp_path):
    small = {"NUM_LAYERS": 2, "NUM_LOOPS": 0, "TRAIN_BATCH_TOKENS": 512, "MICRO_BATCHES": 1, "TTT_CHUNK_SIZE": 16}
    run = run_here(tmp_path / "run", DATA_PATH=data, ITERATIONS=50, VAL_LOSS_EVERY=50, **small)
    last_weights = float(run.log.partition("step:50/50 val_loss:")[2].split()[1].removeprefix("val_bpb:"))
    assert run.losses[-1] < 0.6 * run.losses[0]
    assert run.result["quantized_bpb"] < 1.1 * last_weights

    docs, val = (
        write_jsonl(tmp_path / name, [text]) for name, text in (("a.jsonl", "a"), ("b.jsonl", "Oslo the " * 99))
    )
    habit = prepare(tmp_path / "habit", "--docs", docs, "--val", val, "--sp", data / "tokenizer.model")
    result = run_here(tmp_path / "again", DATA_PATH=habit, EVAL_ARTIFACT=run.folder / "model.golf").result
    assert result["scorers"]["control"]["bpb"] < 0.97 * result["quantized_bpb"]


def test_warm_up_leaves_no_state():
    cold, warm, stream = make_trainer(), make_trainer(MAX_WALLCLOCK_SECONDS=600), random_stream(513)
    assert min(tg.warm_up_trainer(warm)) > 0
    for trainer in (cold, warm):
        step_gradient(trainer, stream)
        trainer.optimizer.step(1.0, 0.95)
        trainer.optimizer.adopt_average()
    torch.testing.assert_close(warm.model.state_dict(), cold.model.state_dict(), atol=0, rtol=0)


def test_hessians_sum_over_a_layers_visits():
    trainer = make_trainer(GPTQ_CALIBRATION_BATCHES=2, QUANTIZER="int6", MLP_GATE_ENABLED=0)
    hessians, batches = trainer.calibrate([random_stream(999)], 0, trainer.model.config.visits(True), lambda: False)
    assert batches == 2 and len(hessians) == 1 + 4 * 11
    # A normed input has a mean square of 1, which layer n divides by n + 1.
    diagonals = {name: hessian.diagonal().mean().item() for name, hessian in hessians.items()}
    names = ("embedding", "layers.1.query", "layers.4.query", "layers.9.mlp_up")
    assert [diagonals[name] for name in names] == pytest.approx([1, 1 / 2, 3 / 5, 1 / 10], rel=1e-4)


def test_every_optional_part_can_be_switched_off(data, tmp_path):
    names = (
        "XSA_LAST_N LN_SCALE SMEAR_GATE_ENABLED SPARSE_ATTN_GATE_ENABLED NUM_LOOPS PARALLEL_START_LAYER "
        "EMA_DECAY GRAD_CLIP_NORM WARMDOWN_FRAC MUON_MOMENTUM_WARMUP_STEPS LQER_ENABLED TTT_ENABLED "
        "NGRAM_TILT_ENABLED MIXER_ENABLED"
    ).split()
    result = run_here(tmp_path, DATA_PATH=data, ITERATIONS=3, NUM_LAYERS=1, **dict.fromkeys(names, 0)).result
    assert list(result["scorers"]) == ["control"] and result["val_bpb"] == result["quantized_bpb"]


def test_swa_exports_the_plain_average_of_every_nth_late_step():
    trainer, stream, history = make_trainer(SWA_ENABLED=1, SWA_EVERY=2), random_stream(513), []
    for rate in (1.0, 0.5, 0.19, 0.18, 0.17, 0.16, 0.15):
        step_gradient(trainer, stream)
        trainer.optimizer.step(rate, 0.95)
        history.append(trainer.model.embedding.detach().clone())
    trainer.optimizer.adopt_average()
    torch.testing.assert_close(trainer.model.embedding.detach(), (history[3] + history[5]) / 2)


def test_the_context_grows_on_schedule_and_no_token_is_skipped(data, tmp_path, monkeypatch):
    rows, accumulate = [], tg.Trainer.accumulate
    monkeypatch.setattr(tg.Trainer, "accumulate", lambda *args: (rows.append(args[1][0][0]), accumulate(*args))[1])
    small = {"NUM_LAYERS": 1, "NUM_LOOPS": 0, "MICRO_BATCHES": 1, "ITERATIONS": 5, "TTT_ENABLED": 0}
    run_here(tmp_path, DATA_PATH=data, TRAIN_SEQ_SCHEDULE="4@0.2, 8@.7", TRAIN_SEQ_LEN=16, **small)
    assert [int(row.layout.positions.max()) + 1 for row in rows] == [4, 8, 8, 8, 16]
    stream = tg.read_shard(data / "fineweb_train_000000.bin")
    assert torch.cat([row.ids[0] for row in rows]).tolist() == stream[: 5 * 1024].tolist()


def test_the_dense_gate_and_value_embeddings_follow_their_definitions():
    variables = {"GATED_ATTENTION": 1, "VE_DIM": 6, "VE_LAYERS": "1,4", "XSA_LAST_N": 0, "SPARSE_ATTN_GATE_ENABLED": 0}
    settings = settings_for(VOCAB_SIZE=VOCAB, **variables)
    start = tg.GPT(settings.model, torch.float32, tg.Kernels()).randomize(0).requires_grad_(False)
    assert [n for n, layer in enumerate(start.layers) if layer.value_scale == 1] == [1, 4]
    assert (start.layers[0].dense_gate_bias == 4).all() and start.value_table.std() == pytest.approx(0.01, rel=0.2)

    model, ids, a = random_model(settings), torch.tensor([[7]]), torch.randn(1, 1, 32)
    layer, shared = (
        model.layers[4],
        tg.SharedInputs(a, model.rotary[None, :1, None], tg.AttentionLayout(None), model.embed_values(ids)),
    )
    extra = layer.value_scale * model.value_strength * model.value_projection @ model.value_table[7]
    heads = (layer.value @ a[0, 0] + extra).view(2, 8).repeat_interleave(2, 0)  # a first token attends to itself
    gated = heads * torch.sigmoid(layer.dense_gate @ a[0, 0] + layer.dense_gate_bias)[:, None]
    expected = layer.attn_scale * (layer.attn_out @ gated.flatten())
    torch.testing.assert_close(layer.attention(a, layer.matrices(a.dtype), shared, tg.NOTHING_ATTACHED)[0, 0], expected)
