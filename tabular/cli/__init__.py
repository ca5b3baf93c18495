"""The command-line interface, which prints text or JSON and sets the exit code."""

import signal
import sys
from typing import NoReturn

import click

from tabular.cli import printing
from tabular.cli.commands import tabular
from tabular.errors import Interrupted, MissingTensorFlowError, TabularError, translate_os_errors
from tabular.messages import Option
from tabular.util import machine


def _run_command(arguments: list[str]) -> int:
    """Run the command, in the delegated environment if it needs TensorFlow and none is here."""
    try:
        return tabular.main(arguments or ["--help"], "tabular", standalone_mode=False) or 0
    except MissingTensorFlowError:
        from tabular import delegation

        if not delegation.IS_NEEDED:
            raise
    delegation.exec_command(arguments)


def run_cli(arguments: list[str]) -> int:
    """Run the command in `arguments`, print its result or error, and return the exit code."""
    as_json = "--json" in arguments
    try:
        with translate_os_errors():
            return _run_command(arguments)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "tabular"
        usage_error = TabularError(error.format_message(), t"See `{command} {Option('help')}`.")
        return printing.print_error(usage_error, as_json)
    except click.Abort, KeyboardInterrupt:
        return printing.print_error(Interrupted("Interrupted.", int(signal.SIGINT)), as_json)
    except TabularError as error:
        return printing.print_error(error, as_json)


def main(arguments: list[str] | None = None) -> NoReturn:
    printing.prepare_process()
    machine.exit_process(run_cli(sys.argv[1:] if arguments is None else arguments))
