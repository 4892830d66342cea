"""What a pipeline does while it runs."""
