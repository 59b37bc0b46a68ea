import sys
from collections.abc import Callable
from importlib.metadata import entry_points, version
from typing import Annotated

import typer

from muster.cli import actions, apply, convert, jobs, pool, run, usage
from muster.cli.output import tell
from muster.client import ApiError, ClientError
from muster.specs.errors import Problem, Refusal

REFUSED = 1
_COMMANDS: list[Callable[..., None]] = [
    apply.apply,
    convert.convert,
    jobs.jobs,
    jobs.show,
    jobs.why,
    jobs.logs,
    jobs.wait,
    actions.cancel,
    actions.hold,
    actions.release,
    actions.extend,
    actions.edit,
    pool.queues,
    pool.nodes,
    pool.drain,
    pool.resume,
    usage.usage,
    pool.link,
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("muster-gpu"))
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Share a pool of GPUs among teams."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for plugin in entry_points(group="muster.commands"):
        app.command(plugin.name)(plugin.load())
    # Whatever follows the first word of the command is the command's, even without `--`.
    app.command(context_settings={"allow_interspersed_args": False})(run.run)
    for command in _COMMANDS:
        app.command()(command)
    return app


def main() -> None:
    try:
        build_app()()
    except (ClientError, Refusal, OSError) as error:
        tell(*getattr(error, "__notes__", ()), *_explain(error))
        sys.exit(REFUSED)


def _explain(error: Exception) -> list[str]:
    if isinstance(error, Refusal):
        return [f"Error: {problem}" for problem in error.problems]
    if isinstance(error, ApiError) and error.errors:
        return [f"Error: {Problem(problem.field, problem.message)}" for problem in error.errors]
    if isinstance(error, OSError) and error.filename:
        return [f"Error: {error.filename}: {error.strerror}."]
    return [f"Error: {error}"]
