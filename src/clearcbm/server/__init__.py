"""The review and annotation server."""
