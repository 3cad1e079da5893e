"""Machine code with no C compiler: `equations` for CasADi functions, `loops` for the loops around them."""
