"""`python -m vnodeslice_server` is `vnodeslice serve`."""

import typer

from vnodeslice_server.serving.command import serve

app = typer.Typer(pretty_exceptions_enable=False, rich_markup_mode=None, add_completion=False)
app.command()(serve)

if __name__ == "__main__":
    app()
