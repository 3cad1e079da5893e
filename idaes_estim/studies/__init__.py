"""Simulation and other studies on the blocks."""
