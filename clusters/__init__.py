"""Clusters, with their nodes and devices as last reported."""
