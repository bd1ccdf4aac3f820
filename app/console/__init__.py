"""The web console: static files that speak only to the public API."""
