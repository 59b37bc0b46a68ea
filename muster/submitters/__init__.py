"""Back ends that run tasks. `protocol` is what a plugin implements, and `contract` tests it."""
