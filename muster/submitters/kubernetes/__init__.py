"""Runs each task as a pod, with no scheduler, operator or custom resource of its own."""
