"""`jgemma preview`."""

from typing import Annotated

from typer import Option

from jgemma.cli import options

_ROWS_TO_READ = 3


def command(
    model: options.ModelName,
    data: options.DataPath,
    rows: Annotated[int | None, Option(help="How many. Default 3, or all with --json.")] = None,
    columns: options.Columns = None,
    max_length: options.RowLength = None,
    new_token: options.NewToken = None,
    json: options.Json = False,
    revision: options.Revision = None,
    token: options.Token = None,
) -> None:
    """Show rows as training will see them, with the scored tokens marked."""
    from rich.console import Console
    from rich.text import Text

    from jgemma.api.finding import Found
    from jgemma.console import say
    from jgemma.data import Summary, length_limit, preview, renamed

    found = Found(model, new_tokens=new_token, revision=revision, token=token)
    config, tokenizer = found.config, found.tokenizer()
    summary = Summary(length_limit(max_length, config.context_length))
    rows = _ROWS_TO_READ if rows is None and not json else rows
    shown = preview(
        renamed(data, columns), tokenizer, max_length=summary.max_length, rows=rows, summary=summary
    )
    output = Console(soft_wrap=True)
    for number, row in enumerate(shown, 1):
        if json:
            options.print_json({"text": row.text, "tokens": row.tokens, "scored": row.scored})
            continue
        counts = f"{len(row.tokens):,} tokens, {sum(row.scored):,} scored (in ⟦ ⟧)"
        output.print(Text(f"Example {number}: {counts}", "bold"))
        runs = [(f"⟦{text}⟧", "green") if scored else text for text, scored in row.runs]
        output.print(Text.assemble(*runs), end="\n\n")
    for note in summary.notes():
        say(note)
