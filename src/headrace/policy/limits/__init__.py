"""Caps, the rules that combine them, and the usage that counts against them."""
