"""The CUDA check must be able to fail: each kind of fault is planted in a copy of the script, at a small size."""

import json
import os
import subprocess

import pytest
from support import ROOT, SCRIPT

CUDA_PYTHON = os.environ.get("GOLF_CUDA_PYTHON")
pytestmark = pytest.mark.skipif(not CUDA_PYTHON, reason="needs the CUDA build of torch 2.9.1: run `make test-cuda`")

SOURCE = SCRIPT.read_text()
WITH_PADDED_STRIDES = SOURCE.replace('"comprehensive_padding": False', '"comprehensive_padding": True')
SMALL = {
    "NUM_LAYERS": "1",
    "NUM_LOOPS": "0",
    "PARALLEL_START_LAYER": "0",
    "MODEL_DIM": "128",
    "NUM_HEADS": "2",
    "NUM_KV_HEADS": "2",
    "MLP_MULT": "1",
    "XSA_LAST_N": "0",
    "SMEAR_GATE_ENABLED": "0",
    "SPARSE_ATTN_GATE_ENABLED": "0",
    "TTT_EVAL_SEQ_LEN": "128",
    "TTT_BATCH_SIZE": "4",
    "WARMUP_STEPS": "1",
}
TWO_LAYERS = dict.fromkeys(SMALL, "") | {
    "NUM_LAYERS": "2",
    "NUM_LOOPS": "0",
    "PARALLEL_START_LAYER": "0",
    "MLP_MULT": "4",
}


def check(folder, stage, plant="", script=SOURCE, **variables):
    """`python -m` looks in the working folder first, so the check imports the copy."""
    (folder / "train_gpt.py").write_text(f"{script}\n{plant}")
    environ = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT)} | SMALL | variables
    command = [CUDA_PYTHON, "-m", "check_cuda", "--only", stage]
    return subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True, timeout=600)


def in_every_norm(statement):
    return f"sound_norm = rms_norm\ndef rms_norm(x):\n    {statement}\n    return sound_norm(x)\n"


def assert_fails(done, *expected):
    """Each expected fault is the start of a message, and a part of the rest."""
    assert done.returncode == 1, done.stderr
    faults = json.loads(done.stdout.splitlines()[-1])["faults"]
    for start, part in expected:
        assert any(fault.startswith(start) and part in fault for fault in faults), faults
        assert f"error: {start}" in done.stderr


def test_a_sound_step_passes_and_ends_with_its_figures(tmp_path):
    done = check(tmp_path, "train")
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout.splitlines()[-1])
    passes = [figures["graphs"][f"step unlooped {direction}"] for direction in ("forward", "backward")]
    assert figures["row_tokens"] == 98304
    assert figures["kernels"] == sum(graph["kernels"] for graph in passes)
    assert figures["pointwise_mib"] == pytest.approx(sum(graph["pointwise_mib"] for graph in passes), abs=1)
    assert all(graph["launches"] > graph["kernels"] > 0 and graph["pointwise_mib"] > 0 for graph in passes)
    assert figures["own_kernels"] == ["loss_kernel", "up_kernel", "up_kernel"]
    estimate = figures["estimated_ms"]["unlooped"]
    assert estimate.pop("total") == pytest.approx(sum(estimate.values()), abs=0.3)
    assert "estimate, not a measurement: step unlooped" in done.stdout


@pytest.mark.parametrize("kernel", ["", "flash"])
def test_two_layers_keep_to_their_budget_on_either_library(tmp_path, kernel):
    done = check(tmp_path, "train", **TWO_LAYERS | {"WARMUP_STEPS": "", "ATTENTION_KERNEL": kernel})
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1])["pointwise_mib"] <= 9400


def test_a_change_that_gives_traffic_back_fails(tmp_path):
    plant = """
sound_mlp = fused_mlp
def fused_mlp(x, *others):
    return sound_mlp(x, *others) + 0.1 * sound_mlp(x / 2, *others)
"""
    assert_fails(check(tmp_path, "train", plant, **TWO_LAYERS), ("over budget: pointwise_mib", "3%"))


def test_one_more_launch_in_a_ttt_visit_fails(tmp_path):
    plant = """
sound_mlp = fused_mlp
def fused_mlp(x, up, down, config):
    return sound_mlp(x, up, 2 * down, config)
"""
    done = check(tmp_path, "ttt", plant, **TWO_LAYERS)
    assert_fails(done, ("over budget: ttt one-lane layer has 39 launches", "the 38"))


def test_a_backward_graph_that_fits_only_the_warm_ups_strides_fails(tmp_path):
    plant = """
def attention_heads(joint, gain, layout, rotary, config, xsa, attention, kv_cache):
    q, k, v = (x.unflatten(-1, (-1, config.head_dim)) for x in joint.split(config.joint_widths, -1)[:3])
    return attention(rms_norm(q), rms_norm(k), v, layout).flatten(2)
"""
    done = check(tmp_path, "ttt", plant, WITH_PADDED_STRIDES, **TWO_LAYERS, ATTENTION_KERNEL="flash")
    assert_fails(done, ("ttt one-lane layer backward: wrong layout", "expected size"))


def test_the_key_value_cache_compiles(tmp_path):
    done = check(tmp_path, "ttt", TTT_RECOMPUTE="16")
    assert done.returncode == 0, done.stderr
    assert "ttt one-lane cached layer" in json.loads(done.stdout.splitlines()[-1])["ttt_visit"]


def test_a_graph_break_fails(tmp_path):
    done = check(tmp_path, "train", in_every_norm("x = x * x.amax().item()"))
    assert_fails(done, ("step unlooped: graph break", "at train_gpt.py:"))


def test_a_graph_break_fails_where_the_script_would_go_on_uncompiled(tmp_path):
    done = check(tmp_path, "ttt", in_every_norm("torch._dynamo.graph_break()"))
    assert_fails(done, ("ttt one-lane layer: graph break", "graph_break()"))


def test_a_recompile_fails(tmp_path):
    plant = """
sound_adapter_step = adapter_step
def adapter_step(weights, *others):
    torch._dynamo.mark_static(weights)
    sound_adapter_step(weights, *others)
"""
    assert_fails(check(tmp_path, "ttt", plant), ("ttt adapter step: recompile", "size mismatch"))


def test_cpu_work_and_kernels_that_do_not_compile_fail(tmp_path):
    """These faults do not end the check, so one run shows them all."""
    plant = """
ON_HOST = torch.ones(3)
sound_norm = rms_norm
def rms_norm(x):
    x = x * ON_HOST.exp().sum()
    return sound_norm(x) + x.detach().to(torch.float8_e4m3fnuz).to(x.dtype)  # a format of AMD's

def loss_kernel(raw, targets, losses, grad, CAP: tl.constexpr, V: tl.constexpr, W: tl.constexpr):
    tl.arange(0, W - 1)

UP_TILINGS[True] = Tiling(128, 128, 64, 8, 9)  # more stages than shared memory holds
"""
    assert_fails(
        check(tmp_path, "train", plant, MODEL_DIM="256"),
        ("step unlooped forward: CPU input", "on_host"),
        ("step unlooped forward: CPU kernel", "ON_HOST.exp().sum()"),
        ("step unlooped forward: kernel does not compile: triton_", "fp8e4b8"),
        ("step unlooped forward: kernel does not compile: golf::loss", "power of 2"),
        ("step unlooped backward: kernel does not compile: golf::up", "shared memory"),
    )


def test_a_bad_setting_gives_status_2_and_one_line(tmp_path):
    done = check(tmp_path, "train", NUM_LAYERS="many")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: NUM_LAYERS=many") and done.stderr.count("\n") == 1
