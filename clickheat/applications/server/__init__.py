"""The HTTP server that scores live events."""
