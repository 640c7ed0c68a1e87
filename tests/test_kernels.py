"""The Triton kernels without a GPU: run by Triton's interpreter against their references, and compiled for Hopper."""

import pytest
import torch
import torch.nn.functional as F
from support import cpu_runtime, finished_run, launch, patched_script, run_here, settings_for

import train_gpt as tg
from check_cuda.traffic import heads_traffic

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
    assert "heads:triton mlp:triton loss:triton" in runs["fast"].log and "kernel_refused" not in runs["fast"].log
    assert "mlp:triton loss:plain" in runs["wrong"].log and "kernel_refused:loss:triton (it is" in runs["wrong"].log
    plain = run_here(tmp_path / "plain", DATA_PATH=data, **TINY)
    for run in runs.values():
        assert run.losses == pytest.approx(plain.losses, abs=1e-4)
        assert run.result["val_bpb"] == pytest.approx(plain.result["val_bpb"], abs=2e-3)


INTERPRETED_HEADS = """
os.environ["TRITON_INTERPRET"] = "1"
import torch
heads = tg.triton_kernels()["heads"]
torch.manual_seed(0)

def case(lengths, rows=1, padding=0, xsa=True, **settings):
    config = tg.ModelSettings(**{"model_dim": 64, "num_heads": 4, "num_kv_heads": 2} | settings)
    width = sum(config.joint_widths)
    joint = torch.randn(rows, sum(lengths), width + padding)[..., :width]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    bounds = torch.tensor([0, *lengths, 0, 0]).cumsum(0).int() if len(lengths) > 1 else None
    rotary = tg.rotary_table(config).float()[positions, None]
    return [joint, 5 * torch.rand(config.num_heads), tg.AttentionLayout(positions, bounds), rotary, config, xsa]
"""


@needs_triton
def test_the_heads_match_their_reference_at_every_kind_of_edge_and_never_read_ahead(tmp_path):
    patch = """
for arguments in (
    case([1, 1, 62, 64, 200, 3, 1], padding=56),
    case([131], rows=2, xsa=False, gated_attention=True, num_kv_heads=4, rope_dims=6),
    case([70, 9], sparse_attn_gate_enabled=False, num_kv_heads=1),
    case([1], rows=2),
):
    fast, plain = (tg.outputs_and_gradients(kernel, arguments, torch.float32) for kernel in (heads, tg.reference_heads))
    torch.testing.assert_close(fast, plain, atol=2e-4, rtol=1e-4)
joint, *others = case([40, 100])
before = heads(joint, *others)
joint[:, :40] *= -3
joint[:, 91:] *= -3
same = (heads(joint, *others) == before).all(2)[0]
same[0] = False  # XSA leaves nothing of a first token, whatever it is
print(*same.nonzero()[[0, -1], 0].tolist(), int(same.sum()))
sys.exit()
"""
    done = launch(patched_script(tmp_path, INTERPRETED_HEADS + patch))
    assert (done.returncode, done.stdout.split()) == (0, ["40", "90", "51"]), done.stderr


@needs_triton
def test_the_cuda_check_counts_the_bytes_that_the_heads_really_touch(tmp_path):
    patch = """
from triton.runtime import interpreter
touched = set()
launches = [0]

def watch(name, mask_at):
    sound = getattr(interpreter.InterpreterBuilder, name)
    def watched(builder, pointers, *others):
        size = pointers.get_element_ty().primitive_bitwidth // 8
        addresses = pointers.data[others[mask_at].data.astype(bool)].tolist()
        touched.update((launches[0], name, address, size) for address in addresses)
        return sound(builder, pointers, *others)
    setattr(interpreter.InterpreterBuilder, name, watched)

watch("create_masked_load", 0)
watch("create_masked_store", 1)
sound_launch = interpreter.GridExecutor.__call__
def launch(*arguments, **options):
    launches[0] += 1
    return sound_launch(*arguments, **options)
interpreter.GridExecutor.__call__ = launch
tg.outputs_and_gradients(heads, case([40, 24], model_dim=256), torch.float32)
print(launches[0], sum(size for *_, size in touched))
sys.exit()
"""
    done = launch(patched_script(tmp_path, INTERPRETED_HEADS + patch))
    assert done.returncode == 0, done.stderr
    launches, moved = map(int, done.stdout.split())
    of_any_attention = 64 * 4 * (6 * 256 + 6 * 128)  # q and the heads, k and v: twice, and their gradients
    counted = sum(heads_traffic(64, [2, 2, 64, 1], rope_dims=16, itemsize=4))
    assert launches == 4 and counted == pytest.approx(moved - of_any_attention, rel=0.005)


@pytest.mark.parametrize(("ours", "refusal"), [(2.0, ""), (3.0, "it is slower")])
def test_the_heads_step_aside_for_a_quicker_library(monkeypatch, capsys, ours, refusal):
    settings = settings_for()
    runtime = cpu_runtime(settings)
    monkeypatch.setattr(tg.Runtime, "flash", True)
    monkeypatch.setattr(tg, "fast_kernel", lambda part, name: tg.reference_heads)
    monkeypatch.setattr(tg, "kernel_milliseconds", lambda kernel, *others: ours if kernel is tg.fused_heads else 2.5)
    assert tg.kernel_mismatch("heads", "triton", settings.model, runtime) == refusal
    assert f"heads_ms triton:{ours:.2f} sdpa:2.50" in capsys.readouterr().out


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
