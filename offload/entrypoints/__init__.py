"""The command line, the HTTP server and batch jobs."""
