"""The installed version of tgi-hpu."""

from importlib.metadata import version

VERSION = version("tgi-hpu")
