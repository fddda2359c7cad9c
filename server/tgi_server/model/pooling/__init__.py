"""Pooling models: embedders, rerankers and question-answering encoders."""
