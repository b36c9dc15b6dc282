"""Running the `tensmith` command in this process."""

from click.testing import CliRunner

from tensmith.cli import main


def tensmith_(line, status=0, stdin=None):
    result = CliRunner().invoke(main, line.split(), input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
