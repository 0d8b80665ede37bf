"""The kernel language: what one block of a hand-written kernel can do, and its checks."""
