"""Runs the launcher with the simulated engine. Its one argument is the Config, as JSON."""

import sys

import msgspec

from tgi_launcher.supervisor import supervise
from tgi_server.config.config import Config

if __name__ == "__main__":
    sys.exit(supervise(msgspec.json.decode(sys.argv[1], type=Config), "tgi_benchmark.host.engine"))
