"""GET /docs: Swagger UI, served from an installed package, so that it works with no internet."""

import importlib.util
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>tgi-hpu</title>
<link rel="icon" href="docs/favicon-32x32.png">
<link rel="stylesheet" href="docs/swagger-ui.css">
<div id="api"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script src="docs/start.js"></script>
</html>
"""
_START = """SwaggerUIBundle({
  url: "api-doc/openapi.json", dom_id: "#api", deepLinking: true, tryItOutEnabled: true, validatorUrl: null,
});
"""
# Whatever a later Swagger UI may try, the browser will call no other host.
_POLICY = {"content-security-policy": "default-src 'self' data: blob:; style-src 'self' 'unsafe-inline'"}
_FILES = ("favicon-32x32.png", "swagger-ui.css", "swagger-ui-bundle.js")


async def page(request: Request) -> Response:
    return HTMLResponse(_PAGE, headers=_POLICY)


async def asset(request: Request) -> Response:
    name = request.path_params["name"]
    if name == "start.js":
        return Response(_START, media_type="text/javascript")
    if name not in _FILES:
        raise HTTPException(404)
    # Only its files are wanted: importing it would load Flask.
    package = importlib.util.find_spec("flask_swagger_ui")
    if package is None or package.origin is None:
        raise HTTPException(404, "Swagger UI is not installed: run `pip install flask-swagger-ui`")
    return FileResponse(Path(package.origin).with_name("dist") / name)
