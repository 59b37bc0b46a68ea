"""Folders that people send with their jobs."""
