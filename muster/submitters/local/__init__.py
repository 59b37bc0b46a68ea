"""Runs each task as a process on this machine."""
