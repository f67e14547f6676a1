"""S3 for a run: the built-in MinIO behind its relay, or the user's own store."""
