"""`jgemma export`."""

from typing import Annotated

from typer import Argument, Option

import jgemma
from jgemma.cli import options


def command(
    model: options.ModelName,
    out: Annotated[str, Argument(metavar="OUT", help="The folder to write.")],
    format: Annotated[str, Option(help="hf (merged weights), peft or orbax.")] = "hf",
    dtype: Annotated[str | None, Option(help="The default is the type that was stored.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace OUT and its files.")] = False,
    json: options.Json = False,
    quantize: options.Quantize = None,
    mesh: options.Mesh = None,
    hosts: options.Hosts = None,
    adapter: options.AdapterName = None,
    revision: options.Revision = None,
    token: options.Token = None,
) -> None:
    """Write a model for transformers, PEFT or Orbax."""
    arguments = locals()
    from jgemma.api.exporting import check_export

    check_export(out, format, dtype, overwrite)
    # Exports are made from the stored tensors, so the smallest type in memory loses nothing.
    loaded = options.load(arguments, dtype="bfloat16")
    folder = jgemma.export(loaded, out, format=format, dtype=dtype, overwrite=overwrite)
    if json:
        options.print_json({"out": str(folder), "format": format})
    else:
        print(folder)
