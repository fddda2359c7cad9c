"""The HTTP server, which TGI calls the router."""
