"""Run one fast path and its plain twin on the same inputs, and print how far apart they are. Used by gpu_check.py."""

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterable

import common  # noqa: F401  (puts the checkout on the path)
import numpy as np
import torch
from torch import Tensor

import train_gpt as tg

Distances = dict[str, tuple[float, float]]  # by name: the distance found, and the largest that is fair


def distance(fast: Iterable[Tensor], plain: Iterable[Tensor]) -> float:
    """The worst tensor's norm of the difference over norm. A NaN stays one."""
    pairs = zip(fast, plain, strict=True)
    return float(torch.stack([(a.detach().float() - b.detach()).norm() / b.detach().norm() for a, b in pairs]).max())


def runtime_with(settings: tg.Settings, device: torch.device, plain: bool) -> tg.Runtime:
    """The plain one is eager, in float32, with SDPA, and uses little memory, since other checks share the GPU."""
    twin = dataclasses.replace(settings.run, compile="off", dtype="float32", attention_kernel="sdpa", memory_gb=8)
    return tg.Runtime(twin if plain else settings.run, device)


def live_weights(settings: tg.Settings) -> dict[str, Tensor]:
    """Weights with which every part has an effect. Gentle query gains keep bfloat16 close to float32."""
    shape = dataclasses.replace(settings.model, qk_gain_init=1.0)
    weights, generator = tg.GPT(shape, torch.float32, tg.sdpa_attention).randomize(0).state_dict(), torch.Generator()
    spread = 0.2 * shape.model_dim**-0.5
    return {name: weight + spread * torch.randn(weight.shape, generator=generator) for name, weight in weights.items()}


def check_attention(settings: tg.Settings, device: torch.device) -> Distances:
    runtime, shape, longest = runtime_with(settings, device, plain=False), settings.model, settings.train.train_seq_len
    tokens = tg.synthetic_tokens(3 * longest, shape.vocab_size, longest + longest // 3)
    tokens[5:8] = tg.BOS
    *_, positions, offsets = map(runtime.upload, tg.RowShape(4 * longest, longest, 32, padded=True).pack(tokens)[0])
    cases = {
        "packed": (tg.Layout(positions, offsets, longest), 1, 4 * longest),
        "dense": (tg.Layout(positions), 3, 200),
    }
    found = {}
    for case, (layout, rows, size) in cases.items():
        heads = (shape.num_heads, shape.num_kv_heads, shape.num_kv_heads, shape.num_heads)
        *inputs, upstream = (
            torch.randn(rows, size, count, shape.head_dim, device=device).bfloat16() for count in heads
        )

        def run(attention: tg.Attention, dtype: torch.dtype, layout: tg.Layout, *values: Tensor) -> list[Tensor]:
            q, k, v = (x.to(dtype).detach().requires_grad_() for x in values[:3])
            output = attention(q, k, v, layout)
            return [output, *torch.autograd.grad(output, (q, k, v), values[3].to(dtype))]

        plain = run(tg.sdpa_attention, torch.float32, layout, *inputs, upstream)
        for kernel in runtime.kernels:
            attention = tg.Runtime(dataclasses.replace(settings.run, attention_kernel=kernel), device).attention()
            fast = run(attention, torch.bfloat16, layout, *inputs, upstream)
            found[f"{kernel}_{case}"] = distance(fast, plain), 0.02
    return found


def check_step(settings: tg.Settings, device: torch.device) -> Distances:
    """The compiled bfloat16 step in both visit orders, then the compiled optimizer on equal gradients."""
    weights, shards = live_weights(settings), tg.open_dataset(settings.run).shards("train")
    fast, plain = (tg.Trainer(settings, runtime_with(settings, device, plain)) for plain in (False, True))
    found = {}
    for looped in (False, True):
        losses = []
        for trainer in (fast, plain):
            trainer.model.load_state_dict(weights)
            torch._foreach_zero_([bank.grads for bank in trainer.optimizer.banks])
            losses.append(trainer.accumulate(next(trainer.batches(shards)), settings.model.visits(looped)))
        grads = ([bank.grads for bank in trainer.optimizer.banks] for trainer in (fast, plain))
        found[f"loss_looped_{looped:d}"] = distance(losses[:1], losses[1:]), 0.002
        found[f"gradients_looped_{looped:d}"] = distance(*grads), 0.1
    updates = []
    for trainer in (fast, plain):
        torch.manual_seed(0)
        before = [bank.shard.clone() for bank in trainer.optimizer.banks]
        for rate in (1.0, 0.5):
            for bank in trainer.optimizer.banks:
                bank.grads.normal_()
            trainer.optimizer.step(rate, 0.9)
        updates.append(
            [bank.shard_average - start for bank, start in zip(trainer.optimizer.banks, before, strict=True)]
        )
    return found | {"optimizer": (distance(*updates), 0.15)}


def check_ttt(settings: tg.Settings, device: torch.device) -> Distances:
    """Compiled bfloat16 TTT. The documents repeat themselves, so that adapting has a gain to compare."""
    chunk, card = settings.score.ttt_chunk_size, tg.Card(settings.stored(), None, 0, True)
    phrase = tg.synthetic_tokens(20, settings.model.vocab_size, 20)[1:]
    tokens = np.concatenate([np.append(tg.BOS, np.resize(phrase, size)) for size in (6 * chunk, 3 * chunk + 5, 9)])
    split, weights = tg.Split(tokens.astype(np.uint16), np.ones(len(tokens) - 1)), live_weights(settings)
    settings = dataclasses.replace(settings, run=dataclasses.replace(settings.run, memory_gb=10))  # beside check_step
    scores, gains = [], []
    for plain in (False, True):
        runtime = runtime_with(settings, device, plain)
        model, by_mode = tg.load_model(card, weights, runtime), []
        for adapt in (True, False):
            evaluator = tg.Evaluator(model, True, settings, runtime, adapt)
            evaluator.warm_up()
            by_mode.append(torch.from_numpy(evaluator.log_probs(split, np.full(len(tokens) - 1, tg.NO_HINT))[:, 0]))
        scores.append(by_mode[0])
        gains.append((by_mode[0] - by_mode[1]).sum())
    return {"ttt_scores": (distance(scores[:1], scores[1:]), 0.02), "ttt_gain": (distance(gains[:1], gains[1:]), 0.1)}


CHECKS: dict[str, Callable[[tg.Settings, torch.device], Distances]] = {
    "attention": check_attention,
    "step": check_step,
    "ttt": check_ttt,
}

if __name__ == "__main__":
    print(json.dumps(CHECKS[sys.argv[1]](tg.make_settings(tg.requested_variables(os.environ)), tg.Runtime.connect())))
