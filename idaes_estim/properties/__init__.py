"""IDAES's property functions in CasADi, so that its compiled libraries are not needed."""
