"""Turning the records of any source into typed rows."""
