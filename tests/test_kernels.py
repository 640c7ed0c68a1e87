"""The Triton kernels without a GPU: run by Triton's interpreter against their references, and compiled for Hopper."""

import pytest
import torch
import torch.nn.functional as F
from support import cpu_runtime, finished_run, launch, patched_script, settings_for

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
TINY |= {"TTT_ENABLED": 0, "NGRAM_TILT_ENABLED": 0, "VAL_TOKENS": 20}


@needs_triton
def test_the_kernels_match_their_references_in_the_interpreter(tmp_path):
    patch = """
os.environ["TRITON_INTERPRET"] = "1"
import torch
tg.Runtime.multiprocessors = staticmethod(lambda device: 2)
shape = tg.ModelSettings(vocab_size=300, model_dim=80, mlp_mult=4.0)  # no size is a whole number of tiles
runtime = tg.Runtime(tg.RunSettings(dtype="float32"), torch.device("cpu"))
for part, kernel in tg.triton_kernels().items():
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
    assert runs["fast"].losses == pytest.approx(runs["wrong"].losses, abs=1e-4)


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
        tiles = {"a": [m, k], "b": [n, k], "hidden": [m, n], "out": [m, n]}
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
