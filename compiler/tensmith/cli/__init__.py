"""The `tensmith` command. Each subcommand is a file, imported when it is asked for."""

from __future__ import annotations

import errno
import importlib
import io
import sys
from typing import Any

import click

from tensmith_dialect.errors import Error, did_you_mean
from tensmith_dialect.support.spelling import closest

_COMMANDS = (
    "run",
    "opt",
    "plan",
    "emit",
    "explore",
    "check",
    "certify",
    "bench",
    "tune",
    "build",
    "cache",
    "lsp",
)


def _close_flags(error: click.NoSuchOption) -> list[str]:
    """By the rule for all other names. Click's own finds most flags alike, for their dashes."""
    parameters = error.ctx.command.get_params(error.ctx) if error.ctx else []
    flags = (x for each in parameters for x in (*each.opts, *each.secondary_opts) if x[:2] == "--")
    return [*filter(None, [closest(error.option_name, flags)])]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            raise click.UsageError(
                f"unknown command '{cmd_name}'{did_you_mean(cmd_name, _COMMANDS)}", ctx
            )
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
            sys.stdout.reconfigure(errors="backslashreplace")  # for letters that it lacks
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            raise click.NoSuchOption(
                error.option_name, possibilities=_close_flags(error), ctx=error.ctx
            ) from None
        except Error as error:
            label = click.style("error:", fg="red", bold=True)
            click.echo(error.report(f"{label} "), err=True)
        except MemoryError:
            click.echo("error: the program's tensors do not fit in memory", err=True)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            click.echo(f"error: cannot write the output: {error.strerror}", err=True)
        ctx.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tensmith")
def main() -> None:
    """Compiles tensor programs for CPUs and GPUs.

    Exit status 0 is success, 1 a refused program, input or failed check, and 2 wrong usage.
    """
