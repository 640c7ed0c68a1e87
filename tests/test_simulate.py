"""The simulation must be able to fail: faults that only a GPU would show are planted in a copy of the script."""

import os
import subprocess

import pytest
from support import ROOT, as_environ
from test_check_cuda import CUDA_PYTHON, SOURCE, WITH_PADDED_STRIDES

import train_gpt as tg
from simulate import recipe

needs_cuda_build = pytest.mark.skipif(not CUDA_PYTHON, reason="needs torch 2.9.1's CUDA build: run `make test-cuda`")
ONE_LAYER = {"NUM_LAYERS": "1", "NUM_LOOPS": "0", "PARALLEL_START_LAYER": "0", "MLP_MULT": "1"}
NARROW = ONE_LAYER | {"MODEL_DIM": "128", "NUM_HEADS": "2", "NUM_KV_HEADS": "1"}


def simulate(folder, data, script, variables):
    """`python -m` looks in the working folder first, so the simulation imports the copy."""
    assert script != SOURCE
    (folder / "train_gpt.py").write_text(script)
    environ = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), "DATA_PATH": str(data)} | variables
    command = [CUDA_PYTHON, "-m", "simulate"]
    return subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True, timeout=900)


def assert_fails_before_training(done, message):
    assert done.returncode and message in done.stderr, done.stdout + done.stderr
    assert "train_loss" not in done.stdout


@needs_cuda_build
def test_a_backward_pass_that_fits_only_the_first_sizes_fails(tmp_path, data):
    done = simulate(tmp_path, data, WITH_PADDED_STRIDES, ONE_LAYER)
    assert_fails_before_training(done, "Compiled TTT fails here")
    assert "Recompil" in done.stderr or "expected size" in done.stderr


@needs_cuda_build
def test_a_cpu_tensor_in_the_mixer_fails(tmp_path, data):
    script = SOURCE.replace("position.new_zeros(len(position), 1)", "torch.zeros(len(position), 1)")
    done = simulate(tmp_path, data, script, NARROW | {"TTT_ENABLED": "0"})
    assert_fails_before_training(done, "Expected all tensors to be on the same device, but aten::cat")


@needs_cuda_build
@pytest.mark.parametrize("kernel", ["auto", "flash"])
def test_a_misaligned_stride_fails(tmp_path, data, kernel):
    script = SOURCE.replace("-sum(widths) % 8]", "0]")
    done = simulate(tmp_path, data, script, NARROW | {"ATTENTION_KERNEL": kernel})
    assert_fails_before_training(done, "misaligned address or stride")


@needs_cuda_build
def test_a_cpu_tensor_in_a_collective_fails(tmp_path, data):
    script = SOURCE.replace("runtime.sum_(total).div_(tokens)", "runtime.sum_(total.cpu()).div_(tokens)")
    done = simulate(tmp_path, data, script, NARROW | {"TTT_ENABLED": "0"})
    assert_fails_before_training(done, "NCCL has no backend for a CPU tensor")


@needs_cuda_build
def test_a_gradient_that_is_wrong_only_when_compiled_fails(tmp_path, data):
    right = "recompute_in_backward(work, use_reentrant=False)"
    done = simulate(tmp_path, data, SOURCE.replace(right, f"{right}.detach()"), NARROW | {"TTT_ENABLED": "0"})
    assert done.returncode == 1 and "error: gradients_looped_0 is" in done.stderr, done.stdout + done.stderr


def small_settings(**variables):
    environ = as_environ({"PRESET": "record"} | variables)
    return tg.make_settings(tg.requested_variables(environ | recipe.small_variables(environ)))


@pytest.mark.parametrize("preset", ["record", "pr2135", "pr2050", "pr1854", "pr909", "demo"])
def test_a_preset_keeps_its_widths_and_one_layer_of_each_kind(preset):
    small = small_settings(PRESET=preset).model
    full = tg.make_settings(tg.requested_variables({"PRESET": preset})).model
    for width in ("joint_widths", "mlp_dim", "vocab_size", "ve_dim"):
        assert getattr(small, width) == getattr(full, width)
    assert small.visits(looped=True) == ((0, 0, 1) if full.num_loops else (0, 1))
    assert (bool(small.parallel_start_layer), bool(small.value_layers)) == (
        bool(full.parallel_start_layer),
        bool(full.ve_dim),
    )


def test_the_users_variables_win():
    settings = small_settings(LOOP_START=2, MLP_MULT=3, ITERATIONS=9)
    assert settings.model.visits(looped=True) == (0, 1, 2, 2)
    assert (settings.model.mlp_dim, settings.train.iterations) == (1536, 9)
