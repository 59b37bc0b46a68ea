"""REST, under /api/v1/. A view parses, calls one action or query, and answers."""
