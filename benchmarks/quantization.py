"""What each quantiser loses on held-out text in the same really coded bytes, on distilgpt2 and the scale model."""

import argparse
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from common import Figures, cache_path, cached_tensors, read_texts, report
from scale_model import add_scale_options, recalibrated, scale_data, trained
from torch import Tensor

import train_gpt as tg
from golf.optional.int6 import quantize_int6

# ---- The two models --------------------------------------------------------------------------------------------------

GPT2, GPT2_CONTEXT = "distilbert/distilgpt2", 256
GPT2_MATRICES = {
    "attn.c_attn": ("query", "key", "value"),
    "attn.c_proj": ("attn_out",),
    "mlp.c_fc": ("mlp_up",),
    "mlp.c_proj": ("mlp_down",),
}
Logits = Callable[[], Tensor]  # computed on demand, since all of them would not fit in memory


class Subject(NamedTuple):
    """A model to quantise."""

    checkpoint: tg.Checkpoint
    predict: Callable[[Mapping[str, Tensor]], list[Logits]]  # under these weights, for each row of held-out text
    targets: list[Tensor]
    text_bytes: int


def scale_model(args: argparse.Namespace) -> Subject:
    """The arm `record` of scale_model.py."""
    data = scale_data(args)
    checkpoint = recalibrated(trained("record", args.seed, data), data)
    metadata = checkpoint.metadata
    settings = tg.make_settings(metadata.settings)
    runtime = tg.Runtime(settings.run, torch.device("cpu"))
    visits = metadata.config.visits(metadata.looped)
    whole = tg.load_validation(tg.open_dataset(tg.RunSettings(data_path=str(data))), metadata.config.vocab_size)
    split = whole.head(args.docs, 0).fused(metadata.config.fusion)
    context = settings.score.eval_seq_len
    shape = tg.RowShape(context, context, context, padded=False)
    rows = [shape.upload(row, runtime) for row in shape.pack(split.tokens)]

    def predict(weights: Mapping[str, Tensor]) -> list[Logits]:
        model = tg.load_model(metadata, weights, runtime)
        return [functools.partial(model.logits, model(row.ids, row.layout, visits)[0]) for row in rows]

    return Subject(checkpoint, predict, [row.targets[0] for row in rows], int(split.target_bytes.sum(dtype=np.int64)))


def gpt2_shape(model: Any) -> dict[str, Any]:
    """Every setting that shapes a block's matrices. An artifact is checked against them, and our defaults move."""
    config = model.config
    hidden = model.transformer.h[0].mlp.c_fc.weight.size(1)
    return {
        "NUM_LAYERS": config.n_layer,
        "MODEL_DIM": config.n_embd,
        "NUM_HEADS": config.n_head,
        "NUM_KV_HEADS": config.n_head,
        "MLP_MULT": hidden / config.n_embd,
        "NUM_LOOPS": 0,
    }


def gpt2_products(model: Any) -> Iterator[tuple[list[str], Any]]:
    """Each block's products, with our names for the matrices in them."""
    for (index, block), (path, names) in itertools.product(enumerate(model.transformer.h), GPT2_MATRICES.items()):
        yield [f"layers.{index}.{name}" for name in names], block.get_submodule(path)


def gpt2_hessians(model: Any, weights: Mapping[str, Tensor], rows: Tensor) -> dict[str, Tensor]:
    """What Trainer.calibrate measures, through hooks."""
    hessians = {tg.hessian_name(name): torch.zeros(w.size(1), w.size(1)) for name, w in weights.items()}
    hessians |= {f"{name}:output": torch.zeros(len(w), len(w)) for name, w in weights.items()}
    hessians |= {f"{name}:input": torch.zeros(w.size(1), w.size(1)) for name, w in weights.items()}
    seen: list[tuple[list[str], Tensor, Tensor]] = []
    hooks = [
        module.register_forward_hook(lambda _, inputs, y, names=names: seen.append((names, inputs[0], y)))
        for names, module in gpt2_products(model)
    ]
    dtype = torch.bfloat16 if tg.cpu_has_bfloat16() else torch.float32
    head = (model.lm_head.weight - model.lm_head.weight.mean(0)).to(dtype)  # small logits, which bfloat16 can hold
    generator = torch.Generator().manual_seed(0)
    for ids in rows.split(4):
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            state = model.transformer(inputs_embeds=model.transformer.wte(ids).requires_grad_())[0]
        logits = F.linear(state.flatten(0, 1).to(dtype), head).float()
        draws = torch.rand(len(logits), 1, generator=generator)
        targets = torch.searchsorted(logits.detach().softmax(1).cumsum_(1), draws).clamp(max=len(head) - 1)
        grads = torch.autograd.grad(F.cross_entropy(logits, targets[:, 0], reduction="sum"), [y for *_, y in seen])
        for (names, x, _), grad in zip(seen, grads, strict=True):
            tg.add_second_moment(hessians[names[0]], x)
            for name, part in zip(names, grad.chunk(len(names), -1), strict=True):
                tg.add_weighted_moments(hessians[f"{name}:input"], hessians[f"{name}:output"], x, part)
        seen.clear()
    for hook in hooks:
        hook.remove()
    return {name: total.div_(rows.numel()) for name, total in hessians.items()}


def distilgpt2(args: argparse.Namespace) -> Subject:
    """Its block matrices alone are quantised. A row of text is the start of a document."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(GPT2, n_layer=args.gpt2_layers)
    model.eval().requires_grad_(False)
    views = {
        name: part
        for names, module in gpt2_products(model)
        for name, part in zip(names, module.weight.T.chunk(len(names)), strict=True)
    }
    original = {name: view.clone(memory_format=torch.contiguous_format) for name, view in views.items()}

    def rows(paths: list[Path], count: int) -> Tensor:
        starts = (tokenizer.encode(text, truncation=True, max_length=GPT2_CONTEXT + 1) for text in read_texts(paths))
        return torch.tensor(list(itertools.islice((ids for ids in starts if len(ids) > GPT2_CONTEXT), count)))

    calibration, held_out = rows(args.train, args.gpt2_calibration_docs)[:, :-1], rows(args.val, args.gpt2_docs)
    cache = cache_path("distilgpt2_hessians", args.gpt2_layers, calibration.tolist(), tg.CHECKPOINT_FORMAT)
    hessians = cached_tensors(cache, lambda: gpt2_hessians(model, original, calibration))

    def predict(weights: Mapping[str, Tensor]) -> list[Logits]:
        for name, view in views.items():
            view.copy_(weights[name])
        return [functools.partial(model.lm_head, model.transformer(ids[None, :-1])[0][0]) for ids in held_out]

    checkpoint = tg.Checkpoint(tg.ModelMetadata(gpt2_shape(model), None, 0, False), original, hessians, 0.0)
    text_bytes = sum(len(tokenizer.decode(ids[1:]).encode()) for ids in held_out)
    return Subject(checkpoint, predict, list(held_out[:, 1:]), text_bytes)


# ---- The comparison --------------------------------------------------------------------------------------------------

SUBJECTS = {"distilgpt2": distilgpt2, "scale": scale_model}
CURVE = (2.0, 1.4, 0.7, 0.5)  # steps, relative to the published ones
YARDSTICK_BITS = 3.5  # a weight: about what the published entries spend
Point = dict[str, float]  # an artifact's size and what it loses


def wide_grid(factor: float) -> tg.ExportSettings:
    """int6's steps times the factor, with codes of 8 bits, so that outliers are not clipped."""
    published = tg.ExportSettings()
    return tg.ExportSettings(
        matrix_bits=8,
        embed_bits=8,
        attn_clip_sigmas=factor * published.attn_clip_sigmas * 127 / 31,
        mlp_clip_sigmas=factor * published.mlp_clip_sigmas * 127 / 31,
        embed_clip_sigmas=factor * published.embed_clip_sigmas * 127 / 63,
    )


def loss_meter(subject: Subject, weights: int) -> Callable[[bytes], Point]:
    """From an artifact's bytes to its KL divergence from the unquantised model, in nats a token, and its BPB lost."""
    reference = subject.predict(subject.checkpoint.weights)
    tokens = sum(map(len, subject.targets))
    nats_to_bpb = 1 / math.log(2) / subject.text_bytes

    def measure(artifact: bytes) -> Point:
        decoded = tg.dequantize(tg.unpack_body(artifact[tg.FILE_HEAD.size :])[1])
        kl = 0.0
        nats_by_row = []
        for exact, rounded, targets in zip(reference, subject.predict(decoded), subject.targets, strict=True):
            log_p = exact().log_softmax(-1)
            gap = rounded().log_softmax(-1) - log_p
            kl -= float((log_p.exp() * gap).sum(dtype=torch.float64))
            nats_by_row.append(float(F.nll_loss(gap, targets, reduction="sum")))
        standard_error = float(np.std(nats_by_row)) * math.sqrt(len(nats_by_row))  # of their sum
        return {
            "bytes": len(artifact),
            "bits": round(8 * len(artifact) / weights, 3),
            "kl": round(kl / tokens, 6),
            "bpb_lost": round(sum(nats_by_row) * nats_to_bpb, 6),
            "bpb_lost_error": round(standard_error * nats_to_bpb, 6),
        }

    return measure


def compare(subject: Subject, curve: bool, sizes: Sequence[float]) -> Figures:
    """`sizes` are in bits a weight."""
    checkpoint = subject.checkpoint
    weights = sum(weight.numel() for name, weight in checkpoint.weights.items() if tg.is_quantized(name))
    measure = loss_meter(subject, weights)
    quantize = tg.trellis_quantizer(checkpoint)

    def int6(export: tg.ExportSettings) -> Point:
        return measure(tg.pack_artifact(checkpoint.metadata, quantize_int6(checkpoint, export)))

    @functools.cache  # every search starts from the same coarseness
    def artifact_at(coarseness: float) -> bytes:
        return tg.pack_artifact(checkpoint.metadata, quantize(coarseness))

    def trellis(room: float) -> Point:
        artifact = tg.fill_budget(artifact_at, weights, int(room), 0.0005 * room)
        if len(artifact) > room:
            raise RuntimeError(f"the trellis took {len(artifact)} bytes of {room}")
        return measure(artifact)

    published = int6(tg.ExportSettings())
    unclipped = int6(wide_grid(1))
    ours = trellis(min(published["bytes"], unclipped["bytes"]))
    figures: Figures = {"tokens": sum(map(len, subject.targets))}
    figures |= {"int6": published, "int6_unclipped": unclipped, "trellis": ours}
    figures |= {"kl_ratio": ours["kl"] / published["kl"], "kl_ratio_unclipped": ours["kl"] / unclipped["kl"]}
    figures["bpb_lost_ratio"] = ours["bpb_lost"] / published["bpb_lost"]
    for factor in CURVE if curve else ():
        point = int6(wide_grid(factor))
        figures |= {f"int6_step_{factor}": point, f"trellis_step_{factor}": trellis(point["bytes"])}
    if sizes:
        yardstick = int6(wide_grid(2 ** (unclipped["bits"] - YARDSTICK_BITS)))  # twice the step saves a bit
        figures["int6_yardstick"] = yardstick
        for bits in sizes:
            point = trellis(bits * weights / 8)
            ratios = {f"{name}_ratio": round(point[name] / yardstick[name], 3) for name in ("kl", "bpb_lost")}
            figures[f"trellis_bits_{bits}"] = point | ratios
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_scale_options(parser)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--curve", action="store_true", help="also compare at four other sizes")
    parser.add_argument(
        "--bits",
        type=float,
        nargs="+",
        default=[],
        help=f"also the trellis at these bits a weight, against unclipped int6 at {YARDSTICK_BITS}",
    )
    parser.add_argument("--gpt2-calibration-docs", type=int, default=256, help="of --train, 256 tokens each")
    parser.add_argument("--gpt2-docs", type=int, default=32, help="of --val, 256 tokens each")
    parser.add_argument("--gpt2-layers", type=int, choices=range(1, 7), default=6, help="keep only the first N")
    args = parser.parse_args()
    tg.keep_freed_memory()
    figures: Figures = {}
    for model in args.models:
        prefix = "" if model == "distilgpt2" else f"{model}_"
        compared = compare(SUBJECTS[model](args), args.curve, args.bits)
        figures |= {prefix + name: value for name, value in compared.items()}
    report(figures)


if __name__ == "__main__":
    main()
