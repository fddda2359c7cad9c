"""Words the server's address for the log."""

from tgi_server.config.config import Config

# A client cannot connect to a wildcard address on every system.
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "localhost"}


def describe_address(config: Config) -> str:
    """Returns a URL that works on this host, and says if the server listens on other addresses too."""
    host, port = config.server.hostname, config.server.port
    if host in _LOOPBACK_OF:
        return f"http://{_LOOPBACK_OF[host]}:{port} and on every other address of this host."
    return f"http://[{host.replace('%', '%25')}]:{port}" if ":" in host else f"http://{host}:{port}"
