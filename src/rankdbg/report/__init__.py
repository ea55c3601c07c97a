"""A report as a file, and as a page."""
