"""The assertions of `npuloop.testing`."""
