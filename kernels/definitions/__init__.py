"""What an operator computes and how much work that is. Nothing in this folder queues a task."""
