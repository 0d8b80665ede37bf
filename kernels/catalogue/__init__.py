"""The built-in operators of `npuloop.ops`. `declare.py` says how to add one."""
