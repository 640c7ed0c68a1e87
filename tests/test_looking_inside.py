"""A record that can be checked where it lies, and golf inspect and sample."""

import html.parser
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from proof_support import golf, subject_of
from support import ROOT, prepare, run_here, story_documents, write_jsonl
from test_prepare import random_texts

import prepare_caseops_data
import train_gpt as tg
from golf.preparing.tokenizer import Tokenizer
from golf.proving import files
from golf.proving.claims import claim_verdicts
from golf.reporting.inspect import token_texts
from golf.runs import Run, find_runs

HOSTILE = 'Café 😀 <script>alert("x")</script> & </div><img src=x onerror=alert(1)>\n  NASA iPhone'
OPTIONS = {"NUM_LAYERS": 1, "NUM_LOOPS": 0, "ITERATIONS": 150, "VAL_DOCS": 0, "VAL_TOKENS": 0, "RUN_ID": "<b>run"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with docs.jsonl, data/ and run/."""
    folder = tmp_path_factory.mktemp("inside")
    docs = write_jsonl(folder / "docs.jsonl", [HOSTILE, *story_documents(200)])
    prepare(folder / "data", "--docs", docs, "--val-docs", 6, "--vocab-size", 400)
    run_here(folder / "run", DATA_PATH=folder / "data", **OPTIONS)
    return folder


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.documents, self.is_inside = [], [], False
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if ("class", "document") in attributes:
            self.documents.append({"text": "", "titles": []})
            self.is_inside = True
        elif self.is_inside:
            self.documents[-1]["titles"].append(dict(attributes)["title"])

    def handle_endtag(self, tag):
        self.is_inside &= tag != "div"

    def handle_data(self, text):
        if self.is_inside:
            self.documents[-1]["text"] += text


def test_the_page_shows_the_text_as_text_with_the_runs_own_bits(made, tmp_path, capsys):
    golf(capsys, "inspect", made / "run", "--out", tmp_path / "page.html", "--tokens", 10, "--documents", "0,5")
    page = Page(tmp_path / "page.html")
    assert [shown["text"] for shown in page.documents] == [HOSTILE, story_documents(5)[4]]
    assert not any(tag == "script" or "href" in attributes for tag, attributes in page.tags)
    assert [attributes["src"][:5] for tag, attributes in page.tags if tag == "img"] == ["data:"] * 2
    assert "<b>run" not in (tmp_path / "page.html").read_text(encoding="utf-8")
    run = Run.open(made / "run")
    bits, _, by_mixer = np.array([re.findall(r"[-+]?[\d.]+", title) for title in page.documents[1]["titles"]], float).T
    control, mixer = (run.documents(scorer)[0][5] / math.log(2) for scorer in ("control", "mixer"))
    rounding = 4 * 0.01 * math.sqrt(len(bits) / 12)  # four deviations of a sum of titles that are rounded to 0.01
    assert (bits.sum(), by_mixer.sum()) == pytest.approx((mixer, control - mixer), abs=rounding)
    assert "documents 0 to 5" in golf(capsys, "inspect", made / "run", "--documents", 6, status=2)


def test_a_document_that_is_cut_is_marked_and_keeps_its_own_bpb(made, tmp_path, capsys):
    def page_of(folder, *options):
        golf(capsys, "inspect", folder, "--out", tmp_path / "page.html", *options)
        return (tmp_path / "page.html").read_text(encoding="utf-8")

    nats, sizes = Run.open(made / "run").documents("mixer")
    heading = re.search(r"Document 0 <small>(.*?)<", page_of(made / "run", "--tokens", 10))[1]
    assert (
        f"{nats[0] / math.log(2) / sizes[0]:.3f} BPB on the whole" in heading and "cut here to the first 10" in heading
    )

    cut = run_here(tmp_path / "cut", DATA_PATH=made / "data", EVAL_ARTIFACT=made / "run/model.golf", VAL_TOKENS=120)
    page = page_of(cut.folder, "--documents", "0,1")
    assert re.findall(r"BPB on (the \w+)", page) == ["the whole", "the part"] and page.count(", cut</td>") == 1


def test_a_run_of_the_first_release_gives_a_sample(capsys):
    stored = ROOT / "tests" / "format1"
    text = golf(capsys, "sample", stored, "--prompt", "The", "--tokens", 20, "--temperature", 0)
    assert text.startswith("The") and len(text) > 10


def test_a_run_outlives_its_data_through_its_copy_of_the_tokenizer(tmp_path, capsys):
    def prepared(texts):
        docs = write_jsonl(tmp_path / "docs.jsonl", texts)
        return prepare(tmp_path / "data", "--docs", docs, "--val-docs", 2, "--vocab-size", 400)

    data = prepared(story_documents(200))
    run = run_here(tmp_path / "run", DATA_PATH=data, NUM_LAYERS=1, NUM_LOOPS=0, ITERATIONS=2).folder
    tokenizer = (data / "tokenizer.model").read_bytes()
    prepared([text[::-1] for text in story_documents(200)])
    assert golf(capsys, "sample", run, "--prompt", "The river", "--tokens", 3).startswith("The river")
    golf(capsys, "record", run, "--non-record", "--out", tmp_path / "record")
    assert (tmp_path / "record" / "tokenizer.model").read_bytes() == tokenizer
    assert f"The data that {run} scored is not at" in golf(capsys, "inspect", run, status=2)


def test_the_tokens_texts_add_up_to_any_document(data):
    tokenizer = Tokenizer((data / "tokenizer.model").read_bytes())
    spellings = tg.token_spellings(tokenizer.processor)
    for text in random_texts(500):
        assert "".join(token_texts(tokenizer.encode_training(text).tokens, spellings, True)) == text


def test_a_sample_continues_its_prompt_in_the_corpuss_words(made, capsys):
    def sample(*options):
        return golf(capsys, "sample", made / "run", "--prompt", "The NASA iPhone", "--tokens", 150, *options)

    text = sample("--seed", 1, "--temperature", 0.5)
    words = re.findall(r"\w+", text)
    assert text.startswith("The NASA iPhone") and not re.search("[\ue001-\ue004]", text)
    assert np.isin(words, re.findall(r"\w+", " ".join(story_documents(50)))).mean() > 0.6 and len(words) > 8
    assert sample("--seed", 1, "--temperature", 0.5) == text != sample("--seed", 2, "--temperature", 0.5)
    assert sample("--temperature", 0) == sample("--temperature", 0)


def test_a_record_holds_all_that_merging_and_checking_need(made, tmp_path, capsys, monkeypatch):
    run = shutil.copytree(made / "run", tmp_path / "run")
    record = tmp_path / "record"
    golf(capsys, "audit", run)
    golf(capsys, "record", run, "--weights", "--validation", "--out", record)
    entry = json.loads((record / "submission.json").read_text())
    readme = (record / "README.md").read_text()
    assert "mixer" in entry["blurb"] and "Muon" in entry["technique_summary"] and "cuda_version" in entry
    assert all(part in readme for part in ("## Method", "## Credits", "Each passed `golf audit`", "flash_attn_3"))
    assert "Why the score is legal" in readme
    assert all(path.read_bytes().decode() for path in record.glob("*.py"))
    log = (record / "train_seed1337.log").read_text()
    assert f"\nval_tokens:{entry['scored_tokens']}\n" in log and "\ntotal_eval_time:" in log
    assert re.search(rf"^final_\w+_roundtrip_exact val_loss:\S+ val_bpb:{entry['val_bpb']:.8f}$", log, re.MULTILINE)

    monkeypatch.chdir(record)
    shutil.copy(made / "docs.jsonl", record)
    assert prepare_caseops_data.main(shlex.split(re.search(r"    prepare_caseops_data (.*)", readme)[1])) == 0
    remade = json.loads(next(record.glob("data/datasets/*/manifest.json")).read_text())
    assert remade == json.loads((record / "data_recipe.json").read_text())["manifest"]

    monkeypatch.setattr(
        tg,
        "find_shard_folder",
        lambda path, find=tg.find_shard_folder: find(path) if made not in path.parents else 1 / 0,
    )
    submitted = (record / "seed1337" / "audit.json").read_bytes()
    for command in re.findall(r"^    golf (.*)", readme, re.MULTILINE):
        assert "passed" in golf(capsys, *command.split(), *["--tokens", 100] * command.startswith("prove"))
    assert (record / "seed1337" / "audit.json").read_bytes() == submitted


def test_the_shipped_record_agrees_with_its_files_and_its_audit():
    (shipped,) = ROOT.glob("records/*/*Demo*")
    subject = subject_of(shipped / "seed42")
    assert all(verdict.passed for verdict in (files.byte_total(subject), *files.limits(subject.run)))
    assert subject.run.audit()["passed"]
    claims = claim_verdicts(shipped, find_runs([shipped]))
    assert {claim.name: claim.passed for claim in claims} == {"submission": True, "baseline": True}


def test_a_notebooks_backend_does_not_stop_a_plot(made, tmp_path):
    environ = os.environ | {"MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    command = [sys.executable, "-m", "golf", "plot", made / "run", "--out", tmp_path / "plot.png"]
    subprocess.run(command, env=environ, cwd=ROOT, check=True)
