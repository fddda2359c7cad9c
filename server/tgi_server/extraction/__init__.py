"""Extractive question answering, with an encoder such as BERT."""
