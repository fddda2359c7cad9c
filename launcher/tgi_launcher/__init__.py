"""The launcher, which starts, supervises and drains the router and the engines."""
