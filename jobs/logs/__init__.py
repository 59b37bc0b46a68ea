"""Kept output: the start and the end of each task's, with any gap marked."""
