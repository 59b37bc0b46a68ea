"""Telling people what became of their jobs: in the pages, by email and by webhook."""
