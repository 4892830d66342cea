"""What every keyed write does with change events first, whichever format its table has."""
