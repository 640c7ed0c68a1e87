"""Run one fast path and its plain twin on the same inputs, and print how far apart they are. Used by gpu_check.py."""

import dataclasses
import functools
import json
import math
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import common  # noqa: F401  (puts the checkout on the path)
import numpy as np
import torch
from torch import Tensor

import train_gpt as tg

Distances = dict[str, tuple[float, float]]  # by name: the figure found, and the largest that is fair


def distance(fast: Iterable[Tensor], plain: Iterable[Tensor]) -> float:
    """The worst tensor's norm of the difference over norm. A NaN stays one."""
    pairs = zip(fast, plain, strict=True)
    return float(torch.stack([(a.detach().float() - b.detach()).norm() / b.detach().norm() for a, b in pairs]).max())


def runtime_with(settings: tg.Settings, device: torch.device, plain: bool) -> tg.Runtime:
    """The plain one is eager, in float32, with SDPA, and uses little memory, since other checks share the GPU."""
    twin = dataclasses.replace(settings.run, compile="off", dtype="float32", attention_kernel="sdpa", memory_gb=5)
    runtime = tg.Runtime(twin if plain else settings.run, device)
    if not plain:
        tg.choose_kernels(settings, runtime)
    return runtime


def live_weights(settings: tg.Settings) -> dict[str, Tensor]:
    """Weights with which every part has an effect. Gentle query gains keep bfloat16 close to float32."""
    shape = dataclasses.replace(settings.model, qk_gain_init=1.0)
    weights, generator = tg.GPT(shape, torch.float32, tg.Kernels()).randomize(0).state_dict(), torch.Generator()
    spread = 0.2 * shape.model_dim**-0.5
    return {name: weight + spread * torch.randn(weight.shape, generator=generator) for name, weight in weights.items()}


def milliseconds(kernel: Any, arguments: list[Any], runtime: tg.Runtime) -> float:
    """The least time of a forward and backward pass, which other work on the GPU can only raise."""
    times = []
    for _ in range(12):
        clock = tg.Clock(runtime).start()
        tg.outputs_and_gradients(kernel, arguments, runtime.train_dtype)
        times.append(1000 * clock.stop())
    return min(times)


def check_kernels(settings: tg.Settings, device: torch.device) -> Distances:
    """Each kernel at the size of a micro-batch: its distance from its twin, and its time beside the twin's."""
    runtime, found = runtime_with(settings, device, plain=False), {}
    tokens = settings.train.train_batch_tokens // settings.train.micro_batches
    for part, kernel in runtime.kernels._asdict().items():
        twin, name = getattr(tg.Kernels(), part), f"{part}_{runtime.kernel_names[part]}"
        if runtime.on_gpu and kernel is twin:
            found[f"{name}_because_refused"] = 1.0, 0.0
        arguments = tg.twin_cases(part, settings.model, tokens // 8, runtime)[0]
        fast = tg.outputs_and_gradients(kernel, arguments, runtime.train_dtype)
        found[name] = distance(fast, tg.outputs_and_gradients(twin, arguments, torch.float32)), 0.02
        arguments = tg.twin_cases(part, settings.model, tokens, runtime)[0]
        if runtime.on_gpu and part != "attention":
            twin = torch.compile(twin)
        found[f"{name}_ms"] = milliseconds(kernel, arguments, runtime), math.inf
        found[f"{part}_twin_ms"] = milliseconds(twin, arguments, runtime), math.inf
    return found


def check_step(settings: tg.Settings, device: torch.device, looped: bool) -> Distances:
    """The compiled bfloat16 step in one visit order."""
    weights, shards = live_weights(settings), tg.open_dataset(settings.run).shards("train")
    fast, plain = (tg.Trainer(settings, runtime_with(settings, device, plain)) for plain in (False, True))
    losses = []
    for trainer in (fast, plain):
        trainer.model.load_state_dict(weights)
        losses.append(trainer.accumulate(next(trainer.batches(shards)), settings.model.visits(looped)))
    grads = ([bank.grads for bank in trainer.optimizer.banks] for trainer in (fast, plain))
    return {
        f"loss_looped_{looped:d}": (distance(losses[:1], losses[1:]), 0.002),
        f"gradients_looped_{looped:d}": (distance(*grads), 0.1),
    }


def check_optimizer(settings: tg.Settings, device: torch.device) -> Distances:
    """The compiled optimizer, on equal gradients."""
    fast, plain = (tg.Trainer(settings, runtime_with(settings, device, plain)) for plain in (False, True))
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
    return {"optimizer": (distance(*updates), 0.15)}


def check_ttt(settings: tg.Settings, device: torch.device) -> Distances:
    """Compiled bfloat16 TTT. The documents repeat themselves, so that adapting has a gain to compare."""
    chunk, card = settings.score.ttt_chunk_size, tg.Card(settings.stored(), None, 0, True)
    phrase = tg.synthetic_tokens(20, settings.model.vocab_size, 20)[1:]
    tokens = np.concatenate([np.append(tg.BOS, np.resize(phrase, size)) for size in (6 * chunk, 3 * chunk + 5, 9)])
    split, weights = tg.Split(tokens.astype(np.uint16), np.ones(len(tokens) - 1)), live_weights(settings)
    settings = dataclasses.replace(settings, run=dataclasses.replace(settings.run, memory_gb=6))  # beside check_step
    scores, gains = [], []
    for plain in (False, True):
        runtime = runtime_with(settings, device, plain)
        model, by_mode = tg.load_model(card, weights, runtime), []
        for adapt in (True, False):
            score = dataclasses.replace(settings.score.plain(), ttt_enabled=adapt)
            evaluator = tg.Evaluator(model, True, dataclasses.replace(settings, score=score), runtime, [])
            evaluator.warm_up()
            by_mode.append(torch.from_numpy(evaluator.nats(split)["control"]))
        scores.append(by_mode[0])
        gains.append((by_mode[0] - by_mode[1]).sum())
    return {"ttt_scores": (distance(scores[:1], scores[1:]), 0.02), "ttt_gain": (distance(gains[:1], gains[1:]), 0.1)}


CHECKS: dict[str, Callable[[tg.Settings, torch.device], Distances]] = {
    "kernels": check_kernels,
    "step": functools.partial(check_step, looped=False),
    "looped_step": functools.partial(check_step, looped=True),
    "optimizer": check_optimizer,
    "ttt": check_ttt,
}

if __name__ == "__main__":
    print(json.dumps(CHECKS[sys.argv[1]](tg.make_settings(tg.requested_variables(os.environ)), tg.Runtime.connect())))
