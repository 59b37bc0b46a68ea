"""The documents that people write, and the replies that they get."""
