"""What stands between a public call and the ops: plans, the forward pass, and the two backends."""
