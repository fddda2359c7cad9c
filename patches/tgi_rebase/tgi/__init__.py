"""Follows TGI by its interface: what a release has, against our record and against what we implement."""
