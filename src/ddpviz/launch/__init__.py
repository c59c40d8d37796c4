"""Starts ranks and collects what they did. The files beside caller/ and rank/ run on both sides."""
