"""`follow`: a running model whose tensors are updated in place."""
