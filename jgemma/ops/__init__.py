"""The operations that a decoder is made of. Each has a plain XLA definition."""
