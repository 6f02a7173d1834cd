import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import jgemma
from jgemma.cli import app
from tests.formats import folders


def run(*arguments, input=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), input, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def process(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return folders.save(tmp_path_factory.mktemp("base"))


@pytest.fixture
def chats(tmp_path):
    path = tmp_path / "chats.jsonl"
    path.write_text((json.dumps({"instruction": "Hi [/b]", "output": "Ahoy"}) + "\n") * 8)
    return path


def test_the_main_job(base, chats, tmp_path):
    out, merged = tmp_path / "run", tmp_path / "merged"
    settings = "--steps", 40, "--learning-rate", 0.02, "--max-length", 64
    assert json.loads(run("finetune", base, chats, "--out", out, *settings, "--json"))["step"] == 40
    before, after = (json.loads(run("evaluate", m, chats, "--json")) for m in (base, out))
    assert after["loss"] < before["loss"] - 1
    assert run("generate", out, "Hi [/b]", "--max-new-tokens", 9) == "Ahoy\n"
    assert "Ahoy" in run("chat", out, "--max-new-tokens", 9, input="Hi [/b]\n")
    assert run("export", out, merged) == f"{merged}\n"
    folders.assert_same_logits(jgemma.load(out, dtype="float32"), folders.in_transformers(merged))


def test_preview_marks_the_reply(base, chats):
    row = json.loads(run("preview", base, chats, "--json").splitlines()[0])
    assert "Hi [/b]" in row["text"]
    scored = [token for token, flag in zip(row["tokens"], row["scored"], strict=True) if flag]
    assert jgemma.load(base).tokenizer.decode(scored) == "Ahoy"


def test_a_dry_run_needs_only_a_config(base, tmp_path):
    (tmp_path / "config.json").write_bytes((base / "config.json").read_bytes())
    plan = run("finetune", tmp_path, "--dry-run", "--batch-size", 2, "--max-length", 128)
    assert plan.startswith("Plan: 2 x 128 tokens")


def test_a_bad_row_is_one_message_before_the_model_is_looked_for(chats, tmp_path):
    chats.write_text(chats.read_text() + '{"instruction": \n')
    result = process("-m", "jgemma", "finetune", tmp_path / "none", chats, "--out", tmp_path / "r")
    assert (result.returncode, result.stdout) == (1, "")
    assert "line 9" in result.stderr
    assert "Traceback" not in result.stderr


def test_help_does_not_import_jax():
    result = process("-X", "importtime", "-m", "jgemma", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "finetune" in result.stdout
    assert "typer" in imported
    assert "jax" not in imported


def test_a_second_command_finds_its_programs_in_the_cache(base, chats, tmp_path):
    environment = {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_LOG_COMPILES": "true",
    }
    cold, warm = (process("-m", "jgemma", "evaluate", base, chats, **environment) for _ in "12")
    hit = "cache hit for 'jit_next_token_loss'"
    assert (hit in cold.stderr, hit in warm.stderr) == (False, True)
    assert cold.stdout == warm.stdout
    assert (tmp_path / "jgemma").stat().st_mode & 0o077 == 0


def test_evaluate_refuses_a_misshapen_row_before_it_looks_for_the_model(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\n{"colour": "red"}\n')
    with pytest.raises(jgemma.JGemmaError, match="line 2: The row has values for `colour`"):
        run("evaluate", tmp_path / "absent", tmp_path / "rows.jsonl")
