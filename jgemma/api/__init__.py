"""`Model` and the public verbs."""
