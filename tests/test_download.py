"""The real Hub client against a loopback server with the layout of the hosted data sets."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from support import ROOT, Run, checked_job, launch, prepare, story_documents, write_jsonl

from golf.prepare.dataset import CONTEST_DATASET

CASEOPS = "romeerp/parameter-golf-caseops-v1"
TOKENIZER = "fineweb_8192_bpe_lossless_caps_caseops_v1_reserved.model"
SHARDS = f"datasets/datasets/{CONTEST_DATASET}"


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files`, or what `server.instead` holds for a path: other content, or None to refuse it."""

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        folder = path.removeprefix(f"/api/datasets/{hub.repository}/tree/main/")
        name = path.removeprefix(f"/datasets/{hub.repository}/resolve/main/")
        entries = [self.entry(file) for file in hub.files if file.rpartition("/")[0] == folder]
        body = json.dumps(entries).encode() if entries else hub.instead.get(name, hub.files.get(name))
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("ETag", f'"{hashlib.sha256(body or b"").hexdigest()}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if self.command == "GET" and body:
            hub.fetched += [] if entries else [name.rpartition("/")[2]]
            self.wfile.write(body)

    do_HEAD = do_GET

    def entry(self, path):
        content = self.server.files[path]
        lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
        return {"type": "file", "path": path, "size": len(content), "oid": "b" * 40, "lfs": lfs}

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(data, tmp_path):
    docs = write_jsonl(tmp_path / "docs.jsonl", story_documents(60))
    source = prepare(tmp_path / "source", "--docs", docs, "--sp", data / "tokenizer.model", "--shard-tokens", 2000)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repository, server.instead, server.fetched = CASEOPS, {}, []
        server.files = {f"{SHARDS}/{path.name}": path.read_bytes() for path in source.glob("*.bin")}
        server.files[f"datasets/tokenizers/{TOKENIZER}"] = (data / "tokenizer.model").read_bytes()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def download(hub, tmp_path):
    def run(*options, name="caseops", **variables):
        loopback = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        private = {"HF_HOME": tmp_path / "hf", "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1, "HF_HUB_DISABLE_TELEMETRY": 1}
        variables = loopback | private | {"HF_HUB_OFFLINE": 0} | variables
        return launch(ROOT / "prepare_caseops_data.py", 1, tmp_path, ["--download", name, *options], **variables)

    return run


def test_after_a_download_a_bare_run_finds_the_data(download, tmp_path):
    done = download("--train-shards", "2")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "tokenizers" / TOKENIZER).exists()
    assert len(list(tmp_path.glob(f"data/datasets/{CONTEST_DATASET}/fineweb_train_*.bin"))) == 2
    assert launch(cwd=tmp_path, ITERATIONS=1).returncode == 0
    (run,) = map(Run, tmp_path.glob("runs/*"))
    assert run.result["scored_bytes"] == sum(len(text.encode()) for text in story_documents(3))


def test_the_tokenizer_can_be_fetched_alone(download, hub, tmp_path):
    assert download("--tokenizer-only").returncode == 0 and hub.fetched == [TOKENIZER]
    assert (tmp_path / "tokenizers" / TOKENIZER).read_bytes() == hub.files[f"datasets/tokenizers/{TOKENIZER}"]


@pytest.mark.parametrize("fault", ["refused", "corrupted"])
def test_a_failed_download_keeps_the_old_set_and_resumes(download, hub, tmp_path, fault):
    assert download("--train-shards", "1").returncode == 0
    manifest, last = tmp_path / "data/datasets" / CONTEST_DATASET / "manifest.json", "fineweb_train_000002.bin"
    before = manifest.read_text()
    hub.instead = {f"{SHARDS}/{last}": None if fault == "refused" else hub.files[f"{SHARDS}/{last}"][:-2] + b"\7\7"}
    done = download("--train-shards", "3")
    assert done.returncode == 2 and "Run the same command again" in done.stderr and manifest.read_text() == before
    hub.instead, hub.fetched = {}, []
    assert download("--train-shards", "3").returncode == 0
    assert hub.fetched == [last] and last in manifest.read_text()


def test_what_the_client_passes_over_in_silence_is_refused(download, hub):
    assert download("--tokenizer-only").returncode == 0
    offline = download(HF_HUB_OFFLINE=1)
    assert offline.returncode == 2 and f"Cannot fetch from {CASEOPS}" in offline.stderr
    assert "--train-shards 99 is more than the" in download("--train-shards", "99").stderr
    del hub.files[f"{SHARDS}/fineweb_val_bytes_000000.bin"]
    assert "does not hold fineweb_val_bytes_000000.bin" in download().stderr


def test_the_plain_1024_data_set(download, hub, outside, tmp_path):
    hub.repository, contest = "willdepueoai/parameter-golf", outside / "contest"
    hub.files = {f"datasets/datasets/fineweb10B_sp1024/{p.name}": p.read_bytes() for p in contest.glob("sp1024/*")}
    hub.files["datasets/tokenizers/fineweb_1024_bpe.model"] = (contest / "fineweb_1024_bpe.model").read_bytes()
    hub.files["datasets/manifest.json"] = (contest / "manifest_sp1024.json").read_bytes()
    assert download(name="sp1024").returncode == 0
    job = checked_job(tmp_path / "run", DATA_PATH=tmp_path / "data", VAL_DOCS=0, VAL_TOKENS=0)
    assert (job.settings.model.vocab_size, job.split.target_bytes.sum()) == (1024, 2_504_867)
