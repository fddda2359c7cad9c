"""The engine as a library, and the commands that are built on it. Users import from `tgi_server`."""
