"""A function per command. They return results and never print."""
