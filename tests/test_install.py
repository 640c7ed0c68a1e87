"""`make install` on a machine that has its own torch, as the contest's image does."""

import os
import shutil
import subprocess
import venv
from pathlib import Path

import torch
from support import ROOT


def test_torchrun_starts_its_workers_in_the_projects_environment(tmp_path):
    folder = tmp_path / "my entry"
    environment = folder / ".venv"
    venv.create(environment, symlinks=True)
    (site,) = environment.glob("lib/*/site-packages")
    (site / "machine-torch.pth").write_text(str(Path(torch.__file__).parents[1]))
    (site / "only_here.py").write_text("print('found')")
    shutil.copy(ROOT / "Makefile", folder)
    subprocess.run(["make", "--assume-old=.venv/installed", "install"], cwd=folder, check=True)  # all but pip

    activated = os.environ | {"PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    command = ["torchrun", "--standalone", "--nproc_per_node=1", "-m", "only_here"]
    done = subprocess.run(command, cwd=folder, env=activated, capture_output=True, text=True, timeout=120)
    assert done.stdout.strip() == "found", done.stderr
