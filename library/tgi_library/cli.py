"""text-generation-server: the engine's own commands, and those that need the library."""

from tgi_library import batch, export
from tgi_server import cli


def main() -> None:
    cli.main(batch.add_command, export.add_command)
