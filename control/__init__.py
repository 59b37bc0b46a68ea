"""Whatever spans apps, or calls the scheduler or a submitter."""
