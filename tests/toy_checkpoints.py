"""Checkpoints of a toy model, for the tests of quantisation and of the stored formats."""

import dataclasses

import torch
from support import random_model, settings_for

import train_gpt as tg

TOY = {"VOCAB_SIZE": 100, "NUM_LAYERS": 2, "NUM_LOOPS": 0}


def random_checkpoint(inputs=lambda size: torch.randn(256, size), **variables):
    """`inputs` gives the samples behind each Hessian."""
    torch.manual_seed(0)
    settings = settings_for(**TOY | variables)
    weights = dict(random_model(settings).state_dict())
    hessians = {}
    for name, shape in tg.hessian_shapes({name: w.shape for name, w in weights.items()}, with_gradients=True).items():
        x = inputs(shape[0])
        hessians[name] = x.T @ x / len(x) if len(shape) == 2 else x.square().mean(0) / x.size(1)
    for name in tg.names_with(hessians, ":input"):  # which counts each token by its squared gradient
        hessians[f"{name}:input"] *= hessians[f"{name}:output"].trace()
    return tg.Checkpoint(tg.ModelMetadata(settings.stored(), "tokenizer", 5, True), weights, hessians, 1.5)


def artifact_of(checkpoint, room=10**7, **variables):
    settings = tg.make_settings(checkpoint.metadata.settings | variables)
    return tg.export_artifact(
        checkpoint, dataclasses.replace(checkpoint.metadata, settings=settings.stored()), room, room
    )


def weights_of(artifact):
    return tg.decode_artifact(artifact).weights


def relative_error(ours, original):
    return float((ours.double() - original).norm() / original.double().norm())


DEGENERATE_INPUTS = {
    "zero": lambda size: torch.zeros(8, size),
    "duplicate": lambda size: torch.randn(64, size // 2).repeat(1, 2),
    "rank-1": lambda size: torch.randn(1, size) * 1e6,
    "tiny": lambda size: torch.randn(64, size) * 1e-20,
    "dead": lambda size: torch.randn(64, size) * (torch.arange(size) % 2),
}
