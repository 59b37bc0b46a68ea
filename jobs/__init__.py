"""Jobs, their attempts and tasks, what they hold, their logs and their history."""
