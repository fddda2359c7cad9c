"""The front end turns prompts into engine requests, and engine outputs into text. It imports no torch."""
