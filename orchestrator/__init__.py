"""Plans a run on the host, launches the harness for each library, and reports. Never imports torch."""
