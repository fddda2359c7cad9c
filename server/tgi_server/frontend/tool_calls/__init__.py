"""Tool calling: validating a request's tools, constraining calls with a grammar, and parsing them."""
