"""Rows derived from measurements, and the formats they are printed in."""
