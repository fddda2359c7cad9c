"""The routes of embeddings and reranking."""
