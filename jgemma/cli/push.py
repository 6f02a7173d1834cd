"""`jgemma push`."""

from typing import Annotated

from typer import Argument, Option

import jgemma
from jgemma.cli import options


def command(
    folder: Annotated[str, Argument(metavar="FOLDER", help="What export wrote.")],
    repo: Annotated[str, Argument(metavar="REPO", help="Such as you/name.")],
    public: Annotated[bool, Option("--public", help="Let anyone download it.")] = False,
    token: options.Token = None,
) -> None:
    """Upload an export to a private repository on the Hugging Face Hub."""
    print(jgemma.push_to_hub(folder, repo, private=not public, token=token))
