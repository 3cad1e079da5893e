"""Labelled results and their plots."""
