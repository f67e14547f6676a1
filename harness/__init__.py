"""Converts, audits and times one library. The same code runs in every image and environment."""
