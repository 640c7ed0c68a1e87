"""The contest in small: `record` beside `pr2135`, at equal bytes and equal estimated H100 time, stage by stage.

The model keeps its eleven looped layers, its optimizer and its schedules. Its width and vocabulary are 3/16 of the
contest's, so the embedding is again a tenth of the weights, and its contexts are a twelfth. The trained weights are
cached. Calibration, export and scoring are repeated each time, so a change to those needs no training.
"""

import argparse
import dataclasses
import math
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from common import Figures, add_text_options, cache_path, prepared_data, report, run_script

import train_gpt as tg
from check_cuda.cost import mean_step_ms
from golf.reporting.intervals import ratio_interval
from golf.runs import Run, parse_settings

CONTEXT_DIVISOR = 12
PHASE_SHARE = 0.05  # of the documents, as in the contest
SMALL = {
    **{"MODEL_DIM": 96, "NUM_HEADS": 2, "NUM_KV_HEADS": 1},
    **{"MAX_WALLCLOCK_SECONDS": 0, "TRAIN_BATCH_TOKENS": 4096, "MICRO_BATCHES": 2, "GPTQ_CALIBRATION_BATCHES": 32},
    **{"TTT_LORA_RANK": 15, "TTT_LORA_ALPHA": 27, "TTT_LORA_LR": 4e-4},
}
# By name, the variables of each arm at full size.
ARMS = {
    "pr2135": {"PRESET": "pr2135"},
    "record": {},
    "mlp6": {"MLP_MULT": "6"},
    "ungated": {"MLP_GATE_ENABLED": "0"},
}


def add_scale_options(parser: argparse.ArgumentParser) -> None:
    add_text_options(parser)
    parser.add_argument("--vocab-size", type=int, default=1536, help="of the scale model")
    parser.add_argument("--seed", type=int, default=0, help="of the scale model")
    parser.add_argument("--docs", type=int, default=150, help="of --val, to score the scale model on")


def scale_data(args: argparse.Namespace) -> Path:
    """Cut as the official tokenizer cuts, so that fusion acts."""
    return prepared_data(args, "--vocab-size", args.vocab_size, "--case-marker", "apart")


def scaled_variables(arm: str, data: Path) -> dict[str, str]:
    """`record` reads the text once, and another arm takes the steps that fit into the same time on H100s.

    The environment's variables win, and its presets follow the arm's.
    """
    full = parse_settings(ARMS[arm])
    dataset = tg.open_dataset(tg.RunSettings(data_path=str(data)))
    text = dataset.training_text(tg.settle_settings({}, None, dataset).model.fusion)
    one_pass = sum(map(len, text)) / SMALL["TRAIN_BATCH_TOKENS"]
    *earlier, (last, _) = full.train.seq_len_stages
    scaled = {
        **ARMS[arm],
        **SMALL,
        "ITERATIONS": int(one_pass * mean_step_ms(parse_settings(ARMS["record"])) / mean_step_ms(full)),
        "TRAIN_SEQ_SCHEDULE": ",".join(f"{tokens // CONTEXT_DIVISOR}@{until}" for tokens, until in earlier) or 0,
        "TRAIN_SEQ_LEN": last // CONTEXT_DIVISOR,
        # At full size pr2135 gains by reading more than it was trained on, but a model so small loses by that.
        "EVAL_SEQ_LEN": last // CONTEXT_DIVISOR,
        "TTT_EVAL_SEQ_LEN": last // CONTEXT_DIVISOR,
    }
    given = {name: text for name, text in os.environ.items() if name in tg.DECLARED}
    presets = ",".join(variables["PRESET"] for variables in (ARMS[arm], given) if "PRESET" in variables)
    return {name: str(value) for name, value in scaled.items()} | given | {"PRESET": presets, "DATA_PATH": str(data)}


def trained(arm: str, seed: int, data: Path) -> Path:
    """The run's folder. A training that was stopped continues."""
    variables = scaled_variables(arm, data)
    training = parse_settings(variables).variables("model", "train")
    folder = cache_path(f"scale-{arm}", data, seed, training)
    if not (folder / "result.json").exists():
        run_script(
            "train_gpt.py", **variables | {"SEED": seed, "ARTIFACT_DIR": folder, "PREQUANT_ONLY": 1, "VAL_DOCS": 1}
        )
    return folder


def recalibrated(folder: Path, data: Path) -> tg.Checkpoint:
    """A run's checkpoint, with all the Hessians that today's calibration measures on the text that its own read."""
    path = folder / "checkpoint.pt"
    checkpoint = tg.decode_checkpoint(path.read_bytes(), str(path))
    metadata = checkpoint.metadata
    dataset = tg.open_dataset(tg.RunSettings(data_path=str(data)))
    settings = tg.settle_settings({"QUANTIZER": "trellis", "COMPILE": "off"}, metadata, dataset)
    trainer = tg.Trainer(settings, tg.Runtime(settings.run, tg.Runtime.connect()))
    trainer.model.load_state_dict(checkpoint.weights)
    text = dataset.training_text(metadata.config.fusion)
    hessians, _ = trainer.calibrate(text, metadata.steps, metadata.config.visits(metadata.looped), lambda: False)
    return dataclasses.replace(checkpoint, hessians={name: hessian.cpu() for name, hessian in hessians.items()})


def copying_loss(checkpoint: tg.Checkpoint) -> float:
    """Nats a token on the second copy of 40 random tokens, which is low only if the model has induction heads.

    A model so small may or may not grow them in its one pass, and they outweigh every lever of the training.
    """
    metadata = checkpoint.metadata
    model = tg.load_model(metadata, checkpoint.weights, tg.Runtime(tg.RunSettings(), torch.device("cpu")))
    vocab_size = metadata.config.vocab_size
    text = torch.randint(vocab_size // 2, vocab_size, (16, 40), generator=torch.Generator().manual_seed(0))
    ids = F.pad(torch.cat([text, text[:, :-1]], 1), (1, 0), value=tg.BOS)
    state = model(ids, tg.AttentionLayout(torch.arange(ids.size(1))[None]), metadata.config.visits(metadata.looped))
    return float(F.cross_entropy(model.logits(state[:, -text.size(1) :]).mT, text))


class Scored(NamedTuple):
    result: dict[str, Any]
    nats: dict[str, np.ndarray]  # by stage, of each document
    text_bytes: np.ndarray
    copying_loss: float


def scored(arm: str, args: argparse.Namespace, model_bytes: int) -> Scored:
    data = scale_data(args)
    variables = scaled_variables(arm, data)
    script = tg.counted_script(parse_settings(variables).optional_files)
    checkpoint = recalibrated(trained(arm, args.seed, data), data)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "checkpoint.pt")
        path.write_bytes(tg.encode_checkpoint(checkpoint))
        export = {"EXPORT_CHECKPOINT": path, "SUBMISSION_SIZE_CAP": len(script.packed) + model_bytes}
        scoring = {"VAL_DOCS": args.docs, "PHASED_TTT_PREFIX_DOCS": math.ceil(PHASE_SHARE * args.docs)}
        run_script("train_gpt.py", **scoring | variables | export, ARTIFACT_DIR=Path(scratch, "run"))
        run = Run.open(Path(scratch, "run"))
        stages = {"prequant": "prequant", "quantized": "quantized", "ttt": "control", "final": run.result["scorer"]}
        nats = {stage: run.documents(scorer)[0] for stage, scorer in stages.items()}
        _, text_bytes = run.documents("control")
    nats["quantization_loss"] = nats["quantized"] - nats["prequant"]
    return Scored(run.result, nats, text_bytes, copying_loss(checkpoint))


def bpb_with_interval(nats: np.ndarray, text_bytes: np.ndarray) -> list[float]:
    """And the ends of its 95% interval over documents."""
    bits = nats / math.log(2)
    return [round(float(x), 5) for x in (bits.sum() / text_bytes.sum(), *ratio_interval(bits, text_bytes))]


def describe(name: str, arm: Scored) -> Figures:
    shapes = tg.weight_shapes(tg.make_settings(arm.result["settings"]).model)
    weights = sum(map(math.prod, shapes.values()))
    size = {key: arm.result[key] for key in ("steps", "model_bytes")}
    size |= {"weights": weights, "embedding_share": round(math.prod(shapes["embedding"]) / weights, 3)}
    size |= {"bits": round(8 * size["model_bytes"] / weights, 3), "train_seconds": round(arm.result["train_seconds"])}
    size["estimated_h100_step_ms"] = round(mean_step_ms(parse_settings(ARMS[name])), 1)  # at full size
    stages = {f"{name}_{stage}": bpb_with_interval(nats, arm.text_bytes) for stage, nats in arm.nats.items()}
    return {name: size, f"{name}_copying_loss": arm.copying_loss} | stages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_scale_options(parser)
    parser.add_argument("--also", nargs="+", choices=[*ARMS][2:], default=[], help="arms to compare with record")
    args = parser.parse_args()
    arms = {"pr2135": scored("pr2135", args, model_bytes=10**9)}  # int6's size follows from its settings
    arms |= {name: scored(name, args, arms["pr2135"].result["model_bytes"]) for name in ("record", *args.also)}
    record = arms["record"]
    figures: Figures = {"hardware": record.result["hardware"]}
    for name, arm in arms.items():
        figures |= describe(name, arm)
        for stage, nats in arm.nats.items() if arm is not record else ():
            figures[f"gain_over_{name}_{stage}"] = bpb_with_interval(nats - record.nats[stage], arm.text_bytes)
    report(figures)


if __name__ == "__main__":
    main()
