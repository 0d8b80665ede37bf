"""What runs on a stream: operators and their stage plans."""
