"""Install jgemma afresh, and run the main job outside the checkout.

    python -m tests.installs [PYTHON ...]

Under each Python, a wheel is installed with the oldest dependencies allowed, and the last commit
through git with the newest. Both get every extra that needs no accelerator.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.formats import folders

ROOT = Path(__file__).parents[1]
UV = str(Path(sys.executable).with_name("uv"))
EXTRAS = "datasets,gguf,images,serve,tables,tensorboard"


def run(*command, **options):
    done = subprocess.run(map(str, command), check=True, stdout=subprocess.PIPE, **options)
    return done.stdout.decode()


def main_job(home, base):
    environment = {k: x for k, x in os.environ.items() if k != "PYTHONPATH"}
    environment["XDG_CACHE_HOME"] = str(home / "cache")

    def command(name, *arguments):
        return run(home / "venv/bin" / name, *arguments, cwd=home, env=environment)

    (home / "rows.csv").write_text("question,answer\n" + "Hi,Ahoy\n" * 8)
    settings = "--steps", 40, "--learning-rate", 0.02, "--max-length", 64, "--tensorboard"
    command("jgemma", "finetune", base, "rows.csv", "--out", "run", *settings)
    command("jgemma", "export", "run", "hf")
    reply = json.loads(command("jgemma", "generate", "hf", "Hi", "--json"))
    assert reply["text"] == "Ahoy", reply
    # __main__ would run the command line, and the kernels need a GPU's libraries.
    everything = (
        "import importlib, pathlib, pkgutil, datasets, jgemma, openpyxl, pyarrow.parquet, uvicorn\n"
        "assert pathlib.Path(jgemma.__file__).with_name('py.typed').exists()\n"
        "for x in pkgutil.walk_packages(jgemma.__path__, 'jgemma.'):\n"
        "    x.name.startswith(('jgemma.__', 'jgemma.triton')) or importlib.import_module(x.name)\n"
        "import jax, typer; print('JAX', jax.__version__, 'and typer', typer.__version__)"
    )
    return command("python", "-c", everything).strip()


def main(scratch, pythons):
    base = folders.save(scratch / "base")
    run(UV, "build", "--quiet", "--wheel", "--out-dir", scratch, ROOT)
    sources = {
        "lowest-direct": next(scratch.glob("*.whl")).as_uri(),
        "highest": f"git+{ROOT.as_uri()}",
    }
    for python in pythons:
        for resolution, source in sources.items():
            home = Path(tempfile.mkdtemp(dir=scratch))
            run(UV, "venv", "--quiet", "--python", python, home / "venv")
            install = UV, "pip", "install", "--quiet", "--python", home / "venv"
            # Only what is named here counts as direct, so the wheel's own list is named too.
            listed = (
                "--requirements",
                ROOT / "pyproject.toml",
                *(f"--extra={x}" for x in EXTRAS.split(",")),
            )
            direct = (*listed, "--only-binary=:all:") if resolution == "lowest-direct" else ()
            run(*install, "--resolution", resolution, *direct, f"jgemma[{EXTRAS}] @ {source}")
            print(f"{python}, {resolution}: passed with {main_job(home, base)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:] or [sys.executable])
