"""Runs that are killed, or that run out of disk."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import time

import pytest

import jgemma
from tests.api.test_finetuning import ROWS, logged
from tests.formats import folders
from tests.serve.servers import wait_for

STEPS = 60


@pytest.fixture
def command(tmp_path):
    """It saves at every step, so that most of its time is spent saving."""
    base, data = (
        folders.save(
            tmp_path / "base",
            "gemma",
        ),
        tmp_path / "rows.json",
    )
    data.write_text(json.dumps(ROWS))
    arguments = "finetune", base, data, "--steps", STEPS, "--save-every", 1, "--max-length", 64
    cached = {"XDG_CACHE_HOME": str(tmp_path), "JAX_ENABLE_COMPILATION_CACHE": "true"}

    def start(out, *more):
        line = [
            sys.executable,
            "-m",
            "jgemma",
            *arguments,
            "--targets",
            "v_proj",
            "--out",
            out,
            *more,
        ]
        return subprocess.Popen(
            map(str, line), stderr=subprocess.PIPE, text=True, env=os.environ | cached
        )

    return start


def saved(out):
    return max((int(x.name) for x in out.glob("checkpoints/*") if x.name.isdecimal()), default=0)


def test_ten_kills_leave_the_weights_of_an_unbroken_run(command, tmp_path):
    whole, broken, dice = tmp_path / "whole", tmp_path / "broken", random.Random(0)
    assert command(whole).wait() == 0
    during_a_save = 0
    for _ in range(10):
        before = saved(broken)
        with command(broken) as process:
            wait_for(lambda b=before, p=process: saved(broken) > b or p.poll() is not None)
            time.sleep(dice.uniform(0, 0.1))
            process.kill()
            assert process.wait() == -signal.SIGKILL, process.stderr.read()
        during_a_save += any(not x.name.isdecimal() for x in broken.glob("checkpoints/*"))
    assert during_a_save
    assert command(broken).wait() == 0
    assert logged(broken, "step", "loss") == logged(whole, "step", "loss")
    folders.assert_same_weights(jgemma.load(broken), jgemma.load(whole))
    assert len(list(tmp_path.rglob("jit_step-*-cache"))) == 1, "Going on compiled the step again."


def test_a_write_that_fails_stops_the_run_with_its_last_checkpoint_whole(command, tmp_path):
    out = tmp_path / "run"
    with command(out, "--steps", 10_000) as process:
        wait_for(lambda: saved(out))
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (4096, 4096))
        errors = process.stderr.read()
    assert process.returncode == 1
    assert f"Cannot write to {out}" in errors
    assert f"Step {saved(out)} is saved" in errors
    assert "Traceback" not in errors
    assert "adapters" in repr(jgemma.load(out))
