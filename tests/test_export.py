"""Quantisation and the stored formats (E3, E4, E5)."""

import ast
import dataclasses
import io

import numpy as np
import pytest
import torch
from support import CPU, SCRIPT, random_model, settings_for

import train_gpt as tg


def random_checkpoint(inputs=lambda size: torch.randn(256, size)):
    torch.manual_seed(0)
    settings = settings_for(VOCAB_SIZE=100, NUM_LAYERS=2, NUM_LOOPS=0)
    weights = dict(random_model(settings).state_dict())
    matrices = [name for name in weights if name == "embedding" or tg.is_layer_matrix(name)]
    samples = {tg.hessian_name(name): inputs(weights[name].size(1)) for name in matrices}
    hessians = {name: x.T @ x for name, x in samples.items()}
    return tg.Checkpoint(tg.Card(settings.stored(), "tokenizer", 5, True), weights, hessians, 1.5)


def exported(checkpoint, **variables):
    arrays = tg.quantize(checkpoint, settings_for(**variables).export, CPU)
    return tg.dequantize(tg.unpack_artifact(tg.pack_artifact(checkpoint.card, arrays))[1])


def relative_error(ours, original):
    return float((ours.double() - original).norm() / original.double().norm())


def test_gptq_matches_the_update_rule_it_comes_from():
    torch.manual_seed(0)
    weight, x = torch.randn(6, 150), torch.randn(400, 150) @ torch.randn(150, 150).tril()
    hessian, step = x.T @ x, torch.full((6,), 0.4).half()
    codes = tg.gptq(weight, hessian, step, limit=5)

    # Optimal brain quantisation: round one column, correct all others, drop the column from the inverse Hessian.
    w, expected = weight.double() / step[:, None], torch.zeros(6, 150)
    inverse = torch.linalg.inv(hessian.double() + 0.01 * hessian.diagonal().mean() * torch.eye(150))
    for i in hessian.diagonal().argsort(descending=True):
        expected[:, i] = w[:, i].round().clamp(-5, 5)
        w -= torch.outer(w[:, i] - expected[:, i], inverse[i] / inverse[i, i])
        inverse -= torch.outer(inverse[:, i], inverse[i]) / inverse[i, i]
    assert codes.tolist() == expected.tolist()
    nearest = (weight / step[:, None]).round().clamp(-5, 5)
    gptq_error, nearest_error = (((c * step.float()[:, None] - weight) @ x.T).norm() for c in (codes, nearest))
    assert gptq_error < 0.7 * nearest_error


def test_each_matrix_gets_the_published_grid():
    checkpoint = random_checkpoint()
    arrays = tg.quantize(checkpoint, tg.ExportSettings(), CPU)
    for name, deviations in (("embedding", 14 / 63), ("layers.0.key", 13 / 31), ("layers.1.mlp_down", 11.5 / 31)):
        np.testing.assert_allclose(
            arrays[f"{name}:step"][:, 0], deviations * checkpoint.weights[name].std(1), rtol=1e-3
        )
    assert arrays["layers.0.head_gate"].dtype == np.float16


def test_lqer_corrects_the_three_worst_matrices():
    checkpoint = random_checkpoint()
    plain, corrected = exported(checkpoint, LQER_ENABLED=0), exported(checkpoint)
    errors = {name: (plain[name] - weight).norm() for name, weight in checkpoint.weights.items()}
    changed = {name for name in plain if not torch.equal(plain[name], corrected[name])}
    assert changed == set(sorted(errors, key=errors.get)[-3:])
    assert all((corrected[name] - checkpoint.weights[name]).norm() < errors[name] for name in changed)


@pytest.mark.parametrize(
    "inputs",
    [
        lambda size: torch.zeros(8, size),
        lambda size: torch.randn(64, size // 2).repeat(1, 2),
        lambda size: torch.randn(1, size) * 1e6,
        lambda size: torch.randn(64, size) * 1e-20,
        lambda size: torch.randn(64, size) * (torch.arange(size) % 2),
    ],
    ids=["zero", "duplicate", "rank-1", "tiny", "dead"],
)
def test_e3_degenerate_inputs_export(inputs):
    checkpoint = random_checkpoint(inputs)
    weights = exported(checkpoint)
    assert max(relative_error(weights[name], weight) for name, weight in checkpoint.weights.items()) < 0.3


def test_e4_zero_tiny_and_constant_rows_survive():
    checkpoint = random_checkpoint()
    matrix = checkpoint.weights["layers.0.query"]
    matrix[0], matrix[1], matrix[2] = 0, matrix[1] * 1e-5, 0.25
    checkpoint.weights["layers.0.mlp_down"].zero_()
    weights = exported(checkpoint, LQER_TOP_K=0)
    assert not weights["layers.0.query"][0].any() and not weights["layers.0.mlp_down"].any()
    assert max(relative_error(weights["layers.0.query"][row], matrix[row]) for row in (1, 2)) < 0.2
    assert not exported(checkpoint, LQER_TOP_K=99)["layers.0.mlp_down"].any()


def test_codes_come_back_exactly_and_cost_their_entropy():
    rng, card = np.random.default_rng(0), random_checkpoint().card
    codes = (rng.standard_t(5, (1000, 1000)) * 2.5).round().clip(-127, 127).astype(np.int8)
    arrays = {"a": codes, "b": np.full((3, 3), -8, np.int8), "c": np.float16([1.5, -2]), "d": np.int8([-128, 127])}
    artifact = tg.pack_artifact(card, arrays)
    card_back, arrays_back = tg.unpack_artifact(artifact)
    assert card_back == card and list(arrays_back) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(arrays_back[name], array, strict=True)
    counts = np.unique(codes, return_counts=True)[1]
    assert 1 < len(artifact) / (-(counts * np.log2(counts / codes.size)).sum() / 8) < 1.005


def test_e5_a_damaged_artifact_is_refused():
    checkpoint, rng = random_checkpoint(), np.random.default_rng(0)
    artifact = tg.pack_artifact(checkpoint.card, tg.quantize(checkpoint, tg.ExportSettings(), CPU))
    for position in (*range(48), *rng.integers(0, len(artifact), 50)):
        flipped = bytearray(artifact)
        flipped[position] ^= 1 << rng.integers(8)
        for content in (bytes(flipped), artifact[:position], artifact + b"\0"):
            with pytest.raises(tg.UserError, match=r"model\.golf (is damaged|is not an artifact|has format)"):
                tg.unpack_artifact(content, "model.golf")


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def saved(content):
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def test_a_checkpoint_comes_back_whole_or_is_refused(tmp_path):
    checkpoint = random_checkpoint()
    content = bytes(checkpoint.to_bytes())
    back = tg.Checkpoint.from_bytes(content, "file")
    assert dataclasses.replace(back, weights={}, hessians={}) == dataclasses.replace(
        checkpoint, weights={}, hessians={}
    )
    torch.testing.assert_close((back.weights, back.hessians), (checkpoint.weights, checkpoint.hessians), atol=0, rtol=0)
    flipped = bytearray(content)
    flipped[content.index(checkpoint.weights["embedding"].numpy().tobytes()) + 9] ^= 1
    for bad in (b"", content[:-99], bytes(flipped), saved(checkpoint.weights), saved(RunsCode(tmp_path / "ran"))):
        with pytest.raises(tg.UserError, match="file is damaged or is not a checkpoint"):
            tg.Checkpoint.from_bytes(bad, "file")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(tg.UserError, match="newer release"):
        tg.Checkpoint.from_bytes(saved({"format": 2}), "file")


def test_the_packed_script_is_the_same_program_on_the_same_lines():
    def statements(source):
        nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call | ast.Assign | ast.Return)]
        return sorted((node.lineno, ast.dump(node)) for node in nodes)

    source = SCRIPT.read_text(encoding="utf-8")
    packed, unpacked = tg.pack_script(source).decode(), {}
    exec(packed.rpartition("exec(")[0], unpacked)
    assert statements(unpacked["s"]) == statements(source)
    assert tg.pack_script(packed).decode() == packed
