"""What a run leaves behind: spans with their causes, and the file that holds them."""
