"""Validation text is found in training text by its content: preparation drops it, and a run on other shards stops."""

import json
import random
import textwrap

import numpy as np
import pytest
from support import planned_run, prepare, write_jsonl, write_shard

import train_gpt as tg
from golf.preparing.tokenizer import Tokenizer

RNG = random.Random(0)
WORDS = ["".join(RNG.choices("etaoinshrdlu", k=RNG.randint(2, 8))) for _ in range(2000)]


def prose(words):
    return ". ".join(" ".join(RNG.choices(WORDS, k=20)).capitalize() for _ in range(words // 20))


VAL = [prose(400) for _ in range(8)]
TRAIN = [prose(400) for _ in range(40)]
FOOTER = prose(300)
COPIES = {
    "ends in a newline": lambda text: [text + "\n"],
    "has a header and a footer": lambda text: [f"{TRAIN[0]}\n\n{text}\n\n{TRAIN[1]}"],
    "is cut short": lambda text: [text[: len(text) * 2 // 3]],
    "has every 25th word changed": lambda text: [" ".join(w if n % 25 else "x" for n, w in enumerate(text.split()))],
    "is wrapped at 40 columns": lambda text: [textwrap.fill(text, 40)],
    "is in capitals": lambda text: [text.upper()],
    "is cut into sentences": lambda text: text.split(". "),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    docs = write_jsonl(folder / "docs.jsonl", TRAIN)
    return prepare(folder, "--docs", docs, "--vocab-size", 600) / "tokenizer.model"


def prepared(tmp_path, train, val, *options):
    docs, val = write_jsonl(tmp_path / "docs.jsonl", train), write_jsonl(tmp_path / "val.jsonl", val)
    folder = prepare(tmp_path / "out", "--docs", docs, "--val", val, *options)
    return folder, json.loads((folder / "manifest.json").read_text())["train"]["dropped_as_validation"]


def searched(tmp_path, tokenizer, train, val):
    """What a run finds in shards of other origin."""
    encode = Tokenizer(tokenizer.read_bytes()).encode_validation
    write_shard(tmp_path / "bare/fineweb_train_000000.bin", np.concatenate([encode(text).tokens for text in train]))
    write_shard(tmp_path / "bare/fineweb_val_000000.bin", np.concatenate([encode(text).tokens for text in val]))
    write_shard(tmp_path / "bare/fineweb_val_bytes_000000.bin", np.concatenate([encode(text).sizes for text in val]))
    return planned_run(tmp_path / "run", DATA_PATH=tmp_path / "bare", TOKENIZER_PATH=tokenizer).training_data


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_is_dropped_or_stops_the_run(tokenizer, tmp_path, monkeypatch, name, sampled):
    if sampled:  # as the contest's split is: a third of the shingles
        monkeypatch.setattr(tg, "UNSAMPLED_TOKENS", 3600)
    copies = [copy for text in VAL[:4] for copy in COPIES[name](text)]
    folder, dropped = prepared(tmp_path, TRAIN + copies, VAL, "--sp", tokenizer)
    assert dropped >= (0.9 if sampled else 1) * len(copies) >= 0.9 * dropped
    assert planned_run(tmp_path / "run", DATA_PATH=folder).training_data[1:] == (0, 0)
    with pytest.raises(tg.UserError, match="4 of 8 validation documents are also in the training shards"):
        searched(tmp_path, tokenizer, TRAIN + copies, VAL)


def test_a_third_of_each_document_is_a_wrong_split_too(tokenizer, tmp_path):
    thirds = [text[: len(text) // 3] + other for text, other in zip(VAL, TRAIN, strict=False)]
    with pytest.raises(tg.UserError, match=r"0 of 8 validation documents .* and 3\d\.\d% of the validation text"):
        searched(tmp_path, tokenizer, thirds, VAL)


def test_a_small_share_is_reported(tokenizer, tmp_path):
    found = searched(tmp_path, tokenizer, [*TRAIN, TRAIN[0] + VAL[0][:900]], VAL)
    assert found.leaked_documents == 0 and found.leaked_share == pytest.approx(900 / len("".join(VAL)), rel=0.1)


def test_boilerplate_and_quotations_drop_nothing_and_stop_nothing(tokenizer, tmp_path):
    quoting = [f"{text} {VAL[n % 8][100 * (n // 8) :][:120]} {FOOTER}" for n, text in enumerate(TRAIN)]
    val = [f"{text} {FOOTER}" for text in VAL]
    assert prepared(tmp_path, quoting, val, "--sp", tokenizer)[1] == 0
    assert searched(tmp_path, tokenizer, quoting, val)[1:] == (0, 0)


def test_short_text_files_are_the_json_lines_that_end_in_a_newline(tokenizer, tmp_path):
    (tmp_path / "val").mkdir()
    for word in WORDS[:4]:
        (tmp_path / "val" / f"{word}.txt").write_text(f"Only {word}\n")
    docs = write_jsonl(tmp_path / "docs.jsonl", [*(f"Only {word}\n" for word in WORDS[:4]), "other text"])
    folder = prepare(tmp_path / "out", "--docs", docs, "--val", tmp_path / "val", "--sp", tokenizer)
    assert json.loads((folder / "manifest.json").read_text())["train"]["documents"] == 1


def test_copies_do_not_shape_a_new_tokenizer(tmp_path):
    models = [
        (prepared(tmp_path, train, VAL, "--vocab-size", 400)[0] / "tokenizer.model").read_bytes()
        for train in (TRAIN, [f"Copied: {text}" for text in VAL] + TRAIN)
    ]
    assert models[0] == models[1]
