"""The built-in operators of `npuloop.ops`."""
