"""`muster demo`: a simulated cluster, its teams, and what they submit."""
