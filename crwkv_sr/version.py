"""The release number, in a file of its own so that the build reads it without importing torch."""

__version__ = "0.3.1"
