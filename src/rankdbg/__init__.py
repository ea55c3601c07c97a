"""Debug every rank of a distributed Python job in one session.

The public interface is the `rankdbg` command and `rankdbg.api`. Every other module is private.
"""

__version__ = "0.1.0"
