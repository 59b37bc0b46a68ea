"""Settings, URLs, ASGI, the Celery app, and the commands that start them."""
