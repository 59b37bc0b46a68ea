"""`muster init`, `web`, `worker`, `beat` and `observe`, on PostgreSQL and Redis."""
