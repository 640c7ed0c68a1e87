"""A Parameter Golf entry: train, quantise, pack and score a language model in one run.

Contents, in the order of the pipeline:
     1. Settings       every environment variable, declared once
     2. Runtime        ranks, device, kernels, clocks, log
     3. Data           shards, the validation split, packed training rows
     4. Model          the one forward pass
     5. Optimizer      sharded Muon and AdamW, with the weight average
     6. Training       the schedule, the step, calibration
     7. Quantisation   GPTQ on a uniform grid or on a trellis, and the search that fills the cap
     8. Artifact       the checkpoint and the entropy-coded model, written and checked
     9. Counted code   this script, packed
    10. Scorers        count tables, tilt and Hedge, the n-gram cache, PPM, the learnt mixer
    11. Evaluation     the one scoring loop, with per-document test-time training (TTT)
    12. Fast paths     attention kernels, two Triton kernels, and their check against the plain twins
    13. Main

Shapes:
    B  rows in a batch    T  tokens in a row    D  model width    V  vocabulary
    H  query heads        G  key/value heads    E  head size      N  targets in a split
Matrices are [outputs, inputs]. Losses are in nats. Target i of a split is its token i + 1.
"""

from __future__ import annotations

import ast
import bz2
import contextlib
import copy
import ctypes
import dataclasses
import datetime
import difflib
import functools
import gc
import hashlib
import importlib
import io
import itertools
import json
import lzma
import math
import mmap
import os
import platform
import re
import shlex
import shutil
import signal
import string
import struct
import symtable
import sys
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import constriction
import numba
import numpy as np
import sentencepiece
import torch
import torch.distributed as dist
import torch.nn.functional as F
import zstandard
from torch import Tensor, nn
from tqdm import tqdm

if TYPE_CHECKING:
    import triton.language as tl

Value = TypeVar("Value")

BOS = 1
CONTEST_SECONDS = 600  # for training, and again for evaluation
MAX_CONTEXT = 32768  # rows of the rotary table
CGROUPS = Path("/sys/fs/cgroup")


class RunError(Exception):
    """The run cannot go on, for a reason that one message explains."""

    status = 1


class UserError(RunError):
    """A mistake in the settings or the files. The message names the cause and the fix."""

    status = 2


class DoesNotFit(UserError):
    """The settings are sound, but ask for more time, memory, disk or bytes than there are."""


class Interrupted(RunError):
    """Something outside stopped the run, and the same command will continue it."""


# ======================================================================================================================
# 1. Settings
# ======================================================================================================================


def setting(
    default: Any, doc: str, low: float = 0, high: float = math.inf, choices: tuple[str, ...] = (), form: str = ""
) -> Any:
    """Declare a setting. Its variable is the field's name in capitals, and its type is the default's."""
    rules = {"doc": doc, "low": low, "high": high, "choices": choices, "form": form}
    return dataclasses.field(default=default, metadata=rules)


@dataclass(frozen=True)
class RunSettings:
    preset: str = setting("record", "Named settings, joined by commas; later ones win, and variables win over all")
    seed: int = setting(1337, "Seeds the start weights and the TTT adapters", high=2**63 - 1)
    data_path: str = setting("data", "The --out folder of a preparation, or the folder that holds the shards")
    tokenizer_path: str = setting("", "SentencePiece model; needed only for shards without a manifest")
    run_id: str = setting("", "Name of the run; by default the preset, the seed and a hash of the settings")
    artifact_dir: str = setting("", "Where the run writes; by default runs/$RUN_ID")
    export_checkpoint: str = setting("", "Skip training: export and score this checkpoint.pt")
    eval_artifact: str = setting("", "Skip training and export: score this model.golf")
    submission_size_cap: int = setting(16_000_000, "Most bytes of code plus model", low=1)
    submission_author: str = setting("", "The author named in submission.json")
    submission_github_id: str = setting("", "The GitHub id named in submission.json")
    val_docs: int = setting(0, "Score only the first N documents, labelled as a subset; 0 is all")
    val_tokens: int = setting(0, "Score at most N targets, labelled as a subset; 0 is all")
    train_log_every: int = setting(500, "Steps between training loss lines; 0 is never")
    val_loss_every: int = setting(0, "Steps between validations, which are off the clock; 0 is never")
    save_every_seconds: float = setting(120.0, "Training time between saves to resume from, off the clock; 0 is never")
    dtype: str = setting(
        "auto",
        "Precision of activations; auto is bfloat16 where the hardware has it, but a CPU scores in float32",
        choices=("auto", "bfloat16", "float32"),
    )
    compile: str = setting(
        "auto", "torch.compile; auto is on for a GPU and for long CPU training", choices=("auto", "on", "off")
    )
    attention_kernel: str = setting(
        "auto", "FlashAttention-3, torch's own flash kernel, or SDPA", choices=("auto", "flash3", "flash", "sdpa")
    )
    triton_kernels: bool = setting(True, "On Hopper and later GPUs, fuse the MLP's activation and the loss")
    memory_gb: float = setting(0.0, "Memory a rank may spend on activations; 0 is 80% of a GPU, or 2 GB on a CPU")


@dataclass(frozen=True)
class ModelSettings:
    vocab_size: int = setting(8192, "Tokens; follows the tokenizer", low=2, high=65536)
    num_layers: int = setting(11, "Layers", low=1)
    model_dim: int = setting(512, "Width, a multiple of 8", low=8)
    num_heads: int = setting(8, "Query heads", low=1)
    num_kv_heads: int = setting(4, "Key/value heads", low=1)
    mlp_mult: float = setting(4.0, "MLP width over model width", low=0.125)
    rope_dims: int = setting(16, "Channels of each head that rotate", low=2)
    rope_base: float = setting(10000.0, "Base of the rotary frequencies", low=1)
    logit_softcap: float = setting(30.0, "Logits are squashed to within this", low=1)
    qk_gain_init: float = setting(5.25, "Start value of each head's query gain")
    xsa_last_n: int = setting(11, "The last N layers remove a head's component along its own value")
    ln_scale: bool = setting(True, "Divide the normed inputs of layer n by sqrt(n + 1)")
    smear_gate_enabled: bool = setting(True, "Add a gated share of the previous token's embedding")
    sparse_attn_gate_enabled: bool = setting(True, "Gate each head's output")
    sparse_attn_gate_scale: float = setting(0.5, "Multiplies the head gate before its sigmoid")
    gate_window: int = setting(12, "Channels that the smear and head gates read", low=1)
    loop_start: int = setting(3, "First looped layer")
    loop_end: int = setting(5, "Last looped layer")
    num_loops: int = setting(2, "Extra rounds through the looped layers; 0 is off")
    parallel_start_layer: int = setting(8, "From this layer on, attention and MLP run in two lanes; 0 is off")
    gated_attention: bool = setting(False, "Gate each head's output by the whole attention input")
    ve_dim: int = setting(0, "Width of a second token table, which is added to attention's values; 0 is off")
    ve_layers: str = setting("7,8,9,10", "The layers that add it", form=r"\d+(,\d+)*")

    @property
    def value_layers(self) -> list[int]:
        return [int(layer) for layer in self.ve_layers.split(",") if self.ve_dim]

    @property
    def head_dim(self) -> int:
        return self.model_dim // self.num_heads

    @property
    def kv_dim(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def mlp_dim(self) -> int:
        return int(self.mlp_mult * self.model_dim)

    def visits(self, looped: bool) -> tuple[int, ...]:
        """The layers in the order in which they run."""
        layers = tuple(range(self.num_layers))
        again = layers[self.loop_start : self.loop_end + 1] * (self.num_loops if looped else 0)
        return layers[: self.loop_end + 1] + again + layers[self.loop_end + 1 :]


@dataclass(frozen=True)
class TrainSettings:
    max_wallclock_seconds: float = setting(600.0, "Budget for training plus calibration; 0 leaves only ITERATIONS")
    iterations: int = setting(20000, "Most steps; the schedule follows whichever limit is nearer", low=1)
    train_batch_tokens: int = setting(786432, "Tokens in a step", low=1)
    micro_batches: int = setting(8, "Parts of a step, each clipped on its own and dealt out to the ranks", low=1)
    train_seq_len: int = setting(2048, "Documents are cut every N tokens", low=1, high=MAX_CONTEXT)
    train_seq_schedule: str = setting(
        "",
        "Other cuts earlier in the run, as tokens@until, like 1024@0.1,2048@0.7",
        form=r"[1-9]\d*@\d*\.?\d+(,[1-9]\d*@\d*\.?\d+)*",
    )
    grad_clip_norm: float = setting(0.3, "Largest gradient norm of a micro-batch; 0 is off")
    warmup_steps: int = setting(20, "Steps on synthetic tokens that prime the compiler, off the clock")
    warmdown_frac: float = setting(0.85, "Last share of the run, over which the rates fall", high=1)
    min_lr: float = setting(0.1, "Floor of the rate multiplier", high=1)
    enable_looping_at: float = setting(0.35, "Progress at which looping starts", high=1)
    matrix_lr: float = setting(0.028, "Muon rate")
    muon_wd: float = setting(0.095, "Muon weight decay")
    muon_momentum: float = setting(0.97, "Final Muon momentum", high=1)
    muon_momentum_warmup_start: float = setting(0.92, "First Muon momentum", high=1)
    muon_momentum_warmup_steps: int = setting(1500, "Steps over which the momentum rises")
    tied_embed_lr: float = setting(0.03, "AdamW rate of the embedding")
    embed_wd: float = setting(0.085, "Weight decay of the embedding")
    scalar_lr: float = setting(0.02, "AdamW rate of gates, scales and mixes")
    adam_wd: float = setting(0.02, "Weight decay of gates, scales and mixes")
    beta1: float = setting(0.9, "First AdamW beta", high=0.999999)
    beta2: float = setting(0.99, "Second AdamW beta", high=0.999999)
    ema_decay: float = setting(0.9965, "Decay of the exported weight average; 0 exports the last weights", high=1)
    swa_enabled: bool = setting(False, "Export a plain average instead, taken once the rate multiplier is under 0.2")
    swa_every: int = setting(50, "Steps between that average's samples", low=1)
    gptq_calibration_batches: int = setting(2, "Training batches that give the Hessians, on the clock", low=1)
    gptq_reserve_seconds: float = setting(0.5, "Least time kept for calibration; more is kept if it measures slower")

    @property
    def cuts(self) -> list[tuple[int, float]]:
        """Where documents are cut, and until what progress."""
        stages = re.findall(r"(\d+)@([\d.]+)", self.train_seq_schedule)
        return [*((int(tokens), float(until)) for tokens, until in stages), (self.train_seq_len, math.inf)]

    def cut_at(self, progress: float) -> int:
        return next(tokens for tokens, until in self.cuts if progress < until)


@dataclass(frozen=True)
class ExportSettings:
    quantizer: str = setting(
        "trellis", "trellis fills the cap; giving bits, sigmas or LQER implies int6", choices=("trellis", "int6")
    )
    compressor: str = setting("ans", "Packs the codes: an entropy coder, or zstd at level 22", choices=("ans", "zstd"))
    matrix_bits: int = setting(6, "Bits of a layer matrix's codes", low=2, high=8)
    embed_bits: int = setting(7, "Bits of the embedding's codes", low=2, high=8)
    attn_clip_sigmas: float = setting(13.0, "Range of an attention row's codes, in deviations", low=0.1)
    mlp_clip_sigmas: float = setting(11.5, "Range of an MLP row's codes, in deviations", low=0.1)
    embed_clip_sigmas: float = setting(14.0, "Range of an embedding row's codes, in deviations", low=0.1)
    matrix_clip_sigmas: float = setting(12.85, "Range of the codes of any other matrix, in deviations", low=0.1)
    lqer_enabled: bool = setting(True, "Store a low-rank correction for the worst matrices")
    lqer_top_k: int = setting(3, "Matrices corrected")
    lqer_rank: int = setting(4, "Rank of a correction", low=1)
    lqer_factor_bits: int = setting(4, "Bits of a correction's right factor", low=2, high=8)
    lqer_asym_group: int = setting(64, "Values of the right factor that share a step", low=1)


@dataclass(frozen=True)
class ScoreSettings:
    scorer: str = setting(
        "auto",
        "Headline scorer; auto is the last one enabled",
        choices=("auto", "control", "tilt", "hedge", "cache", "ppm", "mixer"),
    )
    eval_seq_len: int = setting(2560, "Without TTT, documents are cut every N tokens", low=1, high=MAX_CONTEXT)
    eval_stride: int = setting(0, "Without TTT, slide the window by N tokens instead of cutting; 0 is off")
    ttt_enabled: bool = setting(True, "Adapt to each document after scoring each chunk of it")
    ttt_chunk_size: int = setting(48, "Targets scored between two updates, at first", low=1)
    ttt_chunk_growth: float = setting(0.0, "Later chunks grow to this share of their position in the document")
    ttt_max_chunk: int = setting(256, "Chunks stop growing at this size", low=1)
    ttt_recompute: int = setting(MAX_CONTEXT, "Tokens before a chunk that are read again; earlier keys are cached")
    ttt_eval_seq_len: int = setting(2560, "Tokens that the model reads for a chunk", low=1, high=MAX_CONTEXT)
    ttt_batch_size: int = setting(32, "Most documents scored side by side", low=1)
    ttt_lora_rank: int = setting(80, "Rank of the adapters", low=1)
    ttt_lora_alpha: float = setting(144.0, "An adapter's output is multiplied by alpha over rank")
    ttt_lora_lr: float = setting(7.5e-5, "AdamW rate of the adapters; it grows as the root of the chunk")
    ttt_beta2: float = setting(0.99, "Second AdamW beta of the adapters; the first is 0", high=0.999999)
    ttt_weight_decay: float = setting(0.5, "Weight decay of the adapters")
    ttt_q_lora: bool = setting(False, "Adapt the queries")
    ttt_k_lora: bool = setting(True, "Adapt the keys")
    ttt_v_lora: bool = setting(False, "Adapt the values")
    ttt_o_lora: bool = setting(True, "Adapt the attention output")
    ttt_mlp_lora: bool = setting(True, "Adapt the MLP output")
    phased_ttt_prefix_docs: int = setting(0, "With TTT, all weights also learn from the first N documents; 0 is off")
    phased_ttt_num_phases: int = setting(3, "Those documents are scored in N parts, with SGD after each", 1, 1000)
    ttt_warm_start_a: bool = setting(False, "After a phase, documents start from the A that its last one ended with")
    ngram_tilt_enabled: bool = setting(True, "Also total the scorers tilt and hedge")
    token_order: int = setting(16, "A hint's context is the last N - 1 tokens", low=2, high=256)
    token_threshold: float = setting(0.8, "Least share of a context's followers that makes a hint", high=1)
    token_boost: float = setting(2.625, "Nats added to a hint's logit", high=30)
    within_tau: float = setting(0.45, "Least share for a hint from the tokens of the word so far", high=1)
    within_boost: float = setting(0.0, "Boost of such a hint; 0 is off", high=30)
    word_order: int = setting(4, "A word hint's context is the last N - 2 words and the word so far", low=2, high=64)
    word_tau: float = setting(0.65, "Least share for a word hint", high=1)
    word_boost: float = setting(0.0, "Boost of a word hint; 0 is off", high=30)
    agree_add_boost: float = setting(0.5, "Added to the boost when two sources give the same hint", high=30)
    ngram_cache: bool = setting(False, "Also total the scorer cache")
    ngram_min_order: int = setting(2, "The cache's shortest n-grams", low=2, high=64)
    ngram_order: int = setting(11, "The cache's longest n-grams", low=2, high=64)
    ngram_entropy: bool = setting(True, "The cache's weight follows the model's entropy and the order")
    ngram_alpha: float = setting(0.4, "The cache's weight otherwise", high=0.999)
    ngram_ent_base: float = setting(0.05, "The cache's weight at low entropy")
    ngram_ent_range: float = setting(0.55, "What high entropy adds to it")
    ngram_learnt_weight: bool = setting(True, "Learn how much of that weight to use, down to none")
    hedge_enabled: bool = setting(False, "Mix the cache's result with the model again, by Hedge")
    hedge_beta: float = setting(2.0, "Rate of that Hedge")
    ppm_enabled: bool = setting(False, "Also total the scorer ppm")
    ppm_order: int = setting(5, "Bytes in PPM's longest context", high=8)
    ppm_conf_threshold: float = setting(0.9, "PPM is confident when its top probability reaches this", high=1)
    ppm_lambda_lo: float = setting(0.05, "The model's weight when PPM is confident", high=1)
    ppm_lambda_hi: float = setting(0.9, "The model's weight otherwise", high=1)
    ppm_learnt_weight: bool = setting(True, "Learn how much of PPM's weight to use, down to none")
    ppm_subset_tokens: int = setting(0, "PPM scores only the first N targets, and is never the headline; 0 is all")
    mixer_enabled: bool = setting(True, "Also total the scorer mixer")
    ngram_scope: str = setting(
        "stream", "What the mixer remembers: all the text so far, or one document", choices=("stream", "document")
    )

    @property
    def scorers(self) -> tuple[str, ...]:
        return ("control", *(name for name, switch in SCORER_SWITCHES.items() if getattr(self, switch)))

    @property
    def headlines(self) -> tuple[str, ...]:
        return tuple(name for name in self.scorers if not (name == "ppm" and self.ppm_subset_tokens))

    @property
    def headline(self) -> str:
        return self.headlines[-1] if self.scorer == "auto" else self.scorer

    @property
    def switches_off(self) -> list[str]:
        """What would turn off each scorer that is on, for messages."""
        return list(dict.fromkeys(f"{SCORER_SWITCHES[name].upper()}=0" for name in self.scorers[1:]))

    @property
    def ttt_caches(self) -> bool:
        return self.ttt_enabled and self.ttt_recompute + self.ttt_chunk_size < self.ttt_eval_seq_len

    @property
    def reads_spellings(self) -> bool:
        return self.ppm_enabled or (self.ngram_tilt_enabled and bool(self.within_boost or self.word_boost))

    def plain(self) -> ScoreSettings:
        switches: dict[str, Any] = dict.fromkeys(SCORER_SWITCHES.values(), False)
        return dataclasses.replace(self, scorer="auto", ttt_enabled=False, eval_stride=0, **switches)


SCORER_SWITCHES = {
    "tilt": "ngram_tilt_enabled",
    "hedge": "ngram_tilt_enabled",
    "cache": "ngram_cache",
    "ppm": "ppm_enabled",
    "mixer": "mixer_enabled",
}


@dataclass(frozen=True)
class Settings:
    run: RunSettings = RunSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    export: ExportSettings = ExportSettings()
    score: ScoreSettings = ScoreSettings()

    def variables(self, *groups: str) -> dict[str, Any]:
        """The values by variable name, of the named groups or of all."""
        chosen = [getattr(self, group) for group in groups or GROUPS]
        return {name.upper(): value for group in chosen for name, value in vars(group).items()}

    def stored(self) -> dict[str, Any]:
        """What a checkpoint or an artifact carries: enough to repeat its score, and nothing about this machine."""
        return {"SEED": self.run.seed, **self.variables("model", "train", "export", "score")}


GROUPS: dict[str, Any] = {name: type(group) for name, group in vars(Settings()).items()}
DECLARED: dict[str, Any] = {f.name.upper(): f for group in GROUPS.values() for f in dataclasses.fields(group)}
INT6_SETTINGS = Settings().variables("export").keys() - {"QUANTIZER", "COMPRESSOR"}

AS_PUBLISHED = "MIXER_ENABLED=0 QUANTIZER=int6 GPTQ_CALIBRATION_BATCHES=16"
PRESETS = {
    "record": "",
    "pr2050": f"{AS_PUBLISHED} QK_GAIN_INIT=5 MATRIX_LR=0.026 WITHIN_BOOST=0.75 WORD_BOOST=0.75",
    "pr1854": f"""{AS_PUBLISHED}
        QK_GAIN_INIT=5 MATRIX_LR=0.026 BETA2=0.95 WARMDOWN_FRAC=0.75 SPARSE_ATTN_GATE_SCALE=1 MLP_CLIP_SIGMAS=12
        EMBED_CLIP_SIGMAS=15 EVAL_SEQ_LEN=2048 TTT_EVAL_SEQ_LEN=2048 TTT_LORA_RANK=96 TTT_LORA_LR=1e-4 TTT_BETA2=0.999
        TTT_WEIGHT_DECAY=1 TTT_Q_LORA=1 TTT_V_LORA=1 PHASED_TTT_PREFIX_DOCS=2000 TTT_WARM_START_A=1
        NGRAM_TILT_ENABLED=0 PPM_ENABLED=1 PPM_LEARNT_WEIGHT=0""",
    "pr909": f"""{AS_PUBLISHED}
        MLP_MULT=3 NUM_LOOPS=0 PARALLEL_START_LAYER=0 QK_GAIN_INIT=1.5 SPARSE_ATTN_GATE_ENABLED=0 GATED_ATTENTION=1
        VE_DIM=64 MATRIX_LR=0.025 SCALAR_LR=0.025 TIED_EMBED_LR=0.035 MUON_MOMENTUM=0.99 MUON_WD=0.04 EMBED_WD=0.04
        ADAM_WD=0.04 BETA2=0.95 EMA_DECAY=0.997 LQER_ENABLED=0 COMPRESSOR=zstd TTT_ENABLED=0 EVAL_SEQ_LEN=2048
        EVAL_STRIDE=64 NGRAM_TILT_ENABLED=0 NGRAM_CACHE=1 NGRAM_LEARNT_WEIGHT=0 HEDGE_ENABLED=1""",
    "demo": """
        NUM_LAYERS=6 MODEL_DIM=128 NUM_HEADS=2 NUM_KV_HEADS=1 LOOP_START=2 LOOP_END=3 NUM_LOOPS=1
        PARALLEL_START_LAYER=5 QK_GAIN_INIT=2 MAX_WALLCLOCK_SECONDS=90 TRAIN_BATCH_TOKENS=4096 MICRO_BATCHES=4
        TRAIN_SEQ_LEN=256 WARMUP_STEPS=4 MATRIX_LR=0.02 MUON_MOMENTUM=0.95
        GPTQ_CALIBRATION_BATCHES=8 TRAIN_LOG_EVERY=50 EVAL_SEQ_LEN=256 TTT_EVAL_SEQ_LEN=256 TTT_CHUNK_SIZE=48
        TTT_LORA_RANK=16 TTT_LORA_ALPHA=28.8 TTT_LORA_LR=2e-3 TTT_RECOMPUTE=16 TTT_BATCH_SIZE=16""",
    "smoke": """
        MODEL_DIM=32 NUM_HEADS=4 NUM_KV_HEADS=2 ROPE_DIMS=4 MAX_WALLCLOCK_SECONDS=0 ITERATIONS=8
        TRAIN_BATCH_TOKENS=1024 MICRO_BATCHES=4 TRAIN_SEQ_LEN=128 WARMUP_STEPS=1 GPTQ_CALIBRATION_BATCHES=1
        TRAIN_LOG_EVERY=1 DTYPE=float32 VAL_DOCS=4 VAL_TOKENS=1024 EVAL_SEQ_LEN=128 TTT_EVAL_SEQ_LEN=128
        TTT_LORA_RANK=4 TTT_LORA_ALPHA=7.2 TTT_LORA_LR=1e-3""",
}

# Other entries' variables, with the one value that describes what we do. None: any value will do.
OTHER_ENTRIES = {
    **dict.fromkeys(("CASEOPS_ENABLED", "NGRAM_BUCKETS"), None),
    **dict.fromkeys(("FUSED_CE_ENABLED", "LQER_ASYM_ENABLED", "TIE_EMBEDDINGS"), True),
    **dict.fromkeys(("BIGRAM_VOCAB_SIZE", "GRADQUANT_ENABLED", "TTT_BETA1"), False),
}
# Stored files that lack a setting were made before it existed, when the entry behaved as these values say.
BEFORE_DECLARED = {"MIXER_ENABLED": False, "TTT_CHUNK_GROWTH": 0.0}
OUR_PREFIXES = ("TTT_", "PHASED_TTT_", "MUON_", "GPTQ_", "LQER_", "NGRAM_", "PPM_", "MIXER_", "WARMDOWN_")
OTHER_PROGRAMS_VARIABLES = ("NUM_THREADS", "MEMORY_MB", "SPEED", "RESET")  # close to ours in spelling only
TRUTH = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n", "off"), False),
}


def parse_setting(name: str, text: str) -> Any:
    kind, rules = type(DECLARED[name].default), DECLARED[name].metadata
    word = text.strip().lower()
    if rules["choices"]:
        if "on" in rules["choices"] and word in TRUTH:
            return "on" if TRUTH[word] else "off"
        if word in rules["choices"]:
            return word
        raise UserError(f"{name}={text} is not available. Use one of: {', '.join(rules['choices'])}.")
    if rules["form"]:
        if re.fullmatch(rules["form"], word := word.replace(" ", "")):
            return word
        raise UserError(f"{name}={text} is not a list of this form. {rules['doc']}, joined by commas.")
    if kind is str:
        return text
    if kind is bool:
        if word in TRUTH:
            return TRUTH[word]
        raise UserError(f"{name}={text} is neither true nor false. Use 1 or 0.")
    with contextlib.suppress(ValueError):
        number = int(word) if word.isdigit() else float(word)
        if math.isfinite(number) and kind(number) == number and rules["low"] <= number <= rules["high"]:
            return kind(number)
    span = f"of {rules['low']} or more" if rules["high"] == math.inf else f"from {rules['low']} to {rules['high']}"
    raise UserError(f"{name}={text} is not valid. Use a {'whole ' if kind is int else ''}number {span}.")


def refuse_unknown(name: str, text: str) -> None:
    """Refuse a variable that is not a setting but was meant as one, since ignoring it would spoil an experiment."""
    if name in OTHER_ENTRIES:
        if OTHER_ENTRIES[name] not in (None, TRUTH.get(text.strip().lower().removesuffix(".0"))):
            raise UserError(
                f"{name}={text} asks for something this entry lacks. Remove it, or set it to {OTHER_ENTRIES[name]:d}."
            )
        return
    ours = name.startswith(OUR_PREFIXES)
    words = set(name.split("_"))
    close = [known for known in DECLARED if len(words) > 1 and words < set(known.split("_"))]  # words left out
    close += [known for known in DECLARED if sorted(known) == sorted(name)]
    close += difflib.get_close_matches(name.upper(), DECLARED, n=1, cutoff=0.6 if ours else 0.85)
    if not ours:
        if not close or name in OTHER_PROGRAMS_VARIABLES:
            return
        try:
            parse_setting(close[0], text)
        except UserError:
            return  # MODEL_DIR=/opt/model belongs to some other program
    advice = f"Did you mean {close[0]}? If not, unset it" if close else "Unset it"
    raise UserError(f"{name} is not a setting. {advice}; --help lists every setting.")


def requested_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    """What the user asked for: the presets in order, then the variables. An empty variable counts as unset."""
    texts: dict[str, str] = {}
    for preset in re.findall(r"[^,\s]+", environ.get("PRESET", "")):
        if preset not in PRESETS:
            raise UserError(f"PRESET={preset} does not exist. Use one or more of: {', '.join(PRESETS)}.")
        if preset == "record":  # the defaults, which win over earlier presets too
            texts.clear()
        texts.update(re.findall(r"(\w+)=(\S+)", PRESETS[preset]))
    for name, text in environ.items():
        if text and name in DECLARED:
            texts[name] = text
        elif text:
            refuse_unknown(name, text)
    if texts.keys() & INT6_SETTINGS:  # these would mean nothing to the trellis
        texts.setdefault("QUANTIZER", "int6")
    return {name: parse_setting(name, text) for name, text in texts.items()}


def make_settings(variables: Mapping[str, Any]) -> Settings:
    """Settings from values by variable name; the others keep their defaults."""

    def make_group(group: Any) -> Any:
        names = [field.name for field in dataclasses.fields(group)]
        return group(**{name: variables[name.upper()] for name in names if name.upper() in variables})

    settings = Settings(**{name: make_group(group) for name, group in GROUPS.items()})
    check_together(settings)
    return settings


def check_together(settings: Settings) -> None:
    model, train, export, score = settings.model, settings.train, settings.export, settings.score
    budget = train.max_wallclock_seconds
    rules = {
        "MODEL_DIM must be a multiple of 8 and of NUM_HEADS": model.model_dim % math.lcm(8, model.num_heads) == 0,
        "NUM_HEADS must be a multiple of NUM_KV_HEADS": model.num_heads % model.num_kv_heads == 0,
        "ROPE_DIMS must be even, and at most MODEL_DIM / NUM_HEADS": model.rope_dims in range(0, model.head_dim + 1, 2),
        "GATE_WINDOW must be at most MODEL_DIM": model.gate_window <= model.model_dim,
        "LOOP_START to LOOP_END must be layers below NUM_LAYERS, unless NUM_LOOPS is 0": (
            model.loop_start <= model.loop_end < model.num_layers or not model.num_loops
        ),
        "VE_LAYERS must be below NUM_LAYERS": all(layer < model.num_layers for layer in model.value_layers),
        f"TRAIN_SEQ_SCHEDULE must move forward from 0 to 1, and cut within {MAX_CONTEXT} tokens": (
            max(train.cuts)[0] <= MAX_CONTEXT
            and all(a[1] < b[1] and a[1] <= 1 for a, b in itertools.pairwise(train.cuts))
        ),
        "SWA_ENABLED needs MIN_LR below 0.2 and some WARMDOWN_FRAC": lr_multiplier(1, train) < 0.2
        or not train.swa_enabled,
        "TRAIN_BATCH_TOKENS must be a multiple of MICRO_BATCHES": train.train_batch_tokens % train.micro_batches == 0,
        "GPTQ_RESERVE_SECONDS must be below MAX_WALLCLOCK_SECONDS": train.gptq_reserve_seconds < budget or not budget,
        "COMPRESSOR zstd needs QUANTIZER int6": export.compressor == "ans" or export.quantizer == "int6",
        "TTT_CHUNK_SIZE must be at most TTT_EVAL_SEQ_LEN": score.ttt_chunk_size <= score.ttt_eval_seq_len,
        "EVAL_STRIDE must be at most EVAL_SEQ_LEN": score.eval_stride <= score.eval_seq_len,
        "NGRAM_MIN_ORDER must be at most NGRAM_ORDER": score.ngram_min_order <= score.ngram_order,
        "NGRAM_ENT_BASE plus NGRAM_ENT_RANGE must be below 1": score.ngram_ent_base + score.ngram_ent_range < 1,
        f"this SCORER needs {SCORER_SWITCHES.get(score.headline, '').upper()} on": score.headline in score.scorers,
        "with PPM_SUBSET_TOKENS, SCORER cannot be ppm": score.headline in score.headlines,
    }
    values = settings.variables()
    for rule, holds in rules.items():
        if not holds:
            now = " ".join(f"{word}={values[word]}" for word in re.findall(r"\w+", rule) if word in values)
            raise UserError(f"Settings disagree: {rule}. They are {now}.")


def help_text() -> str:
    lines = [
        "Usage: [NAME=value ...] torchrun --standalone --nproc_per_node=N train_gpt.py",
        "       [NAME=value ...] python train_gpt.py",
        f"\nEvery setting is an environment variable. Presets: {', '.join(PRESETS)}.",
    ]
    for name, group in GROUPS.items():
        lines.append(f"\n{name.capitalize()}:")
        for field in dataclasses.fields(group):
            choices = f" ({', '.join(field.metadata['choices'])})" if field.metadata["choices"] else ""
            lines.append(f"  {f'{field.name.upper()}={field.default}':<36}{field.metadata['doc']}{choices}")
    return "\n".join(lines)


# ======================================================================================================================
# 2. Runtime
# ======================================================================================================================


class Runtime:
    """Ranks, device, kernels and log: the only place that asks about CUDA or about other processes."""

    def __init__(self, run: RunSettings, device: torch.device) -> None:
        self.device = device
        self.on_gpu = device.type != "cpu"
        self.distributed = dist.is_initialized()
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if self.distributed else (0, 1)
        self.log_path: Path | None = None
        self.compile_mode = run.compile
        self.hardware, generation, memory = self.describe(device)
        self.memory = run.memory_gb * 1e9 or memory  # bytes

        # Emulated bfloat16 is slower than float32. A CPU scores in float32, so that batching cannot move a score.
        native = generation >= 8 if self.on_gpu else cpu_has_bfloat16()
        fast = torch.bfloat16 if native else torch.float32
        self.train_dtype: torch.dtype = fast if run.dtype == "auto" else getattr(torch, run.dtype)
        self.score_dtype = torch.float32 if run.dtype == "auto" and not self.on_gpu else self.train_dtype

        flash = generation >= 8 and self.train_dtype == torch.bfloat16
        flash3 = flash and generation == 9 and importable("flash_attn_interface")
        self.attentions, asked = ["flash3"] * flash3 + ["flash"] * flash + ["sdpa"], run.attention_kernel
        if asked not in ("auto", *self.attentions):
            raise UserError(f"ATTENTION_KERNEL={asked} cannot run here. Use one of: {', '.join(self.attentions)}.")
        del self.attentions[: 0 if asked == "auto" else self.attentions.index(asked)]
        self.has_tensor_copy_engine = flash and generation >= 9
        # Plain until choose_kernels has checked the fast ones.
        self.kernels, self.kernel_names = Kernels(), {"attention": "sdpa", "mlp": "plain", "loss": "plain"}

    @staticmethod
    def connect() -> torch.device:
        """Pick this rank's device, and join the other ranks if torchrun started us."""
        device = torch.device("cpu")
        if torch.cuda.is_available():
            ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
            if ranks > gpus:
                raise UserError(f"{ranks} processes need {ranks} GPUs, and there are {gpus}. Lower --nproc_per_node.")
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(device)
            torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every shape, and TTT has hundreds
        keep_freed_memory()
        # Also for one rank, so that a trial on one GPU runs the collectives that eight will.
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 or dist.is_torchelastic_launched():
            # Imported later, it would keep the process group alive, whose threads can then abort the exit.
            importlib.import_module("torch._dynamo")
            if device.type == "cuda":
                dist.init_process_group("nccl", timeout=patience(device), device_id=device)
            else:
                dist.init_process_group("gloo", timeout=patience(device))
        return device

    @staticmethod
    def describe(device: torch.device) -> tuple[str, int, float]:
        """The device's name, its CUDA generation (0 for a CPU), and the bytes it can spare for activations."""
        if device.type == "cpu":
            return f"{platform.machine()} CPU, {torch.get_num_threads()} threads", 0, 2e9
        card = torch.cuda.get_device_properties(device)
        return card.name, card.major, 0.8 * card.total_memory

    @property
    def flash(self) -> bool:
        return self.kernels.attention is not sdpa_attention

    def peak_flops(self) -> float:
        """What this device reaches on one large matrix product."""
        size, times = 8192 if self.on_gpu else 512, []
        x = torch.randn(size, size, dtype=self.train_dtype, device=self.device)
        for _ in range(5):
            self.synchronize()
            started, _ = time.perf_counter(), x @ x
            self.synchronize()
            times.append(time.perf_counter() - started)
        return 2 * size**3 / max(min(times), 1e-9)

    def compiles(self, repays_on_cpu: bool) -> bool:
        if self.compile_mode == "off" or (self.compile_mode == "auto" and not (self.on_gpu or repays_on_cpu)):
            return False
        failure = next(filter(None, gather(compiler_failure(self.device))), None)
        if failure and self.compile_mode == "on":
            raise UserError(f"COMPILE=on, but torch.compile does not work here ({failure}). Set COMPILE=off.")
        if failure:
            self.log(f"compile:unavailable ({failure})")
        return not failure

    def log(self, line: str) -> None:
        if self.rank == 0:
            tqdm.write(line)
            sys.stdout.flush()
            if self.log_path:
                with self.log_path.open("a", encoding="utf-8") as file:
                    print(line, file=file)

    def upload(self, array: np.ndarray) -> Tensor:
        """Copy to the device without making the host wait."""
        tensor = torch.from_numpy(array)
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)

    def share(self, ids: np.ndarray | None) -> Tensor:
        """Rank 0's uint16 array [rows, columns] on every rank's device, with the same bits in int16."""
        shape = gather(None if ids is None else ids.shape)[0] or ()
        tensor = self.upload(np.zeros(shape, np.int16) if ids is None else np.ascontiguousarray(ids).view(np.int16))
        if self.distributed and tensor.numel():
            dist.broadcast(tensor.view(-1).view(torch.uint8), 0)  # no backend takes int16
        return tensor

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def costs(self, graphs_before: int) -> str:
        """For the log, at the end of a clock."""
        return f"compiled_on_clock:{graphs_compiled() - graphs_before} peak_gpu_memory:{self.peak_memory() >> 20}MiB"

    def peak_memory(self) -> int:
        """The most bytes that tensors have taken on the GPU."""
        return torch.cuda.max_memory_allocated() if self.device.type == "cuda" else 0

    def release_memory(self) -> None:
        """Between stages, whose tensors have other sizes and could not reuse the GPU's cached blocks."""
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def tensor_core_float32(self) -> Iterator[None]:
        """Let a GPU multiply float32 as TF32, which loses nothing when the inputs were bfloat16."""
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if self.on_gpu and self.train_dtype == torch.bfloat16 else before)
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.distributed:
            dist.all_reduce(tensor)
        return tensor

    def start_collective(self, name: str, output: Tensor, source: Tensor) -> Callable[[], object]:
        """Start "reduce_scatter" or "all_gather", and return the function that waits for it."""
        if not self.distributed:
            output.copy_(source)
            return lambda: None
        names = {"reduce_scatter": "reduce_scatter_tensor", "all_gather": "all_gather_into_tensor"}  # before 2.13
        collective = getattr(dist, f"{name}_single", None) or getattr(dist, names[name])
        return collective(output, source, async_op=True).wait

    def start_vote(self, loss: Tensor, seconds: float, stop: bool) -> Callable[[], tuple[float, float, bool]]:
        """Pool the ranks' losses, clocks and wishes to stop. The result waits for this alone, so a GPU stays busy."""
        ballots = torch.zeros(self.world + 2, device=self.device)
        ballots[self.rank].fill_(seconds)
        ballots[-2].fill_(stop)
        ballots[-1].copy_(loss)
        host = self.sum_(ballots).to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None

        def result() -> tuple[float, float, bool]:
            if copied is not None:
                copied.synchronize()
            *clocks, stops, total_loss = host.tolist()
            return total_loss, max(clocks), stops > 0

        return result


def patience(device: torch.device) -> datetime.timedelta:
    """How long a rank waits for the others. Rank 0 exports alone."""
    return datetime.timedelta(hours=1 if device.type == "cuda" else 24)


class JobQueue:
    """Numbered jobs. Each goes to the first rank that is free, and its result to rank 0, for which no rank waits.

    Notices go through the launcher's key-value store. Results go from host to host over gloo: a pending NCCL send
    would occupy the GPU. All ranks make and close a queue together.
    """

    serials = itertools.count()

    def __init__(self, runtime: Runtime) -> None:
        self.rank = runtime.rank
        self.own_results: dict[int, Tensor] = {}  # rank 0's, until it collects them
        self.sending: dict[int, Any] = {}  # another rank's
        self.group = None
        self.store: dist.Store = dist.HashStore()
        if runtime.distributed:
            self.group = dist.new_group(backend="gloo", timeout=patience(runtime.device))
            prefix = f"queue{next(self.serials)}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"  # stores outlive runs
            self.store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())

    def take(self, jobs: range) -> Iterator[int]:
        """This rank's share of the jobs. The next one is claimed only when it is asked for."""
        while (job := jobs.start + self.store.add(f"asked/{jobs.start}", 1) - 1) < jobs.stop:
            self.store.set(f"rank/{job}", str(self.rank))
            self.store.add("taken", 1)
            yield job

    def taken(self) -> int:
        return self.store.add("taken", 0)

    def hand_in(self, job: int, result: Tensor) -> None:
        """`result` is float32, on the host."""
        if self.rank == 0:
            self.own_results[job] = result
        else:
            self.sending[job] = dist.isend(result, 0, self.group, tag=job)
            collected = self.store.add("collected", 0)
            for sent in [earlier for earlier in self.sending if earlier < collected]:
                self.sending.pop(sent).wait()  # frees its memory
        self.store.set(f"done/{job}", "1")

    def done(self, jobs: range) -> bool:
        return self.store.check([f"done/{job}" for job in jobs])

    def collect(self, job: int, shape: tuple[int, ...]) -> Tensor:
        """On rank 0, in the jobs' order: wait for the result of a job that some rank has taken."""
        result = self.own_results.pop(job, None)
        if result is None:
            result = torch.empty(shape)
            dist.recv(result, int(self.store.get(f"rank/{job}")), self.group, tag=job)
        self.store.add("collected", 1)
        return result

    def close(self) -> None:
        while self.sending:
            self.sending.popitem()[1].wait()
        if self.group:
            gather(None)
            dist.destroy_process_group(self.group)
            self.group = None


def free_host_memory() -> float:
    """Bytes that this machine's processes may still take. In a container the limit is its cgroup's, not the host's."""

    def number(path: str, pattern: str) -> float:
        with contextlib.suppress(OSError):
            if found := re.search(pattern, Path(path).read_text(), re.MULTILINE):
                return int(found[1])
        return math.inf  # no such file, or no limit

    free = 1024 * number("/proc/meminfo", r"^MemAvailable: +(\d+)")
    for limit_file, used_key in (("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss")):  # v2, v1
        path = CGROUPS / limit_file
        limit = number(str(path), r"^(\d+)")
        used = number(str(path.with_name("memory.stat")), rf"^{used_key} (\d+)")  # without the page cache
        free = min(free, limit - used if math.isfinite(used) else limit)
    return free


def keep_freed_memory() -> None:
    """Otherwise glibc gives every large tensor fresh pages, whose faults cost more than the work done on it."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, most_mappings = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(most_mappings, 0)


def returnable_zeros(count: int, dtype: np.dtype) -> np.ndarray:
    """Memory that goes back to the system when it is freed. On the heap, outgrown tables would leave gigabytes idle."""
    if count * dtype.itemsize < 1 << 26:
        return np.zeros(count, dtype)
    pages = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, which speed up random access
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype)


def importable(module: str) -> bool:
    try:
        importlib.import_module(module)
    except (ImportError, OSError):  # absent, or built against another torch
        return False
    return True


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@functools.cache
def compiler_failure(device: torch.device) -> str:
    """Why torch.compile cannot run here, or "". Trying it also finds missing headers, as looking for g++ would not."""
    torch._dynamo.config.recompile_limit = 64  # each kind of layer and of parameter bank is a graph of its own
    try:
        torch.compile(lambda x: x * 2 + 1)(torch.ones(8, device=device))
    except Exception as error:
        return str(error).strip().splitlines()[0]
    return ""


def graphs_compiled() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"] if "torch._dynamo" in sys.modules else 0


def gather(value: Value) -> list[Value]:
    """Every rank's value, on every rank."""
    values = [value]
    if dist.is_initialized():
        values *= dist.get_world_size()
        dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def agreed() -> Iterator[None]:
    """Make an error on any rank the error of all, so that none is left waiting. The body must use no collective."""
    failure: RunError | None = None
    try:
        yield
    except RunError as error:
        failure = error
    except OSError as error:
        failure = UserError(f"Cannot use {error.filename or 'a file'}: {error.strerror}.")
    for reported in filter(None, gather(failure)):
        raise reported


def on_rank_zero(work: Callable[[], Value]) -> Value:
    """Do the work once and give every rank the result. Other ranks may not see rank 0's disk."""
    result: list[Any] = [None]
    with agreed():
        if not dist.is_initialized() or dist.get_rank() == 0:
            result[0] = work()
    if dist.is_initialized():
        dist.broadcast_object_list(result)
    return result[0]


class Clock:
    """A stopwatch that starts and stops on all ranks together, with the device idle."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.spent = 0.0  # seconds on the slowest rank, up to the last stop
        self.started = 0.0

    def start(self) -> Clock:
        self.runtime.synchronize()
        gather(None)
        self.started = time.perf_counter()
        return self

    def read(self) -> float:
        return self.spent + time.perf_counter() - self.started

    def stop(self) -> float:
        self.runtime.synchronize()
        self.spent = max(gather(self.read()))
        return self.spent

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.stop()
        yield
        self.start()


def stop_signals() -> list[int]:
    """A kill, Ctrl-C and a closed terminal, unless the user had it ignored, as nohup does."""
    return [kind for kind in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP) if signal.getsignal(kind) != signal.SIG_IGN]


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Only note a wish to stop, so that the ranks can save their work together."""
    noted: list[int] = []
    before = {kind: signal.signal(kind, lambda kind, _: noted.append(kind)) for kind in stop_signals()}
    try:
        yield noted
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)


def write_whole(path: Path, content: bytes | memoryview) -> None:
    """Write a file that appears whole or not at all."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise Interrupted(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        partial.unlink(missing_ok=True)


def in_threads(work: Callable[[Any], Value], items: Sequence[Any], most: int = 16) -> Iterator[Value]:
    """The results in order. Worth it for work that lets go of the GIL, as numba's and torch's does."""
    if most == 1:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(min(most, os.cpu_count() or 1)) as pool:
        yield from pool.map(work, items)


def native(**options: Any) -> Callable[[Any], Any]:
    """Compile with numba, which NUMBA_CACHE_DIR lets it remember. It cannot for the packed script, which is no file."""
    cache = "NUMBA_CACHE_DIR" in os.environ and os.path.isfile(native.__code__.co_filename)
    return numba.njit(nogil=True, cache=cache, **options)


def sha256(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


# ======================================================================================================================
# 3. Data
# ======================================================================================================================

SHARD_MAGIC, SHARD_HEADER_BYTES = (20240520, 1), 1024
MANIFEST_FORMAT = 1
NO_TARGET = -100  # cross_entropy ignores it
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
WRONG_SPLIT_SHARE = 0.05  # crawls hold natural duplicates; more validation documents than this is a wrong split


def read_shard(path: Path) -> np.ndarray:
    """The shard's uint16 values, memory-mapped."""
    header = np.fromfile(path, "<i4", count=3).tolist()
    if len(header) < 3 or tuple(header[:2]) != SHARD_MAGIC:
        raise UserError(f"{path} is not a token shard. Prepare or download the data again.")
    if path.stat().st_size != SHARD_HEADER_BYTES + 2 * header[2]:
        raise UserError(f"{path} does not hold the {header[2]} tokens it declares. Prepare or download the data again.")
    return np.memmap(path, "u1", "r")[SHARD_HEADER_BYTES:].view("<u2", np.ndarray)


@dataclass(frozen=True)
class Dataset:
    folder: Path
    manifest: dict[str, Any]  # empty for shards of other origin
    tokenizer: sentencepiece.SentencePieceProcessor | None
    tokenizer_sha256: str | None

    def shards(self, kind: str) -> list[np.ndarray]:
        """The "train", "val" or "val_bytes" shards in order, checked against the manifest."""
        pattern = re.compile(rf"fineweb_{kind}_\d+\.bin")
        names = sorted(path.name for path in self.folder.iterdir() if pattern.fullmatch(path.name))
        listed = {name: facts for name, facts in self.manifest.get("files", {}).items() if pattern.fullmatch(name)}
        expected = list(listed) if self.manifest else [f"fineweb_{kind}_{n:06d}.bin" for n in range(len(names))]
        if self.manifest or kind != "train":  # any choice of hosted training shards is fair
            for name in sorted(set(expected) ^ set(names), key=lambda name: (name in names, name)):
                trouble = "is not in the manifest" if name in names else "is missing"
                raise UserError(f"{self.folder / name} {trouble}. Prepare or download the data again.")
        shards = {name: read_shard(self.folder / name) for name in names}
        for name, facts in listed.items():
            # Hashing 16 GB of training shards would delay every run, so their length has to do.
            intact = kind == "train" or sha256((self.folder / name).read_bytes()) == facts["sha256"]
            if len(shards[name]) != facts["tokens"] or not intact:
                raise UserError(f"{self.folder / name} differs from the manifest. Prepare or download the data again.")
        return list(shards.values())

    def spellings(self) -> list[bytes]:
        """Each token's bytes, for the scorers that look inside tokens. They play no part in BPB's byte count."""

        def spell(tokenizer: Any, token: int) -> bytes:
            piece = tokenizer.id_to_piece(token)
            if tokenizer.is_control(token) or tokenizer.is_unknown(token):
                return b""
            return bytes.fromhex(piece[3:5]) if tokenizer.is_byte(token) else piece.replace("▁", " ").encode()

        return [spell(self.tokenizer, token) for token in range(self.tokenizer.vocab_size())] if self.tokenizer else []


def find_shard_folder(data_path: Path) -> Path:
    def holds_shards(folder: Path) -> bool:
        return any(folder.glob("fineweb_*.bin"))

    if holds_shards(data_path):
        return data_path
    found = sorted(filter(holds_shards, data_path.glob("datasets/[!.]*")))  # hidden ones are still being written
    if len(found) > 1:
        raise UserError(f"{data_path} holds several data sets. Set DATA_PATH to one of: {', '.join(map(str, found))}.")
    if not found:
        raise UserError(
            f"There are no shards in DATA_PATH={data_path}. Point DATA_PATH at your data, or make some with "
            "`python prepare_caseops_data.py --download caseops` (the contest's) or `--demo` (built in)."
        )
    return found[0]


def read_manifest(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        manifest = json.loads(path.read_bytes())
        if "format" not in manifest:
            return {}  # the hosts' manifests list no files
        if manifest["format"] > MANIFEST_FORMAT:
            raise UserError(f"{path} was written by a newer release. Update train_gpt.py.")
        files = {name: {key: facts[key] for key in ("tokens", "sha256")} for name, facts in manifest["files"].items()}
        return {"files": files, "tokenizer": {key: str(manifest["tokenizer"][key]) for key in ("file", "sha256")}}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Prepare or download the data again.") from None


def open_dataset(run: RunSettings) -> Dataset:
    folder = find_shard_folder(Path(run.data_path))
    manifest = read_manifest(folder / "manifest.json")
    listed = manifest.get("tokenizer", {})
    if run.tokenizer_path:
        path = Path(run.tokenizer_path)
    elif listed and (folder / listed["file"]).exists():
        path = folder / listed["file"]
    else:
        return Dataset(folder, manifest, None, listed.get("sha256"))
    model = path.read_bytes()
    if listed and sha256(model) != listed["sha256"]:
        raise UserError(f"{path} is not the tokenizer that made {folder}. Use that one, or prepare the data again.")
    tokenizer = sentencepiece.SentencePieceProcessor()
    try:
        tokenizer.load_from_serialized_proto(model)
    except (RuntimeError, ValueError):
        raise UserError(f"{path} is not a SentencePiece model. Set TOKENIZER_PATH to the .model file.") from None
    return Dataset(folder, manifest, tokenizer, sha256(model))


@dataclass(frozen=True)
class Split:
    """Validation text. A document's targets run up to and including the next BOS."""

    tokens: np.ndarray  # [N + 1], starting with a BOS
    target_bytes: np.ndarray  # [N], of the original text
    whole: bool = True

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """Each document's first target. A BOS at the very end starts none."""
        return np.flatnonzero(self.tokens[:-1] == BOS)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self.target_bytes))

    def head(self, documents: int, targets: int) -> Split:
        """At most so many documents and targets; 0 sets no limit."""
        size = len(self.target_bytes)
        stop = min(targets or size, int(self.starts[documents]) if 0 < documents < len(self.starts) else size)
        return Split(self.tokens[: stop + 1], self.target_bytes[:stop], self.whole and stop == size)


@dataclass(frozen=True)
class Score:
    """The one definition of BPB."""

    nats: float
    tokens: int
    bytes: int

    @staticmethod
    def total(nats: np.ndarray, split: Split) -> Score:
        """Of the split's first len(nats) targets."""
        return Score(
            float(nats.sum(dtype=np.float64)), len(nats), int(split.target_bytes[: len(nats)].sum(dtype=np.int64))
        )

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def bpb(self) -> float:
        return self.nats / math.log(2) / self.bytes

    def __str__(self) -> str:
        return f"val_loss:{self.loss:.8f} val_bpb:{self.bpb:.8f}"


def piece_bytes(tokenizer: sentencepiece.SentencePieceProcessor, tokens: np.ndarray) -> np.ndarray:
    """The contest's byte count of each target, for shards without a sidecar."""
    ids = range(tokenizer.vocab_size())
    pieces = [tokenizer.id_to_piece(i) for i in ids]
    if any("\ue001" in piece for piece in pieces):
        raise UserError("This is a CaseOps tokenizer, whose shards need their sidecars, fineweb_val_bytes_*.bin.")
    silent = np.array([tokenizer.is_control(i) or tokenizer.is_unknown(i) or tokenizer.is_unused(i) for i in ids])
    sizes = np.array(
        [1 if tokenizer.is_byte(i) else len(pieces[i].removeprefix("▁").replace("▁", " ").encode()) for i in ids], "u2"
    )
    spaced = np.array([piece.startswith("▁") for piece in pieces])
    return (sizes * ~silent)[tokens[1:]] + (spaced[tokens[1:]] & ~silent[tokens[:-1]])


def check_vocabulary(largest_id: int, vocab_size: int, folder: Path) -> None:
    if largest_id >= vocab_size:
        raise UserError(
            f"{folder} holds token {largest_id}, but the vocabulary has {vocab_size}. Use its own tokenizer."
        )


def load_validation(dataset: Dataset, vocab_size: int) -> Split:
    shards, sidecars = dataset.shards("val"), dataset.shards("val_bytes")
    if sum(map(len, shards)) < 2:
        raise UserError(f"{dataset.folder} holds no validation tokens. Prepare or download the data again.")
    tokens = np.concatenate(shards)
    if tokens[0] != BOS:
        raise UserError(f"The validation shards in {dataset.folder} do not start with BOS ({BOS}). Prepare them again.")
    check_vocabulary(int(tokens.max()), vocab_size, dataset.folder)
    if sidecars:
        if list(map(len, sidecars)) != list(map(len, shards)):
            raise UserError(f"The sidecars in {dataset.folder} do not match its validation shards. Prepare them again.")
        return Split(tokens, np.concatenate(sidecars)[1:])
    if dataset.tokenizer is None:
        raise UserError(f"{dataset.folder} has no sidecars, so counting bytes needs the tokenizer. Set TOKENIZER_PATH.")
    target_bytes = piece_bytes(dataset.tokenizer, tokens)
    if not dataset.manifest and tokens.max() < vocab_size // 2:  # BPE gives single letters the highest ids
        raise UserError(f"{dataset.folder} was made with a smaller tokenizer than this one. Correct TOKENIZER_PATH.")
    return Split(tokens, target_bytes)


@native()
def hash_documents(tokens: np.ndarray, carried: np.uint64) -> tuple[np.ndarray, int]:
    """A hash of each stretch between BOS tokens (0 if empty), the first going on from `carried`; the largest token."""
    count, largest = 1, 0
    for i in range(len(tokens)):
        count += tokens[i] == BOS
        largest = max(largest, tokens[i])
    hashes = np.empty(count, np.uint64)
    running, done = carried, 0
    for i in range(len(tokens)):
        if tokens[i] == BOS:
            hashes[done] = running
            running, done = np.uint64(0), done + 1
        else:
            running = (running ^ np.uint64(tokens[i] + 1)) * HASH_MULTIPLIER
    hashes[done] = running
    return hashes, largest


def scan_shard(shards: Sequence[np.ndarray], index: int) -> tuple[np.ndarray, int]:
    """The hashes of the documents that start in this shard, and its largest token."""
    hashes, largest = hash_documents(shards[index], np.uint64(0))
    size = 1 << 16
    for block in (shard[at : at + size] for shard in shards[index + 1 :] for at in range(0, len(shard), size)):
        if len(hashes) == 1:
            break
        rest, _ = hash_documents(block, hashes[-1])  # the last document may go on in the next shards
        hashes[-1] = rest[0]
        if len(rest) > 1:
            break
    return hashes[1:], largest


def check_training_shards(dataset: Dataset, split: Split, vocab_size: int, runtime: Runtime) -> int:
    """Refuse shards that do not fit the model or that hold the validation split. Return the documents found in both."""
    with agreed():
        shards = dataset.shards("train")
    validation = hash_documents(split.tokens, np.uint64(0))[0]
    validation = np.sort(validation[validation != 0])
    leaked, documents, largest = np.zeros(len(validation), bool), 0, 0
    for index in range(runtime.rank, len(shards), runtime.world):
        hashes, largest_here = scan_shard(shards, index)
        leaked |= np.isin(validation, hashes)
        documents, largest = documents + len(hashes), max(largest, largest_here)
    if not sum(gather(documents)):
        raise UserError(f"{dataset.folder} holds no training documents that start with BOS ({BOS}). Prepare it again.")
    check_vocabulary(max(gather(largest)), vocab_size, dataset.folder)
    found = int(np.any(gather(leaked), axis=0).sum())
    if found > WRONG_SPLIT_SHARE * len(validation):
        raise UserError(
            f"{found} of {len(validation)} validation documents are also in the training shards of {dataset.folder}, "
            "so any score would be a phantom. Prepare the data again with prepare_caseops_data.py."
        )
    return found


class Layout(NamedTuple):
    """How tokens relate to their neighbours. Without offsets, each row of the batch is one causal segment."""

    positions: Tensor  # [B or 1, T] within the segment
    offsets: Tensor | None = None  # int32 bounds of the segments packed into a single row, padded with T
    longest: int = 0  # no segment is longer
    cached: int = 0  # the first tokens of each row are not run: the taps hold their keys and values


class Row(NamedTuple):
    ids: Tensor  # [1, T]
    targets: Tensor  # [1, T], NO_TARGET at padding
    layout: Layout


@dataclass(frozen=True)
class RowShape:
    tokens: int  # most tokens in a row
    longest: int  # documents are cut every so many tokens
    segments: int  # most segments in a row, those of its padding included
    padded: bool  # all rows get one shape, for the compiler
    cut: int = 0  # a shorter cut for now, which changes no shape

    def pack(self, tokens: np.ndarray) -> list[tuple[np.ndarray, ...]]:
        """A micro-batch as rows of (ids, targets, positions, offsets). Rows end between segments, so none is cut."""
        size = len(tokens) - 1
        documents = np.union1d(np.flatnonzero(tokens[:-1] == BOS), [0, size])
        cuts = [np.arange(a, b, self.cut or self.longest) for a, b in itertools.pairwise(documents)]
        bounds = np.concatenate([*cuts, [size]])
        rows: list[tuple[np.ndarray, ...]] = []
        while len(bounds) > 1:
            sizes = bounds[1:] - bounds[0]  # of a row that ends after each segment
            padding_segments = np.ceil((self.tokens - sizes) / self.longest) * self.padded
            fits = (sizes <= self.tokens) & (np.arange(1, len(bounds)) + padding_segments <= self.segments)
            count = int(np.flatnonzero(fits)[-1]) + 1
            rows.append(
                self.row(tokens[bounds[0] : bounds[count] + 1].astype(np.int64), bounds[: count + 1] - bounds[0])
            )
            bounds = bounds[count:]
        return rows

    def row(self, tokens: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, ...]:
        ids, targets, size = tokens[:-1], tokens[1:], len(tokens) - 1
        if self.padded:
            ids = np.pad(ids, (0, self.tokens - size))
            targets = np.pad(targets, (0, self.tokens - size), constant_values=NO_TARGET)
            # Padding needs segments too: flash attention leaves garbage at tokens that are in none.
            offsets = np.append(offsets[:-1], np.arange(size, self.tokens, self.longest))
            offsets = np.pad(offsets, (0, self.segments + 1 - len(offsets)), constant_values=self.tokens)
        positions = np.arange(len(ids)) - np.repeat(offsets[:-1], np.diff(offsets))
        return ids[None], targets[None], positions[None], offsets.astype(np.int32)

    def upload(self, arrays: tuple[np.ndarray, ...], runtime: Runtime) -> Row:
        ids, targets, positions, offsets = map(runtime.upload, arrays)
        return Row(ids, targets, Layout(positions, offsets, self.longest))


def synthetic_tokens(count: int, vocab_size: int, document_length: int) -> np.ndarray:
    tokens = np.random.default_rng(0).integers(min(BOS + 1, vocab_size - 1), vocab_size, count, np.uint16)
    tokens[::document_length] = BOS
    return tokens


def read_wrapping(shards: Sequence[np.ndarray], start: int, count: int) -> np.ndarray:
    """Tokens of the endless stream that the shards make when read in order, over and over."""
    start %= sum(map(len, shards))
    parts, endless = [], itertools.cycle(shards)
    while count:
        shard = next(endless)
        parts.append(shard[start : start + count])
        start, count = max(0, start - len(shard)), count - len(parts[-1])
    return np.concatenate(parts)


def training_batches(
    shards: Sequence[np.ndarray], first_step: int, shape: RowShape, train: TrainSettings, runtime: Runtime
) -> Iterator[list[list[Row]]]:
    """This rank's micro-batches, step by step. A thread reads and packs one step ahead."""
    size = train.train_batch_tokens // train.micro_batches

    def read(step: int) -> list[list[tuple[np.ndarray, ...]]]:
        mine = range(step * train.micro_batches, (step + 1) * train.micro_batches)[runtime.rank :: runtime.world]
        return [shape.pack(read_wrapping(shards, index * size, size + 1)) for index in mine]

    with ThreadPoolExecutor(1) as reader:
        pending = reader.submit(read, first_step)
        for step in itertools.count(first_step + 1):
            ready, pending = pending.result(), reader.submit(read, step)
            yield [[shape.upload(arrays, runtime) for arrays in rows] for rows in ready]


# ======================================================================================================================
# 4. Model
# ======================================================================================================================

LAYER_MATRICES = ("query", "key", "value", "attn_out", "mlp_up", "mlp_down")


class LayerMatrices(NamedTuple):
    """A layer's matrices as they are multiplied: joined, scaled, and cast to the activations' precision."""

    joint: Tensor  # all that reads the attention's input: query, key, value and the head gates
    attn_out: Tensor
    mlp_up: Tensor
    mlp_down: Tensor


class Taps(NamedTuple):
    """What test-time training and calibration attach to one visit's matrices, by the matrix's name."""

    adapters: Mapping[str, tuple[Tensor, Tensor]] = {}  # each row's own A [B, rank, in] and B [B, out, rank]
    adapter_scale: Tensor | float = 1.0
    hessians: Mapping[str, Tensor] = {}  # running sums of x x' over its inputs; at `name:output`, over its gradients
    with_cached: Callable[[Tensor], Tensor] | None = None  # puts earlier tokens before keys and values [2, B, T, G, E]
    frozen: LayerMatrices | None = None  # made once, while the weights do not change


NO_TAPS = Taps()


def tapped(y: Tensor, x: Tensor, name: str, taps: Taps, scale: Tensor | None = None) -> Tensor:
    """Every product y of a matrix passes through here, which is where taps attach. `x` is what they read."""
    if name in taps.hessians:
        add_second_moment(taps.hessians[name], x)
    if (total := taps.hessians.get(f"{name}:output")) is not None:
        y.register_hook(lambda grad: add_second_moment(total, grad if scale is None else grad * scale))
    if name in taps.adapters:
        a, b = taps.adapters[name]
        change = ((x @ a.mT) * taps.adapter_scale) @ b.mT
        y = y + (change if scale is None else change * scale.to(y.dtype))
    return y


def add_second_moment(total: Tensor, x: Tensor) -> None:
    flat = x.detach().flatten(0, -2).float()
    total.addmm_(flat.T, flat)


def norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=2**-23)


def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Turn the first channels of each head of x [B, T, heads, E] by rotary [B, T, 1, cosines then sines]."""
    cos, sin = rotary.chunk(2, -1)
    half = cos.size(-1)
    p, q, rest = x.split([half, half, x.size(-1) - 2 * half], -1)
    return torch.cat([p * cos + q * sin, q * cos - p * sin, rest], -1)


def sdpa_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    """Causal attention, one segment at a time: the CPU's kernel, and the plain twin of the flash kernels."""
    if layout.offsets is None:
        new, size = q.size(1), k.size(1)
        positions = torch.arange(size, device=q.device)  # tril would fix the cache's length in a compiled graph
        mask = positions <= positions[size - new :, None] if new < size else None
        if (
            q.dtype == torch.float32 or new < size
        ):  # with grouped heads a GPU would fall to the kernel that keeps T x T scores
            k, v = (x.repeat_interleave(q.size(2) // x.size(2), 2) for x in (k, v))
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True).transpose(1, 2)
    if q.is_cpu and q.dtype != torch.float32:  # its bfloat16 kernel is built anew for each length
        return sdpa_attention(q.float(), k.float(), v.float(), layout).to(q.dtype)
    sizes = layout.offsets.unique_consecutive().diff().tolist()
    segments = zip(q.split(sizes, 1), k.split(sizes, 1), v.split(sizes, 1), strict=True)
    return torch.cat([sdpa_attention(*segment, Layout(layout.positions)) for segment in segments], 1)


def activation(x: Tensor) -> Tensor:
    return F.leaky_relu(x, 0.5).square()


def plain_mlp(z: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(activation(F.linear(z, up)), down)


def softcap(raw: Tensor, cap: float) -> Tensor:
    return torch.sigmoid(raw.float() * (2 / cap)) * (2 * cap) - cap  # cap * tanh(raw / cap), but quicker


def plain_loss(raw: Tensor, targets: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """Cross-entropy [T] of the logits raw [T, V] once they are capped, and its gradient by `raw`. Padding gets 0."""
    logits, real = softcap(raw, cap), targets[:, None] != NO_TARGET
    peak, is_target = softcap(raw.amax(1, True), cap), torch.arange(raw.size(1), device=raw.device) == targets[:, None]
    odds = (logits - peak).exp()
    total = odds.sum(1, True)
    losses = total.log() + peak - softcap(raw.gather(1, targets[:, None] * real), cap)
    grad = (odds * (real / total) - is_target.float()) * (1 - (logits * (1 / cap)).square())
    return (losses * real)[:, 0], grad.to(raw.dtype)


class Kernels(NamedTuple):
    """The parts of the model that have a faster form on a GPU. The defaults are their plain twins."""

    attention: Callable[[Tensor, Tensor, Tensor, Layout], Tensor] = sdpa_attention  # [B, T, H or G, E] in and out
    mlp: Callable[[Tensor, Tensor, Tensor], Tensor] = plain_mlp
    loss: Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]] = plain_loss


class HeadLoss(torch.autograd.Function):
    """The summed loss of state [T, D]. Its gradients are taken at once, so no [T, V] tensor outlives the call."""

    @staticmethod
    def forward(ctx: Any, state: Tensor, weight: Tensor, targets: Tensor, cap: float, kernel: Any) -> Tensor:
        losses, grad = kernel(state @ weight.T, targets, cap)
        ctx.save_for_backward(grad @ weight, grad.T @ state)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return *(grad * upstream for grad in ctx.saved_tensors), None, None, None


class Shared(NamedTuple):
    """What every visit reads."""

    x0: Tensor  # [B, T, D], the embedded tokens
    rotary: Tensor
    layout: Layout
    values: Tensor | None  # [B, T, G * E], the value embeddings


class SecondLane(NamedTuple):
    """In the last layers the MLP reads a stream of its own, and both streams take both results."""

    x: Tensor  # [B, T, D]
    carry: Tensor  # [lane]
    write: Tensor  # [attention or MLP, lane]


def filled(value: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, float(value)))


class Layer(nn.Module):
    depth_scale: Tensor

    def __init__(self, shape: ModelSettings, index: int, kernels: Kernels) -> None:
        super().__init__()
        dim = shape.model_dim
        self.shape, self.kernels = shape, kernels
        self.xsa = index >= shape.num_layers - shape.xsa_last_n
        self.query, self.attn_out = filled(0, dim, dim), filled(0, dim, dim)
        self.key, self.value = filled(0, shape.kv_dim, dim), filled(0, shape.kv_dim, dim)
        self.mlp_up, self.mlp_down = filled(0, shape.mlp_dim, dim), filled(0, dim, shape.mlp_dim)
        self.attn_scale, self.mlp_scale = filled(1, dim), filled(1, dim)
        self.input_mix = nn.Parameter(torch.stack([torch.ones(dim), torch.zeros(dim)]))
        self.query_gain = filled(shape.qk_gain_init, shape.num_heads)
        if shape.sparse_attn_gate_enabled:
            self.head_gate = filled(0, shape.num_heads, shape.gate_window)
        if shape.gated_attention:
            self.dense_gate, self.dense_gate_bias = filled(0, shape.num_heads, dim), filled(4, shape.num_heads)
        self.value_scale = filled(1, 1) if index in shape.value_layers else None
        # A tensor, not a number, so that layers can share one compiled graph.
        self.register_buffer("depth_scale", torch.tensor((index + 1) ** -0.5 if shape.ln_scale else 1.0), False)

    def matrices(self, dtype: torch.dtype) -> LayerMatrices:
        shape = self.shape
        joint: list[Tensor] = [self.query, self.key, self.value]
        if shape.sparse_attn_gate_enabled:
            unread = shape.model_dim - shape.gate_window
            joint.append(F.pad(shape.sparse_attn_gate_scale * self.head_gate, (0, unread)))
        if shape.gated_attention:
            joint.append(self.dense_gate)
        # An output scale goes on its matrix, which is far smaller than the output.
        return LayerMatrices(
            joint=torch.cat(joint).to(dtype),
            attn_out=(self.attn_scale[:, None] * self.attn_out).to(dtype),
            mlp_up=self.mlp_up.to(dtype),
            mlp_down=(self.mlp_scale[:, None] * self.mlp_down).to(dtype),
        )

    def forward(self, x: Tensor, lane: SecondLane | None, shared: Shared, taps: Taps) -> tuple[Tensor, Tensor | None]:
        matrices = self.matrices(x.dtype) if taps.frozen is None else taps.frozen
        mix = self.input_mix.to(x.dtype)
        u = mix[0] * x + mix[1] * shared.x0
        attended = self.attend(norm(u) * self.depth_scale, matrices, shared, taps)
        if lane is None:
            y = u + attended
            return y + self.mlp(y, matrices, taps), None
        fed = self.mlp(lane.x, matrices, taps)
        return (
            lane.carry[0] * x + lane.write[0, 0] * attended + lane.write[1, 0] * fed,
            lane.carry[1] * lane.x + lane.write[0, 1] * attended + lane.write[1, 1] * fed,
        )

    def attend(self, a: Tensor, matrices: LayerMatrices, shared: Shared, taps: Taps) -> Tensor:
        shape = self.shape
        gate_sizes = [shape.num_heads] * (shape.sparse_attn_gate_enabled + shape.gated_attention)
        q, k, v, *gates = F.linear(a, matrices.joint).split(
            [shape.model_dim, shape.kv_dim, shape.kv_dim, *gate_sizes], -1
        )
        q = tapped(q, a, "query", taps)
        k = tapped(k, a, "key", taps)
        v = tapped(v, a, "value", taps)
        if shape.gated_attention:
            gates = [*gates[:-1], gates[-1] + self.dense_gate_bias.to(a.dtype)]
        if self.value_scale is not None and shared.values is not None:
            v = v + self.value_scale.to(a.dtype) * shared.values
        q, k, v = (x.unflatten(-1, (-1, shape.head_dim)) for x in (q, k, v))
        keys, values = taps.with_cached(torch.stack([norm(k), v])) if taps.with_cached else (norm(k), v)
        q = rotate(norm(q), shared.rotary[:, -q.size(1) :]) * self.query_gain.to(a.dtype)[:, None]
        heads = self.kernels.attention(q, rotate(keys, shared.rotary), values, shared.layout)
        if self.xsa:  # the stream already holds a token's own value, so heads bring only what is new
            grouped = heads.unflatten(2, (shape.num_kv_heads, -1))  # [B, T, G, H / G, E]
            own = F.normalize(v, dim=-1).unsqueeze(3)
            heads = (grouped - (grouped * own).sum(-1, keepdim=True) * own).flatten(2, 3)
        for gate in gates:
            heads = heads * torch.sigmoid(gate)[..., None]
        y = F.linear(heads.flatten(2), matrices.attn_out)
        return tapped(y, a if taps.adapters else heads.flatten(2), "attn_out", taps, self.attn_scale)

    def mlp(self, x: Tensor, matrices: LayerMatrices, taps: Taps) -> Tensor:
        z = norm(x) * self.depth_scale
        up, down = matrices.mlp_up, matrices.mlp_down
        if not taps.hessians:
            return tapped(self.kernels.mlp(z, up, down), z, "mlp_down", taps, self.mlp_scale)
        hidden = activation(tapped(F.linear(z, up), z, "mlp_up", taps))  # calibration looks inside
        return tapped(F.linear(hidden, down), hidden, "mlp_down", taps, self.mlp_scale)


class GPT(nn.Module):
    """Float32 weights, cast to `dtype` as they are used."""

    rotary: Tensor

    def __init__(self, shape: ModelSettings, dtype: torch.dtype, kernels: Kernels) -> None:
        super().__init__()
        self.shape, self.dtype, self.kernels = shape, dtype, kernels
        self.embedding = filled(0, shape.vocab_size, shape.model_dim)
        self.layers = nn.ModuleList(Layer(shape, index, kernels) for index in range(shape.num_layers))
        skips = len(shape.visits(looped=True)) // 2
        self.skip_scale, self.skip_gate = filled(1, skips, shape.model_dim), filled(0, skips, shape.model_dim)
        if shape.smear_gate_enabled:
            self.smear_gate, self.smear_strength = filled(0, shape.gate_window), filled(0, 1)
        if shape.parallel_start_layer:
            self.lane_carry, self.lane_write = filled(1.1, shape.num_layers, 2), filled(1, shape.num_layers, 2, 2)
        if shape.value_layers:
            self.value_table, self.value_strength = filled(0, shape.vocab_size, shape.ve_dim), filled(0.1, 1)
            self.value_projection = filled(0, shape.kv_dim, shape.ve_dim)
        frequencies = shape.rope_base ** (-torch.arange(0, shape.rope_dims, 2).double() / shape.rope_dims)
        angles = torch.outer(torch.arange(MAX_CONTEXT).double(), frequencies)
        self.register_buffer("rotary", torch.cat([angles.cos(), angles.sin()], -1).to(dtype), False)

    def randomize(self, seed: int) -> GPT:
        generator = torch.Generator().manual_seed(seed)
        nn.init.normal_(self.embedding, std=0.005, generator=generator)
        for layer, name in itertools.product(self.layers, ("query", "key", "value", "mlp_up")):
            nn.init.orthogonal_(getattr(layer, name), generator=generator)
        if self.shape.value_layers:
            nn.init.normal_(self.value_table, std=0.01, generator=generator)
            nn.init.orthogonal_(self.value_projection, generator=generator)
        return self

    def forward(
        self,
        ids: Tensor,
        layout: Layout,
        visits: Sequence[int],
        taps: Sequence[Taps] = (),
        run_layer: Callable[..., tuple[Tensor, Tensor | None]] = Layer.forward,
    ) -> Tensor:
        """The final normed state [B, T, D]. `taps` has an entry for each visit; `run_layer` may be compiled."""
        x, ids = self.embed(ids)[:, layout.cached :], ids[:, layout.cached :]
        shared = Shared(x, self.rotary[layout.positions].unsqueeze(2), layout, self.embed_values(ids))
        pushes = len(visits) // 2
        skips: list[Tensor] = []
        second: Tensor | None = None
        for visit, index in enumerate(visits):
            if second is None and 0 < self.shape.parallel_start_layer <= index:
                second = x
            if visit >= pushes and skips:
                gate, scale = torch.sigmoid(self.skip_gate[visit - pushes]), self.skip_scale[visit - pushes]
                x = gate.to(x.dtype) * x + ((1 - gate) * scale).to(x.dtype) * skips.pop()
            lane = None if second is None else SecondLane(second, self.lane_carry[index], self.lane_write[index])
            x, second = run_layer(self.layers[index], x, lane, shared, taps[visit] if taps else NO_TAPS)
            if visit < pushes:
                skips.append(x)
        return norm(x if second is None else (x + second) / 2)

    def embed(self, ids: Tensor) -> Tensor:
        e = F.embedding(ids, self.embedding).to(self.dtype)
        if self.shape.smear_gate_enabled:
            gate = torch.sigmoid((e[..., : self.shape.gate_window] * self.smear_gate).sum(-1))
            share = self.smear_strength * gate * (ids != BOS)  # nothing crosses from one document into the next
            e = e + share.to(e.dtype)[..., None] * F.pad(e[:, :-1], (0, 0, 1, 0))
        return norm(e)

    def embed_values(self, ids: Tensor) -> Tensor | None:
        if not self.shape.value_layers:
            return None
        projection = (self.value_strength * self.value_projection).to(self.dtype)
        return F.linear(F.embedding(ids, self.value_table).to(self.dtype), projection)

    def logits(self, state: Tensor, taps: Taps = NO_TAPS) -> Tensor:
        raw = tapped(F.linear(state, self.embedding.to(state.dtype)), state, "embedding", taps)
        return softcap(raw, self.shape.logit_softcap)

    def summed_loss(self, state: Tensor, targets: Tensor) -> Tensor:
        weight, cap = self.embedding.to(state.dtype), self.shape.logit_softcap
        return HeadLoss.apply(state.flatten(0, 1), weight, targets.flatten(), cap, self.kernels.loss)


def is_layer_matrix(name: str) -> bool:
    return name.rpartition(".")[2] in LAYER_MATRICES


def is_matrix(name: str) -> bool:
    return name == "embedding" or is_layer_matrix(name)


def activation_bytes(shape: ModelSettings, dtype: torch.dtype, compiled: bool) -> float:
    """An upper estimate of the memory that one token takes in a forward and backward pass."""
    per_visit = (14 * shape.model_dim + 3 * shape.mlp_dim) * dtype.itemsize
    return (len(shape.visits(looped=True)) * per_visit + 12 * shape.vocab_size) * (1 if compiled else 1.75)


# ======================================================================================================================
# 5. Optimizer
# ======================================================================================================================

NEWTON_SCHULZ = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of a stack of matrices close to 1."""
    tall = matrices.size(-2) > matrices.size(-1)
    x = matrices.mT if tall else matrices
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for a, b, c in NEWTON_SCHULZ:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Scheduled(NamedTuple):
    """What changes from step to step, as 0-d tensors so that nothing recompiles."""

    lr_scale: Tensor
    momentum: Tensor
    step: Tensor
    ema_share: Tensor


class Rule(NamedTuple):
    muon: bool  # or else AdamW
    lr: float
    decay: float
    betas: tuple[float, float]  # AdamW's
    dtype: torch.dtype  # of Muon's orthogonalisation


def update_shard(
    weights: Tensor, average: Tensor, grad: Tensor, moments: Sequence[Tensor], now: Scheduled, rule: Rule
) -> None:
    if rule.muon:
        moments[0].mul_(now.momentum).add_(grad)
        ahead = F.normalize(grad + now.momentum * moments[0], dim=-1, eps=1e-7)
        direction = orthogonalize(ahead.to(rule.dtype)).float() * max(1, grad.size(-2) / grad.size(-1)) ** 0.5
    else:
        beta1, beta2 = rule.betas
        mean = moments[0].lerp_(grad, 1 - beta1) / (1 - beta1**now.step)
        square = moments[1].lerp_(grad.square(), 1 - beta2) / (1 - beta2**now.step)
        direction = mean / (square.sqrt() + 1e-8)
    lr = rule.lr * now.lr_scale
    weights.mul_(1 - lr * rule.decay).sub_(lr * direction)
    average.lerp_(weights, now.ema_share)


class Bank:
    """Parameters of one rule, moved into one tensor that is dealt out to the ranks along its first axis."""

    def __init__(self, parameters: Sequence[nn.Parameter], rule: Rule, runtime: Runtime) -> None:
        self.rule = rule
        unit = parameters[0].shape if rule.muon else torch.Size([8])  # Muon needs whole matrices; 8 keeps alignment
        units = [math.ceil(parameter.numel() / unit.numel()) for parameter in parameters]
        share = math.ceil(sum(units) / runtime.world)
        self.size = sum(units) * unit.numel()  # without the padding that evens out the ranks
        self.weights = torch.zeros(share * runtime.world, *unit, device=runtime.device)
        self.grads = torch.zeros_like(self.weights)
        self.grad_of: dict[nn.Parameter, Tensor] = {}
        for parameter, start in zip(parameters, itertools.accumulate(units, initial=0), strict=False):
            weight, grad = (whole[start:].flatten()[: parameter.numel()] for whole in (self.weights, self.grads))
            parameter.data = weight.view_as(parameter).copy_(parameter.data)
            self.grad_of[parameter] = grad.view_as(parameter)
        self.shard = self.weights.chunk(runtime.world)[runtime.rank].clone()
        self.shard_average, self.shard_grad = self.shard.clone(), torch.zeros_like(self.shard)
        self.moments = [torch.zeros_like(self.shard) for _ in range(1 if rule.muon else 2)]


class Optimizer:
    """Muon for the layers' matrices and AdamW for the rest. Each rank updates and averages only its share."""

    def __init__(self, model: GPT, train: TrainSettings, runtime: Runtime, compiled: bool) -> None:
        self.train, self.runtime, self.count, self.swa_samples = train, runtime, 0, 0
        groups: dict[tuple[bool, float, float, tuple[int, ...]], list[nn.Parameter]] = {}
        for name, parameter in model.named_parameters():
            if is_layer_matrix(name):
                key = (True, train.matrix_lr, train.muon_wd, tuple(parameter.shape))
            elif name in ("embedding", "value_table"):
                key = (False, train.tied_embed_lr, train.embed_wd, ())
            else:
                key = (False, train.scalar_lr, train.adam_wd, ())
            groups.setdefault(key, []).append(parameter)
        self.banks = [
            Bank(parameters, Rule(muon, lr, decay, (train.beta1, train.beta2), runtime.train_dtype), runtime)
            for (muon, lr, decay, _), parameters in groups.items()
        ]
        self.banks.sort(key=lambda bank: bank.size)  # small ones arrive first, while the large ones travel
        self.now = Scheduled(*(torch.zeros((), device=runtime.device) for _ in Scheduled._fields))
        self.update = torch.compile(update_shard, dynamic=False, fullgraph=True) if compiled else update_shard

    def take_micro_batch(self) -> Tensor:
        """Clip the parameters' gradients and move them into the step's average. Return their norm before clipping."""
        totals, grads = [], []
        for bank in self.banks:
            for parameter, total in bank.grad_of.items():
                if parameter.grad is not None:
                    totals.append(total)
                    grads.append(parameter.grad)
                    parameter.grad = None
        length = torch.stack(torch._foreach_norm(grads)).norm()
        clip = ((self.train.grad_clip_norm or math.inf) / (length + 1e-6)).clamp(max=1)
        torch._foreach_mul_(grads, clip / self.train.micro_batches)
        torch._foreach_add_(totals, grads)
        return length

    def share_in_average(self, lr_scale: float) -> float:
        """How much of the exported average this step's weights become."""
        if not self.train.swa_enabled:
            # The EMA looks back over at most a ninth of the steps so far, or a short run would export its start.
            return max(1 - self.train.ema_decay, 9 / (self.count + 8))
        if lr_scale < 0.2 and self.count % self.train.swa_every == 0:
            self.swa_samples += 1
            return 1 / self.swa_samples
        return float(not self.swa_samples)

    def step(self, lr_scale: float, momentum: float) -> None:
        self.count += 1
        now = lr_scale, momentum, self.count, self.share_in_average(lr_scale)
        for tensor, value in zip(self.now, now, strict=True):
            tensor.fill_(value)
        start = self.runtime.start_collective
        arrivals = [start("reduce_scatter", bank.shard_grad, bank.grads) for bank in self.banks]
        departures = []
        for bank, wait in zip(self.banks, arrivals, strict=True):
            wait()
            self.update(bank.shard, bank.shard_average, bank.shard_grad, bank.moments, self.now, bank.rule)
            departures.append(start("all_gather", bank.weights, bank.shard))
            bank.grads.zero_()
        for wait in departures:
            wait()

    def forget(self) -> None:
        """Undo steps that were taken at rate 0."""
        self.count = self.swa_samples = 0
        for bank in self.banks:
            torch._foreach_zero_(bank.moments)

    def state(self) -> Tensor:
        """Weights, average and moments as one vector, which is the same for any number of ranks."""
        parts = []
        for bank in self.banks:
            for shard in (bank.shard, bank.shard_average, *bank.moments):
                self.runtime.start_collective("all_gather", whole := torch.empty_like(bank.weights), shard)()
                parts.append(whole.flatten()[: bank.size])
        return torch.cat(parts)

    def restore(self, state: Tensor) -> None:
        for bank in self.banks:
            for shard in (bank.shard, bank.shard_average, *bank.moments):
                whole, state = F.pad(state[: bank.size], (0, bank.weights.numel() - bank.size)), state[bank.size :]
                shard.copy_(whole.view(-1, *shard.shape)[self.runtime.rank])
            self.runtime.start_collective("all_gather", bank.weights, bank.shard)()

    def adopt_average(self) -> None:
        for bank in self.banks:
            self.runtime.start_collective("all_gather", bank.weights, bank.shard_average)()


# ======================================================================================================================
# 6. Training
# ======================================================================================================================

CPU_COMPILE_REPAID_SECONDS = 300
PROGRESS_MAGIC, PROGRESS_HEAD = b"GOLFPRG1", struct.Struct("<8sdQQ")  # then seconds, steps and SWA samples
Validate = Callable[[GPT, bool], "Score"]


def step_flops(settings: Settings, looped: bool) -> int:
    """Of the products with weights, forward and backward."""
    shape = settings.model
    rows = shape.vocab_size + 2 * (shape.model_dim + shape.kv_dim + shape.mlp_dim) * len(shape.visits(looped))
    return 6 * rows * shape.model_dim * settings.train.train_batch_tokens


def cpu_step_seconds(settings: Settings) -> float:
    """A rough guess, at 100 GFLOP/s."""
    return step_flops(settings, looped=False) / 1e11


def lr_multiplier(progress: float, train: TrainSettings) -> float:
    return min(1.0, max(train.min_lr, (1 - progress) / train.warmdown_frac)) if train.warmdown_frac else 1.0


def muon_momentum(step: int, train: TrainSettings) -> float:
    risen = min(1.0, step / train.muon_momentum_warmup_steps) if train.muon_momentum_warmup_steps else 1.0
    return train.muon_momentum_warmup_start + risen * (train.muon_momentum - train.muon_momentum_warmup_start)


def plan_rows(settings: Settings, runtime: Runtime, compiled: bool) -> RowShape:
    """One row for a micro-batch if that fits in memory, or else as few equal rows as do."""
    shortest, longest = min(settings.train.cuts)[0], max(settings.train.cuts)[0]
    tokens = settings.train.train_batch_tokens // settings.train.micro_batches
    fitting = runtime.memory / activation_bytes(settings.model, runtime.train_dtype, compiled)
    if tokens > fitting:
        rows = math.ceil(tokens / max(fitting - longest, longest))
        tokens = min(tokens, math.ceil(tokens / rows) + longest)  # a row may end up to one segment early
    # An empty segment still costs a flash kernel time, and one too many opens another row. At full size this is 176,
    # where a row of FineWeb has 119 +- 13.
    segments = tokens // shortest + tokens // 1024 + 32 if runtime.flash else tokens + 1
    return RowShape(tokens, longest, segments, padded=compiled)


class Trainer:
    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        self.settings, self.runtime = settings, runtime
        self.progress_path = Path(settings.run.artifact_dir, "progress.bin")
        shape, train = settings.model, settings.train
        seconds = min(train.iterations * cpu_step_seconds(settings), train.max_wallclock_seconds or math.inf)
        self.compiled = runtime.compiles(repays_on_cpu=seconds >= CPU_COMPILE_REPAID_SECONDS)
        self.rows = plan_rows(settings, runtime, self.compiled)
        kernels = runtime.kernels
        if self.compiled and not runtime.on_gpu and self.rows.longest <= 512:
            kernels = kernels._replace(attention=banded_attention)
        elif (
            self.compiled and not runtime.flash
        ):  # SDPA loops over documents on the host, so it stays outside the graph
            kernels = kernels._replace(attention=torch.compiler.disable(sdpa_attention))
        self.model = GPT(shape, runtime.train_dtype, kernels).randomize(settings.run.seed).to(runtime.device)
        self.optimizer = Optimizer(self.model, train, runtime, self.compiled and runtime.on_gpu)
        self.row_loss, self.peak_flops = self.compile_row_loss(), sum(gather(runtime.peak_flops()))

    def compile_row_loss(self) -> Callable[[Row, tuple[int, ...]], Tensor]:
        """One graph for each visit order with a flash kernel. Otherwise one for each kind of layer, which is quick."""
        model, run_layer, summed_loss = self.model, Layer.forward, self.model.summed_loss

        def row_loss(row: Row, visits: tuple[int, ...]) -> Tensor:
            return summed_loss(model(row.ids, row.layout, visits, run_layer=run_layer), row.targets)

        if self.compiled and self.runtime.flash:
            return torch.compile(row_loss, dynamic=False, fullgraph=True)
        if self.compiled:
            run_layer, summed_loss = torch.compile(run_layer, dynamic=False), torch.compile(summed_loss, dynamic=False)
        return row_loss

    def batches(self, shards: Sequence[np.ndarray], first_step: int = 0, cut: int = 0) -> Iterator[list[list[Row]]]:
        rows = dataclasses.replace(self.rows, cut=cut)
        return training_batches(shards, first_step, rows, self.settings.train, self.runtime)

    def accumulate(self, micro_batches: Sequence[Sequence[Row]], visits: tuple[int, ...]) -> Tensor:
        """Give the optimizer this rank's gradients, and return this rank's part of the step's mean loss."""
        train = self.settings.train
        total = torch.zeros((), device=self.runtime.device)
        for rows in micro_batches:
            for row in rows:
                loss = self.row_loss(row, visits) / (train.train_batch_tokens // train.micro_batches)
                loss.backward()
                total += loss.detach()
            self.optimizer.take_micro_batch()
        return total / train.micro_batches

    def warm_up(self) -> tuple[float, float]:
        """Compile on synthetic tokens, leaving no state. Return the seconds of a step and of a calibration batch."""
        shape, train = self.settings.model, self.settings.train
        if not (self.compiled or train.max_wallclock_seconds):
            return 0.0, 0.0
        shards = [synthetic_tokens(1 << 16, shape.vocab_size, document_length=train.train_seq_len)]
        batches = self.batches(shards)
        steps = max(2, train.warmup_steps // 2) if self.compiled else 1
        for looped in [False] * steps + [True] * steps:
            clock = Clock(self.runtime).start()
            self.accumulate(next(batches), shape.visits(looped))
            self.optimizer.step(lr_scale=0.0, momentum=0.0)
            step_seconds = clock.stop()
        self.optimizer.forget()
        for _ in range(2):  # the first round pays for allocations
            clock = Clock(self.runtime).start()
            self.calibrate(shards, 0, shape.visits(looped=True), out_of_time=lambda: True)
        return step_seconds, clock.stop()

    def take_step(
        self, batch: Sequence[Sequence[Row]], looped: bool, progress: float, clock: Clock, signals: Sequence[int] = ()
    ) -> tuple[float, float, bool]:
        """The mean loss, the slowest clock and whether a signal came: the same on every rank, so all act alike."""
        train = self.settings.train
        own_loss = self.accumulate(batch, self.settings.model.visits(looped))
        vote = self.runtime.start_vote(own_loss, clock.read(), bool(signals))
        self.optimizer.step(lr_multiplier(progress, train), muon_momentum(self.optimizer.count, train))
        return vote()

    def take_steps(
        self, shards: Sequence[np.ndarray], clock: Clock, seconds: float, validate: Validate, signals: Sequence[int]
    ) -> bool:
        """Train until the seconds or the steps run out. Return whether the last step was looped."""
        run, shape, train, log = self.settings.run, self.settings.model, self.settings.train, self.runtime.log
        step, elapsed, saved, looped, done, context = self.optimizer.count, clock.spent, clock.spent, False, False, 0
        while not done:
            progress = max(step / train.iterations, elapsed / seconds)
            cut = train.cut_at(progress)
            if cut != context:
                context, batches = cut, self.batches(shards, step, cut)
                log(f"context:{context} step:{step}")
            if not looped and shape.num_loops and progress >= train.enable_looping_at:
                looped = True
                log(f"layer_loop:enabled step:{step} frac:{progress:.3f}")
            loss, now, stop = self.take_step(next(batches), looped, progress, clock, signals)
            step, elapsed, took = step + 1, now, now - elapsed
            if not math.isfinite(loss):
                raise RunError(f"The training loss is {loss} at step {step}. Lower the learning rates.")
            done = step == train.iterations or elapsed + 2 * took > seconds  # this step may still run, then the next
            if run.train_log_every and (step % run.train_log_every == 0 or step == 1 or done):
                self.log_step(loss, elapsed, step_flops(self.settings, looped) / took)
            if run.val_loss_every and step % run.val_loss_every == 0:
                with clock.paused():
                    log(f"step:{step}/{train.iterations} {validate(self.model, looped)}")
            if not done and (stop or 0 < run.save_every_seconds <= elapsed - saved):
                with clock.paused():
                    self.save_progress(saved := clock.spent)
                if stop:
                    raise Interrupted(f"Stopped by a signal after step {step}, which is saved.")
        if step < train.iterations:
            log(f"stopping_early: wallclock_cap train_time:{1000 * elapsed:.0f}ms step:{step}/{train.iterations}")
        return looped

    def log_step(self, loss: float, elapsed: float, flops: float) -> None:
        step, train = self.optimizer.count, self.settings.train
        self.runtime.log(
            f"step:{step}/{train.iterations} train_loss:{loss:.6f} train_time:{1000 * elapsed:.0f}ms "
            f"step_avg:{1000 * elapsed / step:.2f}ms tok/s:{step * train.train_batch_tokens / elapsed:.0f} "
            f"peak_share:{flops / self.peak_flops:.2f}"
        )

    def save_progress(self, seconds: float) -> None:
        optimizer, state = self.optimizer, self.optimizer.state()

        def write() -> None:
            numbers = PROGRESS_HEAD.pack(PROGRESS_MAGIC, seconds, optimizer.count, optimizer.swa_samples)
            body = numbers + state.cpu().numpy().tobytes()
            write_whole(self.progress_path, body + hashlib.sha256(body).digest())

        on_rank_zero(write)
        self.runtime.log(f"saved_progress step:{optimizer.count}")

    def load_progress(self) -> float:
        """Go on from where an earlier start of this run saved, if one did. Return the seconds that it had spent."""
        path, optimizer, size = self.progress_path, self.optimizer, 4 * len(self.optimizer.state())

        def read() -> bytes:
            if not path.exists():
                return b""
            content = path.read_bytes() if path.stat().st_size == PROGRESS_HEAD.size + size + 32 else b""
            if not content.startswith(PROGRESS_MAGIC) or hashlib.sha256(content[:-32]).digest() != content[-32:]:
                raise UserError(f"{path} is damaged, or is another release's. Delete it to train from the start.")
            return content[:-32]

        if not (body := on_rank_zero(read)):
            return 0.0
        _, seconds, optimizer.count, optimizer.swa_samples = PROGRESS_HEAD.unpack_from(body)
        optimizer.restore(self.runtime.upload(np.frombuffer(body, "<f4", offset=PROGRESS_HEAD.size).copy()))
        self.runtime.log(f"resumed step:{optimizer.count} train_time:{1000 * seconds:.0f}ms")
        return seconds

    def calibrate(
        self, shards: Sequence[np.ndarray], first_step: int, visits: tuple[int, ...], out_of_time: Callable[[], bool]
    ) -> tuple[dict[str, Tensor], int]:
        """The Hessians, pooled over visits and ranks, and the number of batches read: at least one."""
        shape, train, runtime = self.settings.model, self.settings.train, self.runtime
        backward = self.settings.export.quantizer == "trellis"
        sizes = hessian_shapes({name: weight.shape for name, weight in self.model.named_parameters()}, backward)
        hessians = {name: torch.zeros(size, device=runtime.device) for name, size in sizes.items()}
        taps = [
            Taps(
                hessians={name.split(".")[2]: h for name, h in hessians.items() if name.startswith(f"layers.{index}.")}
            )
            for index in visits
        ]
        rows = dataclasses.replace(self.rows, padded=False)
        if backward:  # uncompiled, and beside the memory that training has set aside
            fitting = int(runtime.memory / 4 / activation_bytes(shape, runtime.train_dtype, compiled=False))
            rows = dataclasses.replace(rows, tokens=max(fitting, rows.longest))
        batches, done = training_batches(shards, first_step, rows, train, runtime), 0
        with runtime.tensor_core_float32(), torch.set_grad_enabled(backward):
            while done == 0 or (done < train.gptq_calibration_batches and not out_of_time()):
                for row in itertools.chain.from_iterable(next(batches)):
                    state = self.model(row.ids, row.layout, visits, taps)
                    add_second_moment(hessians["embedding"], state)
                    if backward:
                        self.backpropagate_samples(state, hessians)
                done += 1
        tokens = done * train.train_batch_tokens
        return {name: runtime.sum_(total).div_(tokens) for name, total in hessians.items()}, done

    def checkpoint(self, dataset: Dataset, looped: bool, hessians: Mapping[str, Tensor], seconds: float) -> Checkpoint:
        return Checkpoint(
            card=Card(self.settings.stored(), dataset.tokenizer_sha256, self.optimizer.count, looped),
            weights={name: weight.to("cpu", copy=True) for name, weight in self.model.state_dict().items()},
            hessians={name: hessian.cpu() for name, hessian in hessians.items()},
            train_seconds=seconds,
        )

    def backpropagate_samples(self, state: Tensor, hessians: Mapping[str, Tensor]) -> None:
        """With targets drawn from the model itself, the gradients' second moments are the KL divergence's curvature."""
        logits = self.model.logits(state)[0]
        p = logits.detach().softmax(-1)
        hessians["embedding:output"].add_((p - p.square()).sum(0))  # in expectation, so that rare tokens count too
        draws = self.runtime.upload(np.random.default_rng(0).random((len(p), 1), np.float32))
        targets = torch.searchsorted(p.cumsum(1), draws).clamp(max=p.size(1) - 1)
        (slope,) = torch.autograd.grad(logits, state, p.scatter_add_(1, targets, -torch.ones_like(draws)))
        add_second_moment(hessians["embedding:lookup"], torch.autograd.grad(state, self.model.embedding, slope)[0])


def hessian_name(matrix: str) -> str:
    """Query, key and value read the same input, so they share one Hessian."""
    return re.sub(r"\.(key|value)$", ".query", matrix)


def hessian_shapes(weights: Mapping[str, Sequence[int]], backward: bool) -> dict[str, tuple[int, ...]]:
    """What calibration measures: each matrix's input side and, with a backward pass, its output side."""
    matrices = {name: shape for name, shape in weights.items() if is_matrix(name)}
    shapes: dict[str, tuple[int, ...]] = {hessian_name(name): (n, n) for name, (_, n) in matrices.items()}
    if backward:
        shapes |= {f"{name}:output": (m, m) for name, (m, _) in matrices.items()}
        shapes |= {"embedding:output": (matrices["embedding"][0],), "embedding:lookup": shapes["embedding"]}
    return shapes


def ready_trainer(settings: Settings, runtime: Runtime) -> tuple[Trainer, float, float]:
    """A warmed-up trainer, the seconds to keep for calibration, and those that its last batch must leave."""
    train, budget = settings.train, settings.train.max_wallclock_seconds or math.inf
    too_short = DoesNotFit(
        f"MAX_WALLCLOCK_SECONDS={budget:g} is too short for one step and calibration on this machine. "
        "Raise it, or train a smaller model: PRESET=demo suits a CPU."
    )
    if not runtime.on_gpu and cpu_step_seconds(settings) > budget * runtime.world:
        raise too_short  # finding that out by warming up would take hours
    trainer = Trainer(settings, runtime)
    runtime.log(f"model_params:{sum(parameter.numel() for parameter in trainer.model.parameters())}")
    runtime.log(f"train_dtype:{runtime.train_dtype} compiled:{trainer.compiled} row_tokens:{trainer.rows.tokens}")
    if runtime.world > train.micro_batches:
        runtime.log(f"idle_ranks:{runtime.world - train.micro_batches} (raise MICRO_BATCHES to give them batches)")
    warmup = Clock(runtime).start()
    step_seconds, batch_seconds = trainer.warm_up()

    # Calibration gets at most a quarter of a short budget.
    margin = 2 * batch_seconds + step_seconds + 0.05  # for the last batch and the pooling, on a noisy machine
    needed = min(1.2 * train.gptq_calibration_batches * batch_seconds, budget / 4) + margin
    reserve = max(train.gptq_reserve_seconds, needed)
    if reserve + step_seconds >= budget:
        raise too_short
    runtime.log(f"warmup_time:{warmup.stop():.1f}s gptq_reserve:{reserve:.2f}s")
    return trainer, reserve, margin


def train_model(
    settings: Settings, dataset: Dataset, runtime: Runtime, validate: Validate, save: Callable[[Checkpoint], None]
) -> Checkpoint:
    """Everything that reads training tokens, on one clock. Rank 0 calls `save` before a signal can stop the run."""
    trainer, reserve, margin = ready_trainer(settings, runtime)
    budget, clock = settings.train.max_wallclock_seconds or math.inf, Clock(runtime)
    clock.spent = trainer.load_progress()

    def out_of_time() -> bool:
        runtime.synchronize()
        return max(gather(clock.read())) + margin > budget

    shards, graphs = dataset.shards("train"), graphs_compiled()
    with deferred_signals() as signals:
        looped = trainer.take_steps(shards, clock.start(), budget - reserve, validate, signals)
        steps = trainer.optimizer.count
        trainer.optimizer.adopt_average()
        hessians, batches = trainer.calibrate(shards, steps, settings.model.visits(looped), out_of_time)
        spent = clock.stop()
        checkpoint = trainer.checkpoint(dataset, looped, hessians, spent)
        if not all(tensor.isfinite().all() for tensor in (*checkpoint.weights.values(), *checkpoint.hessians.values())):
            raise RunError("The last step left weights or activations that are not finite. Lower the learning rates.")
        try:  # the line belongs in the log that is saved, but a log that fails must not cost the checkpoint
            runtime.log(
                f"train_seconds:{spent:.2f} steps:{steps} calibration_batches:{batches} {runtime.costs(graphs)}"
            )
        finally:
            on_rank_zero(lambda: save(checkpoint))
    if any(gather(signals)):
        raise Interrupted("Stopped by a signal after training, whose checkpoint is saved.")
    return checkpoint


# ======================================================================================================================
# 7. Quantisation
# ======================================================================================================================

Arrays = dict[str, np.ndarray]  # integer codes and float16 values, by name
GPTQ_DAMPING = 0.01

# Ungerboeck's 256-state code. A step appends a bit to the state, and those nine bits pick a subset of the integers,
# by their remainder mod 4. The state alone decides between even and odd, so a code costs no more than on a grid of 2.
STATES = 256
SUBSET = np.array([(r & 0o362).bit_count() % 2 + (r & 0o515).bit_count() % 2 * 2 for r in range(2 * STATES)], np.int32)
TRELLIS_ERROR = 0.25  # mean squared, in steps
QUARTER_OCTAVES = np.array([1, 1.1892071, 1.4142135, 1.6817929], np.float32)  # a level of n stands for 2^(n / 4)
LEVELS = ("row_steps", "column_steps", "row_sizes", "column_sizes")
STREAMS = 128  # 64 sizes of code, even or odd
NEGLIGIBLE_NATS = 1e-5  # a token; finer steps than those that cost this much would only make the file larger
LEAST_BITS = 2  # a weight; below this no model is worth its training


def float16_step(step: Tensor) -> Tensor:
    """A grid step as it will be stored, and never zero."""
    return step.clamp(2**-24, torch.finfo(torch.float16).max).half()


@native(fastmath=True)
def viterbi(x: np.ndarray, state: int, costs: np.ndarray) -> int:
    """Replace x by the nearest integers that the trellis allows from this state on. Return the last state."""
    half, errors, before = STATES // 2, np.empty((len(x), 4), np.float32), np.empty((2, STATES), np.float32)
    for s in range(STATES):
        costs[0, s] = 0 if s == state else 1e9
    for t in range(len(x)):
        for subset in range(4):
            errors[t, subset] = (x[t] - subset - 4 * np.rint((x[t] - subset) / 4)) ** 2
        e0, e1, e2, e3 = errors[t, 0], errors[t, 1], errors[t, 2], errors[t, 3]
        for s in range(half):  # s and s + half both lead to 2s and 2s + 1; laid out thus, the next loop vectorises
            before[0, 2 * s] = before[0, 2 * s + 1] = costs[t, s]
            before[1, 2 * s] = before[1, 2 * s + 1] = costs[t, s + half]
        for s in range(STATES):
            low, high = (e1, e3) if SUBSET[s] & 1 else (e0, e2)
            first, second = (high, low) if SUBSET[s] & 2 else (low, high)
            costs[t + 1, s] = min(before[0, s] + first, before[1, s] + second)
    state = last = int(np.argmin(costs[len(x)]))
    for t in range(len(x) - 1, -1, -1):
        if costs[t, state // 2 + half] + errors[t, SUBSET[state] ^ 2] < costs[t, state // 2] + errors[t, SUBSET[state]]:
            state += STATES
        x[t] = SUBSET[state] + 4 * np.rint((x[t] - SUBSET[state]) / 4)
        state //= 2
    return last


@native(fastmath=True)
def dot(a: np.ndarray, b: np.ndarray, length: int) -> np.float32:
    total = np.float32(0)
    for k in range(length):
        total += a[k] * b[k]
    return total


@native()
def sweep(w: np.ndarray, across: np.ndarray, down: np.ndarray, limit: int) -> np.ndarray:
    """GPTQ: round w, given in steps, to within ±limit, or along the trellis if that is 0. Overwrites w.

    A weight makes up for the errors to its left by the feedback `across`, and for those above it by `down`, which may
    be empty. So the weights of one antidiagonal do not depend on each other, and the trellis can run along it.
    """
    rows, columns = w.shape
    codes, residuals = np.empty((rows, columns), np.int16), np.empty((columns, rows), np.float32)
    x, costs, state = np.empty(rows, np.float32), np.empty((min(rows, columns) + 1, STATES), np.float32), np.int64(0)
    for diagonal in range(rows + columns - 1):
        first, stop = max(0, diagonal - columns + 1), min(rows, diagonal + 1)
        for i in range(first, stop):
            j = diagonal - i
            w[i, j] -= dot(w[i], across[j], j)
            x[i] = residuals[j, i] = w[i, j] - dot(residuals[j], down[i], min(i, down.shape[1]))
        if not limit:
            state = viterbi(x[first:stop], state, costs)
        for i in range(first, stop):
            codes[i, diagonal - i] = code = min(max(np.rint(x[i]), -limit), limit) if limit else x[i]
            w[i, diagonal - i] -= code
            residuals[diagonal - i, i] -= code
    return codes


def damped(hessian: Tensor) -> Tensor:
    """Positive definite, whatever the inputs were."""
    h = hessian.to(torch.float64, copy=True)
    diagonal = h.diagonal() if h.dim() == 2 else h
    diagonal += GPTQ_DAMPING * diagonal.mean().clamp_min(1e-12)
    return h


def error_feedback(h: Tensor) -> tuple[Tensor, Tensor]:
    """Row i: how the errors before i move i. And for each i, the error that costs 1 once the later ones have moved."""
    if h.dim() == 1:  # a diagonal Hessian
        return torch.empty(len(h), 0), h.rsqrt().float()
    root = torch.linalg.cholesky(h.flip(0, 1)).flip(0, 1)  # upper triangular, so that its inverse is GPTQ's U
    u = torch.linalg.solve_triangular((root / root.diagonal()).float(), torch.eye(len(h)), upper=True)
    return u.T.contiguous(), root.diagonal().reciprocal().float()


def gptq(weight: Tensor, hessian: Tensor, step: Tensor, limit: int) -> Tensor:
    """Codes within ±limit on each row's grid, taking the columns with the largest inputs first."""
    order = hessian.diagonal().argsort(descending=True, stable=True)
    across, _ = error_feedback(damped(hessian[order][:, order]))
    w = (weight / step.float()[:, None])[:, order].contiguous()
    codes = sweep(w.numpy(), across.numpy(), np.empty((len(w), 0), np.float32), limit)
    return torch.from_numpy(codes)[:, order.argsort()].to(torch.int8)


def grid_for(name: str, export: ExportSettings) -> tuple[int, float]:
    """A matrix's largest code, and how many deviations of a row it stands for."""
    if name == "embedding":
        return 2 ** (export.embed_bits - 1) - 1, export.embed_clip_sigmas
    sigmas = dict.fromkeys(("query", "key", "value", "attn_out"), export.attn_clip_sigmas)
    sigmas |= dict.fromkeys(("mlp_up", "mlp_down"), export.mlp_clip_sigmas)
    return 2 ** (export.matrix_bits - 1) - 1, sigmas.get(name.rpartition(".")[2], export.matrix_clip_sigmas)


def round_in_groups(values: Tensor, bits: int, group: int) -> tuple[Tensor, Tensor]:
    """Codes in the shape of the values, and a step for each of them: the same within a group."""
    half = 2 ** (bits - 1)
    peaks = torch.cat([part.abs().max().expand(len(part)) for part in values.flatten().split(group)])
    steps = float16_step(peaks / (half - 0.5)).view(values.shape)
    return (values / steps).round().clamp(-half, half - 1).to(torch.int8), steps


def low_rank_correction(error: Tensor, export: ExportSettings) -> dict[str, Tensor]:
    """LQER: the error's leading singular directions, coarsely rounded."""
    u, s, vt = torch.linalg.svd(error, full_matrices=False)
    left, right = (u * s)[:, : export.lqer_rank], vt[: export.lqer_rank]
    left_codes, left_steps = round_in_groups(left, 2, left.numel())
    right_codes, right_steps = round_in_groups(right, export.lqer_factor_bits, export.lqer_asym_group)
    return {"left": left_codes, "left_step": left_steps[:1, :1], "right": right_codes, "right_step": right_steps}


def quantize_int6(checkpoint: Checkpoint, export: ExportSettings) -> Arrays:
    """Matrices become `name:codes` and `name:step`, some with a correction. All else becomes float16."""
    stored, errors = {}, {}
    for name, weight in checkpoint.weights.items():
        if not is_matrix(name) and name not in ("value_table", "value_projection"):
            stored[name] = weight.half()
            continue
        limit, sigmas = grid_for(name, export)
        reach = torch.maximum(sigmas * weight.std(1), weight.mean(1).abs())  # a constant row has no deviation
        step = float16_step(reach / limit)
        codes = gptq(weight, checkpoint.hessians.get(hessian_name(name), torch.eye(weight.size(1))), step, limit)
        stored[f"{name}:codes"], stored[f"{name}:step"] = codes, step[:, None]
        errors[name] = weight - codes * step.float()[:, None]
    worst_first = sorted(errors, key=lambda name: -float(errors[name].norm()))
    for name in worst_first[: export.lqer_top_k if export.lqer_enabled else 0]:
        stored |= {f"{name}:{part}": tensor for part, tensor in low_rank_correction(errors[name], export).items()}
    return {name: tensor.contiguous().numpy() for name, tensor in stored.items()}


def level_of(value: Tensor) -> np.ndarray:
    return (4 * value.log2()).round().clamp(-200, 200).short().numpy()


def value_of(level: np.ndarray) -> np.ndarray:
    return np.ldexp(QUARTER_OCTAVES[level % 4], level // 4)  # exact, whereas a power could round differently elsewhere


@functools.lru_cache(8)
def sweep_order(rows: int, columns: int) -> np.ndarray:
    return np.add.outer(np.arange(rows, dtype=np.int32), np.arange(columns, dtype=np.int32)).argsort(None, "stable")


def code_sizes(arrays: Arrays, name: str) -> np.ndarray:
    """In the order of the sweep, how large each code is expected to be, as the even one of its two contexts."""
    row_steps, column_steps, row_sizes, column_sizes = (arrays[f"{name}:{part}"].ravel() for part in LEVELS)
    levels = np.add.outer(row_sizes - row_steps + 4, column_sizes - column_steps).clip(0, STREAMS // 2 - 1)
    return 2 * levels.astype(np.uint8).ravel()[sweep_order(*levels.shape)]


class TrellisMatrix:
    """A matrix whose error E costs tr(G E H E') / 2 nats a token, with the factors that every rounding of it needs."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self.name, self.weight, hessians = name, checkpoint.weights[name], checkpoint.hessians
        h, g = hessians[hessian_name(name)], hessians[f"{name}:output"]
        if name == "embedding":  # a token is looked up about as often as it is predicted
            h, g = damped(h * g.sum() + hessians["embedding:lookup"]), damped(g / g.sum().clamp_min(1e-12))
        else:  # both sides were summed over the visits; gradients are heavy-tailed, so their correlations are noisy
            visits = checkpoint.card.shape.visits(checkpoint.card.looped).count(int(name.split(".")[1]))
            h, g = damped(h), damped(g.lerp(g.diagonal().diag(), 0.2) / visits)
        (self.across, column_steps), (self.down, row_steps) = error_feedback(h), error_feedback(g)
        typical = column_steps.log().mean().exp()
        self.column_levels, self.row_steps = level_of(column_steps / typical), row_steps * typical

    def round(self, coarseness: float) -> tuple[Arrays, list[np.ndarray]]:
        """Steps at which every weight costs the same loss. Return the levels, and the codes of each context."""
        column_steps = value_of(self.column_levels)
        w = self.weight / torch.from_numpy(column_steps)
        # Larger errors than the weights themselves no longer cost their square; the floor keeps the codes in 16 bits.
        steps = (coarseness * self.row_steps).minimum(self.weight.square().mean().sqrt()).maximum(w.abs().max() / 4096)
        row_steps = value_of(row_levels := level_of(steps))[:, None]
        across = self.across.numpy() * column_steps / column_steps[:, None]
        down = self.down.numpy() * row_steps[: self.down.size(1)].T / row_steps
        codes = sweep(np.ascontiguousarray(w.numpy() / row_steps), across, down, 0)

        squares = torch.from_numpy(codes).float().square() + TRELLIS_ERROR  # fitted by a row's factor times a column's
        by_column = (squares / squares.mean(1, keepdim=True)).mean(0)
        sizes = row_levels + level_of((squares / by_column).mean(1).sqrt()), level_of(by_column.sqrt())
        parts = row_levels, self.column_levels, sizes[0], self.column_levels + sizes[1]
        levels = {f"{self.name}:{part}": array for part, array in zip(LEVELS, parts, strict=True)}
        codes = codes.ravel()[sweep_order(*codes.shape)]
        contexts = code_sizes(levels, self.name) + (codes & 1).astype(np.uint8)
        ends = np.bincount(contexts, minlength=STREAMS).cumsum()
        return levels, np.split(codes[contexts.argsort(kind="stable")] >> 1, ends[:-1])


def trellis_quantizer(checkpoint: Checkpoint) -> Callable[[float], Arrays]:
    """From the one constant to the arrays. Matrices become their LEVELS, and all codes of a context one `stream:N`."""
    floats = {name: weight.half().numpy() for name, weight in checkpoint.weights.items() if not is_matrix(name)}
    matrices = list(in_threads(lambda name: TrellisMatrix(checkpoint, name), [*filter(is_matrix, checkpoint.weights)]))

    def quantize(coarseness: float) -> Arrays:
        levels, codes = zip(*in_threads(lambda matrix: matrix.round(coarseness), matrices), strict=True)
        streams = {f"stream:{n}": np.concatenate(parts) for n, parts in enumerate(zip(*codes, strict=True))}
        return floats | {key: array for part in (*levels, streams) for key, array in part.items() if array.size}

    return quantize


def fill_budget(artifact_at: Callable[[float], bytes], weights: int, room: int, slack: float) -> bytes:
    """The artifact that leaves at most `slack` of `room` bytes unused, or the finest useful one if that fits."""
    octave = math.log2(2 * NEGLIGIBLE_NATS / (TRELLIS_ERROR * weights)) / 2  # of the coarseness
    too_fine, too_coarse, slope = octave, math.inf, weights / 8  # an octave saves about a bit a weight
    best = artifact = artifact_at(2**octave)
    for _ in range(24 if len(artifact) > room else 0):
        move, before = (len(artifact) - room + slack / 2) / slope, len(artifact)
        if not too_fine < octave + move < too_coarse:
            move = (too_fine + too_coarse) / 2 - octave
        artifact = artifact_at(2 ** (octave := octave + move))
        best = min(best, artifact, key=lambda content: (len(content) > room, abs(len(content) - room)))
        if room - slack <= len(best) <= room or octave > 0:  # by then every step is at its largest
            break
        too_fine, too_coarse = (octave, too_coarse) if len(artifact) > room else (too_fine, octave)
        slope = max((before - len(artifact)) / (move or 1), weights / 32)
    return best


@native()
def follow_trellis(sizes: np.ndarray, symbols: np.ndarray, cursors: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """A matrix's codes in the order of the sweep. The state says which of two streams holds the next one."""
    codes, state = np.empty(len(sizes), np.int16), 0
    for t in range(len(sizes)):
        odd = SUBSET[2 * state] & 1
        context = sizes[t] + odd
        if cursors[context] == ends[context]:
            raise ValueError("a stream of codes ends early")
        codes[t] = 2 * symbols[cursors[context]] + odd
        cursors[context] += 1
        state = (2 * state + (codes[t] & 3 != SUBSET[2 * state])) % STATES
    return codes


def dequantize(arrays: Arrays) -> dict[str, Tensor]:
    """Integer arithmetic and single roundings only, so that every machine gets the same bits."""

    def scaled(codes: str, step: str) -> np.ndarray:
        return arrays[codes] * np.broadcast_to(arrays[step].astype(np.float32), arrays[codes].shape)

    weights = {name: array.astype(np.float32) for name, array in arrays.items() if ":" not in name}
    for name in (key.removesuffix(":codes") for key in arrays if key.endswith(":codes")):
        weights[name] = scaled(f"{name}:codes", f"{name}:step")
        if f"{name}:left" in arrays:
            left, right = (scaled(f"{name}:{side}", f"{name}:{side}_step") for side in ("left", "right"))
            for column, row in zip(left.T, right, strict=True):  # a matrix product could round differently elsewhere
                weights[name] += np.outer(column, row)
    streams = [arrays.get(f"stream:{n}", np.zeros(0, np.int16)).ravel() for n in range(STREAMS)]
    symbols, bounds = np.concatenate(streams, dtype=np.int16), np.cumsum([0, *map(len, streams)])
    cursors = bounds[:-1].copy()
    for name in (key.removesuffix(":row_steps") for key in arrays if key.endswith(":row_steps")):
        weights[name] = np.outer(value_of(arrays[f"{name}:row_steps"]), value_of(arrays[f"{name}:column_steps"]))
        codes = follow_trellis(code_sizes(arrays, name), symbols, cursors, bounds[1:])
        weights[name].ravel()[sweep_order(*weights[name].shape)] *= codes
    return {name: torch.from_numpy(weight) for name, weight in weights.items()}


# ======================================================================================================================
# 8. Artifact
# ======================================================================================================================

CHECKPOINT_FORMAT = 1
ARTIFACT_MAGIC, ARTIFACT_FORMAT = b"GOLF", 2
ARTIFACT_HEAD = struct.Struct("<4sI32s")  # magic, format, SHA-256 of all that follows
MOST_WEIGHTS, MOST_VISITS, MOST_HEADER_BYTES = 2**28, 4096, 2**24  # so that no file can ask for absurd memory


@dataclass(frozen=True)
class Card:
    """What a checkpoint or an artifact says about its model."""

    settings: dict[str, Any]
    tokenizer_sha256: str | None
    steps: int
    looped: bool

    @property
    def shape(self) -> ModelSettings:
        return make_settings(self.settings).model

    @staticmethod
    def checked(stored: Mapping[str, Any]) -> Card:
        """A card from a file, whose settings get the checks that variables get. It has no say in where a run writes."""
        card = Card(**stored)
        require(tuple(map(type, (card.steps, card.looped, card.tokenizer_sha256 or ""))) == (int, bool, str), "card")
        texts = {name: str(card.settings.get(name, "")) for name in Settings().stored()}
        settings = {name: parse_setting(name, text) for name, text in texts.items() if text}
        return dataclasses.replace(card, settings=settings)


def require(holds: object, part: str) -> None:
    if not holds:
        raise ValueError(f"bad {part}")


@contextlib.contextmanager
def refusing(trouble: str, advice: str) -> Iterator[None]:
    """Around a parser. The libraries under it raise errors of every kind on bad input."""
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0].partition(". ")[0][:120]
        raise UserError(f"{trouble} ({cause or type(error).__name__}). {advice}.") from None


def weight_shapes(shape: ModelSettings) -> dict[str, tuple[int, ...]]:
    """The shapes of a model's weights, unless it is one that no file may hold."""
    visits, width = shape.num_layers * (1 + shape.num_loops), shape.model_dim + shape.ve_dim
    rows = shape.vocab_size + visits + shape.num_layers * (4 * shape.model_dim + 2 * shape.mlp_dim)
    if visits > MOST_VISITS or rows * width + 8 * MAX_CONTEXT * shape.rope_dims > MOST_WEIGHTS:
        raise UserError(f"The model is too large: at most about {MOST_WEIGHTS} weights and {MOST_VISITS} layer visits.")
    return {name: tuple(weight.shape) for name, weight in GPT(shape, torch.float32, Kernels()).state_dict().items()}


@dataclass(frozen=True)
class Checkpoint:
    """All that the training clock produced, so that an export needs no training data."""

    card: Card
    weights: dict[str, Tensor]
    hessians: dict[str, Tensor]
    train_seconds: float

    def to_bytes(self) -> memoryview:
        buffer = io.BytesIO()
        torch.save({"format": CHECKPOINT_FORMAT, **vars(self), "card": vars(self.card)}, buffer)
        return buffer.getbuffer()

    @staticmethod
    def from_bytes(content: bytes, name: str) -> Checkpoint:
        with refusing(f"{name} is damaged or is not a checkpoint", "Use a run's checkpoint.pt"):
            archive = zipfile.ZipFile(io.BytesIO(content))
            require(sum(member.file_size for member in archive.infolist()) <= len(content), "sizes")  # none is deflated
            require(not archive.testzip(), "checksum")  # torch.load skips them
            stored = dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))
            if stored.pop("format") <= CHECKPOINT_FORMAT:
                checkpoint = Checkpoint(Card.checked(stored.pop("card")), **stored)
                shapes = weight_shapes(checkpoint.card.shape)
                sides = hessian_shapes(shapes, backward="embedding:output" in checkpoint.hessians)
                for tensors, expected in ((checkpoint.weights, shapes), (checkpoint.hessians, sides)):
                    require({key: tensor.shape for key, tensor in tensors.items()} == expected, "shapes")
                    require(sum(tensor.nbytes for tensor in tensors.values()) <= len(content), "sizes")
                    require(all(t.dtype == torch.float32 and t.isfinite().all() for t in tensors.values()), "values")
                require(math.isfinite(checkpoint.train_seconds), "clock")
                return checkpoint
        raise UserError(f"{name} was written by a newer release. Update train_gpt.py.")


def code_model(counts: Sequence[int]) -> Any:
    """The entropy model of one array's codes. Both ends build it from the same integers, so it has the same bits."""
    return constriction.stream.model.Categorical(np.array([*counts, 0], np.float64), perfect=False)  # it needs two


def pack_artifact(card: Card, arrays: Arrays) -> bytes:
    """Codes go through ANS, each array under its own histogram, or zstd; the card, index and float16 values, xz."""
    index: dict[str, dict[str, Any]] = {name: {"shape": array.shape} for name, array in arrays.items()}
    codes = {name: array.ravel() for name, array in arrays.items() if array.dtype != np.float16}
    if card.settings.get("COMPRESSOR") == "zstd":
        index |= {name: index[name] | {"zstd": True} for name in codes}
        packed = zstandard.compress(np.concatenate(list(codes.values()), dtype=np.int8, casting="safe").tobytes(), 22)
    else:
        coder = constriction.stream.stack.AnsCoder()
        for name, array in reversed(codes.items()):  # ANS is a stack
            symbols = array.astype(np.int32) - int(array.min())
            index[name] |= {"lowest": int(array.min()), "counts": np.bincount(symbols).tolist()}
            coder.encode_reverse(symbols, code_model(index[name]["counts"]))
        packed = coder.get_compressed().astype("<u4").tobytes()
    floats = b"".join(array.astype("<f2").tobytes() for name, array in arrays.items() if name not in codes)
    header = json.dumps({"card": vars(card), "arrays": index}, separators=(",", ":")).encode()
    side = lzma.compress(header + b"\0" + floats[::2] + floats[1::2])  # apart from the noisy low bytes, high ones pack
    body = struct.pack("<I", len(side)) + side + packed
    return ARTIFACT_HEAD.pack(ARTIFACT_MAGIC, ARTIFACT_FORMAT, hashlib.sha256(body).digest()) + body


def check_index(index: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Hold every declared size against the model's, before any memory is spent on it."""
    declared = [entry["shape"] for entry in index.values()]
    require(all(type(size) is int and size >= 0 for shape in declared for size in shape), "sizes")
    require(sum(map(math.prod, declared)) <= 5 * sum(map(math.prod, shapes.values())), "sizes")  # 4 at LQER's full rank
    for key, entry in index.items():
        name, _, part = key.partition(":")
        if name != "stream":
            whole, found = shapes[name], tuple(entry["shape"])
            rank = min(*found, *whole)  # of a correction
            allowed = {"left": (whole[0], rank), "right": (rank, whole[-1]), "": whole, "codes": whole}
            allowed |= dict(zip(LEVELS, (whole[:1], whole[1:]) * 2, strict=True))
            require(part.endswith("step") or found == allowed[part], f"shape of {key}")


def unpack_body(body: bytes) -> tuple[Card, Arrays]:
    side_end, xz = 4 + struct.unpack_from("<I", body)[0], lzma.LZMADecompressor(memlimit=4 * MOST_HEADER_BYTES)
    text, _, planes = xz.decompress(body[4:side_end], MOST_HEADER_BYTES).partition(b"\0")
    require(xz.eof, "header")
    header = json.loads(text)
    card, index = Card.checked(header["card"]), header["arrays"]
    check_index(index, weight_shapes(card.shape))
    floats = np.frombuffer(planes, np.uint8).reshape(2, -1).T.copy().view("<f2").ravel()
    zstd = any("zstd" in entry for entry in index.values())
    raw = zstandard.ZstdDecompressor().stream_reader(body[side_end:])
    coder = constriction.stream.stack.AnsCoder(np.frombuffer(b"" if zstd else body[side_end:], "<u4").astype(np.uint32))
    arrays = {}
    for key, entry in index.items():
        size = math.prod(entry["shape"])
        if "counts" in entry:
            symbols = coder.decode(code_model(entry["counts"]), size)
            require(np.bincount(symbols).tolist() == entry["counts"], "codes, or a constriction other than 0.5")
            values = (symbols + entry["lowest"]).astype(np.int16)
        elif "zstd" in entry:
            values = np.frombuffer(raw.read(size), np.int8)
        else:
            values, floats = floats[:size], floats[size:]
        arrays[key] = values.reshape(entry["shape"])
    require(coder.is_empty() and not len(floats), "length")
    return card, arrays


def unpack_artifact(content: bytes, name: str = "The artifact") -> tuple[Card, Arrays]:
    """The card, and arrays that are known to dequantise to the card's model."""
    return decode_artifact(content, name)[:2]


def decode_artifact(content: bytes, name: str = "The artifact") -> tuple[Card, Arrays, dict[str, Tensor]]:
    """The card, the stored arrays, and the weights that they stand for."""
    if len(content) < ARTIFACT_HEAD.size or not content.startswith(ARTIFACT_MAGIC):
        raise UserError(f"{name} is not an artifact. Use a run's model.golf.")
    (_, version, digest), body = ARTIFACT_HEAD.unpack_from(content), content[ARTIFACT_HEAD.size :]
    if not 1 <= version <= ARTIFACT_FORMAT:
        raise UserError(f"{name} has format {version}: it is damaged, or needs a newer train_gpt.py.")
    with refusing(f"{name} is damaged", "Copy it again, or export the checkpoint again"):
        require(hashlib.sha256(body).digest() == digest, "checksum")
        card, arrays = unpack_body(body)
        with np.errstate(over="raise", invalid="raise"):
            weights = dequantize(arrays)
        require({key: weight.shape for key, weight in weights.items()} == weight_shapes(card.shape), "shapes")
        require(all(weight.isfinite().all() for weight in weights.values()), "values")
        return card, arrays, weights


def check_export(settings: Settings, checkpoint: Checkpoint | None, room: int) -> None:
    """Refuse, before any training, an export that could not succeed in `room` bytes."""
    shapes = weight_shapes(settings.model)
    least = 4096 + sum(math.prod(shapes[name]) * (LEAST_BITS if is_matrix(name) else 16) for name in shapes) // 8
    if settings.export.quantizer == "int6":
        return
    if 2 * sum(math.prod(shapes[name]) for name in shapes if not is_matrix(name)) > MOST_HEADER_BYTES / 2:
        raise UserError("QUANTIZER=trellis keeps the value table in float16, and this one is too large. Use int6.")
    if checkpoint and "embedding:output" not in checkpoint.hessians:
        raise UserError("QUANTIZER=trellis needs gradients, which this checkpoint's run did not measure. Use int6.")
    if not checkpoint and least > room:
        raise DoesNotFit(
            f"SUBMISSION_SIZE_CAP leaves {room} bytes beside the code, and at {LEAST_BITS} bits a weight this model "
            f"needs {least}. Raise the cap, or make the model smaller."
        )


def export_artifact(checkpoint: Checkpoint, card: Card, room: int, cap: int) -> bytes:
    export = make_settings(card.settings).export
    if export.quantizer == "int6":
        return pack_artifact(card, quantize_int6(checkpoint, export))
    quantize = trellis_quantizer(checkpoint)
    weights = sum(weight.numel() for name, weight in checkpoint.weights.items() if is_matrix(name))
    return fill_budget(lambda coarseness: pack_artifact(card, quantize(coarseness)), weights, room, 0.0005 * cap)


# ======================================================================================================================
# 9. Counted code
# ======================================================================================================================

# Raw bytes are a fifth smaller than base 85. Triton finds a kernel's source in linecache.
UNPACKER = b"""#coding:latin-1
import bz2,linecache
s=bz2.decompress('''%b'''.encode("latin-1")).decode()
n="train_gpt.unpacked.py"
linecache.cache[n]=len(s),None,s.splitlines(True),n
exec(compile(s,n,"exec"))
"""


def fixed_names(scope: symtable.SymbolTable) -> set[str]:
    """The names in a scope, and in those within it, that are more than a function's own variables."""
    names = {
        s.get_name()
        for s in scope.get_symbols()
        if not isinstance(scope, symtable.Function)
        or any((s.is_global(), s.is_nonlocal(), s.is_parameter(), s.is_imported(), s.is_namespace()))
    }
    return names.union(*map(fixed_names, scope.get_children()))


def short_names(function: ast.FunctionDef) -> dict[ast.AST, str]:
    """A letter for each use of a local variable. Parameters keep their names, since libraries call by keyword."""
    fixed, nodes = fixed_names(symtable.symtable(ast.unparse(function), "", "exec")), list(ast.walk(function))
    hints = {getattr(node, field, None) for node in nodes for field in ("annotation", "returns")}
    for node in nodes:
        fixed |= {getattr(node, "name", ""), getattr(node, "rest", "")}  # bound by except or case
        if isinstance(node, ast.JoinedStr) or node in hints:  # places in an f-string are unreliable before Python 3.12
            fixed |= {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    uses = sorted((node for node in nodes if isinstance(node, ast.Name)), key=lambda n: (n.lineno, n.col_offset))
    names = dict.fromkeys(use.id for use in uses if len(use.id) > 1 and use.id not in fixed)
    taken = fixed | {use.id for use in uses}
    letters = dict(zip(names, (c for c in string.ascii_letters if c not in taken), strict=False))
    return {use: letters[use.id] for use in uses if use.id in letters}


def shrink(source: bytes) -> str:
    """The same program on the same lines, without what only a reader needs. Any Python release gives the same text."""
    tree = ast.parse(source)
    edits: dict[Any, str] = {}
    for top in tree.body:
        for function in top.body if isinstance(top, ast.ClassDef) else [top]:
            edits |= short_names(function) if isinstance(function, ast.FunctionDef) else {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            edits[node.body[0]] = "" if node.body[1:] else "pass"
        if isinstance(node, ast.FunctionDef) and not node.decorator_list:  # a decorator may read annotations
            hints = [node.returns, *(arg.annotation for arg in ast.walk(node.args) if isinstance(arg, ast.arg))]
            edits |= {hint: "\0" for hint in hints if hint and "constexpr" not in ast.unparse(hint)}
    lines = [*source.splitlines(), b""]
    for part in sorted(edits, key=lambda n: (n.lineno, n.col_offset), reverse=True):
        first, last = part.lineno - 1, part.end_lineno - 1
        edited = lines[first][: part.col_offset] + edits[part].encode() + lines[last][part.end_col_offset :]
        lines[first : last + 1] = [edited] + [b""] * (last - first)
    quoted = r"""("{3}(?:\\.|.)*?"{3}|'{3}(?:\\.|.)*?'{3}|"(?:\\.|.)*?"|'(?:\\.|.)*?')"""
    # An annotation's mark, a comment, a line's end; kept: an indent, one space between words. Then any other space.
    spare = r"""(?:: | -> )\0| *#[^\n]*| +(?=\n)|(?<=\n)( +)|(?<=[\w"'])( ) *(?=[\w"'])| +"""
    text = re.sub(f"(?s){quoted}|{spare}", lambda m: m[1] or m[2] or m[3] or "", b"\n".join(lines).decode())
    return text.replace("\0", "0")


def pack_script(source: bytes) -> bytes:
    """The script as it is counted and shipped, from either of its forms. On this text bzip2 beats xz."""
    if source.startswith(UNPACKER[:15]):
        return source
    packed = bz2.compress(shrink(source.removeprefix(b"\xef\xbb\xbf")).encode())  # an editor may add a BOM
    packed = re.sub(rb"\\|'(?='|\Z)", rb"\\\g<0>", packed)  # escape only what a string literal cannot hold
    return UNPACKER % re.sub(rb"\0(?=\d)", rb"\\000", packed).replace(b"\0", b"\\0").replace(b"\r", b"\\r")


# ======================================================================================================================
# 10. Scorers
# ======================================================================================================================

Facts = dict[str, np.ndarray]  # what a scorer's tables said, with a row for each position
REPLAY_BLOCK = 1 << 18  # positions
LEARNT_SCALES = np.append(0, 0.5 ** np.arange(7.0))  # the multiples of a fixed weight that a learnt one chooses from
FOLLOWERS = np.dtype(
    [("key", "u8")]
    + [(name, "i4") for name in ("seen", "top_count", "serial", "last_at")]  # serial: in order of arrival
    + [(name, "u2") for name in ("top", "latest", "run", "distinct")]  # run: times in a row that `latest` followed
)
PAIR = np.dtype([("key", "u8"), ("count", "i4")])


class Block(NamedTuple):
    """The next n positions of the stream. Evaluation gives each its true target; a proof asks one about all V."""

    tokens: np.ndarray  # the stream up to the last position's input
    targets: np.ndarray  # [n, alternatives]
    advance: bool = True  # the targets are the true ones: learn from each, after scoring it

    @property
    def begin(self) -> int:
        return len(self.tokens) - len(self.targets)

    @property
    def threads(self) -> int:
        """For tables, one to a thread. Starting threads would only slow a short block."""
        return 16 if len(self.targets) >= 4096 else 1

    def in_document(self) -> np.ndarray:
        """[n]: each position's distance from the BOS that starts its document."""
        return distances_from_bos(self.tokens, self.begin)


class ScorerSetup(NamedTuple):
    score: ScoreSettings
    spellings: Sequence[bytes]  # of each token; empty when the tokenizer is not at hand
    capacity: int  # most positions
    device: torch.device


class Scorer:
    """Turns the model's distribution p into another, p'. Its gain at a target is ln p'(target) - ln p(target).

    In every stage a position's own target only picks an entry of what the prefix has already fixed.
    """

    asks_model = True  # `look_up` may give "queries", so the model must wait for it

    def look_up(self, block: Block) -> Facts:
        """Read the tables. The fact "queries" [n, Q] holds tokens to ask the model about."""
        return {}

    def observe(self, log_probs: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        """In the evaluation loop, in any order: the few numbers to keep of ln p [n, V]."""
        return log_probs.gather(1, queries)

    def replay(self, block: Block, facts: Facts, observed: Tensor, own: np.ndarray) -> dict[str, np.ndarray]:
        """Afterwards, in the stream's order: gains [n, A] by name. `own` [n, A] is ln p(target)."""
        raise NotImplementedError


class Scorers:
    """All the enabled scorers of one stream. Evaluation, audit and proof each go through these three stages."""

    def __init__(self, setup: ScorerSetup) -> None:
        kinds = {"tilt": Tilt, "cache": Cache, "ppm": PPM, "mixer": Mixer}
        self.by_name: dict[str, Any] = {name: kinds[name](setup) for name in setup.score.scorers if name in kinds}

    def look_up(self, block: Block) -> list[Facts]:
        return self.look_up_rest(block, self.look_up_queries(block))

    def look_up_queries(self, block: Block) -> list[Facts]:
        """The part of `look_up` that the model must wait for."""
        nothing = {"queries": np.zeros((len(block.targets), 0), np.uint16)}
        return [nothing | scorer.look_up(block) if scorer.asks_model else nothing for scorer in self.by_name.values()]

    def look_up_rest(self, block: Block, facts: Sequence[Facts]) -> list[Facts]:
        pairs = zip(self.by_name.values(), facts, strict=True)
        return [known if scorer.asks_model else known | scorer.look_up(block) for scorer, known in pairs]

    def observe(self, log_probs: Tensor, targets: Tensor, queries: Sequence[Tensor]) -> list[Tensor]:
        """ln p(target), and then what each scorer keeps."""
        pairs = zip(self.by_name.values(), queries, strict=True)
        return [log_probs.gather(1, targets), *(scorer.observe(log_probs, targets, ids) for scorer, ids in pairs)]

    def replay(self, block: Block, facts: Sequence[Facts], observed: Sequence[Tensor]) -> dict[str, np.ndarray]:
        """Each scorer's loss [n, A]."""
        parts = []
        for at in range(0, len(block.targets), REPLAY_BLOCK):
            rows = slice(at, at + REPLAY_BLOCK)
            part = Block(block.tokens[: block.begin + rows.stop], block.targets[rows], block.advance)
            own = as_doubles(observed[0][rows])
            nats = {"control": -own}
            for scorer, known, seen in zip(self.by_name.values(), facts, observed[1:], strict=True):
                gains = scorer.replay(part, {name: fact[rows] for name, fact in known.items()}, seen[rows], own)
                nats |= {name: -own - gain for name, gain in gains.items()}
            parts.append(nats)
        return {name: np.concatenate([nats.pop(name) for nats in parts]) for name in list(parts[0])}

    def warm_up(self, vocab_size: int, device: torch.device) -> None:
        """Use up these scorers on 64 synthetic tokens, which compiles the loops that all scorers share."""
        tokens = synthetic_tokens(65, vocab_size, 64)
        facts = self.look_up(block := Block(tokens[:-1], tokens[1:, None]))
        ids = [block.targets, *(known["queries"] for known in facts)]
        targets, *queries = (torch.from_numpy(x.astype(np.int64)).to(device) for x in ids)
        uniform = torch.zeros(64, vocab_size, device=device).log_softmax(1)
        self.replay(block, facts, self.observe(uniform, targets, queries))


def scorers_host_bytes(score: ScoreSettings, positions: int) -> float:
    """Rank 0's memory for tables, observations and losses. Bytes a position are those of benchmarks/tables.py."""
    hint_sources = sum(boost > 0 for boost in (score.token_boost, score.within_boost, score.word_boost))
    mixer = 220 if score.ngram_scope == "stream" else 50
    # While its tables are walked, and what it then keeps or builds until the end.
    a_position = {"tilt": (115 * hint_sources, 10), "cache": (350, 15), "ppm": (110, 110), "mixer": (0, mixer)}
    enabled = [sizes for name, sizes in a_position.items() if name in score.scorers]
    look_up = max((walking for walking, _ in enabled), default=0)
    replay = sum(kept for _, kept in enabled) + 8 * len(score.scorers)
    return positions * max(look_up + 10, replay)


def rectangle(rows: Sequence[Any], filler: int) -> np.ndarray:
    width = max(1, *map(len, rows))
    return np.array([[*row] + [filler] * (width - len(row)) for row in rows], np.int32)


def as_doubles(observed: Tensor) -> np.ndarray:
    return observed.cpu().numpy().astype(np.float64)


@native()
def distances_from_bos(tokens: np.ndarray, begin: int) -> np.ndarray:
    distances, start = np.empty(len(tokens) - begin, np.int32), begin
    while start and tokens[start] != BOS:
        start -= 1
    for at in range(begin, len(tokens)):
        start = at if tokens[at] == BOS else start
        distances[at - begin] = at - start
    return distances


@native()
def extend_key(key: np.uint64, value: int) -> np.uint64:
    """A context's 64-bit key, from that of the context one item shorter. Key 0 stands for no context."""
    mixed = (np.uint64(key) ^ np.uint64(value + 1)) * HASH_MULTIPLIER
    return (mixed ^ (mixed >> np.uint64(29))) * HASH_MULTIPLIER


@native()
def ngram_keys(tokens: np.ndarray, begin: int, length: int) -> np.ndarray:
    """For each position from `begin` on, the key of the `length` tokens that end there."""
    keys, first = np.zeros(len(tokens) - begin, np.uint64), max(begin, length - 1)
    for start in range(first, len(tokens), 4096):  # a stretch that stays in the cache
        part = keys[start - begin : start - begin + 4096]
        for back in range(length):
            earlier = tokens[start - back :]
            for i in range(len(part)):
                part[i] = extend_key(part[i], earlier[i])
    return keys


@native()
def word_keys(tokens: np.ndarray, begin: int, words: int, letters: np.ndarray, starts_word: np.ndarray) -> np.ndarray:
    """Keys of the last `words` finished words, lowered and without edge punctuation, and the open word's tokens.

    `letters` [V, longest] holds each token's code points, negative for punctuation and 0 at the end.
    """
    keys, finished = np.zeros(len(tokens) - begin, np.uint64), np.zeros(words + 1, np.uint64)
    none = open_word = spelt = stripped = np.uint64(0)
    for at in range(begin - distances_from_bos(tokens[: begin + 1], begin)[0], len(tokens)):
        token = tokens[at]
        if token == BOS or starts_word[token]:
            if stripped:
                finished[words] = stripped
                for word in range(words):
                    finished[word] = finished[word + 1]
            open_word = spelt = stripped = none
        if token == BOS:
            finished[:] = 0
            continue
        key = open_word = extend_key(open_word, token)
        for letter in letters[token]:
            if letter > 0 or (letter and spelt):
                spelt = extend_key(spelt, letter)
                stripped = spelt if letter > 0 else stripped
        for word in range(words):
            key = extend_key(key ^ finished[word], 0)
        if at >= begin:
            keys[at - begin] = key
    return keys


@native()
def first_slot(slots: int, key: np.uint64) -> Any:
    return np.int64(((key >> np.uint64(32)) * np.uint64(slots)) >> np.uint64(32))


@native()
def find_slot(table: np.ndarray, key: np.uint64) -> int:
    """Where the key is, or the empty slot where it belongs."""
    slot = first_slot(len(table), key)
    while table[slot]["key"] and table[slot]["key"] != key:
        slot = slot + 1 if slot + 1 < len(table) else 0
    return slot


@native()
def walk_counts(
    contexts: np.ndarray,
    pairs: np.ndarray,
    entries: np.ndarray,
    keys: np.ndarray,
    targets: np.ndarray,
    begin: int,
    advance: bool,
) -> tuple[np.ndarray, np.ndarray]:
    facts, counts = np.zeros(len(keys), FOLLOWERS), np.zeros(targets.shape, np.int32)
    for i in range(len(keys)):
        if i % 32 == 0:  # touched together, the next entries come from memory side by side
            for ahead in range(i, min(i + 32, len(keys))):
                facts[ahead]["key"] = contexts[first_slot(len(contexts), keys[ahead])]["key"]
        if not keys[i]:
            continue
        slot = find_slot(contexts, keys[i])
        facts[i] = known = contexts[slot]
        stem = np.uint64(known["serial"]) << np.uint64(17)  # with a token, a key that no other pair has
        for a in range(targets.shape[1]):
            if targets[i, a] == known["top"]:
                counts[i, a] = known["top_count"]
            elif known["distinct"] > 1:  # most contexts have one follower, and never touch the pairs
                counts[i, a] = pairs[find_slot(pairs, extend_key(stem, targets[i, a]))]["count"]
        if advance and targets[i, 0] >= 0:  # a negative target is not to be counted
            token, count = targets[i, 0], counts[i, 0] + 1
            if not known["key"]:
                entries[0] += 1
                known["key"], known["serial"] = keys[i], entries[0]
            known["last_at"] = begin + i
            known["run"] = min(known["run"] + 1, 65535) if token == known["latest"] else 1
            known["latest"] = token
            known["seen"] += 1
            known["distinct"] = min(known["distinct"] + (count == 1), 65535)
            if count > known["top_count"]:  # the first to reach a count leads
                known["top"], known["top_count"], token, count = token, count, known["top"], known["top_count"]
            if count and token != known["top"]:
                pair = pairs[find_slot(pairs, extend_key(stem, token))]
                entries[1] += not pair["key"]
                pair["key"], pair["count"] = extend_key(stem, token), count
    return facts, counts


@native()
def rehash(old: np.ndarray, new: np.ndarray) -> None:
    for slot in range(len(old)):
        if old[slot]["key"]:
            new[find_slot(new, old[slot]["key"])] = old[slot]


class Counts:
    """What followed each context so far. A context's total and its followers' counts share one entry, so they agree."""

    MOST_LOAD = 0.75  # entries a slot

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # most positions; each adds at most one entry
        self.tables = [np.zeros(0, FOLLOWERS), np.zeros(0, PAIR)]
        self.entries = np.zeros(2, np.int64)

    def make_room(self, positions: int) -> None:
        """Tables double as they fill, since short contexts need a small part of what the longest do."""
        for index, table in enumerate(self.tables):
            needed = min(self.entries[index] + positions, self.capacity) / self.MOST_LOAD + 2
            if len(table) < needed:
                slots = self.capacity / self.MOST_LOAD + 2
                while slots / 2 >= needed:
                    slots /= 2
                self.tables[index] = returnable_zeros(math.ceil(slots), table.dtype)
                rehash(table, self.tables[index])

    def walk(self, keys: np.ndarray, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """FOLLOWERS [n] as they stood before each position, and how often each target [n, A] had followed."""
        self.make_room(len(keys))
        found = walk_counts(*self.tables, self.entries, keys, block.targets, block.begin, block.advance)
        if block.advance and len(block.tokens) == self.capacity:
            del self.tables  # gigabytes, at full size
        return found


@native()
def walk_hedge(
    gains: np.ndarray, clock: np.ndarray, buckets: np.ndarray, state: np.ndarray, rule: tuple, advance: bool
) -> np.ndarray:
    period, rate, lag = rule
    mixed, weights = np.zeros(gains.shape[:2]), np.empty(gains.shape[2])
    for i in range(len(gains)):
        if clock[i] == 0:
            state[:] = 0
        lead, pending = state[buckets[i], 0], state[buckets[i], 1]
        if clock[i] % period == 0:
            for k in range(len(lead)):
                lead[k], pending[k] = lead[k] + rate * pending[k], 0.0
            best = lead.max()
            for k in range(len(lead)):
                lead[k] = max(lead[k] - best, -lag)
        if gains[i].any():  # or else every expert is the model
            np.exp(lead, weights)
            for a in range(gains.shape[1]):
                total = 0.0
                for k in range(len(lead)):
                    total += weights[k] * math.exp(gains[i, a, k])
                mixed[i, a] = math.log(total / weights.sum())
            if advance:
                pending += gains[i, 0]
    return mixed


class Hedge:
    """Mixes experts in probability. Every `period` positions, each log-weight grows by `rate` times the expert's gain
    and stays within `lag` of the best. The defaults are Bayes' rule, which loses at most ln(experts) to the best one.
    """

    def __init__(self, experts: int, period: int = 1, rate: float = 1.0, lag: float = 30.0, buckets: int = 1) -> None:
        self.rule, self.state = (period, float(rate), float(lag)), np.zeros((buckets, 2, experts))

    def mix(self, gains: np.ndarray, block: Block, clock: Any = None, buckets: Any = 0) -> np.ndarray:
        """Gains [n, A] from the experts' [n, A, experts]. Each bucket has its own weights; `clock` 0 resets them."""
        clock = np.arange(block.begin, len(block.tokens)) if clock is None else clock.astype(np.int64)
        return walk_hedge(gains, clock, np.zeros_like(clock) + buckets, self.state, self.rule, block.advance)

    def against_model(self, gains: np.ndarray, block: Block) -> np.ndarray:
        """Mix one expert [n, A] with the model itself."""
        return self.mix(np.stack([np.zeros_like(gains), gains], -1), block)


class Tilt(Scorer):
    """Boosts one hinted token: the usual follower of the last tokens, of the open word, or of the last words."""

    HEDGE_FACTORS, HEDGE_RATE = np.array([0.5, 0.75, 1.0, 1.25, 1.5]), 0.35

    def __init__(self, setup: ScorerSetup) -> None:
        score = self.score = setup.score
        self.hedge = Hedge(len(self.HEDGE_FACTORS), score.ttt_chunk_size, self.HEDGE_RATE, math.inf)
        sources: list[Any] = [(ngram_keys, (score.token_order - 1,), score.token_threshold, score.token_boost)]
        if score.within_boost or score.word_boost:
            texts = [re.sub("[\ue001-\ue004]", "", s.decode(errors="surrogateescape").lower()) for s in setup.spellings]
            letters = rectangle(
                [[ord(c) if c.isalnum() or c >= "\ud800" else ~ord(c) for c in text] for text in texts], 0
            )
            starts_word = np.array([spelling.startswith(b" ") for spelling in setup.spellings])
            sources.append((word_keys, (0, letters, starts_word), score.within_tau, score.within_boost))
            sources.append((word_keys, (score.word_order - 2, letters, starts_word), score.word_tau, score.word_boost))
        self.sources = [(Counts(setup.capacity), *source) for source in sources if source[-1]]

    def look_up(self, block: Block) -> Facts:
        def offer(source: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
            counts, keys, arguments, threshold, boost = source
            known = counts.walk(keys(block.tokens, block.begin, *arguments), block)[0]
            at = np.flatnonzero(known["seen"])
            share = known["top_count"][at] / known["seen"][at]
            at, share = at[share >= threshold], share[share >= threshold]
            return at, known["top"][at], share * boost - np.log1p(share * math.expm1(boost)), boost

        size, offers = len(block.targets), list(in_threads(offer, self.sources, block.threads))
        hints, boosts, best = np.zeros(size, np.uint16), np.zeros(size), np.full(size, -np.inf)
        for at, tokens, worth, boost in offers:
            better = worth > best[at]
            hints[at[better]], boosts[at[better]], best[at[better]] = tokens[better], boost, worth[better]
        backers = np.zeros(size, np.int8)
        for at, tokens, _, _ in offers:
            backers[at] += tokens == hints[at]
        return {"queries": hints[:, None], "boosts": boosts + self.score.agree_add_boost * (backers > 1)}

    def replay(self, block: Block, facts: Facts, observed: Tensor, own: np.ndarray) -> dict[str, np.ndarray]:
        at, gains = np.flatnonzero(facts["boosts"]), np.zeros((*own.shape, len(self.HEDGE_FACTORS)))
        boosts = facts["boosts"][at, None, None] * self.HEDGE_FACTORS
        log_normalizer = np.log1p(np.exp(as_doubles(observed)[at, None]) * np.expm1(boosts))
        gains[at] = (block.targets[at] == facts["queries"][at])[..., None] * boosts - log_normalizer
        return {"tilt": gains[..., 2], "hedge": self.hedge.mix(gains, block, block.in_document())}


class Cache(Scorer):
    """Mixes in the followers of the longest context that has been seen twice."""

    asks_model = False

    def __init__(self, setup: ScorerSetup) -> None:
        score = self.score = setup.score
        self.lengths = range(score.ngram_min_order - 1, score.ngram_order)
        self.counts = {length: Counts(setup.capacity) for length in self.lengths}
        self.hedge = Hedge(2, period=64, rate=score.hedge_beta / 64, lag=20)
        self.scales, self.guard = Hedge(len(LEARNT_SCALES), buckets=len(self.lengths)), Hedge(2)

    def look_up(self, block: Block) -> Facts:
        def shares_after(length: int) -> tuple[np.ndarray, np.ndarray]:
            known, counts = self.counts[length].walk(ngram_keys(block.tokens, block.begin, length), block)
            twice = known["seen"] >= 2
            return twice, counts[twice] / known["seen"][twice, None]

        depths, shares = np.full(len(block.targets), -1, np.int8), np.zeros(block.targets.shape)
        # At full size a table takes 5 GB while it is walked, so only a few are at once.
        for depth, (twice, share) in enumerate(in_threads(shares_after, self.lengths, min(3, block.threads))):
            depths[twice], shares[twice] = depth, share
        return {"depths": depths, "shares": shares}

    def observe(self, log_probs: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        return -(log_probs.exp() * log_probs).sum(1, keepdim=True)  # the entropy

    def replay(self, block: Block, facts: Facts, observed: Tensor, own: np.ndarray) -> dict[str, np.ndarray]:
        score, depths = self.score, facts["depths"][:, None]
        doubt = 1 / (1 + np.exp(-2 * (as_doubles(observed) - 3 + 0.25 * depths)))
        alpha = score.ngram_ent_base + score.ngram_ent_range * doubt if score.ngram_entropy else score.ngram_alpha
        excess = (depths >= 0) * alpha * (facts["shares"] * np.exp(-own) - 1)  # p' / p - 1
        if score.ngram_learnt_weight:
            gains = self.scales.mix(np.log1p(excess[..., None] * LEARNT_SCALES), block, buckets=depths[:, 0].clip(0))
        else:
            gains = np.log1p(excess)
        if score.hedge_enabled:
            gains = self.hedge.against_model(gains, block)
        return {"cache": self.guard.against_model(gains, block) if score.ngram_learnt_weight else gains}


class TokenTrie(NamedTuple):
    """The vocabulary as a trie of bytes. Only its forks, the nodes with several children, leave PPM a choice."""

    spellings: np.ndarray  # [V, longest], then -1
    edges: np.ndarray  # [V, longest]: the edge that a byte takes out of a fork, or -1
    edge_bytes: np.ndarray  # [edges]; those of one fork are neighbours
    edge_forks: np.ndarray  # [edges]
    fork_starts: np.ndarray  # [forks + 1]: each fork's first edge

    @staticmethod
    def build(spellings: Sequence[bytes]) -> TokenTrie:
        children: dict[bytes, set[int]] = {}
        for spelling in spellings:
            for depth, byte in enumerate(spelling):
                children.setdefault(spelling[:depth], set()).add(byte)
        forks = [[(node, byte) for byte in sorted(after)] for node, after in children.items() if len(after) > 1]
        edges = {edge: number for number, edge in enumerate(itertools.chain(*forks))}
        paths = [[edges.get((s[:depth], byte), -1) for depth, byte in enumerate(s)] for s in spellings]
        sizes = [len(fork) for fork in forks]
        by_edge = np.array([byte for _, byte in edges], np.int32), np.repeat(np.arange(len(forks)), sizes)
        return TokenTrie(rectangle(spellings, -1), rectangle(paths, -1), *by_edge, np.cumsum([0, *sizes]))


# PPM's contexts are a tree in one int32 array. Row 0 is the empty context, and a row's children are neighbours.
# Orders 0 and 1 have a hundred children or more, so their counts and places are also kept in full rows of 256.
# These loops allocate nothing, so they can do without numba's reference counting (_nrt), which doubles their time.
SYMBOL, COUNT, FIRST_CHILD, CHILDREN = range(4)


@native(fastmath=True, error_model="numpy", _nrt=False)
def ppm_predict(state: tuple, contexts: np.ndarray, wanted: np.ndarray, enough: float, chances: np.ndarray) -> None:
    """Fill chances [256] by method D with exclusion. `contexts` has each order's row, or -1 if it is new.

    It stops early once the wanted bytes have their chances and the others have less than `enough` between them.
    """
    (tree, full, _), escape, offered = state, 1.0, 0
    for order in range(len(contexts)):  # touched together, the rows come from memory side by side
        chances[order] = tree[tree[max(contexts[order], 0), FIRST_CHILD], COUNT]
    chances.fill(0)
    for order in range(len(contexts) - 1, -1, -1):
        row, total = contexts[order], 0.0
        if row < 0 or tree[row, CHILDREN] == offered:  # a longer context's symbols are all among a shorter one's
            continue
        first, size = np.uint64(tree[row, FIRST_CHILD]), np.uint64(tree[row, CHILDREN])
        if order < 2:
            short = tree[row, SYMBOL] if order else 256
            for byte in range(256):
                total += full[short, byte] * (chances[byte] == 0)
            for byte in range(256):
                chances[byte] += max(2 * full[short, byte] - 1, 0.0) * (chances[byte] == 0) * (escape / (2 * total))
        else:
            for child in range(first, first + size):
                total += tree[child, COUNT] * (chances[np.uint8(tree[child, SYMBOL])] == 0)
            for child in range(first, first + size):
                symbol = np.uint8(tree[child, SYMBOL])
                chances[symbol] += (2 * tree[child, COUNT] - 1) * (chances[symbol] == 0) * (escape / (2 * total))
        escape, offered = escape * (tree[row, CHILDREN] - offered) / (2 * total), tree[row, CHILDREN]
        known = 0
        while known < len(wanted) and chances[wanted[known]]:
            known += 1
        if known == len(wanted) and escape < enough:
            return
    for byte in range(256):
        chances[byte] += (chances[byte] == 0) * (escape / max(256 - offered, 1))


@native(_nrt=False)
def ppm_follow(state: tuple, contexts: np.ndarray, byte: int, count: bool) -> None:
    """Move the contexts on by one byte, counting it if asked to. Row 0's unused count holds the last row in use."""
    tree, full, places = state
    for order in range(len(contexts) - 1, -1, -1):  # longest first, since a row may move when its parent grows
        row, child = contexts[order], -1
        if row >= 0 and (count or order + 1 < len(contexts)):
            first, size = tree[row, FIRST_CHILD], tree[row, CHILDREN]
            short = tree[row, SYMBOL] if order else 256
            child = first + (places[short, byte] if order < 2 else 0)
            while child < first + size and tree[child, SYMBOL] != byte:
                child += 1
            if child == first + size and not count:
                child = -1
            elif child == first + size:
                if size & (size - 1) == 0:  # full, since room doubles
                    free = tree[0, COUNT] + 1
                    for moved in range(4 * size):
                        tree[free + moved // 4, moved % 4] = tree[first + moved // 4, moved % 4]
                    tree[row, FIRST_CHILD], child, tree[0, COUNT] = free, free + size, free + max(0, 2 * size - 1)
                tree[row, CHILDREN], tree[child, SYMBOL] = size + 1, byte
            if count:
                tree[child, COUNT] += 1
                if order < 2:
                    full[short, byte], places[short, byte] = full[short, byte] + 1, child - tree[row, FIRST_CHILD]
        if order + 1 < len(contexts):
            contexts[order + 1] = child


@native(fastmath=True, error_model="numpy", _nrt=False)
def walk_ppm(state: tuple, scratch: tuple, trie: tuple, targets: np.ndarray, rule: tuple, found: tuple) -> None:
    """At each fork on a target's path, PPM's share for the edge taken, and its confidence. Then count the target."""
    (advance, threshold), (shares, confident, alone) = rule, found
    spellings, edges, edge_bytes, edge_forks, fork_starts = trie
    contexts, ahead, chances, edge_chances, known_at, fork_totals, fork_tops = scratch
    for i, a in np.ndindex(targets.shape):
        token, passed = targets[i, a], 0
        for order in range(len(contexts)):
            ahead[order] = contexts[order]
        for depth in range(spellings.shape[1]):
            byte, edge = spellings[token, depth], edges[token, depth]
            if byte < 0:
                break
            if depth:
                ppm_follow(state, ahead, spellings[token, depth - 1], False)
            fork = edge_forks[edge]
            fresh = edge >= 0 and known_at[fork] != i  # alternatives share their forks
            if fresh or advance:
                siblings = edge_bytes[fork_starts[fork] : fork_starts[fork + 1]]
                ppm_predict(state, ahead, siblings if fresh else spellings[token, depth:][:1], threshold, chances)
                alone[i] -= math.log(chances[byte])
            if fresh:
                total, top = 0.0, 0
                for other in range(256):
                    top = max(top, int(np.float32(chances[other]).view(np.int32)))  # as integers, the maximum is SIMD
                for sibling in range(np.uint64(fork_starts[fork]), np.uint64(fork_starts[fork + 1])):
                    edge_chances[sibling] = chances[np.uint8(edge_bytes[sibling])]
                    total += edge_chances[sibling]
                known_at[fork], fork_totals[fork], fork_tops[fork] = i, total, np.int32(top).view(np.float32)
            if edge >= 0:
                shares[i, a, passed] = edge_chances[edge] / fork_totals[fork]
                confident[i, a, passed], passed = fork_tops[fork] >= np.float32(threshold), passed + 1
        for depth in range(spellings.shape[1] * advance):
            if spellings[token, depth] >= 0:
                ppm_follow(state, contexts, spellings[token, depth], True)


@native(error_model="numpy")
def mix_along_paths(ours: np.ndarray, models: np.ndarray, weights: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """p' / p [n, A, scales], from each fork's two shares and PPM's weight there, [n, A, forks]."""
    ratios = np.ones((len(ours), ours.shape[1], len(scales)))
    for i, a, fork in np.ndindex(ours.shape):
        if ours[i, a, fork]:
            ratio = np.float64(ours[i, a, fork]) / models[i, a, fork]
            for k in range(len(scales)):
                ratios[i, a, k] *= 1 - scales[k] * weights[i, a, fork] + scales[k] * weights[i, a, fork] * ratio
    return ratios


class PPM(Scorer):
    """At each fork of the token trie, mixes the model's choice of the next byte with PPM-D's."""

    asks_model = False

    def __init__(self, setup: ScorerSetup) -> None:
        self.score, self.trie = setup.score, TokenTrie.build(setup.spellings)
        self.tree, self.full = np.zeros((1, 4), np.int32), (np.zeros((257, 256)), np.zeros((257, 256), np.uint8))
        self.contexts = np.array([0] + [-1] * self.score.ppm_order)
        self.scales, self.alone_nats = Hedge(len(LEARNT_SCALES)), 0.0
        edges, self.limit = self.trie.edges, self.score.ppm_subset_tokens or setup.capacity
        paths = rectangle([path[path >= 0] for path in edges], -1)  # [V, most forks]
        under_edge = np.nonzero(edges >= 0)[0][np.argsort(edges[edges >= 0], kind="stable")]
        edge_starts = np.append(0, np.bincount(edges[edges >= 0]).cumsum()[:-1])
        arrays = paths, under_edge, edge_starts, self.trie.edge_forks, self.trie.fork_starts[:-1]
        self.paths, *self.sums = (torch.from_numpy(array).long().to(setup.device) for array in arrays)

    def look_up(self, block: Block) -> Facts:
        shape = (*block.targets.shape, self.paths.size(1))
        found = np.zeros(shape, np.float32), np.zeros(shape, bool), np.zeros(len(block.targets))
        stop = min(len(block.targets), self.limit - block.begin)
        for at in range(0, stop, 256):
            part = slice(at, min(at + 256, stop))
            used = int(self.tree[0, COUNT]) + 1
            if (room := used + 256 * self.trie.spellings.shape[1] * len(self.contexts) * 256) > len(self.tree):
                self.tree, old = np.zeros((2 * room, 4), np.int32), self.tree
                self.tree[:used] = old[:used]
            state, rule = (self.tree, *self.full), (block.advance, self.score.ppm_conf_threshold)
            by_fork = np.full((3, len(self.trie.fork_starts)), -1.0)
            scratch = self.contexts, self.contexts.copy(), np.empty(256), np.empty(len(self.trie.edge_bytes)), *by_fork
            walk_ppm(state, scratch, (*self.trie,), block.targets[part], rule, tuple(x[part] for x in found))
        self.alone_nats += block.advance * found[2].sum()
        return {"shares": found[0], "confident": found[1]}

    def observe(self, log_probs: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        """The model's own share for each edge on the targets' paths. Masses are sums, so that none cancels to 0."""
        under_edge, edge_starts, edge_forks, fork_starts = self.sums
        every_edge, shares = torch.arange(len(edge_forks), device=targets.device), []
        for rows, paths in zip(log_probs.split(4096), self.paths[targets].flatten(1).split(4096), strict=True):
            masses = F.embedding_bag(under_edge, rows.T.contiguous().exp().clamp_min(1e-35), edge_starts, mode="sum")
            totals, edges = F.embedding_bag(every_edge, masses, fork_starts, mode="sum"), paths.clamp_min(0)
            shares.append(masses.T.gather(1, edges) / totals.T.gather(1, edge_forks[edges]))
        return torch.cat(shares)

    def replay(self, block: Block, facts: Facts, observed: Tensor, own: np.ndarray) -> dict[str, np.ndarray]:
        score, shares = self.score, facts["shares"]
        weights = np.where(facts["confident"], 1 - score.ppm_lambda_lo, 1 - score.ppm_lambda_hi)
        scales = LEARNT_SCALES if score.ppm_learnt_weight else np.ones(1)
        gains = np.log(mix_along_paths(shares, as_doubles(observed).reshape(shares.shape), weights, scales))
        return {"ppm": self.scales.mix(gains, block) if score.ppm_learnt_weight else gains[..., 0]}


@native()
def trailing_means(values: np.ndarray, means: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """[n, rates, columns]: moving averages of the rows before each row. `means` moves on in place."""
    before = np.empty((len(values), *means.shape), np.float32)
    for i in range(len(values)):
        for r in range(len(rates)):
            for c in range(values.shape[1]):
                before[i, r, c] = means[r, c]
                means[r, c] += rates[r] * (values[i, c] - means[r, c])
    return before


class Evidence(NamedTuple):
    """What the mixer knows of n positions before their targets, for K choices and C contexts."""

    ids: Tensor  # [n, 1 + K]: the last token, then the choices
    model: Tensor  # [n, K + 2]: ln p of each choice and of the rest, then the entropy
    in_document: Tensor  # [n]
    lately: Tensor  # [n, rates, 2 + C]: moving averages of the model's surprise and of each context's hits
    facts: Tensor  # [n, 5, C]: seen, distinct, top_count, run, age
    counts: Tensor  # [n, K, C]: how often each choice had followed

    @property
    def left(self) -> Tensor:
        """[n, C]: how often a token of the rest had followed."""
        return self.facts[:, 0] - self.counts.sum(1, dtype=torch.int32)

    def excess(self) -> Tensor:
        """[n, K, C]: by how many nats a choice's count exceeds what the model expects."""
        return self.counts.log1p() - (self.model[:, :-2, None].exp() * self.facts[:, :1]).log1p()

    def features(self) -> tuple[Tensor, Tensor]:
        """Of each position [n, 8C + 4 + lately] and each choice [n, K, 2C + 2], all of a size near 1."""
        (seen, distinct, top, run, age), left = self.facts.float().unbind(1), self.left.float()
        log_p, log_rest, entropy = self.model[:, :-2, None].clamp_min(-20), self.model[:, -2:-1], self.model[:, -1:]
        position = [seen.sign(), 0.3 * seen.log1p(), 0.5 * run.log1p(), seen.sign() * (1.5 - age.log1p() / 10)]
        position += [count / (seen + 0.5) for count in (left, distinct, top)]
        position += [left.log1p() - (log_rest.exp() * seen).log1p(), self.lately.flatten(1)]
        position += [entropy / 2, log_rest / 2, log_p[:, 0], self.in_document[:, None].log1p() / 2]
        choices = [0.4 * self.counts.log1p(), self.excess(), log_p / 2, 2 * log_p.exp()]
        return torch.cat(position, 1), torch.cat(choices, 2)


class MixerNetwork(nn.Module):
    """Shifts the logits of the mixer's parts. It learns in batches that depend on the position in the stream alone."""

    WIDE, NARROW, TOKEN_ROWS, RATE, BETAS = 64, 32, 8192, 0.012, (0.5, 0.999)
    FIRST_BATCH, LAST_BATCH, GROWTH = 256, 32768, 384  # in between, a batch is 1 / GROWTH of the positions before it

    def __init__(self, contexts: int, memories: int, device: torch.device) -> None:
        super().__init__()
        wide, narrow, sizes = self.WIDE, self.NARROW, (8 * contexts + 4 + memories, 2 * contexts + 2)
        self.position, self.choice = nn.Linear(sizes[0], wide), nn.Linear(sizes[1], narrow)
        self.spread, self.pool = nn.Linear(wide, narrow), nn.Linear(wide + narrow, wide)
        self.boost, self.gates = nn.Linear(narrow, 1), nn.Linear(wide, 1 + contexts)
        self.last, self.guess, self.token = (nn.Embedding(self.TOKEN_ROWS, size) for size in (wide, wide, narrow))
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        generator = torch.Generator().manual_seed(0)
        for layer in (self.position, self.choice, self.spread, self.pool):
            nn.init.normal_(layer.weight, std=layer.in_features**-0.5, generator=generator)
        self.optimizer = torch.optim.Adam(self.to(device).parameters(), betas=self.BETAS, fused=True)
        self.centres, self.sums = ([torch.zeros(size, device=device) for size in sizes] for _ in range(2))
        self.steps, self.learnt, self.batch, self.due = 0, 0, self.FIRST_BATCH, self.FIRST_BATCH

    def forward(self, evidence: Evidence) -> Tensor:
        """[n, K + 1 + C]"""
        (position, choices), rows = evidence.features(), evidence.ids % self.TOKEN_ROWS
        if torch.is_grad_enabled():  # features are centred on the means of earlier batches
            self.sums[0] += position.sum(0)
            self.sums[1] += choices.sum(0).mean(0)
        state = F.silu(self.position(position - self.centres[0]) + self.last(rows[:, 0]) + self.guess(rows[:, 1]))
        each = F.silu(self.choice(choices - self.centres[1]) + self.token(rows[:, 1:]) + self.spread(state)[:, None])
        state = state + F.silu(self.pool(torch.cat([state, each.mean(1)], 1)))
        shifts = torch.cat([self.boost(each)[..., 0], 2 * self.gates(state)], 1)
        return shifts.nan_to_num().clamp(-30, 30)  # whatever the weights have become, p' is a distribution

    def learn(self, gains: Tensor) -> None:
        """From at most the `due` positions that complete the batch."""
        (-gains.sum() / self.batch).backward()
        self.learnt, self.due = self.learnt + len(gains), self.due - len(gains)
        if not self.due:
            self.optimizer.param_groups[0]["lr"] = self.RATE * (1 + self.steps / 20) ** -0.5
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.steps += 1
            for centre, total in zip(self.centres, self.sums, strict=True):
                centre.lerp_(total / self.batch, max(0.02, 1 / self.steps))
                total.zero_()
            self.batch = self.due = min(max(self.FIRST_BATCH, self.learnt // self.GROWTH), self.LAST_BATCH)


class Mixer(Scorer):
    """p' is a softmax over parts that are each a distribution: each of the model's K likeliest tokens (its choices),
    the model on the other tokens (the rest), and each context's counts of the rest.
    """

    # A context is the last so many tokens; or the model's first choice; or none, counting only the surprising targets.
    IN_DOCUMENT = ("tokens", 0), ("tokens", 1), ("tokens", 2), ("tokens", 4), ("guess", 1), ("surprises", 0)
    IN_STREAM = *(("tokens", length) for length in (0, 1, 2, 3, 5, 12)), ("guess", 1)
    CHOICES, SURPRISE_NATS, GATE, SCALES, MEMORY_RATES = 8, 8.0, -5.0, np.array([0, 0.3, 1]), np.array([1, 0.1, 0.01])
    UNLEARNT = (0, 0.12, 0.28, 0.63, 0.05, -0.09), (-2.1, 0.5, 1, 2.6, 0.1, -0.5)  # document scope's boosts and gates

    def __init__(self, setup: ScorerSetup) -> None:
        stream = setup.score.ngram_scope == "stream"
        self.contexts: list[tuple[str, int, Counts | None]] = [(*context, None) for context in self.IN_DOCUMENT]
        self.contexts += [(*context, Counts(setup.capacity)) for context in self.IN_STREAM if stream]
        self.guesses, self.surprises = np.zeros(setup.capacity, np.uint16), np.zeros(setup.capacity, np.int32)
        self.memory, self.hedge = np.zeros((len(self.MEMORY_RATES), 2 + len(self.contexts))), Hedge(len(self.SCALES))
        self.network = MixerNetwork(len(self.contexts), self.memory.size, setup.device) if stream else None

    def observe(self, log_probs: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        """The choices, and then Evidence.model."""
        (best, choices), probs = log_probs.topk(self.CHOICES), log_probs.exp()
        entropy = -(probs * log_probs).sum(1, keepdim=True)
        rest = probs.scatter_(1, choices, 0).sum(1, keepdim=True).clamp_min(1e-37)  # 1 - sum would cancel
        return torch.cat([choices, best, rest.log(), entropy], 1)

    def consult(self, context: tuple[str, int, Counts | None], block: Block) -> np.ndarray:
        """[n, 5 + alternatives]: Evidence.facts of one context, and how often each alternative had followed it."""
        kind, length, table = context
        past = 0 if table else int(block.in_document()[0])
        tokens, start, end = block.tokens, block.begin - past, len(block.tokens)
        keys = ngram_keys(self.guesses[:end] if kind == "guess" else tokens, start, length) | np.uint64(1)
        followers = np.append(tokens[start + 1 :], block.targets[-1, 0])
        taught = self.surprises[start:end] if kind == "surprises" else followers
        if not table:  # a small new one, which first catches up with the open document
            tokens, table = tokens[start:], Counts(end - start)
            keys += np.cumsum(tokens == BOS, dtype=np.uint64) * HASH_MULTIPLIER
            keys[distances_from_bos(tokens, 0) < length] = 0
            table.walk(keys[:past], Block(tokens[:past], taught[:past, None]))
        asked = Block(tokens, np.column_stack([taught[past:], block.targets]), block.advance)
        known, counts = table.walk(keys[past:], asked)
        age = np.arange(asked.begin, len(tokens), dtype=np.int32) - known["last_at"]
        return np.column_stack([known["seen"], known["distinct"], known["top_count"], known["run"], age, counts[:, 1:]])

    def read_tables(self, block: Block, observed: Tensor, own: np.ndarray) -> tuple[Evidence, Tensor]:
        """Also the targets' counts [n, A, C]. The tables wait until now, since they are asked about the choices."""
        k, here = self.CHOICES, slice(block.begin, len(block.tokens))
        choices, entropy = observed[:, :k].int().cpu().numpy(), as_doubles(observed[:, -1])
        asked = block._replace(targets=np.concatenate([block.targets, choices], 1, dtype=np.int32))
        self.guesses[here] = choices[:, 0]
        self.surprises[here] = np.where(own[:, 0] < -self.SURPRISE_NATS, asked.targets[:, 0], -1)
        found = list(in_threads(lambda context: self.consult(context, asked), self.contexts, block.threads))
        outcomes = np.stack([(own[:, 0] + entropy) / 2, own[:, 0] / 3, *(rows[:, 5] > 0 for rows in found)])
        lately = trailing_means(outcomes.T, self.memory if block.advance else self.memory.copy(), self.MEMORY_RATES)
        arrays = np.column_stack([block.tokens[here], choices]), block.in_document(), lately, *found
        ids, in_document, recent, *each = (torch.from_numpy(array).to(observed.device) for array in arrays)
        facts, targets, counts = torch.stack(each, 2).split([5, own.shape[1], k], 1)
        return Evidence(ids, observed[:, k:].float(), in_document, recent, facts, counts), targets

    def gains(self, evidence: Evidence, targets: Tensor, counts: Tensor, own: Tensor) -> Tensor:
        log_rest, left = evidence.model[:, -2:-1], evidence.left
        if self.network:
            shifts = self.network(evidence)
        else:
            boosts, gates = own.new_tensor(self.UNLEARNT)
            shifts = torch.cat([evidence.excess() @ boosts, F.pad(gates, (1, 0)).expand(len(own), -1)], 1)
        priors = torch.cat([evidence.model[:, :-1], self.GATE + (left / (evidence.facts[:, 0] + 0.5)).log()], 1)
        weights = (priors + shifts).double().softmax(1)[:, None].split([self.CHOICES, 1, len(self.contexts)], 2)
        # Only now the targets [n, A], which pick a probability from each part.
        chosen = targets[..., None] == evidence.ids[:, None, 1:]
        of_model = weights[1][..., 0] * (own.double() - log_rest).exp()
        of_counts = (weights[2] / left.clamp_min(1)[:, None] * counts).sum(2)
        return torch.where(chosen.any(2), (weights[0] * chosen).sum(2), of_model + of_counts).log() - own

    def replay(self, block: Block, facts: Facts, observed: Tensor, own: np.ndarray) -> dict[str, np.ndarray]:
        (evidence, counts), network = self.read_tables(block, observed, own), self.network
        targets, log_p = counts.new_tensor(block.targets.astype(np.int32)), evidence.model.new_tensor(own)
        rows, parts = slice(0, 0), []
        while rows.stop < len(own):  # a piece ends where its batch does, however the stream was cut into blocks
            rows = slice(rows.stop, rows.stop + (network.due if network else len(own)))
            with torch.set_grad_enabled(block.advance):
                gains = self.gains(Evidence(*(x[rows] for x in evidence)), targets[rows], counts[rows], log_p[rows])
                parts.append(gains.detach() * (not network or network.steps > 0))  # untaught, it is the model
                if network and block.advance:
                    network.learn(gains)
        diluted = np.log1p(np.expm1(as_doubles(torch.cat(parts)).clip(-30))[..., None] * self.SCALES)
        return {"mixer": self.hedge.mix(diluted, block, None if network else block.in_document())}


# ======================================================================================================================
# 11. Evaluation
# ======================================================================================================================

PHASE_STEP_TOKENS, PHASE_LR, PHASE_MOMENTUM = 32768, 0.001, 0.9
STRETCH_SHARE = 0.15  # of the documents that remain
PASSED_BACK_BATCHES = 8
# Token passes in a batch. In one, the contest's 32 longest documents would hold up the replay for half the evaluation.
MOST_BATCH_PASSES = 1 << 25


class Chunk(NamedTuple):
    """One step through a document: read its inputs first to end, and score its targets begin to end."""

    first: int
    begin: int
    end: int


class Step(NamedTuple):
    """One chunk of a batch."""

    chunk: Chunk
    live: int  # the first so many documents are run
    learners: int  # the first so many go on, and so learn from the chunk


def adapter_step(weights: Tensor, squares: Tensor, grad: Tensor, rule: Tensor) -> None:
    """AdamW without momentum. `rule` holds numbers that change from step to step, so that nothing recompiles."""
    lr, kept, beta, bias_correction = rule
    squares.lerp_(grad.float().square(), 1 - beta)
    weights.mul_(kept).addcdiv_(grad, (squares / bias_correction).sqrt_().add_(1e-10).div_(-lr))


class KeyValueCache:
    """One visit's keys and values [2, B, T, G, E] in one step: those of earlier tokens, and then those of all."""

    def __init__(self, earlier: Tensor | None) -> None:
        self.earlier = earlier
        self.latest: Tensor | None = None

    def extend(self, new: Tensor) -> Tensor:
        pairs = new if self.earlier is None else torch.cat([self.earlier, new], 2)
        self.latest = pairs.detach()
        return pairs


class Adapters:
    """LoRA adapters for a batch of documents. A document's are one flat row: every A, then every B."""

    def __init__(self, model: GPT, visits: Sequence[int], settings: Settings, runtime: Runtime, compiled: bool) -> None:
        shape, score, rank = model.shape, settings.score, settings.score.ttt_lora_rank
        self.score, self.runtime, self.model, self.visits = score, runtime, model, visits
        outputs = {
            "query": shape.model_dim * score.ttt_q_lora,
            "key": shape.kv_dim * score.ttt_k_lora,
            "value": shape.kv_dim * score.ttt_v_lora,
            "attn_out": shape.model_dim * score.ttt_o_lora,
            "mlp_down": shape.model_dim * score.ttt_mlp_lora,
        }
        sites = [(visit, name, size) for visit in range(len(visits)) for name, size in outputs.items() if size]
        self.sites = [*sites, (len(visits), "embedding", shape.vocab_size)]
        self.shapes = [(rank, shape.model_dim)] * len(self.sites) + [(size, rank) for _, _, size in self.sites]
        self.sizes = [rows * columns for rows, columns in self.shapes]
        self.a_size = sum(self.sizes[: len(self.sites)])
        self.bound, self.seed = shape.model_dim**-0.5, settings.run.seed
        self.sequence = torch.zeros(0, device=runtime.device)
        self.warm_a: Tensor | None = None
        self.scale = self.sequence.new_full((), score.ttt_lora_alpha / rank)
        self.step: Any = torch.compile(adapter_step, dynamic=True, fullgraph=True) if compiled else adapter_step

    def start_a(self, document: int) -> Tensor:
        """Document i starts from the seeded sequence at offset i, whatever its batch, its rank or the device."""
        if len(self.sequence) < self.a_size + document:
            values = np.random.default_rng(self.seed).uniform(-self.bound, self.bound, 2 * (self.a_size + document))
            self.sequence = self.runtime.upload(values.astype(np.float32))
        return self.sequence[document : document + self.a_size] if self.warm_a is None else self.warm_a

    def reset(self, documents: Sequence[int]) -> None:
        self.weights = F.pad(torch.stack(list(map(self.start_a, documents))), (0, sum(self.sizes) - self.a_size))
        self.squares, self.count = torch.zeros_like(self.weights), 0
        self.frozen = [cast(Layer, layer).matrices(self.model.dtype) for layer in self.model.layers]
        self.past: list[Any] = []  # by visit, keys and values up to the chunk
        self.caches: list[KeyValueCache] = []  # by visit, of the chunk that is being scored

    def attach(self, live: int, earlier: int, cached: int) -> list[Taps]:
        """Taps for each visit and for the head. The cache gives the first `cached` of the `earlier` tokens."""
        self.attached = self.weights[:live].to(self.model.dtype).detach().requires_grad_()
        parts = self.attached.split(self.sizes, 1)
        factors = [part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)]
        adapters: list[dict[str, tuple[Tensor, Tensor]]] = [{} for _ in range(len(self.visits) + 1)]
        for (visit, name, _), a, b in zip(self.sites, factors, factors[len(self.sites) :], strict=False):
            adapters[visit][name] = (a, b)
        self.caches = []
        taps = []
        for visit, index in enumerate(self.visits):
            with_cached = None
            if self.score.ttt_caches:
                # Contiguous, since a compiled layer would take other strides for another graph.
                pairs = self.past[visit][:, :live, -earlier:][:, :, :cached].contiguous() if cached else None
                self.caches.append(KeyValueCache(pairs))
                with_cached = self.caches[-1].extend
            taps.append(Taps(adapters[visit], self.scale, with_cached=with_cached, frozen=self.frozen[index]))
        return [*taps, Taps(adapters[-1], self.scale)]

    def learn(self, log_probs: Tensor, targets: Tensor) -> None:
        """One step for each of the first documents, on its own targets [documents, chunk], which have been scored."""
        score, (n, size) = self.score, targets.shape
        # A gradient's noise grows as the root of the chunk, so this keeps the second moment and a token's weight level.
        root = (size / score.ttt_chunk_size) ** 0.5
        loss = log_probs[:n].gather(-1, targets[..., None]).sum() * (-root / size)
        self.count += 1
        self.past = [cache.latest for cache in self.caches]
        lr, beta = score.ttt_lora_lr * root, score.ttt_beta2
        rule = np.array([lr, 1 - lr * root * score.ttt_weight_decay, beta, 1 - beta**self.count], np.float32)
        (grad,) = torch.autograd.grad(loss, self.attached)
        self.step(*(x[:n].flatten().detach() for x in (self.weights, self.squares, grad)), self.runtime.upload(rule))


class Record:
    """What the scorers keep of each position of a batch, on the device."""

    def __init__(self, tokens: Tensor, scorers: Scorers, queries: Sequence[Tensor], vocab_size: int) -> None:
        self.tokens, self.scorers, self.queries = tokens, scorers, queries
        sample = self.observe(tokens.new_zeros(1, vocab_size).float(), tokens.new_zeros(1))
        self.widths = [observed.size(1) for observed in sample]

    def open_batch(self, positions: Tensor) -> None:
        """`positions` are the batch's targets, in rising order."""
        self.positions = positions
        self.kept = torch.zeros(len(positions) + 1, sum(self.widths), device=positions.device)  # a row for the padding
        self.times_scored = self.kept.new_zeros(len(positions))

    def observe(self, log_probs: Tensor, at: Tensor) -> list[Tensor]:
        queries = [ids[at].long() & 0xFFFF for ids in self.queries]
        return self.scorers.observe(log_probs, self.tokens[at + 1, None], queries)  # the first look at the targets

    def keep(self, log_probs: Tensor, at: Tensor, real: Tensor) -> None:
        rows = torch.searchsorted(self.positions, at)
        self.kept.index_copy_(0, rows.where(real, len(self.positions)), torch.cat(self.observe(log_probs, at), 1))
        self.times_scored.index_add_(0, rows, real.float())

    def close_batch(self) -> Tensor:
        """On the host, a row for each target: how often it was scored, and then what was kept."""
        return torch.cat([self.times_scored[:, None], self.kept[:-1]], 1).cpu()


def longest_first(documents: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return documents[np.argsort(-lengths[documents], kind="stable")]


class Stretch(NamedTuple):
    """Consecutive documents, which the scorers can replay once these jobs and all earlier ones are done."""

    documents: range
    jobs: range


class Schedule(NamedTuple):
    """The model's work in the order in which ranks take it. It does not depend on the number of ranks."""

    batches: list[np.ndarray]  # by job: its documents, longest first
    stretches: list[Stretch]
    phases: list[Stretch]  # all ranks meet between two


class Replay:
    """What rank 0 does between its batches: run the scorers over each stretch that the ranks have finished."""

    def __init__(self, split: Split, schedule: Schedule, record: Record, facts: list[Facts], queue: JobQueue) -> None:
        self.split = split
        self.batches = schedule.batches
        self.remaining = list(schedule.stretches)
        self.record = record
        self.facts = facts
        self.queue = queue
        self.arrived: dict[int, Tensor] = {}  # by document, its rows of Record.close_batch
        self.nats: dict[str, np.ndarray] = {}  # by scorer, [N]
        self.replayed = 0  # targets
        self.seconds = 0.0
        self.fault = ""  # raised at the end, since the other ranks wait until their results are collected

    def catch_up(self, wait: bool) -> None:
        while self.remaining and (wait or self.queue.done(self.remaining[0].jobs)):
            stretch = self.remaining.pop(0)
            for job in stretch.jobs:
                self.collect(job)
            started = time.perf_counter()
            self.advance(torch.cat([self.arrived.pop(document) for document in stretch.documents]))
            self.seconds += time.perf_counter() - started

    def collect(self, job: int) -> None:
        documents = np.sort(self.batches[job])
        lengths = self.split.lengths[documents].tolist()
        rows = self.queue.collect(job, (sum(lengths), 1 + sum(self.record.widths)))
        self.arrived.update(zip(documents.tolist(), rows.split(lengths), strict=True))

    def advance(self, rows: Tensor) -> None:
        if not (rows[:, 0] == 1).all():
            self.fault = "Some targets were not scored exactly once. This is a fault in train_gpt.py."
        elif not rows.sum().isfinite():
            self.fault = "Some scores are not finite. If TTT is on, lower TTT_LORA_LR."
        if self.fault:
            return
        here = slice(self.replayed, self.replayed + len(rows))
        block = Block(self.split.tokens[: here.stop], self.split.tokens[1:, None][here])
        facts = [{name: fact[here] for name, fact in known.items()} for known in self.facts]
        observed = rows.to(self.record.tokens.device)[:, 1:].split(self.record.widths, 1)
        for name, losses in self.record.scorers.replay(block, facts, observed).items():
            if name not in self.nats:
                self.nats[name] = np.empty(len(self.split.target_bytes))
            self.nats[name][here] = losses[:, 0]
        self.replayed = here.stop


class Evaluator:
    """The one scoring loop: documents side by side, a chunk at a time, each chunk scored before it is learnt from."""

    def __init__(self, model: GPT, looped: bool, settings: Settings, runtime: Runtime, spellings: Sequence[bytes]):
        score = self.score = settings.score
        self.visits, self.runtime, self.spellings = model.shape.visits(looped), runtime, spellings
        self.window = score.ttt_eval_seq_len if score.ttt_enabled else score.eval_seq_len
        self.recompute = score.ttt_recompute if score.ttt_caches else self.window
        self.compiled = score.ttt_enabled and runtime.flash and runtime.compiles(repays_on_cpu=False)
        # One graph for each kind of layer, at any batch and window.
        self.compiled_layer = torch.compile(Layer.forward, dynamic=True, fullgraph=True) if self.compiled else None
        self.memory = min(gather(runtime.memory))  # all ranks must form the same batches
        phases, prefix = score.phased_ttt_num_phases, score.phased_ttt_prefix_docs * score.ttt_enabled
        self.phase_ends = sorted({prefix * phase // phases for phase in range(1, phases + 1)} - {0})  # in documents
        self.model = copy.deepcopy(model) if self.phase_ends else model
        self.adapters = None
        if score.ttt_enabled:
            self.adapters = Adapters(self.model, self.visits, settings, runtime, self.compiled)

    def chunk_size(self, position: int) -> int:
        """By the position alone, since where a document ends is in the future."""
        score = self.score
        if not score.ttt_enabled:
            return score.eval_stride if position and score.eval_stride else self.window
        grown = min(int(score.ttt_chunk_growth * position), score.ttt_max_chunk, self.window)
        return max(score.ttt_chunk_size, grown - grown % 8)

    def chunks(self) -> Iterator[Chunk]:
        end = 0
        while True:
            begin, end = end, end + self.chunk_size(end)
            yield Chunk(max(0, end - self.window), begin, end)

    def work(self, lengths: np.ndarray) -> np.ndarray:
        """How many tokens the model reads to score documents of these lengths."""
        longest = lengths.max()
        first, begin, end = np.array(list(itertools.takewhile(lambda chunk: chunk.begin < longest, self.chunks()))).T
        last = np.searchsorted(begin, lengths) - 1
        return (end - np.maximum(first, begin - self.recompute)).cumsum()[last] - (end[last] - lengths)

    def batches(self, lengths: np.ndarray, documents: np.ndarray) -> list[np.ndarray]:
        """Documents of similar length together, longest first, as many as fit in memory."""
        token_bytes = activation_bytes(self.model.shape, self.model.dtype, self.compiled)
        adapter_bytes = 24 * sum(self.adapters.sizes) if self.adapters else 0  # weights, moment, gradient, temporaries
        order, batches = longest_first(documents, lengths), []
        while len(order):
            window = min(self.window, lengths[order[0]])
            run = min(window, self.recompute + self.chunk_size(lengths[order[0]]))
            document_bytes = (run + (window - run) / 4) * token_bytes + adapter_bytes  # cached tokens are light
            fitting = int(self.memory / document_bytes)
            candidates = order[: max(1, min(fitting, self.score.ttt_batch_size))]
            quick = np.searchsorted(self.work(lengths[candidates]).cumsum(), MOST_BATCH_PASSES, "right")
            batch, order = np.split(order, [max(1, int(quick))])
            batches.append(batch)
        return batches

    def stretches(self, lengths: np.ndarray, begin: int, end: int) -> list[tuple[range, np.ndarray]]:
        """Documents `begin` to `end` in stretches, each with the documents that the model scores in its turn.

        Stretches shrink, so that each one's replay hides behind the later ones and little is left at the end. Each
        passes its longest documents back to the one before it, where they have the time that their many steps take.
        """
        batch_size = self.score.ttt_batch_size
        bounds = [begin]
        overlaps = end == len(lengths) and self.score.scorers != ("control",)  # an earlier phase hides behind the next
        while overlaps and end - bounds[-1] >= 2 * batch_size:
            bounds.append(bounds[-1] + max(batch_size, int(STRETCH_SHARE * (end - bounds[-1]))))
        stretches = []
        passed_back = np.zeros(0, np.int64)
        for first, stop in reversed(list(itertools.pairwise([*bounds, end]))):
            pool = longest_first(np.concatenate([np.arange(first, stop), passed_back]), lengths)
            count = 0 if first == begin else min(PASSED_BACK_BATCHES * batch_size, len(pool) // 2)
            passed_back = pool[:count]
            stretches.append((range(first, stop), pool[count:]))
        return stretches[::-1]

    def schedule(self, lengths: np.ndarray) -> Schedule:
        schedule = Schedule([], [], [])
        count = len(lengths)
        for begin, end in itertools.pairwise([0, *(end for end in self.phase_ends if end < count), count]):
            phase_start = len(schedule.batches)
            for documents, scored in self.stretches(lengths, begin, end):
                first_job = len(schedule.batches)
                schedule.batches.extend(self.batches(lengths, scored))
                schedule.stretches.append(Stretch(documents, range(first_job, len(schedule.batches))))
            schedule.phases.append(Stretch(range(begin, end), range(phase_start, len(schedule.batches))))
        return schedule

    def run_layer(self, layer: Layer, x: Tensor, lane: Any, shared: Shared, taps: Taps) -> tuple[Tensor, Tensor | None]:
        """A few graphs serve all of TTT: sizes of 1, which would each need more, run uncompiled."""
        if self.compiled_layer and torch.is_grad_enabled() and 1 not in (*x.shape, shared.layout.cached):
            return self.compiled_layer(layer, x if x.requires_grad else x.detach().requires_grad_(), lane, shared, taps)
        return layer.forward(x, lane, shared, taps)

    def predict(self, ids: Tensor, scored: int) -> Tensor:
        """ln p [B, scored, V] after each of the last inputs of ids [B, T]. It changes nothing."""
        earlier, taps = ids.size(1) - scored, [NO_TAPS] * (len(self.visits) + 1)
        layout = Layout(torch.arange(ids.size(1), device=ids.device)[None], cached=max(0, earlier - self.recompute))
        if self.adapters:
            taps = self.adapters.attach(len(ids), earlier, layout.cached)
        state = self.model(ids, layout, self.visits, taps, self.run_layer)
        return self.model.logits(state[:, -scored:], taps[-1]).log_softmax(-1)

    def steps(self, lengths: np.ndarray) -> Iterator[Step]:
        """Of a batch. Its documents come longest first, so those that go on are always the first ones."""
        longest = int(lengths[0])
        for first, begin, end in itertools.takewhile(lambda chunk: chunk.begin < longest, self.chunks()):
            live = int((lengths > begin).sum())
            live = min(max(live, 1 + self.compiled), len(lengths))  # a finished document rides along: see run_layer
            learners = int((lengths > end).sum()) if self.adapters else 0
            yield Step(Chunk(first, begin, min(end, longest)), live, learners)

    def take_step(self, step: Step, starts: Tensor, ends: Tensor, record: Record) -> None:
        """Score a chunk of the documents that lie from `starts` to `ends` [B, 1], and only then learn from it."""
        (first, begin, end), live, learners = step
        wanted = starts[:live] + torch.arange(first, end, device=starts.device)
        at = torch.minimum(wanted, ends[:live] - 1)  # past its end a document repeats its last input, unscored
        new = slice(begin - first, None)
        with torch.set_grad_enabled(self.compiled or learners > 0):
            log_probs = self.predict(record.tokens[at], end - begin)
            record.keep(log_probs.detach().flatten(0, 1), at[:, new].flatten(), (at == wanted)[:, new].flatten())
            if self.adapters and learners:
                self.adapters.learn(log_probs, record.tokens[at[:learners, new] + 1])

    def open_batch(self, split: Split, documents: np.ndarray, record: Record) -> tuple[Tensor, Tensor]:
        """Fresh adapters and an empty record. Return where the documents start and end, [B, 1]."""
        starts = split.starts[documents]
        ends = starts + split.lengths[documents]
        record.open_batch(self.runtime.upload(np.concatenate(list(map(np.arange, np.sort(starts), np.sort(ends))))))
        if self.adapters:
            self.adapters.reset(documents.tolist())
        return self.runtime.upload(starts)[:, None], self.runtime.upload(ends)[:, None]

    def score_batch(self, split: Split, documents: np.ndarray, record: Record) -> None:
        starts, ends = self.open_batch(split, documents, record)
        for step in self.steps(split.lengths[documents]):
            self.take_step(step, starts, ends, record)

    def end_phase(self, tokens: np.ndarray, last_a: Tensor) -> None:
        """One epoch of SGD for all weights on the tokens scored so far. `last_a` is the last document's final A."""
        runtime, model, weights = self.runtime, self.model, list(self.model.parameters())
        if self.adapters and self.score.ttt_warm_start_a:
            self.adapters.warm_a = last_a
        size = max(self.window, PHASE_STEP_TOKENS // 8)  # the same rows for any number of ranks
        rows, steps = RowShape(size, self.window, size, padded=False), range(0, len(tokens) - 1, PHASE_STEP_TOKENS)
        optimizer = torch.optim.SGD(model.requires_grad_().parameters(), PHASE_LR, PHASE_MOMENTUM)
        for step, start in enumerate(steps):
            part = tokens[start : start + PHASE_STEP_TOKENS + 1]
            for weight in weights:
                weight.grad = torch.zeros_like(weight)
            for row in (rows.upload(arrays, runtime) for arrays in rows.pack(part)[runtime.rank :: runtime.world]):
                (model.summed_loss(model(row.ids, row.layout, self.visits), row.targets) / (len(part) - 1)).backward()
            for weight in weights:
                runtime.sum_(cast(Tensor, weight.grad))
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.param_groups[0]["lr"] = PHASE_LR * (1 + math.cos(math.pi * step / len(steps))) / 2
            optimizer.step()
        model.requires_grad_(False).zero_grad()

    def run_model(self, split: Split, record: Record, schedule: Schedule, queue: JobQueue) -> Iterator[None]:
        """Score this rank's share of the batches, a phase at a time. It pauses after each."""
        for phase in schedule.phases:
            last = phase.documents[-1]
            last_a = torch.zeros(self.adapters.a_size if self.adapters else 0, device=self.runtime.device)
            for job in queue.take(phase.jobs):
                documents = schedule.batches[job]
                self.score_batch(split, documents, record)
                queue.hand_in(job, record.close_batch())
                if self.adapters and last in documents:
                    last_a += self.adapters.weights[documents.tolist().index(last), : len(last_a)]
                yield
            if phase is not schedule.phases[-1]:
                self.end_phase(split.tokens[: split.starts[last + 1] + 1], self.runtime.sum_(last_a))

    def make_scorers(self, capacity: int) -> Scorers:
        return Scorers(ScorerSetup(self.score, self.spellings, capacity, self.runtime.device))

    def nats(self, split: Split, clock: Clock | None = None) -> dict[str, np.ndarray]:
        """Each scorer's loss at each target. Tables and replay are rank 0's work, so the other ranks get nothing."""
        runtime, block = self.runtime, Block(split.tokens[:-1], split.tokens[1:, None])
        scorers = self.scorers = self.make_scorers(len(block.targets))  # kept for the ppm_mix line
        facts = scorers.look_up_queries(block) if runtime.rank == 0 else []
        queries = [runtime.share(facts[i]["queries"] if facts else None) for i in range(len(scorers.by_name))]
        record = Record(runtime.upload(split.tokens.astype(np.int64)), scorers, queries, self.model.shape.vocab_size)
        schedule = self.schedule(split.lengths)
        queue = JobQueue(runtime)
        progress = EvalProgress(self.work(split.lengths), schedule, runtime, clock)

        facts = scorers.look_up_rest(block, facts) if runtime.rank == 0 else []
        replay = Replay(split, schedule, record, facts, queue)
        for _ in self.run_model(split, record, schedule, queue):
            progress.note_batch()
            if runtime.rank == 0:
                replay.catch_up(wait=False)
                progress.project(replay)
        if runtime.rank == 0:
            replay.catch_up(wait=True)
            progress.project(replay)
        queue.close()
        progress.close(replay)
        if fault := gather(replay.fault)[0]:
            raise RunError(fault)
        return replay.nats

    def warm_up(self) -> None:
        """Compile the scorers' loops and every kind of layer, on synthetic tokens."""
        device = self.runtime.device
        if self.runtime.rank == 0 and device.type != "meta":
            self.make_scorers(64).warm_up(self.model.shape.vocab_size, device)
        failure = self.compile_ttt()
        if failure and self.adapters:  # the training is paid for, and a slow score is better than none
            self.runtime.log(f"ttt_compile:unavailable ({failure})")
            self.compiled, self.compiled_layer, self.adapters.step = False, None, adapter_step

    def compile_ttt(self) -> str:
        """Take a step of the largest sizes, since kernels are tuned for the first they meet. Return why it failed."""
        if not (self.adapters and self.compiled):
            return ""
        torch.fx.experimental._config.use_duck_shape = False  # or sizes that are equal by chance stay tied
        most = self.score.ttt_batch_size
        rows = len(self.batches(np.full(most, self.window), np.arange(most))[0])
        scored = max(2, min(self.window // 2, self.score.ttt_chunk_size))
        lengths = [max(2, min(self.window, self.recompute + scored))]
        if self.score.ttt_caches:
            lengths.append(min(self.window, 2 * lengths[0]))  # with keys from the cache, which is another graph
        failure = ""
        try:
            self.adapters.reset(range(max(2, rows)))
            for length in lengths:
                ids = torch.zeros(max(2, rows), length, dtype=torch.long, device=self.runtime.device)
                scored = scored if length == lengths[0] else length - lengths[0]
                self.adapters.learn(self.predict(ids, scored), ids[:, :scored])
        except Exception as error:  # whatever a compiler or a driver may raise
            failure = repr(error)[:500]
        return next(filter(None, gather(failure)), "")


class EvalProgress:
    """The bar, and the log's account of the evaluation's time. Without a clock it logs nothing."""

    REPORTS_AT = (0.2, 0.5)  # shares of the split replayed

    def __init__(self, work: np.ndarray, schedule: Schedule, runtime: Runtime, clock: Clock | None) -> None:
        self.runtime = runtime
        self.clock = clock
        self.work_before = np.cumsum([0, *(work[batch].sum() for batch in schedule.batches)])  # by job
        self.reports = list(self.REPORTS_AT)
        self.started = self.last_batch_at = self.now()
        quiet = runtime.rank > 0 or None  # None: unless there is a terminal
        self.bar = tqdm(total=self.work_before[-1], desc="scoring", unit_scale=True, leave=False, disable=quiet)

    def now(self) -> float:
        return self.clock.read() if self.clock else 0.0

    def note_batch(self) -> None:
        self.last_batch_at = self.now()

    def project(self, replay: Replay) -> None:
        """Log when the whole evaluation should end, once the pace of both the model and the replay is known."""
        work_done, all_work = self.work_before[replay.queue.taken()], self.work_before[-1]
        self.bar.update(work_done - self.bar.n)
        targets = len(replay.split.target_bytes)
        share = replay.replayed / targets
        if not (self.clock and self.reports and share >= self.reports[0]):
            return
        self.reports = [later for later in self.reports if later > share]
        ranks, now = self.runtime.world, self.now()
        model_spent = ranks * (now - self.started) - replay.seconds  # summed over the ranks
        model_left = model_spent * (all_work / work_done - 1)
        replay_left = replay.seconds * (1 / share - 1)
        finish = now + max(replay_left, (model_left + replay_left) / ranks)
        self.runtime.log(f"eval_projected:{finish:.0f}s passes_a_token:{all_work / targets:.1f}")

    def close(self, replay: Replay) -> None:
        self.bar.close()
        last_forward = max(gather(self.last_batch_at))
        if self.clock:
            self.runtime.log(
                f"eval_stages before_model:{self.started:.2f}s model:{last_forward - self.started:.2f}s "
                f"after_model:{self.now() - last_forward:.2f}s replay:{replay.seconds:.2f}s"
            )


def check_ttt_compiles(settings: Settings, runtime: Runtime) -> None:
    """Before training, since uncompiled TTT would overrun the clock. The evaluation reuses the graphs."""
    if not (settings.score.ttt_enabled and runtime.flash):
        return
    model = GPT(settings.model, runtime.score_dtype, runtime.kernels).requires_grad_(False).to(runtime.device)
    if failure := Evaluator(model, True, settings, runtime, []).compile_ttt():
        raise DoesNotFit(
            f"Compiled TTT fails here ({failure}), and uncompiled it would be too slow for the contest. If memory ran "
            "out, lower MEMORY_GB. To train anyway, set TTT_ENABLED=0, and score the model later with EVAL_ARTIFACT."
        )


def load_model(card: Card, weights: Mapping[str, Tensor], runtime: Runtime) -> GPT:
    model = GPT(card.shape, runtime.score_dtype, runtime.kernels)
    model.load_state_dict(weights)
    return model.requires_grad_(False).to(runtime.device)


def plain_score(model: GPT, looped: bool, split: Split, settings: Settings, runtime: Runtime) -> Score:
    """Without TTT, a sliding window or scorers."""
    plain = dataclasses.replace(settings, score=settings.score.plain())
    nats = Evaluator(model, looped, plain, runtime, []).nats(split)
    return on_rank_zero(lambda: Score.total(nats["control"], split))


def total_scores(nats: Mapping[str, np.ndarray], evaluator: Evaluator, split: Split) -> dict[str, Score]:
    """Add up and log each scorer's losses."""
    score, log, size = evaluator.score, evaluator.runtime.log, len(split.target_bytes)
    limits = {"ppm": score.ppm_subset_tokens or size}
    scores = {name: Score.total(nats[name][: limits.get(name)], split) for name in score.scorers}
    for name, total in scores.items():
        log(
            f"scorer:{name} ttt:{score.ttt_enabled:d} {total}"
            + f" subset_tokens:{total.tokens}" * (total.tokens < size)
        )
    if ppm := scores.get("ppm"):
        alone = dataclasses.replace(ppm, nats=evaluator.scorers.by_name["ppm"].alone_nats)
        model = Score.total(nats["control"][: ppm.tokens], split)
        log(f"ppm_mix bytes={ppm.bytes} mix_bpb={ppm.bpb:.8f} ppm_only={alone.bpb:.8f} nn_only={model.bpb:.8f}")
    cut = Score.total(nats[score.headline][: size - size % score.eval_seq_len], split)
    if cut.bytes:  # the figure that most entries report
        log(f"cut_to_context {cut} tokens:{cut.tokens} bytes:{cut.bytes}")
    return scores


def document_totals(nats: Mapping[str, np.ndarray], split: Split) -> bytes:
    """Each document's bytes and its nats under each scorer, for paired comparisons."""
    columns = {"bytes": split.target_bytes, **nats}
    totals: dict[str, Any] = {name: np.add.reduceat(x, split.starts, dtype=np.float64) for name, x in columns.items()}
    np.savez(buffer := io.BytesIO(), **totals)
    return buffer.getvalue()


def evaluate_artifact(
    artifact: bytes, dataset: Dataset, settings: Settings, runtime: Runtime
) -> tuple[dict[str, Score], Score, float, bytes]:
    """Each scorer's score, the diagnostic score without TTT, the seconds on the clock, and documents.npz."""
    run, score, clock = settings.run, settings.score, Clock(runtime).start()
    card, _, weights = decode_artifact(artifact)
    model = load_model(card, weights, runtime)
    clock.stop()
    evaluator = Evaluator(model, card.looped, settings, runtime, dataset.spellings())
    evaluator.warm_up()

    graphs = graphs_compiled()
    clock.start()
    split = load_validation(dataset, settings.model.vocab_size).head(run.val_docs, run.val_tokens)
    nats = evaluator.nats(split, clock)
    scores = on_rank_zero(lambda: total_scores(nats, evaluator, split))
    runtime.log(f"eval_seconds:{clock.stop():.2f} {runtime.costs(graphs)}")

    diagnostic, quantized = Clock(runtime).start(), scores["control"]
    if score.ttt_enabled or score.eval_stride:
        quantized = plain_score(model, card.looped, split, settings, runtime)
    runtime.log(f"diagnostic quantized {quantized} time:{diagnostic.stop():.1f}s")
    return scores, quantized, clock.spent, document_totals(nats, split)


# ======================================================================================================================
# 12. Fast paths. Their plain twins are the defaults of Kernels.
# ======================================================================================================================


def banded_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    """For a compiled CPU step with short segments: each block of queries meets the band of keys that it can reach."""
    size, tokens = 64, q.size(1)
    blocks, back, spare = math.ceil(tokens / size), math.ceil((layout.longest - 1) / size), -tokens % size

    def in_blocks(x: Tensor, before: int) -> Tensor:  # [G, blocks, size * heads in a group, E]
        x = F.pad(x[0], (0, 0, 0, 0, before * size, spare)).unflatten(1, (k.size(2), -1))
        return x.transpose(0, 1).reshape(k.size(2), before + blocks, -1, x.size(-1))

    keys, values = (torch.cat([in_blocks(x, back)[:, i : i + blocks] for i in range(back + 1)], 2) for x in (k, v))
    scores = (in_blocks(q * q.size(-1) ** -0.5, 0) @ keys.mT).unflatten(2, (size, -1))
    distance = back * size + torch.arange(size)[:, None, None] - torch.arange(keys.size(2))
    beyond = (distance < 0) | (distance > F.pad(layout.positions, (0, spare)).view(blocks, size, 1, 1))
    heads = scores.float().masked_fill(beyond, -1e30).softmax(-1).to(q.dtype).flatten(2, 3) @ values
    return heads.unflatten(2, (size, -1)).permute(1, 2, 0, 3, 4).reshape(1, -1, *q.shape[2:])[:, :tokens]


def flash3_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    import flash_attn_interface

    offsets, longest = layout.offsets, layout.longest
    if offsets is None:
        return flash_attn_interface.flash_attn_func(q, k, v, causal=True)
    return flash_attn_interface.flash_attn_varlen_func(
        q[0],
        k[0],
        v[0],
        cu_seqlens_q=offsets,
        cu_seqlens_k=offsets,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        causal=True,
    )[None]


def flash_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    """The operator under torch's varlen_attn, which torch 2.9 lacks and whose signature changes with each release."""
    offsets, longest = layout.offsets, layout.longest
    if offsets is None:
        return sdpa_attention(q, k, v, layout)  # dense SDPA picks the flash kernel itself
    return torch.ops.aten._flash_attention_forward(
        q[0], k[0], v[0], offsets, offsets, longest, longest, dropout_p=0.0, is_causal=True, return_debug_mask=False
    )[0][None]


def up_kernel(
    a: tl.tensor, b: tl.tensor, hidden: tl.tensor, out: tl.tensor, K: tl.constexpr, BACK: tl.constexpr
) -> None:
    """Forward, out = activation(a b'). Backward, out = a b' times the activation's slope, which `hidden` gives.

    The slope needs the sign of the activation's input. That rides in hidden's last bit, which saves storing the input.
    """
    M: tl.constexpr = out.block_shape[0]
    N: tl.constexpr = out.block_shape[1]
    LAST: tl.constexpr = 1 << (32 - out.dtype.primitive_bitwidth)  # of a stored value, seen as float32
    across = tl.cdiv(out.shape[1], N)
    for tile in tl.range(tl.program_id(0), tl.cdiv(out.shape[0], M) * across, tl.num_programs(0), flatten=True):
        m, n, y = tile // across * M, tile % across * N, tl.zeros((M, N), tl.float32)
        for k in range(0, K, a.block_shape[1]):
            y = tl.dot(a.load([m, k]), b.load([n, k]).T, y)
        if BACK:
            h = hidden.load([m, n]).to(tl.float32)
            y *= tl.sqrt(h) * tl.where((h.to(tl.int32, bitcast=True) & LAST) != 0, -1.0, 2.0)
        else:
            sign, leaky = tl.where(y < 0, LAST, 0), tl.maximum(y, 0.5 * y)
            nearest = ((leaky * leaky).to(tl.int32, bitcast=True) + LAST - sign) & -(2 * LAST)
            y = (nearest | sign).to(tl.float32, bitcast=True)
        out.store([m, n], y.to(out.dtype))


def loss_kernel(
    raw: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    grad: tl.tensor,
    CAP: tl.constexpr,
    V: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """plain_loss for one row, held in registers. W is V rounded up to a power of 2."""
    row, token = tl.program_id(0).to(tl.int64), tl.arange(0, W)
    target, inside = tl.load(targets + row).to(tl.int32), token < V
    tanh = 1 - tl.fdiv(2.0, 1 + tl.exp(tl.load(raw + row * V + token, inside, 0).to(tl.float32) * (2 / CAP)))
    logits = tl.where(inside, CAP * tanh, -1e30)
    logits -= tl.max(logits)
    odds, real = tl.exp(logits), (target >= 0).to(tl.float32)
    total = tl.sum(odds)
    tl.store(losses + row, real * (tl.log(total) - tl.sum(tl.where(token == target, logits, 0))))
    slope = (odds * (real / total) - tl.where(token == target, 1.0, 0.0)) * (1 - tanh * tanh)
    tl.store(grad + row * V + token, slope.to(grad.dtype.element_ty), inside)


UP_TILES = {False: (128, 256, 64, 8, 3), True: (128, 128, 64, 8, 4)}  # rows, columns, depth, warps, stages; by BACK


@functools.cache
def triton_kernels() -> dict[str, Any]:
    """The fast `mlp` and `loss`. They launch through custom operators, which torch.compile leaves whole."""
    global tl
    import triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor

    run_up, run_loss = triton.jit(up_kernel), triton.jit(loss_kernel)

    @torch.library.custom_op("golf::up", mutates_args=(), schema="(Tensor a, Tensor b, Tensor? hidden) -> Tensor")
    def up(a: Tensor, b: Tensor, hidden: Tensor | None) -> Tensor:
        out, back = a.new_empty(len(a), len(b)), hidden is not None
        m, n, k, warps, stages = UP_TILES[back]
        tiles = zip((a, b, hidden if back else out, out), ([m, k], [n, k], [m, n], [m, n]), strict=True)
        blocks = [TensorDescriptor.from_tensor(cast(Tensor, x).contiguous(), tile) for x, tile in tiles]
        programs = torch.cuda.get_device_properties(a.device).multi_processor_count if a.is_cuda else 2
        run_up[(programs,)](*blocks, a.size(1), back, num_warps=warps, num_stages=stages)
        return out

    @torch.library.custom_op(
        "golf::loss", mutates_args=(), schema="(Tensor x, Tensor t, float cap) -> (Tensor, Tensor)"
    )
    def loss(raw: Tensor, targets: Tensor, cap: float) -> tuple[Tensor, Tensor]:
        losses, grad, size = raw.new_empty(len(raw), dtype=torch.float32), raw.new_empty(raw.shape), raw.size(1)
        run_loss[(len(raw),)](
            raw.contiguous(), targets.contiguous(), losses, grad, cap, size, triton.next_power_of_2(size), num_warps=8
        )
        return losses, grad

    up.register_fake(lambda a, b, hidden: a.new_empty(a.size(0), b.size(0)))
    loss.register_fake(lambda raw, *_: (raw.new_empty(raw.size(0), dtype=torch.float32), raw.new_empty(raw.shape)))
    return {"mlp": fused_mlp, "loss": torch.ops.golf.loss.default}


class FusedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, up: Tensor, down: Tensor) -> Tensor:
        hidden = torch.ops.golf.up(z.flatten(0, -2), up, None)
        ctx.save_for_backward(z, up, down, hidden)
        return F.linear(hidden, down).view(z.shape)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        (z, up, down, hidden), upstream = ctx.saved_tensors, upstream.flatten(0, -2)
        grad = torch.ops.golf.up(upstream, down.T, hidden)
        weights = (grad.T @ z.flatten(0, -2), upstream.T @ hidden) if ctx.needs_input_grad[1] else (None, None)
        return (grad @ up).view(z.shape), *weights


def fused_mlp(z: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return FusedMLP.apply(z, up, down)


def fast_kernel(part: str, name: str) -> Any:
    return triton_kernels()[part] if name == "triton" else {"flash3": flash3_attention, "flash": flash_attention}[name]


def twin_cases(part: str, shape: ModelSettings, tokens: int, runtime: Runtime) -> list[list[Any]]:
    """Arguments on which a kernel and its twin are compared."""
    device = runtime.device
    generator = torch.Generator(device).manual_seed(0)

    def random(*size: int, scale: float = 1) -> Tensor:
        return torch.randn(size, generator=generator, device=device, dtype=runtime.train_dtype).mul_(scale)

    if part == "mlp":
        dim, wide = shape.model_dim, shape.mlp_dim
        return [[random(1, tokens, dim), random(wide, dim, scale=dim**-0.5), random(dim, wide, scale=wide**-0.5)]]
    if part == "loss":
        targets = torch.arange(tokens, device=device) * 7 % shape.vocab_size
        return [
            [random(tokens, shape.vocab_size, scale=9), targets.where(targets % 5 > 0, NO_TARGET), shape.logit_softcap]
        ]
    rows = RowShape(tokens, min(tokens // 2, 2048), tokens // 512 + 32, padded=True)
    packed = rows.upload(rows.pack(synthetic_tokens(tokens - 9, 99, min(tokens * 2 // 3, 900)))[0], runtime).layout
    qkv = [random(1, tokens, heads, shape.head_dim) for heads in (shape.num_heads, *[shape.num_kv_heads] * 2)]
    return [[*qkv, packed], [*qkv, Layout(packed.positions)]]


def outputs_and_gradients(kernel: Any, arguments: Sequence[Any], dtype: torch.dtype) -> list[Tensor]:
    inputs = [x.to(dtype).detach().requires_grad_() for x in arguments if torch.is_tensor(x) and x.is_floating_point()]
    result = kernel(*inputs, *arguments[len(inputs) :])
    if isinstance(result, tuple):  # the loss returns its gradient itself
        return [x.detach() for x in result]
    return [result.detach(), *torch.autograd.grad(result, inputs, inputs[0].detach().flip(1))]


def twin_failure(part: str, name: str, shape: ModelSettings, runtime: Runtime) -> str:
    """Why a kernel cannot be trusted on this device, or "". The twin runs in float32."""
    try:
        for arguments in twin_cases(part, shape, 777, runtime):
            fast = outputs_and_gradients(fast_kernel(part, name), arguments, runtime.train_dtype)
            plain = outputs_and_gradients(getattr(Kernels(), part), arguments, torch.float32)
            for ours, theirs in zip(fast, plain, strict=True):
                if not (error := (ours - theirs).norm() / theirs.norm()) < 0.02:
                    return f"it is {error:.1%} from its twin"
    except Exception as error:  # whatever a compiler or a driver may raise
        return repr(error)[:200]
    return ""


def choose_kernels(settings: Settings, runtime: Runtime) -> None:
    """Off the clock: for each part, take the fastest kernel that agrees with its twin on every rank."""
    fused = ["triton"] * (settings.run.triton_kernels and runtime.has_tensor_copy_engine)
    for part, names in {"attention": runtime.attentions[:-1], "mlp": fused, "loss": fused}.items():
        for name in names:
            if failure := next(filter(None, gather(twin_failure(part, name, settings.model, runtime))), None):
                runtime.log(f"kernel_refused:{part}:{name} ({failure})")
                continue
            runtime.kernels = runtime.kernels._replace(**{part: fast_kernel(part, name)})
            runtime.kernel_names[part] = name
            break


# ======================================================================================================================
# 13. Main
# ======================================================================================================================

RESULT_FORMAT = 1
GPU_RANK_HOST_BYTES = 4e9  # an estimate of what CUDA, the compiler and a checkpoint add to a process
CLOCKS = ("train_seconds", "eval_seconds", "total_seconds")


@dataclass(frozen=True)
class TrainingOrigin:
    """How a checkpoint was trained."""

    checkpoint_sha256: str
    code_sha256: str
    seed: int
    train_seconds: float
    hardware: str
    validation_sha256: str  # of the whole split that the training shards were searched for
    leaked_documents: int
    log: str  # up to the checkpoint


@dataclass(frozen=True)
class ExportOrigin:
    """How an artifact was made from that checkpoint."""

    artifact_sha256: str
    code_sha256: str
    prequant_bpb: float
    data_sha256: str  # of the text behind prequant_bpb
    log: str  # up to the artifact


@dataclass
class Origin:
    """What training.json says of the files beside it. A run that starts from one of them carries it on.

    It is a file of its own because an artifact holds no time, and nothing derived from validation data.
    """

    training: TrainingOrigin | None = None
    export: ExportOrigin | None = None

    FORMAT = 1

    @staticmethod
    def read(file: Path, content: bytes) -> Origin:
        """As much as describes this checkpoint or artifact."""
        path = file.resolve().with_name("training.json")
        if not path.exists():
            return Origin()

        def part(kind: Any, stored: Any) -> Any:
            types = {field.name: field.type for field in dataclasses.fields(kind)}
            require(stored is None or {name: type(value).__name__ for name, value in stored.items()} == types, "fields")
            return stored and kind(**stored)

        with refusing(f"{path} is damaged or is a newer release's", "Copy it again, or move it away to do without"):
            stored = json.loads(path.read_bytes())
            require(stored["format"] == Origin.FORMAT, "format")
            origin = Origin(part(TrainingOrigin, stored["training"]), part(ExportOrigin, stored["export"]))
        digest = sha256(content)
        if origin.export and origin.export.artifact_sha256 == digest:
            return origin
        return Origin(origin.training if origin.training and origin.training.checkpoint_sha256 == digest else None)

    def write(self, folder: Path) -> None:
        content = json.dumps({"format": self.FORMAT, **dataclasses.asdict(self)}, indent=2)
        write_whole(folder / "training.json", f"{content}\n".encode())

    def without_logs(self) -> dict[str, Any]:
        stages = dataclasses.asdict(self).items()
        return {stage: part and {name: part[name] for name in part if name != "log"} for stage, part in stages}


@dataclass(frozen=True)
class Job:
    """A run whose settings and files have passed every check."""

    settings: Settings
    runtime: Runtime
    dataset: Dataset
    split: Split
    folder: Path
    identity: str  # see run_identity
    card: Card | None  # of either file
    checkpoint: Checkpoint | None  # given by EXPORT_CHECKPOINT, or left by an earlier start of this run
    artifact: bytes | None  # given by EVAL_ARTIFACT
    origin: Origin  # of that file, and then of those that this run makes
    validation_sha256: str  # of the whole split
    leaked_documents: int | None  # None if no training has searched its shards for this split
    hardware: str  # of every start, if the run is resumed


class Source(NamedTuple):
    """The checkpoint or the artifact that a run starts from, if any."""

    origin: Origin
    card: Card | None = None
    checkpoint: Checkpoint | None = None
    artifact: bytes | None = None


def read_source(requested: Mapping[str, Any]) -> Source:
    checkpoint_path, artifact_path = requested.get("EXPORT_CHECKPOINT"), requested.get("EVAL_ARTIFACT")
    if checkpoint_path and artifact_path:
        raise UserError("EXPORT_CHECKPOINT and EVAL_ARTIFACT are both set. Unset one.")
    if not (path := checkpoint_path or artifact_path):
        return Source(Origin())
    content = on_rank_zero(Path(path).read_bytes)
    origin = on_rank_zero(lambda: Origin.read(Path(path), content))
    if artifact_path:
        return Source(origin, unpack_artifact(content, path)[0], artifact=content)
    checkpoint = Checkpoint.from_bytes(content, path)
    return Source(origin, checkpoint.card, checkpoint)


def settle_settings(requested: dict[str, Any], card: Card | None, dataset: Dataset) -> Settings:
    """A file's settings are the defaults, and final for the stages behind it. The vocabulary is the tokenizer's."""
    if card:
        if dataset.tokenizer_sha256 and card.tokenizer_sha256 != dataset.tokenizer_sha256:
            raise UserError(f"The model was trained with another tokenizer than {dataset.folder}'s. Change DATA_PATH.")
        finished = ["model", "train"] + ["export"] * ("EVAL_ARTIFACT" in requested)
        stored = BEFORE_DECLARED | card.settings
        return make_settings(stored | requested | make_settings(stored).variables(*finished))
    if dataset.tokenizer is None:
        raise UserError(f"{dataset.folder} does not include its tokenizer. Set TOKENIZER_PATH to the .model file.")
    vocab_size = dataset.tokenizer.vocab_size()
    if requested.get("VOCAB_SIZE", vocab_size) != vocab_size:
        raise UserError(f"VOCAB_SIZE={requested['VOCAB_SIZE']}, but the tokenizer has {vocab_size} tokens. Unset it.")
    return make_settings(requested | {"VOCAB_SIZE": vocab_size})


def name_run(settings: Settings) -> Settings:
    run = settings.run
    digest = sha256(json.dumps(settings.variables()).encode())[:8]
    run_id = run.run_id or f"{re.sub(r'[, ]+', '+', run.preset)}-seed{run.seed}-{digest}"
    named = dataclasses.replace(run, run_id=run_id, artifact_dir=run.artifact_dir or str(Path("runs", run_id)))
    return dataclasses.replace(settings, run=named)


@functools.cache
def own_script() -> tuple[bytes, bytes]:
    """This file as it is run, and as it is counted."""
    source = Path(__file__).read_bytes()
    return source, pack_script(source)


def run_identity(settings: Settings, dataset: Dataset, whole: Split, trains: bool) -> str:
    """What an earlier start must share with this one to be the same run: the code, the training and the data."""
    shards = [(len(shard), sha256(shard[:32768])) for shard in dataset.shards("train")] if trains else None
    facts = [sha256(own_script()[1]), settings.run.seed, settings.variables("model", "train"), shards]
    return sha256(json.dumps([*facts, sha256(whole.tokens)]).encode())


def claim_folder(run: RunSettings, identity: str, hardware: str) -> str:
    """Refuse to overwrite what cost time to make. Return the hardware of this run's starts so far."""
    folder, source = Path(run.artifact_dir), run.export_checkpoint or run.eval_artifact
    if (folder / "result.json").exists():
        raise UserError(f"{folder} holds a finished run. Choose another RUN_ID or ARTIFACT_DIR.")
    folder.mkdir(parents=True, exist_ok=True)
    claim = os.open(folder / "unfinished", os.O_RDWR | os.O_CREAT, 0o666)  # stays open and locked until we exit
    with contextlib.suppress(OSError):  # some cluster file systems have no locks
        try:
            os.lockf(claim, os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another process is running in {folder}. Choose another RUN_ID or ARTIFACT_DIR.") from None
    if source and Path(source).resolve().parent == folder.resolve():
        return hardware
    ways = {"model.golf": "EVAL_ARTIFACT", "checkpoint.pt": "EXPORT_CHECKPOINT", "progress.bin": ""}
    saved = [name for name in ways if (folder / name).exists()]
    owner, *earlier = os.read(claim, 1 << 16).decode(errors="replace").split("\n")
    if saved and owner != identity:
        way = f"{ways[saved[0]]}={folder / saved[0]}" if ways[saved[0]] else "those"
        raise UserError(
            f"{folder} holds an unfinished run with other settings, code or data. Continue it with {way}, "
            "or choose another RUN_ID or ARTIFACT_DIR."
        )
    machines = dict.fromkeys([*(earlier if saved else []), hardware])
    os.ftruncate(claim, os.pwrite(claim, "\n".join([identity, *machines]).encode(), 0))
    return ", then ".join(machines)


def log_idle_variables(environ: Mapping[str, str], settings: Settings, runtime: Runtime) -> None:
    requested, final = requested_variables(environ), settings.variables()
    for name in sorted(name for name, text in environ.items() if text):
        if name in requested and requested[name] != final[name]:
            runtime.log(f"no_effect:{name} (the file was made with {final[name]})")
        elif name in OTHER_ENTRIES or (name in INT6_SETTINGS and settings.export.quantizer != "int6"):
            runtime.log(f"no_effect:{name}")


def inspect_job(environ: Mapping[str, str], device: torch.device) -> Job:
    """Find every mistake in the settings and the files that can be found before time is spent. It writes nothing."""
    with agreed():
        requested = requested_variables(environ)
    origin, card, checkpoint, artifact = read_source(requested)
    with agreed():
        early = make_settings(requested | (card.settings if card else {}))
        dataset = open_dataset(early.run)
        settings = name_run(settle_settings(requested, card, dataset))
        run, runtime = settings.run, Runtime(settings.run, device)
        if settings.score.reads_spellings and not dataset.tokenizer:
            raise UserError("PPM and word hints need the tokenizer. Set TOKENIZER_PATH to the .model file.")
        whole = load_validation(dataset, settings.model.vocab_size)
        split = whole.head(run.val_docs, run.val_tokens)
        if not split.target_bytes.any():
            raise UserError("The validation documents to be scored hold no text. Raise VAL_DOCS, or use other data.")
        identity = run_identity(settings, dataset, whole, trains=not card)
    steering = run.val_docs, run.val_tokens, run.val_loss_every, run.save_every_seconds, run.compile, run.triton_kernels
    if len(set(gather((identity, json.dumps(settings.stored()), steering, *runtime.attentions)))) > 1:
        raise UserError("The nodes have different settings, code, kernels or data. Give them all the same.")
    JobQueue(runtime).close()  # its connections are first needed after the training
    validation_sha256 = sha256(whole.tokens)
    leaked = None
    if not card:
        leaked = check_training_shards(dataset, whole, settings.model.vocab_size, runtime)
    elif origin.training and origin.training.validation_sha256 == validation_sha256:
        leaked = origin.training.leaked_documents
    return Job(
        settings=settings,
        runtime=runtime,
        dataset=dataset,
        split=split,
        folder=Path(run.artifact_dir),
        identity=identity,
        card=card,
        checkpoint=checkpoint,
        artifact=artifact,
        origin=origin,
        validation_sha256=validation_sha256,
        leaked_documents=leaked,
        hardware=gather(f"{runtime.world} x {runtime.hardware}")[0],
    )


def check_job(environ: Mapping[str, str], device: torch.device) -> Job:
    """An inspected job that has its folder, with the checkpoint that an earlier start left there."""
    job = inspect_job(environ, device)
    on_rank_zero(lambda: check_host_memory(job.settings, job.split, job.runtime))
    hardware = on_rank_zero(lambda: claim_folder(job.settings.run, job.identity, job.hardware))
    job.runtime.log_path = job.folder / "train.log"
    if job.card:
        on_rank_zero(lambda: log_origin(job))
    log_idle_variables(environ, job.settings, job.runtime)
    if not job.card and on_rank_zero((job.folder / "checkpoint.pt").exists):
        resumed = read_source({"EXPORT_CHECKPOINT": str(job.folder / "checkpoint.pt")})
        return dataclasses.replace(job, hardware=hardware, checkpoint=resumed.checkpoint, origin=resumed.origin)
    return dataclasses.replace(job, hardware=hardware)


def read_log(job: Job) -> str:
    path = job.folder / "train.log"
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def log_origin(job: Job) -> None:
    """Begin the log with that of the stages which made the file."""
    origin, run, log = job.origin, job.settings.run, job.runtime.log
    stage = origin.export or origin.training
    if stage and stage.log not in read_log(job):
        log(stage.log.removesuffix("\n"))
    vouched = "carried" if origin.training else "unknown (no training.json beside the file describes it)"
    log(f"started_from:{run.export_checkpoint or run.eval_artifact} training:{vouched}")


def disk_bytes(settings: Settings) -> int:
    """Two saves while one replaces the other, and the checkpoint."""
    shapes = weight_shapes(settings.model)
    weights, hessians = (sum(map(math.prod, x.values())) for x in (shapes, hessian_shapes(shapes, backward=True)))
    return 4 * (8 * weights + hessians)


def check_disk(settings: Settings, folder: Path) -> None:
    """Refuse now what would otherwise fail once the training is paid for."""
    needed = disk_bytes(settings)
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if free + sum(path.stat().st_size for path in folder.glob("*")) < needed:
        raise DoesNotFit(f"The run needs {needed >> 20} MiB in {folder}, which has {free >> 20}. Free some space.")


def check_host_memory(settings: Settings, split: Split, runtime: Runtime) -> None:
    """Refuse now a run that the kernel would kill during its evaluation."""
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    tables = scorers_host_bytes(settings.score, len(split.target_bytes))
    needed = tables + ranks_here * GPU_RANK_HOST_BYTES * runtime.on_gpu
    if (free := free_host_memory()) < needed:
        raise DoesNotFit(
            f"The evaluation needs {needed / 1e9:.3g} GB of host memory, {tables / 1e9:.3g} of it for the scorers, "
            f"and {free / 1e9:.3g} are free. Use a larger machine, or set "
            + " or ".join([*settings.score.switches_off, "VAL_DOCS lower."])
        )


def describe_data(job: Job) -> dict[str, Any]:
    split = job.split
    return {
        "full_validation": split.whole,
        "scored_documents": len(split.starts),
        "scored_tokens": len(split.target_bytes),
        "scored_bytes": int(split.target_bytes.sum(dtype=np.int64)),
        "leaked_documents": job.leaked_documents,
        "doc_order_hash": sha256(np.arange(len(split.starts), dtype="<i8")),
        "data_sha256": sha256(split.tokens),
        "tokenizer_sha256": job.dataset.tokenizer_sha256,
    }


def save_checkpoint(job: Job, checkpoint: Checkpoint) -> None:
    """Its origin goes first, so that no checkpoint is left without one."""
    content = checkpoint.to_bytes()
    job.origin.training = TrainingOrigin(
        checkpoint_sha256=sha256(content),
        code_sha256=sha256(own_script()[1]),
        seed=job.settings.run.seed,
        train_seconds=checkpoint.train_seconds,
        hardware=job.hardware,
        validation_sha256=job.validation_sha256,
        leaked_documents=job.leaked_documents or 0,
        log=read_log(job),
    )
    job.origin.write(job.folder)
    write_whole(job.folder / "checkpoint.pt", content)


def build_artifact(job: Job, code_bytes: int) -> tuple[bytes, dict[str, Any]]:
    """Train and export, as far as that is still to do. Return the artifact and these stages' figures."""
    settings, runtime, origin = job.settings, job.runtime, job.origin
    data_sha256 = sha256(job.split.tokens)
    if job.artifact and job.card:
        return job.artifact, {
            "prequant_bpb": origin.export.prequant_bpb
            if origin.export and origin.export.data_sha256 == data_sha256
            else None,
            "steps": job.card.steps,
            "train_seconds": origin.training and origin.training.train_seconds,
        }
    cap = settings.run.submission_size_cap
    check_export(settings, job.checkpoint, cap - code_bytes)
    validate = functools.partial(plain_score, split=job.split, settings=settings, runtime=runtime)
    checkpoint = job.checkpoint
    if not checkpoint:
        on_rank_zero(lambda: check_disk(settings, job.folder))
        check_ttt_compiles(settings, runtime)
        runtime.release_memory()
        checkpoint = train_model(settings, job.dataset, runtime, validate, functools.partial(save_checkpoint, job))
        runtime.release_memory()
    card = dataclasses.replace(checkpoint.card, settings=settings.stored())

    clock = Clock(runtime).start()
    prequant = validate(load_model(card, checkpoint.weights, runtime), card.looped)
    runtime.log(f"diagnostic pre-quantization {prequant} time:{clock.stop():.1f}s")

    def export() -> bytes:
        started = time.perf_counter()
        artifact = export_artifact(checkpoint, card, cap - code_bytes, cap)
        runtime.log(f"quantizer:{settings.export.quantizer} export_time:{time.perf_counter() - started:.1f}s")
        origin.export = ExportOrigin(
            sha256(artifact), sha256(own_script()[1]), prequant.bpb, data_sha256, read_log(job)
        )
        return artifact

    figures = {"prequant_bpb": prequant.bpb, "steps": card.steps, "train_seconds": checkpoint.train_seconds}
    return on_rank_zero(export), figures


def broken_limits(result: Mapping[str, Any], cap: int) -> list[str]:
    limits = {"artifact_bytes": cap, "train_seconds": CONTEST_SECONDS, "eval_seconds": CONTEST_SECONDS}
    return [
        f"{name}:{round(result[name], 3)} limit:{limit}"
        for name, limit in limits.items()
        if (result[name] or 0) > limit
    ]


def write_results(result: dict[str, Any], job: Job) -> None:
    run = job.settings.run
    copied = ("val_loss", "val_bpb", "scorer", "full_validation", "within_limits", "train_seconds", "eval_seconds")
    submission = {
        "author": run.submission_author,
        "github_id": run.submission_github_id,
        "name": run.run_id,
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "seed": run.seed,
        "hardware": result["hardware"],
        **{name: result[name] for name in copied},
        "bytes_total": result["artifact_bytes"],
        "bytes_code": result["code_bytes"],
    }
    for name, content in (("submission.json", submission), ("result.json", result)):  # the last marks a finished run
        write_whole(job.folder / name, (json.dumps(content, indent=2) + "\n").encode())
    for name in ("unfinished", "progress.bin"):
        (job.folder / name).unlink(missing_ok=True)


def score_job(job: Job, artifact: bytes) -> dict[str, Any]:
    """The part of the result that the evaluation gives."""
    scores, quantized, seconds, documents = evaluate_artifact(artifact, job.dataset, job.settings, job.runtime)
    on_rank_zero(lambda: write_whole(job.folder / "documents.npz", documents))
    headline = job.settings.score.headline
    return {
        "val_bpb": scores[headline].bpb,
        "val_loss": scores[headline].loss,
        "scorer": headline,
        "scorers": {name: {"bpb": score.bpb, **vars(score)} for name, score in scores.items()},
        "quantized_bpb": quantized.bpb,
        "eval_seconds": seconds,
    }


def store_submission(job: Job, artifact: bytes) -> dict[str, Any]:
    """Write the counted files, and return their sizes and hashes."""
    source, code = own_script()
    on_rank_zero(lambda: job.origin.write(job.folder))
    on_rank_zero(lambda: write_whole(job.folder / "model.golf", artifact))
    on_rank_zero(lambda: write_whole(job.folder / "train_gpt.packed.py", code))
    if source != code:
        on_rank_zero(lambda: write_whole(job.folder / "train_gpt.readable.py", source))
    size, cap = len(artifact) + len(code), job.settings.run.submission_size_cap
    job.runtime.log(f"Total submission size: {size} bytes (model:{len(artifact)} code:{len(code)} cap:{cap})")
    hashes = {"code_sha256": sha256(code), "source_sha256": sha256(source), "artifact_sha256": sha256(artifact)}
    return {"model_bytes": len(artifact), "code_bytes": len(code), "artifact_bytes": size, **hashes}


def run_job(job: Job) -> dict[str, Any]:
    settings, runtime, log, started = job.settings, job.runtime, job.runtime.log, time.perf_counter()
    run_id, cap, data = settings.run.run_id, settings.run.submission_size_cap, describe_data(job)
    log(f"run_id:{run_id} headline_scorer:{settings.score.headline} hardware:{job.hardware} data:{job.dataset.folder}")
    choose_kernels(settings, runtime)
    software = {"python": platform.python_version(), "torch": torch.__version__, **runtime.kernel_names}
    for facts in (software | {"score_dtype": runtime.score_dtype}, data, settings.variables()):
        log(" ".join(f"{name}:{value}" for name, value in facts.items()))

    artifact, training = build_artifact(job, len(own_script()[1]))
    files = store_submission(job, artifact)
    result = {"format": RESULT_FORMAT, **score_job(job, artifact), **training, **files, **data}
    result |= {"total_seconds": time.perf_counter() - started, "within_limits": not broken_limits(result, cap)}
    result |= {"hardware": job.hardware, "software": software, "settings": settings.variables()}
    result["origin"] = on_rank_zero(job.origin.without_logs)
    on_rank_zero(lambda: write_results(result, job))

    for limit in broken_limits(result, cap):
        log(f"over_limit {limit}")
    score = "scorer:{scorer} val_loss:{val_loss:.8f} val_bpb:{val_bpb:.8f} artifact_bytes:{artifact_bytes}"
    times = " ".join(f"{name}:{result[name]:.1f}" for name in CLOCKS if result[name])
    log(f"{'final' if job.split.whole else 'final_subset'} {score.format(**result)} {times} files:{job.folder}")
    if (excess := result["artifact_bytes"] - cap) > 0:
        raise RunError(
            f"Code plus model is {excess} bytes over the cap of {cap}. The files are kept: export the checkpoint "
            "again with EXPORT_CHECKPOINT and a larger cap or, under int6, larger MLP_, ATTN_ or EMBED_CLIP_SIGMAS."
        )
    return result


def continuing_command() -> str:
    variables = [f"{name}={shlex.quote(text)}" for name, text in os.environ.items() if name in DECLARED]
    ranks, here = (os.environ.get(name, "1") for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    nodes = "--standalone" if ranks == here else "..."
    launcher = "python" if ranks == "1" else f"torchrun {nodes} --nproc_per_node={here}"
    return " ".join([*variables, launcher, shlex.quote(sys.argv[0])])


def report_error(error: RunError, job: Job | None) -> None:
    message = f"error: {error}"
    if isinstance(error, Interrupted):
        message += f" The same command continues the run: {continuing_command()}"
    with contextlib.suppress(OSError):  # the terminal may be what has gone
        print(message, file=sys.stderr, flush=True)
    if job and job.runtime.rank == 0:
        with contextlib.suppress(OSError), (job.folder / "train.log").open("a", encoding="utf-8") as log:
            print(message, file=log)


def main() -> int:
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(help_text())
        return 0
    for kind in stop_signals():
        signal.signal(kind, signal.default_int_handler)
    job, status = None, 0
    try:
        try:
            device = Runtime.connect()
            if sys.argv[1:]:
                raise UserError(f"Unexpected argument {sys.argv[1]}. Settings are environment variables; see --help.")
            job = check_job(os.environ, device)
            run_job(job)
        except RunError as error:  # raised on every rank alike
            status = error.status
            if os.environ.get("LOCAL_RANK", "0") == "0" or not dist.is_initialized():
                report_error(error, job)
        if dist.is_initialized():
            gather(None)  # torchrun kills the other ranks as soon as one fails, so let the message out first
            dist.destroy_process_group()
    except (KeyboardInterrupt, OSError, RuntimeError) as error:  # on this rank alone, which must wait for no other
        lost_rank = isinstance(error, dist.DistError) or "gloo" in str(error)
        if isinstance(error, RuntimeError) and not lost_rank:
            raise
        with deferred_signals():
            cause = " ".join(str(error).split()) or "Stopped by a signal"
            report_error(Interrupted(f"Lost touch with another rank ({cause})." if lost_rank else f"{cause}."), job)
            os._exit(1)
    return status


if __name__ == "__main__":
    sys.exit(main())
