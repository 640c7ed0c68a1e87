"""The trellis quantiser: its search, its error feedback, its statistics, and the budget."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from support import ROOT, SCRIPT, packed_row, random_model, run_here, settings_for, trainer_with
from toy_checkpoints import DEGENERATE_INPUTS, artifact_of, random_checkpoint, relative_error, weights_of

import train_gpt as tg

QUICK = {"TTT_ENABLED": 0, "NGRAM_TILT_ENABLED": 0, "VAL_DOCS": 1}


def viterbi(x, state=0):
    codes = np.empty(len(x), np.float32)
    return codes, tg.viterbi(
        np.float32(x), np.int64(state), codes, np.empty((len(x) + 1, tg.TRELLIS_STATES), np.float32)
    )


def test_viterbi_finds_the_best_of_all_paths():
    rng = np.random.default_rng(0)
    for _ in range(5):
        x, start, errors = rng.normal(0, 5, 11), rng.integers(tg.TRELLIS_STATES), {}
        for bits in itertools.product((0, 1), repeat=len(x)):
            state, subsets = start, []
            for bit in bits:
                subsets.append(tg.BRANCH_SUBSET[2 * state + bit])
                state = (2 * state + bit) % tg.TRELLIS_STATES
            codes = subsets + 4 * np.rint((x - subsets) / 4)
            errors[tuple(codes), state] = np.square(codes - x).sum()
        codes, last = viterbi(x, start)
        assert (tuple(codes), last) == min(errors, key=errors.get)


def test_the_trellis_gains_what_ungerboecks_code_should():
    x = np.random.default_rng(0).uniform(-100, 100, 20000)
    on_a_grid_of_2 = 4 / 12
    assert 1.25 < 10 * np.log10(on_a_grid_of_2 / np.square(viterbi(x)[0] - x).mean()) < 1.4


def correlated(size):
    x = torch.randn(4 * size, size) @ (torch.eye(size) + 0.3 * torch.randn(size, size))
    return (x.T @ x).double()


def test_feedback_on_both_sides_leaves_only_independent_rounding_errors():
    torch.manual_seed(0)
    w, g, h = 20 * torch.randn(40, 60), correlated(40), correlated(60)
    (down, _), (across, _) = tg.factor_hessian(g), tg.factor_hessian(h)
    error = w - torch.from_numpy(tg.round_with_feedback(w.numpy().copy(), across.numpy(), down.numpy(), 30000))
    residuals = down.inverse() @ error @ across.inverse().T
    assert residuals.abs().max() < 0.501

    def loss(e):
        return torch.trace(g @ e.double() @ h @ e.double().T)

    one_sided = w - torch.from_numpy(
        tg.round_with_feedback(w.numpy().copy(), across.numpy(), np.empty((40, 0), np.float32), 30000)
    )
    assert loss(error) < 0.6 * loss(one_sided) < 0.36 * loss(w - w.round())


def predicted_loss(checkpoint, weights):
    total = 0.0
    for name in (name for name in weights if tg.weight_rule(name).optimizer == "muon"):
        error, g = weights[name] - checkpoint.weights[name], checkpoint.hessians[f"{name}:output"]
        shares = g / g.trace().clamp_min(1e-30)
        total += float(torch.trace(shares @ error @ checkpoint.hessians[f"{name}:input"] @ error.T)) / 2
    return total


def test_every_matrix_loses_the_same_for_each_weight_whatever_its_sensitivity():
    checkpoint = random_checkpoint()
    checkpoint.hessians["layers.0.mlp_up:input"] *= 64
    weights = tg.dequantize(tg.trellis_quantizer(checkpoint)(0.02))
    for name in ("layers.0.mlp_up", "layers.1.mlp_up", "layers.1.mlp_down"):
        expected = weights[name].numel() * tg.TRELLIS_ERROR * 0.02**2 / 2
        assert predicted_loss(checkpoint, {name: weights[name]}) == pytest.approx(expected, rel=0.2)


def test_it_beats_int6_in_the_same_bytes():
    checkpoint = random_checkpoint(lambda size: torch.randn(512, size) * torch.randn(size).mul(0.5).exp(), MODEL_DIM=64)
    int6 = artifact_of(checkpoint, QUANTIZER="int6")
    trellis = artifact_of(checkpoint, room=len(int6))
    assert len(trellis) <= len(int6)
    assert predicted_loss(checkpoint, weights_of(trellis)) < 0.6 * predicted_loss(checkpoint, weights_of(int6))


def test_the_decoder_finds_the_encoders_codes(monkeypatch):
    swept, sweep, checkpoint = {}, tg.round_with_feedback, random_checkpoint(NUM_LAYERS=1, NUM_KV_HEADS=1)
    monkeypatch.setattr(tg, "round_with_feedback", lambda w, *others: swept.setdefault(w.tobytes(), sweep(w, *others)))
    _, arrays, _ = tg.decode_artifact(tg.pack_artifact(checkpoint.metadata, tg.trellis_quantizer(checkpoint)(0.03)))
    matrices = {name: weight.numpy() for name, weight in tg.dequantize(arrays).items() if tg.is_quantized(name)}
    assert len(matrices) == len(swept) == 7
    for name, weight in matrices.items():
        steps = np.outer(2 ** (arrays[f"{name}:row_steps"] / 4), 2 ** (arrays[f"{name}:column_steps"] / 4))
        assert any(np.array_equal(np.rint(weight / steps), codes) for codes in swept.values()), name


def test_a_stored_artifact_decodes_to_the_same_bits_everywhere():
    weights = weights_of((ROOT / "tests" / "format2" / "model.golf").read_bytes())
    digest = tg.sha256(b"".join(weights[name].numpy().astype("<f4").tobytes() for name in sorted(weights)))
    assert digest == "96ff034e52a122c03fe4f7090a6f0e9dbf28c715699ec4e39c885a61f563e189"


@pytest.mark.parametrize("inputs", DEGENERATE_INPUTS.values(), ids=DEGENERATE_INPUTS)
def test_degenerate_statistics_export(inputs):
    checkpoint = random_checkpoint(inputs)
    weights = weights_of(artifact_of(checkpoint))
    unquantised = predicted_loss(checkpoint, {name: 0 * weight for name, weight in weights.items()})
    assert predicted_loss(checkpoint, weights) <= 1e-3 * unquantised
    assert max(relative_error(weights[name], weight) for name, weight in checkpoint.weights.items()) < 1.5


def test_zero_tiny_constant_and_huge_weights_survive():
    checkpoint = random_checkpoint()
    matrix = checkpoint.weights["layers.0.query"]
    matrix[0], matrix[1], matrix[2], matrix[3, 3] = 0, matrix[1] * 1e-5, 0.25, 100
    checkpoint.weights["layers.0.mlp_down"].zero_()
    weights = weights_of(artifact_of(checkpoint))
    assert not weights["layers.0.mlp_down"].any()
    assert (weights["layers.0.query"] - matrix).abs().max() < 0.1


def test_an_outlier_coarsens_only_its_own_row():
    checkpoint, name = random_checkpoint(), "layers.0.mlp_down"
    before = tg.trellis_quantizer(checkpoint)(0.002)[f"{name}:row_steps"]
    checkpoint.weights[name][3, 3] = 100
    after = tg.trellis_quantizer(checkpoint)(0.002)[f"{name}:row_steps"]
    assert np.flatnonzero(after != before).tolist() == [3]


def test_a_zero_row_can_take_the_feedback_of_the_others():
    checkpoint, name = random_checkpoint(DEGENERATE_INPUTS["rank-1"]), "layers.0.mlp_down"
    checkpoint.weights[name][-1] = 0
    arrays = tg.trellis_quantizer(checkpoint)(0.002)
    assert max(np.abs(symbols).max() for key, symbols in arrays.items() if key.startswith("stream")) < 4096


def test_weighted_moments_spend_fewer_bits_on_an_attention_sink():
    """One token in 64 has a fixed input and gradients 30 times as large. Others have no gradient at all."""
    checkpoint, name = random_checkpoint(MODEL_DIM=64), "layers.0.value"
    weight = checkpoint.weights[name]
    x, grad = torch.randn(8192, weight.size(1)), torch.randn(8192, len(weight))
    x[::64] = x[0].clone()
    grad[::64] *= 30
    grad[1::64] = 0

    def loss_at_equal_bits(hessians):
        with_these = dataclasses.replace(checkpoint, weights={name: weight}, hessians=hessians)
        arrays = tg.trellis_quantizer(with_these)(10.0)
        error = tg.dequantize(arrays)[name] - weight
        bits = -(arrays[f"{name}:row_steps"].mean() + arrays[f"{name}:column_steps"].mean()) / 4  # plus a constant
        return ((x @ error.T) * grad).sum(1).square().mean() * 4**bits

    plain = {"layers.0.query": x.T @ x, f"{name}:output": grad.T @ grad}
    inputs, outputs = torch.zeros(x.size(1), x.size(1)), torch.zeros(len(weight), len(weight))
    tg.add_weighted_moments(inputs, outputs, x, grad)
    weighted = plain | {f"{name}:input": inputs, f"{name}:output": outputs}
    assert loss_at_equal_bits(weighted) < 0.3 * loss_at_equal_bits(plain)


@pytest.mark.parametrize(("version", "weighted"), [(1, ()), (2, "value:input")])
def test_an_older_checkpoint_exports_with_the_moments_that_it_has(monkeypatch, version, weighted):
    checkpoint = random_checkpoint()
    hessians = {name: x for name, x in checkpoint.hessians.items() if ":input" not in name or name.endswith(weighted)}
    older = dataclasses.replace(checkpoint, hessians=hessians)
    with pytest.raises(tg.UserError, match="bad shapes"):
        tg.decode_checkpoint(bytes(tg.encode_checkpoint(older)), "FILE")
    with monkeypatch.context() as patch:
        patch.setattr(tg, "CHECKPOINT_FORMAT", version)
        content = bytes(tg.encode_checkpoint(older))
    weights = weights_of(artifact_of(tg.decode_checkpoint(content, "FILE")))
    assert all(relative_error(weights[name], weight) < 0.01 for name, weight in checkpoint.weights.items())


@pytest.mark.parametrize("gate_spread", [0, 5], ids=["open", "gated"])
def test_calibration_measures_the_curvature_of_the_kl_divergence(gate_spread):
    """Random changes of one matrix cost what its Hessians say, the folded output scales and the embedding included.

    Where the MLP's gate is often closed, unweighted moments would give mlp_up a fraction of its cost.
    """
    settings = settings_for(VOCAB_SIZE=50, NUM_LAYERS=2, NUM_LOOPS=0, QK_GAIN_INIT=1, GPTQ_CALIBRATION_BATCHES=4)
    model, tokens = random_model(settings), tg.synthetic_tokens(4097, 50, 32)
    model.layers[0].mlp_scale *= 0.3
    model.layers[1].attn_scale *= 3
    model.layers[1].mlp_gate *= gate_spread
    model.layers[1].mlp_gate_bias -= 2 * gate_spread
    visits, row = model.config.visits(True), packed_row(tokens[:1025])
    hessians, _ = trainer_with(settings, model.state_dict()).calibrate([tokens], 0, visits, lambda: False)
    checkpoint = tg.Checkpoint(tg.ModelMetadata(settings.stored(), None, 0, True), {}, hessians, 0.0)

    def log_probs():
        return model.logits(model(row.ids, row.layout, visits)).double().log_softmax(-1)

    exact, generator = log_probs(), torch.Generator().manual_seed(0)
    for name in ("layers.0.mlp_down", "layers.0.value", "layers.1.attn_out", "layers.1.mlp_up", "embedding"):
        weight, kl = model.get_parameter(name), 0.0
        for _ in range(4):
            weight += (change := 0.003 * torch.randn(weight.shape, generator=generator))
            kl += float((exact.exp() * (exact - log_probs())).sum(-1).mean()) / 4
            weight -= change
        curvature = tg.cost_hessians(checkpoint, name)[0].trace()  # G's is 1
        assert kl == pytest.approx(float(0.003**2 * curvature / 2), rel=0.4), name


@pytest.mark.parametrize("bits", [2, 3.5, 5])
def test_the_search_fills_a_cap_that_binds(bits):
    checkpoint = random_checkpoint(MODEL_DIM=64, MLP_MULT=4, VOCAB_SIZE=1000)
    room = 4096 + int(sum(weight.numel() for weight in checkpoint.weights.values()) * bits / 8)
    assert 0.9995 * room <= len(artifact_of(checkpoint, room)) <= room


def test_the_search_stops_at_the_finest_useful_step():
    checkpoint = random_checkpoint(lambda size: 0.2 * torch.randn(256, size))  # or the floor on steps would come first
    artifact = artifact_of(checkpoint, 10**6)
    assert artifact == artifact_of(checkpoint, 10**8)
    assert 0.3 < predicted_loss(checkpoint, weights_of(artifact)) / tg.NEGLIGIBLE_NATS < 1.2


def test_the_search_never_prefers_what_is_too_large():
    def steps_of_a_thousand(coarseness):
        return bytes(1000 * max(1, round(-np.log2(coarseness))))

    assert len(tg.fill_budget(steps_of_a_thousand, 8000, 4990, 5)) == 4000
    assert len(tg.fill_budget(steps_of_a_thousand, 8000, 500, 5)) == 1000


def test_a_run_lands_just_under_its_cap(smoke_run, data, tmp_path):
    cap = smoke_run.result["artifact_bytes"] - smoke_run.result["model_bytes"] // 10
    source = {"EXPORT_CHECKPOINT": smoke_run.folder / "checkpoint.pt", "DATA_PATH": data}
    result = run_here(tmp_path, SUBMISSION_SIZE_CAP=cap, **source, **QUICK).result
    size = sum((tmp_path / name).stat().st_size for name in ("model.golf", "train_gpt.packed.py"))
    assert 0.9995 * cap <= size == result["artifact_bytes"] <= cap
    assert result["quantized_bpb"] == pytest.approx(result["prequant_bpb"], abs=0.01)


def test_a_cap_that_nothing_usable_fits_is_refused_before_training(data, tmp_path):
    with pytest.raises(tg.UserError, match=r"SUBMISSION_SIZE_CAP leaves .* Raise the cap"):
        run_here(tmp_path, DATA_PATH=data, SUBMISSION_SIZE_CAP=len(tg.pack_script(SCRIPT.read_bytes())) + 9999)
    assert "train_loss" not in (tmp_path / "train.log").read_text()


def test_a_checkpoint_without_gradient_statistics_is_refused(tmp_path):
    stored = ROOT / "tests" / "format1"
    with pytest.raises(tg.UserError, match="needs gradients"):
        run_here(tmp_path, PRESET="", DATA_PATH=stored, EXPORT_CHECKPOINT=stored / "checkpoint.pt", QUANTIZER="trellis")


def test_rounding_does_not_shrink_the_weights():
    """Shrinking lowers the KL divergence for its bytes, but weight decay leaves the loss a slope in that direction."""
    checkpoint = random_checkpoint(MODEL_DIM=64)
    weights = tg.dequantize(tg.trellis_quantizer(checkpoint)(0.05))
    for name in ("embedding", "layers.0.mlp_up", "layers.1.mlp_down"):
        original = checkpoint.weights[name]
        assert relative_error(weights[name], original) > 0.1
        assert (weights[name] * original).sum() / original.square().sum() == pytest.approx(1, abs=0.02)
