"""A flow: its events, the state folded from them, and the decisions that add to them."""
