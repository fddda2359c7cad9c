"""What `make rebase` runs. It works on a checkout, and is not installed with the product."""
