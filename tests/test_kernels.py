"""The Triton kernels without a GPU: run by Triton's interpreter against their references, and compiled for Hopper."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import cpu_runtime, finished_run, hopper_runtime, launch, patched_script, run_here, settings_for, split_of

import train_gpt as tg

needs_triton = pytest.mark.skipif(not tg.importable("triton"), reason="Triton has no build for this platform")

# The interpreter is chosen when Triton is imported, so these run in processes of their own.
AS_IF_HOPPER = """
os.environ["TRITON_INTERPRET"] = "1"
tg.Runtime.has_tma = property(lambda runtime: True, lambda runtime, found: None)
tg.Runtime.multiprocessors = staticmethod(lambda device: 2)
cases = tg.kernel_test_cases
tg.kernel_test_cases = lambda part, shape, tokens, runtime: cases(part, shape, 30, runtime)
"""
TINY = {"NUM_LAYERS": 1, "NUM_LOOPS": 0, "ITERATIONS": 3, "TRAIN_BATCH_TOKENS": 64, "MICRO_BATCHES": 1, "VAL_DOCS": 1}
TINY |= {"TTT_ENABLED": 0, "NGRAM_TILT_ENABLED": 0, "VAL_TOKENS": 20, "NUM_HEADS": 2, "NUM_KV_HEADS": 1}


@needs_triton
def test_the_kernels_match_their_references_in_the_interpreter(tmp_path):
    patch = """
os.environ["TRITON_INTERPRET"] = "1"
import torch
tg.Runtime.multiprocessors = staticmethod(lambda device: 2)
shape = tg.ModelSettings(vocab_size=300, model_dim=80, mlp_mult=4.0)  # no size is a whole number of tiles
runtime = tg.Runtime(tg.RunSettings(dtype="float32"), torch.device("cpu"))
for part in ("mlp", "loss"):
    kernel = tg.triton_kernels()[part]
    (arguments,) = tg.kernel_test_cases(part, shape, 150, runtime)
    fast, plain = (tg.outputs_and_gradients(k, arguments, torch.float32) for k in (kernel, getattr(tg.Kernels(), part)))
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-4)
    print(part, len(fast))
sys.exit()
"""
    done = launch(patched_script(tmp_path, patch))
    assert (done.returncode, done.stdout.split()) == (0, ["mlp", "4", "loss", "2"]), done.stderr


@needs_triton
def test_a_run_on_the_kernels_equals_a_plain_one_and_a_wrong_kernel_is_replaced(data, tmp_path):
    wrong = """
good = tg.triton_kernels()["loss"]
tg.triton_kernels()["loss"] = lambda raw, targets, cap: good(raw, targets, cap / 2)
"""
    runs = {
        name: finished_run(tmp_path / name, script=patched_script(tmp_path, patch), DATA_PATH=data, **TINY)
        for name, patch in (("fast", AS_IF_HOPPER), ("wrong", AS_IF_HOPPER + wrong))
    }
    assert "mlp:triton loss:triton" in runs["fast"].log and "kernel_refused" not in runs["fast"].log
    assert "mlp:triton loss:plain" in runs["wrong"].log and "kernel_refused:loss:triton (it is" in runs["wrong"].log
    plain = run_here(tmp_path / "plain", DATA_PATH=data, **TINY)
    for run in runs.values():
        assert run.losses == pytest.approx(plain.losses, abs=1e-4)
        assert run.result["val_bpb"] == pytest.approx(plain.result["val_bpb"], abs=2e-3)


@pytest.mark.parametrize(
    ("asked", "has_flash3", "attention"),
    [("auto", True, "flash3"), ("auto", False, "flash"), ("flash", True, "flash"), ("sdpa", True, "sdpa")],
)
def test_the_kernels_follow_from_the_settings_and_the_machine(monkeypatch, capsys, asked, has_flash3, attention):
    monkeypatch.setattr(tg, "importable", lambda module: has_flash3)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    settings = settings_for(PRESET="record", ATTENTION_KERNEL=asked)
    runtime = hopper_runtime(monkeypatch, settings)
    tg.choose_kernels(settings, runtime)
    assert runtime.kernel_names == {"attention": attention, "mlp": "triton", "loss": "triton"}
    command = "python -m pip install --no-deps flash_attn_3 --index-url https://download.pytorch.org/whl/cu128"
    assert (command in capsys.readouterr().out) == (not has_flash3)


def test_a_kernel_that_was_named_is_never_replaced(monkeypatch):
    settings = settings_for(PRESET="record", ATTENTION_KERNEL="flash")
    runtime = hopper_runtime(monkeypatch, settings)
    monkeypatch.setattr(tg, "kernel_mismatch", lambda part, name, *others: "it is far off" * (name == "flash"))
    with pytest.raises(tg.UserError, match=r"ATTENTION_KERNEL=flash cannot be used \(it is far off\)"):
        tg.choose_kernels(settings, runtime)


@pytest.mark.parametrize("mlp_mult", [0.5, 5])
def test_the_check_of_the_mlp_gives_every_program_several_tiles(monkeypatch, mlp_mult):
    asked = []
    monkeypatch.setattr(tg, "kernel_test_cases", lambda part, config, tokens, runtime: asked.append(tokens) or [])
    monkeypatch.setattr(tg.Runtime, "multiprocessors", staticmethod(lambda device: 132))
    settings = settings_for(PRESET="record", MLP_MULT=mlp_mult)
    tg.kernel_mismatch("mlp", "triton", settings.model, cpu_runtime(settings))
    for tiling in tg.UP_TILINGS.values():
        assert (asked[0] // tiling.rows) * math.ceil(settings.model.mlp_dim / tiling.columns) >= 2 * 132


@pytest.mark.parametrize(
    "variables",
    [
        {"PRESET": "demo", "TTT_ENABLED": 0},
        {"PRESET": "pr909,smoke", "NUM_HEADS": 2, "TTT_ENABLED": 1},
        {"TTT_V_LORA": 1},
    ],
)
def test_attention_gets_addresses_and_strides_in_multiples_of_16_bytes(variables):
    in_elements = []

    def attention(q, k, v, layout):
        in_elements.extend(n for x in (q, k, v) for n in (x.storage_offset(), *x.stride()[:-1]))
        return tg.reference_attention(q, k, v, layout)

    settings = settings_for(VOCAB_SIZE=50, **variables)
    model = tg.GPT(settings.model, torch.bfloat16, tg.Kernels(attention)).requires_grad_(False)
    tg.Evaluator(model, True, settings, cpu_runtime(settings), [b"a"] * 50).evaluate(split_of([tg.BOS, 7, 8, 9]))
    assert in_elements and not any(n % 8 for n in in_elements)


def test_a_change_to_the_logits_that_bfloat16_would_round_away_is_kept():
    settings = settings_for(VOCAB_SIZE=50, LOGIT_SOFTCAP=1000)
    model = tg.GPT(settings.model, torch.bfloat16, tg.Kernels()).requires_grad_(False)
    model.embedding += 0.5  # every raw logit is 16, where bfloat16's steps are 1/8
    state = torch.ones(1, 1, 32, dtype=torch.bfloat16)
    lora = tg.LoRA(state / 32, {"embedding": torch.full((1, 50, 1), 1 / 32, dtype=torch.bfloat16)})
    assert (model.logits(state, lora) - model.logits(state)).flatten().tolist() == pytest.approx(
        [1 / 32] * 50, rel=0.02
    )


@pytest.mark.parametrize("rope_dims", [2, 6, 8, 16])
def test_any_number_of_channels_rotates_as_complex_numbers_do(rope_dims):
    config = tg.ModelSettings(model_dim=16, num_heads=1, num_kv_heads=1, rope_dims=rope_dims)
    x = torch.randn(1, 5, 1, 16, generator=torch.Generator().manual_seed(0))
    found = tg.norm_and_rotate(x, torch.tensor([3.0]), tg.rotary_table(config)[None, :5, None], config)
    first, second, still = (3 * tg.rms_norm(x)).split([rope_dims // 2, rope_dims // 2, 16 - rope_dims], -1)
    angles = torch.arange(5.0)[:, None, None] * 10000 ** (-torch.arange(0, rope_dims, 2) / rope_dims)
    turned = torch.complex(first, second) * torch.polar(torch.ones_like(angles), -angles)
    torch.testing.assert_close(found, torch.cat([turned.real, turned.imag, still], -1))


@needs_triton
@pytest.mark.parametrize("kernel", ["forward", "backward", "loss"])
def test_the_kernels_compile_for_hopper(kernel):
    import triton
    from triton.backends.compiler import GPUTarget

    tg.triton_kernels()
    if kernel == "loss":
        function, options, constants = tg.loss_kernel, {"num_warps": 8}, {"CAP": 30.0, "V": 8192, "W": 8192}
        types = {"raw": "*bf16", "targets": "*i64", "losses": "*fp32", "grad": "*bf16"}
    else:
        function, constants = tg.up_kernel, {"K": 512, "BACKWARD": kernel == "backward"}
        m, n, k, warps, stages = tg.UP_TILINGS[constants["BACKWARD"]]
        tiles = {"a": [m, k], "b": [k, n] if kernel == "backward" else [n, k], "hidden": [m, n], "out": [m, n]}
        types = {name: f"tensordesc<bf16{tile}>" for name, tile in tiles.items()}
        options = {"num_warps": warps, "num_stages": stages}
    source = triton.compiler.ASTSource(triton.jit(function), types | dict.fromkeys(constants, "constexpr"), constants)
    built = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    assert built.asm["cubin"] and built.metadata.shared <= 227 * 1024
    assert kernel == "loss" or ("wgmma" in built.asm["ptx"] and "cp.async.bulk.tensor" in built.asm["ptx"])


@pytest.mark.parametrize("cap", [5.0, 30.0, 1000.0])
def test_the_plain_loss_and_its_gradient_are_those_of_cross_entropy(cap):
    settings = settings_for(VOCAB_SIZE=50, LOGIT_SOFTCAP=cap)
    ((raw, targets, _),) = tg.kernel_test_cases("loss", settings.model, 40, cpu_runtime(settings))
    expected = F.cross_entropy(cap * torch.tanh(raw.requires_grad_() / cap), targets, reduction="none")
    found = tg.reference_loss(raw.detach(), targets, cap)
    torch.testing.assert_close(found, (expected, *torch.autograd.grad(expected.sum(), raw)), atol=3e-4, rtol=0)
