"""Streaming queries, whatever they read and write."""
