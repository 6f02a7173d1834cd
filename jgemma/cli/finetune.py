"""`jgemma finetune`."""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import jgemma
from jgemma.cli import options


def command(
    model: options.ModelName,
    data: Annotated[str | None, Argument(metavar="DATA", help=options.DATA_HELP)] = None,
    out: Annotated[Path | None, Option(help="The run folder. Run again to resume.")] = None,
    method: Annotated[str | None, Option(help="sft.")] = None,
    rank: Annotated[int | None, Option(help="LoRA rank. Default 16.")] = None,
    alpha: Annotated[float | None, Option(help="LoRA alpha. The default is the rank.")] = None,
    targets: Annotated[str | None, Option(help="Such as q_proj,v_proj. Default all.")] = None,
    full: Annotated[bool, Option("--full", help="Train every weight, not adapters.")] = False,
    epochs: Annotated[float | None, Option(help="Passes over the data. Default 1.")] = None,
    steps: Annotated[int | None, Option(help="Updates, in place of --epochs.")] = None,
    batch_size: Annotated[int | None, Option(help="Rows, once packed, in an update.")] = None,
    max_length: options.RowLength = None,
    packing: Annotated[bool, Option(help="Fill each row with several examples.")] = True,
    learning_rate: Annotated[float | None, Option(help="Default 2e-4; 2e-5 if --full.")] = None,
    warmup: Annotated[float | None, Option(help="Steps, or a share. Default 0.05.")] = None,
    weight_decay: Annotated[float | None, Option(help="Default 0.")] = None,
    max_grad_norm: Annotated[float | None, Option(help="Default 1; 0 never clips.")] = None,
    save_every: Annotated[int | None, Option(help="Steps to a checkpoint. Default 500.")] = None,
    keep: Annotated[int | None, Option(help="Checkpoints to keep. Default 2.")] = None,
    seed: options.Seed = None,
    memory_limit: Annotated[str | None, Option(help="Such as 16GiB. Default all.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the memory plan and stop.")] = False,
    json: options.Json = False,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    mesh: options.Mesh = None,
    hosts: options.Hosts = None,
    adapter: options.AdapterName = None,
    revision: options.Revision = None,
    token: options.Token = None,
) -> None:
    """Train LoRA adapters, or every weight, on your data."""
    arguments = locals()
    from jgemma.data import check
    from jgemma.formats.run import last_metrics
    from jgemma.train.run import check_folder
    from jgemma.train.settings import Settings

    settings = {field.name: arguments[field.name] for field in dataclasses.fields(Settings)}
    # Whatever can be refused without the weights is refused before they are downloaded.
    Settings.checked(**settings)
    if dry_run:
        from jgemma.api.finetuning import plan
        from jgemma.api.loading import load_config, stored_quantization

        config = load_config(model, revision=revision, token=token)
        quantize = quantize or stored_quantization(model, revision=revision, token=token)
        chosen = plan(config, dtype=dtype, quantize=quantize, mesh=mesh, **settings)
        return options.print_json(dataclasses.asdict(chosen)) if json else print(chosen)
    if data is None or out is None:
        raise jgemma.JGemmaError("finetune needs DATA and --out RUN, unless it is a --dry-run.")
    check_folder(out)
    check(data)
    jgemma.finetune(options.load(arguments), data, out=out, **settings)
    if json:
        options.print_json({"out": str(out), **last_metrics(out)})
    else:
        print(out)
