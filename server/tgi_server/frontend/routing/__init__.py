"""Routing sends each request to a replica, and resubmits it if that replica's engine restarts."""
