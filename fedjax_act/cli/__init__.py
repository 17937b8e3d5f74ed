"""The command line: flags, progress and exit codes."""
