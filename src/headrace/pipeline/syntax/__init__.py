"""The text of a pipeline file, read without Spark."""
