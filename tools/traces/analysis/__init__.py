"""What a trace says: where its time went, why, and what a change would gain."""
