"""Other libraries doing the same work. They need the `peers` extra."""
