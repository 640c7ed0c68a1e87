"""A Parameter Golf entry: train, quantise, pack and score a language model in one run.

The contest asks for the fewest bits per byte (BPB) on FineWeb's validation split, with 600 s of training on 8 H100s,
600 s of evaluation, and 16,000,000 bytes for this script plus the model. A score is valid only if every distribution
sums to 1 and is fixed before its target is seen. Learning from text that has already been scored is allowed.

Part I, the method. The defaults of its settings are the contest run: the preset `record` changes none of them.
     1. Settings           every environment variable, declared once, and the presets
     2. The pipeline       train, export, evaluate
     3. Model              the one forward pass, and the table of what becomes of each weight
     4. Optimizer          sharded Muon and AdamW, with the weight average
     5. Training           rows of packed documents, the training loop, calibration
     6. Quantisation       GPTQ on a trellis, and the search that fills the cap
     7. Artifact           its writer and its reader
     8. Evaluation         BPB, test-time training, and the scoring loop
     9. Scorers            count tables, Hedge, the tilt, the mixer
Part II, the harness. It reads and checks files, and fits the work to the machine: how long calibration is given, which
kernels run, and which rank scores which documents when. What the default run does not use is in optional files, under
golf/optional/.
    10. Settings together  11. Runtime   12. Checks of the data   13. Checks of stored files
    14. Fast paths         15. The packer   16. Planning, resuming and results   17. The interface to golf

Glossary:
    rank         one process, with one GPU. Rank 0 writes the files and runs the scorers
    BOS          the token that starts a document. As a target it ends the document before it
    target       a token to predict. Target i of a text is its token i + 1, and position i is where it is predicted
    stream       all the validation tokens, in order
    fusion       the model reads a lone space and the case marker after it as one token
    segment      a document, or a piece of a long one. Attention stays inside it
    visit        one run of one layer. Looped layers are visited several times in a forward pass
    checkpoint   the averaged weights and their Hessians: all that the training clock produced
    artifact     the quantised, entropy-coded model, whose bytes are counted
    code         a quantised weight: the integer that is multiplied by its step size. This file is "the script"
    TTT          test-time training: adapting to a document while it is scored
    chunk        the targets of a document that are scored between two TTT updates
    window       the tokens that the model reads to score a chunk
    scorer       turns the model's distribution into a better one, using the text so far
    reference    the plain PyTorch form of a fast kernel
    #N           pull request N of openai/parameter-golf. The model is that of #2050

Shapes:
    B  rows in a batch    T  tokens in a row    D  model width    V  vocabulary
    H  query heads        G  key/value heads    E  head size      N  targets in a split
Matrices are [outputs, inputs], and X' is the transpose of X. Losses are in nats. Papers are named beside their methods.
"""

from __future__ import annotations

import ast
import base64
import bz2
import collections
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
import importlib.util
import io
import itertools
import json
import lzma
import math
import mmap
import os
import platform
import re
import shutil
import signal
import struct
import symtable
import sys
import time
import tokenize
import traceback
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

BOS = 1
CONTEST_SECONDS = 600  # for training, and again for evaluation
CONTEST_GPUS = 8
MAX_CONTEXT = 32768  # rows of the rotary table


# ######################################################################################################################
# PART I: THE METHOD
# ######################################################################################################################

# ======================================================================================================================
# 1. Settings
# ======================================================================================================================


def setting(
    default: Any,
    doc: str,
    low: float = 0,
    high: float = math.inf,
    choices: tuple[str, ...] = (),
    form: str = "",
    needs: str = "",
) -> Any:
    """Declare a setting. Its variable is the field's name in capitals, and its type is the default's.

    It acts only if the condition `needs` holds. A condition is NAME, for a setting that is on, or NAME=value.
    """
    rules = {"doc": doc, "low": low, "high": high, "choices": choices, "form": form, "needs": needs}
    return dataclasses.field(default=default, metadata=rules)


ttt_setting = functools.partial(setting, needs="TTT_ENABLED")
phase_setting = functools.partial(setting, needs="PHASED_TTT_PREFIX_DOCS")
tilt_setting = functools.partial(setting, needs="NGRAM_TILT_ENABLED")
# Those of optional files are declared here too, since every checkpoint and artifact carries all settings.
int6_setting = functools.partial(setting, needs="QUANTIZER=int6")
cache_setting = functools.partial(setting, needs="NGRAM_CACHE")
ppm_setting = functools.partial(setting, needs="PPM_ENABLED")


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
    prequant_only: bool = setting(False, "Stop after the score before quantisation, with a checkpoint to export later")
    equal_gpu_seconds: bool = setting(False, "On fewer than 8 ranks, each clock's limit is the GPU-seconds of 8")
    submission_size_cap: int = setting(16_000_000, "Most bytes of code plus model", low=1)
    submission_author: str = setting("", "The author named in submission.json")
    submission_github_id: str = setting("", "The GitHub id named in submission.json")
    val_docs: int = setting(0, "Score only the first N documents, labelled as a subset; 0 is all")
    val_tokens: int = setting(0, "Score at most N targets, labelled as a subset; 0 is all")
    train_log_every: int = setting(500, "Steps between training loss lines; 0 is never")
    val_loss_every: int = setting(0, "Steps between validations, which are off the clock; 0 is never")
    min_steps: int = setting(0, "On a slow machine, raise MAX_WALLCLOCK_SECONDS to fit N steps; 0 is never")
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
        "auto",
        "FlashAttention-3, torch's flash kernel or SDPA, of which auto takes the first that runs",
        choices=("auto", "flash3", "flash", "sdpa"),
    )
    triton_kernels: bool = setting(True, "On Hopper and later GPUs, fuse the MLP's activation and the loss")
    memory_gb: float = setting(
        0.0, "Memory a rank may spend on activations; 0 is 80% of a GPU, or 2 GB on a CPU", 0, 1e6
    )


@dataclass(frozen=True)
class ModelSettings:
    vocab_size: int = setting(8192, "Tokens; follows the tokenizer", low=2, high=65536)
    fuse_markers: bool = setting(True, "Read a lone space and the case marker after it as one token")
    fused_ids: str = setting(
        "",
        "Follows the tokenizer: that space's id, and then each marker's and its pair's",
        form=r"\d{1,5}(,\d{1,5},\d{1,5})+",
    )
    num_layers: int = setting(11, "Layers", low=1)
    model_dim: int = setting(512, "Width, a multiple of 8", low=8)
    num_heads: int = setting(8, "Query heads", low=1)
    num_kv_heads: int = setting(4, "Key/value heads", low=1)
    mlp_mult: float = setting(5.0, "MLP width over model width", low=0.125)
    rope_dims: int = setting(16, "Channels of each head that rotate", low=2)
    rope_base: float = setting(10000.0, "Base of the rotary frequencies", low=1)
    logit_softcap: float = setting(30.0, "Logits are squashed to within this", low=1)
    qk_gain_init: float = setting(5.25, "Start value of each head's query gain")
    xsa_last_n: int = setting(11, "The last N layers remove a head's component along its own value")
    ln_scale: bool = setting(True, "Divide the normed inputs of layer n by sqrt(n + 1)")
    smear_gate_enabled: bool = setting(True, "Add a gated share of the previous token's embedding")
    sparse_attn_gate_enabled: bool = setting(True, "Gate each head's output")
    sparse_attn_gate_scale: float = setting(
        0.5, "Multiplies the head gate before its sigmoid", needs="SPARSE_ATTN_GATE_ENABLED"
    )
    mlp_gate_enabled: bool = setting(True, "Gate the MLP's output")
    gate_window: int = setting(12, "Channels that the smear, head and MLP gates read", low=1)
    loop_start: int = setting(3, "First looped layer", needs="NUM_LOOPS")
    loop_end: int = setting(5, "Last looped layer", needs="NUM_LOOPS")
    num_loops: int = setting(2, "Extra rounds through the looped layers; 0 is off")
    parallel_start_layer: int = setting(8, "From this layer on, attention and MLP run in two lanes; 0 is off")
    gated_attention: bool = setting(False, "Gate each head's output by the whole attention input")
    ve_dim: int = setting(0, "Width of a second token table, which is added to attention's values; 0 is off")
    ve_layers: str = setting("7,8,9,10", "The layers that add it", form=r"\d+(,\d+)*", needs="VE_DIM")

    @property
    def fusion(self) -> MarkerFusion:
        space, *others = map(int, (self.fused_ids or "0").split(","))
        return MarkerFusion(space, markers=tuple(others[::2]), fused=tuple(others[1::2]))

    @property
    def value_layers(self) -> list[int]:
        return [int(layer) for layer in self.ve_layers.split(",")] if self.ve_dim else []

    @property
    def head_dim(self) -> int:
        return self.model_dim // self.num_heads

    @property
    def kv_dim(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def mlp_dim(self) -> int:
        return int(self.mlp_mult * self.model_dim)

    @property
    def joint_widths(self) -> list[int]:
        """One product gives the queries, the keys, the values, the logits of each kind of head gate, and padding."""
        gates = [self.num_heads] * (self.sparse_attn_gate_enabled + self.gated_attention)
        widths = [self.model_dim, self.kv_dim, self.kv_dim, *gates]
        return [*widths, -sum(widths) % 8]  # a GPU's attention wants tokens a multiple of 16 bytes apart

    def visits(self, looped: bool) -> tuple[int, ...]:
        """The layers in the order in which they run: by default 0 1 2 3 4 5, 3 4 5, 3 4 5, 6 7 8 9 10 when looped."""
        layers = tuple(range(self.num_layers))
        loop = layers[self.loop_start : self.loop_end + 1]
        extra_rounds = self.num_loops if looped else 0
        return layers[: self.loop_end + 1] + loop * extra_rounds + layers[self.loop_end + 1 :]


@dataclass(frozen=True)
class TrainSettings:
    max_wallclock_seconds: float = setting(600.0, "Budget for training plus calibration; 0 leaves only ITERATIONS")
    iterations: int = setting(20000, "Most steps; the schedule follows whichever limit is nearer", low=1)
    train_batch_tokens: int = setting(786432, "Tokens in a step", low=1, high=2**31)
    micro_batches: int = setting(8, "Parts of a step, each clipped on its own and dealt out to the ranks", low=1)
    train_seq_len: int = setting(3072, "Documents are cut every N tokens", low=1, high=MAX_CONTEXT)
    train_seq_schedule: str = setting(
        "1024@0.1,2048@0.7",
        "Earlier cuts, as tokens@until; 0, or giving TRAIN_SEQ_LEN alone, is none",
        form=r"0|[1-9]\d*@\d*\.?\d+(,[1-9]\d*@\d*\.?\d+)*",
    )
    grad_clip_norm: float = setting(0.3, "Largest gradient norm of a micro-batch; 0 is off")
    warmup_steps: int = setting(20, "Steps on synthetic tokens that prime the compiler, off the clock")
    warmdown_frac: float = setting(0.85, "Last share of the run, over which the rates fall", high=1)
    min_lr: float = setting(0.1, "Floor of the rate multiplier", high=1)
    enable_looping_at: float = setting(0.35, "Progress at which looping starts", high=1, needs="NUM_LOOPS")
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
    ema_decay: float = setting(
        0.9965, "Decay of the exported weight average; 0 exports the last weights", high=1, needs="SWA_ENABLED=0"
    )
    swa_enabled: bool = setting(False, "Export a plain average instead, taken once the rate multiplier is under 0.2")
    swa_every: int = setting(50, "Steps between that average's samples", low=1, needs="SWA_ENABLED")
    gptq_calibration_batches: int = setting(2, "Training batches that give the Hessians, on the clock", low=1)
    gptq_reserve_seconds: float = setting(0.5, "Least time kept for calibration; more is kept if it measures slower")

    @property
    def seq_len_stages(self) -> list[tuple[int, float]]:
        """The longest segment in each stage of training, and the progress at which the stage ends."""
        stages = re.findall(r"(\d+)@([\d.]+)", self.train_seq_schedule)
        earlier = [(int(tokens), float(until)) for tokens, until in stages]
        return [*earlier, (self.train_seq_len, math.inf)]

    @property
    def is_long(self) -> bool:
        """Long enough to repay the compiler's time on a CPU."""
        return self.iterations >= 1000 and not 0 < self.max_wallclock_seconds < 300

    @property
    def micro_batch_tokens(self) -> int:
        return self.train_batch_tokens // self.micro_batches


@dataclass(frozen=True)
class ExportSettings:
    quantizer: str = setting(
        "trellis", "trellis fills the cap; giving bits, sigmas or LQER implies int6", choices=("trellis", "int6")
    )
    compressor: str = setting("ans", "Packs the codes: an entropy coder, or for int6, zstd", choices=("ans", "zstd"))
    bits_per_weight: float = setting(
        0.0,
        "If SUBMISSION_SIZE_CAP is not given, it allows N bits a weight; 0 is off",
        0,
        16,
        needs="QUANTIZER=trellis",
    )
    matrix_bits: int = int6_setting(6, "Bits of a layer matrix's codes", low=2, high=8)
    embed_bits: int = int6_setting(7, "Bits of the embedding's codes", low=2, high=8)
    attn_clip_sigmas: float = int6_setting(13.0, "Range of an attention row's codes, in deviations", low=0.1)
    mlp_clip_sigmas: float = int6_setting(11.5, "Range of an MLP row's codes, in deviations", low=0.1)
    embed_clip_sigmas: float = int6_setting(14.0, "Range of an embedding row's codes, in deviations", low=0.1)
    matrix_clip_sigmas: float = int6_setting(12.85, "Range of the codes of any other matrix, in deviations", low=0.1)
    lqer_enabled: bool = int6_setting(True, "Store a low-rank correction for the worst matrices")
    lqer_top_k: int = setting(3, "Matrices corrected", needs="LQER_ENABLED")
    lqer_rank: int = setting(4, "Rank of a correction", low=1, needs="LQER_ENABLED")
    lqer_factor_bits: int = setting(4, "Bits of a correction's right factor", low=2, high=8, needs="LQER_ENABLED")
    lqer_asym_group: int = setting(64, "Values of the right factor that share a step", low=1, needs="LQER_ENABLED")


class ScorerKind(NamedTuple):
    class_name: str
    names: tuple[str, ...]  # of the scores that it gives
    switch: str  # the condition that turns it on
    file: str = ""  # the optional file that has the class, if this script does not


# The one table of scorers. A row takes the place of an earlier one that gives the same scores. "control", the model's
# own score, is always totalled too.
SCORERS = (
    ScorerKind("Tilt", ("tilt", "hedge"), "NGRAM_TILT_ENABLED"),
    ScorerKind("WordTilt", ("tilt", "hedge"), "WITHIN_BOOST", file="word_hints.py"),
    ScorerKind("WordTilt", ("tilt", "hedge"), "WORD_BOOST", file="word_hints.py"),
    ScorerKind("NgramCache", ("cache",), "NGRAM_CACHE", file="cache.py"),
    ScorerKind("PPM", ("ppm",), "PPM_ENABLED", file="ppm.py"),
    ScorerKind("Mixer", ("mixer",), "MIXER_ENABLED"),
    ScorerKind("DocumentMixer", ("mixer",), "NGRAM_SCOPE=document", file="document_mixer.py"),
)
SCORE_NAMES = tuple(dict.fromkeys(name for kind in SCORERS for name in kind.names))
SCORER_SWITCHES = {name: next(kind.switch.lower() for kind in SCORERS if name in kind.names) for name in SCORE_NAMES}

# What the default run does not use is in golf/optional/. A run counts such a file when its condition holds.
OPTIONAL_FILES = {"QUANTIZER=int6": "int6.py", **{kind.switch: kind.file for kind in SCORERS if kind.file}}


@dataclass(frozen=True)
class ScoreSettings:
    scorer: str = setting(
        "auto", "Headline scorer; auto is the last one enabled", choices=("auto", "control", *SCORER_SWITCHES)
    )
    eval_seq_len: int = setting(3072, "Without TTT, documents are cut every N tokens", low=1, high=MAX_CONTEXT)
    eval_stride: int = setting(
        0, "Without TTT, slide the window by N tokens instead of cutting; 0 is off", needs="TTT_ENABLED=0"
    )
    ttt_enabled: bool = setting(True, "Adapt to each document after scoring each chunk of it")
    ttt_chunk_size: int = setting(48, "Targets scored between two updates", low=1)
    ttt_first_chunk: int = ttt_setting(16, "Chunks start this small, and grow as a quarter of their position; 0 is off")
    ttt_chunk_growth: float = ttt_setting(
        0.0, "Later chunks grow to this share of their position in the document", 0, 1e6
    )
    ttt_max_chunk: int = setting(256, "Chunks stop growing at this size", low=1, needs="TTT_CHUNK_GROWTH")
    ttt_recompute: int = ttt_setting(MAX_CONTEXT, "Tokens before a chunk that are read again; earlier keys are cached")
    ttt_eval_seq_len: int = ttt_setting(3072, "Tokens that the model reads for a chunk", low=1, high=MAX_CONTEXT)
    ttt_batch_size: int = ttt_setting(32, "Most documents scored side by side", low=1, high=2**20)
    ttt_lora_rank: int = ttt_setting(80, "Rank of the adapters", low=1, high=4096)
    ttt_lora_alpha: float = ttt_setting(144.0, "An adapter's output is multiplied by alpha over rank")
    ttt_lora_lr: float = ttt_setting(7.5e-5, "AdamW rate of the adapters; it grows as the root of the chunk")
    ttt_beta2: float = ttt_setting(0.99, "Second AdamW beta of the adapters; the first is 0", high=0.999999)
    ttt_weight_decay: float = ttt_setting(0.5, "Weight decay of the adapters")
    ttt_q_lora: bool = ttt_setting(False, "Adapt the queries")
    ttt_k_lora: bool = ttt_setting(True, "Adapt the keys")
    ttt_v_lora: bool = ttt_setting(False, "Adapt the values")
    ttt_o_lora: bool = ttt_setting(True, "Add an adapter from the attention's input to its output")
    ttt_mlp_lora: bool = ttt_setting(True, "Add an adapter from the MLP's input to its output")
    phased_ttt_prefix_docs: int = ttt_setting(
        2500, "With TTT, all weights also learn from the first N documents; 0 is off"
    )
    phased_ttt_num_phases: int = phase_setting(1, "Those documents are scored in N parts, with SGD after each", 1, 1000)
    ttt_warm_start_a: bool = phase_setting(
        True, "After a phase, documents start from the A that its last one ended with"
    )
    asym_logit_rescale: bool = phase_setting(
        True, "A phase also learns one softcap for positive logits and one for negative"
    )
    ngram_tilt_enabled: bool = setting(True, "Also total the scorers tilt and hedge")
    token_order: int = tilt_setting(16, "A hint's context is the last N - 1 tokens", low=2, high=256)
    token_threshold: float = tilt_setting(0.8, "Least share of a context's followers that makes a hint", high=1)
    token_boost: float = tilt_setting(2.625, "Nats added to a hint's logit", high=30)
    within_tau: float = setting(0.45, "Least share for a hint from the tokens of the word so far", needs="WITHIN_BOOST")
    within_boost: float = tilt_setting(0.0, "Boost of such a hint; 0 is off", high=30)
    word_order: int = setting(
        4, "A word hint's context is the last N - 2 words and the word so far", low=2, high=64, needs="WORD_BOOST"
    )
    word_tau: float = setting(0.65, "Least share for a word hint", needs="WORD_BOOST")
    word_boost: float = tilt_setting(0.0, "Boost of a word hint; 0 is off", high=30)
    agree_add_boost: float = tilt_setting(0.5, "Added to the boost when two sources give the same hint", high=30)
    ngram_cache: bool = setting(False, "Also total the scorer cache")
    ngram_min_order: int = cache_setting(2, "The cache's shortest n-grams", low=2, high=64)
    ngram_order: int = cache_setting(11, "The cache's longest n-grams", low=2, high=64)
    ngram_entropy: bool = cache_setting(True, "The cache's weight follows the model's entropy and the order")
    ngram_alpha: float = setting(0.4, "The cache's weight otherwise", high=0.999, needs="NGRAM_ENTROPY=0")
    ngram_ent_base: float = setting(0.05, "The cache's weight at low entropy", needs="NGRAM_ENTROPY")
    ngram_ent_range: float = setting(0.55, "What high entropy adds to it", needs="NGRAM_ENTROPY")
    ngram_learnt_weight: bool = cache_setting(True, "Learn how much of that weight to use, down to none")
    hedge_enabled: bool = cache_setting(
        False, "Mix the cache's result with the model again; not the switch of scorer hedge"
    )
    hedge_beta: float = setting(2.0, "Rate of that Hedge", needs="HEDGE_ENABLED")
    ppm_enabled: bool = setting(False, "Also total the scorer ppm")
    ppm_order: int = ppm_setting(5, "Bytes in PPM's longest context", high=8)
    ppm_conf_threshold: float = ppm_setting(0.9, "PPM is confident when its top probability reaches this", high=1)
    ppm_lambda_lo: float = ppm_setting(0.05, "The model's weight when PPM is confident", high=1)
    ppm_lambda_hi: float = ppm_setting(0.9, "The model's weight otherwise", high=1)
    ppm_learnt_weight: bool = ppm_setting(True, "Learn how much of PPM's weight to use, down to none")
    ppm_subset_tokens: int = ppm_setting(0, "PPM scores only the first N targets, and is never the headline; 0 is all")
    mixer_enabled: bool = setting(True, "Also total the scorer mixer")
    ngram_scope: str = setting(
        "stream",
        "What the mixer remembers: all the text so far, or one document",
        choices=("stream", "document"),
        needs="MIXER_ENABLED",
    )

    @property
    def scorer_kinds(self) -> list[ScorerKind]:
        values = {name.upper(): value for name, value in vars(self).items()}
        return list({kind.names: kind for kind in SCORERS if not unmet(kind.switch, values)}.values())

    @property
    def scorers(self) -> tuple[str, ...]:
        return ("control", *(name for kind in self.scorer_kinds for name in kind.names))

    @property
    def possible_headlines(self) -> tuple[str, ...]:
        return tuple(name for name in self.scorers if not (name == "ppm" and self.ppm_subset_tokens))

    @property
    def headline(self) -> str:
        return self.possible_headlines[-1] if self.scorer == "auto" else self.scorer

    @property
    def ttt_uses_kv_cache(self) -> bool:
        """By default it does not: the whole window is run again for each chunk, with the newest adapters."""
        return self.ttt_enabled and self.ttt_recompute + self.ttt_chunk_size < self.ttt_eval_seq_len

    def plain(self) -> ScoreSettings:
        """Without TTT, a sliding window or scorers."""
        switches: dict[str, Any] = dict.fromkeys(SCORER_SWITCHES.values(), False)
        return dataclasses.replace(self, scorer="auto", ttt_enabled=False, eval_stride=0, **switches)


class Stage(NamedTuple):
    """Of training. Progress is the share of the time or of the steps that has been spent, whichever is larger."""

    start: float  # the progress at which it begins
    seq_len: int  # the longest segment
    looped: bool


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

    @property
    def stages(self) -> list[Stage]:
        """The one table of training's stages. By default:

        start   0       0.1     0.35    0.7
        seq_len 1024    2048    2048    3072
        looped  no      no      yes     yes
        """
        cuts = self.train.seq_len_stages
        looped_from = self.train.enable_looping_at if self.model.num_loops else math.inf
        starts = sorted({0.0, looped_from, *(until for _, until in cuts)} - {math.inf})
        return [Stage(at, next(tokens for tokens, until in cuts if at < until), at >= looped_from) for at in starts]

    @property
    def optional_files(self) -> tuple[str, ...]:
        values = self.variables()
        files = [file for switch, file in OPTIONAL_FILES.items() if not unmet(switch, values)]
        compiles_on_cpu = self.run.compile == "on" or (self.run.compile == "auto" and self.train.is_long)
        if compiles_on_cpu and max(tokens for tokens, _ in self.train.seq_len_stages) <= 512:
            files.append("banded_attention.py")
        return tuple(dict.fromkeys(files))


AS_PUBLISHED = """
    FUSE_MARKERS=0 MLP_MULT=4 TRAIN_SEQ_LEN=2048 QUANTIZER=int6 GPTQ_CALIBRATION_BATCHES=16 EVAL_SEQ_LEN=2560
    TTT_EVAL_SEQ_LEN=2560 TTT_FIRST_CHUNK=0 PHASED_TTT_PREFIX_DOCS=0 PHASED_TTT_NUM_PHASES=3 TTT_WARM_START_A=0
    ASYM_LOGIT_RESCALE=0 MIXER_ENABLED=0 MLP_GATE_ENABLED=0"""
PRESETS = {
    "record": "",
    "pr2135": f"""{AS_PUBLISHED}
        QK_GAIN_INIT=5 GPTQ_CALIBRATION_BATCHES=32 LQER_ASYM_GROUP=32 TTT_Q_LORA=1 TTT_K_LORA=0 TTT_V_LORA=1
        TTT_LORA_LR=8e-5 TTT_WEIGHT_DECAY=2 TTT_BATCH_SIZE=64 PHASED_TTT_PREFIX_DOCS=2500 PHASED_TTT_NUM_PHASES=1
        TTT_WARM_START_A=1 ASYM_LOGIT_RESCALE=1 SCORER=tilt""",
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
    "one_gpu": "MAX_WALLCLOCK_SECONDS=4800 EQUAL_GPU_SECONDS=1",
    # The cap leaves its 11.5M weights as many bits each as the contest's leaves 41.7M. A tenth of the split is scored.
    "proxy": """
        MODEL_DIM=256 NUM_HEADS=4 NUM_KV_HEADS=2 MAX_WALLCLOCK_SECONDS=480 TRAIN_BATCH_TOKENS=196608 MICRO_BATCHES=4
        SUBMISSION_SIZE_CAP=4470000 VAL_DOCS=5000 PHASED_TTT_PREFIX_DOCS=250 TTT_LORA_RANK=40 TTT_LORA_ALPHA=72
        EQUAL_GPU_SECONDS=1""",
    "demo": """
        NUM_LAYERS=6 MODEL_DIM=128 NUM_HEADS=2 NUM_KV_HEADS=1 LOOP_START=2 LOOP_END=3 NUM_LOOPS=1
        PARALLEL_START_LAYER=5 QK_GAIN_INIT=2 MAX_WALLCLOCK_SECONDS=90 TRAIN_BATCH_TOKENS=4096 MICRO_BATCHES=4
        TRAIN_SEQ_LEN=256 WARMUP_STEPS=4 MATRIX_LR=0.02 MUON_MOMENTUM=0.95 MIN_STEPS=10 BITS_PER_WEIGHT=3.06
        GPTQ_CALIBRATION_BATCHES=2 TRAIN_LOG_EVERY=50 EVAL_SEQ_LEN=256 TTT_EVAL_SEQ_LEN=256 TTT_CHUNK_SIZE=48
        TTT_LORA_RANK=16 TTT_LORA_ALPHA=28.8 TTT_LORA_LR=2e-3 TTT_RECOMPUTE=16 TTT_BATCH_SIZE=16""",
    "smoke": """
        MODEL_DIM=32 NUM_HEADS=4 NUM_KV_HEADS=2 ROPE_DIMS=4 MAX_WALLCLOCK_SECONDS=0 ITERATIONS=8
        TRAIN_BATCH_TOKENS=1024 MICRO_BATCHES=4 TRAIN_SEQ_LEN=128 WARMUP_STEPS=1 GPTQ_CALIBRATION_BATCHES=1
        TRAIN_LOG_EVERY=1 DTYPE=float32 VAL_DOCS=4 VAL_TOKENS=1024 EVAL_SEQ_LEN=128 TTT_EVAL_SEQ_LEN=128
        TTT_LORA_RANK=4 TTT_LORA_ALPHA=7.2 TTT_LORA_LR=1e-3""",
}

# ---- Reading the variables -------------------------------------------------------------------------------------------
# This is harness, and a reader may skip to section 2. It stands before the libraries, which take seconds to import, so
# that --help and a mistyped variable are answered at once.


class RunError(Exception):
    """The run cannot go on, for a reason that one message explains."""

    status = 1


class UserError(RunError):
    """A mistake in the settings or the files. The message names the cause and the fix."""

    status = 2


class DoesNotFit(UserError):
    """The settings are sound, but ask for more time, memory, disk or bytes than there are."""


class ForeignFile(UserError):
    """A file that is whole, but that needs code which this script lacks."""


class Interrupted(RunError):
    """Something outside stopped the run, and the same command will continue it."""


GROUPS: dict[str, Any] = {name: type(group) for name, group in vars(Settings()).items()}
DECLARED: dict[str, Any] = {f.name.upper(): f for group in GROUPS.values() for f in dataclasses.fields(group)}
INT6_SETTINGS = Settings().variables("export").keys() - {"QUANTIZER", "COMPRESSOR", "BITS_PER_WEIGHT"}

# Other entries' variables, with the one value that describes what we do. None: any value will do.
OTHER_ENTRIES = {
    **dict.fromkeys(("NGRAM_BUCKETS", "SMEAR_GATE_BOS_FIX"), None),
    **dict.fromkeys(("FUSED_CE_ENABLED", "LQER_ASYM_ENABLED", "TIE_EMBEDDINGS", "TTT_UPDATE_EVERY"), True),
    **dict.fromkeys(("BIGRAM_VOCAB_SIZE", "GRADQUANT_ENABLED", "TTT_BETA1", "TTT_LORA_EMA_DECAY"), False),
    "NGRAM_HINT_PRECOMPUTE_OUTSIDE": False,
}
OTHER_WORDS = {("COMPRESSOR", "pergroup"): "ans"}  # for a choice of ours that does the same job
OUR_PREFIXES = ("TTT_", "PHASED_TTT_", "MUON_", "GPTQ_", "LQER_", "NGRAM_", "PPM_", "MIXER_", "WARMDOWN_")
DATA_ALIASES = ("DATA_DIR", "DATASETS_DIR")  # other entries' names for DATA_PATH; the later wins
DATA_NAMES = (*DATA_ALIASES, "CASEOPS_ENABLED")  # the last must be true of the data
DATA_VARIABLE = re.compile(
    r"DATASET|TOKENIZER|((MAX|NUM)_)?(DATA|DATASETS?|TOKENIZER|TRAIN|VAL)(_[A-Z]+)*"
    r"_(DIR|PATH|ROOT|FOLDER|FILES?|GLOB|PATTERN|NAME|VARIANT|SPLIT|SHARDS|FRACTION)"
)
# The only near misses that are let through, as NAME=value: they are known to be other programs'.
LOOKALIKES = re.compile(r"(NUM_THREADS|MEMORY_MB|SPEED|RESET|COMPILER)=.*|MODEL_DIR=\D.*|SEEDS=.*[ ,].*")
TRUTH = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n", "off"), False),
}


def parse_setting(name: str, text: str) -> Any:
    kind = type(DECLARED[name].default)
    rules = DECLARED[name].metadata
    word = text.strip().lower()
    if text.encode(errors="replace").decode() != text:
        raise UserError(f"{name} holds bytes that are not UTF-8. Set it again from a UTF-8 terminal or file.")
    if rules["choices"]:
        word = OTHER_WORDS.get((name, word), word)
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
        high = min(rules["high"], 2**63 - 1 if kind is int else sys.float_info.max)
        if rules["low"] <= number <= high and kind(number) == number:
            return kind(number)
    span = f"of {rules['low']} or more" if rules["high"] == math.inf else f"from {rules['low']} to {rules['high']}"
    raise UserError(f"{name}={text} is not valid. Use a {'whole ' if kind is int else ''}number {span}.")


def unmet(condition: str, values: Mapping[str, Any]) -> str:
    """The first to fail, of all that this condition's setting needs and then of the condition itself, or ""."""
    if not condition:
        return ""
    name, _, text = condition.partition("=")
    holds = values[name] == parse_setting(name, text) if text else values[name]
    return unmet(DECLARED[name].metadata["needs"], values) or ("" if holds else condition)


def near_misses(name: str) -> list[str]:
    """The settings that this name may have been meant for, likeliest first."""
    name = name.upper()
    words = set(name.split("_"))
    abbreviated = [known for known in DECLARED if known == name.replace("WEIGHT_DECAY", "WD")]
    with_more_words = [known for known in DECLARED if len(words) > 1 and words < set(known.split("_"))]
    anagrams = [known for known in DECLARED if sorted(known) == sorted(name)]
    family = [known for known in DECLARED if name.endswith("_ENABLED") and known.startswith(name[: -len("ENABLED")])]
    switches = [known for known in family if "0 is off" in DECLARED[known].metadata["doc"]]
    return switches + abbreviated + with_more_words + anagrams + difflib.get_close_matches(name, DECLARED, 1, 0.85)


def refuse_unknown(name: str, text: str) -> None:
    """Refuse a variable that is not a setting but was meant as one, since ignoring it would spoil an experiment."""
    if name in OTHER_ENTRIES:
        if OTHER_ENTRIES[name] not in (None, TRUTH.get(text.strip().lower().removesuffix(".0"))):
            raise UserError(
                f"{name} asks for something this entry lacks. Remove it, or set it to {OTHER_ENTRIES[name]:d}."
            )
        return
    if name in DATA_NAMES:
        return
    if DATA_VARIABLE.fullmatch(name):
        raise UserError(f"{name} is not a setting, so other data would be read. Unset it, and use DATA_PATH.")
    close = near_misses(name)
    if (close or name.startswith(OUR_PREFIXES)) and not LOOKALIKES.fullmatch(f"{name}={text}"):
        advice = f"Did you mean {close[0]}? If not, unset it" if close else "Unset it"
        raise UserError(f"{name} is not a setting. {advice}; --help lists every setting.")


def requested_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    """What the user asked for: the presets in order, then the variables. An empty variable counts as unset."""
    texts: dict[str, str] = {}
    mistakes = []
    for preset in re.findall(r"[^,\s]+", environ.get("PRESET", "")):
        if preset not in PRESETS:
            mistakes.append(f"PRESET={preset} does not exist. Use one or more of: {', '.join(PRESETS)}.")
        if preset == "record":  # the defaults, which win over earlier presets too
            texts.clear()
        texts.update(re.findall(r"(\w+)=(\S+)", PRESETS.get(preset, "")))
    texts.update(("DATA_PATH", environ[alias]) for alias in DATA_ALIASES if environ.get(alias))
    texts.update((name, text) for name, text in environ.items() if text)
    if texts.keys() & INT6_SETTINGS:  # these would mean nothing to the trellis
        texts.setdefault("QUANTIZER", "int6")
    if "TRAIN_SEQ_LEN" in texts:  # the default schedule leads up to the default length
        texts.setdefault("TRAIN_SEQ_SCHEDULE", "0")

    requested = {}
    for name, text in texts.items():
        try:
            if name in DECLARED:
                requested[name] = parse_setting(name, text)
            elif not (re.fullmatch(r"DATA(SETS?)?_(DIR|ROOT|FOLDER)", name) and "DATA_PATH" in texts):
                refuse_unknown(name, text)  # a cluster's own DATA_ROOT misleads nobody who has named the data
        except UserError as mistake:
            mistakes.append(str(mistake))
    if mistakes:
        raise UserError("\n  ".join(mistakes))
    return requested


def help_text() -> str:
    lines = [
        "Usage: [NAME=value ...] torchrun --standalone --nproc_per_node=N train_gpt.py",
        "       [NAME=value ...] python train_gpt.py",
        f"\nEvery setting is an environment variable. Presets: {', '.join(PRESETS)}.",
    ]
    for name, group in GROUPS.items():
        lines.append(f"\n{name.capitalize()}:")
        for field in dataclasses.fields(group):
            rules = field.metadata
            choices = f" ({', '.join(rules['choices'])})" if rules["choices"] else ""
            needs = f". Needs {rules['needs']}" if rules["needs"] else ""
            lines.append(f"  {f'{field.name.upper()}={field.default}':<35} {rules['doc']}{choices}{needs}")
    return "\n".join(lines)


def answer_at_once() -> None:
    """Exit if there is nothing to run. Under torchrun a mistake waits until the ranks can report it together."""
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(help_text())
        sys.exit(0)
    try:
        requested_variables({} if "RANK" in os.environ else os.environ)
    except UserError as mistake:
        print(f"error: {mistake}", file=sys.stderr)
        sys.exit(mistake.status)


if __name__ == "__main__":
    answer_at_once()

# ---- The libraries ---------------------------------------------------------------------------------------------------

# Torch's threads would spin for milliseconds while they wait, which on shared cores makes a step many times slower.
# With no spin at all, waking them doubles a small step on a quiet machine. Torch reads both at its import.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

import constriction
import numba
import numpy as np
import sentencepiece
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, cuda, nn
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint as recompute_in_backward
from tqdm import tqdm

if TYPE_CHECKING:
    import triton.language as tl


def jit(**options: Any) -> Callable[[Any], Any]:
    """Compile a loop with numba, which keeps the result in __pycache__ or NUMBA_CACHE_DIR for later processes."""

    def compile_loop(function: Any) -> Any:
        loop = numba.njit(function, nogil=True, **options)
        with contextlib.suppress(OSError, RuntimeError):  # the packed script is no file, or no folder is writable
            # numba names its files after the function, so one of an edited script could otherwise be loaded.
            script = Path(jit.__code__.co_filename).read_bytes()
            function.__qualname__ += "_" + hashlib.sha256(script + __name__.encode()).hexdigest()[:16]
            loop.enable_caching()
            # A full disk or a damaged file then costs only the time to compile.
            loop._cache._guard_against_spurious_io_errors = lambda: contextlib.suppress(Exception)
        return loop

    return compile_loop


# ======================================================================================================================
# 2. The pipeline
# ======================================================================================================================


def run_pipeline(plan: RunPlan) -> Evaluation:
    """The whole run, on every rank. A run that was given a checkpoint or an artifact starts from there."""
    settings = plan.settings
    runtime = plan.runtime

    if plan.artifact is None:
        # On the training clock: all that reads training text, which is the steps and then the calibration.
        checkpoint = plan.checkpoint = plan.checkpoint or train_model(plan)
        runtime.release_memory()

        # For the log alone: off the clocks, and with no effect on the weights.
        metadata = plan.metadata = dataclasses.replace(checkpoint.metadata, settings=settings.stored())
        averaged = load_model(metadata, checkpoint.weights, runtime)
        prequant = plan.prequant = plain_score(averaged, metadata.looped, plan.split, settings, runtime)
        runtime.log(f"diagnostic pre-quantization {prequant} time:{runtime.lap():.1f}s")
        if settings.run.prequant_only:
            return Evaluation({"prequant": prequant})

        # On neither clock, and with no text: quantise into the bytes that the script leaves under the cap.
        cap = settings.run.submission_size_cap
        plan.artifact = on_rank_zero(lambda: export_artifact(checkpoint, metadata, plan.room, cap))
        runtime.log(f"quantizer:{settings.export.quantizer} export_time:{runtime.lap():.1f}s")
        note_export(plan, plan.artifact, prequant.bpb)
    save_submission(plan, plan.artifact)

    # On the evaluation clock. Scoring gets the artifact's bytes, and nothing else of the training.
    return evaluate_artifact(plan.artifact, plan.dataset, settings, runtime, plan.make_evaluator)


# ======================================================================================================================
# 3. Model
# ======================================================================================================================

JOINT_MATRICES = ("query", "key", "value")
MEASURED_PRODUCTS = ("joint", "attn_out", "mlp_up", "mlp_down")  # by calibration. A new weight needs no place here
NO_TARGET = -100  # at padding


class AttentionLayout(NamedTuple):
    """Which tokens attend to which. Without cu_seqlens, each row of the batch is one causal segment."""

    positions: Tensor  # [B or 1, T], within the segment
    cu_seqlens: Tensor | None = None  # int32 bounds of the segments that are packed into one row, padded with T
    max_seqlen: int = 0  # no segment is longer
    cached: int = 0  # the first so many tokens of each row are not run: a KVCache holds their keys and values


class LoRA(NamedTuple):
    """Low-rank adapters (Hu and others, 2021) that read one input. Each row of the batch, a document, has its own."""

    a: Tensor  # [B, adapters * rank, D]: every A, so that one product serves them all
    b: Mapping[str, Tensor]  # [B, outputs, rank], by the matrix whose output it changes. It includes every scale

    def changes(self, x: Tensor) -> dict[str, Tensor]:
        """B A x for each adapter. x is [B, T, D]."""
        parts = (x @ self.a.mT).chunk(len(self.b), -1)
        return {name: part @ b.mT for (name, b), part in zip(self.b.items(), parts, strict=True)}


class KVCache:
    """The keys and values [2, B, T, G, E] of one visit. Keys are kept as the product gave them: windows slide."""

    def __init__(self, earlier: Tensor | None) -> None:
        self.earlier = earlier  # of the tokens that are not run
        self.latest: Tensor | None = None  # of all tokens, once the visit has run

    def extend(self, new: Tensor) -> Tensor:
        keys_and_values = new if self.earlier is None else torch.cat([self.earlier, new], 2)
        self.latest = keys_and_values.detach()
        return keys_and_values


class LayerMatrices(NamedTuple):
    """A layer's matrices as they are multiplied: joined, scaled, and cast to the activations' precision."""

    joint: Tensor  # all that reads the attention's input: query, key, value and the head gates
    attn_out: Tensor
    mlp_up: Tensor
    mlp_down: Tensor


def plain_product(name: str, x: Tensor, matrix: Tensor) -> Tensor:
    """`name` is the matrix's in LayerMatrices."""
    return F.linear(x, matrix)


class Attachments(NamedTuple):
    """What a visit gets besides its inputs. A training step attaches nothing."""

    attention_lora: LoRA | None = None
    mlp_lora: LoRA | None = None
    kv_cache: KVCache | None = None
    product: Callable[[str, Tensor, Tensor], Tensor] = plain_product  # calibration has one that also measures
    matrices: LayerMatrices | None = None  # made once, while the weights do not change


NOTHING_ATTACHED = Attachments()


class SharedInputs(NamedTuple):
    """What every visit reads."""

    x0: Tensor  # [B, T, D], the embedded tokens
    rotary: Tensor  # [B or 1, T, 1, 2 E]: rows of rotary_table, of cached tokens too
    layout: AttentionLayout
    value_embeddings: Tensor | None  # [B, T, G * E]


class MLPLane(NamedTuple):
    """The last layers have two residuals, or lanes. Attention reads one and the MLP this one; both write to both."""

    x: Tensor  # [B, T, D]
    carry: Tensor  # [lane]: how much of itself each lane keeps
    write: Tensor  # [attention or MLP, lane]


def rms_norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=2**-23)


def inverse_rms(x: Tensor) -> Tensor:
    """What rms_norm multiplies by, for a norm whose factor joins others."""
    return torch.rsqrt(x.square().mean(-1, True) + 2**-23)


def unstored(work: Callable[[], Tensor]) -> Tensor:
    """work(). Left to itself, the compiler would store its steps for the backward pass, in float32."""
    return recompute_in_backward(work, use_reentrant=False) if torch.compiler.is_compiling() else work()


def gated_norm(x: Tensor, gate: Tensor, bias: Tensor, gain: Tensor) -> Tensor:
    """The MLP's input, scaled so that its output is multiplied by g = sigmoid(gate . x[:window] + bias) (#1941).

    The activation is quadratic, so g MLP(x) = MLP(sqrt(g) x). On this side the gate joins the norm's kernels.
    """
    wide = x.float()
    padding = (0, x.size(-1) - len(gate))  # in one shape, both sums fit into one kernel
    logit = unstored(lambda: F.pad(x[..., : len(gate)] * gate, padding).sum(-1, True)) + bias
    root_of_g = (F.logsigmoid(logit) / 2).exp()  # sqrt's slope would be infinite at a closed gate
    scale = root_of_g * gain * inverse_rms(wide)
    return (wide * scale).to(x.dtype)


def rotary_table(config: ModelSettings) -> Tensor:
    """[MAX_CONTEXT, 2 E]: for each channel of a head a cosine, and then for each a signed sine."""
    frequencies = config.rope_base ** (-torch.arange(0, config.rope_dims, 2).double() / config.rope_dims)
    angles = torch.outer(torch.arange(MAX_CONTEXT).double(), frequencies)
    cos = angles.cos().float()
    sin = angles.sin().float()
    unrotated = torch.zeros(MAX_CONTEXT, config.head_dim - config.rope_dims)
    return torch.cat([cos, cos, unrotated + 1, sin, -sin, unrotated], -1)


def swap_halves(x: Tensor, width: int) -> Tensor:
    """Within each block of `width` channels."""
    channels = x.size(-1)
    if channels % width:
        return swap_halves(F.pad(x, (0, -channels % width)), width)[..., :channels]
    return x.unflatten(-1, (-1, 2, width // 2)).flip(-2).flatten(-3)


def norm_and_rotate(x: Tensor, gains: Tensor, rotary: Tensor, config: ModelSettings) -> Tensor:
    """Each head of x [B, T, heads, E] gets an RMS of its gain, and RoPE (Su and others, 2021) on its first channels.

    Whole heads are multiplied, by 1 and 0 where nothing rotates: split and joined, they would take several kernels.
    """
    wide = x.float()
    scale = gains[:, None] * inverse_rms(wide)

    def rotate() -> Tensor:
        cos, sin = rotary.chunk(2, -1)
        return wide * cos + swap_halves(x, config.rope_dims).float() * sin

    return (unstored(rotate) * scale).to(x.dtype)


def activation(x: Tensor, config: ModelSettings) -> Tensor:
    """A leaky form of the squared ReLU (So and others, 2021)."""
    return F.leaky_relu(x, 0.5).square()


def softcap(raw_logits: Tensor, cap: float | Tensor) -> Tensor:
    """cap * tanh(raw / cap), as in Gemma 2, through the sigmoid, which is quicker."""
    return torch.sigmoid(raw_logits.float() * (2 / cap)) * (2 * cap) - cap


def reference_attention(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout) -> Tensor:
    """Causal attention, one segment at a time. q is [B, T, H, E], and k and v are [B, T, G, E]."""
    if layout.cu_seqlens is None:
        return causal_attention(q, k, v)
    if q.is_cpu and q.dtype != torch.float32:  # the CPU's bfloat16 kernel is built anew for each length
        return reference_attention(q.float(), k.float(), v.float(), layout).to(q.dtype)
    lengths = layout.cu_seqlens.unique_consecutive().diff().tolist()
    segments = zip(q.split(lengths, 1), k.split(lengths, 1), v.split(lengths, 1), strict=True)
    return torch.cat([causal_attention(*segment) for segment in segments], 1)


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """If there are fewer queries than keys, they are those of the last tokens."""
    queries = q.size(1)
    keys = k.size(1)
    mask = None
    if queries < keys:
        positions = torch.arange(keys, device=q.device)  # tril would fix the cache's length in a compiled graph
        mask = positions <= positions[keys - queries :, None]
    if q.dtype == torch.float32 or mask is not None:
        # With grouped heads, a GPU would fall back to the kernel that keeps T x T scores.
        group_size = q.size(2) // k.size(2)
        k = k.repeat_interleave(group_size, 2)
        v = v.repeat_interleave(group_size, 2)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True).transpose(1, 2)


def attention_heads(
    joint: Tensor,
    query_gain: Tensor,
    layout: AttentionLayout,
    rotary: Tensor,
    config: ModelSettings,
    xsa: bool,
    attention: Callable[..., Tensor],
    kv_cache: KVCache | None,
) -> Tensor:
    """All that lies between the attention's two products: from `joint` [B, T, joint_widths] to the heads [B, T, D]."""
    query_width, key_width, *other_widths = config.joint_widths
    qk, v, *gates, _ = joint.split([query_width + key_width, *other_widths], -1)
    qk = qk.unflatten(-1, (-1, config.head_dim))  # [B, T, H + G, E], so that one kernel serves both
    v = v.unflatten(-1, (-1, config.head_dim))
    head_counts = [config.num_heads, config.num_kv_heads]

    # Queries and keys are normed for each head (Henry and others, 2020), so a gain sets the softmax's sharpness.
    gains = F.pad(query_gain, (0, config.num_kv_heads), value=1)
    q, k = norm_and_rotate(qk, gains, rotary[:, -qk.size(1) :], config).split(head_counts, 2)
    values = v
    if kv_cache is not None:
        raw_keys, values = kv_cache.extend(torch.stack([qk[:, :, config.num_heads :], v]))
        k = norm_and_rotate(raw_keys, gains[config.num_heads :], rotary, config)
    heads = attention(q, k, values, layout).unflatten(2, (config.num_kv_heads, -1)).float()  # [B, T, G, H / G, E]

    if xsa:
        # Exclusive self attention (XSA; Zhai, 2026): y - (y . v / v . v) v, with v the token's own value.
        # The residual already holds the token itself, so the heads bring only what is new.
        own = v.unsqueeze(3).expand(heads.shape).float()  # in one shape, both sums fit into one kernel
        heads = heads - (heads * own).sum(-1, True) / own.square().sum(-1, True).clamp_min(1e-24) * own
    for gate in gates:
        heads = heads * torch.sigmoid(gate.float()).view(*heads.shape[:-1], 1)
    return heads.to(joint.dtype).flatten(2)


def reference_mlp(x: Tensor, up: Tensor, down: Tensor, config: ModelSettings) -> Tensor:
    return F.linear(activation(F.linear(x, up), config), down)


def reference_loss(raw_logits: Tensor, targets: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """The cross-entropy [T] of softcap(raw_logits [T, V]), and its gradient by raw_logits. Padding gets 0."""
    logits = softcap(raw_logits, cap)
    real = targets[:, None] != NO_TARGET
    peak = softcap(raw_logits.amax(1, True), cap)
    is_target = torch.arange(raw_logits.size(1), device=raw_logits.device) == targets[:, None]
    odds = (logits - peak).exp()
    total = odds.sum(1, True)
    target_logits = softcap(raw_logits.gather(1, targets[:, None] * real), cap)
    losses = total.log() + peak - target_logits
    # (softmax - one-hot), times the softcap's slope, 1 - tanh^2.
    grad = (odds * (real / total) - is_target.float()) * (1 - (logits * (1 / cap)).square())
    return (losses * real)[:, 0], grad.to(raw_logits.dtype)


class Kernels(NamedTuple):
    """The parts of the model that have a faster form on a GPU. One is used only if it agrees with its reference."""

    attention: Callable[[Tensor, Tensor, Tensor, AttentionLayout], Tensor] = reference_attention
    mlp: Callable[[Tensor, Tensor, Tensor, ModelSettings], Tensor] = reference_mlp
    loss: Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]] = reference_loss


class HeadLoss(torch.autograd.Function):
    """The summed loss of state [T, D]. Its gradients are taken at once, so no [T, V] tensor outlives the call."""

    @staticmethod
    def forward(ctx: Any, state: Tensor, weight: Tensor, targets: Tensor, cap: float, kernel: Any) -> Tensor:
        losses, grad = kernel(state @ weight.T, targets, cap)
        ctx.save_for_backward(grad @ weight, grad.T @ state)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        state_grad, weight_grad = ctx.saved_tensors
        return state_grad * upstream, weight_grad * upstream, None, None, None


def filled(value: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, float(value)))


class Layer(nn.Module):
    """A pre-norm transformer block with grouped-query attention (Ainslie and others, 2023)."""

    depth_scale: Tensor

    def __init__(self, config: ModelSettings, index: int, kernels: Kernels) -> None:
        super().__init__()
        dim = config.model_dim
        self.config = config
        self.kernels = kernels
        self.xsa = index >= config.num_layers - config.xsa_last_n
        self.query = filled(0, dim, dim)
        self.attn_out = filled(0, dim, dim)
        self.key = filled(0, config.kv_dim, dim)
        self.value = filled(0, config.kv_dim, dim)
        self.mlp_up = filled(0, config.mlp_dim, dim)
        self.mlp_down = filled(0, dim, config.mlp_dim)
        self.attn_scale = filled(1, dim)  # of each channel of the sublayer's output
        self.mlp_scale = filled(1, dim)
        self.input_mix = nn.Parameter(torch.stack([torch.ones(dim), torch.zeros(dim)]))  # of the residual and x0
        self.query_gain = filled(config.qk_gain_init, config.num_heads)
        if config.sparse_attn_gate_enabled:
            self.head_gate = filled(0, config.num_heads, config.gate_window)
        if config.mlp_gate_enabled:
            self.mlp_gate = filled(0, config.gate_window)
            self.mlp_gate_bias = filled(5, 1)
        if config.gated_attention:
            self.dense_gate = filled(0, config.num_heads, dim)
            self.dense_gate_bias = filled(4, config.num_heads)
        self.value_scale = filled(1, 1) if index in config.value_layers else None
        # A tensor, not a number, so that layers can share one compiled graph.
        depth_scale = (index + 1) ** -0.5 if config.ln_scale else 1.0
        self.register_buffer("depth_scale", torch.tensor(depth_scale), persistent=False)

    def matrices(self, dtype: torch.dtype) -> LayerMatrices:
        config = self.config
        joint: list[Tensor] = [self.query, self.key, self.value]
        if config.sparse_attn_gate_enabled:
            unread_channels = config.model_dim - config.gate_window
            joint.append(F.pad(config.sparse_attn_gate_scale * self.head_gate, (0, unread_channels)))
        if config.gated_attention:
            joint.append(self.dense_gate)
        if padding := config.joint_widths[-1]:
            joint.append(self.query.new_zeros(padding, config.model_dim))
        # An output scale goes on its matrix, which is far smaller than the output.
        return LayerMatrices(
            joint=torch.cat(joint).to(dtype),
            attn_out=(self.attn_scale[:, None] * self.attn_out).to(dtype),
            mlp_up=self.mlp_up.to(dtype),
            mlp_down=(self.mlp_scale[:, None] * self.mlp_down).to(dtype),
        )

    def forward(
        self, x: Tensor, lane: MLPLane | None, shared: SharedInputs, attached: Attachments
    ) -> tuple[Tensor, Tensor | None]:
        """The next residual [B, T, D], and the MLP's own if there are two lanes."""
        matrices = self.matrices(x.dtype) if attached.matrices is None else attached.matrices
        mix = self.input_mix.to(x.dtype)
        mixed = mix[0] * x + mix[1] * shared.x0
        attention = self.attention(rms_norm(mixed) * self.depth_scale, matrices, shared, attached)
        if lane is None:
            x = mixed + attention
            return x + self.mlp(self.mlp_input(x), matrices, attached), None
        mlp = self.mlp(self.mlp_input(lane.x), matrices, attached)
        return (
            lane.carry[0] * x + lane.write[0, 0] * attention + lane.write[1, 0] * mlp,
            lane.carry[1] * lane.x + lane.write[0, 1] * attention + lane.write[1, 1] * mlp,
        )

    def attention(self, x: Tensor, matrices: LayerMatrices, shared: SharedInputs, attached: Attachments) -> Tensor:
        config = self.config
        changes = {} if attached.attention_lora is None else attached.attention_lora.changes(x)
        joint = attached.product("joint", x, matrices.joint)
        for index, name in enumerate(JOINT_MATRICES):
            if name in changes:
                joint = self.add_to_part(joint, index, changes[name])
        if self.value_scale is not None and shared.value_embeddings is not None:
            joint = self.add_to_part(joint, 2, self.value_scale.to(x.dtype) * shared.value_embeddings)
        if config.gated_attention:
            joint = self.add_to_part(joint, -2, self.dense_gate_bias.to(x.dtype).expand(*x.shape[:2], -1))

        inputs = (joint, self.query_gain, shared.layout, shared.rotary, config, self.xsa)
        heads = attention_heads(*inputs, self.kernels.attention, attached.kv_cache)
        y = attached.product("attn_out", heads, matrices.attn_out)
        if "attn_out" in changes:
            # This adapter reads the sublayer's input, not the heads: it is a bypass around the attention.
            y = y + changes["attn_out"]
        return y

    def add_to_part(self, joint: Tensor, index: int, change: Tensor) -> Tensor:
        start = sum(self.config.joint_widths[:index])
        stop = start + self.config.joint_widths[index]
        return joint + torch.zeros_like(joint).slice_scatter(change, -1, start, stop)

    def mlp_input(self, x: Tensor) -> Tensor:
        if self.config.mlp_gate_enabled:
            return gated_norm(x, self.mlp_gate, self.mlp_gate_bias, self.depth_scale)
        return rms_norm(x) * self.depth_scale

    def mlp(self, x: Tensor, matrices: LayerMatrices, attached: Attachments) -> Tensor:
        if attached.product is not plain_product:  # a fused kernel would not show it the hidden units
            hidden = activation(attached.product("mlp_up", x, matrices.mlp_up), self.config)
            return attached.product("mlp_down", hidden, matrices.mlp_down)
        y = self.kernels.mlp(x, matrices.mlp_up, matrices.mlp_down, self.config)
        if attached.mlp_lora is not None:
            # This one too reads the sublayer's input, not the hidden units: it is a bypass around the MLP.
            y = y + attached.mlp_lora.changes(x)["mlp_down"]
        return y


class GPT(nn.Module):
    """Float32 weights, cast to `dtype` as they are used. The embedding is also the output matrix."""

    rotary: Tensor
    softcaps: nn.Parameter | None  # for positive and for negative logits. Only a phase of the evaluation makes them

    def __init__(self, config: ModelSettings, dtype: torch.dtype, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        self.dtype = dtype
        self.kernels = kernels
        self.embedding = filled(0, config.vocab_size, config.model_dim)
        self.layers = nn.ModuleList(Layer(config, index, kernels) for index in range(config.num_layers))
        skips = len(config.visits(looped=True)) // 2
        self.skip_scale = filled(1, skips, config.model_dim)
        self.skip_gate = filled(0, skips, config.model_dim)
        if config.smear_gate_enabled:
            self.smear_gate = filled(0, config.gate_window)
            self.smear_strength = filled(0, 1)
        if config.parallel_start_layer:
            self.lane_carry = filled(1.1, config.num_layers, 2)
            self.lane_write = filled(1, config.num_layers, 2, 2)
        if config.value_layers:
            self.value_table = filled(0, config.vocab_size, config.ve_dim)
            self.value_strength = filled(0.1, 1)
            self.value_projection = filled(0, config.kv_dim, config.ve_dim)
        self.register_parameter("softcaps", None)
        self.register_buffer("rotary", rotary_table(config).to(dtype), persistent=False)

    def randomize(self, seed: int) -> GPT:
        """The start of training. attn_out and mlp_down stay zero, so each sublayer starts by adding nothing."""
        generator = torch.Generator().manual_seed(seed)
        nn.init.normal_(self.embedding, std=0.005, generator=generator)
        for layer in self.layers:
            for name in ("query", "key", "value", "mlp_up"):
                nn.init.orthogonal_(getattr(layer, name), generator=generator)
        if self.config.value_layers:
            nn.init.normal_(self.value_table, std=0.01, generator=generator)
            nn.init.orthogonal_(self.value_projection, generator=generator)
        return self

    def forward(
        self,
        ids: Tensor,
        layout: AttentionLayout,
        visits: Sequence[int],
        attachments: Sequence[Attachments] = (),
        run_layer: Callable[..., tuple[Tensor, Tensor | None]] = Layer.forward,
    ) -> Tensor:
        """The final normed state [B, T, D]. `attachments` has an entry for each visit; `run_layer` may be compiled."""
        x = self.embed(ids)[:, layout.cached :]
        shared = SharedInputs(
            x0=x,
            rotary=self.rotary[layout.positions].unsqueeze(2),
            layout=layout,
            value_embeddings=self.embed_values(ids[:, layout.cached :]),
        )
        # U-Net skips, as in modded-nanogpt: the first half of the visits push their outputs, and later ones pop them.
        pushes = len(visits) // 2
        skips: list[Tensor] = []
        gates = torch.sigmoid(self.skip_gate)
        residual_shares = gates.to(x.dtype).unbind()
        skip_shares = ((1 - gates) * self.skip_scale).to(x.dtype).unbind()
        mlp_x: Tensor | None = None  # the second lane
        for visit, index in enumerate(visits):
            if mlp_x is None and 0 < self.config.parallel_start_layer <= index:
                mlp_x = x
            if visit >= pushes and skips:
                x = residual_shares[visit - pushes] * x + skip_shares[visit - pushes] * skips.pop()
            lane = None if mlp_x is None else MLPLane(mlp_x, self.lane_carry[index], self.lane_write[index])
            attached = attachments[visit] if attachments else NOTHING_ATTACHED
            x, mlp_x = run_layer(self.layers[index], x, lane, shared, attached)
            if visit < pushes:
                skips.append(x)
        return rms_norm(x if mlp_x is None else (x + mlp_x) / 2)

    def embed(self, ids: Tensor) -> Tensor:
        x = F.embedding(ids, self.embedding).to(self.dtype)
        if self.config.smear_gate_enabled:
            # The smear, from modded-nanogpt: x[t] += strength * sigmoid(gate . x[t, :window]) * x[t - 1].
            gate = torch.sigmoid((x[..., : self.config.gate_window] * self.smear_gate).sum(-1))
            share = self.smear_strength * gate * (ids != BOS)  # nothing crosses from one document into the next
            x = x + share.to(x.dtype)[..., None] * F.pad(x[:, :-1], (0, 0, 1, 0))
        return rms_norm(x)

    def embed_values(self, ids: Tensor) -> Tensor | None:
        if not self.config.value_layers:
            return None
        projection = (self.value_strength * self.value_projection).to(self.dtype)
        return F.linear(F.embedding(ids, self.value_table).to(self.dtype), projection)

    def logits(self, state: Tensor, lora: LoRA | None = None) -> Tensor:
        """The head, as scoring runs it."""
        raw_logits = F.linear(state, self.embedding.to(state.dtype))
        if lora is not None:
            # In bfloat16 a small change would round back to the logit as it was.
            raw_logits = raw_logits.float() + lora.changes(state)["embedding"]
        if self.softcaps is not None:
            return softcap(raw_logits, torch.where(raw_logits > 0, self.softcaps[0], self.softcaps[1]))
        return softcap(raw_logits, self.config.logit_softcap)

    def summed_loss(self, state: Tensor, targets: Tensor) -> Tensor:
        """The same head and its cross-entropy, as training runs them. check_model compares the two."""
        weight = self.embedding.to(state.dtype)
        cap = self.config.logit_softcap
        return HeadLoss.apply(state.flatten(0, 1), weight, targets.flatten(), cap, self.kernels.loss)


class WeightRule(NamedTuple):
    """What becomes of a weight. The rate and the decay are names of settings."""

    optimizer: str  # "muon" or "adamw"
    lr: str
    weight_decay: str
    quantized: bool  # or else it is stored in float16. Any matrix or lookup table can be quantised


# The one table of weights, by the last part of their names. A weight takes the first row that matches.
WEIGHT_RULES = {
    "query|key|value|attn_out|mlp_up|mlp_down": WeightRule("muon", "matrix_lr", "muon_wd", quantized=True),
    "embedding": WeightRule("adamw", "tied_embed_lr", "embed_wd", quantized=True),
    "value_table": WeightRule("adamw", "tied_embed_lr", "embed_wd", quantized=False),
    ".*": WeightRule("adamw", "scalar_lr", "adam_wd", quantized=False),
}


def weight_rule(name: str) -> WeightRule:
    return next(rule for names, rule in WEIGHT_RULES.items() if re.fullmatch(names, name.rpartition(".")[2]))


def is_quantized(name: str) -> bool:
    return weight_rule(name).quantized


# ======================================================================================================================
# 4. Optimizer
# ======================================================================================================================

# (a, b, c) for each Newton-Schulz step, from The Polar Express (Amsel and others, 2025).
POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of a stack of matrices close to 1: X <- a X + (b S + c S^2) X, S = X X'."""
    tall = matrices.size(-2) > matrices.size(-1)
    x = matrices.mT if tall else matrices  # so that S is the smaller square
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for a, b, c in POLAR_EXPRESS:
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x.mT if tall else x


class ScheduledValues(NamedTuple):
    """What changes from step to step, as 0-d tensors so that nothing recompiles."""

    lr_scale: Tensor
    momentum: Tensor
    step: Tensor
    average_share: Tensor  # how much of the exported average this step's weights become


class UpdateRule(NamedTuple):
    muon: bool  # or else AdamW
    lr: float
    weight_decay: float
    betas: tuple[float, float]  # AdamW's
    dtype: torch.dtype  # of Muon's orthogonalisation


def update_shard(
    weights: Tensor, average: Tensor, grad: Tensor, moments: Sequence[Tensor], now: ScheduledValues, rule: UpdateRule
) -> None:
    if rule.muon:
        # Muon (Jordan and others, 2024): Nesterov momentum, orthogonalised. Here its rows are first given length 1.
        moments[0].mul_(now.momentum).add_(grad)
        nesterov = F.normalize(grad + now.momentum * moments[0], dim=-1, eps=1e-7)
        aspect_ratio = max(1, grad.size(-2) / grad.size(-1))
        direction = orthogonalize(nesterov.to(rule.dtype)).float() * aspect_ratio**0.5
    else:
        beta1, beta2 = rule.betas
        mean = moments[0].lerp_(grad, 1 - beta1) / (1 - beta1**now.step)
        square = moments[1].lerp_(grad.square(), 1 - beta2) / (1 - beta2**now.step)
        direction = mean / (square.sqrt() + 1e-8)
    lr = rule.lr * now.lr_scale
    weights.mul_(1 - lr * rule.weight_decay).sub_(lr * direction)
    average.lerp_(weights, now.average_share)


class ParameterBank:
    """Parameters of one rule, moved into one tensor that is sharded over the ranks along its first axis."""

    def __init__(self, parameters: Sequence[nn.Parameter], rule: UpdateRule, runtime: Runtime) -> None:
        self.rule = rule
        unit = parameters[0].shape if rule.muon else torch.Size([8])  # Muon needs whole matrices; 8 keeps alignment
        units = [math.ceil(parameter.numel() / unit.numel()) for parameter in parameters]
        units_a_rank = math.ceil(sum(units) / runtime.world)
        self.weights = torch.zeros(units_a_rank * runtime.world, *unit, device=runtime.device)
        self.grads = torch.zeros_like(self.weights)
        self.grad_of: dict[nn.Parameter, Tensor] = {}
        for parameter, start in zip(parameters, itertools.accumulate(units, initial=0), strict=False):
            weight = self.weights[start:].flatten()[: parameter.numel()].view_as(parameter)
            parameter.data = weight.copy_(parameter.data)
            self.grad_of[parameter] = self.grads[start:].flatten()[: parameter.numel()].view_as(parameter)
        self.shard = self.weights.chunk(runtime.world)[runtime.rank].clone()
        self.shard_average = self.shard.clone()
        self.shard_grad = torch.zeros_like(self.shard)
        self.moments = [torch.zeros_like(self.shard) for _ in range(1 if rule.muon else 2)]


class Optimizer:
    """Muon for the layers' matrices and AdamW for the rest. Each rank updates and averages only its shard.

    Every tensor or number that it or one of its banks holds, also in a list or a dict, is saved and resumed.
    """

    def __init__(self, model: GPT, train: TrainSettings, runtime: Runtime, compiled: bool) -> None:
        self.train = train
        self.runtime = runtime
        self.steps = 0
        self.swa_samples = 0
        groups: dict[tuple[UpdateRule, torch.Size | None], list[nn.Parameter]] = {}
        for name, parameter in model.named_parameters():
            optimizer, lr, weight_decay, _ = weight_rule(name)
            rates = (getattr(train, lr), getattr(train, weight_decay))
            rule = UpdateRule(optimizer == "muon", *rates, (train.beta1, train.beta2), runtime.train_dtype)
            groups.setdefault((rule, parameter.shape if rule.muon else None), []).append(parameter)
        self.banks = [ParameterBank(parameters, rule, runtime) for (rule, _), parameters in groups.items()]
        # Small ones arrive first, while the large ones travel.
        self.banks.sort(key=lambda bank: sum(map(torch.numel, bank.grad_of)))
        self.now = ScheduledValues(*(torch.zeros((), device=runtime.device) for _ in ScheduledValues._fields))
        self.update = torch.compile(update_shard, dynamic=False, fullgraph=True) if compiled else update_shard

    def take_micro_batch(self) -> Tensor:
        """Clip the parameters' gradients and move them into the step's mean. Return their norm before clipping.

        Each micro-batch is clipped on its own, as on #2050's eight GPUs, so any number of ranks takes the same step.
        """
        totals = []
        grads = []
        for bank in self.banks:
            for parameter, total in bank.grad_of.items():
                if parameter.grad is not None:
                    totals.append(total)
                    grads.append(parameter.grad)
                    parameter.grad = None
        norm = torch.stack(torch._foreach_norm(grads)).norm()
        clip = ((self.train.grad_clip_norm or math.inf) / (norm + 1e-6)).clamp(max=1)
        torch._foreach_mul_(grads, clip / self.train.micro_batches)
        torch._foreach_add_(totals, grads)
        return norm

    def average_share(self, lr_scale: float) -> float:
        if not self.train.swa_enabled:
            # The EMA looks back over at most a ninth of the steps so far, or a short run would export its start.
            return max(1 - self.train.ema_decay, 9 / (self.steps + 8))
        # Stochastic weight averaging (Izmailov and others, 2018). Until its first sample it is the newest weights.
        if lr_scale < 0.2 and self.steps % self.train.swa_every == 0:
            self.swa_samples += 1
            return 1 / self.swa_samples
        return 0.0 if self.swa_samples else 1.0

    def step(self, lr_scale: float, momentum: float) -> None:
        """Reduce-scatter, update and all-gather each bank. One is updated while the others travel."""
        self.steps += 1
        self.now.lr_scale.fill_(lr_scale)
        self.now.momentum.fill_(momentum)
        self.now.step.fill_(self.steps)
        self.now.average_share.fill_(self.average_share(lr_scale))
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

    def adopt_average(self) -> None:
        """Make the averaged weights the model's."""
        for bank in self.banks:
            self.runtime.start_collective("all_gather", bank.weights, bank.shard_average)()


# ======================================================================================================================
# 5. Training
# ======================================================================================================================


Shards = Sequence[Any]  # of tokens, each an array or a FusedText
Watch = Callable[[dict[str, float], float], None]  # shows a step's metrics, and the progress at which it was taken


class Row(NamedTuple):
    """Consecutive training tokens, with their documents packed end to end."""

    ids: Tensor  # [1, T]
    targets: Tensor  # [1, T]
    layout: AttentionLayout


class HostRow(NamedTuple):
    ids: np.ndarray
    targets: np.ndarray
    positions: np.ndarray
    cu_seqlens: np.ndarray


@dataclass(frozen=True)
class RowShape:
    tokens: int  # most tokens in a row, unless its one segment has more
    max_seqlen: int  # documents are cut into segments of at most so many tokens
    segments: int  # most segments in a row, those of its padding included
    padded: bool  # all rows get one shape, for the compiler
    seq_len: int = 0  # a shorter cut for now, which changes no shape

    def pack(self, tokens: np.ndarray) -> list[HostRow]:
        """A micro-batch as rows: one, if it fits. Rows end between segments, so none is cut."""
        count = len(tokens) - 1
        document_bounds = np.union1d(np.flatnonzero(tokens[:-1] == BOS), [0, count])
        seq_len = self.seq_len or self.max_seqlen
        starts = [np.arange(begin, end, seq_len) for begin, end in itertools.pairwise(document_bounds)]
        bounds = np.concatenate([*starts, [count]])  # of the segments
        rows = []
        while len(bounds) > 1:
            row_lengths = bounds[1:] - bounds[0]  # if the row ended after each segment
            padding_segments = np.ceil((self.tokens - row_lengths) / self.max_seqlen) if self.padded else 0
            segments = np.arange(1, len(bounds)) + padding_segments
            taken = int(np.flatnonzero((row_lengths <= self.tokens) & (segments <= self.segments)).max(initial=0)) + 1
            row_tokens = tokens[bounds[0] : bounds[taken] + 1].astype(np.int64)
            rows.append(self.row(row_tokens, bounds[: taken + 1] - bounds[0]))
            bounds = bounds[taken:]
        return rows

    def row(self, tokens: np.ndarray, cu_seqlens: np.ndarray) -> HostRow:
        ids = tokens[:-1]
        targets = tokens[1:]
        if self.padded:
            # Padding needs segments too: flash attention leaves garbage at tokens that are in none.
            cu_seqlens = np.append(cu_seqlens[:-1], np.arange(len(ids), self.tokens, self.max_seqlen))
            cu_seqlens = np.pad(cu_seqlens, (0, self.segments + 1 - len(cu_seqlens)), constant_values=self.tokens)
            padding = (0, self.tokens - len(ids))
            ids = np.pad(ids, padding)
            targets = np.pad(targets, padding, constant_values=NO_TARGET)
        positions = np.arange(len(ids)) - np.repeat(cu_seqlens[:-1], np.diff(cu_seqlens))
        return HostRow(ids[None], targets[None], positions[None], cu_seqlens.astype(np.int32))

    def upload(self, row: HostRow, runtime: Runtime) -> Row:
        layout = AttentionLayout(runtime.upload(row.positions), runtime.upload(row.cu_seqlens), self.max_seqlen)
        return Row(runtime.upload(row.ids), runtime.upload(row.targets), layout)


class MarkerFusion(NamedTuple):
    """The official tokenizer cuts " Hello" into a lone space, a case marker and "hello". The model reads the first two
    as one token (#2109), under an id that the data leaves free. That saves a twelfth of the tokens.

    `unfuse` undoes it exactly, so a code for the fused tokens is a code for the data set's. With no markers, it is off.
    """

    space: int = 0
    markers: tuple[int, ...] = ()
    fused: tuple[int, ...] = ()  # for each marker

    def pairs(self, tokens: np.ndarray) -> np.ndarray:
        """The positions of the spaces that a marker follows."""
        spaces = np.flatnonzero(tokens[:-1] == self.space)
        return spaces[np.isin(tokens[spaces + 1], self.markers)]

    def fuse(self, tokens: np.ndarray) -> np.ndarray:
        pairs = self.pairs(tokens)
        result = np.array(tokens)
        for marker, fused in zip(self.markers, self.fused, strict=True):
            result[pairs[tokens[pairs + 1] == marker]] = fused
        return np.delete(result, pairs + 1)

    def unfuse(self, tokens: np.ndarray) -> np.ndarray:
        result = np.array(tokens)
        for marker, fused in zip(self.markers, self.fused, strict=True):
            result[tokens == fused] = marker
        return np.insert(result, np.flatnonzero(result != tokens), self.space)

    def unfused_length(self, tokens: np.ndarray) -> int:
        return len(tokens) + sum(int(np.count_nonzero(tokens == fused)) for fused in self.fused)

    def spell(self, spellings: Sequence[bytes]) -> list[bytes]:
        """The bytes of the model's tokens, from those of the data set's."""
        marker_of = dict(zip(self.fused, self.markers, strict=True))
        return [b" " + spellings[marker_of[i]] if i in marker_of else own for i, own in enumerate(spellings)]


NO_FUSION = MarkerFusion()


def read_wrapping(shards: Shards, start: int, count: int) -> np.ndarray:
    """Tokens of the endless text that the shards make when read in order, over and over."""
    start %= sum(map(len, shards))
    endless = itertools.cycle(shards)
    parts = []
    while count:
        shard = next(endless)
        parts.append(shard[start : start + count])
        start = max(0, start - len(shard))
        count -= len(parts[-1])
    return np.concatenate(parts)


def lr_multiplier(progress: float, train: TrainSettings) -> float:
    """1, and then a straight line down to MIN_LR. There is no warm-up."""
    if not train.warmdown_frac:
        return 1.0
    return min(1.0, max(train.min_lr, (1 - progress) / train.warmdown_frac))


def muon_momentum(step: int, train: TrainSettings) -> float:
    risen = min(1.0, step / train.muon_momentum_warmup_steps) if train.muon_momentum_warmup_steps else 1.0
    return train.muon_momentum_warmup_start + risen * (train.muon_momentum - train.muon_momentum_warmup_start)


class Vote(NamedTuple):
    """What the ranks pool once a step, so that all take the same branches."""

    loss: float
    grad_norm: float  # the mean of the micro-batches', before clipping
    seconds: float  # on the slowest clock
    stop: bool  # some rank got a signal


def train_model(plan: RunPlan) -> Checkpoint:
    """Everything that reads training tokens, on one clock. The checkpoint is saved before a signal can stop the run."""
    settings = plan.settings
    runtime = plan.runtime
    trainer = Trainer(settings, runtime)
    budget = plan_budget(trainer)  # compiles, on synthetic tokens
    clock = Clock(runtime)
    clock.spent = resume(plan, trainer)  # 0, unless an earlier start saved its progress

    def out_of_time() -> bool:
        runtime.synchronize()
        return max(gather(clock.read())) > budget.last_batch

    shards = plan.dataset.training_text(settings.model.fusion)
    runtime.log_off_clock("opening_shards")
    graphs = graphs_compiled()
    with deferred_signals() as signals:
        with watching(plan, trainer.optimizer.steps) as watch:
            clock.start()
            looped = trainer.take_steps(plan, shards, clock, budget.steps, signals, watch)
        steps = trainer.optimizer.steps
        trainer.optimizer.adopt_average()
        hessians, batches = trainer.calibrate(shards, steps, settings.model.visits(looped), out_of_time)
        seconds = clock.stop()
        runtime.lap()

        checkpoint = trainer.checkpoint(plan.dataset, looped, hessians, seconds)
        if not all(tensor.isfinite().all() for tensor in (*checkpoint.weights.values(), *checkpoint.hessians.values())):
            raise RunError("The last step left weights or activations that are not finite. Lower the learning rates.")
        try:  # the line belongs in the log that is saved, but a log that fails must not cost the checkpoint
            runtime.log(
                f"train_seconds:{seconds:.2f} steps:{steps} calibration_batches:{batches} {runtime.costs(graphs)}"
            )
        finally:
            on_rank_zero(lambda: save_checkpoint(plan, checkpoint))
    if any(gather(signals)):
        raise Interrupted("Stopped by a signal after training, whose checkpoint is saved.")
    runtime.log_off_clock("saving")
    return checkpoint


class Trainer:
    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        self.settings = settings
        self.runtime = runtime
        self.compiled = runtime.compiles(repays_on_cpu=settings.train.is_long)
        self.rows = plan_rows(settings, runtime, self.compiled)
        kernels = training_kernels(settings, runtime, self.compiled)
        self.model = GPT(settings.model, runtime.train_dtype, kernels).randomize(settings.run.seed).to(runtime.device)
        self.row_loss = compile_row_loss(self.model, runtime, self.compiled)
        self.start_optimizer()

    def start_optimizer(self) -> None:
        self.optimizer = Optimizer(self.model, self.settings.train, self.runtime, self.compiled and self.runtime.on_gpu)

    def batches(self, shards: Shards, first_step: int, shape: RowShape) -> Iterator[list[list[Row]]]:
        """This rank's micro-batches, step by step. A thread reads and packs one step ahead."""
        train = self.settings.train
        tokens = train.micro_batch_tokens

        def read(step: int) -> list[list[HostRow]]:
            of_step = range(step * train.micro_batches, (step + 1) * train.micro_batches)
            of_rank = of_step[self.runtime.rank :: self.runtime.world]
            return [shape.pack(read_wrapping(shards, index * tokens, tokens + 1)) for index in of_rank]

        with ThreadPoolExecutor(1) as reader:
            pending = reader.submit(read, first_step)
            for step in itertools.count(first_step + 1):
                micro_batches = pending.result()
                pending = reader.submit(read, step)
                yield [[shape.upload(row, self.runtime) for row in rows] for rows in micro_batches]

    def accumulate(self, micro_batches: Sequence[Sequence[Row]], visits: tuple[int, ...]) -> Tensor:
        """Give the optimizer this rank's gradients, and return its parts [2] of the mean loss and gradient norm."""
        train = self.settings.train
        totals = torch.zeros(2, device=self.runtime.device)
        for rows in micro_batches:
            for row in rows:
                loss = self.row_loss(row, visits) / train.micro_batch_tokens
                loss.backward()
                totals[0].add_(loss.detach())
            totals[1].add_(self.optimizer.take_micro_batch())
        return totals / train.micro_batches

    def take_step(
        self, batch: Sequence[Sequence[Row]], looped: bool, progress: float, clock: Clock, signals: Sequence[int] = ()
    ) -> Vote:
        train = self.settings.train
        loss_and_norm = self.accumulate(batch, self.settings.model.visits(looped))
        wait_for_vote = self.runtime.start_vote(loss_and_norm, clock.read(), bool(signals))
        self.optimizer.step(lr_multiplier(progress, train), muon_momentum(self.optimizer.steps, train))
        return wait_for_vote()

    def take_steps(
        self, plan: RunPlan, shards: Shards, clock: Clock, seconds: float, signals: Sequence[int], watch: Watch
    ) -> bool:
        """The training loop, until the seconds or the steps run out. Return whether the last step was looped."""
        run = self.settings.run
        train = self.settings.train
        log = self.runtime.log
        stages = self.settings.stages
        stage = None
        elapsed = saved_at = clock.spent
        while True:
            step = self.optimizer.steps
            progress = max(step / train.iterations, elapsed / seconds)
            reached = max(begun for begun in stages if begun.start <= progress)
            if stage != reached:
                stage = reached
                batches = self.batches(shards, step, dataclasses.replace(self.rows, seq_len=stage.seq_len))
                looping = "enabled" if stage.looped else "disabled"
                log(f"context:{stage.seq_len} layer_loop:{looping} step:{step} frac:{progress:.3f}")

            vote = self.take_step(next(batches), reached.looped, progress, clock, signals)
            step += 1
            if not math.isfinite(vote.loss):
                raise RunError(f"The training loss is {vote.loss} at step {step}. Lower the learning rates.")
            # This step may still be running on a GPU, so another fits only if there is time for two.
            out_of_time = vote.seconds + 2 * (vote.seconds - elapsed) > seconds
            done = out_of_time or step == train.iterations
            metrics = {
                "step": step,
                "loss": vote.loss,
                "lr_scale": lr_multiplier(progress, train),
                "grad_norm": vote.grad_norm,
                "tokens_per_second": train.train_batch_tokens / max(vote.seconds - elapsed, 1e-6),
                "train_seconds": vote.seconds,
            }
            elapsed = vote.seconds

            place = f"step:{step}/{train.iterations}"
            if run.train_log_every and (step % run.train_log_every == 0 or step == 1 or done):
                pace = f"step_avg:{1000 * elapsed / step:.2f}ms tok/s:{step * train.train_batch_tokens / elapsed:.0f}"
                log(f"{place} train_loss:{vote.loss:.6f} train_time:{1000 * elapsed:.0f}ms {pace}")
            if run.val_loss_every and step % run.val_loss_every == 0:
                with clock.paused("validation"):
                    validated = plain_score(self.model, reached.looped, plan.split, self.settings, self.runtime)
                    log(f"{place} {validated}")
                    metrics["val_bpb"] = validated.bpb
            watch(metrics, progress)
            if done:
                if step < train.iterations:
                    log(f"stopping_early: wallclock_cap train_time:{1000 * elapsed:.0f}ms {place}")
                return reached.looped

            if vote.stop or 0 < run.save_every_seconds <= elapsed - saved_at:
                with clock.paused("saving"):
                    saved_at = clock.spent
                    save_progress(self, saved_at, plan.hardware, plan.folder / "progress.bin")
                    log(f"saved_progress step:{step}")
            if vote.stop:
                raise Interrupted(f"Stopped by a signal after step {step}, which is saved.")

    def calibrate(
        self, shards: Shards, first_step: int, visits: tuple[int, ...], out_of_time: Callable[[], bool]
    ) -> tuple[dict[str, Tensor], int]:
        """The Hessians of section 6, as means over tokens and sums over visits, and the batches read: at least one."""
        train = self.settings.train
        runtime = self.runtime
        with_gradients = self.settings.export.quantizer == "trellis"
        shapes = hessian_shapes({name: weight.shape for name, weight in self.model.named_parameters()}, with_gradients)
        hessians = {name: torch.zeros(shape, device=runtime.device) for name, shape in shapes.items()}
        attachments = [Attachments(product=measuring_product(self.model, index, hessians)) for index in visits]

        rows = plan_calibration_rows(self.settings, runtime, self.rows, with_gradients)
        batches = self.batches(shards, first_step, rows)
        done = 0
        with runtime.tensor_core_float32(), torch.set_grad_enabled(with_gradients):
            while done == 0 or (done < train.gptq_calibration_batches and not out_of_time()):
                for row in itertools.chain.from_iterable(next(batches)):
                    state = self.model(row.ids, row.layout, visits, attachments)
                    add_second_moment(hessians["embedding"], state)
                    if with_gradients:
                        self.backpropagate_samples(state, hessians)
                done += 1
        tokens = done * train.train_batch_tokens
        return {name: runtime.sum_(total).div_(tokens) for name, total in hessians.items()}, done

    def backpropagate_samples(self, state: Tensor, hessians: Mapping[str, Tensor]) -> None:
        """Backpropagate the loss of targets that are drawn from the model itself, which runs the measuring hooks.

        The second moment of such gradients is the Fisher information: the curvature of the KL divergence.
        """
        head_input = state.detach().requires_grad_()
        logits = self.model.logits(head_input)[0]
        p = logits.detach().softmax(-1)
        # At the logits it is known without sampling, so rare tokens count too. Only its diagonal, p (1 - p), is kept,
        # and the softcap's slope, which is near 1, is left out.
        hessians["embedding:output"].add_((p - p.square()).sum(0))
        # The same uniform numbers serve every row, so the Hessians do not depend on which rank reads which.
        draws = self.runtime.upload(np.random.default_rng(0).random((len(p), 1), np.float32))
        targets = torch.searchsorted(p.cumsum(1), draws).clamp(max=p.size(1) - 1)
        logits_grad = p.scatter_add_(1, targets, -torch.ones_like(draws))  # softmax - one-hot

        others = {name: weight for name, weight in self.model.named_parameters() if is_measured_by_gradient(name)}
        state_grad, *from_head = backpropagate(logits_grad, logits, [head_input, *others.values()])
        lookup_grad, *from_layers = backpropagate(state_grad, state, [self.model.embedding, *others.values()])
        # A weight's gradient sums those of its tokens. These are independent, so their cross terms average out.
        add_second_moment(hessians["embedding:lookup"], lookup_grad)  # as the input table alone
        for name, grad in zip(others, map(torch.add, from_head, from_layers), strict=True):
            add_second_moment(hessians[name], grad)
            hessians[f"{name}:output"].add_(grad.square().sum(1))

    def checkpoint(self, dataset: Dataset, looped: bool, hessians: Mapping[str, Tensor], seconds: float) -> Checkpoint:
        return Checkpoint(
            metadata=ModelMetadata(self.settings.stored(), dataset.tokenizer_sha256, self.optimizer.steps, looped),
            weights={name: weight.to("cpu", copy=True) for name, weight in self.model.state_dict().items()},
            hessians={name: hessian.cpu() for name, hessian in hessians.items()},
            train_seconds=seconds,
        )


def backpropagate(grad: Tensor, output: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Through a scalar, since torch imports sympy to check the shape of a gradient that it is given."""
    return torch.autograd.grad(output.flatten() @ grad.flatten(), inputs, materialize_grads=True)


def measuring_product(model: GPT, index: int, hessians: Mapping[str, Tensor]) -> Callable[..., Tensor]:
    """For one layer: a product that adds its inputs x, and the gradients g at its outputs, to the Hessians."""
    layer = cast(Layer, model.layers[index])
    prefix = f"layers.{index}."
    output_scales = {"attn_out": layer.attn_scale, "mlp_down": layer.mlp_scale}  # a weight's errors pass through them

    def measure_gradient(name: str, x: Tensor, grad: Tensor) -> None:
        if name == "joint":
            parts = dict(zip(JOINT_MATRICES, grad.split(model.config.joint_widths, -1), strict=False))
        else:
            parts = {name: grad * output_scales.get(name, 1)}
        for matrix, part in parts.items():
            add_weighted_moments(hessians[f"{prefix}{matrix}:input"], hessians[f"{prefix}{matrix}:output"], x, part)

    def product(name: str, x: Tensor, matrix: Tensor) -> Tensor:
        y = F.linear(x, matrix)
        if name not in MEASURED_PRODUCTS:
            return y
        add_second_moment(hessians[hessian_name(prefix + name)], x)  # unweighted, for int6
        if y.requires_grad:
            y.register_hook(functools.partial(measure_gradient, name, x))
        return y

    return product


def add_second_moment(total: Tensor, x: Tensor) -> None:
    rows = x.detach().flatten(0, -2).float()
    total.addmm_(rows.T, rows)


def add_weighted_moments(input_total: Tensor, output_total: Tensor, x: Tensor, grad: Tensor) -> None:
    """Add |g|^2 x x' to H, and |x|^2 g g' / |g| to G. Section 6 says why."""
    size = grad.float().norm(dim=-1, keepdim=True)
    add_second_moment(input_total, x * size)
    add_second_moment(output_total, grad * (x.float().norm(dim=-1, keepdim=True) * size.clamp_min(1e-20).rsqrt()))


def is_measured_by_gradient(name: str) -> bool:
    """A quantised weight whose product calibration does not see, such as a new table.

    With D the weight's gradient, D' D gives its H, and the diagonal of D D' its G, as in Shampoo (Gupta and others,
    2018). That needs no knowledge of how the model uses it.
    """
    return is_quantized(name) and name.rpartition(".")[2] not in ("embedding", *JOINT_MATRICES, *MEASURED_PRODUCTS)


def hessian_name(matrix: str) -> str:
    """Query, key and value read the same input, so they share one Hessian."""
    return re.sub(r"\.(key|value|joint)$", ".query", matrix)


def hessian_shapes(weights: Mapping[str, Sequence[int]], with_gradients: bool) -> dict[str, tuple[int, ...]]:
    """What calibration measures: each matrix's input side and, with gradients, its output side."""
    matrices = {name: shape for name, shape in weights.items() if is_quantized(name)}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, (_, inputs) in matrices.items():
        shapes[hessian_name(name)] = (inputs, inputs)
    if with_gradients:
        for name, (outputs, inputs) in matrices.items():
            is_diagonal = name == "embedding" or is_measured_by_gradient(name)
            shapes[f"{name}:output"] = (outputs,) if is_diagonal else (outputs, outputs)
            if not is_diagonal:
                shapes[f"{name}:input"] = (inputs, inputs)  # for add_weighted_moments
        shapes["embedding:lookup"] = shapes["embedding"]
    return shapes


@dataclass(frozen=True)
class ModelMetadata:
    """What a checkpoint or an artifact says about its model. The files call it the card."""

    settings: dict[str, Any]
    tokenizer_sha256: str | None
    steps: int
    looped: bool

    @property
    def config(self) -> ModelSettings:
        return make_settings(self.settings).model


@dataclass(frozen=True)
class Checkpoint:
    """All that the training clock produced, so that an export needs no training text."""

    metadata: ModelMetadata
    weights: dict[str, Tensor]
    hessians: dict[str, Tensor]
    train_seconds: float


# ======================================================================================================================
# 6. Quantisation
# ======================================================================================================================
# A weight becomes an integer code times a step size. The codes are entropy-coded, so finer steps cost more bytes.
#
# What an error costs. (In this section E, G and H are matrices, not sizes.) With E the weights less their quantised
# values, the model's KL divergence from its old self is about
#     tr(G E H E') / 2   nats a token,
# where H is the second moment of the matrix's inputs and G that of the gradients at its outputs (K-FAC; Martens and
# Grosse, 2015). Calibration measured both.
#
# That takes inputs x and gradients g to be independent, which they are not. A closed MLP gate makes both small, and a
# few tokens that all others attend to (attention sinks) get most of the keys' and values' gradient. A token really
# costs (g' E x)^2 / 2, so each side counts it by its size on the other: H sums |g|^2 x x', and G sums |x|^2 g g' / |g|
# and is scaled to a trace of 1. Dividing by |g| keeps a few huge gradients from deciding G.
#
# Error feedback. Write H = U diag(h)^2 U' and G = W diag(g)^2 W', with U and W upper triangular with ones on the
# diagonal. With R = E U and Z = W' R, the cost is a plain sum of squares:
#     sum over i, j of (g[i] h[j] Z[i, j])^2 / 2.
# The inverses of U and W are triangular too, so E = R inv(U) and R = inv(W') Z can be solved an entry at a time:
#     R[i, j] = E[i, j] - sum over k < j of R[i, k] inv(U)[k, j]
#     Z[i, j] = R[i, j] - sum over k < i of Z[k, j] inv(W)[k, i]
# So weights are rounded in order, each is first moved by these two sums, and Z[i, j] is then just its rounding
# error. With G the identity this is GPTQ (Frantar and others, 2022); the two-sided form is that of YAQA (Tseng and
# others, 2025).
#
# QUANTIZER=int6, an optional file, is #2050's: GPTQ, with rounding to the nearest point of a fixed grid.
# QUANTIZER=trellis, the default, has feedback on both sides, and differs in three more ways:
#   - Weight (i, j) gets the step size coarseness / (g[i] h[j]), so that every weight of the model adds the same cost.
#     Only rows whose steps would be extreme are held within limits, and cost less or more.
#   - Weights are rounded jointly along a trellis, which leaves less error for the same bits.
#   - The one constant, the coarseness, is searched for until the artifact fills the cap.

Arrays = dict[str, np.ndarray]  # integer codes and float16 values, by name
GPTQ_DAMPING = 0.01
ON_TRELLIS = 0  # in the place of a largest code


def damped(hessian: Tensor, damping: float = GPTQ_DAMPING) -> Tensor:
    """Positive definite, whatever the inputs were. A vector stands for a diagonal matrix."""
    result = hessian.to(torch.float64, copy=True)
    diagonal = result.diagonal() if result.dim() == 2 else result
    diagonal += damping * diagonal.mean().clamp_min(1e-12)
    return result


def factor_hessian(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """For H = U diag(h)^2 U': the feedback, which is the inverse of U', and the tolerances 1 / h.

    Row j of the feedback says how the errors before j move weight j. A diagonal Hessian has none.
    """
    if hessian.dim() == 1:
        return torch.empty(len(hessian), 0), hessian.rsqrt().float()
    root = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)  # U diag(h): the flips make it upper triangular
    unit_root = (root / root.diagonal()).float()
    inverse = torch.linalg.solve_triangular(unit_root, torch.eye(len(hessian)), upper=True)
    return inverse.T.contiguous(), root.diagonal().reciprocal().float()


@jit(fastmath=True)
def dot(a: np.ndarray, b: np.ndarray, length: int) -> np.float32:
    total = np.float32(0)
    for k in range(length):
        total += a[k] * b[k]
    return total


@jit()
def round_with_feedback(
    weights: np.ndarray, input_feedback: np.ndarray, output_feedback: np.ndarray, max_code: int
) -> np.ndarray:
    """The codes of weights that are given in units of their steps: the nearest within ±max_code, or ON_TRELLIS.

    Weight (i, j) makes up for the errors to its left through H, and for those above it through G:
        moved = weight[i, j] - sum over k < j of input_feedback[j, k] * R[i, k]
        wanted = moved - sum over k < i of output_feedback[i, k] * Z[k, j]
    Once its code is chosen, R[i, j] = moved - code, and Z[i, j] = wanted - code. So the weights of one antidiagonal,
    where i + j is constant, do not depend on each other, and the trellis can round them together.
    """
    rows, columns = weights.shape
    codes = np.empty((rows, columns), np.int16)
    r = np.empty((rows, columns), np.float32)
    z_by_column = np.empty((columns, rows), np.float32)  # Z'
    # Of the current antidiagonal, by row:
    moved = np.empty(rows, np.float32)
    wanted = np.empty(rows, np.float32)
    chosen = np.empty(rows, np.float32)
    path_costs = np.empty((min(rows, columns) + 1, TRELLIS_STATES), np.float32)  # room for viterbi
    state = np.int64(0)  # runs on from one antidiagonal to the next
    for antidiagonal in range(rows + columns - 1):
        first = max(0, antidiagonal - columns + 1)
        stop = min(rows, antidiagonal + 1)
        for i in range(first, stop):
            j = antidiagonal - i
            moved[i] = weights[i, j] - dot(r[i], input_feedback[j], j)
            wanted[i] = moved[i] - dot(z_by_column[j], output_feedback[i], min(i, output_feedback.shape[1]))
        if max_code == ON_TRELLIS:
            state = viterbi(wanted[first:stop], state, chosen[first:stop], path_costs)
        else:
            for i in range(first, stop):
                chosen[i] = min(max(np.rint(wanted[i]), -max_code), max_code)
        for i in range(first, stop):
            j = antidiagonal - i
            codes[i, j] = chosen[i]
            r[i, j] = moved[i] - chosen[i]
            z_by_column[j, i] = wanted[i] - chosen[i]
    return codes


# ---- The trellis -----------------------------------------------------------------------------------------------------
# Trellis-coded quantisation (Marcellin and Fischer, 1990), on Ungerboeck's 256-state code.
#
# The integers fall into four subsets by their remainder mod 4. A state machine runs along the sequence of codes.
# Each state has two branches, and each branch allows one subset: remainders 0 and 2 in some states, 1 and 3 in the
# others. So the state fixes whether the next code is even or odd, and the code in turn shows which branch was taken.
# A decoder can therefore follow the states by itself, and only code >> 1 is stored: as many bits as on a grid of 2.
#
# The gain is in looking ahead. A code that is not the nearest can lead to states whose parities suit the next weights,
# and Viterbi's algorithm finds the best sequence for a whole antidiagonal. On a long one the mean squared error
# measures about 1/4, against 1/3 on a grid of 2.

TRELLIS_STATES = 256
TRELLIS_ERROR = 0.25  # mean squared, in steps
# The state is a shift register of the last 8 choices of branch. A branch is the 9-bit number 2 * state + choice, and
# leads to the state branch % 256. Each of the two bits of its subset is the XOR of the branch's bits under a mask.
# Ungerboeck found the masks by search, for paths that stay far apart. The low bit's mask leaves out the newest and the
# oldest choice, and the high bit's covers both: so the two branches that leave a state have subsets s and s ^ 2, as
# do the two that enter one.
BRANCH_SUBSET = np.array(
    [(branch & 0o362).bit_count() % 2 + (branch & 0o515).bit_count() % 2 * 2 for branch in range(2 * TRELLIS_STATES)],
    np.int32,
)


@jit(fastmath=True)
def viterbi(x: np.ndarray, state: int, codes: np.ndarray, path_costs: np.ndarray) -> int:
    """Fill `codes` with the integers nearest to x that the trellis allows from `state` on. Return their last state.

    path_costs[t, s] becomes the least squared error with which x[:t] can end in state s. That state is entered from
    s // 2 by the branch s, and from s // 2 + 128 by the branch s + 256.
    """
    half = TRELLIS_STATES // 2
    errors = np.empty((len(x), 4), np.float32)  # squared, from x[t] to the nearest member of each subset
    predecessor_costs = np.empty((2, TRELLIS_STATES), np.float32)  # laid out by successor, so that the loop vectorises
    for s in range(TRELLIS_STATES):
        path_costs[0, s] = 0 if s == state else 1e9
    for t in range(len(x)):
        for subset in range(4):
            errors[t, subset] = (x[t] - subset - 4 * np.rint((x[t] - subset) / 4)) ** 2
        error0, error1, error2, error3 = errors[t, 0], errors[t, 1], errors[t, 2], errors[t, 3]
        for s in range(half):
            predecessor_costs[0, 2 * s] = predecessor_costs[0, 2 * s + 1] = path_costs[t, s]
            predecessor_costs[1, 2 * s] = predecessor_costs[1, 2 * s + 1] = path_costs[t, s + half]
        for s in range(TRELLIS_STATES):
            # errors[t, subset] and errors[t, subset ^ 2], selected instead of indexed, which would not vectorise.
            low, high = (error1, error3) if BRANCH_SUBSET[s] & 1 else (error0, error2)
            first, second = (high, low) if BRANCH_SUBSET[s] & 2 else (low, high)
            path_costs[t + 1, s] = min(predecessor_costs[0, s] + first, predecessor_costs[1, s] + second)

    # Walk back from the best last state, along the cheaper of the two branches into each.
    last_state = int(np.argmin(path_costs[len(x)]))
    state = last_state
    for t in range(len(x) - 1, -1, -1):
        by_first = path_costs[t, state // 2] + errors[t, BRANCH_SUBSET[state]]
        by_second = path_costs[t, state // 2 + half] + errors[t, BRANCH_SUBSET[state] ^ 2]
        branch = state + TRELLIS_STATES if by_second < by_first else state
        codes[t] = BRANCH_SUBSET[branch] + 4 * np.rint((x[t] - BRANCH_SUBSET[branch]) / 4)
        state = branch // 2
    return last_state


# Codes are entropy-coded in bins, each under its own histogram, which all matrices share. A code's bin is its parity,
# which the state gives, and one of 64 classes of expected magnitude, which four small vectors of its matrix give:
#     step size of (i, j)                    = row_steps[i] * column_steps[j]
#     expected magnitude of that weight      = row_sizes[i] * column_sizes[j]
#     expected magnitude of its code         = the second over the first
# All four are stored as log scales: the integer n stands for 2^(n / 4).
LOG_SCALE_PARTS = ("row_steps", "column_steps", "row_sizes", "column_sizes")
QUARTER_OCTAVES = np.array([1, 1.1892071, 1.4142135, 1.6817929], np.float32)
CODE_BINS = 128  # the file calls them `stream:0` to `stream:127`, which is not the stream of text


def to_log_scale(value: Tensor) -> np.ndarray:
    return (4 * value.log2()).round().clamp(-200, 200).short().numpy()


def from_log_scale(log_scale: np.ndarray) -> np.ndarray:
    """Exact, whereas a power could round differently on another machine."""
    return np.ldexp(QUARTER_OCTAVES[log_scale % 4], log_scale // 4)


@functools.lru_cache(8)
def antidiagonal_order(rows: int, columns: int) -> np.ndarray:
    """The flat indices of a matrix in the order in which it is rounded: by i + j, and then by i."""
    return np.add.outer(np.arange(rows, dtype=np.int32), np.arange(columns, dtype=np.int32)).argsort(None, "stable")


def even_bins(arrays: Arrays, name: str) -> np.ndarray:
    """In antidiagonal order, the bin of each code of a matrix if it is even. If it is odd, it goes into the next."""
    row_steps, column_steps, row_sizes, column_sizes = (arrays[f"{name}:{part}"].ravel() for part in LOG_SCALE_PARTS)
    # Class 0 is for codes of magnitude 1/2, which is log scale -4.
    classes = np.add.outer(row_sizes - row_steps + 4, column_sizes - column_steps).clip(0, CODE_BINS // 2 - 1)
    return 2 * classes.astype(np.uint8).ravel()[antidiagonal_order(*classes.shape)]


# Feedback moves errors into directions that seem to cost nothing. Damping limits that, since such errors still widen
# the codes, and since small eigenvalues are measured badly, most of all G's: gradients are heavy-tailed.
INPUT_DAMPING = 0.03
OUTPUT_DAMPING = 0.1


def cost_hessians(checkpoint: Checkpoint, name: str) -> tuple[Tensor, Tensor]:
    """A matrix's H and G, damped."""
    inputs = checkpoint.hessians[hessian_name(name)]
    outputs = checkpoint.hessians[f"{name}:output"]
    total = outputs.trace() if outputs.dim() == 2 else outputs.sum()
    shares = outputs / total.clamp_min(1e-30)
    if name == "embedding":
        # It is both head and input table. With e the error of token v's row, and share[v] = G[v] / sum(G):
        #     as the head it costs      G[v] e H e' / 2
        #     as the table it costs     share[v] e L e' / 2
        # L is the second moment of the gradient at the lookups, and a token is looked up about as often as it is
        # predicted. Their sum has the usual form, with sum(G) H + L on the input side and the shares on the other.
        return damped(inputs * total + checkpoint.hessians["embedding:lookup"]), damped(shares)
    if not is_measured_by_gradient(name):
        metadata = checkpoint.metadata
        visits = metadata.config.visits(metadata.looped).count(int(name.split(".")[1]))
        weighted = checkpoint.hessians.get(f"{name}:input")  # which an older checkpoint lacks
        # H adds up the visits as if they were independent, but they meet the same errors with much the same inputs.
        inputs = (inputs * total / visits if weighted is None else weighted) * visits**0.5
    return damped(inputs, INPUT_DAMPING), damped(shares, OUTPUT_DAMPING)


class TrellisMatrix:
    """A matrix with its factored Hessians, which the search for the coarseness uses many times."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self.name = name
        self.weight = checkpoint.weights[name]
        input_hessian, output_hessian = cost_hessians(checkpoint, name)
        self.input_feedback, column_tolerances = factor_hessian(input_hessian)  # 1 / h
        self.output_feedback, row_tolerances = factor_hessian(output_hessian)  # 1 / g
        # Only the product of the two matters. The columns get a geometric mean of 1, and the rows carry the rest.
        typical = column_tolerances.log().mean().exp()
        self.column_log_steps = to_log_scale(column_tolerances / typical)
        self.row_tolerances = row_tolerances * typical

    def quantize(self, coarseness: float) -> tuple[Arrays, list[np.ndarray]]:
        """The four vectors of log scales, and the symbols, code >> 1, that the matrix adds to each bin."""
        column_steps = from_log_scale(self.column_log_steps)
        weight = self.weight / torch.from_numpy(column_steps)
        largest_step = self.weight.square().mean().sqrt()  # the quadratic cost fails for errors beyond the weights
        # Codes must stay within 16 bits. Each row needs room for its own peak, and for the errors fed back from others.
        peaks = weight.abs().amax(1)
        smallest_steps = peaks.clamp_min(peaks.max() / 64) / 4096
        row_log_steps = to_log_scale((coarseness * self.row_tolerances).minimum(largest_step).maximum(smallest_steps))
        row_steps = from_log_scale(row_log_steps)[:, None]

        # All in units of steps: an error of one step at k moves weight j by feedback[j, k] * step[k] / step[j] steps.
        input_feedback = self.input_feedback.numpy() * column_steps / column_steps[:, None]
        output_feedback = self.output_feedback.numpy() * row_steps[: self.output_feedback.size(1)].T / row_steps
        in_steps = np.ascontiguousarray(weight.numpy() / row_steps)
        codes = round_with_feedback(in_steps, input_feedback, output_feedback, ON_TRELLIS)

        # Fit the codes' magnitudes by a factor for each row times one for each column. Squares would follow outliers.
        sizes = (torch.from_numpy(codes).float().square() + TRELLIS_ERROR).sqrt()  # never 0
        column_sizes = (sizes / sizes.mean(1, keepdim=True)).mean(0)
        row_sizes = (sizes / column_sizes).mean(1)
        log_scales = {
            f"{self.name}:row_steps": row_log_steps,
            f"{self.name}:column_steps": self.column_log_steps,
            f"{self.name}:row_sizes": row_log_steps + to_log_scale(row_sizes),
            f"{self.name}:column_sizes": self.column_log_steps + to_log_scale(column_sizes),
        }

        codes = codes.ravel()[antidiagonal_order(*codes.shape)]
        bins = even_bins(log_scales, self.name) + (codes & 1).astype(np.uint8)
        bin_ends = np.bincount(bins, minlength=CODE_BINS).cumsum()
        return log_scales, np.split(codes[bins.argsort(kind="stable")] >> 1, bin_ends[:-1])


def trellis_quantizer(checkpoint: Checkpoint) -> Callable[[float], Arrays]:
    """The function from a coarseness to the arrays. Weights that are not in a matrix become float16."""
    floats = {name: weight.half().numpy() for name, weight in checkpoint.weights.items() if not is_quantized(name)}
    names = [name for name in checkpoint.weights if is_quantized(name)]
    matrices = list(in_threads(lambda name: TrellisMatrix(checkpoint, name), names))

    def quantize(coarseness: float) -> Arrays:
        quantized = list(in_threads(lambda matrix: matrix.quantize(coarseness), matrices))
        arrays = dict(floats)
        for log_scales, _ in quantized:
            arrays |= log_scales
        for index in range(CODE_BINS):
            symbols = np.concatenate([bins[index] for _, bins in quantized])
            if symbols.size:
                arrays[f"stream:{index}"] = symbols
        return arrays

    return quantize


NEGLIGIBLE_NATS = 1e-5  # a token; finer steps than those that cost this much would only make the file larger


def fill_budget(artifact_at: Callable[[float], bytes], weight_count: int, room: int, slack: float) -> bytes:
    """The artifact that leaves at most `slack` of `room` bytes unused, or the finest useful one if that fits.

    A secant search on the octave, log2(coarseness), which falls back on bisection. Each try packs for real.
    If nothing fits it returns the smallest, and the run then scores that, reports it as over the cap, and fails.
    """
    # The cost of all weights is weight_count * TRELLIS_ERROR * coarseness^2 / 2. Start where that is negligible.
    octave = math.log2(2 * NEGLIGIBLE_NATS / (TRELLIS_ERROR * weight_count)) / 2
    best = artifact = artifact_at(2**octave)
    if len(artifact) <= room:
        return artifact
    too_fine = octave
    too_coarse = math.inf
    bytes_an_octave = weight_count / 8  # steps twice as large save about a bit a weight
    for _ in range(24):
        move = (len(artifact) - room + slack / 2) / bytes_an_octave
        if not too_fine < octave + move < too_coarse:
            move = (too_fine + too_coarse) / 2 - octave
        octave += move
        previous_bytes = len(artifact)
        artifact = artifact_at(2**octave)
        best = min(best, artifact, key=lambda content: (len(content) > room, abs(len(content) - room)))
        if room - slack <= len(best) <= room or octave > 0:  # by then a single weight would cost 1/8 nat
            break
        if len(artifact) > room:
            too_fine = octave
        else:
            too_coarse = octave
        bytes_an_octave = max((previous_bytes - len(artifact)) / (move or 1), weight_count / 32)
    return best


# ---- Dequantisation --------------------------------------------------------------------------------------------------


@jit()
def follow_trellis(bins_if_even: np.ndarray, symbols: np.ndarray, cursors: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """A matrix's codes in antidiagonal order. `cursors` and `ends` say where in `symbols` each bin stands and ends."""
    codes = np.empty(len(bins_if_even), np.int16)
    state = 0
    for t in range(len(codes)):
        parity = BRANCH_SUBSET[2 * state] & 1
        code_bin = bins_if_even[t] + parity
        if cursors[code_bin] == ends[code_bin]:
            raise ValueError("a stream of codes ends early")
        codes[t] = 2 * symbols[cursors[code_bin]] + parity
        cursors[code_bin] += 1
        bit = codes[t] & 3 != BRANCH_SUBSET[2 * state]  # the code's subset shows which branch was taken
        state = (2 * state + bit) % TRELLIS_STATES
    return codes


def trellis_codes(arrays: Arrays) -> Iterator[tuple[str, np.ndarray]]:
    """Each matrix's name and codes, taken out of the shared bins in the order in which they were put in."""
    bins = [arrays.get(f"stream:{index}", np.zeros(0, np.int16)).ravel() for index in range(CODE_BINS)]
    bounds = np.cumsum([0, *map(len, bins)])
    cursors = bounds[:-1].copy()
    symbols = np.concatenate(bins, dtype=np.int16)
    for name in names_with(arrays, ":row_steps"):
        yield name, follow_trellis(even_bins(arrays, name), symbols, cursors, bounds[1:])


def names_with(arrays: Arrays, suffix: str) -> list[str]:
    return [key.removesuffix(suffix) for key in arrays if key.endswith(suffix)]


def dequantize(arrays: Arrays) -> dict[str, Tensor]:
    """Integer arithmetic and single roundings only, so that every machine gets the same bits."""
    weights = {name: array.astype(np.float32) for name, array in arrays.items() if ":" not in name}
    if names_with(arrays, ":codes"):
        weights |= optional("dequantize_int6", "int6.py")(arrays)
    for name, codes in trellis_codes(arrays):
        row_steps = from_log_scale(arrays[f"{name}:row_steps"])
        column_steps = from_log_scale(arrays[f"{name}:column_steps"])
        weights[name] = np.outer(row_steps, column_steps)
        weights[name].ravel()[antidiagonal_order(*weights[name].shape)] *= codes
    return {name: torch.from_numpy(weight) for name, weight in weights.items()}


# ======================================================================================================================
# 7. Artifact
# ======================================================================================================================

ARTIFACT_MAGIC = b"GOLF"
ARTIFACT_FORMAT = 2
FILE_HEAD = struct.Struct("<4sI32s")  # magic, format, SHA-256 of all that follows


def export_artifact(checkpoint: Checkpoint, metadata: ModelMetadata, room: int, cap: int) -> bytes:
    """`room` is the bytes that the script leaves under the cap."""
    export = make_settings(metadata.settings).export
    if export.quantizer == "int6":
        return pack_artifact(metadata, optional("quantize_int6", "int6.py")(checkpoint, export))
    quantize = trellis_quantizer(checkpoint)
    count = sum(weight.numel() for name, weight in checkpoint.weights.items() if is_quantized(name))
    return fill_budget(lambda coarseness: pack_artifact(metadata, quantize(coarseness)), count, room, 0.0005 * cap)


def entropy_model(counts: Sequence[int]) -> Any:
    """Of one array, from its histogram. Both ends build it from the same integers, so it has the same bits."""
    at_least_two = np.array([*counts, 0], np.float64)
    return constriction.stream.model.Categorical(at_least_two, perfect=False)


def encode_ans(integers: Arrays, index: dict[str, dict[str, Any]]) -> bytes:
    """ANS (Duda, 2013), each array under its own histogram, which goes into its entry of the index."""
    coder = constriction.stream.stack.AnsCoder()
    for name, array in reversed(integers.items()):  # ANS is a stack
        lowest = int(array.min())
        symbols = array.astype(np.int32) - lowest
        counts = np.bincount(symbols).tolist()
        index[name] |= {"lowest": lowest, "counts": counts}
        coder.encode_reverse(symbols, entropy_model(counts))
    return coder.get_compressed().astype("<u4").tobytes()


def decode_ans(coded: bytes, index: Mapping[str, Any]) -> Arrays:
    coder = constriction.stream.stack.AnsCoder(np.frombuffer(coded, "<u4").astype(np.uint32))
    integers = {}
    for name, entry in index.items():
        if "counts" in entry:
            symbols = coder.decode(entropy_model(entry["counts"]), math.prod(entry["shape"]))
            require(np.bincount(symbols).tolist() == entry["counts"], "codes, or a constriction other than 0.5")
            integers[name] = (symbols + entry["lowest"]).astype(np.int16)
    require(coder.is_empty(), "length")
    return integers


def pack_artifact(metadata: ModelMetadata, arrays: Arrays) -> bytes:
    """The integers are entropy-coded. The header and the float16 values go through xz."""
    index: dict[str, dict[str, Any]] = {name: {"shape": array.shape} for name, array in arrays.items()}
    integers = {name: array.ravel() for name, array in arrays.items() if array.dtype != np.float16}
    uses_zstd = metadata.settings.get("COMPRESSOR") == "zstd"
    encode = optional("encode_zstd", "int6.py") if uses_zstd else encode_ans
    coded = encode(integers, index)

    header = json.dumps({"card": vars(metadata), "arrays": index}, separators=(",", ":")).encode()
    floats = b"".join(array.astype("<f2").tobytes() for name, array in arrays.items() if name not in integers)
    byte_planes = floats[::2] + floats[1::2]  # apart from the noisy low bytes, the high ones compress
    compressed = lzma.compress(header + b"\0" + byte_planes)
    body = struct.pack("<I", len(compressed)) + compressed + coded
    return FILE_HEAD.pack(ARTIFACT_MAGIC, ARTIFACT_FORMAT, hashlib.sha256(body).digest()) + body


def unpack_body(body: bytes, file: str = "The artifact") -> tuple[ModelMetadata, Arrays]:
    """The inverse of pack_artifact, after its FILE_HEAD."""
    (compressed_bytes,) = struct.unpack_from("<I", body)
    text, _, byte_planes = lzma.decompress(body[4 : 4 + compressed_bytes]).partition(b"\0")
    header = json.loads(text)
    metadata = read_metadata(header["card"], file)
    index = header["arrays"]
    declared = sum(math.prod(map(abs, entry["shape"])) for entry in index.values())
    weight_count = sum(map(math.prod, weight_shapes(metadata.config).values()))
    require(declared <= 5 * weight_count, "sizes")  # before memory is spent on them. LQER's full rank needs 4

    uses_zstd = any("zstd" in entry for entry in index.values())
    integers = (optional("decode_zstd", "int6.py") if uses_zstd else decode_ans)(body[4 + compressed_bytes :], index)
    floats = io.BytesIO(np.frombuffer(byte_planes, np.uint8).reshape(2, -1).T.tobytes())
    arrays = {}
    for name, entry in index.items():
        shape = entry["shape"]
        values = integers[name] if name in integers else np.frombuffer(floats.read(2 * math.prod(shape)), "<f2")
        arrays[name] = values.reshape(shape)
    require(not floats.read(), "length")
    return metadata, arrays


class DecodedArtifact(NamedTuple):
    metadata: ModelMetadata
    arrays: Arrays  # as they were stored
    weights: dict[str, Tensor]


def decode_artifact(content: bytes, file: str = "The artifact") -> DecodedArtifact:
    if len(content) < FILE_HEAD.size or not content.startswith(ARTIFACT_MAGIC):
        raise UserError(f"{file} is not an artifact. Use a run's model.golf.")
    _, version, digest = FILE_HEAD.unpack_from(content)
    body = content[FILE_HEAD.size :]
    if not 1 <= version <= ARTIFACT_FORMAT:
        raise UserError(f"{file} has format {version}: it is damaged, or needs a newer train_gpt.py.")
    with refusing(f"{file} is damaged", "Copy it again, or export the checkpoint again"):
        require(hashlib.sha256(body).digest() == digest, "checksum")
        metadata, arrays = unpack_body(body, file)
        with np.errstate(over="raise", invalid="raise"):
            weights = dequantize(arrays)
        require({name: weight.shape for name, weight in weights.items()} == weight_shapes(metadata.config), "shapes")
        require(all(weight.isfinite().all() for weight in weights.values()), "values")
        return DecodedArtifact(metadata, arrays, weights)


def load_model(metadata: ModelMetadata, weights: Mapping[str, Tensor], runtime: Runtime) -> GPT:
    model = GPT(metadata.config, runtime.score_dtype, runtime.kernels)
    model.load_state_dict(weights)
    return model.requires_grad_(False).to(runtime.device)


# ======================================================================================================================
# 8. Evaluation
# ======================================================================================================================
# Test-time training (TTT; also known as dynamic evaluation, Krause and others, 2018). Each document gets its own LoRA
# adapters, which start by adding nothing. By default there is one on the keys, one on the head, and two bypasses: from
# the attention's input to its output, and from the MLP's input to its output. For each chunk of the document in turn:
#   1. The model, with the adapters as they stand, reads the window that ends with the chunk.
#   2. Its distributions for the chunk's targets are final, and go to the scorers.
#   3. Only then do the adapters take one AdamW step on those targets.
# The adapters are dropped when the document ends. So documents do not depend on each other, and ranks take them in
# batches of similar length. The exception is phased TTT (#1854): between phases, by default once, all weights take an
# epoch of SGD on the documents that have been scored.
#
# The scorers do carry state from one document to the next. So the batches keep only a few numbers of each
# distribution, and rank 0 replays those through the scorers in the stream's own order. Part II plans this as a
# Schedule. Each batch is a job, which the first free rank takes from a JobQueue. A stretch is a run of consecutive
# documents, and is replayed once the jobs that hold them are done. Batches and ranks change a score only through
# floating-point error.

# ---- Bits per byte ---------------------------------------------------------------------------------------------------
# The tokenizer is part of the data set: SentencePiece, after a reversible transform (CaseOps) that lowers capitals and
# puts a marker token before them. BPB divides by the bytes of the text as it was before that transform. A sidecar file
# beside the validation tokens gives each token's share of them, which is 0 for a marker and for BOS.


@dataclass(frozen=True)
class Split:
    """Validation text. A document's targets run up to and including the next BOS."""

    tokens: np.ndarray  # [N + 1], starting with a BOS
    target_bytes: np.ndarray  # [N], of the original text: from the data set's sidecar files, or else piece_bytes
    whole: bool = True  # or else it is a subset
    fusion: MarkerFusion = NO_FUSION  # that has been applied to the data set's tokens

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """Each document's first position. A BOS at the very end starts none."""
        return np.flatnonzero(self.tokens[:-1] == BOS)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self.target_bytes))

    def head(self, documents: int, targets: int) -> Split:
        """At most so many documents and targets; 0 sets no limit."""
        stop = len(self.target_bytes)
        if 0 < documents < len(self.starts):
            stop = int(self.starts[documents])
        if targets:
            stop = min(stop, targets)
        whole = self.whole and stop == len(self.target_bytes)
        return Split(self.tokens[: stop + 1], self.target_bytes[:stop], whole, self.fusion)

    def fused(self, fusion: MarkerFusion) -> Split:
        """As the model reads it. A fused target has the bytes of both its parts."""
        pairs = fusion.pairs(self.tokens)  # the space is target `pairs - 1`, and the marker target `pairs`
        target_bytes = self.target_bytes.copy()
        target_bytes[pairs - 1] += target_bytes[pairs]
        return Split(fusion.fuse(self.tokens), np.delete(target_bytes, pairs), self.whole, fusion)

    def dataset_tokens(self) -> np.ndarray:
        return self.fusion.unfuse(self.tokens)


def piece_bytes(tokenizer: sentencepiece.SentencePieceProcessor, tokens: np.ndarray) -> np.ndarray:
    """The contest's byte count of each target, for shards without a sidecar. A piece spells a space as U+2581."""
    ids = range(tokenizer.vocab_size())
    pieces = [tokenizer.id_to_piece(i) for i in ids]
    silent = np.array([tokenizer.is_control(i) or tokenizer.is_unknown(i) or tokenizer.is_unused(i) for i in ids])
    texts = [piece.removeprefix("▁").replace("▁", " ") for piece in pieces]
    lengths = np.array([1 if tokenizer.is_byte(i) else len(texts[i].encode()) for i in ids], np.uint16)
    # A leading space counts, except at the start of a document, where the tokenizer has put it.
    has_space = np.array([piece.startswith("▁") for piece in pieces])
    counts_space = has_space[tokens[1:]] & ~silent[tokens[:-1]]
    return (lengths * ~silent)[tokens[1:]] + counts_space


@dataclass(frozen=True)
class Score:
    """The one definition of BPB."""

    nats: float
    tokens: int  # the data set's, so that nats a token compare with other entries'
    bytes: int
    by_document: np.ndarray | None = dataclasses.field(default=None, compare=False)  # nats, for paired comparisons

    @staticmethod
    def total(nats: np.ndarray, split: Split, limit: int | None = None) -> Score:
        """Of the split's first len(nats) targets. A limit cuts the totals short."""
        by_document = np.add.reduceat(nats, split.starts[split.starts < len(nats)], dtype=np.float64)
        nats = nats[:limit]
        text_bytes = int(split.target_bytes[: len(nats)].sum(dtype=np.int64))
        tokens = split.fusion.unfused_length(split.tokens[1 : len(nats) + 1])
        return Score(float(nats.sum(dtype=np.float64)), tokens, text_bytes, by_document)

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def bpb(self) -> float:
        return self.nats / math.log(2) / self.bytes

    def __str__(self) -> str:
        return f"val_loss:{self.loss:.8f} val_bpb:{self.bpb:.8f}"


Losses = dict[str, np.ndarray]  # by scorer, the nats of each target


class Evaluation(NamedTuple):
    scores: dict[str, Score]  # by scorer
    quantized: Score | None = None  # a diagnostic, without TTT or scorers. PREQUANT_ONLY leaves out these two
    seconds: float | None = None


def evaluate_artifact(
    artifact: bytes, dataset: Dataset, settings: Settings, runtime: Runtime, make_evaluator: Callable[..., Evaluator]
) -> Evaluation:
    clock = Clock(runtime).start()
    metadata, _, weights = decode_artifact(artifact)
    model = load_model(metadata, weights, runtime)
    with clock.paused("warm_up"):  # to compile, on synthetic tokens
        evaluator = make_evaluator(model, metadata.looped, settings, runtime, dataset.spellings())
        warm_up_evaluator(evaluator)
    graphs = graphs_compiled()
    split = scored_part(load_validation(dataset, settings.model.vocab_size), settings)
    losses = evaluator.evaluate(split, lambda stage: runtime.log(f"eval_stage:{stage} done_at:{clock.read():.2f}s"))
    scores = on_rank_zero(lambda: total_scores(losses, evaluator, split))
    runtime.log(f"eval_seconds:{clock.stop():.2f} {runtime.costs(graphs)}")
    runtime.lap()

    quantized = scores["control"]
    if settings.score.ttt_enabled or settings.score.eval_stride:
        quantized = plain_score(model, metadata.looped, split, settings, runtime)
    runtime.log(f"diagnostic quantized {quantized} time:{runtime.lap():.1f}s")
    return Evaluation(scores, quantized, clock.spent)


def scored_part(whole: Split, settings: Settings) -> Split:
    return whole.head(settings.run.val_docs, settings.run.val_tokens).fused(settings.model.fusion)


def total_scores(losses: Losses, evaluator: Evaluator, split: Split) -> dict[str, Score]:
    """Add up and log each scorer's losses."""
    score = evaluator.score
    log = evaluator.runtime.log
    limits = {name: scorer.limit for name, scorer in evaluator.scorers.by_name.items()}
    scores = {name: Score.total(losses[name], split, limits.get(name)) for name in score.scorers}
    targets = scores["control"].tokens
    for name, total in scores.items():
        subset = f" subset_tokens:{total.tokens}" if total.tokens < targets else ""
        log(f"scorer:{name} ttt:{score.ttt_enabled:d} {total}{subset}")
    for scorer in evaluator.scorers.by_name.values():
        if summary := scorer.summary(losses, split):
            log(summary)
    return scores


def plain_score(model: GPT, looped: bool, split: Split, settings: Settings, runtime: Runtime) -> Score:
    """Without TTT, a sliding window or scorers."""
    plain = dataclasses.replace(settings, score=settings.score.plain())
    losses = Evaluator(model, looped, plain, runtime, []).evaluate(split)
    return on_rank_zero(lambda: Score.total(losses["control"], split))


# ---- Test-time training ----------------------------------------------------------------------------------------------


def adapter_step(weights: Tensor, squares: Tensor, grad: Tensor, scheduled: Tensor) -> None:
    """AdamW without momentum. `scheduled` holds the numbers that change from step to step, so nothing recompiles."""
    lr, decay_factor, beta2, bias_correction = scheduled
    squares.lerp_(grad.float().square(), 1 - beta2)
    # weights = decay_factor * weights - lr * grad / (sqrt(squares / bias_correction) + 1e-10)
    weights.mul_(decay_factor).addcdiv_(grad, (squares / bias_correction).sqrt_().add_(1e-10).div_(-lr))


class Adapters:
    """The LoRA weights of a batch of documents, and their optimizer.

    Every visit has its own adapters, even of a looped layer, and so has the head. A document's are one flat row:
    every A, then every B. A starts random and B zero.
    """

    def __init__(self, config: ModelSettings, visits: Sequence[int], settings: Settings, runtime: Runtime) -> None:
        self.score = score = settings.score
        self.runtime = runtime
        self.seed = settings.run.seed
        choices = [
            ("query", config.model_dim, score.ttt_q_lora),
            ("key", config.kv_dim, score.ttt_k_lora),
            ("value", config.kv_dim, score.ttt_v_lora),
            ("attn_out", config.model_dim, score.ttt_o_lora),
            ("mlp_down", config.model_dim, score.ttt_mlp_lora),
        ]
        self.visits = visits
        # (visit, matrix, its outputs). The head counts as one more visit.
        self.sites = [(visit, name, outputs) for visit in range(len(visits)) for name, outputs, on in choices if on]
        self.sites.append((len(visits), "embedding", config.vocab_size))
        # By visit and input, the matrices whose adapters read that input.
        inputs = {"mlp_down": "mlp", "embedding": "head"}
        self.groups: dict[tuple[int, str], list[str]] = {}
        for visit, name, _ in self.sites:
            self.groups.setdefault((visit, inputs.get(name, "attention")), []).append(name)
        a_shapes = [(len(names) * score.ttt_lora_rank, config.model_dim) for names in self.groups.values()]
        b_shapes = [(outputs, score.ttt_lora_rank) for _, _, outputs in self.sites]
        self.shapes = a_shapes + b_shapes
        self.a_numel = sum(map(math.prod, a_shapes))
        self.numel = sum(map(math.prod, self.shapes))
        self.a_bound = config.model_dim**-0.5
        self.random_values = torch.zeros(0, device=runtime.device)
        self.warm_a: Tensor | None = None  # set by a phase, under TTT_WARM_START_A

    def initial_a(self, document: int) -> Tensor:
        """Document i reads one seeded sequence from offset i, whatever its batch, its rank or the device."""
        if self.warm_a is not None:
            return self.warm_a
        if len(self.random_values) < document + self.a_numel:
            count = 2 * (document + self.a_numel)
            values = np.random.default_rng(self.seed).uniform(-self.a_bound, self.a_bound, count)
            self.random_values = self.runtime.upload(values.astype(np.float32))
        return self.random_values[document : document + self.a_numel]

    def reset(self, documents: Sequence[int]) -> None:
        every_a = torch.stack([self.initial_a(document) for document in documents])
        self.weights = F.pad(every_a, (0, self.numel - self.a_numel))  # [documents, numel]
        self.squares = torch.zeros_like(self.weights)  # AdamW's second moment
        self.steps = 0

    def follow(self, model: GPT) -> None:
        """Take the model's output scales, which a bypass shares. With alpha / rank they go on B, the smallest place."""
        scales = torch.ones(self.numel, device=self.runtime.device)
        of_each_b = self.unpack(scales[None])[len(self.groups) :]
        for (visit, name, _), of_b in zip(self.sites, of_each_b, strict=True):
            of_b *= self.score.ttt_lora_alpha / self.score.ttt_lora_rank
            if name in ("attn_out", "mlp_down"):
                layer = cast(Layer, model.layers[self.visits[visit]])
                of_b *= (layer.attn_scale if name == "attn_out" else layer.mlp_scale).detach()[:, None]
        self.scales = scales

    def unpack(self, rows: Tensor) -> list[Tensor]:
        parts = rows.split([math.prod(shape) for shape in self.shapes], 1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def attach(self, documents: int, dtype: torch.dtype) -> dict[tuple[int, str], LoRA]:
        """The adapters of the first so many documents, by visit and input."""
        self.attached = self.weights.new_empty(documents, self.numel, dtype=dtype)
        torch.mul(self.weights[:documents], self.scales, out=self.attached)  # scaled and cast in one pass
        factors = self.unpack(self.attached.requires_grad_())
        every_b = iter(factors[len(self.groups) :])
        return {
            place: LoRA(a, {name: next(every_b) for name in names})
            for (place, names), a in zip(self.groups.items(), factors, strict=False)
        }

    def learn(self, log_probs: Tensor, targets: Tensor, update: Callable[..., None]) -> None:
        """One step for each of the first documents, on the mean loss of its targets [documents, chunk]."""
        score = self.score
        documents, chunk_size = targets.shape
        # A chunk k times as long as TTT_CHUNK_SIZE has sqrt(k) times less noise in its mean gradient. Scaling the
        # loss and the rate by sqrt(k) keeps the second moment level, and each token's influence the same.
        growth = (chunk_size / score.ttt_chunk_size) ** 0.5
        # A sum over documents, whose adapters are separate: each gets the gradient of its own loss.
        loss = log_probs[:documents].gather(-1, targets[..., None]).sum() * (-growth / chunk_size)
        (grad,) = torch.autograd.grad(loss, self.attached)
        grad *= self.scales

        self.steps += 1
        lr = score.ttt_lora_lr * growth
        decay_factor = 1 - lr * growth * score.ttt_weight_decay  # k times the decay, for k times the tokens
        scheduled = np.array([lr, decay_factor, score.ttt_beta2, 1 - score.ttt_beta2**self.steps], np.float32)
        flat = (tensor[:documents].flatten().detach() for tensor in (self.weights, self.squares, grad))
        update(*flat, self.runtime.upload(scheduled))


class DocumentReader:
    """The model on a batch of documents, a chunk at a time: `predict` the chunk, and then `learn` from it.

    A run's batches go through this class, and so does `golf prove`, token by token.
    """

    def __init__(self, evaluator: Evaluator, documents: Sequence[int]) -> None:
        self.evaluator = evaluator
        self.model = evaluator.model
        self.adapters = evaluator.adapters
        if self.adapters:
            self.adapters.reset(documents)
            self.adapters.follow(self.model)
        self.matrices = [cast(Layer, layer).matrices(self.model.dtype) for layer in self.model.layers]
        self.past: list[Any] = []  # under TTT_RECOMPUTE: by visit, the keys and values up to the chunk
        self.caches: list[KVCache] = []  # by visit, those of the last forward pass
        self.loras: dict[tuple[int, str], LoRA] = {}

    def predict(self, ids: Tensor, scored: int, keep_keys: bool = False) -> Tensor:
        """ln p [B, scored, V] after each of the last `scored` tokens of the windows ids [B, T]."""
        earlier = ids.size(1) - scored
        cached = max(0, earlier - self.evaluator.recompute)  # 0 by default
        caches = []
        if cached:
            # `past` ends where the chunk begins. Contiguous, or each stride would be a new compiled graph.
            caches = [KVCache(past[:, : len(ids), -earlier:][:, :, :cached].contiguous()) for past in self.past]
        elif keep_keys or self.evaluator.score.ttt_uses_kv_cache:
            caches = [KVCache(None) for _ in self.evaluator.visits]
        if self.adapters:
            self.loras = self.adapters.attach(len(ids), self.model.dtype)
        return self.run_model(ids, scored, cached, caches)

    def predict_next(self, ids: Tensor) -> Tensor:
        """ln p [B, 1, V] for windows that are one token longer than in the last call, which kept its keys.

        Within a chunk the adapters and the window's start stay put, so only the new token needs to be run.
        """
        return self.run_model(ids, 1, ids.size(1) - 1, [KVCache(cache.latest) for cache in self.caches])

    def run_model(self, ids: Tensor, scored: int, cached: int, caches: list[KVCache]) -> Tensor:
        visits = self.evaluator.visits
        loras = self.loras
        self.caches = caches
        attachments = [
            Attachments(
                attention_lora=loras.get((visit, "attention")),
                mlp_lora=loras.get((visit, "mlp")),
                kv_cache=caches[visit] if caches else None,
                matrices=self.matrices[index],
            )
            for visit, index in enumerate(visits)
        ]
        layout = AttentionLayout(torch.arange(ids.size(1), device=ids.device)[None], cached=cached)
        state = self.model(ids, layout, visits, attachments, self.evaluator.compiler.run_layer)
        return self.model.logits(state[:, -scored:], loras.get((len(visits), "head"))).log_softmax(-1)

    def learn(self, log_probs: Tensor, targets: Tensor) -> None:
        """From the chunk that `predict` has just given `log_probs` for."""
        assert self.adapters
        self.past = [cache.latest for cache in self.caches]
        self.adapters.learn(log_probs, targets, self.evaluator.compiler.adapter_step)


# ---- The scoring loop ------------------------------------------------------------------------------------------------

PHASE_STEP_TOKENS = 32768
PHASE_LR = 0.001
PHASE_MOMENTUM = 0.9

# Sees the model's ln p [n, V] on its way to the scorers, with the positions [n] and which of them are no padding.
Inspector = Callable[[Tensor, Tensor, Tensor], Tensor]


class Chunk(NamedTuple):
    """Positions within a document. The model reads those from `first` to `end`, and scores from `begin` to `end`."""

    first: int
    begin: int
    end: int


class ScoringStep(NamedTuple):
    """One chunk of a batch, whose documents come longest first."""

    chunk: Chunk
    live: int  # the first so many documents are run
    learners: int  # the first so many go on past the chunk, and so learn from it


class OpenBatch(NamedTuple):
    reader: DocumentReader
    starts: Tensor  # [B, 1]: where each document starts in the stream
    ends: Tensor  # [B, 1]


def phase_ends(score: ScoreSettings, documents: float = math.inf) -> list[int]:
    """After how many documents each phase ends. In a split of so many, the last one needs no SGD."""
    prefix = score.phased_ttt_prefix_docs if score.ttt_enabled else 0
    phases = score.phased_ttt_num_phases
    ends = {prefix * phase // phases for phase in range(1, phases + 1)}
    return sorted(end for end in ends if 0 < end < documents)


class Evaluator:
    """Scores a split. A run has no `inspector`: with it, an audit watches or replaces what the scorers get."""

    def __init__(
        self,
        model: GPT,
        looped: bool,
        settings: Settings,
        runtime: Runtime,
        spellings: Sequence[bytes],
        inspector: Inspector | None = None,
    ) -> None:
        self.score = score = settings.score
        self.runtime = runtime
        self.spellings = settings.model.fusion.spell(spellings)
        self.inspector: Inspector = inspector or (lambda log_probs, positions, real: log_probs)
        self.visits = model.config.visits(looped)
        self.window = score.ttt_eval_seq_len if score.ttt_enabled else score.eval_seq_len
        self.recompute = score.ttt_recompute if score.ttt_uses_kv_cache else self.window
        self.adapters = Adapters(model.config, self.visits, settings, runtime) if score.ttt_enabled else None
        self.compiler = TTTCompiler(score.ttt_enabled and runtime.flash and runtime.compiles(repays_on_cpu=False))
        self.memory = min(gather(runtime.memory))  # all ranks must form the same batches

        self.phase_ends = phase_ends(score)
        self.model = copy.deepcopy(model) if self.phase_ends else model  # phases change the weights

    def chunk_size(self, position: int) -> int:
        """By the position alone, since where a document ends is in the future."""
        score = self.score
        if not score.ttt_enabled:
            return score.eval_stride if position and score.eval_stride else self.window
        early = max(score.ttt_first_chunk, position // 32 * 8)  # a quarter of the position, in eights
        if score.ttt_first_chunk and early < score.ttt_chunk_size:
            return early
        grown = min(int(score.ttt_chunk_growth * position), score.ttt_max_chunk, self.window)
        return max(score.ttt_chunk_size, grown - grown % 8)

    def chunks(self) -> Iterator[Chunk]:
        """The same endless sequence for every document."""
        begin = 0
        while True:
            end = begin + self.chunk_size(begin)
            yield Chunk(max(0, end - self.window), begin, end)
            begin = end

    def steps(self, lengths: np.ndarray) -> Iterator[ScoringStep]:
        """Of a batch of documents of these lengths."""
        longest = int(lengths[0])
        for first, begin, end in itertools.takewhile(lambda chunk: chunk.begin < longest, self.chunks()):
            live = int((lengths > begin).sum())
            if self.compiler.enabled:  # its graphs take two rows or more, so a finished document rides along
                live = min(max(live, 2), len(lengths))
            learners = int((lengths > end).sum()) if self.adapters else 0
            yield ScoringStep(Chunk(first, begin, min(end, longest)), live, learners)

    def take_step(self, step: ScoringStep, batch: OpenBatch, observations: Observations) -> None:
        """Score a chunk of each live document, and only then learn from it."""
        first, begin, end = step.chunk
        wanted = batch.starts[: step.live] + torch.arange(first, end, device=batch.starts.device)  # [live, T]
        # Past its end a document repeats its last input. That padding is neither scored nor learnt from.
        positions = torch.minimum(wanted, batch.ends[: step.live] - 1)
        scored = positions[:, begin - first :]
        real = (positions == wanted)[:, begin - first :]
        with torch.set_grad_enabled(self.compiler.enabled or step.learners > 0):
            log_probs = batch.reader.predict(observations.tokens[positions], end - begin)
            final = self.inspector(log_probs.detach().flatten(0, 1), scored.flatten(), real.flatten())
            observations.keep(final, scored.flatten(), real.flatten())
            if step.learners:
                batch.reader.learn(log_probs, observations.tokens[scored[: step.learners] + 1])

    def open_batch(self, split: Split, documents: np.ndarray, observations: Observations) -> OpenBatch:
        upload = self.runtime.upload
        starts = split.starts[documents]
        ends = starts + split.lengths[documents]
        positions = [np.arange(start, end) for start, end in sorted(zip(starts, ends, strict=True))]
        observations.open_batch(upload(np.concatenate(positions)))
        return OpenBatch(DocumentReader(self, documents.tolist()), upload(starts)[:, None], upload(ends)[:, None])

    def score_batch(self, split: Split, documents: np.ndarray, observations: Observations) -> None:
        batch = self.open_batch(split, documents, observations)
        for step in self.steps(split.lengths[documents]):
            self.take_step(step, batch, observations)

    def end_phase(self, tokens: np.ndarray, last_a: Tensor) -> None:
        """One epoch of SGD for all weights on the tokens scored so far. `last_a` is the last document's final A."""
        runtime = self.runtime
        model = self.model
        if self.adapters and self.score.ttt_warm_start_a:
            self.adapters.warm_a = last_a
        if self.score.asym_logit_rescale and model.softcaps is None:
            model.softcaps = nn.Parameter(torch.full((2,), model.config.logit_softcap, device=runtime.device))
        shape = plan_phase_rows(self)
        weights = list(model.requires_grad_().parameters())
        optimizer = torch.optim.SGD(weights, PHASE_LR, PHASE_MOMENTUM)
        starts = range(0, len(tokens) - 1, PHASE_STEP_TOKENS)
        for step, start in enumerate(starts):
            batch = tokens[start : start + PHASE_STEP_TOKENS + 1]
            for weight in weights:
                weight.grad = torch.zeros_like(weight)
            for host_row in shape.pack(batch)[runtime.rank :: runtime.world]:
                row = shape.upload(host_row, runtime)
                logits = model.logits(model(row.ids, row.layout, self.visits))
                loss = F.cross_entropy(logits[0], row.targets[0], reduction="sum") / (len(batch) - 1)
                loss.backward()
            for weight in weights:
                runtime.sum_(cast(Tensor, weight.grad))
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.param_groups[0]["lr"] = PHASE_LR * (1 + math.cos(math.pi * step / len(starts))) / 2
            optimizer.step()
        model.requires_grad_(False).zero_grad()

    def score_jobs(
        self, split: Split, observations: Observations, schedule: Schedule, queue: JobQueue
    ) -> Iterator[int]:
        """Score this rank's share of the batches, a phase at a time, and yield each one's number once it is done."""
        for phase in schedule.phases:
            last = phase.documents[-1]
            last_a = torch.zeros(self.adapters.a_numel if self.adapters else 0, device=self.runtime.device)
            for job in queue.take(phase.jobs):
                documents = schedule.batches[job]
                self.score_batch(split, documents, observations)
                queue.hand_in(job, observations.close_batch())
                if self.adapters and last in documents:
                    last_a += self.adapters.weights[documents.tolist().index(last), : len(last_a)]
                yield job
            if phase is not schedule.phases[-1]:
                self.end_phase(split.tokens[: split.starts[last + 1] + 1], self.runtime.sum_(last_a))

    def make_scorers(self, capacity: int) -> Scorers:
        return Scorers(ScorerSetup(self.score, self.spellings, capacity, self.runtime.device))

    def evaluate(self, split: Split, note_stage: Callable[[str], None] = lambda stage: None) -> Losses:
        """Each scorer's loss at each target. The scorers run on rank 0, so the other ranks get nothing."""
        runtime = self.runtime
        is_rank_zero = runtime.rank == 0
        span = Span(split.tokens[:-1], split.tokens[1:, None])
        scorers = self.scorers = self.make_scorers(len(span.targets))
        lookups = scorers.look_up(span) if is_rank_zero else []
        queries = [runtime.share(lookups[i]["queries"] if is_rank_zero else None) for i in range(len(scorers.by_name))]
        tokens = runtime.upload(split.tokens.astype(np.int64))
        observations = Observations(tokens, scorers, queries, self.model.config.vocab_size)
        schedule = plan_schedule(self, split.lengths)
        queue = JobQueue(runtime)
        replay = Replay(split, schedule, observations, lookups, queue)
        note_stage("tables")

        quiet = not is_rank_zero or None  # None: unless there is a terminal
        with tqdm(total=len(schedule.batches), desc="scoring", leave=False, disable=quiet) as bar:
            for job in self.score_jobs(split, observations, schedule, queue):
                bar.update(job + 1 - bar.n)
                if is_rank_zero:
                    replay.catch_up(wait=False)
        note_stage("model")
        if is_rank_zero:
            replay.catch_up(wait=True)
        queue.close()
        if fault := gather(replay.fault)[0]:
            raise RunError(fault)
        return replay.losses


class Observations:
    """What the scorers keep of each distribution of a batch. All V numbers of every position would not fit."""

    def __init__(self, tokens: Tensor, scorers: Scorers, queries: Sequence[Tensor], vocab_size: int) -> None:
        self.tokens = tokens  # [N + 1], the stream
        self.scorers = scorers
        self.queries = queries  # by scorer [N, Q]: uint16 tokens, held in int16
        sample = self.observe(tokens.new_zeros(1, vocab_size).float(), tokens.new_zeros(1))
        self.widths = [observed.size(1) for observed in sample]

    def open_batch(self, positions: Tensor) -> None:
        """`positions` are all that the batch will score, in rising order."""
        self.positions = positions
        self.kept = torch.zeros(len(positions) + 1, sum(self.widths), device=positions.device)  # a row for the padding
        self.times_scored = self.kept.new_zeros(len(positions))

    def observe(self, log_probs: Tensor, positions: Tensor) -> list[Tensor]:
        queries = [ids[positions].long() & 0xFFFF for ids in self.queries]
        targets = self.tokens[positions + 1, None]  # the distributions are final by now
        return self.scorers.observe(log_probs, targets, queries)

    def keep(self, log_probs: Tensor, positions: Tensor, real: Tensor) -> None:
        rows = torch.searchsorted(self.positions, positions)
        observed = torch.cat(self.observe(log_probs, positions), 1)
        self.kept.index_copy_(0, rows.where(real, len(self.positions)), observed)
        self.times_scored.index_add_(0, rows, real.float())

    def close_batch(self) -> Tensor:
        """On the host, a row for each position: how often it was scored, and then what was kept."""
        return torch.cat([self.times_scored[:, None], self.kept[:-1]], 1).cpu()


class Replay:
    """What rank 0 does between its own batches: run the scorers over the stream, as far as the ranks have scored it."""

    def __init__(
        self, split: Split, schedule: Schedule, observations: Observations, lookups: list[Lookups], queue: JobQueue
    ) -> None:
        self.split = split
        self.batches = schedule.batches
        self.remaining = list(schedule.stretches)
        self.observations = observations
        self.lookups = lookups
        self.queue = queue
        self.arrived: dict[int, Tensor] = {}  # by document, its rows of Observations.close_batch
        self.losses: Losses = {}
        self.replayed = 0  # targets
        self.fault = ""  # raised at the end, since the other ranks wait until their results are collected

    def catch_up(self, wait: bool) -> None:
        while self.remaining and (wait or self.queue.done(self.remaining[0].jobs)):
            stretch = self.remaining.pop(0)
            for job in stretch.jobs:
                self.collect(job)
            self.advance(torch.cat([self.arrived.pop(document) for document in stretch.documents]))

    def collect(self, job: int) -> None:
        documents = np.sort(self.batches[job])
        lengths = self.split.lengths[documents].tolist()
        rows = self.queue.collect(job, (sum(lengths), 1 + sum(self.observations.widths)))
        self.arrived.update(zip(documents.tolist(), rows.split(lengths), strict=True))

    def advance(self, rows: Tensor) -> None:
        """Replay the next len(rows) positions of the stream."""
        if not (rows[:, 0] == 1).all():
            self.fault = "Some targets were not scored exactly once. This is a fault in train_gpt.py."
        elif not rows.sum().isfinite():
            self.fault = "Some scores are not finite. If TTT is on, lower TTT_LORA_LR."
        if self.fault:
            return
        here = slice(self.replayed, self.replayed + len(rows))
        span = Span(self.split.tokens[: here.stop], self.split.tokens[1:, None][here])
        lookups = [rows_of(found, here) for found in self.lookups]
        observed = rows.to(self.observations.tokens.device)[:, 1:].split(self.observations.widths, 1)
        for name, losses in self.observations.scorers.replay(span, lookups, observed).items():
            if name not in self.losses:
                self.losses[name] = np.empty(len(self.split.target_bytes))
            self.losses[name][here] = losses[:, 0]
        self.replayed = here.stop


# ======================================================================================================================
# 9. Scorers
# ======================================================================================================================
# A scorer turns the model's distribution p into another, q, with the help of the stream so far. It reports its gain
# at a target, ln q(target) - ln p(target). The scorers stand side by side: each starts from p, none feeds another or
# the TTT gradient, and the settings name the headline before the run starts. By default that is the mixer.
#
# More shapes:   n  positions in a span    A  alternative targets at each    K  candidates    C  contexts

Lookups = dict[str, np.ndarray]  # what a scorer read from its tables, with a row for each position
REPLAY_SPAN = 1 << 18  # most positions at a time


class Span(NamedTuple):
    """The next n positions of the stream. Evaluation gives each its true target; a proof asks one about all V."""

    tokens: np.ndarray  # the stream up to the last position's input
    targets: np.ndarray  # [n, A]
    advance: bool = True  # targets[:, 0] are the true ones: learn from each, after scoring it

    @property
    def begin(self) -> int:
        return len(self.tokens) - len(self.targets)

    @property
    def threads(self) -> int:
        """For tables, one to a thread. Starting threads would only slow a short span."""
        return 16 if len(self.targets) >= 4096 else 1

    def positions_in_document(self) -> np.ndarray:
        return distances_from_bos(self.tokens, self.begin)


class ScorerSetup(NamedTuple):
    score: ScoreSettings
    spellings: Sequence[bytes]  # of each token; empty when the tokenizer is not at hand
    capacity: int  # most positions
    device: torch.device


class Scorer:
    """Three stages. In each, a position's own target may only pick an entry of what the text before it has fixed."""

    limit: int | None = None  # it scores only the first so many targets

    def __init__(self, setup: ScorerSetup) -> None:
        self.score = setup.score

    def look_up(self, span: Span) -> Lookups:
        """In the stream's order, before the model: read tables. "queries" [n, Q] are tokens to ask the model about."""
        return {}

    def observe(self, log_probs: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        """In the scoring loop, in any order and with no state: the few numbers to keep of ln p [n, V]."""
        return log_probs.gather(1, queries)

    def replay(self, span: Span, lookups: Lookups, observed: Tensor, target_log_p: np.ndarray) -> dict[str, np.ndarray]:
        """In the stream's order again: the gains [n, A], by the name of the score. target_log_p is [n, A]."""
        raise NotImplementedError

    def summary(self, losses: Losses, split: Split) -> str:
        """A line for the log, if it has more to say than its score."""
        return ""


class Scorers:
    """All the enabled scorers of one stream."""

    def __init__(self, setup: ScorerSetup) -> None:
        kinds = setup.score.scorer_kinds
        self.by_name = {kind.names[0]: optional(kind.class_name, kind.file)(setup) for kind in kinds}

    def look_up(self, span: Span) -> list[Lookups]:
        no_queries = {"queries": np.zeros((len(span.targets), 0), np.uint16)}
        return [no_queries | scorer.look_up(span) for scorer in self.by_name.values()]

    def observe(self, log_probs: Tensor, targets: Tensor, queries: Sequence[Tensor]) -> list[Tensor]:
        """ln p(target), and then what each scorer keeps."""
        pairs = zip(self.by_name.values(), queries, strict=True)
        return [log_probs.gather(1, targets), *(scorer.observe(log_probs, targets, ids) for scorer, ids in pairs)]

    def replay(self, span: Span, lookups: Sequence[Lookups], observed: Sequence[Tensor]) -> Losses:
        """Each scorer's loss [n, A]."""
        parts = []
        for start in range(0, len(span.targets), REPLAY_SPAN):
            rows = slice(start, start + REPLAY_SPAN)
            part = Span(span.tokens[: span.begin + rows.stop], span.targets[rows], span.advance)
            target_log_p = as_doubles(observed[0][rows])
            losses = {"control": -target_log_p}
            for scorer, found, kept in zip(self.by_name.values(), lookups, observed[1:], strict=True):
                for name, gain in scorer.replay(part, rows_of(found, rows), kept[rows], target_log_p).items():
                    losses[name] = -target_log_p - gain
            parts.append(losses)
        return {name: np.concatenate([losses.pop(name) for losses in parts]) for name in list(parts[0])}

    def score(self, span: Span, log_probs: Tensor) -> Losses:
        """All three stages, for a caller that has the whole ln p [n, V] at hand."""

        def on_device(ids: np.ndarray) -> Tensor:
            return torch.from_numpy(ids.astype(np.int64)).to(log_probs.device)

        lookups = self.look_up(span)
        queries = [on_device(found["queries"]) for found in lookups]
        return self.replay(span, lookups, self.observe(log_probs, on_device(span.targets), queries))


def rows_of(lookups: Lookups, rows: slice) -> Lookups:
    return {name: values[rows] for name, values in lookups.items()}


def as_doubles(observed: Tensor) -> np.ndarray:
    return observed.cpu().numpy().astype(np.float64)


@jit()
def distances_from_bos(tokens: np.ndarray, begin: int) -> np.ndarray:
    """For each position from `begin` on, how far it is into its document."""
    distances = np.empty(len(tokens) - begin, np.int32)
    start = begin
    while start and tokens[start] != BOS:
        start -= 1
    for position in range(begin, len(tokens)):
        if tokens[position] == BOS:
            start = position
        distances[position - begin] = position - start
    return distances


# ---- Count tables ----------------------------------------------------------------------------------------------------
# A context is something that is known before the target, such as the last three tokens. A table counts which tokens
# have followed each context. It is two hash tables that store their keys: one with an entry for each context, and
# one for the pairs of a context and a follower other than its most frequent. Contexts are told apart by a 64-bit
# hash. Two with the same hash would be merged whole, so the followers' counts always add up to the context's total.

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio
CONTEXT_ENTRY = np.dtype(
    [
        ("key", "u8"),  # 0 in an empty slot
        ("total", "i4"),  # how often the context has occurred
        ("top_count", "i4"),  # how often `top` has followed it
        ("serial", "i4"),  # numbers the contexts, for the keys of their pairs
        ("last_position", "i4"),
        ("top", "u2"),  # the most frequent follower: the first to reach that count
        ("latest", "u2"),  # the latest follower
        ("run", "u2"),  # how many times in a row `latest` has followed
        ("distinct", "u2"),  # different followers
    ]
)
PAIR_ENTRY = np.dtype([("key", "u8"), ("count", "i4")])


@jit()
def extend_key(key: np.uint64, value: int) -> np.uint64:
    """A context's key, from that of the context one item shorter. Key 0 stands for no context."""
    mixed = (np.uint64(key) ^ np.uint64(value + 1)) * HASH_MULTIPLIER
    return (mixed ^ (mixed >> np.uint64(29))) * HASH_MULTIPLIER


@jit()
def ngram_keys(tokens: np.ndarray, begin: int, length: int) -> np.ndarray:
    """For each position from `begin` on, the key of the `length` tokens that end there."""
    keys = np.zeros(len(tokens) - begin, np.uint64)
    for start in range(max(begin, length - 1), len(tokens), 4096):  # as many as stay in the CPU's cache
        part = keys[start - begin : start - begin + 4096]
        for back in range(length):
            earlier = tokens[start - back :]
            for i in range(len(part)):
                part[i] = extend_key(part[i], earlier[i])
    return keys


@jit()
def first_slot(slots: int, key: np.uint64) -> Any:
    return np.int64(((key >> np.uint64(32)) * np.uint64(slots)) >> np.uint64(32))


@jit()
def find_slot(table: np.ndarray, key: np.uint64) -> int:
    """Where the key is, or the empty slot where it belongs."""
    slot = first_slot(len(table), key)
    while table[slot]["key"] and table[slot]["key"] != key:
        slot = slot + 1 if slot + 1 < len(table) else 0
    return slot


@jit()
def walk_counts(
    contexts: np.ndarray,
    pairs: np.ndarray,
    entries: np.ndarray,
    keys: np.ndarray,
    targets: np.ndarray,
    begin: int,
    advance: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """CountTable.walk. At each position in turn it reads first, and then counts the target."""
    before = np.zeros(len(keys), CONTEXT_ENTRY)
    counts = np.zeros(targets.shape, np.int32)
    for i in range(len(keys)):
        if i % 32 == 0:  # a prefetch: touched together, the next entries come from memory side by side
            for ahead in range(i, min(i + 32, len(keys))):
                before[ahead]["key"] = contexts[first_slot(len(contexts), keys[ahead])]["key"]
        if not keys[i]:
            continue

        # Read.
        entry = contexts[find_slot(contexts, keys[i])]
        before[i] = entry  # a copy
        pair_stem = np.uint64(entry["serial"]) << np.uint64(17)  # with a token, a key that no other pair has
        for a in range(targets.shape[1]):
            if targets[i, a] == entry["top"]:
                counts[i, a] = entry["top_count"]
            elif entry["distinct"] > 1:  # most contexts have one follower, and never touch the pairs
                counts[i, a] = pairs[find_slot(pairs, extend_key(pair_stem, targets[i, a]))]["count"]
        if not advance or targets[i, 0] < 0:
            continue

        # Count.
        token = targets[i, 0]
        count = counts[i, 0] + 1
        if not entry["key"]:
            entries[0] += 1
            entry["key"] = keys[i]
            entry["serial"] = entries[0]
        entry["total"] += 1
        entry["last_position"] = begin + i
        entry["run"] = min(entry["run"] + 1, 65535) if token == entry["latest"] else 1
        entry["latest"] = token
        entry["distinct"] = min(entry["distinct"] + (count == 1), 65535)
        if count > entry["top_count"]:  # it changes places with the top follower, which goes among the pairs
            entry["top"], token = token, entry["top"]
            entry["top_count"], count = count, entry["top_count"]
        if count and token != entry["top"]:
            pair = pairs[find_slot(pairs, extend_key(pair_stem, token))]
            entries[1] += not pair["key"]
            pair["key"] = extend_key(pair_stem, token)
            pair["count"] = count
    return before, counts


@jit()
def rehash(old: np.ndarray, new: np.ndarray) -> None:
    for slot in range(len(old)):
        if old[slot]["key"]:
            new[find_slot(new, old[slot]["key"])] = old[slot]


class CountTable:
    MOST_LOAD = 0.75  # entries a slot

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # most positions; each adds at most one entry
        self.tables = [np.zeros(0, CONTEXT_ENTRY), np.zeros(0, PAIR_ENTRY)]
        self.entries = np.zeros(2, np.int64)  # in each of the two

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

    def walk(self, keys: np.ndarray, span: Span) -> tuple[np.ndarray, np.ndarray]:
        """As things stood before each position: its context's entry [n], and how often each target [n, A] had followed.

        If the span advances, targets[:, 0] are counted, except where they are negative.
        """
        self.make_room(len(keys))
        found = walk_counts(*self.tables, self.entries, keys, span.targets, span.begin, span.advance)
        if span.advance and len(span.tokens) == self.capacity:
            del self.tables  # gigabytes, at full size
        return found


# ---- Hedge -----------------------------------------------------------------------------------------------------------


@jit()
def walk_hedge(
    gains: np.ndarray, ticks: np.ndarray, buckets: np.ndarray, state: np.ndarray, rule: tuple, advance: bool
) -> np.ndarray:
    """Hedge.mix. A position's gains join the weights only after it has been mixed."""
    period, rate, most_lag = rule
    positions, alternatives, experts = gains.shape
    mixed = np.zeros((positions, alternatives))
    weights = np.empty(experts)
    for i in range(positions):
        if ticks[i] == 0:
            state[:] = 0
        log_weights = state[buckets[i], 0]
        pending = state[buckets[i], 1]  # the gains since the last update
        if ticks[i] % period == 0:
            for k in range(experts):
                log_weights[k] += rate * pending[k]
                pending[k] = 0.0
            best = log_weights.max()
            for k in range(experts):
                log_weights[k] = max(log_weights[k] - best, -most_lag)
        if gains[i].any():  # a shortcut: otherwise every expert agrees with the model, and the gain is 0
            np.exp(log_weights, weights)
            for a in range(alternatives):
                total = 0.0
                for k in range(experts):
                    total += weights[k] * math.exp(gains[i, a, k])
                mixed[i, a] = math.log(total / weights.sum())
            if advance:
                pending += gains[i, 0]
    return mixed


class Hedge:
    """Mixes experts' distributions with weights that follow their past gains (Freund and Schapire, 1997).

    q = sum of w[k] q[k], over the sum of w. Every `period` positions each ln w[k] grows by `rate` times the expert's
    gain, and stays within `most_lag` of the best. The defaults are Bayes' rule, which over a whole stream loses at
    most about ln(experts) nats to the best expert.
    """

    # For a scorer that learns how much of a fixed weight to use: each multiple is an expert.
    WEIGHT_MULTIPLES = np.append(0, 0.5 ** np.arange(7.0))

    def __init__(
        self, experts: int, period: int = 1, rate: float = 1.0, most_lag: float = 30.0, buckets: int = 1
    ) -> None:
        self.rule = (period, float(rate), float(most_lag))
        self.state = np.zeros((buckets, 2, experts))

    def mix(self, gains: np.ndarray, span: Span, per_document: bool = False, buckets: Any = 0) -> np.ndarray:
        """The gains [n, A] from the experts' [n, A, experts]. Each position uses the weights of its bucket."""
        ticks = span.positions_in_document() if per_document else np.arange(span.begin, len(span.tokens))
        ticks = ticks.astype(np.int64)  # the weights start afresh where this is 0
        return walk_hedge(gains, ticks, np.zeros_like(ticks) + buckets, self.state, self.rule, span.advance)


# ---- The tilt --------------------------------------------------------------------------------------------------------


class Tilt(Scorer):
    """#2050's scorer. A context's usual follower h is a hint, and its logit gets a boost b:

        q(a) = p(a) exp(b [a = h]) / Z,   with Z = 1 + p(h) (exp(b) - 1).

    That is the score "tilt". The score "hedge" mixes five tilts with other multiples of b, anew in each document.
    """

    BOOST_FACTORS = np.array([0.5, 0.75, 1.0, 1.25, 1.5])
    HEDGE_RATE = 0.35

    def __init__(self, setup: ScorerSetup) -> None:
        self.score = setup.score
        self.table = CountTable(setup.capacity)
        self.hedge = Hedge(len(self.BOOST_FACTORS), setup.score.ttt_chunk_size, self.HEDGE_RATE, most_lag=math.inf)

    def look_up(self, span: Span) -> Lookups:
        """The context is the last few tokens. Where there is no hint, the boost is 0."""
        score = self.score
        entries, _ = self.table.walk(ngram_keys(span.tokens, span.begin, score.token_order - 1), span)
        is_sure = (entries["total"] > 0) & (entries["top_count"] / entries["total"].clip(1) >= score.token_threshold)
        return {"queries": (entries["top"] * is_sure)[:, None], "boosts": score.token_boost * is_sure}

    def replay(self, span: Span, lookups: Lookups, observed: Tensor, target_log_p: np.ndarray) -> dict[str, np.ndarray]:
        rows = np.flatnonzero(lookups["boosts"])
        boosts = lookups["boosts"][rows, None, None] * self.BOOST_FACTORS
        hint_p = np.exp(as_doubles(observed)[rows, None])
        log_normalizer = np.log1p(hint_p * np.expm1(boosts))
        is_hint = span.targets[rows] == lookups["queries"][rows]
        gains = np.zeros((*target_log_p.shape, len(self.BOOST_FACTORS)))
        gains[rows] = is_hint[..., None] * boosts - log_normalizer
        return {"tilt": gains[..., 2], "hedge": self.hedge.mix(gains, span, per_document=True)}


# ---- The mixer -------------------------------------------------------------------------------------------------------
# Context mixing, as in Mahoney's PAQ compressors: many count tables, and a small network that learns while scoring
# how far to trust each. It starts from nothing, and has no weights in the artifact.
#
# The model's K = 12 likeliest tokens are the candidates, and all other tokens are the rest. q is a mixture of
# K + 1 + C components. Each is a distribution, and their weights w are a softmax, so q sums to 1:
#     component                     its distribution                      its logit, before the network's shift
#     candidate k                   that one token                        ln p(candidate k)
#     the model, on the rest        p(a) / p(rest)                        ln p(rest), which is never shifted
#     context c, on the rest        kept[c](a) / kept[c](rest)            ln(count[c](rest) / (total[c] + 1/2)) - 6
# Here kept = max(count - 0.7, 0), which is absolute discounting (Ney, Essen and Kneser, 1994), and kept[c](rest) is its
# sum over the rest. So q(a) = w[k] for candidate k, and any other token gets
#     q(a) = w[rest] p(a) / p(rest) + sum over c of w[c] kept[c](a) / kept[c](rest).
# Counts thus act in two ways: as inputs from which the network reweighs the candidates, and directly, to raise a token
# that the model did not expect. A context whose rest has no counts has the logit -inf, and drops out.
#
# A position's own target never reaches the network or the counts that it is scored with; earlier targets do. Spans of
# positions are worked on together, so that delay is kept by three loops, which read at each position before they write:
# walk_counts, walk_histories and trailing_means. The network takes an Adam step after each batch has been scored.
# Last, Hedge mixes p, q and a blend of the two, so a bad network loses at most ln 3 nats to p over the whole stream.


class MixerContext(NamedTuple):
    length: int  # it is the last so many tokens; 0 is the empty context, which counts single tokens
    least_nats: float = 0  # it counts only targets that cost the model more, such as a document's rare words
    table: CountTable | None = None  # of the whole stream. None: only the open document counts


class MixerInputs(NamedTuple):
    """What the mixer knows of n positions before their targets."""

    last_token: Tensor  # [n]
    position_in_document: Tensor  # [n]
    # From the model:
    candidates: Tensor  # [n, K], likeliest first
    candidate_log_p: Tensor  # [n, K]
    rest_log_p: Tensor  # [n, 1]
    entropy: Tensor  # [n, 1]
    # From the tables, as in CONTEXT_ENTRY:
    total: Tensor  # [n, C]
    distinct: Tensor  # [n, C]
    top_count: Tensor  # [n, C]
    run: Tensor  # [n, C]
    age: Tensor  # [n, C], positions since the context last occurred
    candidate_counts: Tensor  # [n, K, C]
    # From earlier targets:
    recent: Tensor  # [n, rates, 2 + C]: see Mixer.recent_outcomes
    histories: Tensor  # [n, K, 4]: see walk_histories

    def rest_counts(self) -> Tensor:
        """[n, C]: how often a token of the rest has followed each context."""
        return self.total - self.candidate_counts.sum(1, dtype=torch.int32)

    def rest_distinct(self) -> Tensor:
        """[n, C]: how many different tokens of the rest have."""
        return self.distinct - self.candidate_counts.sign().sum(1, dtype=torch.int32)

    def count_excess(self) -> Tensor:
        """[n, K, C]: the log ratio of each candidate's count to the count that the model would expect."""
        expected = self.candidate_log_p[..., None].exp() * self.total[:, None]
        return self.candidate_counts.log1p() - expected.log1p()

    def position_features(self) -> Tensor:
        """[n, 8 C + 4 + recent]. Here and below, the constants only bring each feature to a size near 1."""
        total = self.total.float()
        rest_counts = self.rest_counts().float()
        has_occurred = total.sign()
        features = [
            has_occurred,
            0.3 * total.log1p(),
            0.5 * self.run.float().log1p(),
            has_occurred * (1.5 - self.age.float().log1p() / 10),
            rest_counts / (total + 0.5),
            self.distinct.float() / (total + 0.5),
            self.top_count.float() / (total + 0.5),
            rest_counts.log1p() - (self.rest_log_p.exp() * total).log1p(),  # the rest's count excess
            self.recent.flatten(1),
            self.entropy / 2,
            self.rest_log_p / 2,
            self.candidate_log_p[:, :1].clamp_min(-20),
            self.position_in_document[:, None].log1p() / 2,
        ]
        return torch.cat(features, 1)

    def candidate_features(self) -> Tensor:
        """[n, K, 3 C + 6]"""
        log_p = self.candidate_log_p[..., None].clamp_min(-20)
        p = log_p.exp()
        share_over_p = self.candidate_counts / (p * (self.total[:, None] + 0.5))
        has_followed = self.candidate_counts.sign().float()
        return torch.cat([self.count_excess(), share_over_p.log1p(), has_followed, log_p / 2, 2 * p, self.histories], 2)


class WhitenedLinear(nn.Linear):
    """A first layer that learns as if its features were centred and uncorrelated, as K-FAC's input factor has it.

    Counts of related contexts move together, and plain Adam is slow to find the differences between them.
    """

    DAMPING = 0.5  # in units of the mean variance
    SAMPLE_ROWS = 4096  # a batch's first so many rows are enough for the covariance

    def __init__(self, features: int, width: int, device: torch.device) -> None:
        super().__init__(features, width)
        self.mean = torch.zeros(features, device=device)  # moving averages over the batches that have ended
        self.covariance = torch.zeros(features, features, device=device)
        self.sum = torch.zeros_like(self.mean)  # of the open batch, and unused until it ends
        self.sum_of_products = torch.zeros_like(self.covariance)
        self.rows = 0

    def centre(self, features: Tensor) -> Tensor:
        """The layer's input."""
        centred = features - self.mean
        if torch.is_grad_enabled():  # these positions will be learnt from
            rows = centred.flatten(0, -2)
            self.sum += rows.sum(0)
            sample = rows[: max(0, self.SAMPLE_ROWS - self.rows)]
            self.sum_of_products += sample.T @ sample
            self.rows += len(rows)
        return centred

    def end_batch(self, rate: float) -> None:
        """Move the averages at this rate, and turn the gradient G into G (covariance + damping I)^-1."""
        self.mean += rate * self.sum / self.rows
        self.covariance.lerp_(self.sum_of_products / min(self.rows, self.SAMPLE_ROWS), rate)
        self.sum.zero_()
        self.sum_of_products.zero_()
        self.rows = 0
        damped = self.covariance / self.covariance.diagonal().mean()
        damped.diagonal().add_(self.DAMPING)
        gradient = self.weight.grad
        assert gradient is not None
        gradient.copy_(torch.linalg.solve_ex(damped, gradient.T).result.T)  # solve would wait for the device


class MixerNetwork(nn.Module):
    """Gives a shift for the logit of each component. Where its batches end depends on the position alone."""

    POSITION_WIDTH = 48
    CANDIDATE_WIDTH = 24
    TOKEN_ROWS = 8192  # of the embeddings; a larger vocabulary shares them
    LR = 0.017
    BETA2 = 0.999  # there is no momentum: the latest batch is the most like the next
    # A batch is 1 / GROWTH of the positions before it, within these bounds.
    FIRST_BATCH = 256
    LAST_BATCH = 32768
    GROWTH = 384

    def __init__(self, contexts: int, recent_features: int, device: torch.device) -> None:
        super().__init__()
        position_features = 8 * contexts + 4 + recent_features
        candidate_features = 3 * contexts + 6
        self.position_in = WhitenedLinear(position_features, self.POSITION_WIDTH, device)
        self.candidate_in = WhitenedLinear(candidate_features, self.CANDIDATE_WIDTH, device)
        self.position_to_candidate = nn.Linear(self.POSITION_WIDTH, self.CANDIDATE_WIDTH)
        self.feature_weights = nn.Linear(self.POSITION_WIDTH, candidate_features)
        self.candidate_out = nn.Linear(self.CANDIDATE_WIDTH, 1)
        self.context_out = nn.Linear(self.POSITION_WIDTH, contexts)
        self.last_token_embedding = nn.Embedding(self.TOKEN_ROWS, self.POSITION_WIDTH)
        self.candidate_embedding = nn.Embedding(self.TOKEN_ROWS, self.CANDIDATE_WIDTH)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        generator = torch.Generator().manual_seed(0)
        for hidden_layer in (self.position_in, self.candidate_in, self.position_to_candidate):
            nn.init.normal_(hidden_layer.weight, std=0.6 * hidden_layer.in_features**-0.5, generator=generator)
        self.means: Any = [torch.zeros_like(weight) for weight in self.to(device).parameters()]  # Adam's two moments
        self.squares = copy.deepcopy(self.means)
        self.steps = 0
        self.positions_seen = 0
        self.batch_size = self.FIRST_BATCH
        self.left_in_batch = self.FIRST_BATCH

    def forward(self, inputs: MixerInputs) -> Tensor:
        """[n, K + 1 + C]. Positions do not see each other."""
        position_features = self.position_in.centre(inputs.position_features())
        candidate_features = self.candidate_in.centre(inputs.candidate_features())
        last_token = inputs.last_token % self.TOKEN_ROWS
        position = F.silu(self.position_in(position_features) + self.last_token_embedding(last_token))
        candidate = F.silu(
            self.candidate_in(candidate_features)
            + self.candidate_embedding(inputs.candidates % self.TOKEN_ROWS)
            + self.position_to_candidate(position)[:, None]
        )
        # The position also weighs each candidate's features directly: it knows which contexts to trust just now.
        # The factors set how fast each output learns.
        weighed = candidate_features * self.feature_weights(position)[:, None]
        candidate_shifts = self.candidate_out(candidate)[..., 0] + 0.06 * weighed.sum(2)
        rest_shift = position.new_zeros(len(position), 1)
        shifts = torch.cat([candidate_shifts, rest_shift, 2 * self.context_out(position)], 1)
        return shifts.nan_to_num().clamp(-30, 30)  # whatever the weights have become, q is a distribution

    def learn(self, gains: Tensor) -> None:
        """Add the gradient of some scored positions, at most `left_in_batch`, and step if they end the batch."""
        (-gains.sum() / self.batch_size).backward()
        self.positions_seen += len(gains)
        self.left_in_batch -= len(gains)
        if self.left_in_batch:
            return
        for layer in (self.position_in, self.candidate_in):
            layer.end_batch(rate=max(0.02, 1 / (self.steps + 1)))
        lr = self.LR * (1 + self.steps / 10) ** -0.5
        self.steps += 1
        # The kernel under torch.optim.Adam, whose import of the compiler would take a tenth of a small run's time.
        weights: Any = list(self.parameters())
        steps: Any = [gains.new_full((), self.steps, dtype=torch.float32)] * len(weights)
        grads: Any = [weight.grad for weight in weights]
        rule: Any = {"lr": lr, "beta1": 0.0, "beta2": self.BETA2, "eps": 1e-8, "weight_decay": 0.0}
        torch._fused_adam_(weights, grads, self.means, self.squares, [], steps, **rule, amsgrad=False, maximize=False)
        self.zero_grad()
        self.batch_size = min(max(self.FIRST_BATCH, self.positions_seen // self.GROWTH), self.LAST_BATCH)
        self.left_in_batch = self.batch_size


@jit()
def trailing_means(values: np.ndarray, means: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """[n, rates, columns]: moving averages of the rows before each row, without it. `means` moves on in place."""
    before = np.empty((len(values), *means.shape), np.float32)
    for i in range(len(values)):
        for rate in range(len(rates)):
            for column in range(values.shape[1]):
                before[i, rate, column] = means[rate, column]
                means[rate, column] += rates[rate] * (values[i, column] - means[rate, column])
    return before


HISTORY_ENTRY = np.dtype(
    [
        ("document", "i4"),  # the first position of the document that the other fields are about
        ("last_position", "i4"),  # where the token was last the target, or -1
        ("surplus", "f4"),  # over the positions where it was a candidate: the sum of [it was the target] - p
        ("variance", "f4"),  # and that of p (1 - p)
    ]
)


@jit()
def walk_histories(
    histories: np.ndarray,
    candidates: np.ndarray,
    probs: np.ndarray,
    targets: np.ndarray,
    positions_in_document: np.ndarray,
    begin: int,
    advance: bool,
) -> np.ndarray:
    """[n, K, 4]: features of how each candidate has fared in the open document. `histories` has an entry a token.

    surplus / variance is a Newton step for the token's logit: how far the model has underrated it here.
    """

    def entry_of(token: int, document: int) -> Any:
        entry = histories[token]
        if entry["document"] != document:
            entry["document"] = document
            entry["last_position"] = -1
            entry["surplus"] = entry["variance"] = 0
        return entry

    features = np.empty((*candidates.shape, 4), np.float32)
    for i in range(len(candidates)):
        position = begin + i
        document = position - positions_in_document[i]

        # Read.
        for k in range(candidates.shape[1]):
            entry = entry_of(candidates[i, k], document)
            recency = 0 if entry["last_position"] < 0 else 1 / (position - entry["last_position"])
            features[i, k, 0] = 2 * entry["surplus"] / (entry["variance"] + 2)
            features[i, k, 1] = 0.3 * math.log(1 + entry["variance"])
            features[i, k, 2] = 2 * recency
            features[i, k, 3] = 2 * math.sqrt(recency)
        if not advance:
            continue

        # Write.
        for k in range(candidates.shape[1]):
            entry = histories[candidates[i, k]]
            entry["surplus"] += (candidates[i, k] == targets[i]) - probs[i, k]
            entry["variance"] += probs[i, k] * (1 - probs[i, k])
        entry_of(targets[i], document)["last_position"] = position
    return features


class Mixer(Scorer):
    CANDIDATES = 12
    DOCUMENT_CONTEXTS = (*map(MixerContext, (0, 1, 2)), MixerContext(0, least_nats=6), MixerContext(0, least_nats=10))
    STREAM_LENGTHS: tuple[int, ...] = (0, 1, 2, 3, 5, 12)
    STATISTICS = ("total", "distinct", "top_count", "run", "age")  # of a context
    DISCOUNT = 0.7
    CONTEXT_LOGIT = -6.0  # counts start with little weight
    RECENT_RATES = np.array([1, 0.3, 0.05, 0.005])
    BLENDS = np.array([0, 0.3, 1])  # Hedge's experts are (1 - blend) p + blend q

    def __init__(self, setup: ScorerSetup) -> None:
        of_stream = [MixerContext(length, table=CountTable(setup.capacity)) for length in self.STREAM_LENGTHS]
        self.contexts = [*self.DOCUMENT_CONTEXTS, *of_stream]
        self.target_nats = np.zeros(setup.capacity, np.float32)  # by position, the model's loss
        self.histories = np.zeros(1 << 16, HISTORY_ENTRY)
        self.histories["document"] = -1
        self.recent = np.zeros((len(self.RECENT_RATES), 2 + len(self.contexts)))
        self.network = MixerNetwork(len(self.contexts), self.recent.size, setup.device)
        self.hedge = Hedge(len(self.BLENDS))

    def observe(self, log_probs: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        """[n, 2 K + 2]: the candidates, their ln p, that of the rest, and the entropy."""
        candidate_log_p, candidates = log_probs.topk(self.CANDIDATES)
        probs = log_probs.exp()
        entropy = -(probs * log_probs).sum(1, keepdim=True)
        rest_p = probs.scatter_(1, candidates, 0).sum(1, keepdim=True).clamp_min(1e-37)  # 1 - sum would cancel
        return torch.cat([candidates, candidate_log_p, rest_p.log(), entropy], 1)

    def replay(self, span: Span, lookups: Lookups, observed: Tensor, target_log_p: np.ndarray) -> dict[str, np.ndarray]:
        network = self.network
        inputs, target_counts = self.read_tables(span, observed, target_log_p)
        targets = target_counts.new_tensor(span.targets.astype(np.int32))
        log_p = inputs.entropy.new_tensor(target_log_p)

        pieces = []
        start = 0
        while start < len(targets):
            # A piece ends where the network's batch does, however the stream was cut into spans.
            rows = slice(start, start + network.left_in_batch)
            with torch.set_grad_enabled(span.advance):
                piece = MixerInputs(*(field[rows] for field in inputs))
                weights = self.component_weights(piece, network(piece))
                gains = self.pick_targets(weights, piece, targets[rows], target_counts[rows], log_p[rows])
                pieces.append(gains.detach() * (network.steps > 0))  # until it has learnt, the mixer is the model
                if span.advance:
                    network.learn(gains)
            start = rows.stop
        return {"mixer": self.hedge.mix(self.blends(torch.cat(pieces)), span)}

    def blends(self, gains: Tensor) -> np.ndarray:
        """[n, A, BLENDS], from q's gains: that of (1 - blend) p + blend q is ln(1 + blend (q / p - 1))."""
        ratios_less_1 = np.expm1(as_doubles(gains).clip(-30))  # the clip adds at most exp(-30) to the sum of q
        return np.log1p(ratios_less_1[..., None] * self.BLENDS)

    def component_weights(self, inputs: MixerInputs, shifts: Tensor) -> Tensor:
        """w [n, K + 1 + C]. With the counts, they fix q, and no target is among their inputs."""
        context_logits = self.CONTEXT_LOGIT + (inputs.rest_counts() / (inputs.total + 0.5)).log()
        logits = torch.cat([inputs.candidate_log_p, inputs.rest_log_p, context_logits], 1)
        return (logits + shifts).double().softmax(1)

    def pick_targets(
        self, weights: Tensor, inputs: MixerInputs, targets: Tensor, target_counts: Tensor, target_log_p: Tensor
    ) -> Tensor:
        """The gains, ln q - ln p, of the targets [n, A]. Their counts are [n, A, C]."""
        by_component = weights[:, None].split([self.CANDIDATES, 1, len(self.contexts)], 2)
        candidate_weights, model_weight, context_weights = by_component
        is_candidate = targets[..., None] == inputs.candidates[:, None]  # [n, A, K]
        from_model = model_weight[..., 0] * (target_log_p.double() - inputs.rest_log_p).exp()
        kept = (target_counts - self.DISCOUNT).clamp_min(0)
        rest_kept = inputs.rest_counts() - self.DISCOUNT * inputs.rest_distinct()  # 0 only where the weight is 0
        from_counts = (context_weights / rest_kept.clamp_min(0.1)[:, None] * kept).sum(2)
        as_candidate = (candidate_weights * is_candidate).sum(2)
        q = torch.where(is_candidate.any(2), as_candidate, from_model + from_counts)
        return q.log() - target_log_p

    def read_tables(self, span: Span, observed: Tensor, target_log_p: np.ndarray) -> tuple[MixerInputs, Tensor]:
        """The inputs, and apart from them the targets' counts [n, A, C].

        This is not done in `look_up`, since the tables are asked about the candidates, which come from the model.
        """
        here = slice(span.begin, len(span.tokens))
        candidate_ids, candidate_log_p, rest_log_p, entropy = observed.split([self.CANDIDATES] * 2 + [1, 1], 1)
        candidates = candidate_ids.int().cpu().numpy()
        self.target_nats[here] = -target_log_p[:, 0]
        asked = np.concatenate([span.targets, candidates], 1, dtype=np.int32)  # [n, A + K]
        answers = list(in_threads(lambda context: self.consult(context, span, asked), self.contexts, span.threads))
        # An answer's columns:  STATISTICS | counts of the A targets | counts of the K candidates
        counts_start = len(self.STATISTICS)
        # A context's hit is ln(1 + the target's share of its counts / p), and large where it knew more than the model.
        target_p = np.exp(target_log_p[:, 0].clip(-20))
        hits = [np.log1p(answer[:, counts_start] / (answer[:, 0] + 0.5) / target_p) for answer in answers]
        recent = self.recent_outcomes(target_log_p[:, 0], as_doubles(entropy)[:, 0], hits, span.advance)
        positions = span.positions_in_document()
        probs = candidate_log_p.float().exp().cpu().numpy()
        histories = walk_histories(self.histories, candidates, probs, asked[:, 0], positions, span.begin, span.advance)

        def upload(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(observed.device)

        by_context = torch.stack([upload(answer) for answer in answers], 2)  # [n, statistics + A + K, C]
        inputs = MixerInputs(
            last_token=upload(span.tokens[here].astype(np.int32)),
            position_in_document=upload(positions),
            candidates=upload(candidates),
            candidate_log_p=candidate_log_p.float(),
            rest_log_p=rest_log_p.float(),
            entropy=entropy.float(),
            **{name: by_context[:, column] for column, name in enumerate(self.STATISTICS)},
            candidate_counts=by_context[:, -self.CANDIDATES :],
            recent=upload(recent),
            histories=upload(histories),
        )
        return inputs, by_context[:, counts_start : -self.CANDIDATES]

    def recent_outcomes(
        self, target_log_p: np.ndarray, entropy: np.ndarray, hits: Sequence[np.ndarray], advance: bool
    ) -> np.ndarray:
        """How things went at earlier positions, as moving averages at four rates that leave out the position itself.

        The outcomes are the model's luck (ln p plus its entropy), its ln p, and each context's hit.
        """
        outcomes = np.stack([(target_log_p + entropy) / 2, target_log_p / 3, *hits])
        return trailing_means(outcomes.T, self.recent if advance else self.recent.copy(), self.RECENT_RATES)

    def tokens_to_count(self, context: MixerContext, span: Span, start: int) -> np.ndarray:
        """From position `start` to the span's end: each one's target, or -1 if this context does not count it."""
        targets = np.append(span.tokens[start + 1 :], span.targets[-1, 0]).astype(np.int32)
        if context.least_nats:
            targets[self.target_nats[start : len(span.tokens)] <= context.least_nats] = -1
        return targets

    def consult(self, context: MixerContext, span: Span, asked: np.ndarray) -> np.ndarray:
        """A row for each position: the context's STATISTICS before it, and how often each asked token had followed."""
        # A table of the document alone is made anew for each span, from the start of the open document.
        catch_up = 0 if context.table else int(span.positions_in_document()[0])
        start = span.begin - catch_up
        keys = ngram_keys(span.tokens, start, context.length) | np.uint64(1)  # the empty context needs a key too
        counted = self.tokens_to_count(context, span, start)
        if context.table:
            return table_answers(context.table, keys, span.tokens, counted, asked, span.advance)

        tokens = span.tokens[start:]
        keys += np.cumsum(tokens == BOS, dtype=np.uint64) * HASH_MULTIPLIER  # each document gets other keys
        keys[distances_from_bos(tokens, 0) < context.length] = 0  # no context reaches back to the BOS
        table = CountTable(len(tokens))
        table.walk(keys[:catch_up], Span(tokens[:catch_up], counted[:catch_up, None]))
        return table_answers(table, keys[catch_up:], tokens, counted[catch_up:], asked, span.advance)


def table_answers(
    table: CountTable, keys: np.ndarray, tokens: np.ndarray, counted: np.ndarray, asked: np.ndarray, advance: bool
) -> np.ndarray:
    """The rows of Mixer.consult, for the last len(keys) positions of `tokens`."""
    span = Span(tokens, np.column_stack([counted, asked]), advance)  # a table counts column 0, and answers for all
    entries, counts = table.walk(keys, span)
    age = np.arange(span.begin, len(tokens), dtype=np.int32) - entries["last_position"]
    statistics = [age if name == "age" else entries[name] for name in Mixer.STATISTICS]
    return np.column_stack([*statistics, counts[:, 1:]])


# ######################################################################################################################
# PART II: THE HARNESS
# ######################################################################################################################


Value = TypeVar("Value")


# ======================================================================================================================
# 10. Settings together
# ======================================================================================================================

# Stored files that lack a setting were made before it existed, when the entry behaved as these values say.
BEFORE_DECLARED = {
    "FUSE_MARKERS": False,
    "MLP_GATE_ENABLED": False,
    "TRAIN_SEQ_SCHEDULE": "0",  # it was stored as empty
    "TTT_FIRST_CHUNK": 0,
    "TTT_CHUNK_GROWTH": 0.0,
    "PHASED_TTT_PREFIX_DOCS": 0,
    "PHASED_TTT_NUM_PHASES": 3,
    "TTT_WARM_START_A": False,
    "ASYM_LOGIT_RESCALE": False,
    "MIXER_ENABLED": False,
}
# Left out of the terminal's list of ignored variables, to keep it short. It decides nothing else.
MACHINES_VARIABLE = re.compile(
    r"(CUDA|CUBLAS|CUDNN|NCCL|GLOO|NV|NVIDIA|TORCH[A-Z]*|PYTORCH|TRITON|NUMBA|G?OMP|MKL|OPENBLAS|PYTHON[A-Z]*|PIP|"
    r"CONDA|VIRTUAL|HF|SLURM|RUNPOD|KUBERNETES|JUPYTER|COLAB|GITHUB|AWS|SSH|TMUX|XDG|LC|LD|LS|LOCAL|GROUP|ROLE|MASTER|"
    r"WORLD|RANK|PATH|HOME|PWD|OLDPWD|SHELL|SHLVL|USER|LOGNAME|HOSTNAME|TERM|LANG|TMPDIR)(_.*)?"
)


def make_settings(variables: Mapping[str, Any]) -> Settings:
    """Settings from values by variable name; the others keep their defaults."""

    def make_group(group: Any) -> Any:
        names = [field.name for field in dataclasses.fields(group)]
        return group(**{name: variables[name.upper()] for name in names if name.upper() in variables})

    settings = Settings(**{name: make_group(group) for name, group in GROUPS.items()})
    check_together(settings)
    return settings


def check_together(settings: Settings) -> None:
    model = settings.model
    train = settings.train
    export = settings.export
    score = settings.score
    budget = train.max_wallclock_seconds
    stage_ends = [until for _, until in train.seq_len_stages]
    fused_ids = [model.fusion.space, *model.fusion.markers, *model.fusion.fused]
    headline_switch = SCORER_SWITCHES.get(score.headline, "").upper()
    rules = {
        "MODEL_DIM must be a multiple of 8 and of NUM_HEADS": model.model_dim % math.lcm(8, model.num_heads) == 0,
        "NUM_HEADS must be a multiple of NUM_KV_HEADS": model.num_heads % model.num_kv_heads == 0,
        "ROPE_DIMS must be even, and at most MODEL_DIM / NUM_HEADS": model.rope_dims in range(0, model.head_dim + 1, 2),
        "GATE_WINDOW must be at most MODEL_DIM": model.gate_window <= model.model_dim,
        "LOOP_START to LOOP_END must be layers below NUM_LAYERS, unless NUM_LOOPS is 0": (
            model.loop_start <= model.loop_end < model.num_layers or not model.num_loops
        ),
        "FUSED_IDS must be different tokens below VOCAB_SIZE, and not BOS": not model.fused_ids
        or (len({BOS, *fused_ids}) > len(fused_ids) and max(fused_ids) < model.vocab_size),
        "VE_LAYERS must be below NUM_LAYERS": all(layer < model.num_layers for layer in model.value_layers),
        f"TRAIN_SEQ_SCHEDULE must move forward from 0 to 1, and cut within {MAX_CONTEXT} tokens": (
            max(tokens for tokens, _ in train.seq_len_stages) <= MAX_CONTEXT
            and all(earlier < later and earlier <= 1 for earlier, later in itertools.pairwise(stage_ends))
        ),
        "SWA_ENABLED needs MIN_LR below 0.2 and some WARMDOWN_FRAC": (
            lr_multiplier(1, train) < 0.2 or not train.swa_enabled
        ),
        "TRAIN_BATCH_TOKENS must be a multiple of MICRO_BATCHES": train.train_batch_tokens % train.micro_batches == 0,
        "GPTQ_RESERVE_SECONDS must be below MAX_WALLCLOCK_SECONDS": train.gptq_reserve_seconds < budget or not budget,
        "PREQUANT_ONLY needs a training or a checkpoint, and cannot start from EVAL_ARTIFACT": not (
            settings.run.prequant_only and settings.run.eval_artifact
        ),
        "BITS_PER_WEIGHT must be 0, or at least 2": not 0 < export.bits_per_weight < LEAST_BITS,
        "COMPRESSOR zstd needs QUANTIZER int6": export.compressor == "ans" or export.quantizer == "int6",
        "TTT_CHUNK_SIZE must be at most TTT_EVAL_SEQ_LEN": score.ttt_chunk_size <= score.ttt_eval_seq_len,
        "EVAL_STRIDE must be at most EVAL_SEQ_LEN": score.eval_stride <= score.eval_seq_len,
        "NGRAM_MIN_ORDER must be at most NGRAM_ORDER": score.ngram_min_order <= score.ngram_order,
        "NGRAM_ENT_BASE plus NGRAM_ENT_RANGE must be below 1": score.ngram_ent_base + score.ngram_ent_range < 1,
        f"this SCORER needs {headline_switch} on": score.headline in score.scorers,
        "with PPM_SUBSET_TOKENS, SCORER cannot be ppm": (
            score.headline in score.possible_headlines or score.headline not in score.scorers
        ),
    }
    values = settings.variables()
    broken = []
    for rule in (rule for rule, holds in rules.items() if not holds):
        now = " ".join(f"{word}={values[word]}" for word in re.findall(r"\w+", rule) if word in values)
        broken.append(f"Settings disagree: {rule}. They are {now}.")
    if broken:
        raise UserError("\n  ".join(broken))


def ignored_variables(environ: Mapping[str, str]) -> list[str]:
    """The names of all that might be a switch of some other entry. Their values could be secrets."""
    known = {*DECLARED, *OTHER_ENTRIES, *DATA_NAMES}
    names = (name for name, text in environ.items() if text and re.fullmatch(r"[A-Z][A-Z\d_]*", name))
    return sorted(name for name in names if name not in known and not MACHINES_VARIABLE.fullmatch(name))


def log_idle_variables(environ: Mapping[str, str], settings: Settings, runtime: Runtime) -> None:
    requested = requested_variables(environ)
    final = settings.variables()
    for name in sorted(name for name, text in environ.items() if text):
        is_overruled_alias = name in DATA_ALIASES and environ[name] != settings.run.data_path
        if name in requested and requested[name] != final[name]:
            runtime.log(f"no_effect:{name} (the file was made with {final[name]})")
        elif name in requested and (condition := unmet(DECLARED[name].metadata["needs"], final)):
            runtime.log(f"no_effect:{name} (it needs {condition})")
        elif name not in DECLARED and (name in OTHER_ENTRIES or is_overruled_alias):
            runtime.log(f"no_effect:{name}")
    if runtime.rank == 0 and (ignored := ignored_variables(environ)):  # not in the log, which gets published
        print(f"not_settings:{','.join(ignored)} (these variables are ignored)", file=sys.stderr)


# ======================================================================================================================
# 11. Runtime
# ======================================================================================================================

CGROUPS = Path("/sys/fs/cgroup")
OWN_PROCESS = Path("/proc/self")


def launcher_number(name: str, default: int) -> int:
    """One of the variables that torchrun sets."""
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise UserError(f"{name} is not a whole number. Unset it: torchrun sets it.")
    return int(text or default)


def end_with_parent() -> None:
    """Have Linux send SIGTERM when the process that started this one dies, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, int(signal.SIGTERM))  # PR_SET_PDEATHSIG


class DeviceInfo(NamedTuple):
    name: str
    capability: int  # the major CUDA compute capability: 9 on an H100, and 0 on a CPU
    spare_bytes: float  # for activations


class Runtime:
    """Ranks, device, kernels and log: the only place that asks about CUDA."""

    def __init__(self, run: RunSettings, device: torch.device) -> None:
        self.device = device
        self.on_gpu = device.type != "cpu"
        self.distributed = dist.is_initialized()
        self.rank = dist.get_rank() if self.distributed else 0
        self.world = dist.get_world_size() if self.distributed else 1
        self.log_path: Path | None = None
        self.lap_started = time.perf_counter()
        self.compile_mode = run.compile
        info = self.describe(device)
        self.hardware = info.name
        self.memory = run.memory_gb * 1e9 or info.spare_bytes

        # Emulated bfloat16 is slower than float32. A CPU scores in float32, so that batching cannot move a score.
        has_bfloat16 = info.capability >= 8 if self.on_gpu else cpu_has_bfloat16()
        fastest = torch.bfloat16 if has_bfloat16 else torch.float32
        self.train_dtype: torch.dtype = fastest if run.dtype == "auto" else getattr(torch, run.dtype)
        self.score_dtype = torch.float32 if run.dtype == "auto" and not self.on_gpu else self.train_dtype

        flash = info.capability >= 8 and self.train_dtype == torch.bfloat16
        self.suits_flash3 = flash and info.capability == 9
        self.has_tma = flash and info.capability >= 9  # Hopper's tensor memory accelerator, which up_kernel needs
        libraries = {"flash3": self.suits_flash3 and importable("flash_attn_interface"), "flash": flash, "sdpa": True}
        self.attention_kernels = [name for name, can_run in libraries.items() if can_run]  # fastest first
        if run.attention_kernel not in ("auto", *self.attention_kernels):
            advice = f" {flash3_advice()}" if self.suits_flash3 and run.attention_kernel == "flash3" else ""
            usable = ", ".join(self.attention_kernels)
            raise UserError(f"ATTENTION_KERNEL={run.attention_kernel} cannot run here. Use one of: {usable}.{advice}")
        # The references, until choose_kernels has checked the fast ones.
        self.kernels = Kernels()
        self.kernel_names = {"attention": "sdpa", "mlp": "plain", "loss": "plain"}

    @staticmethod
    def connect() -> torch.device:
        """Pick this rank's device, and join the other ranks if torchrun started us."""
        device = torch.device("cpu")
        if cuda.is_available():
            ranks = launcher_number("LOCAL_WORLD_SIZE", 1)
            gpus = cuda.device_count()
            if ranks > gpus:
                raise UserError(f"{ranks} processes need {ranks} GPUs, and there are {gpus}. Lower --nproc_per_node.")
            device = torch.device(launcher_number("LOCAL_RANK", 0))  # a number names that GPU
            cuda.set_device(device)
            torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every shape, and TTT has hundreds
        keep_freed_memory()
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
        # Also for one rank, so that a trial on one GPU runs the collectives that eight will.
        if launcher_number("WORLD_SIZE", 1) > 1 or dist.is_torchelastic_launched():
            if not all(map(os.environ.get, ("RANK", "MASTER_ADDR", "MASTER_PORT"))):
                raise UserError("WORLD_SIZE is set, but no launcher started this process. Unset it, or use torchrun.")
            if dist.is_torchelastic_launched():
                end_with_parent()
            # Imported later, it would keep the process group alive, whose threads can then abort the exit.
            importlib.import_module("torch._dynamo")
            if device.type == "cpu":
                dist.init_process_group("gloo", timeout=patience(device))
            else:
                dist.init_process_group("nccl", timeout=patience(device), device_id=device)
        return device

    @staticmethod
    def describe(device: torch.device) -> DeviceInfo:
        if device.type == "cpu":
            return DeviceInfo(f"{platform.machine()} CPU, {torch.get_num_threads()} threads", 0, 2e9)
        properties = cuda.get_device_properties(device)
        return DeviceInfo(properties.name, properties.major, 0.8 * properties.total_memory)

    @staticmethod
    def multiprocessors(device: torch.device) -> int:
        return cuda.get_device_properties(device).multi_processor_count

    @property
    def flash(self) -> bool:
        return self.kernels.attention is not reference_attention

    def compiles(self, repays_on_cpu: bool) -> bool:
        if self.compile_mode == "off" or (self.compile_mode == "auto" and not (self.on_gpu or repays_on_cpu)):
            return False
        failure = first_failure(compiler_failure(self.device))
        if failure and self.compile_mode == "on":
            raise UserError(f"COMPILE=on, but torch.compile does not work here ({failure}). Set COMPILE=off.")
        if failure:
            self.log(f"compile:unavailable ({failure})")
        return not failure

    def log(self, line: str) -> None:
        if self.rank == 0:
            try:
                tqdm.write(line)
                sys.stdout.flush()
            except OSError:  # Ctrl-C also ends `tee`, and the run has yet to save its work
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        self.add_to_log(line)

    def add_to_log(self, text: str) -> None:
        if self.rank == 0 and self.log_path:
            with self.log_path.open("a", encoding="utf-8") as file:
                print(text, file=file)

    def lap(self) -> float:
        """The seconds since the last lap. Each is logged or was on a clock, so the log accounts for the whole run."""
        self.synchronize()
        started = self.lap_started
        self.lap_started = time.perf_counter()
        return self.lap_started - started

    def log_off_clock(self, work: str) -> None:
        self.log(f"off_clock:{work} time:{self.lap():.1f}s")

    def upload(self, array: np.ndarray) -> Tensor:
        """Copy to the device without making the host wait."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.on_gpu else tensor

    def share(self, ids: np.ndarray | None) -> Tensor:
        """Rank 0's uint16 array [rows, columns] on every rank's device, with the same bits in int16."""
        shape = gather(None if ids is None else ids.shape)[0] or ()
        tensor = self.upload(np.zeros(shape, np.int16) if ids is None else np.ascontiguousarray(ids).view(np.int16))
        if self.distributed and tensor.numel():
            dist.broadcast(tensor.view(-1).view(torch.uint8), 0)  # no backend takes int16
        return tensor

    def synchronize(self) -> None:
        if self.on_gpu:
            cuda.synchronize()

    def costs(self, graphs_before: int) -> str:
        """For the log, at the end of a clock."""
        peak_bytes = cuda.max_memory_allocated() if self.on_gpu else 0
        return f"compiled_on_clock:{graphs_compiled() - graphs_before} peak_gpu_memory:{peak_bytes >> 20}MiB"

    def release_memory(self) -> None:
        """Between stages, whose tensors have other sizes and could not reuse the GPU's cached blocks."""
        if self.on_gpu:
            gc.collect()
            cuda.empty_cache()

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

    def start_vote(self, loss_and_norm: Tensor, seconds: float, stop: bool) -> Callable[[], Vote]:
        """Pool the ranks' losses, clocks and wishes to stop. The result waits for this alone, so a GPU stays busy."""
        ballots = torch.zeros(self.world + 3, device=self.device)
        ballots[self.rank].fill_(seconds)
        ballots[-3].fill_(stop)
        ballots[-2:].copy_(loss_and_norm)
        host = self.sum_(ballots).to("cpu", non_blocking=True)
        copied = cuda.current_stream().record_event() if self.on_gpu else None

        def result() -> Vote:
            if copied is not None:
                copied.synchronize()
            *clocks, stops, loss, grad_norm = host.tolist()
            return Vote(loss, grad_norm, max(clocks), stops > 0)

        return result


# ---- Ranks -----------------------------------------------------------------------------------------------------------


def patience(device: torch.device) -> datetime.timedelta:
    """How long a rank waits for the others. Rank 0 exports alone."""
    return datetime.timedelta(hours=24 if device.type == "cpu" else 1)


def gather(value: Value) -> list[Value]:
    """Every rank's value, on every rank."""
    values = [value]
    if dist.is_initialized():
        values *= dist.get_world_size()
        dist.all_gather_object(values, value)
    return values


def first_failure(message: str) -> str:
    """Of all ranks' messages, the first that is not empty."""
    return next(filter(None, gather(message)), "")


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
            yield job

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
    def paused(self, work: str) -> Iterator[None]:
        self.stop()
        self.runtime.lap()
        yield
        self.runtime.log_off_clock(work)
        self.start()


# ---- The host --------------------------------------------------------------------------------------------------------


def system_number(path: Path, pattern: str) -> float:
    """From one of Linux's files. Infinite if there is no such file, or it sets no limit."""
    with contextlib.suppress(OSError):
        if found := re.search(pattern, path.read_text(), re.MULTILINE):
            return int(found[1])
    return math.inf


def own_cgroups(controller: str) -> list[Path]:
    """This process's cgroup and all above it, in versions 1 and 2. A limit in any of them holds."""
    memberships = [("", ""), (controller, "")]  # in a container, the roots are its own
    with contextlib.suppress(OSError):
        memberships += re.findall(r"^\d+:(.*?):/(.*)", (OWN_PROCESS / "cgroup").read_text(), re.MULTILINE)
    relevant = [(root, Path(path)) for root, path in memberships if not root or controller in root.split(",")]
    return [CGROUPS / root / level for root, path in relevant for level in (path, *path.parents)]


def usable_cores() -> int:
    """Those that this job may run on, or fewer if it has a quota of CPU time."""
    cores: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in own_cgroups("cpu"):
        quota = min(system_number(group / name, r"^(\d+)") for name in ("cpu.max", "cpu.cfs_quota_us"))
        period = min(system_number(group / name, r"(\d+)$") for name in ("cpu.max", "cpu.cfs_period_us"))
        if math.isfinite(quota + period):
            cores = min(cores, quota / period)
    return math.ceil(cores)


def keep_freed_memory() -> None:
    """Otherwise glibc gives every large tensor fresh pages, whose faults cost more than the work done on it."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
        mallopt(-4, 0)  # M_MMAP_MAX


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
    with ThreadPoolExecutor(min(most, usable_cores())) as pool:
        yield from pool.map(work, items)


def sha256(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


# ---- Fitting the work to the machine ---------------------------------------------------------------------------------

MOST_CPU_BATCH_TOKENS = 1 << 17  # against a clock. At full size, finding out by warming up would take an hour


def synthetic_tokens(count: int, vocab_size: int, document_length: int) -> np.ndarray:
    tokens = np.random.default_rng(0).integers(min(BOS + 1, vocab_size - 1), vocab_size, count, np.uint16)
    tokens[::document_length] = BOS
    return tokens


def activation_bytes(config: ModelSettings, dtype: torch.dtype, compiled: bool) -> float:
    """An upper estimate of the memory that one token takes in a forward and backward pass."""
    a_visit = (14 * config.model_dim + 3 * config.mlp_dim) * dtype.itemsize
    head = 12 * config.vocab_size
    return (len(config.visits(looped=True)) * a_visit + head) * (1 if compiled else 1.75)


def plan_rows(settings: Settings, runtime: Runtime, compiled: bool) -> RowShape:
    """One row for a micro-batch if that fits in memory, or else as few equal rows as do."""
    seq_lens = [tokens for tokens, _ in settings.train.seq_len_stages]
    longest = max(seq_lens)
    tokens = settings.train.micro_batch_tokens
    fitting = runtime.memory / activation_bytes(settings.model, runtime.train_dtype, compiled)
    if tokens > fitting:
        rows = math.ceil(tokens / max(fitting - longest, longest))
        tokens = min(tokens, math.ceil(tokens / rows) + longest)  # a row may end up to one segment early
    # An empty segment still costs a flash kernel time, and one too many opens another row. At full size this is 224,
    # where a row of FineWeb has 170 +- 9 at the shortest cut.
    segments = tokens // min(seq_lens) + tokens // 1024 + 32 if runtime.flash else tokens + 1
    return RowShape(tokens, longest, segments, padded=compiled)


def plan_calibration_rows(settings: Settings, runtime: Runtime, rows: RowShape, with_gradients: bool) -> RowShape:
    """Calibration is not compiled. Its backward pass must fit beside the memory that training has set aside."""
    tokens = rows.tokens
    if with_gradients:
        fitting = int(runtime.memory / 4 / activation_bytes(settings.model, runtime.train_dtype, compiled=False))
        tokens = max(fitting, rows.max_seqlen)
    return dataclasses.replace(rows, tokens=tokens, padded=False)


class Budget(NamedTuple):
    """Readings of the training clock, in seconds."""

    steps: float  # by which the steps must have ended
    last_batch: float  # after which no calibration batch may start


def warm_up_trainer(trainer: Trainer) -> tuple[float, float]:
    """Compile on synthetic tokens, leaving no state. Return the seconds of a step and of a calibration batch."""
    config = trainer.settings.model
    train = trainer.settings.train
    if not (trainer.compiled or train.max_wallclock_seconds):
        return 0.0, 0.0
    shards = [synthetic_tokens(1 << 16, config.vocab_size, document_length=train.train_seq_len)]
    batches = trainer.batches(shards, 0, trainer.rows)
    steps = max(2, train.warmup_steps // 2) if trainer.compiled else 1
    for looped in [False] * steps + [True] * steps:
        clock = Clock(trainer.runtime).start()
        trainer.accumulate(next(batches), config.visits(looped))
        trainer.optimizer.step(lr_scale=0.0, momentum=0.0)
        step_seconds = clock.stop()
    trainer.start_optimizer()  # the weights have not moved
    for _ in range(2):  # the first round pays for allocations
        clock = Clock(trainer.runtime).start()
        trainer.calibrate(shards, 0, config.visits(looped=True), out_of_time=lambda: True)
    return step_seconds, clock.stop()


def plan_budget(trainer: Trainer) -> Budget:
    """Warm up, and leave calibration the time that it was measured to need."""
    runtime = trainer.runtime
    train = trainer.settings.train
    min_steps = trainer.settings.run.min_steps
    runtime.log(f"model_params:{sum(parameter.numel() for parameter in trainer.model.parameters())}")
    runtime.log(f"train_dtype:{runtime.train_dtype} compiled:{trainer.compiled} row_tokens:{trainer.rows.tokens}")
    if runtime.world > train.micro_batches:
        runtime.log(f"idle_ranks:{runtime.world - train.micro_batches} (raise MICRO_BATCHES to give them batches)")
    step_seconds, batch_seconds = warm_up_trainer(trainer)

    budget = train.max_wallclock_seconds or math.inf
    last_batch = 2 * batch_seconds + step_seconds + 0.05  # with the pooling, on a noisy machine
    all_batches = min(1.2 * train.gptq_calibration_batches * batch_seconds, budget / 4)  # of a short budget
    calibration = max(train.gptq_reserve_seconds, all_batches + last_batch)
    least = calibration + (min_steps + 1) * step_seconds
    if least >= budget:
        if not min_steps:
            raise DoesNotFit(
                f"MAX_WALLCLOCK_SECONDS={budget:g} is too short for one step and calibration on this machine. "
                "Raise it, or train a smaller model: PRESET=demo suits a CPU."
            )
        budget = least
        runtime.log(f"note: This machine is slow, so training gets {budget:.0f} s, for MIN_STEPS.")
    runtime.log(f"warmup_time:{runtime.lap():.1f}s gptq_reserve:{calibration:.2f}s")
    return Budget(steps=budget - calibration, last_batch=budget - last_batch)


# ---- The evaluation's schedule ---------------------------------------------------------------------------------------
# Who scores what and when. That changes a score only through floating-point error.

STRETCH_SHARE = 0.15  # of the documents that remain
PASSED_BACK_BATCHES = 8
# Token passes in a batch. In one, the contest's 32 longest documents would hold up the replay for half the evaluation.
MOST_BATCH_PASSES = 1 << 25
SEGMENT_BYTES = 1 << 18  # what a visit's attention takes for each segment besides its tokens, on a CPU


class Stretch(NamedTuple):
    """Consecutive documents, which the scorers can replay once these jobs and all earlier ones are done."""

    documents: range
    jobs: range


class Schedule(NamedTuple):
    """The model's work in the order in which ranks take it. It does not depend on the number of ranks."""

    batches: list[np.ndarray]  # by plan: its documents, longest first
    stretches: list[Stretch]
    phases: list[Stretch]  # all ranks meet between two


def longest_first(documents: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return documents[np.argsort(-lengths[documents], kind="stable")]


def token_passes(evaluator: Evaluator, lengths: np.ndarray) -> np.ndarray:
    """How many tokens the model runs to score each document of these lengths."""
    longest = lengths.max()
    chunks = itertools.takewhile(lambda chunk: chunk.begin < longest, evaluator.chunks())
    first, begin, end = np.array(list(chunks)).T
    passes_until = (end - np.maximum(first, begin - evaluator.recompute)).cumsum()  # by chunk
    last = np.searchsorted(begin, lengths) - 1
    return passes_until[last] - (end[last] - lengths)


def document_bytes(evaluator: Evaluator, length: int) -> float:
    """An upper estimate of the memory that a document takes in a batch."""
    window = min(evaluator.window, length)
    run = min(window, evaluator.recompute + evaluator.chunk_size(length))
    tokens = run + (window - run) / 4  # cached tokens are light
    a_token = activation_bytes(evaluator.model.config, evaluator.model.dtype, evaluator.compiler.enabled)
    adapters = 24 * evaluator.adapters.numel if evaluator.adapters else 0  # weights, moment, gradient, temporaries
    return tokens * a_token + adapters


def plan_phase_rows(evaluator: Evaluator) -> RowShape:
    """The rows of a phase's SGD, which is not compiled. They are the same for any number of ranks."""
    model = evaluator.model
    a_token = activation_bytes(model.config, model.dtype, compiled=False)
    tokens = min(max(evaluator.window, PHASE_STEP_TOKENS // 8), int(evaluator.memory / a_token))
    segments = max(1, int(evaluator.memory / (SEGMENT_BYTES * len(evaluator.visits))))
    return RowShape(tokens, evaluator.window, segments, padded=False)


def plan_batches(evaluator: Evaluator, lengths: np.ndarray, documents: np.ndarray) -> list[np.ndarray]:
    """Documents of similar length together, longest first, as many as fit in memory."""
    remaining = longest_first(documents, lengths)
    batches = []
    while len(remaining):
        fitting = int(evaluator.memory / document_bytes(evaluator, lengths[remaining[0]]))
        candidates = remaining[: max(1, min(fitting, evaluator.score.ttt_batch_size))]
        passes = token_passes(evaluator, lengths[candidates]).cumsum()
        count = max(1, int(np.searchsorted(passes, MOST_BATCH_PASSES, "right")))
        batches.append(remaining[:count])
        remaining = remaining[count:]
    return batches


def plan_stretches(score: ScoreSettings, lengths: np.ndarray, begin: int, end: int) -> list[tuple[range, np.ndarray]]:
    """Documents `begin` to `end` in stretches, each with the documents that the model scores in its turn.

    Stretches shrink, so that each one's replay hides behind the later ones and little is left at the end. Each
    passes its longest documents back to the one before it, where they have the time that their many steps take.
    """
    batch_size = score.ttt_batch_size
    bounds = [begin]
    overlaps = end == len(lengths) and score.scorer_kinds  # an earlier phase hides behind the next one whole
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


def plan_schedule(evaluator: Evaluator, lengths: np.ndarray) -> Schedule:
    schedule = Schedule([], [], [])
    for begin, end in itertools.pairwise([0, *phase_ends(evaluator.score, len(lengths)), len(lengths)]):
        phase_start = len(schedule.batches)
        for documents, scored in plan_stretches(evaluator.score, lengths, begin, end):
            first_job = len(schedule.batches)
            schedule.batches.extend(plan_batches(evaluator, lengths, scored))
            schedule.stretches.append(Stretch(documents, range(first_job, len(schedule.batches))))
        schedule.phases.append(Stretch(range(begin, end), range(phase_start, len(schedule.batches))))
    return schedule


# ======================================================================================================================
# 12. Checks of the data
# ======================================================================================================================

SHARD_MAGIC = (20240520, 1)
SHARD_HEADER_BYTES = 1024
MANIFEST_FORMAT = 1
BYTE_CHECK_TARGETS = 1 << 18  # `golf audit` decodes them all


def read_shard(path: Path) -> np.ndarray:
    """The shard's uint16 values, memory-mapped."""
    header = np.fromfile(path, "<i4", count=3).tolist()
    if len(header) < 3 or tuple(header[:2]) != SHARD_MAGIC:
        raise UserError(f"{path} is not a token shard. Prepare or download the data again.")
    if path.stat().st_size != SHARD_HEADER_BYTES + 2 * header[2]:
        raise UserError(f"{path} does not hold the {header[2]} tokens it declares. Prepare or download the data again.")
    # NumPy's own map would keep the file open, and a data set may have more shards than a process may have files.
    mapped = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)
    return mapped.numpy()[SHARD_HEADER_BYTES:].view("<u2")


class FusedText:
    """The shards as one fused text. A slice is fused as it is read; an index by block says where to read it."""

    BLOCK = 1 << 16  # tokens

    def __init__(self, shards: Sequence[np.ndarray], fusion: MarkerFusion) -> None:
        self.shards = shards
        self.fusion = fusion
        total = sum(map(len, shards))
        starts = range(self.BLOCK, total, self.BLOCK)
        past_any_pair = [start + len(fusion.pairs(read_wrapping(shards, start - 1, 2))) for start in starts]
        self.bounds = sorted({0, *past_any_pair, total})
        pairs = [len(fusion.pairs(self.blocks(index, index + 1))) for index in range(len(self.bounds) - 1)]
        self.fused_bounds = self.bounds - np.cumsum([0, *pairs])

    def blocks(self, first: int, stop: int) -> np.ndarray:
        return read_wrapping(self.shards, self.bounds[first], self.bounds[stop] - self.bounds[first])

    def __len__(self) -> int:
        return int(self.fused_bounds[-1])

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(len(self))
        first = int(np.searchsorted(self.fused_bounds, start, "right")) - 1
        tokens = self.fusion.fuse(self.blocks(first, int(np.searchsorted(self.fused_bounds, stop))))
        return tokens[start - self.fused_bounds[first] :][: stop - start]


def fusable_ids(tokenizer: sentencepiece.SentencePieceProcessor) -> str:
    """FUSED_IDS: empty unless the tokenizer spends a lone space before a case marker."""
    if tokenizer.id_to_piece(0) == "<pad:marker-first>":  # one of ours, which puts the marker before the space
        return ""
    space = tokenizer.piece_to_id("▁")
    free = [token for token in (tokenizer.pad_id(), tokenizer.eos_id(), tokenizer.unk_id()) if token not in (-1, BOS)]
    ids = []
    for marker, fused in zip("\ue001\ue002\ue003", free, strict=False):  # title, all capitals, one capital
        pair = [space, tokenizer.piece_to_id(marker)]
        if tokenizer.unk_id() not in pair and tokenizer.encode(f"a {marker}")[-2:] == pair:
            ids += [pair[1], fused]
    return ",".join(map(str, [space, *ids])) if ids else ""


def check_ids_are_free(used: Collection[int], fusion: MarkerFusion, folder: Path) -> None:
    if taken := [token for token in fusion.fused if token in used]:
        raise UserError(
            f"{folder} holds token {taken[0]} (pad, EOS or unknown), whose id is needed for a space fused with its "
            "case marker. Train with FUSE_MARKERS=0."
        )


@dataclass(frozen=True)
class Dataset:
    folder: Path
    manifest: dict[str, Any]  # empty for shards of other origin
    tokenizer: sentencepiece.SentencePieceProcessor | None
    tokenizer_sha256: str | None
    hosted_val_tokens: int = 0  # what the contest's own manifest gives, for shards in its layout
    tokenizer_path: str = ""
    tokenizer_model: bytes = b""  # the file as it was read

    @property
    def is_caseops(self) -> bool:
        if self.tokenizer is None:
            return any(self.folder.glob("fineweb_val_bytes_*.bin"))
        return any("\ue001" in self.tokenizer.id_to_piece(i) for i in range(self.tokenizer.vocab_size()))

    def shards(self, kind: str) -> list[np.ndarray]:
        """The "train", "val" or "val_bytes" shards in order, checked against the manifest."""
        pattern = re.compile(rf"fineweb_{kind}_\d+\.bin")
        names = sorted(path.name for path in self.folder.iterdir() if pattern.fullmatch(path.name))
        listed = {name: entry for name, entry in self.manifest.get("files", {}).items() if pattern.fullmatch(name)}
        expected = list(listed) if self.manifest else [f"fineweb_{kind}_{n:06d}.bin" for n in range(len(names))]
        advice = "Prepare or download the data again."
        if self.manifest or kind != "train":  # any choice of hosted training shards is fair
            if missing := set(expected) - set(names):
                raise UserError(f"{self.folder / min(missing)} is missing. {advice}")
            if unlisted := set(names) - set(expected):
                raise UserError(f"{self.folder / min(unlisted)} is not in the manifest. {advice}")
        shards = {name: read_shard(self.folder / name) for name in names}
        for name, entry in listed.items():
            # Training shards are hashed as they are searched, which the ranks share.
            intact = kind == "train" or sha256((self.folder / name).read_bytes()) == entry["sha256"]
            if len(shards[name]) != entry["tokens"] or not intact:
                raise UserError(f"{self.folder / name} differs from the manifest. {advice}")
        return list(shards.values())

    def training_text(self, fusion: MarkerFusion) -> Shards:
        shards = self.shards("train")
        return [FusedText(shards, fusion)] if fusion.markers else shards

    def spellings(self) -> list[bytes]:
        return token_spellings(self.tokenizer) if self.tokenizer else []


def token_spellings(tokenizer: sentencepiece.SentencePieceProcessor) -> list[bytes]:
    """Each token's bytes, for whatever looks inside tokens. They play no part in BPB's byte count."""

    def spell(token: int) -> bytes:
        piece = tokenizer.id_to_piece(token)
        if tokenizer.is_control(token) or tokenizer.is_unknown(token):
            return b""
        return bytes.fromhex(piece[3:5]) if tokenizer.is_byte(token) else piece.replace("▁", " ").encode()

    return [spell(token) for token in range(tokenizer.vocab_size())]


def is_lossless(tokenizer: sentencepiece.SentencePieceProcessor) -> bool:
    """The contest's tokenizers are not: they normalise Unicode, and collapse spaces and line breaks."""
    probe = " a  \t\r\n\x01\u2122e\u0301 "
    return tokenizer.decode(tokenizer.encode(probe)) == probe


def find_shard_folder(data_path: Path) -> Path:
    """The folder itself, or the one data set under its datasets/, where downloads lie up to four folders deep."""
    if any(data_path.glob("fineweb_*.bin")):
        return data_path
    patterns = [f"datasets/{'[!.]*/' * depth}fineweb_*.bin" for depth in range(5)]  # hidden ones are being written
    shards = itertools.chain.from_iterable(map(data_path.glob, reversed(patterns)))
    found = sorted({shard.parent.resolve(): shard.parent for shard in shards}.values())  # a link is no second set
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
            return {}  # the contest's own, which read_contest_manifest reads
        if manifest["format"] > MANIFEST_FORMAT:
            raise UserError(f"{path} was written by a newer release. Update train_gpt.py.")
        files = {name: {key: entry[key] for key in ("tokens", "sha256")} for name, entry in manifest["files"].items()}
        tokenizer = {key: str(manifest["tokenizer"][key]) for key in ("file", "sha256")}
        # Whether --download fetched it, or it is the contest's text in other tokens.
        hosted = "contest_validation" in manifest or manifest.get("reencoded_from", {}).get("contest_validation")
        return {"files": files, "tokenizer": tokenizer, "val": dict(manifest.get("val", {})), "hosted": hosted}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Prepare or download the data again.") from None


def read_contest_manifest(folder: Path) -> tuple[Path | None, int]:
    """The tokenizer and the number of validation tokens, if the contest's own manifest lists this folder."""
    folder = Path(os.path.abspath(folder))
    root = folder.parent.parent if folder.parent.name == "datasets" else folder
    for path in filter(Path.exists, (folder / "manifest.json", root / "manifest.json")):
        with refusing(f"{path} is damaged", "Download it again"):
            manifest = json.loads(path.read_bytes())
            models = {entry["name"]: entry.get("model_path") for entry in manifest.get("tokenizers", [])}
            for entry in manifest.get("datasets", []):
                if entry["name"] == folder.name:
                    model = models.get(entry.get("tokenizer_name"))
                    return root / model if model else None, int(entry["stats"]["tokens_val"])
    return None, 0


def open_dataset(run: RunSettings) -> Dataset:
    folder = find_shard_folder(Path(run.data_path))
    manifest = read_manifest(folder / "manifest.json")
    listed = manifest.get("tokenizer", {})
    named, hosted_val_tokens = (folder / listed["file"], 0) if manifest else read_contest_manifest(folder)
    if run.tokenizer_path:
        path = Path(run.tokenizer_path)
    elif named and named.exists():
        path = named
    else:
        return Dataset(folder, manifest, None, listed.get("sha256"), hosted_val_tokens)
    model = path.read_bytes()
    if listed and sha256(model) != listed["sha256"]:
        raise UserError(f"{path} is not the tokenizer that made {folder}. Use that one, or prepare the data again.")
    tokenizer = sentencepiece.SentencePieceProcessor()
    try:
        tokenizer.load_from_serialized_proto(model)
    except (RuntimeError, ValueError):
        raise UserError(f"{path} is not a SentencePiece model. Set TOKENIZER_PATH to the .model file.") from None
    return Dataset(folder, manifest, tokenizer, sha256(model), hosted_val_tokens, str(path), model)


def check_vocabulary(largest_id: int, vocab_size: int, folder: Path) -> None:
    if largest_id >= vocab_size:
        raise UserError(
            f"{folder} holds token {largest_id}, but the vocabulary has {vocab_size}. Use its own tokenizer."
        )


def load_validation(dataset: Dataset, vocab_size: int) -> Split:
    shards = dataset.shards("val")
    sidecars = dataset.shards("val_bytes")
    if sum(map(len, shards)) < 2:
        raise UserError(f"{dataset.folder} holds no validation tokens. Prepare or download the data again.")
    tokens = np.concatenate(shards)
    if tokens[0] != BOS:
        raise UserError(f"The validation shards in {dataset.folder} do not start with BOS ({BOS}). Prepare them again.")
    check_vocabulary(int(tokens.max()), vocab_size, dataset.folder)
    whole = dataset.hosted_val_tokens in (0, len(tokens))
    if sidecars:
        if list(map(len, sidecars)) != list(map(len, shards)):
            raise UserError(f"The sidecars in {dataset.folder} do not match its validation shards. Prepare them again.")
        return Split(tokens, np.concatenate(sidecars)[1:], whole)
    if dataset.tokenizer is None:
        raise UserError(f"{dataset.folder} has no sidecars, so counting bytes needs the tokenizer. Set TOKENIZER_PATH.")
    if dataset.is_caseops:
        raise UserError("This is a CaseOps tokenizer, whose shards need their sidecars, fineweb_val_bytes_*.bin.")
    target_bytes = piece_bytes(dataset.tokenizer, tokens)
    if not dataset.manifest and tokens.max() < vocab_size // 2:  # BPE gives single letters the highest ids
        raise UserError(f"{dataset.folder} was made with a smaller tokenizer than this one. Correct TOKENIZER_PATH.")
    return Split(tokens, target_bytes, whole)


def check_piece_bytes(dataset: Dataset, split: Split) -> None:
    """The contest's count flatters a tokenizer that spells a space as the three bytes of U+2581, as #755's did."""
    if dataset.tokenizer is None or any(dataset.folder.glob("fineweb_val_bytes_*.bin")):
        return
    head = split.head(0, BYTE_CHECK_TARGETS)
    texts = dataset.tokenizer.decode([document.tolist() for document in np.split(head.tokens, head.starts[1:])])
    decoded = sum(len(text.replace("▁", " ").encode()) for text in texts)
    counted = int(head.target_bytes.sum(dtype=np.int64))
    if counted > decoded:
        raise UserError(
            f"This tokenizer's pieces count {counted} bytes for {decoded} bytes of text in {dataset.folder}, so BPB "
            "would be too low. Use a tokenizer with a piece for the space, U+2581."
        )


def checked_validation(dataset: Dataset, settings: Settings, caseops_enabled: str) -> Split:
    """The whole split, if a score on it would mean what it says. Other entries choose data with CASEOPS_ENABLED."""
    if caseops_enabled and TRUTH.get(caseops_enabled.strip().lower()) != dataset.is_caseops:
        kind = "CaseOps" if dataset.is_caseops else "plain"
        raise UserError(
            f"CASEOPS_ENABLED={caseops_enabled}, but {dataset.folder} holds {kind} tokens. "
            "Unset it, or change DATA_PATH."
        )
    whole = load_validation(dataset, settings.model.vocab_size)
    check_ids_are_free(whole.tokens, settings.model.fusion, dataset.folder)
    check_piece_bytes(dataset, whole)
    shortest = scored_part(whole, settings).head(0, settings.score.ppm_enabled * settings.score.ppm_subset_tokens)
    if not shortest.target_bytes.any():
        raise UserError("The targets to be scored hold no text. Raise VAL_DOCS, VAL_TOKENS or PPM_SUBSET_TOKENS.")
    return whole


# ---- Validation text in the training shards --------------------------------------------------------------------------
# Texts are compared by their letters: their bytes in lower case, without spaces, punctuation and case markers. So line
# breaks and the way that a word is cut into tokens do not matter. A shingle (Broder, 1997) is SHINGLE_LETTERS letters
# that begin and end where tokens do. A training document copies a validation document if the two have the same
# letters, or share half the shingles of either, or a passage's worth. Boilerplate shingles are not counted.

SHINGLE_LETTERS = 48  # about ten words
PASSAGE_LETTERS = 512
BOILERPLATE_DOCUMENTS = 3  # a shingle in so many validation documents is boilerplate
NOT_LETTERS = re.compile(rb"[\s!-/:-@\[-`{-~]|\xee\x80[\x81-\x84]")
UNSAMPLED_TOKENS = 1 << 23  # of a larger split, only the shingles with low keys are kept
SCAN_BLOCK_TOKENS = 1 << 22
# Crawls hold natural duplicates. More than this is a wrong split.
MOST_LEAKED_DOCUMENTS = 0.05
MOST_LEAKED_TEXT = 0.10

# A run of letters has the hash: sum of letter * HASH_MULTIPLIER^(letters after it), modulo 2^64. A token's
# power is HASH_MULTIPLIER^letters.
SPELT_TOKEN = np.dtype([("hash", "u8"), ("power", "u8"), ("letters", "u8")])
SHINGLE_POWER = np.uint64(pow(int(HASH_MULTIPLIER), SHINGLE_LETTERS, 2**64))


@jit()
def hash_shingles(tokens: np.ndarray, starts: np.ndarray, spelt: np.ndarray, largest_key: np.uint64) -> tuple:
    """The shingles' keys and last positions. Each document also gets a key for all its letters, at its BOS.

    `starts` are the positions of BOS. A key is the difference of the running hashes at the shingle's two ends.
    Indices are unsigned, since numba checks a signed one for being negative.
    """
    keys = np.empty(len(tokens) + 2, np.uint64)
    positions = np.empty(len(keys), np.int32)
    # What stood at recent ends of tokens, by their count of letters modulo 256.
    earlier_hashes = np.zeros(256, np.uint64)
    earlier_letters = np.zeros(256, np.uint64)
    count = letters = np.uint64(0)
    for document in range(len(starts) + 1):  # the first is what comes before any BOS
        start = starts[document - 1] if document else 0
        end = starts[document] if document < len(starts) else len(tokens)
        running = np.uint64(0)
        letters += np.uint64(256)  # out of reach of the last document's ends
        for position in range(start, end):
            token = spelt[tokens[np.uint64(position)]]
            running = running * token["power"] + token["hash"]
            letters += token["letters"]
            earlier_hashes[np.uint8(letters)] = running
            earlier_letters[np.uint8(letters)] = letters
            # Written at every token and kept by moving on, since a branch here would often be mispredicted.
            back = letters - np.uint64(SHINGLE_LETTERS)
            key = running - earlier_hashes[np.uint8(back)] * SHINGLE_POWER
            keys[count] = key
            positions[count] = position
            count += np.uint64((earlier_letters[np.uint8(back)] == back) & (key <= largest_key))
        keys[count] = extend_key(running, 0)
        positions[count] = start
        count += np.uint64(document > 0 and running != 0)
    return keys[:count], positions[:count]


@jit()
def cover_shingles(tokens: np.ndarray, spelt: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """For each token, whether it is in one of the shingles or documents that hash_shingles put at these positions."""
    covered = np.zeros(len(tokens), np.bool_)
    for position in positions:
        if tokens[position] == BOS:
            while position + 1 < len(tokens) and tokens[position + 1] != BOS:
                position += 1
                covered[position] = True
        else:
            letters = np.int64(0)
            while letters < SHINGLE_LETTERS:
                covered[position] = True
                letters += np.int64(spelt[tokens[position]]["letters"])
                position -= 1
    return covered


class ValidationIndex:
    """The shingles of a validation split, by key."""

    def __init__(self, tokens: np.ndarray, spellings: Sequence[bytes]) -> None:
        self.tokens = tokens
        self.spelt = np.zeros(1 << 16, SPELT_TOKEN)
        for token, spelling in enumerate(spellings):
            letters = NOT_LETTERS.sub(b"", spelling).lower()
            hashed = functools.reduce(lambda total, letter: total * int(HASH_MULTIPLIER) + letter + 1, letters, 0)
            self.spelt[token] = (hashed % 2**64, int(HASH_MULTIPLIER) ** len(letters) % 2**64, len(letters))
        self.largest_key = np.uint64((2**64 - 1) // math.ceil(len(tokens) / UNSAMPLED_TOKENS))
        starts = np.flatnonzero(tokens == BOS).astype(np.int32)
        keys, self.positions = hash_shingles(tokens, starts, self.spelt, self.largest_key)
        documents = np.searchsorted(starts, self.positions, "right") - 1
        self.shingles_by_document = np.bincount(documents, minlength=len(starts))
        letters_a_token = self.spelt["letters"][tokens[:: 1 + len(tokens) // 2**20]].mean()
        shingles_a_letter = len(keys) / max(1, letters_a_token * len(tokens))
        self.passage_shingles = (PASSAGE_LETTERS - SHINGLE_LETTERS) * shingles_a_letter

        # An entry for each different key. Its owner is the first document that holds it.
        self.keys, first_rows, self.entries = np.unique(keys, return_index=True, return_inverse=True)
        self.owners = documents[first_rows]
        self.is_document = tokens[self.positions[first_rows]] == BOS
        holdings = np.sort(self.entries * len(starts) + documents)
        holders = np.bincount(holdings[np.diff(holdings, prepend=-1) > 0] // len(starts))
        self.is_sought = (holders < BOILERPLATE_DOCUMENTS) | self.is_document
        # By some of a key's bits: whether it may be sought. It spares 31 of 32 other keys the binary search.
        self.filter = np.zeros(32 << len(self.keys).bit_length(), bool)
        self.filter[self.filter_slots(self.keys[self.is_sought])] = True

    def filter_slots(self, keys: np.ndarray) -> np.ndarray:
        return (keys.view(np.int64) >> 24) & (len(self.filter) - 1)  # the low bits are poorly mixed

    def copies_in(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each shingle that some document of `tokens` copies: that document's number, from 1, and its entry."""
        starts = np.flatnonzero(tokens == BOS).astype(np.int32)
        keys, positions = hash_shingles(tokens, starts, self.spelt, self.largest_key)
        rows = np.flatnonzero(self.filter.take(self.filter_slots(keys)))
        rows = rows[keys[rows].argsort()]  # in order, the searches find their way in the CPU's cache
        entries = np.searchsorted(self.keys, keys[rows]).clip(max=len(self.keys) - 1)
        found = (self.keys[entries] == keys[rows]) & self.is_sought[entries]
        entries = entries[found]

        sources = np.searchsorted(starts, positions[rows[found]], "right")  # 0 before the first BOS
        source_shingles = np.diff(np.searchsorted(positions, starts), prepend=0, append=len(keys))
        owners = self.owners[entries]
        pairs = sources * len(self.shingles_by_document) + owners
        _, pair_numbers, shared = np.unique(pairs, return_inverse=True, return_counts=True)
        half_of_either = np.minimum(source_shingles[sources], self.shingles_by_document[owners]) / 2
        is_copy = shared[pair_numbers] >= np.minimum(half_of_either, self.passage_shingles)
        is_copy |= self.is_document[entries]
        return sources[is_copy], entries[is_copy]

    def covered_tokens(self, entries: np.ndarray) -> np.ndarray:
        return cover_shingles(self.tokens, self.spelt, self.positions[np.isin(self.entries, entries, kind="table")])


class TrainingData(NamedTuple):
    """Which training tokens these are, and how much of one validation split they hold."""

    train_sha256: str
    leaked_documents: int  # of which half the bytes or more are copied
    leaked_share: float  # of the validation bytes

    def is_wrong_split(self, documents: int) -> bool:
        return self.leaked_documents > MOST_LEAKED_DOCUMENTS * documents or self.leaked_share > MOST_LEAKED_TEXT


def search_shards(
    dataset: Dataset, split: Split, watched: Sequence[int] = (), rank: int = 0, world: int = 1
) -> tuple[TrainingData, set[int]]:
    """Search the training shards for the split. Also give each block's largest token, and the watched ones that occur.

    The ranks share the blocks. A document that lies in two blocks counts as two.
    """
    with agreed():
        shards = dataset.shards("train")
    total = sum(map(len, shards))
    index = ValidationIndex(split.tokens, dataset.spellings())
    noted: set[int] = set()

    def scan(start: int) -> tuple[int, str, np.ndarray]:
        tokens = read_wrapping(shards, start, min(SCAN_BLOCK_TOKENS, total - start))
        noted.update([int(tokens.max()), *(token for token in watched if token in tokens)])
        return start, sha256(tokens), index.copies_in(tokens)[1].astype(np.int32)

    own = list(in_threads(scan, range(0, total, SCAN_BLOCK_TOKENS)[rank::world], max(1, 8 // world)))
    scans = sorted(itertools.chain(*gather(own)))
    entries = np.concatenate([np.zeros(0, np.int32), *(copied for _, _, copied in scans)])
    leaked_bytes = split.target_bytes * index.covered_tokens(entries)[1:]
    leaked = np.add.reduceat(leaked_bytes, split.starts, dtype=np.uint32)
    sizes = np.add.reduceat(split.target_bytes, split.starts, dtype=np.uint32)
    found = TrainingData(
        train_sha256=sha256("".join(digest for _, digest, _ in scans).encode()),  # the same for any cut into shards
        leaked_documents=int((leaked >= sizes.clip(1) / 2).sum()),
        leaked_share=float(leaked.sum() / sizes.sum()),
    )
    return found, noted.union(*gather(noted))


def check_training_shards(dataset: Dataset, split: Split, config: ModelSettings, runtime: Runtime) -> TrainingData:
    """Refuse shards that do not fit the model, or that hold the validation split."""
    found, tokens = search_shards(dataset, split, (BOS, *config.fusion.fused), runtime.rank, runtime.world)
    if BOS not in tokens:
        raise UserError(f"{dataset.folder} holds no training documents that start with BOS ({BOS}). Prepare it again.")
    check_vocabulary(max(tokens), config.vocab_size, dataset.folder)
    check_ids_are_free(tokens, config.fusion, dataset.folder)
    # The contest's own split is what it is, natural copies and all. Its share is in the log and the result.
    if found.is_wrong_split(len(split.starts)) and not dataset.manifest.get("hosted"):
        raise UserError(
            f"{found.leaked_documents} of {len(split.starts)} validation documents are also in the training shards of "
            f"{dataset.folder}, and {found.leaked_share:.1%} of the validation text, so any score would be a phantom. "
            "Prepare the data again with prepare_caseops_data.py."
        )
    return found


# ======================================================================================================================
# 13. Checks of stored files
# ======================================================================================================================

CHECKPOINT_FORMAT = 3
WEIGHTED_IN_FORMAT = {1: (), 2: ("value:input",)}  # the only weighted moments that older checkpoints have
# So that no file can ask for absurd memory.
MOST_WEIGHTS = 2**28
MOST_VISITS = 4096
LEAST_BITS = 2  # a weight; below this no model is worth its training


def require(holds: object, part: str) -> None:
    if not holds:
        raise ValueError(f"bad {part}")


@contextlib.contextmanager
def refusing(trouble: str, advice: str) -> Iterator[None]:
    """Around a parser. The libraries under it raise errors of every kind on bad input."""
    try:
        yield
    except ForeignFile:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0].partition(". ")[0][:120]
        raise UserError(f"{trouble} ({cause or type(error).__name__}). {advice}.") from None


def read_metadata(stored: Mapping[str, Any], file: str) -> ModelMetadata:
    """Its settings get the checks that variables get. It has no say in where a run writes."""
    metadata = ModelMetadata(**stored)
    require(type(metadata.steps) is int and type(metadata.looped) is bool, "card")
    require(type(metadata.tokenizer_sha256 or "") is str, "card")
    if unknown := [name for name in metadata.settings if name not in DECLARED]:
        raise ForeignFile(
            f"{file} was made with the setting {', '.join(map(repr, unknown))[:100]}, which this train_gpt.py lacks, "
            "so it might be scored as another model. Use the script that made it."
        )
    texts = {name: str(metadata.settings.get(name, "")) for name in Settings().stored()}
    settings = {name: parse_setting(name, text) for name, text in texts.items() if text}
    return dataclasses.replace(metadata, settings=BEFORE_DECLARED | settings)


def weight_shapes(config: ModelSettings) -> dict[str, tuple[int, ...]]:
    """The shapes of a model's weights, unless it is one that no file may hold."""
    visits = config.num_layers * (1 + config.num_loops)
    rows = config.vocab_size + visits + config.num_layers * (4 * config.model_dim + 2 * config.mlp_dim)
    rotary_table = MAX_CONTEXT * (4 * config.rope_dims + 4 * config.head_dim)
    if visits > MOST_VISITS or rows * (config.model_dim + config.ve_dim) + rotary_table > MOST_WEIGHTS:
        raise UserError(f"The model is too large: at most about {MOST_WEIGHTS} weights and {MOST_VISITS} layer visits.")
    return {name: tuple(weight.shape) for name, weight in GPT(config, torch.float32, Kernels()).state_dict().items()}


def save_tensors(content: Mapping[str, Any]) -> memoryview:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getbuffer()


def load_tensors(content: bytes) -> dict[str, Any]:
    """torch.load, with the checks that it skips, and with no way to run code."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    require(sum(member.file_size for member in archive.infolist()) <= len(content), "sizes")  # none is deflated
    require(not archive.testzip(), "checksum")
    # No checksum covers the flag of a folder, and torch would give a member that has it as memory that it never filled.
    require(not any(member.external_attr & 0x10 for member in archive.infolist()), "flags")
    return dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))


def encode_checkpoint(checkpoint: Checkpoint) -> memoryview:
    stored = {"format": CHECKPOINT_FORMAT, "card": vars(checkpoint.metadata), **vars(checkpoint)}
    del stored["metadata"]
    return save_tensors(stored)


def decode_checkpoint(content: bytes, file: str) -> Checkpoint:
    with refusing(f"{file} is damaged or is not a checkpoint", "Use a run's checkpoint.pt"):
        stored = load_tensors(content)
        version = stored.pop("format")
        if version > CHECKPOINT_FORMAT:
            raise ForeignFile(f"{file} was written by a newer release. Update train_gpt.py.")
        checkpoint = Checkpoint(read_metadata(stored.pop("card"), file), **stored)
        of_weights = weight_shapes(checkpoint.metadata.config)
        of_hessians = hessian_shapes(of_weights, with_gradients="embedding:output" in checkpoint.hessians)
        weighted = WEIGHTED_IN_FORMAT.get(version, ":input")
        of_hessians = {name: x for name, x in of_hessians.items() if ":input" not in name or name.endswith(weighted)}
        for tensors, shapes in ((checkpoint.weights, of_weights), (checkpoint.hessians, of_hessians)):
            require({name: tensor.shape for name, tensor in tensors.items()} == shapes, "shapes")
            require(sum(tensor.nbytes for tensor in tensors.values()) <= len(content), "sizes")
            require(all(x.dtype == torch.float32 and x.isfinite().all() for x in tensors.values()), "values")
        require(math.isfinite(checkpoint.train_seconds), "clock")
        return checkpoint


# ======================================================================================================================
# 14. Fast paths
# ======================================================================================================================
# ---- Compiling -------------------------------------------------------------------------------------------------------


# Inductor would pad the joint product's strides. FlashAttention-3 then gets a copy of the values, and at changing sizes
# torch 2.9 compiles the backward pass for the padded strides of the first sizes that it meets.
UNPADDED: dict[str, Any] = {"comprehensive_padding": False}


def training_kernels(settings: Settings, runtime: Runtime, compiled: bool) -> Kernels:
    if not compiled or runtime.flash:
        return runtime.kernels
    if not runtime.on_gpu and "banded_attention.py" in settings.optional_files:
        return runtime.kernels._replace(attention=optional("banded_attention", "banded_attention.py"))
    # The reference loops over documents on the host, so it stays outside the graph.
    return runtime.kernels._replace(attention=torch.compiler.disable(reference_attention))


def compile_row_loss(model: GPT, runtime: Runtime, compiled: bool) -> Callable[[Row, tuple[int, ...]], Tensor]:
    """With a flash kernel, one graph for each order of visits. Otherwise one for each kind of layer, which is quick."""
    run_layer = Layer.forward
    summed_loss = GPT.summed_loss
    if compiled and not runtime.flash:
        run_layer = torch.compile(run_layer, dynamic=False)
        summed_loss = torch.compile(summed_loss, dynamic=False)

    def row_loss(row: Row, visits: tuple[int, ...]) -> Tensor:
        return summed_loss(model, model(row.ids, row.layout, visits, run_layer=run_layer), row.targets)

    if compiled and runtime.flash:
        return torch.compile(row_loss, dynamic=False, fullgraph=True, options=UNPADDED)
    return row_loss


class TTTCompiler:
    """All that is compiled in the evaluation: the adapters' step, and each kind of layer at any batch and window."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        compiled: Any = functools.partial(torch.compile, dynamic=True, fullgraph=True)
        # Launches bound half the steps. Any shared input, even the depth scale, is then a reason to join two kernels.
        options = UNPADDED | {"score_fusion_memory_threshold": 1}
        self.layer = compiled(Layer.forward, options=options) if enabled else Layer.forward
        self.adapter_step = compiled(adapter_step) if enabled else adapter_step

    def run_layer(
        self, layer: Layer, x: Tensor, lane: MLPLane | None, shared: SharedInputs, attached: Attachments
    ) -> tuple[Tensor, Tensor | None]:
        """Sizes of 1 and inputs without a gradient would each need another graph, so the compiler meets none."""
        if not (self.enabled and torch.is_grad_enabled()) or 1 in (*x.shape, shared.layout.cached):
            return layer.forward(x, lane, shared, attached)
        return self.layer(layer, x if x.requires_grad else x.detach().requires_grad_(), lane, shared, attached)

    def warm_up(self, evaluator: Evaluator) -> str:
        """Take steps of the largest sizes, since kernels are tuned for the first they meet, and then of others.

        Return why one failed.
        """
        if not self.enabled:
            return ""
        torch.fx.experimental._config.use_duck_shape = False  # or sizes that are equal by chance stay tied
        score = evaluator.score
        window = evaluator.window
        full_batch = np.full(score.ttt_batch_size, window)
        rows = max(2, len(plan_batches(evaluator, full_batch, np.arange(len(full_batch)))[0]))
        chunk_size = max(2, min(window // 2, score.ttt_chunk_size))
        uncached = max(2, min(window, evaluator.recompute + chunk_size))
        steps = [(rows, uncached, chunk_size)]  # documents, and the tokens of each that are read and scored
        if score.ttt_uses_kv_cache:  # keys from the cache make another graph
            longer = min(window, 2 * uncached)
            steps.append((rows, longer, longer - uncached))
        # In torch 2.11, attention's backward pass has one graph for multiples of 8 tokens, and one for other lengths.
        of_other_kind = max(2, uncached - (uncached % 8 or 1))
        steps.append((rows, of_other_kind, min(chunk_size, of_other_kind)))

        def take_step(documents: int, read: int, scored: int) -> None:
            ids = torch.zeros(documents, read, dtype=torch.long, device=evaluator.runtime.device)
            reader.learn(reader.predict(ids, scored), ids[:, :scored])

        failure = ""
        try:
            reader = DocumentReader(evaluator, range(rows))
            for sizes in steps:
                take_step(*sizes)
            with torch._dynamo.config.patch(error_on_recompile=True):  # TTT has hundreds of sizes
                take_step(2, 3, 3)
        except Exception as error:  # whatever a compiler or a driver may raise
            failure = repr(error)[:500]
        return first_failure(failure)


def warm_up_scorers(evaluator: Evaluator) -> None:
    """Compile their loops, on enough synthetic tokens for the mixer's network to take a step."""
    count = MixerNetwork.FIRST_BATCH + 8
    vocab_size = evaluator.model.config.vocab_size
    tokens = synthetic_tokens(count + 1, vocab_size, document_length=64)
    uniform = torch.zeros(count, vocab_size, device=evaluator.runtime.device).log_softmax(1)
    on_rank_zero(lambda: evaluator.make_scorers(count).score(Span(tokens[:-1], tokens[1:, None]), uniform))


def warm_up_evaluator(evaluator: Evaluator) -> None:
    """Compile the scorers' loops and TTT, on synthetic tokens. It leaves no state."""
    runtime = evaluator.runtime
    warm_up_scorers(evaluator)
    if failure := evaluator.compiler.warm_up(evaluator):
        runtime.log(f"ttt_compile:unavailable ({failure})")
        # The training is paid for, and a slow score is better than none.
        evaluator.compiler = TTTCompiler(enabled=False)


# ---- Attention -------------------------------------------------------------------------------------------------------


def flash3_attention(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout) -> Tensor:
    """FlashAttention-3 (Shah and others, 2024)."""
    import flash_attn_interface

    if layout.cu_seqlens is None:
        return flash_attn_interface.flash_attn_func(q, k, v, causal=True)
    return flash_attn_interface.flash_attn_varlen_func(
        q[0],
        k[0],
        v[0],
        cu_seqlens_q=layout.cu_seqlens,
        cu_seqlens_k=layout.cu_seqlens,
        max_seqlen_q=layout.max_seqlen,
        max_seqlen_k=layout.max_seqlen,
        causal=True,
    )[None]


def flash3_advice() -> str:
    index = f"https://download.pytorch.org/whl/cu{str(torch.version.cuda).replace('.', '')}"
    return (
        "FlashAttention-3 is missing, and is about a tenth of a step faster. In the run's own environment: "
        f"python -m pip install --no-deps flash_attn_3 --index-url {index}"
    )


def flash_attention(q: Tensor, k: Tensor, v: Tensor, layout: AttentionLayout) -> Tensor:
    """The operator under torch's varlen_attn, which torch 2.9 lacks and whose signature changes with each release."""
    if layout.cu_seqlens is None:
        return causal_attention(q, k, v)  # dense SDPA picks the flash kernel itself
    segments = (layout.cu_seqlens, layout.cu_seqlens, layout.max_seqlen, layout.max_seqlen)
    heads = torch.ops.aten._flash_attention_forward(
        q[0], k[0], v[0], *segments, dropout_p=0.0, is_causal=True, return_debug_mask=False
    )[0]
    return heads[None]


# ---- Triton kernels --------------------------------------------------------------------------------------------------


def up_kernel(
    a: tl.tensor, b: tl.tensor, hidden: tl.tensor, out: tl.tensor, K: tl.constexpr, BACKWARD: tl.constexpr
) -> None:
    """Forward, out = leaky_relu(a b', 0.5)^2. Backward, out = a b times that function's slope, which `hidden` gives.

    The slope needs the sign of the activation's input. That rides in hidden's last bit, which saves storing the input.
    """
    M: tl.constexpr = out.block_shape[0]
    N: tl.constexpr = out.block_shape[1]
    LAST_BIT: tl.constexpr = 1 << (32 - out.dtype.primitive_bitwidth)  # of a stored value, seen as float32
    tiles_across = tl.cdiv(out.shape[1], N)
    tiles = tl.cdiv(out.shape[0], M) * tiles_across
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row = tile // tiles_across * M
        column = tile % tiles_across * N
        y = tl.zeros((M, N), tl.float32)
        for k in range(0, K, a.block_shape[1]):
            y = tl.dot(a.load([row, k]), b.load([k, column]) if BACKWARD else b.load([column, k]).T, y)
        if BACKWARD:
            # The slope is 2 x for x > 0 and x / 2 below: 2 sqrt(h) and -sqrt(h).
            h = hidden.load([row, column]).to(tl.float32)
            was_negative = (h.to(tl.int32, bitcast=True) & LAST_BIT) != 0
            y *= tl.sqrt(h) * tl.where(was_negative, -1.0, 2.0)
        else:
            sign = tl.where(y < 0, LAST_BIT, 0)
            leaky = tl.maximum(y, 0.5 * y)
            # Round to the nearest value whose last bit is the sign.
            nearest = ((leaky * leaky).to(tl.int32, bitcast=True) + LAST_BIT - sign) & -(2 * LAST_BIT)
            y = (nearest | sign).to(tl.float32, bitcast=True)
        out.store([row, column], y.to(out.dtype))


def loss_kernel(
    raw: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    grad: tl.tensor,
    CAP: tl.constexpr,
    V: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """reference_loss for one row, held in registers. W is V rounded up to a power of 2."""
    row = tl.program_id(0).to(tl.int64)
    token = tl.arange(0, W)
    inside = token < V
    target = tl.load(targets + row).to(tl.int32)
    real = (target >= 0).to(tl.float32)
    raw_logits = tl.load(raw + row * V + token, inside, 0).to(tl.float32)
    tanh = 1 - tl.fdiv(2.0, 1 + tl.exp(raw_logits * (2 / CAP)))
    logits = tl.where(inside, CAP * tanh, -1e30)
    logits -= tl.max(logits)
    odds = tl.exp(logits)
    total = tl.sum(odds)
    tl.store(losses + row, real * (tl.log(total) - tl.sum(tl.where(token == target, logits, 0))))
    slope = (odds * (real / total) - tl.where(token == target, 1.0, 0.0)) * (1 - tanh * tanh)
    tl.store(grad + row * V + token, slope.to(grad.dtype.element_ty), inside)


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


UP_TILINGS = {False: Tiling(128, 256, 64, 8, 3), True: Tiling(128, 256, 32, 8, 4)}  # by BACKWARD


def operator(name: str, schema: str) -> Callable[[Any], Any]:
    """Declare golf::name. It takes any strides, or Inductor would copy inputs that are views to be sure of theirs."""
    return torch.library.custom_op(f"golf::{name}", mutates_args=(), schema=schema, tags=[torch.Tag.flexible_layout])


@functools.cache
def triton_kernels() -> dict[str, Any]:
    """The fast `mlp` and `loss`. They launch through custom operators, which torch.compile leaves whole."""
    global tl
    import triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor

    run_up = triton.jit(up_kernel)
    run_loss = triton.jit(loss_kernel)

    @operator("up", "(Tensor a, Tensor b, Tensor? hidden) -> Tensor")
    def up(a: Tensor, b: Tensor, hidden: Tensor | None) -> Tensor:
        backward = hidden is not None
        out = a.new_empty(len(a), b.size(1 if backward else 0))
        tiling = UP_TILINGS[backward]
        b_tile = [tiling.depth, tiling.columns] if backward else [tiling.columns, tiling.depth]
        out_tile = [tiling.rows, tiling.columns]
        run_up[(Runtime.multiprocessors(a.device),)](
            TensorDescriptor.from_tensor(a.contiguous(), [tiling.rows, tiling.depth]),
            TensorDescriptor.from_tensor(b.contiguous(), b_tile),
            TensorDescriptor.from_tensor(out if hidden is None else hidden.contiguous(), out_tile),
            TensorDescriptor.from_tensor(out, out_tile),
            a.size(1),
            backward,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        return out

    @operator("loss", "(Tensor x, Tensor t, float cap) -> (Tensor, Tensor)")
    def loss(raw: Tensor, targets: Tensor, cap: float) -> tuple[Tensor, Tensor]:
        rows, vocab_size = raw.shape
        losses = raw.new_empty(rows, dtype=torch.float32)
        grad = raw.new_empty(raw.shape)
        width = triton.next_power_of_2(vocab_size)
        run_loss[(rows,)](raw.contiguous(), targets.contiguous(), losses, grad, cap, vocab_size, width, num_warps=8)
        return losses, grad

    up.register_fake(lambda a, b, hidden: a.new_empty(a.size(0), b.size(0 if hidden is None else 1)))
    loss.register_fake(lambda raw, *_: (raw.new_empty(raw.size(0), dtype=torch.float32), raw.new_empty(raw.shape)))
    return {"mlp": fused_mlp, "loss": torch.ops.golf.loss.default}


class FusedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        hidden = torch.ops.golf.up(x.flatten(0, -2), up, None)
        ctx.save_for_backward(x, up, down, hidden)
        return F.linear(hidden, down).view(x.shape)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        x, up, down, hidden = ctx.saved_tensors
        upstream = upstream.flatten(0, -2)
        grad = torch.ops.golf.up(upstream, down, hidden)  # at the activation's input
        up_grad = down_grad = None
        if ctx.needs_input_grad[1]:  # in TTT the weights are frozen
            up_grad = grad.T @ x.flatten(0, -2)
            down_grad = upstream.T @ hidden
        return (grad @ up).view(x.shape), up_grad, down_grad


def fused_mlp(x: Tensor, up: Tensor, down: Tensor, config: ModelSettings) -> Tensor:
    return FusedMLP.apply(x, up, down)


# ---- Choosing kernels ------------------------------------------------------------------------------------------------

KERNEL_TOLERANCE = 0.02  # of a result's norm: bfloat16 against float32


def fast_kernel(part: str, name: str) -> Any:
    if part == "attention":
        return {"flash3": flash3_attention, "flash": flash_attention}[name]
    return triton_kernels()[part]


def formula_mismatch(part: str, config: ModelSettings) -> str:
    """A Triton kernel has a formula of the model built in. A small change to it would hide in bfloat16's rounding."""
    x = torch.linspace(-4, 4, 1001)
    cap = config.logit_softcap
    if part == "mlp" and not torch.allclose(activation(x, config), F.leaky_relu(x, 0.5).square(), atol=1e-6):
        return "the model's activation is not the kernel's"
    if part == "loss" and not torch.allclose(softcap(cap * x, cap) / cap, x.tanh(), atol=1e-6):
        return "the model's softcap is not the kernel's"
    return ""


def kernel_test_cases(part: str, config: ModelSettings, tokens: int, runtime: Runtime) -> list[list[Any]]:
    """Arguments on which a kernel and its reference are compared."""
    device = runtime.device
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int, scale: float = 1) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=runtime.train_dtype).mul_(scale)

    if part == "mlp":
        x = random(1, tokens, config.model_dim)
        up = random(config.mlp_dim, config.model_dim, scale=config.model_dim**-0.5)
        down = random(config.model_dim, config.mlp_dim, scale=config.mlp_dim**-0.5)
        return [[x, up, down, config]]
    if part == "loss":
        targets = torch.arange(tokens, device=device) * 7 % config.vocab_size
        some_padding = targets.where(targets % 5 > 0, NO_TARGET)
        return [[random(tokens, config.vocab_size, scale=9), some_padding, config.logit_softcap]]
    shape = RowShape(tokens, max_seqlen=min(tokens // 2, 2048), segments=tokens // 512 + 32, padded=True)
    text = synthetic_tokens(tokens - 9, 99, document_length=min(tokens * 2 // 3, 1500))
    packed = shape.upload(shape.pack(text)[0], runtime).layout
    joint = random(1, tokens, sum(config.joint_widths))
    # Parts of the joint product, so that they have its strides.
    qkv = [x.unflatten(-1, (-1, config.head_dim)) for x in joint.split(config.joint_widths, -1)[:3]]
    return [[*qkv, packed], [*qkv, AttentionLayout(packed.positions)]]


def outputs_and_gradients(kernel: Any, arguments: Sequence[Any], dtype: torch.dtype) -> list[Tensor]:
    leading = itertools.takewhile(lambda x: torch.is_tensor(x) and x.is_floating_point(), arguments)
    inputs = [x.to(dtype).detach().requires_grad_() for x in leading]
    result = kernel(*inputs, *arguments[len(inputs) :])
    if isinstance(result, tuple):  # the loss returns its gradient itself
        return [x.detach() for x in result]
    # With noise alone, a gain's gradient would be a sum that nearly cancels, and so mostly rounding.
    upstream = (inputs[0][..., : result.size(-1)].flip(1) + result).detach()
    return [result.detach(), *torch.autograd.grad(result, inputs, upstream)]


def kernel_mismatch(part: str, name: str, config: ModelSettings, runtime: Runtime) -> str:
    """Why a kernel should not be used on this device, or "". The reference runs in float32."""
    tokens = 777
    if part == "mlp":  # over two tiles for each of up_kernel's programs, so that their loops turn
        tiling = UP_TILINGS[False]
        tiles_across = math.ceil(config.mlp_dim / tiling.columns)
        tokens = tiling.rows * math.ceil(2 * runtime.multiprocessors(runtime.device) / tiles_across) + 9
    try:
        for arguments in kernel_test_cases(part, config, tokens, runtime):
            fast = outputs_and_gradients(fast_kernel(part, name), arguments, runtime.train_dtype)
            reference = outputs_and_gradients(getattr(Kernels(), part), arguments, torch.float32)
            for found, expected in zip(fast, reference, strict=True):
                error = (found - expected).norm() / expected.norm()
                if not error < KERNEL_TOLERANCE:  # a NaN fails too
                    return f"it is {error:.1%} from its reference"
    except Exception as error:  # whatever a compiler or a driver may raise
        return repr(error)[:200]
    return ""


def choose_kernels(settings: Settings, runtime: Runtime) -> None:
    """Off the clock: for each part, take the first kernel that agrees with its reference on every rank.

    Nothing is timed, so runs with the same settings on the same machine have the same kernels.
    """
    asked = settings.run.attention_kernel
    libraries = [asked] if asked in runtime.attention_kernels else runtime.attention_kernels
    if asked == "auto" and runtime.suits_flash3 and "flash3" not in libraries:
        runtime.log(f"note: {flash3_advice()}")
    fused = ["triton"] if settings.run.triton_kernels and runtime.has_tma else []
    candidates = {"attention": [name for name in libraries if name != "sdpa"], "mlp": fused, "loss": fused}
    for part, names in candidates.items():
        for name in names:
            mismatch = formula_mismatch(part, settings.model) or kernel_mismatch(part, name, settings.model, runtime)
            failure = first_failure(mismatch)
            if not failure:
                runtime.kernels = runtime.kernels._replace(**{part: fast_kernel(part, name)})
                runtime.kernel_names[part] = name
                break
            if name == asked:
                raise UserError(f"ATTENTION_KERNEL={asked} cannot be used ({failure}). Unset it.")
            runtime.log(f"kernel_refused:{part}:{name} ({failure})")


# ======================================================================================================================
# 15. The packer
# ======================================================================================================================

# Raw bytes would be a fifth smaller than base 85, but not UTF-8. Triton finds a kernel's source in linecache.
UNPACKER = b"""import base64,bz2,linecache
s=bz2.decompress(base64.b85decode("%b")).decode()
n="train_gpt.unpacked.py"
linecache.cache[n]=len(s),None,s.splitlines(True),n
exec(compile(s,n,"exec"))
"""


def shrink(source: bytes) -> bytes:
    """The same program on the same lines, without comments and docstrings. Any Python release gives the same text."""
    lines = source.splitlines()
    for token in tokenize.tokenize(io.BytesIO(source).readline):
        if token.type == tokenize.COMMENT:
            row = token.start[0] - 1
            lines[row] = lines[row].removesuffix(token.string.encode()).rstrip()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            docstring: Any = node.body[0]
            first = docstring.lineno - 1
            last = docstring.end_lineno - 1
            emptied = lines[first][: docstring.col_offset] + b'""' + lines[last][docstring.end_col_offset :]
            lines[first : last + 1] = [emptied] + [b""] * (last - first)
    return b"\n".join([*lines, b""])


def is_packed(script: bytes) -> bool:
    return script.startswith(UNPACKER.splitlines()[0])


def pack_script(source: bytes) -> bytes:
    """The script as it is counted and shipped, from either of its forms. On this text bzip2 beats xz."""
    if is_packed(source):
        return source
    packed = bz2.compress(shrink(source.removeprefix(b"\xef\xbb\xbf")))  # an editor may add a BOM
    return UNPACKER % base64.b85encode(packed)


def unpack_script(packed: bytes) -> str:
    """The text that the packed script runs."""
    return bz2.decompress(base64.b85decode(packed.split(b'"')[1])).decode()


# ---- Optional files --------------------------------------------------------------------------------------------------
# Such a file runs as a part of this script, whose names it shares. A run that switches one on counts a copy of the
# script with that file written into it, beside SPLICED_FILES, and that copy runs alone.

SPLICE_POINT = re.compile(r"^SPLICED_FILES\b.*\n", re.MULTILINE)
OWN_IMPORTS = re.compile(r"^from (__future__|train_gpt) import (\([^)]*\)|.*)", re.MULTILINE)


def optional_source(file: str) -> tuple[Path, str]:
    """Where the file is, and its text without the imports that only a module of its own needs."""
    package = importlib.util.find_spec("golf")
    path = Path(package.origin).parent / "optional" / file if package and package.origin else None
    if not (path and path.exists()):
        raise ForeignFile(
            f"This run needs golf/optional/{file}. Run train_gpt.py beside the folder golf/, or install the package."
        )
    text = path.read_text(encoding="utf-8-sig")
    return path, OWN_IMPORTS.sub(lambda found: "\n" * found[0].count("\n"), text)  # lines keep their numbers


def optional(name: str, file: str) -> Any:
    """A class or a function. If this script lacks it, the optional file that defines it is run first."""
    if name not in globals():
        path, text = optional_source(file)
        symbols = symtable.symtable(text, str(path), "exec").get_symbols()
        if clashes := {symbol.get_name() for symbol in symbols if symbol.is_assigned()} & globals().keys():
            raise UserError(f"{path} defines {', '.join(sorted(clashes))}, as train_gpt.py does. Use other names.")
        exec(compile(text, path, "exec"), globals())
    return globals()[name]


class CountedScript(NamedTuple):
    readable: bytes  # the same as `packed`, if that is what was run
    packed: bytes
    core_sha256: str  # of all that comes before SPLICED_FILES, in either form: the training's code


@functools.cache
def counted_script(optional_files: tuple[str, ...] = ()) -> CountedScript:
    source = Path(__file__).read_bytes()
    if missing := [file for file in optional_files if file not in SPLICED_FILES]:
        if is_packed(source):
            raise UserError(f"This packed script was made without {missing[0]}. Run the readable train_gpt.py.")
        texts = [f"SPLICED_FILES: tuple[str, ...] = {(*SPLICED_FILES, *missing)!r}\n"]
        texts += [optional_source(file)[1] for file in missing]
        source = SPLICE_POINT.sub(lambda _: "\n\n".join(texts), source.decode()).encode()
    packed = pack_script(source)
    core = SPLICE_POINT.split(unpack_script(packed))[0]
    return CountedScript(source, packed, sha256(core.encode()))


# ======================================================================================================================
# 16. Planning, resuming and results
# ======================================================================================================================

RESULT_FORMAT = 1
ORIGIN_FORMAT = 1

# ---- Where a file came from ------------------------------------------------------------------------------------------
# training.json says how the checkpoint and the artifact beside it were made, and a run that starts from one of them
# carries it on. It is a file of its own because an artifact holds no time, and nothing derived from validation data.

Origin = dict[str, Any]  # by stage, its fields, or None if they are not known
ORIGIN_FIELDS = {
    "training": {
        "checkpoint_sha256": str,
        "core_sha256": str,  # of the script
        "seed": int,
        "train_seconds": float,
        "hardware": str,
        "train_sha256": str,
        "validation_sha256": str,  # of the whole split that the training shards were searched for
        "leaked_documents": int,
        "leaked_share": float,
        "log": str,  # up to the checkpoint
    },
    "export": {
        "artifact_sha256": str,
        "core_sha256": str,
        "prequant_bpb": float,
        "data_sha256": str,  # of the text behind prequant_bpb
        "log": str,  # up to the artifact
    },
}


def read_origin(file: Path, content: bytes) -> Origin:
    """As much as describes this checkpoint or artifact."""
    origin: Origin = dict.fromkeys(ORIGIN_FIELDS)
    path = file.resolve().with_name("training.json")
    if not path.exists():
        return origin
    with refusing(f"{path} is damaged or is a newer release's", "Copy it again, or move it away to do without"):
        stored = json.loads(path.read_bytes())
        require(stored["format"] == ORIGIN_FORMAT, "format")
        for stage, fields in ORIGIN_FIELDS.items():
            require(not stored[stage] or {name: type(x) for name, x in stored[stage].items()} == fields, "fields")
    if stored["export"] and stored["export"]["artifact_sha256"] == sha256(content):
        return {stage: stored[stage] for stage in origin}
    if stored["training"] and stored["training"]["checkpoint_sha256"] == sha256(content):
        origin["training"] = stored["training"]
    return origin


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_whole(path, (json.dumps(content, indent=2) + "\n").encode())


# ---- Planning --------------------------------------------------------------------------------------------------------


class RunPlan:
    """A run whose settings and files have passed every check that costs little time. Making one writes nothing."""

    metadata: ModelMetadata | None = None  # these three are those of a given file, and then those that the run makes
    checkpoint: Checkpoint | None = None
    artifact: bytes | None = None
    prequant: Score | None = None  # if this run scored the checkpoint
    training_data: TrainingData | None = None  # None if no training has searched its shards for this split
    make_evaluator: Callable[..., Evaluator] = Evaluator  # an audit gives one whose distributions it knows

    def __init__(self, environ: Mapping[str, str], device: torch.device) -> None:
        with agreed():
            requested = requested_variables(environ)
        given = {name: requested[name] for name in ("EXPORT_CHECKPOINT", "EVAL_ARTIFACT") if name in requested}
        if len(given) > 1:
            raise UserError("EXPORT_CHECKPOINT and EVAL_ARTIFACT are both set. Unset one.")
        self.origin: Origin = dict.fromkeys(ORIGIN_FIELDS)
        given_hashes = [self.start_from(Path(path), name == "EVAL_ARTIFACT") for name, path in given.items()]

        with agreed():
            provisional = make_settings(requested | (self.metadata.settings if self.metadata else {}))
            dataset = self.dataset = open_dataset(provisional.run)
            settings = settle_settings(requested, self.metadata, dataset)
            settings = self.settings = name_run(settings if "SUBMISSION_SIZE_CAP" in requested else scale_cap(settings))
            runtime = self.runtime = Runtime(settings.run, device)
            self.script = counted_script(settings.optional_files)
            whole = checked_validation(dataset, settings, environ.get("CASEOPS_ENABLED", ""))
            shard_heads = [] if given else [(len(shard), sha256(shard[:32768])) for shard in dataset.shards("train")]
        self.split = scored_part(whole, settings)
        self.validation_sha256 = sha256(whole.tokens)
        self.folder = Path(settings.run.artifact_dir)
        self.room = settings.run.submission_size_cap - len(self.script.packed)  # for the artifact
        self.hardware = gather(f"{runtime.world} x {runtime.hardware}")[0]
        stretch = max(1, CONTEST_GPUS / runtime.world) if settings.run.equal_gpu_seconds else 1
        self.headline = "prequant" if settings.run.prequant_only else settings.score.headline
        self.clock_limit = int(CONTEST_SECONDS * stretch)

        # What an earlier start must share with this one to be the same run: the code, the training and the data.
        same = [
            self.script.core_sha256,
            settings.run.seed,
            settings.variables("model", "train"),
            self.validation_sha256,
        ]
        check_nodes_agree(settings, runtime, [same, shard_heads])
        training = self.origin["training"]
        if not given:
            self.training_data = check_training_shards(dataset, whole, settings.model, runtime)
        elif training and training["validation_sha256"] == self.validation_sha256:
            self.training_data = TrainingData(*(training[name] for name in TrainingData._fields))
        self.identity = sha256(json.dumps([same, self.training_data, given_hashes]).encode())

    def start_from(self, path: Path, is_artifact: bool) -> str:
        """Take over a checkpoint or an artifact, and return its hash."""
        content = on_rank_zero(path.read_bytes)
        self.origin = on_rank_zero(lambda: read_origin(path, content))
        if is_artifact:
            self.metadata = decode_artifact(content, str(path)).metadata
            self.artifact = content
        else:
            self.checkpoint = decode_checkpoint(content, str(path))
            self.metadata = self.checkpoint.metadata
        return sha256(content)

    def read_log(self) -> str:
        path = self.folder / "train.log"
        return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def settle_settings(requested: dict[str, Any], metadata: ModelMetadata | None, dataset: Dataset) -> Settings:
    """A file's settings are the defaults, and final for the stages behind it. The vocabulary is the tokenizer's."""
    if metadata:
        if dataset.tokenizer_sha256 and metadata.tokenizer_sha256 != dataset.tokenizer_sha256:
            raise UserError(
                f"The model was trained with another tokenizer than {dataset.folder}'s. Change DATA_PATH, or prepare "
                "the text with --sp and the tokenizer.model beside the model."
            )
        finished = ["model", "train", "export"] if "EVAL_ARTIFACT" in requested else ["model", "train"]
        stored = metadata.settings
        return make_settings(stored | requested | make_settings(stored).variables(*finished))
    if dataset.tokenizer is None:
        raise UserError(f"{dataset.folder} does not include its tokenizer. Set TOKENIZER_PATH to the .model file.")
    vocab_size = dataset.tokenizer.vocab_size()
    if requested.get("VOCAB_SIZE", vocab_size) != vocab_size:
        raise UserError(f"VOCAB_SIZE={requested['VOCAB_SIZE']}, but the tokenizer has {vocab_size} tokens. Unset it.")
    fuses = requested.get("FUSE_MARKERS", ModelSettings.fuse_markers)
    fused_ids = fusable_ids(dataset.tokenizer) if fuses else ""
    if requested.get("FUSED_IDS", fused_ids) != fused_ids:
        raise UserError(f"FUSED_IDS follows the tokenizer and FUSE_MARKERS, which give '{fused_ids}'. Unset it.")
    return make_settings(requested | {"VOCAB_SIZE": vocab_size, "FUSED_IDS": fused_ids})


def scale_cap(settings: Settings) -> Settings:
    """Under BITS_PER_WEIGHT the cap follows the model, and so binds with any vocabulary."""
    if unmet("BITS_PER_WEIGHT", settings.variables()):
        return settings
    code_bytes = len(counted_script(settings.optional_files).packed)
    cap = code_bytes + model_bytes_at(settings.export.bits_per_weight, settings.model)
    return make_settings(settings.variables() | {"SUBMISSION_SIZE_CAP": cap})


def name_run(settings: Settings) -> Settings:
    run = settings.run
    digest = sha256(json.dumps(settings.variables()).encode())[:8]
    run_id = run.run_id or f"{re.sub(r'[, ]+', '+', run.preset)}-seed{run.seed}-{digest}"
    named = dataclasses.replace(run, run_id=run_id, artifact_dir=run.artifact_dir or str(Path("runs", run_id)))
    return dataclasses.replace(settings, run=named)


def check_nodes_agree(settings: Settings, runtime: Runtime, identity: object) -> None:
    run = settings.run
    steering = (
        run.val_docs,
        run.val_tokens,
        run.val_loss_every,
        run.save_every_seconds,
        run.min_steps,
        run.compile,
        run.attention_kernel,
        run.triton_kernels,
    )
    if len(set(gather(json.dumps([identity, settings.stored(), steering, runtime.attention_kernels])))) > 1:
        raise UserError("The nodes have different settings, code, kernels or data. Give them all the same.")
    JobQueue(runtime).close()  # its connections are otherwise first needed after the training


def lock_folder(folder: Path) -> int:
    """The descriptor of the file `unfinished`, which stays open and locked until this process exits."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / "unfinished", os.O_RDWR | os.O_CREAT, 0o666)
    with contextlib.suppress(OSError):  # some cluster file systems have no locks
        try:
            os.lockf(descriptor, os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another process is running in {folder}. Choose another RUN_ID or ARTIFACT_DIR.") from None
    return descriptor


def starts_from_own_file(plan: RunPlan) -> bool:
    """From the folder's model, or from its checkpoint if that made any model that is there."""
    model = plan.folder / "model.golf"
    if plan.artifact:
        return model.exists() and model.read_bytes() == plan.artifact
    checkpoint = plan.settings.run.export_checkpoint
    if not (checkpoint and Path(checkpoint).resolve() == (plan.folder / "checkpoint.pt").resolve()):
        return False
    made_model = read_origin(model, model.read_bytes())["training"] if model.exists() else None
    return not model.exists() or (made_model is not None and made_model == plan.origin["training"])


def claim_folder(plan: RunPlan) -> None:
    """Refuse to overwrite what cost time to make. The claim holds the identity of the run that wrote here."""
    folder = plan.folder
    elsewhere = "Choose another RUN_ID or ARTIFACT_DIR."
    if (folder / "result.json").exists():
        raise UserError(f"{folder} holds a finished run. {elsewhere}")
    tokenizer = folder / "tokenizer.model"
    if tokenizer.exists() and plan.dataset.tokenizer_model not in (b"", tokenizer.read_bytes()):
        raise UserError(f"{folder} holds another tokenizer.model. {elsewhere}")
    claim = lock_folder(folder)
    if starts_from_own_file(plan):
        return

    continued_by = {"model.golf": "EVAL_ARTIFACT", "checkpoint.pt": "EXPORT_CHECKPOINT", "progress.bin": ""}
    furthest = next((name for name in continued_by if (folder / name).exists()), None)
    if furthest and os.read(claim, len(plan.identity)) != plan.identity.encode():
        way = f"{continued_by[furthest]}={folder / furthest}" if continued_by[furthest] else "those"
        raise UserError(
            f"{folder} holds an unfinished run with other settings, code or data. Continue it with {way}, "
            "or choose another RUN_ID or ARTIFACT_DIR."
        )
    if not furthest and (folder / "submission.json").exists():  # as in a record
        raise UserError(f"{folder} holds a submission.json. {elsewhere}")
    os.pwrite(claim, plan.identity.encode(), 0)


def plan_run(environ: Mapping[str, str], device: torch.device) -> RunPlan:
    """A checked run that has its folder, with the checkpoint that an earlier start left there."""
    started = time.perf_counter()
    plan = RunPlan(environ, device)
    runtime = plan.runtime
    runtime.lap_started = started
    on_rank_zero(lambda: claim_folder(plan))
    runtime.log_path = plan.folder / "train.log"
    if file := plan.settings.run.export_checkpoint or plan.settings.run.eval_artifact:
        stage = plan.origin["export"] or plan.origin["training"]
        if stage and stage["log"] not in on_rank_zero(plan.read_log):  # the log begins with that of the file's stages
            runtime.add_to_log(stage["log"].removesuffix("\n"))
        vouched = "carried" if plan.origin["training"] else "unknown (no training.json beside the file describes it)"
        runtime.log(f"started_from:{file} training:{vouched}")
    elif on_rank_zero((plan.folder / "checkpoint.pt").exists):
        plan.start_from(plan.folder / "checkpoint.pt", is_artifact=False)
    log_idle_variables(environ, plan.settings, runtime)
    documents = len(plan.split.starts)
    if unreached := [end for end in phase_ends(plan.settings.score) if end >= documents]:
        reason = f"the split has {documents} documents, so the phase after {unreached[0]} never runs"
        runtime.log(f"no_effect:PHASED_TTT_PREFIX_DOCS ({reason})")
    return plan


# ---- What would otherwise fail once the training is paid for ---------------------------------------------------------


def check_disk(settings: Settings, folder: Path) -> None:
    shapes = weight_shapes(settings.model)
    weights = sum(map(math.prod, shapes.values()))
    hessians = sum(map(math.prod, hessian_shapes(shapes, with_gradients=True).values()))
    needed = 4 * (10 * weights + hessians)  # two saves while one replaces the other, and the checkpoint
    with contextlib.suppress(OSError):  # some network file systems give no sizes, or only zeros
        disk = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
        reusable = sum(path.stat().st_size for path in folder.glob("*"))
        if disk.total and disk.free + reusable < needed:
            raise DoesNotFit(
                f"The run needs {needed >> 20} MiB in {folder}, which has {disk.free >> 20}. Free some space."
            )


def model_bytes_at(bits: float, config: ModelSettings) -> int:
    """About those of an artifact whose quantised weights take so many bits each."""
    shapes = weight_shapes(config)
    total_bits = sum(math.prod(shape) * (bits if is_quantized(name) else 16) for name, shape in shapes.items())
    return 4096 + int(total_bits / 8)


def check_export(settings: Settings, checkpoint: Checkpoint | None, room: int) -> None:
    """Refuse an export that could not succeed in `room` bytes."""
    if settings.export.quantizer == "int6":
        optional("check_int6_fits", "int6.py")(weight_shapes(settings.model), settings.export, room)
        return
    least = model_bytes_at(LEAST_BITS, settings.model)
    if checkpoint and "embedding:output" not in checkpoint.hessians:
        raise UserError("QUANTIZER=trellis needs gradients, which this checkpoint's run did not measure. Use int6.")
    if not checkpoint and least > room:
        raise DoesNotFit(
            f"SUBMISSION_SIZE_CAP leaves {room} bytes beside the code, and at {LEAST_BITS} bits a weight this model "
            f"needs {least}. Raise the cap, or make the model smaller."
        )


def check_weight_rules(weights: Mapping[str, Tensor], runtime: Runtime) -> None:
    """In float16 a weight takes five times the bytes, which the quantiser then takes from all others in silence."""
    in_float16: collections.Counter[str] = collections.Counter()
    for name, weight in weights.items():
        rule = weight_rule(name)
        if weight.dim() != 2 and (rule.quantized or rule.optimizer == "muon"):
            raise UserError(f"Muon and the quantiser take matrices, and {name} is none. Change its WEIGHT_RULES.")
        in_float16[name.rpartition(".")[2]] += 0 if rule.quantized else weight.numel()
    large = max(4096, sum(weight.numel() for weight in weights.values()) / 200)
    for name in (name for name, count in in_float16.items() if count > large):
        runtime.log(f"float16:{name} bytes:{2 * in_float16[name]} (give it quantized=True in WEIGHT_RULES)")


def check_model(config: ModelSettings, runtime: Runtime) -> None:
    """Training runs GPT.summed_loss and scoring GPT.logits. An idea that is put into one alone would pass unnoticed."""
    model = GPT(config, torch.float32, Kernels())
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.numel()}
    check_weight_rules(parameters, runtime)
    generator = torch.Generator().manual_seed(0)
    for parameter in parameters.values():
        parameter.data += config.model_dim**-0.5 * torch.randn(parameter.shape, generator=generator)
    tokens = torch.from_numpy(synthetic_tokens(9, config.vocab_size, document_length=9).astype(np.int64))
    state = model(tokens[None, :-1], AttentionLayout(torch.arange(8)[None]), config.visits(looped=True))
    state = state * config.logit_softcap / 2  # far enough for the softcap to bend

    def gradients(loss: Tensor) -> dict[str, Tensor]:
        found = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True, retain_graph=True)
        return {name: grad for name, grad in zip(parameters, found, strict=True) if grad is not None}

    in_training = gradients(model.summed_loss(state, tokens[None, 1:]))
    in_scoring = gradients(F.cross_entropy(model.logits(state)[0], tokens[1:], reduction="sum"))
    if untrained := in_scoring.keys() - in_training.keys():
        raise UserError(
            f"Scoring uses {', '.join(sorted(untrained))}, but training would give it no gradient: "
            "GPT.summed_loss does not go through GPT.logits. Use it there too."
        )
    if unused := parameters.keys() - in_training.keys():
        runtime.log(f"no_gradient:{','.join(sorted(unused))} (the model does not use them)")
    if torch.dist(in_training["embedding"], in_scoring["embedding"]) > 1e-3 * in_scoring["embedding"].norm():
        runtime.log("loss_mismatch: the gradient of GPT.summed_loss is not that of the cross-entropy of GPT.logits")


def rehearse(plan: RunPlan) -> None:
    """Meet in small all that comes after the first step: saving, the export, TTT, a phase and every scorer.

    The model is the real one, untrained, and the tokens are synthetic. Nothing of it is kept.
    """
    runtime = plan.runtime
    score = plan.settings.score.plain() if plan.settings.run.prequant_only else plan.settings.score
    train = plan.settings.train
    has_phase = bool(phase_ends(score, len(plan.split.starts)))
    settings = dataclasses.replace(
        plan.settings,
        train=dataclasses.replace(train, train_batch_tokens=16 * runtime.world, micro_batches=runtime.world),
        score=dataclasses.replace(score, phased_ttt_prefix_docs=int(has_phase), phased_ttt_num_phases=1),
    )
    lengths = [9, score.ttt_chunk_size + 5, score.ttt_chunk_size // 2 + 2, 1]
    tokens = synthetic_tokens(sum(lengths) + 1, settings.model.vocab_size, document_length=sum(lengths))
    tokens[np.cumsum(lengths)] = BOS

    trainer = Trainer(settings, runtime)
    path = plan.folder / "rehearsal.bin"
    trainer.optimizer.step(lr_scale=0.0, momentum=0.0)  # some state may be made by the first step
    save_progress(trainer, 0.0, plan.hardware, path)
    load_progress(trainer, path)
    on_rank_zero(path.unlink)
    hessians, _ = trainer.calibrate([tokens], 0, settings.model.visits(looped=True), out_of_time=lambda: True)
    checkpoint = trainer.checkpoint(plan.dataset, True, hessians, 0.0)

    def export() -> bytes:
        stored = decode_checkpoint(bytes(encode_checkpoint(checkpoint)), "The rehearsal's checkpoint")
        return export_artifact(stored, stored.metadata, 2**62, 0)  # with room for the first try

    metadata, _, weights = decode_artifact(on_rank_zero(export))
    model = load_model(metadata, weights, runtime)
    evaluator = Evaluator(model, True, settings, runtime, plan.dataset.spellings())
    if failure := evaluator.compiler.warm_up(evaluator):  # the evaluation reuses these graphs
        raise DoesNotFit(
            f"Compiled TTT fails here ({failure}), and uncompiled it would be too slow for the contest. If memory ran "
            "out, lower MEMORY_GB. To train anyway, set TTT_ENABLED=0, and score the model later with EVAL_ARTIFACT."
        )
    split = Split(tokens, np.ones(len(tokens) - 1, np.uint16))
    warm_up_scorers(evaluator)
    evaluator.evaluate(split)
    plain_score(model, True, split, settings, runtime)


# ---- Resuming --------------------------------------------------------------------------------------------------------


# What the optimizer and its banks hold besides their state: the settings give it, or each step makes it anew.
NOT_STATE = ("train", "runtime", "banks", "now", "update", "rule", "weights", "grads", "grad_of", "shard_grad")


def save_progress(trainer: Trainer, seconds: float, hardware: str, path: Path) -> None:
    """The model, and each rank's own state as it is."""
    owners = [trainer.optimizer, *trainer.optimizer.banks]
    state = [{name: value for name, value in vars(owner).items() if name not in NOT_STATE} for owner in owners]
    with refusing("The optimizer's state cannot be saved", "Keep it in tensors, numbers, lists and dicts"):
        own = bytes(save_tensors({"state": state}))
    progress = {"seconds": seconds, "hardware": hardware, "model": trainer.model.state_dict()}
    progress["ranks"] = [torch.frombuffer(bytearray(content), dtype=torch.uint8) for content in gather(own)]
    on_rank_zero(lambda: write_whole(path, save_tensors(progress)))


def reshard(states: Sequence[dict[str, Any]], owner: Any, runtime: Runtime) -> dict[str, Any]:
    """This rank's state of the optimizer or a bank, from those of another number of ranks."""

    def own_part(fresh: Any, *parts: Any) -> Any:
        is_sharded = torch.is_tensor(fresh) and "shard" in states[0] and fresh.shape[:1] == owner.shard.shape[:1]
        if is_sharded and len(parts[0]) == len(states[0]["shard"]):
            padding = fresh.new_zeros(runtime.world, *fresh.shape[1:], device="cpu")
            return torch.cat([*parts, padding]).split(len(fresh))[runtime.rank].clone()
        require(all(np.array_equal(part, parts[0]) for part in parts), "state: it differs between the ranks")
        return parts[0]

    return tree_map(own_part, {name: getattr(owner, name) for name in states[0]}, *states)


def load_progress(trainer: Trainer, path: Path) -> tuple[float, str]:
    """Return the seconds that had been spent, and on what hardware."""
    runtime = trainer.runtime
    content = on_rank_zero(path.read_bytes)
    with refusing(f"{path} is damaged", "Delete it to train from the start"):
        progress = load_tensors(content)
        trainer.model.load_state_dict(progress["model"])
    with refusing("The optimizer's state cannot be loaded", "Keep it in tensors, numbers, lists and dicts"):
        by_rank = [load_tensors(saved.numpy().tobytes())["state"] for saved in progress["ranks"]]
    for owner, *states in zip([trainer.optimizer, *trainer.optimizer.banks], *by_rank, strict=True):
        with refusing(f"{path} cannot be shared among {runtime.world} ranks", f"Resume on {len(states)}"):
            state = states[runtime.rank] if len(states) == runtime.world else reshard(states, owner, runtime)
        vars(owner).update(tree_map_only(Tensor, lambda tensor: tensor.to(runtime.device), state))
    return progress["seconds"], progress["hardware"]


def resume(plan: RunPlan, trainer: Trainer) -> float:
    """Go on from where an earlier start of this run saved, if one did. Return the seconds that it had spent."""
    path = plan.folder / "progress.bin"
    if not on_rank_zero(path.exists):
        return 0.0
    seconds, hardware = load_progress(trainer, path)
    plan.hardware = hardware if plan.hardware in hardware.split(", then ") else f"{hardware}, then {plan.hardware}"
    plan.runtime.log(f"resumed step:{trainer.optimizer.steps} train_time:{1000 * seconds:.0f}ms")
    return seconds


# ---- Watching --------------------------------------------------------------------------------------------------------


@contextlib.contextmanager
def watching(plan: RunPlan, steps_taken: int) -> Iterator[Watch]:
    """A line of metrics.jsonl for each step, and on a terminal a bar. Both read only numbers that the host has."""
    is_rank_zero = plan.runtime.rank == 0
    path = plan.folder / "metrics.jsonl"
    if is_rank_zero and path.exists():  # the steps since the last save will be taken again
        path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:steps_taken]))
    layout = "training {percentage:3.0f}%|{bar}| {desc}"

    def watch(metrics: dict[str, float], progress: float) -> None:
        left = tqdm.format_interval(metrics["train_seconds"] * (1 / progress - 1)) if progress else "?"
        bar.set_description_str(f"step {metrics['step']}, loss {metrics['loss']:.3f}, {left} left", refresh=False)
        bar.update(progress - bar.n)
        with contextlib.suppress(OSError), path.open("a") as file:  # never worth a training
            print(json.dumps(metrics), file=file)

    with tqdm(total=1, bar_format=layout, miniters=0, leave=False, disable=not is_rank_zero or None) as bar:
        yield watch if is_rank_zero else lambda metrics, progress: None


# ---- Results ---------------------------------------------------------------------------------------------------------


def save_files(plan: RunPlan, files: Mapping[str, bytes | memoryview]) -> None:
    """On rank 0. A model's origin goes first, so that none is left without one. It needs its script and tokenizer."""
    script = plan.script
    beside = {
        "train_gpt.packed.py": script.packed,
        "train_gpt.readable.py": b"" if is_packed(script.readable) else script.readable,
        "tokenizer.model": plan.dataset.tokenizer_model,
    }
    write_json(plan.folder / "training.json", {"format": ORIGIN_FORMAT, **plan.origin})
    for name, content in {**files, **beside}.items():
        if content:
            write_whole(plan.folder / name, content)


def save_checkpoint(plan: RunPlan, checkpoint: Checkpoint) -> None:
    """On rank 0."""
    content = encode_checkpoint(checkpoint)
    plan.origin["training"] = {
        "checkpoint_sha256": sha256(content),
        "core_sha256": plan.script.core_sha256,
        "seed": plan.settings.run.seed,
        "train_seconds": checkpoint.train_seconds,
        "hardware": plan.hardware,
        "validation_sha256": plan.validation_sha256,
        **cast(TrainingData, plan.training_data)._asdict(),
        "log": plan.read_log(),
    }
    save_files(plan, {"checkpoint.pt": content})


def note_export(plan: RunPlan, artifact: bytes, prequant_bpb: float) -> None:
    plan.origin["export"] = {
        "artifact_sha256": sha256(artifact),
        "core_sha256": plan.script.core_sha256,
        "prequant_bpb": prequant_bpb,
        "data_sha256": sha256(plan.split.dataset_tokens()),
        "log": on_rank_zero(plan.read_log),
    }


def save_submission(plan: RunPlan, artifact: bytes) -> None:
    """The counted files."""
    script = plan.script
    on_rank_zero(lambda: save_files(plan, {"model.golf": artifact}))
    parts = f"model:{len(artifact)} code:{len(script.packed)} cap:{plan.settings.run.submission_size_cap}"
    plan.runtime.log(f"Total submission size: {len(artifact) + len(script.packed)} bytes ({parts})")
    plan.runtime.log_off_clock("saving")
    if plan.settings.run.export_checkpoint and len(artifact) > plan.room:  # a run that trained is scored all the same
        raise DoesNotFit(over_cap_message(plan))


def describe_data(plan: RunPlan) -> dict[str, Any]:
    split = plan.split
    training_data = plan.training_data._asdict() if plan.training_data else dict.fromkeys(TrainingData._fields)
    if plan.origin["training"]:  # known even if its shards were searched for another split
        training_data["train_sha256"] = plan.origin["training"]["train_sha256"]
    return {
        "full_validation": split.whole,
        "scored_documents": len(split.starts),
        "scored_tokens": split.fusion.unfused_length(split.tokens[1:]),
        "model_tokens": len(split.target_bytes),
        "scored_bytes": int(split.target_bytes.sum(dtype=np.int64)),
        **training_data,
        "doc_order_hash": sha256(np.arange(len(split.starts), dtype="<i8")),
        "data_sha256": sha256(split.dataset_tokens()),
        **describe_tokenizer(plan.dataset),
    }


def describe_tokenizer(dataset: Dataset) -> dict[str, Any]:
    prepared = dataset.manifest.get("val", {})  # only a preparation has seen the original text
    is_lossy = not is_lossless(dataset.tokenizer) if dataset.tokenizer else None
    return {
        "tokenizer_sha256": dataset.tokenizer_sha256,
        "tokenizer_lossy": bool(prepared.get("normalised")) or is_lossy,  # or re-encoded from a lossy one's tokens
        "altered_documents": prepared.get("not_round_tripping"),
        "text_sha256": prepared.get("text_sha256"),
    }


def describe_software(runtime: Runtime) -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": torch.__version__, "cuda": torch.version.cuda or "none"}
    return versions | runtime.kernel_names


def broken_limits(result: Mapping[str, Any], cap: int) -> list[str]:
    seconds = result.get("clock_limit_seconds", CONTEST_SECONDS)
    limits = {"artifact_bytes": cap, "train_seconds": seconds, "eval_seconds": seconds}
    broken = {name: limit for name, limit in limits.items() if (result[name] or 0) > limit}
    return [f"{name}:{round(result[name], 3)} limit:{limit}" for name, limit in broken.items()]


def make_result(plan: RunPlan, evaluation: Evaluation, total_seconds: float) -> dict[str, Any]:
    """The content of result.json. The figures of stages that another run did are its own, as far as they are known."""
    assert plan.metadata
    headline = plan.headline
    data = describe_data(plan)
    training = plan.origin["training"] or {}
    export = plan.origin["export"] or {}
    carried_prequant = export["prequant_bpb"] if export.get("data_sha256") == data["data_sha256"] else None
    result = {
        "format": RESULT_FORMAT,
        "val_bpb": evaluation.scores[headline].bpb,
        "val_loss": evaluation.scores[headline].loss,
        "scorer": headline,
        "scorers": {
            name: {"bpb": score.bpb, "nats": score.nats, "tokens": score.tokens, "bytes": score.bytes}
            for name, score in evaluation.scores.items()
        },
        "quantized_bpb": evaluation.quantized and evaluation.quantized.bpb,
        "eval_seconds": evaluation.seconds,
        "prequant_bpb": plan.prequant.bpb if plan.prequant else carried_prequant,
        "steps": plan.metadata.steps,
        "train_seconds": plan.checkpoint.train_seconds if plan.checkpoint else training.get("train_seconds"),
        "clock_limit_seconds": plan.clock_limit,
        "model_bytes": plan.artifact and len(plan.artifact),
        "code_bytes": len(plan.script.packed),
        "artifact_bytes": plan.artifact and len(plan.artifact) + len(plan.script.packed),
        "code_sha256": sha256(plan.script.packed),
        "core_sha256": plan.script.core_sha256,
        "source_sha256": sha256(plan.script.readable),
        "artifact_sha256": plan.artifact and sha256(plan.artifact),
        **data,
        "total_seconds": total_seconds,
    }
    return result | {
        "within_limits": not broken_limits(result, plan.settings.run.submission_size_cap),
        "hardware": plan.hardware,
        "software": describe_software(plan.runtime),
        "settings": plan.settings.variables(),
        "origin": {
            stage: fields and {name: value for name, value in fields.items() if name != "log"}
            for stage, fields in plan.origin.items()
        },
    }


def document_totals(plan: RunPlan, evaluation: Evaluation) -> bytes:
    """Each document's bytes, and its nats under each scorer and at each stage that this run scored."""
    scores = {**evaluation.scores, "prequant": plan.prequant, "quantized": evaluation.quantized}
    totals: dict[str, Any] = {"bytes": np.add.reduceat(plan.split.target_bytes, plan.split.starts, dtype=np.float64)}
    totals |= {name: score.by_document for name, score in scores.items() if score}
    buffer = io.BytesIO()
    np.savez(buffer, **totals)
    return buffer.getvalue()


def write_results(plan: RunPlan, evaluation: Evaluation, total_seconds: float) -> dict[str, Any]:
    """On rank 0."""
    run = plan.settings.run
    result = make_result(plan, evaluation, total_seconds)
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
    save_files(plan, {"documents.npz": document_totals(plan, evaluation)})
    if plan.artifact:
        write_json(plan.folder / "submission.json", submission)
    write_json(plan.folder / "result.json", result)  # last, since it marks a finished run
    for name in ("unfinished", "progress.bin"):
        (plan.folder / name).unlink(missing_ok=True)
    return result


def key_value_line(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}:{value}" for name, value in values.items())


def log_final_score(plan: RunPlan, result: Mapping[str, Any]) -> None:
    for limit in broken_limits(result, plan.settings.run.submission_size_cap):
        plan.runtime.log(f"over_limit {limit}")
    label = "final" if plan.split.whole else "final_subset"
    if not plan.artifact:
        checkpoint = plan.settings.run.export_checkpoint or plan.folder / "checkpoint.pt"
        plan.runtime.log(f"prequant_only val_bpb:{result['val_bpb']:.8f} files:{plan.folder}")
        plan.runtime.log(f"note: To export and score it, put EXPORT_CHECKPOINT={checkpoint} in PREQUANT_ONLY's place.")
        return
    # In the words that the contest's reviewers search logs for.
    plan.runtime.log(f"total_eval_time:{result['eval_seconds']:.1f}s")
    exact = "val_loss:{val_loss:.8f} val_bpb:{val_bpb:.8f}".format(**result)
    plan.runtime.log(f"{label}_{plan.settings.export.quantizer}_roundtrip_exact {exact}")
    score = "scorer:{scorer} val_loss:{val_loss:.8f} val_bpb:{val_bpb:.8f} artifact_bytes:{artifact_bytes}"
    clocks = ("train_seconds", "eval_seconds", "total_seconds")
    times = key_value_line({name: f"{result[name]:.1f}" for name in clocks if result[name]})
    plan.runtime.log(f"{label} {score.format(**result)} {times} files:{plan.folder}")


def over_cap_message(plan: RunPlan) -> str:
    return (
        f"Code plus model is {len(plan.artifact or b'') - plan.room} bytes over the cap of "
        f"{plan.settings.run.submission_size_cap}. Export the checkpoint again, with EXPORT_CHECKPOINT "
        "and a larger cap or, under int6, larger MLP_, ATTN_ or EMBED_CLIP_SIGMAS."
    )


def execute_run(plan: RunPlan) -> dict[str, Any]:
    """The last checks, the pipeline, and the results."""
    started = time.perf_counter()
    settings = plan.settings
    runtime = plan.runtime
    heading = {"run_id": settings.run.run_id, "headline_scorer": plan.headline, "hardware": plan.hardware}
    runtime.log(key_value_line(heading | {"data": plan.dataset.folder}))
    runtime.log_off_clock("checking_files")
    choose_kernels(settings, runtime)
    runtime.log(key_value_line({**describe_software(runtime), "score_dtype": runtime.score_dtype}))
    data = describe_data(plan)
    runtime.log(key_value_line(data | {"code_sha256": sha256(plan.script.packed)}))
    runtime.log(f"val_tokens:{data['scored_tokens']}")
    if data["tokenizer_lossy"] and data["altered_documents"] != 0:
        runtime.log("note: The tokenizer is lossy: the score is for the normalised text, and not for the original.")
    if plan.dataset.hosted_val_tokens and not (plan.split.whole or settings.run.val_docs or settings.run.val_tokens):
        runtime.log(
            f"note: The manifest gives {plan.dataset.hosted_val_tokens} validation tokens, so this is a subset."
        )
    runtime.log(key_value_line(settings.variables()))
    if not plan.artifact:
        check_export(settings, plan.checkpoint, plan.room)
    runtime.log_off_clock("checking_kernels")
    if not (plan.artifact or plan.checkpoint):
        has_budget = settings.train.max_wallclock_seconds and not settings.run.min_steps
        if has_budget and not runtime.on_gpu and settings.train.train_batch_tokens > MOST_CPU_BATCH_TOKENS:
            raise DoesNotFit("There is no GPU, and TRAIN_BATCH_TOKENS is too large for a CPU. PRESET=demo suits a CPU.")
        on_rank_zero(lambda: check_model(settings.model, runtime))
        on_rank_zero(lambda: check_disk(settings, plan.folder))
        rehearse(plan)
        runtime.release_memory()
        runtime.log_off_clock("rehearsal")

    evaluation = run_pipeline(plan)

    result = on_rank_zero(lambda: write_results(plan, evaluation, time.perf_counter() - started))
    log_final_score(plan, result)
    if plan.artifact and len(plan.artifact) > plan.room:
        raise RunError(f"{over_cap_message(plan)} The files are kept.")
    return result


def report_error(error: RunError, plan: RunPlan | None) -> None:
    message = f"error: {error}" + " The same command continues the run." * isinstance(error, Interrupted)
    with contextlib.suppress(OSError):  # the terminal may be what has gone
        print(message, file=sys.stderr, flush=True)
    if plan:
        with contextlib.suppress(OSError):
            plan.runtime.add_to_log(message)


def main() -> int:
    if {"-h", "--help"} & set(sys.argv[1:]):  # as an installed command, which is not __main__
        answer_at_once()
    for kind in stop_signals():
        signal.signal(kind, signal.default_int_handler)
    plan = None
    status = 0
    try:
        try:
            device = Runtime.connect()
            if sys.argv[1:]:
                raise UserError(f"Unexpected argument {sys.argv[1]}. Settings are environment variables; see --help.")
            plan = plan_run(os.environ, device)
            execute_run(plan)
        except RunError as error:  # raised on every rank alike
            status = error.status
            if os.environ.get("LOCAL_RANK", "0") == "0" or not dist.is_initialized():
                report_error(error, plan)
        if dist.is_initialized():
            gather(None)  # torchrun kills the other ranks as soon as one fails, so let the message out first
            dist.destroy_process_group()
    except (KeyboardInterrupt, OSError, RuntimeError) as error:  # on this rank alone, which must wait for no other
        if isinstance(error, RuntimeError) and not dist.is_initialized():
            raise
        with deferred_signals():
            cause = " ".join(str(error).split()) or "Stopped by a signal"
            if isinstance(error, RuntimeError):  # gloo has no class of its own for a lost rank
                traceback.print_exc()
                cause = "This rank failed as shown above, or lost touch with another"
            report_error(Interrupted(f"{cause}."), plan)
            os._exit(1)
    return status


# ======================================================================================================================
# 17. The interface to golf
# ======================================================================================================================

# All that golf imports from the script that it is installed with. It executes a run's own copy through Interface alone.
__all__ = [
    "Interface",
    *("RunError", "UserError", "DoesNotFit", "Interrupted"),
    # Settings
    *("DECLARED", "SCORER_SWITCHES", "Settings", "RunSettings", "requested_variables", "make_settings"),
    # Data
    *("BOS", "SHARD_MAGIC", "SHARD_HEADER_BYTES", "Dataset", "open_dataset", "load_validation", "Split", "Score"),
    *("MarkerFusion", "check_ids_are_free", "token_spellings", "is_lossless"),
    *("ValidationIndex", "search_shards", "TrainingData", "MOST_LEAKED_DOCUMENTS", "MOST_LEAKED_TEXT"),
    # Stored files
    *("decode_checkpoint", "decode_artifact", "pack_artifact", "trellis_codes", "even_bins", "counted_script"),
    *("CONTEST_SECONDS", "broken_limits", "write_whole", "sha256"),
    # Processes
    *("usable_cores", "stop_signals", "end_with_parent"),
    # For `golf preflight` alone, which makes a real run and times the steps of its evaluation
    *("Runtime", "gather", "on_rank_zero", "own_cgroups", "system_number", "RunPlan", "plan_run", "execute_run"),
    *("GPT", "Evaluator", "Observations", "Span", "plan_schedule", "plan_phase_rows", "activation_bytes"),
    "document_bytes",
]


class Interface:
    """All that golf asks of a counted script, to prove or audit its score. One object makes one pass over a text.

    A counted script outlives the golf that it came with, so only arrays, tensors and plain values cross here. Any name
    in the rest of the script may change. A change here raises VERSION, since stored proofs are decoded through it.
    """

    VERSION = 1
    error = RunError  # its `status` is 2 for a user's mistake
    # The audit trains in small with `main`, and watches the model's forward, logits and summed_loss, and `evaluate`.
    main = staticmethod(main)
    model_class = GPT
    evaluator_class = Evaluator

    def __init__(
        self,
        artifact: bytes | None,
        variables: Mapping[str, Any],
        spellings: Sequence[bytes],
        inspector: Inspector | None = None,
        device: torch.device | None = None,
    ) -> None:
        """`variables` are all the settings, by name. Without an artifact the model is untrained.

        Without a device it picks one, and sets up the process's threads, memory and ranks as a run does.
        """
        settings = make_settings(variables)
        runtime = Runtime(settings.run, device or Runtime.connect())
        self.device = runtime.device
        if artifact:
            metadata, _, weights = decode_artifact(artifact)
        else:
            metadata = ModelMetadata(settings.stored(), None, steps=0, looped=True)
            weights = GPT(settings.model, torch.float32, Kernels()).state_dict()
        model = load_model(metadata, weights, runtime)
        self.evaluator = Evaluator(model, metadata.looped, settings, runtime, spellings, inspector=inspector)
        self.model = self.evaluator.model
        self.chunks = self.evaluator.chunks  # () -> each chunk's first, begin and end
        self.phase_ends = self.evaluator.phase_ends
        self.learns = settings.score.ttt_enabled

    def evaluate(self, tokens: np.ndarray) -> Losses:
        """In batches, as a run does."""
        return self.evaluator.evaluate(Split(tokens, np.ones(len(tokens) - 1, np.uint16)))

    def scorers(self, capacity: int) -> Callable[[np.ndarray, np.ndarray, bool, Tensor], Losses]:
        """The scorers alone, as a function of a Span's three fields and the model's ln p [n, V]."""
        scorers = self.evaluator.make_scorers(capacity)
        return lambda tokens, targets, advance, log_probs: scorers.score(Span(tokens, targets, advance), log_probs)

    def reader(self, document: int) -> DocumentReader:
        """The model on one document, with `predict`, `predict_next` and, if it learns, `learn`."""
        return DocumentReader(self.evaluator, [document])

    def end_phase(self, tokens: np.ndarray) -> None:
        """Once a reader has finished the last document of the phase."""
        adapters = cast(Adapters, self.evaluator.adapters)
        self.evaluator.end_phase(tokens, adapters.weights[0, : adapters.a_numel].clone())

    def run(self, environ: Mapping[str, str]) -> None:
        """A whole run with these variables, scored with this object's model and inspector in the place of its own."""
        own = self.evaluator
        plan = plan_run(environ, self.device)
        plan.make_evaluator = lambda model, looped, settings, runtime, spellings: Evaluator(
            own.model, looped, settings, runtime, spellings, own.inspector
        )
        execute_run(plan)


SPLICED_FILES: tuple[str, ...] = ()


if __name__ == "__main__":
    gc.freeze()  # the collector need never visit the libraries' objects again, not even at the exit
    sys.exit(main())
