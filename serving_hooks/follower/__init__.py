"""What all followers share: the loop over a subscription, its status and its metrics."""
