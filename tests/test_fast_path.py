"""The fast paths without a GPU: the CUDA path traced on meta tensors, and the CPU's compiled path run for real."""

import collections
import functools
import sys
import types

import numpy as np
import pytest
import torch
from support import (
    cpu_runtime,
    finished_run,
    packed_row,
    patched_script,
    random_model,
    run_here,
    settings_for,
    split_of,
)
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

import train_gpt as tg
from check_cuda.meta import META, MetaRuntime  # meta tensors hold no values, so any wait for the device is an error

SHALLOW = {"NUM_LAYERS": 4, "LOOP_START": 1, "LOOP_END": 1, "NUM_LOOPS": 1, "PARALLEL_START_LAYER": 2}


@pytest.fixture
def graphs(monkeypatch):
    """Makes torch.compile stop short of generating code, and lists the operators of each graph that it traces."""
    traced = []

    def record(graph, inputs):
        traced.append(collections.Counter(str(node.target) for node in graph.graph.nodes))
        return make_boxed_func(graph)

    torch.compiler.reset()
    tg.compiler_failure.cache_clear()
    backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)  # as Inductor does
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    yield traced
    tg.compiler_failure.cache_clear()


def h100(monkeypatch, settings, memory=80e9):
    monkeypatch.setattr(tg.Runtime, "describe", staticmethod(lambda device: tg.DeviceInfo("H100", 9, 0.8 * memory)))
    monkeypatch.setattr(tg, "kernel_mismatch", lambda *arguments: "")
    runtime = MetaRuntime(settings.run)
    runtime.has_tma &= tg.importable("triton")
    tg.choose_kernels(settings, runtime)
    return runtime


@pytest.mark.parametrize("kernel", ["auto", "flash"])
def test_a_full_size_step_traces_whole_and_never_recompiles_or_waits(monkeypatch, graphs, kernel):
    settings = settings_for(PRESET="record", TRAIN_BATCH_TOKENS=98304, MICRO_BATCHES=1, ATTENTION_KERNEL=kernel)
    monkeypatch.setattr(tg.GPT, "randomize", lambda model, seed: model)
    trainer = tg.Trainer(settings, h100(monkeypatch, settings))
    assert trainer.compiled and trainer.runtime.flash and trainer.model.dtype == torch.bfloat16
    assert trainer.rows.tokens == 98304

    def step(document_length, looped, rate, seq_len=0):
        batch = next(trainer.batches([tg.synthetic_tokens(99999, 8192, document_length)], seq_len=seq_len))
        trainer.accumulate(batch, settings.model.visits(looped))
        trainer.optimizer.step(rate, rate)
        return len(batch[0])

    step(2048, False, 0.0), step(2048, True, 0.0)
    operators = ("aten._flash_attention_forward.default", "aten._flash_attention_backward.default")
    if kernel == "auto" and trainer.runtime.has_tma:
        operators = ("golf.heads.default", "golf.heads_grad.default")
    for operator in operators:
        assert [graph[operator] for graph in graphs if graph[operator]] == [11, 17]
    if trainer.runtime.has_tma:
        assert [graph["golf.up.default"] for graph in graphs if graph["golf.up.default"]] == [11, 11, 17, 17]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert [step(1500, False, 0.9, seq_len=1024), step(5000, True, 0.5), step(200, True, 0.1)] == [1, 1, 3]


def test_calibration_runs_on_the_cuda_path(monkeypatch):
    settings = settings_for(DTYPE="auto", COMPILE="off")
    trainer = tg.Trainer(settings, h100(monkeypatch, settings))
    hessians, _ = trainer.calibrate([tg.synthetic_tokens(999, 99, 50)], 0, settings.model.visits(True), lambda: False)
    assert {(hessian.device, hessian.dtype) for hessian in hessians.values()} == {(META, torch.float32)}


@pytest.mark.parametrize(("memory", "rows"), [(80e9, 1), (40e9, 2), (24e9, 4), (12e9, 7)])
def test_a_smaller_gpu_splits_a_micro_batch(monkeypatch, memory, rows):
    settings = tg.Settings()
    shape = tg.plan_rows(settings, h100(monkeypatch, settings, memory), compiled=True)
    assert len(shape.pack(tg.synthetic_tokens(98305, 8192, 900))) == rows
    assert shape.tokens * tg.activation_bytes(settings.model, torch.bfloat16, compiled=True) <= 0.8 * memory


@pytest.mark.parametrize("recompute", [32768, 47])
def test_ttt_never_recompiles_or_waits_after_warm_up(monkeypatch, graphs, recompute):
    settings = settings_for(PRESET="record", TTT_EVAL_SEQ_LEN=200, TTT_BATCH_SIZE=8, TTT_RECOMPUTE=recompute, **SHALLOW)
    runtime = h100(monkeypatch, settings)
    model = tg.GPT(settings.model, runtime.score_dtype, runtime.kernels).requires_grad_(False).to(META)
    evaluator = tg.Evaluator(model, True, settings, runtime, [])
    assert not evaluator.compiler.warm_up(evaluator)
    assert evaluator.compiler.enabled and any("aten.bmm.default" in graph for graph in graphs)

    lengths = [330, 200, 145, 96, 80, 49, 48, 48, 30, 2, 1, 1, 1, 1, 1, 1, 1]
    split = split_of(np.concatenate([[1] + [2] * (length - 1) for length in [*lengths, 1]]))
    scorers = tg.Scorers(tg.ScorerSetup(settings.score, [], sum(lengths), META))
    queries = [
        runtime.share(facts["queries"]) for facts in scorers.look_up(tg.Span(split.tokens[:-1], split.tokens[1:, None]))
    ]
    record = tg.Observations(runtime.upload(split.tokens.astype(np.int64)), scorers, queries, settings.model.vocab_size)
    with torch.compiler.set_stance("fail_on_recompile"):
        for documents in tg.plan_schedule(evaluator, split.lengths).batches:
            evaluator.score_batch(split, documents, record)


def test_ttt_goes_on_uncompiled_if_the_compiler_fails(monkeypatch, capsys):
    settings, split = settings_for(VOCAB_SIZE=64, **SHALLOW), split_of(tg.synthetic_tokens(121, 64, 60))
    model, runtime = random_model(settings), cpu_runtime(settings)
    expected = tg.Evaluator(model, True, settings, runtime, []).evaluate(split)["control"]
    monkeypatch.setattr(tg.Runtime, "flash", True)
    monkeypatch.setattr(runtime, "compiles", lambda repays_on_cpu: True)
    monkeypatch.setattr(torch, "compile", lambda function, **options: lambda *arguments: 1 / 0)
    evaluator = tg.Evaluator(model, True, settings, runtime, [])
    tg.warm_up_evaluator(evaluator)
    assert "ttt_compile:unavailable (ZeroDivisionError" in capsys.readouterr().out
    assert evaluator.evaluate(split)["control"].tolist() == expected.tolist()


def test_flash_attention_3_gets_the_arguments_of_its_interface(monkeypatch):
    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False):
        assert causal and cu_seqlens_q is cu_seqlens_k and cu_seqlens_q.dtype == torch.int32
        assert max_seqlen_q == max_seqlen_k >= cu_seqlens_q.diff().max()
        return tg.reference_attention(q[None], k[None], v[None], tg.AttentionLayout(None, cu_seqlens_q))[0]

    def dense(q, k, v, causal=False):
        assert causal
        return tg.reference_attention(q, k, v, tg.AttentionLayout(None))

    interface = types.SimpleNamespace(flash_attn_varlen_func=varlen, flash_attn_func=dense)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", interface)
    attention = h100(monkeypatch, tg.Settings()).kernels.attention
    assert attention is tg.flash3_attention
    q, k, v = torch.randn(1, 9, 4, 8), torch.randn(1, 9, 2, 8), torch.randn(1, 9, 2, 8)
    for layout in (
        tg.AttentionLayout(None),
        tg.AttentionLayout(None, torch.tensor([0, 4, 9, 9], dtype=torch.int32), 5),
    ):
        torch.testing.assert_close(attention(q, k, v, layout), tg.reference_attention(q, k, v, layout))


@pytest.mark.parametrize(("tokens", "longest"), [(200, 64), (256, 65), (130, 100), (9, 1)])
def test_banded_attention_matches_its_reference(tokens, longest):
    layout, torch_rng = packed_row(tg.synthetic_tokens(tokens + 1, 9, 111), longest).layout, torch.Generator()
    qkv = [torch.randn(1, tokens, heads, 8, generator=torch_rng) for heads in (4, 2, 2)]
    fast, plain = (
        tg.outputs_and_gradients(kernel, [*qkv, layout], torch.float32)
        for kernel in (tg.banded_attention, tg.reference_attention)
    )
    torch.testing.assert_close(fast, plain, atol=1e-5, rtol=0)


def test_the_compiled_optimizer_and_padded_loss_match_their_references(graphs):
    settings, results = settings_for(VOCAB_SIZE=64, **SHALLOW), []
    for compiled in (False, True):
        model = random_model(settings).requires_grad_()
        optimizer = tg.Optimizer(model, settings.train, cpu_runtime(settings), compiled)
        summed_loss = torch.compile(model.summed_loss, fullgraph=True) if compiled else model.summed_loss
        ids, targets, positions, cu_seqlens = map(
            torch.from_numpy, tg.RowShape(90, 32, 12, padded=compiled).pack(tg.synthetic_tokens(61, 64, 25))[0]
        )
        for rate in (1.0, 0.5):
            summed_loss(
                model(ids, tg.AttentionLayout(positions, cu_seqlens), settings.model.visits(True)), targets
            ).backward()
            optimizer.take_micro_batch()
            optimizer.step(rate, 0.9 * rate)
        optimizer.adopt_average()
        results.append(model.state_dict())
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)


def test_compiled_cpu_training_matches_eager_across_the_loop_switch(data, tmp_path):
    if failure := tg.compiler_failure(torch.device("cpu")):
        pytest.skip(f"torch.compile does not work here: {failure}")
    options = SHALLOW | {"DATA_PATH": data, "PARALLEL_START_LAYER": 3, "TTT_ENABLED": 0}
    eager, compiled = (finished_run(tmp_path / mode, COMPILE=mode, **options) for mode in ("off", "on"))
    assert "compiled:True" in compiled.log and "layer_loop:enabled" in compiled.log
    assert compiled.log.count("compiled_on_clock:0") == 2
    assert compiled.losses == pytest.approx(eager.losses, abs=1e-3)


def test_without_a_compiler_a_long_cpu_run_is_merely_uncompiled(data, tmp_path):
    options = {"CXX": tmp_path / "no-compiler", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache", "DATA_PATH": data}
    script = patched_script(tmp_path, "tg.CPU_COMPILE_REPAID_SECONDS = 0")
    run = finished_run(tmp_path / "run", script=script, ITERATIONS=1, **options)
    assert "compile:unavailable" in run.log and "compiled:False" in run.log


def test_ttt_that_cannot_compile_is_refused_before_training(data, tmp_path, monkeypatch):
    monkeypatch.setattr(tg.Runtime, "flash", True)
    monkeypatch.setattr(tg.Runtime, "compiles", lambda runtime, repays_on_cpu: True)
    monkeypatch.setattr(torch, "compile", lambda function, **options: lambda *arguments: 1 / 0)
    with pytest.raises(tg.UserError, match=r"Compiled TTT fails here \(ZeroDivisionError"):
        run_here(tmp_path, DATA_PATH=data)
    assert "model_params" not in (tmp_path / "train.log").read_text()
