"""Machine code with no C compiler: `equations` compiles CasADi functions, and `loops` the loops around them."""
