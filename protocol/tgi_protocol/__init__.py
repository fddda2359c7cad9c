"""What the processes share: the configuration, the messages between them, and the errors."""

from importlib.metadata import version

VERSION = version("tgi-hpu")
