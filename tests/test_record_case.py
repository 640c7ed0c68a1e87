"""A record argues its case: its gain, what it changes of the stock script, and how to make its data."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import SCRIPT
from test_kit_runs import WHO
from test_kit_runs import copy_run as copy_run
from test_paired import BASE, IDEA, write_logs
from test_paired import arm as arm
from watched import golf as golf

import train_gpt as tg
from golf.reporting import changes, stock

STOCK = SCRIPT.read_bytes()
LN_SCALE = b"    ln_scale: bool = setting(True,"
EDITED = STOCK.replace(LN_SCALE, b'    bigram_file: str = setting("", "New")\n' + LN_SCALE.replace(b"True", b"False"))


def recorded(golf, *words):
    shutil.rmtree("out", ignore_errors=True)
    said = golf("record", *words, *WHO, "--out", "out")
    return (
        said,
        " ".join(Path("out/README.md").read_text().split()),
        json.loads(Path("out/submission.json").read_text()),
    )


def test_the_gain_and_its_p_are_those_of_compare(golf, arm):
    baseline = Path(arm("ACME", BASE, settings={"MIN_LR": 0.5})).resolve()
    said = golf("compare", baseline, arm("idea", IDEA))
    any_gain, enough = re.search(r"paired p: (\S+) for any gain, (\S+) for", said).groups()
    _, readme, entry = recorded(golf, "idea", "--baseline", baseline)
    assert "The baseline is this script, with MIN_LR=0.5. Its BPB is 1.07000" in readme and "is **met**" in readme
    assert (
        "**+0.00520 BPB**" in readme and f"by seed, the one-sided p is {any_gain} for any gain, and {enough}" in readme
    )
    claim = entry["baseline"]
    assert list(claim["seed_bpbs"].values()) == pytest.approx(BASE) and f"seed 3 scores {BASE[2]:.5f}." in readme
    assert (claim["gain_bpb"], f"{claim['p_value']:.3g}", claim["rule_met"]) == (pytest.approx(0.0052), enough, True)
    assert not any(b"ACME" in path.read_bytes() for path in Path("out").rglob("*.*"))
    assert f"paired p: {any_gain} for any gain, {enough} for" in golf("compare", "out/baseline", "out")


def test_no_gain_is_claimed_without_a_verdict(golf, arm):
    write_logs(Path("records/track_10min_16mb/2026-04-01_Theirs"), [1.2])
    said, readme, entry = recorded(golf, arm("idea", IDEA), "--baseline", *Path().glob("records/*/*/*.log"))
    assert "A has one seed" in said and "is the record 2026-04-01_Theirs" in readme and "no gain is claimed" in readme
    assert not {"gain_bpb", "p_value", "rule_met"} & entry["baseline"].keys()
    assert not Path("out/baseline").exists()


@pytest.fixture
def commit(tmp_path, monkeypatch):
    """Commits files to a checkout that stands in for the user's."""
    folder = tmp_path / "checkout"
    folder.mkdir()
    monkeypatch.setattr(tg, "__file__", str(folder / "train_gpt.py"))

    def call(**files):
        for name, content in files.items():
            (folder / name).write_bytes(content)
        for words in ("init", "add .", "-c user.name=A -c user.email=a@example.org commit --no-gpg-sign -m change"):
            subprocess.run(["git", *words.split()], cwd=folder, check=True, capture_output=True)

    return call


@pytest.fixture
def idea(copy_run):
    settings = {"LN_SCALE": False, "BIGRAM_FILE": "/home/ACME/bigrams"}
    folder = copy_run("idea", source_sha256=tg.sha256(EDITED), settings=settings)
    (folder / "train_gpt.readable.py").write_bytes(EDITED)
    return folder


def test_a_committed_idea_is_set_against_the_release(golf, commit, idea):
    commit(**{"train_gpt.py": b"older", "CHANGELOG.md": b"0.1"})
    commit(**{"train_gpt.py": STOCK, "CHANGELOG.md": b"0.2"})
    commit(**{"train_gpt.py": EDITED})
    _, readme, entry = recorded(golf, idea, "--non-record")
    assert "which are in ModelSettings.bigram_file, ModelSettings.ln_scale." in readme
    assert "| LN_SCALE | True | False | Divide the normed inputs" in readme
    assert "| BIGRAM_FILE | (not declared) | (not-published) | - |" in readme
    assert re.search("The preset smoke changes these too: .*MODEL_DIM=32", readme)
    assert "ACME" not in readme + json.dumps(entry)
    subprocess.run(["git", "apply", "--check", "-R", "-p0", "train_gpt.diff"], cwd="out", check=True)
    assert "The script is the same" in recorded(golf, idea, "--non-record", "--stock", "HEAD")[1]


def test_without_a_reference_no_sameness_is_claimed(golf, commit, idea):
    commit(**{"train_gpt.py": EDITED, "CHANGELOG.md": b"0.2"})  # as in a shallow clone of the user's fork
    said, readme, _ = recorded(golf, idea, "--non-record")
    assert "--stock" in said and "the code was not compared" in readme and "is the same" not in readme
    assert "ModelSettings.ln_scale" in recorded(golf, idea, "--non-record", "--stock", SCRIPT)[1]
    for wrong, message in {"nowhere": "neither a file nor", idea / "train_gpt.packed.py": "a readable"}.items():
        assert message in golf("record", idea, "--non-record", "--stock", wrong, status=2)


def test_every_default_can_be_read_from_the_scripts_text():
    assert stock.declared_defaults(STOCK) == tg.Settings().variables()


def test_optional_files_are_no_edit_of_the_script():
    source = tg.counted_script(("int6.py", "ppm.py")).readable
    assert changes.spliced_files(source) == ["int6.py", "ppm.py"] and not changes.unified_diff(STOCK, source)


def test_the_record_alone_makes_its_data_again(golf, smoke_run, data, tmp_path):
    recorded(golf, smoke_run.folder, "--non-record")
    shutil.copy(data.parents[2] / "docs.jsonl", "out")
    commands = re.findall(r"^    (prepare_caseops_data.*)", Path("out/README.md").read_text(), re.MULTILINE)
    # With -S and no PATH, an editable install of this project is out of reach, and the libraries are not.
    libraries = os.pathsep.join(path for path in sys.path if Path(path).name.endswith("-packages"))
    python = f'python() {{ PYTHONPATH="$PYTHONPATH:{libraries}" "{sys.executable}" -S "$@"; }}'
    subprocess.run(["bash", "-ec", "\n".join(["PATH=", python, *commands]) + " --workers 1"], cwd="out", check=True)
    (manifest,) = tmp_path.glob("out/data/datasets/*/manifest.json")
    assert manifest.read_bytes() == (data / "manifest.json").read_bytes()


def test_stretched_clocks_break_no_limit_and_make_no_contest_record(golf, arm):
    runs = arm("runs", IDEA, train_seconds=4700.0, clock_limit_seconds=4800)
    _, readme, entry = recorded(golf, runs)
    assert entry["track"] == "non_record_16mb" and "over a limit" not in readme
    assert entry["non_record_reasons"] == ["Every run had 4,800 s on each clock, not the contest's 600 s."]
