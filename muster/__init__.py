"""The Muster library: documents, scheduler, submitters, client and CLI. It never imports Django."""
