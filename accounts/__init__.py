"""Users, groups, API tokens, sign-in links and a provider's identities."""
