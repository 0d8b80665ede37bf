"""The changes to torch that last for one run, since they would disturb other tests in a process."""
