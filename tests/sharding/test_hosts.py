"""Two real processes on loopback, through the command line."""

import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import jgemma
from tests.api.test_finetuning import ROWS, logged
from tests.formats import folders
from tests.serve.servers import wait_for


def start(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "jgemma", *map(str, arguments), "--hosts"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    options["env"] = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    options["env"]["XLA_FLAGS"] += " --xla_backend_optimization_level=0"  # Compiles sooner.
    return [subprocess.Popen([*command, f"{address},2,{index}"], **options) for index in (0, 1)]


def finish(hosts):
    try:
        return [(*host.communicate(timeout=200), host.returncode) for host in hosts]
    finally:
        for host in hosts:
            host.kill()


def succeed(*arguments):
    (out, errors, code), (other_out, other_errors, other_code) = finish(start(*arguments))
    assert (code, other_code) == (0, 0), errors + other_errors
    return [line for line in out.splitlines() if "[Gloo]" not in line][-1], other_out


def test_two_hosts_stop_together_go_on_and_give_one_hosts_results(tmp_path):
    base, data, run = folders.save(tmp_path / "base"), tmp_path / "rows.json", tmp_path / "run"
    # Large enough for the hosts to share the tokenising.
    data.write_text(json.dumps([row | {"id": "x" * (2**22 // len(ROWS))} for row in ROWS]))
    settings = {"steps": 30, "batch_size": 2, "max_length": 64, "learning_rate": 1e-4}
    flags = [x for name, value in settings.items() for x in ("--" + name.replace("_", "-"), value)]
    mesh = "--mesh", "fsdp=2,tensor=2"
    finetune = "finetune", base, data, "--out", run, *flags, *mesh

    hosts, log = start(*finetune), run / "metrics.jsonl"
    wait_for(lambda: hosts[0].poll() is not None or (log.exists() and log.stat().st_size), 200)
    hosts[1].send_signal(signal.SIGTERM)
    (_, errors, _), _ = finish(hosts)
    (saved,) = (int(path.name) for path in (run / "checkpoints").iterdir())
    assert f"Step {saved} is saved" in errors
    assert len(logged(run, "step")) == saved < 30

    succeed(*finetune)
    alone = jgemma.finetune(jgemma.load(base), ROWS, out=tmp_path / "alone", **settings)
    np.testing.assert_allclose(logged(run, "loss"), logged(tmp_path / "alone", "loss"), rtol=1e-4)
    assert logged(run, "tokens") == logged(tmp_path / "alone", "tokens")

    reply, _ = succeed("generate", run, "Hi", "--max-new-tokens", 8, "--json", *mesh)
    assert json.loads(reply)["tokens"] == jgemma.generate(alone, "Hi", max_new_tokens=8).tokens

    _, from_the_other = succeed("export", run, tmp_path / "two", *mesh)
    assert "two" not in from_the_other
    assert not folders.differing(
        tmp_path / "two", jgemma.export(jgemma.load(run), tmp_path / "one")
    )


def test_a_bad_address_is_explained():
    from jgemma import hosts

    with pytest.raises(jgemma.JGemmaError, match="ADDRESS:PORT,COUNT,INDEX"):
        hosts.join("two")
