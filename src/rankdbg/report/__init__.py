"""A report as a file and as a page, and a trace as a folder."""
