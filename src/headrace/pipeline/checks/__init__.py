"""The checks that refuse a pipeline before it runs."""
