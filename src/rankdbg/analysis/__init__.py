"""Pure functions over what the ranks have reported."""
