"""The pyomo.dae problem that MHE and NMPC share, and its solvers."""
