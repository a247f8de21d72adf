"""The command line. It parses arguments, calls one function and prints its result."""
