"""What a Spark session runs on and with."""
