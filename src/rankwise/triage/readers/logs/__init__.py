"""What only a raw log needs: the test runs in it, and what happened around them."""
