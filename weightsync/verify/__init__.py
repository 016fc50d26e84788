"""What both sides share of `Sender(verify=True)`: digests of boxes, and the claims that carry them."""
