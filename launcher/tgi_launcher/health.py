"""The image's health check: `python3 -m tgi_launcher.health` succeeds if the server on PORT is healthy."""

import contextlib
import http.client
import sys

from tgi_server.config import environment
from tgi_server.config.parsers import parse_hostname_variable

_DEFAULT_PORT = "3000"
_TIMEOUT_SECONDS = 8


def main() -> None:
    variables = environment.variables()
    port = variables.get("AIP_HTTP_PORT") or variables.get("PORT", _DEFAULT_PORT)
    try:
        host = parse_hostname_variable(variables.get("HOSTNAME", "localhost"))
        host = "127.0.0.1" if host in ("0.0.0.0", "::") else host
        # urllib would send this through a proxy that is set for the Hub.
        with contextlib.closing(http.client.HTTPConnection(host, int(port), _TIMEOUT_SECONDS)) as connection:
            connection.request("GET", "/health")
            status = connection.getresponse().status
    except (OSError, OverflowError, ValueError, http.client.HTTPException) as error:
        sys.exit(f"No answer on port {port} ({error}). The check follows PORT, and not --port.")
    if status != http.HTTPStatus.OK:
        sys.exit(f"/health on port {port} answers {status}.")


if __name__ == "__main__":
    main()
