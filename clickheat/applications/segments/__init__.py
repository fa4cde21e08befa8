"""Segments: groups of users with similar embeddings."""
