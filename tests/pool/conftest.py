import os

# These boot QEMU guests, in the network namespace that `make test-pool` gives them.
collect_ignore = [] if os.environ.get("TEST_POOL_DISK") else ["test_on_guests.py"]
