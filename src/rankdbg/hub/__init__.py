"""The asyncio shell around `core`, and the one API that every front end uses."""
